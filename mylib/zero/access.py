"""Reading and writing sharded state by parameter: as this rank's pieces, or as whole tensors."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mylib.errors import MylibError
from mylib.zero.assembly import reader_of, write_values
from mylib.zero.bucket import Bucket
from mylib.zero.gradients import Contents
from mylib.zero.tiles import COMPUTE, GRAD, MASTER
from mylib.zero.update import plain_numbers

if TYPE_CHECKING:
    from mylib.zero.state import ZeroState


@dataclass(frozen=True)
class Piece:
    """A flat run of one parameter's master weights, or of one key of its optimizer state."""

    name: str
    key: str
    start: int
    tensor: Tensor


class Access:
    """A key is "weight", "grad" or one of `keys`. Frozen parameters have only the first."""

    def __init__(self, state: "ZeroState") -> None:
        self._state = state
        self._bucket_of = {
            member.parameter: bucket for bucket in state.buckets for member in bucket.layout.members
        }

    @property
    def keys(self) -> tuple[str, ...]:
        """What a checkpoint holds for a trained parameter."""
        return (MASTER, *self._state.updater.state_keys)

    def buckets_of(self, parameters: Iterable[Tensor]) -> list[Bucket]:
        indices = sorted(self._state.indices.get(id(parameter), -1) for parameter in parameters)
        return list(dict.fromkeys(self._bucket_of[index] for index in indices if index >= 0))

    def pieces(self, keys: Sequence[str], *, write: bool = False) -> Iterator[Piece]:
        """Each is valid until the next, and no collective is involved.

        To read, every element comes up on exactly one rank. To `write`, it comes up, with its
        present value, wherever it is held; call `settle` on all ranks before, and `publish` after.
        """
        state = self._state
        state.adopt_edits()
        if write:
            state.await_device()
        written = [*keys, *[COMPUTE] * (MASTER in keys)] if write else []
        for tile in state.tiler.tiles([bucket.shard for bucket in state.buckets], keys, written):
            layout, low, high = tile.shard.layout, tile.start, tile.stop
            if not write:
                length = layout.numel // state.group.size
                low, high = (
                    max(low, state.group.rank * length),
                    min(high, (state.group.rank + 1) * length),
                )
            for key in filter(tile.tensors.__contains__, keys):
                run = tile.tensors[key][low - tile.start :]
                for segment in layout.segments(low, high):
                    name = state.specs[segment.parameter].name
                    yield Piece(name, key, segment.start, segment.of(run))
            if COMPUTE in written and tile.tensors[COMPUTE] is not tile.tensors[MASTER]:
                tile.tensors[COMPUTE].copy_(tile.tensors[MASTER])

    def scalars(self) -> dict[str, dict[str, Any]]:
        """Each trained parameter's "step" and other single numbers, by name. A collective."""
        state, updater = self._state, self._state.updater
        ours = {index: plain_numbers(each) for index, each in updater.scalars.items()}
        answers = state.group.exchange("the optimizer's counters", json.dumps(ours).encode())
        merged = {
            int(index): each for answer in answers for index, each in json.loads(answer).items()
        }
        return {
            spec.name: merged.get(index, {}) | {"step": int(updater.steps[index])}
            for index, spec in enumerate(state.specs)
            if spec.group is not None
        }

    def set_scalars(self, scalars: Mapping[str, Mapping[str, Any]]) -> None:
        updater = self._state.updater
        for index, spec in enumerate(self._state.specs):
            if spec.name in scalars:
                updater.steps[index] = scalars[spec.name].get("step", 1)
                updater.scalars[index] = dict(scalars[spec.name])

    def whole_tensors(
        self, key: str = MASTER, parameters: Iterable[Tensor] | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Each parameter's index and whole value, a bucket at a time. Every rank exhausts it.

        The tensors are views on the device: copy those that you keep.
        """
        state = self._state
        buckets = state.buckets if parameters is None else self.buckets_of(parameters)
        state.adopt_edits(buckets)
        for bucket in buckets:
            if key in bucket.shard.arrays:
                views = bucket.views_of(self._gather(bucket, key))
                yield from zip(
                    [each.parameter for each in bucket.layout.members], views, strict=True
                )

    def get(self, parameter: Tensor, key: str) -> Tensor | None:
        """A copy of one whole value, or None if it doesn't exist now. A collective."""
        index = self._state.indices[id(parameter)]
        if key == GRAD and not self._has_gradient(index):
            return None
        return next(
            (each.clone() for i, each in self.whole_tensors(key, [parameter]) if i == index), None
        )

    def set(self, parameter: Tensor, key: str, value: Tensor) -> None:
        """Every rank gives the same whole value. A collective."""
        state, index = self._state, self._state.indices[id(parameter)]
        bucket, spec = self._bucket_of[index], state.specs[index]
        if value.shape != spec.shape:
            raise MylibError(
                f"'{spec.name}' has shape {tuple(spec.shape)}, not {tuple(value.shape)}."
            )
        if key not in bucket.shard.arrays or (key == GRAD and not self._has_gradient(index)):
            raise MylibError(
                f"'{spec.name}' has no {key!r} now. A trained parameter has "
                f"{', '.join(self.keys)}, "
                "and a gradient between engine.backward() and engine.step()."
            )
        state.adopt_edits([bucket])
        state.await_device()
        write_values(bucket.shard, key, {index: reader_of(value)}, state.tiler)
        if key == GRAD:
            state.gradients.recount(bucket)
        elif key == MASTER:
            state.group.exchange(f"the setting of '{spec.name}'")
            state.end_prefetch()
            state.publish([bucket])

    def full_state_dict(self) -> dict[str, Any] | None:
        state = self._state
        state.group.exchange("engine.full_state_dict()")
        state.sync_buffers()
        keeps = state.group.rank == 0
        weights = {
            index: each.to("cpu", copy=True) for index, each in self.whole_tensors() if keeps
        }
        if not keeps:
            return None
        entries = state.model.state_dict(keep_vars=True)
        for name, value in entries.items():
            if id(value) in state.indices:
                entries[name] = weights[state.indices[id(value)]]
            elif isinstance(value, Tensor):
                entries[name] = value.detach().to("cpu", copy=True)
        return entries

    def _has_gradient(self, index: int) -> bool:
        state = self._state
        state.reducer.reduce_remainder()
        state.await_device()
        used = state.group.any(f"the gradient of '{state.specs[index].name}'", state.gradients.used)
        return (
            bool(used[index])
            and state.gradients.contents[self._bucket_of[index]] is Contents.REDUCED
        )

    def _gather(self, bucket: Bucket, key: str) -> Tensor:
        state, shard = self._state, bucket.shard
        state.group.exchange(f"the reading of {key} in {bucket.label}")
        whole = torch.empty(
            bucket.layout.numel, dtype=shard.arrays[key].dtype, device=state.group.device
        )
        for tile in state.tiler.tiles([shard], [key]):
            whole[tile.start : tile.stop].copy_(tile.tensors[key])
        if shard.numel < bucket.layout.numel:
            state.group.start_gather(whole, bucket.own_slice(whole)).wait()
        return whole
