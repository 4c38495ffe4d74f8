"""One array of the shards, such as the gradients, read and edited a parameter at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mylib import ops
from mylib.comm import Group
from mylib.zero.agreement import EditLog
from mylib.zero.plan.layout import ParameterSpec
from mylib.zero.storage.shard import Shard
from mylib.zero.storage.tiles import Tiler

# Changes a flat run of a parameter's values in place, given where in the parameter it lies.
Change = Callable[[Tensor, slice], object]


@dataclass(frozen=True)
class LocalPart:
    """This rank's part of one parameter's values, in fp32 on the device. It may be empty."""

    label: str
    index: int
    shape: torch.Size
    shard: Shard
    values: Tensor

    def gather(self, group: Group) -> Tensor:
        """The whole. Each rank that has a part broadcasts it, so nothing else is sent."""
        if self.shard.is_whole:
            return self.values.view(self.shape)
        group.check(f"the use of {self.label}")
        member, length = self.shard.members[self.index], len(self.shard.own)
        whole = self.values.new_empty(member.length)
        for rank in range(member.offset // length, -(-(member.offset + member.length) // length)):
            part = whole[
                max(rank * length - member.offset, 0) : (rank + 1) * length - member.offset
            ]
            group.broadcast(part.copy_(self.values) if rank == group.rank else part, rank)
        return whole.view(self.shape)


@dataclass(frozen=True)
class ShardDirectory:
    """Where each parameter's values are. Its containers grow when the model does."""

    shards: dict[int, Shard]
    specs: Sequence[ParameterSpec]
    tiler: Tiler  # It works on the device.
    group: Group
    edits: EditLog


class Source:
    """It owns no values, and reaches those of the shards' arrays that have its key.

    Every rank makes the same calls on it. A subclass may do them in cheaper ways.
    """

    def __init__(self, key: str, directory: ShardDirectory) -> None:
        self.group = directory.group
        self.edits = directory.edits
        self._key = key
        self._directory = directory
        self._has_queued_writes = False

    def like(self, index: int) -> tuple[torch.Size, torch.dtype]:
        """The shape and the dtype that the script sees."""
        return self._directory.specs[index].shape, torch.float32

    def label(self, index: int) -> str:
        return f"the optimizer's {self._key} of '{self._directory.specs[index].name}'"

    def is_local(self, index: int) -> bool:
        """Whether reading it takes no other rank."""
        return self._directory.shards[index].is_whole

    def local_part(self, index: int) -> LocalPart:
        values = torch.empty(0, dtype=torch.float32, device=self.group.device)
        for run, _ in self._runs(index, write=False):
            values = run.to(torch.float32, copy=True)
        shape, shard = self._directory.specs[index].shape, self._directory.shards[index]
        return LocalPart(self.label(index), index, shape, shard, values)

    def whole(self, index: int) -> Tensor:
        return self.local_part(index).gather(self.group)

    def edit(self, index: int, change: Change) -> None:
        for run, where in self._runs(index, write=True):
            change(run, where)

    def write(self, index: int, whole: Tensor) -> None:
        """Take the values of a whole. Those that it has only rounded keep their precision."""
        flat = whole.detach().reshape(-1)
        self.edit(index, lambda run, where: run.copy_(ops.with_edits(run, flat[where])))

    def scale(self, index: int, factor: Tensor | float) -> None:
        self.edit(index, lambda run, _: run.mul_(factor))

    def zero(self, index: int) -> None:
        self.edit(index, lambda run, _: run.zero_())

    def norms(self, indices: Sequence[int], order: float) -> list[Tensor]:
        return [torch.linalg.vector_norm(self.whole(index), order) for index in indices]

    def take_writes(self) -> bool:
        """Whether an edit since the last call may still be on its way from the device."""
        queued, self._has_queued_writes = self._has_queued_writes, False
        return queued

    def _runs(self, index: int, *, write: bool) -> Iterator[tuple[Tensor, slice]]:
        """This rank's part, if it has one."""
        shard, keys = self._directory.shards[index], [self._key]
        if (segment := shard.segments.get(index)) is not None:
            part = range(segment.offset, segment.offset + segment.length)
            for tile in self._directory.tiler.whole(shard, keys, keys if write else [], part):
                self._has_queued_writes |= write and bool(tile.streamed)
                run = tile.tensors[self._key][: segment.length]
                yield run, slice(segment.start, segment.start + segment.length)
            self._directory.tiler.finish_writes()
