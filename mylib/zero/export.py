"""A sharded model's state dict, whole and on the CPU, with tied tensors still tied.

Given `parameters`, it leaves out the other sharded ones. The tensors are copies, as safetensors
would take the views of one bucket for tied weights.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from mylib.zero import access, packed
from mylib.zero.state import ZeroState


def gather_state_dict(
    state: ZeroState, key: str, label: str, parameters: Sequence[Tensor] | None = None
) -> dict[str, Any] | None:
    """With the MASTER or the COMPUTE weights. A collective, and only rank 0 gets the result."""
    world = state.topology.world
    world.exchange(label)
    state.buffers.sync_all()
    wholes = access.whole_tensors(state, key, parameters)
    if world.rank == 0:
        return _build(state, ((state.parameters[index], whole) for index, whole in wholes))
    for _ in wholes:
        pass
    return None


def local_state_dict(
    state: ZeroState, parameters: Sequence[Tensor] | None = None
) -> dict[str, Any]:
    """Below stage 3, any rank has the compute weights, and needs no collective."""
    state.weights.finish_overlap()  # The last step's all-gather may still be writing them.
    chosen = state.parameters if parameters is None else parameters
    return _build(state, ((each, each) for each in chosen))


def _build(state: ZeroState, wholes: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Any]:
    copies = {id(parameter): _copy(whole) for parameter, whole in wholes}
    entries = state.model.state_dict(keep_vars=True)
    for name, value in list(entries.items()):
        if id(value) in copies:
            entries[name] = copies[id(value)]
        elif id(value) in state.indices:
            for each in (name, *packed.scale_names(name)):
                entries.pop(each, None)
        elif isinstance(value, Tensor) and name in entries:
            entries[name] = copies[id(value)] = _copy(value)
    return entries


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
