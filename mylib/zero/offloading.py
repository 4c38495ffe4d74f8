"""`offload_states`: lending a GPU's memory to something else, such as generation, between steps.

This file finds the arrays of each kind, and `storage/offloader.py` moves them.
"""

import warnings
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from mylib.errors import MylibError
from mylib.torch_versions import (
    AutogradCall,
    consumers_behind,
    in_backward,
    next_node_number,
    node_number,
)
from mylib.zero.params.bucket import ResidentBucket
from mylib.zero.params.placeholder import Placeholder
from mylib.zero.plan.settings import Place
from mylib.zero.state import ZeroState
from mylib.zero.storage.offloader import Kind, Movable
from mylib.zero.storage.placement import Array, MemoryArray
from mylib.zero.storage.shard import COMPUTE, CORRECTION, GRAD, MASTER

# An attribute of each offloaded parameter, as the model may outlive its engine.
_OFFLOADER = "_mylib_offloader"


class Offloaded(Placeholder):
    """A parameter below stage 3 whose values are on the host. A use of them reloads the weights."""

    @classmethod
    def on_use(cls, operands: list[nn.Parameter]) -> None:
        for parameter in operands:
            if isinstance(parameter, Offloaded):
                vars(parameter)[_OFFLOADER].reload(Kind.lp_params)

    def __repr__(self: Any) -> str:
        return f"Parameter(offloaded to the host, shape={tuple(self.shape)}, dtype={self.dtype})"


def offload(zero: ZeroState, kinds: Collection[Kind], *, pin: bool) -> None:
    """Every rank calls it, as in stage 3 it releases weights that they will gather together."""
    if in_backward():
        raise MylibError("offload_states was called during a backward pass. Call it after that.")
    zero.weights.release_idle()
    if zero.topology.device.type == "cpu":
        return
    zero.gradients.finish_reductions()  # A backward pass that failed may have left some running.
    for binding in zero.bindings:
        binding.forget_views()
    if Kind.contiguous_grad_buffer in kinds:
        zero.gradients.tiler.free_buffers()
        zero.directory.tiler.free_buffers()
    finders = {
        Kind.optim_states: _optimizer_state,
        Kind.hp_params: _master_weights,
        Kind.lp_grads: _gradients,
        Kind.lp_params: _compute_weights,
    }
    # Training couldn't use tensors that were made for inference.
    with torch.inference_mode(False), torch.no_grad():
        for kind in filter(kinds.__contains__, finders):
            zero.offloader.offload(kind, list(finders[kind](zero)), pin=pin)
    torch.cuda.empty_cache()


def reload_for_backward(zero: ZeroState, call: AutogradCall) -> None:
    """Autograd reads saved parameters in C++, where no placeholder notices, and would find NaN.

    A graph that is newer than the offload is another model's, or it would have reloaded them.
    """
    if zero.settings.stage < 3 and zero.offloader.has(Kind.lp_params):
        numbers = map(node_number, consumers_behind(call.roots))
        if any(number < zero.first_node_after_offload for number in numbers):
            zero.offloader.reload(Kind.lp_params)


def _on_gpu(arrays: Iterable[Array | None]) -> Iterator[MemoryArray]:
    for array in arrays:
        if isinstance(array, MemoryArray) and array.place is Place.DEVICE and not array.reload:
            yield array


def _optimizer_state(zero: ZeroState) -> Iterator[Movable]:
    for binding in zero.bindings:
        for shard in binding.state.shards.values():
            yield from map(Movable.of, _on_gpu(map(shard.arrays.get, binding.state.keys)))


def _master_weights(zero: ZeroState) -> Iterator[Movable]:
    for bucket in zero.buckets:
        arrays = bucket.shard.arrays
        key = CORRECTION if arrays[MASTER] is arrays[COMPUTE] else MASTER
        yield from map(Movable.of, _on_gpu([arrays.get(key)]))


def _gradients(zero: ZeroState) -> Iterator[Movable]:
    for bucket in zero.gradients.buckets:
        for array in _on_gpu([bucket.shard.arrays.get(GRAD)]):
            yield zero.gradients.movable(bucket, array)
    if zero.gradients.quantized is not None:
        yield from map(Movable.of, _on_gpu(zero.gradients.quantized.arrays()))


def _compute_weights(zero: ZeroState) -> Iterator[Movable]:
    # TorchScript reads its parameters where no placeholder can notice.
    is_scripted = any(isinstance(each, torch.jit.ScriptModule) for each in zero.model.modules())
    staying = []
    for bucket in zero.buckets:
        for array in _on_gpu([bucket.shard.arrays[COMPUTE]]):
            if not isinstance(bucket, ResidentBucket):
                yield Movable.of(array)
                continue
            bucket.write_back()
            if is_scripted or bucket.is_viewed():
                staying.append(bucket)
                continue
            assert bucket.whole is not None
            let_go, take_back = partial(_let_go, zero, bucket), partial(_take_back, bucket)
            yield Movable(array, bucket.whole, let_go, take_back)
    if staying:
        warnings.warn(
            f"offload_states leaves the weights of {len(staying)} bucket(s) on the GPU, such as "
            f"{staying[0].label}, as they are in use. Delete any view of them, such as p.data or a "
            "state dict, and any loss that has had no backward pass. TorchScript's always stay.",
            stacklevel=4,
        )


def _let_go(zero: ZeroState, bucket: ResidentBucket) -> None:
    zero.first_node_after_offload = next_node_number()
    bucket.let_go(Offloaded)
    for parameter in bucket.parameters:
        vars(parameter)[_OFFLOADER] = zero.offloader


def _take_back(bucket: ResidentBucket, whole: torch.Tensor) -> None:
    for parameter in bucket.parameters:
        del vars(parameter)[_OFFLOADER]
    bucket.take_back(whole)
