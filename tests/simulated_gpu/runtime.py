"""torch.cuda, over the simulated device. It answers as an H100 does, with fewer multiprocessors."""

import ctypes
import os
from functools import partial
from types import SimpleNamespace

import torch

from tests.simulated_gpu import native, streams

NAME = "Simulated GPU"
_generator = torch.Generator()
_asked_driver = False
_kept = []  # Callbacks and registrations end when they are collected.


def install():
    callbacks = [
        native.OnCopy(_reporting(streams.start_copy)),
        native.OnStream(_reporting(lambda: streams.current_stream().synchronize())),
        native.OnStream(_reporting(lambda: streams.current_stream().catch_up())),
    ]
    _kept.extend(callbacks)
    native.device.install(*callbacks, _generator._cdata)
    ctypes.c_uint64.in_dll(native.driver, "standin_devices").value = 2**64 - 1
    os.register_at_fork(after_in_child=_forbid_after_fork)

    torch.version.cuda = "13.0"
    torch._C._cuda_getArchFlags = lambda: "sm_90"
    torch._C._cuda_getDeviceCount = native.device.device_count
    torch.UntypedStorage.resize_ = _resize
    torch.Tensor.record_stream = streams.record_stream
    torch.backends.cuda.is_built = lambda: True
    for module, names in [
        (torch.cuda, _devices() | _memory() | _random() | _streams()),
        (torch.cuda.memory, _memory()),
        (torch.cuda.random, _random()),
        (torch.cuda.graphs, {"is_current_stream_capturing": lambda: False}),
    ]:
        vars(module).update(names)
    _use_flash_attention()


def _reporting(function):
    """An exception can't pass through C, so device.cpp raises it anew."""

    def call(*args):
        try:
            function(*args)
        except BaseException as error:
            native.device.fail(f"{type(error).__name__}: {error}".encode())

    return call


def _index(device=None):
    return torch.cuda._get_device_index(device, optional=True)


def _lazy_init():
    if torch.cuda._is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if not native.device.device_count():
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda._initialized = True


def _forbid_after_fork():
    if torch.cuda._initialized or _asked_driver:
        torch.cuda._is_in_bad_fork = lambda: True


def _is_available():
    global _asked_driver
    _asked_driver |= os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1"
    return native.device.device_count() > 0


def _current_device():
    _lazy_init()
    return native.device.get_device()


def _exchange_device(index):
    if index < 0:
        return -1
    before = _current_device()
    if index >= native.device.device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    native.device.set_device(index)
    return before


def _properties(device=None):
    _lazy_init()
    return SimpleNamespace(
        name=NAME, major=9, minor=0, multi_processor_count=1, total_memory=native.capacity.value
    )


def _devices():
    return {
        "_lazy_init": _lazy_init,
        "_is_compiled": lambda: True,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "is_available": _is_available,
        "device_count": lambda: native.device.device_count(),
        "current_device": _current_device,
        "set_device": lambda device: _exchange_device(_index(device)) and None,
        "get_device_properties": _properties,
        "is_current_stream_capturing": lambda: False,
    }


def _streams():
    names = "Stream Event current_stream default_stream set_stream StreamContext synchronize"
    return {name: getattr(streams, name) for name in [*names.split(), "set_sync_debug_mode"]}


def _memory():
    """Nothing is cached, so what is reserved is what is allocated."""

    def now(device=None):
        return native.device.allocated_bytes(_index(device))

    def peak(device=None):
        return native.device.peak_bytes(_index(device))

    return {
        "memory_allocated": now,
        "memory_reserved": now,
        "max_memory_allocated": peak,
        "max_memory_reserved": peak,
        "reset_peak_memory_stats": lambda device=None: native.device.reset_peak(_index(device)),
        "mem_get_info": lambda device=None: (
            native.capacity.value - now(device),
            native.capacity.value,
        ),
        "empty_cache": lambda: None,
    }


def _random():
    """A process has one generator for all its devices."""

    def seed(number):
        _generator.manual_seed(number + 1)  # A GPU's numbers aren't the CPU's.

    return {
        "manual_seed": seed,
        "manual_seed_all": seed,
        "initial_seed": lambda: _generator.initial_seed() - 1,
        "get_rng_state": lambda device="cuda": _generator.get_state(),
        "set_rng_state": lambda state, device="cuda": _generator.set_state(state) and None,
    }


def _resize(storage, size, resize=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return resize(storage, size)
    if message := native.device.resize(storage._cdata, size):
        raise torch.OutOfMemoryError(message.decode())
    return storage


def _use_flash_attention():
    """A GPU never holds the whole matrix of scores, as torch's fallback does."""
    fallback = torch.ops.aten._scaled_dot_product_attention_math
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        if attn_mask is not None and attn_mask.dtype is torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
        fits = query.dim() == 4 and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        if dropout_p or not fits or (attn_mask is not None and attn_mask.requires_grad):
            return fallback(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
        masked = partial(flash, attn_mask=attn_mask, scale=options.get("scale"))
        return masked(query, key, value, 0.0, is_causal)[0]

    library = torch.library.Library("aten", "IMPL")
    for key in ("CUDA", "AutogradCUDA"):
        library.impl("scaled_dot_product_attention", attend, key)
    _kept.append(library)
