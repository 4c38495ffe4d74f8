"""Getting a batch ready for the model: onto the engine's GPU, and in the dtype that it asks for."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from mylib.config import ResolvedConfig
from mylib.nested import map_tensors, tensors_in
from mylib.torch_versions import is_compiling


def prepare(batch: Any, config: ResolvedConfig, device: torch.device) -> Any:
    if config.fp16.enabled and config.fp16.auto_cast:
        batch = map_tensors(batch, lambda each: each.half() if each.is_floating_point() else each)
    return batch if device.type == "cpu" else _to_device(batch, device)


def _to_device(batch: Any, device: torch.device) -> Any:
    """If some tensor is off the host already, the caller chose each one's place, and none moves."""
    if not all(tensor.device.type == "cpu" for tensor in tensors_in(batch)):
        return batch
    moved: dict[int, Any] = {}

    def move(value: Any) -> Any:
        if is_compiling():
            return value.to(device)
        # One tensor given twice stays one, as attention tests for with `query is key`.
        if id(value) not in moved:
            moved[id(value)] = _upload(value, device)
        return moved[id(value)]

    return map_tensors(batch, move, leaves=(PackedSequence,))


def _upload(value: Any, device: torch.device) -> Any:
    if type(value) is not Tensor or value.layout is not torch.strided:
        return value.to(device)
    # A copy from pageable memory makes the host wait. Even a pinned tensor is copied first, as the
    # caller may refill it before the GPU has read it.
    pinned = torch.empty_like(value, device="cpu", pin_memory=True).copy_(value)
    return pinned.to(device, non_blocking=True)
