"""Bringing a model's weights to where they are used: whole, split, in int8, or sharded.

Weights that are still in files come a few megabytes at a time, so the host never has them all.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mylib import ops
from mylib.config import Config
from mylib.errors import ConfigError
from mylib.hf.lazy_parameters import lazy_like, replace_parameters
from mylib.inference import int8
from mylib.inference.config import InferenceConfig
from mylib.inference.tensor_parallel import Split, TensorParallel
from mylib.zero.cpu import host_memory
from mylib.zero.init.deferred import is_deferred, undefer
from mylib.zero.params.placeholder import ordinary_class
from mylib.zero.storage.filling import RangeReader, reader_of

_CHUNK = 1 << 20  # Elements read at a time.


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """As `model.to(dtype)`, but weights that are still in files stay there.

    The weights that transformers' `from_pretrained` would keep in float32 are kept so here too.
    """
    kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        kept += getattr(model, "_keep_in_fp32_modules", None) or ()
    patterns = [re.compile(rf"(^|\.){each.replace('*', '.*')}($|\.)") for each in kept]
    floats = {name: each for name, each in model.named_parameters() if each.is_floating_point()}
    # A transformers model that was built in this dtype keeps its exceptions, such as rotary angles.
    is_built_so = getattr(model, "dtype", None) == dtype
    if not is_built_so:
        for buffer in filter(torch.is_floating_point, model.buffers()):
            buffer.data = buffer.to(dtype)
    lazy = {}
    for name, parameter in floats.items():
        wanted = parameter.dtype if is_built_so else dtype
        if any(pattern.search(name) for pattern in patterns):
            wanted = torch.float32
        if parameter.dtype == wanted:
            continue
        if read := undefer(parameter):
            template = torch.empty(parameter.shape, dtype=wanted, device="meta")
            lazy[name] = lazy_like(nn.Parameter(template), read)
        else:
            parameter.data = parameter.to(wanted)
    replace_parameters(model, {name: floats[name] for name in lazy}, lambda name, _: lazy[name])


def place(
    model: nn.Module, device: torch.device, parallel: TensorParallel | None, is_int8: bool
) -> None:
    """Puts each parameter on the device, and frees its old memory before it takes the next."""
    owners: defaultdict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if issubclass(nn.Parameter, ordinary_class(parameter)):  # Not bitsandbytes', say.
                owners[id(parameter)].append((module, name))
    splits = parallel.plan(model) if parallel else {}
    encoded = {
        key
        for key, uses in owners.items()
        if is_int8 and all(int8.can_encode(m, name, getattr(m, name)) for m, name in uses)
    }
    if is_int8 and not encoded:
        raise ConfigError(
            f"int8 would save nothing, as this {type(model).__name__} has no unquantized linear "
            "layer or embedding with rows of 32 elements or more. Choose another dtype."
        )
    for key, uses in owners.items():
        _place_parameter(uses, device, parallel, splits.get(key), key in encoded)
        if key in encoded or key in splits:
            # Or the small tensors that stay would pin the larger ones that were freed among them.
            host_memory.return_freed_memory()
    model.to(device)
    if parallel:
        for buffer in filter(torch.is_floating_point, model.buffers()):
            buffer.copy_(parallel.from_first_rank(buffer))
        parallel.connect()
        parallel.keep_generation_in_step(model)


def shard(model: nn.Module, config: InferenceConfig) -> None:
    """Stage 3, as in training. Its hooks on the model keep the state alive. A collective."""
    from mylib.engine import generation, startup
    from mylib.engine.initialize import resolve_config
    from mylib.zero.init.assembly import build_state

    zero = config.zero.to_dict() | {"zero_quantized_nontrainable_weights": config.is_int8}
    keys: Mapping[str, Any] = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    resolved = resolve_config(model, Config.load(keys))
    build_state(model.requires_grad_(False), resolved, None, startup.open_topology(resolved))
    generation.keep_ranks_in_step(model)


def _place_parameter(
    uses: list[tuple[nn.Module, str]],
    device: torch.device,
    parallel: TensorParallel | None,
    split: Split | None,
    is_encoded: bool,
) -> None:
    parameter: nn.Parameter = getattr(*uses[0])
    if not is_deferred(parameter):
        if parallel:
            parameter.data = parallel.from_first_rank(parameter.data)
        if split is None and not is_encoded:
            return  # `model.to` moves it.
    read = undefer(parameter) or reader_of(parameter)
    whole, dtype = parameter.shape, parameter.dtype
    shape = split.shape_of(whole) if split else whole
    if is_encoded:
        size = (math.prod(shape[:-1]), ops.encoded_bytes(shape[-1]))
        blocks = torch.empty(size, dtype=torch.uint8, device=device)
        for place, rows in _chunks(read, whole, split):
            int8.encode_rows(rows.to(device), blocks[place])
        for module, name in uses:
            int8.install(module, name, blocks, shape, dtype)
        return
    if split is None and (parameter.numel() <= _CHUNK or _can_use_as_read(read, dtype, device)):
        values = read(0, parameter.numel()).view(shape).to(device, dtype)
    else:
        values = torch.empty(shape, dtype=dtype, device=device)
        for place, rows in _chunks(read, whole, split):
            values.view(-1, shape[-1])[place] = rows
    placed = nn.Parameter(values, parameter.requires_grad)
    for module, name in uses:
        setattr(module, name, placed)


def _can_use_as_read(read: RangeReader, dtype: torch.dtype, device: torch.device) -> bool:
    """Then reading the parameter whole takes no more memory, and saves a copy."""
    return device.type == "cpu" and read(0, 1).dtype == dtype


def _chunks(
    read: RangeReader, whole: torch.Size, split: Split | None
) -> Iterator[tuple[slice, Tensor]]:
    """This rank's part of a parameter, some rows at a time, each with its place in that part."""
    width, done = whole[-1], 0
    everything = [range(math.prod(whole[:-1]))], slice(None)
    runs, columns = split.rows_and_columns(whole) if split else everything
    step = max(1, _CHUNK // width)
    for run in runs:
        for first in run[::step]:
            count = min(step, run.stop - first)
            rows = read(first * width, (first + count) * width).view(count, width)
            yield slice(done, done + count), rows[:, columns]
            done += count
