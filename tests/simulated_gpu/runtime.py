"""torch.cuda, over the simulated device. It answers as an H100 does, with fewer multiprocessors."""

import ctypes
import os
from types import SimpleNamespace

import torch

from tests.simulated_gpu import native, operators, streams

NAME = "Simulated GPU"
_generator = torch.Generator()
_asked_driver = False
_kept = []  # ctypes' callbacks end when they are collected.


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

    torch._C._cuda_getArchFlags = lambda: "sm_90"
    torch._C._cuda_getDeviceCount = lambda: native.device.device_count()
    torch._C._cuda_getCurrentRawStream = lambda index: native.device.get_stream()
    torch._C._nccl_version = lambda: 2 << 32 | 28 << 16
    torch._C._nccl_version_suffix = bytes
    torch.UntypedStorage.resize_ = _resize
    torch.Tensor.record_stream = streams.record_stream
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    for module, names in [
        (torch.cuda, _devices() | _memory() | _random() | _streams()),
        (torch.cuda.memory, _memory()),
        (torch.cuda.random, _random()),
        (torch.cuda.graphs, {"is_current_stream_capturing": lambda: False}),
    ]:
        vars(module).update(names)
    operators.install()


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
        name=NAME,
        major=9,
        minor=0,
        multi_processor_count=1,
        total_memory=native.capacity.value,
        # An H100's. transformers chooses how to run a mixture of experts by them.
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


def _devices():
    return {
        "_lazy_init": _lazy_init,
        "_is_compiled": lambda: True,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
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


def _new_storage(kind, *args, device=None, **options):
    if device is not None and torch.device(device).type == "cuda":
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()
    options |= {"device": device} if device else {}
    return torch._C.StorageBase.__new__(kind, *args, **options)


def _resize(storage, size, resize=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return resize(storage, size)
    if message := native.device.resize(storage._cdata, size):
        raise torch.OutOfMemoryError(message.decode())
    return storage
