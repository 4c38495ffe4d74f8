"""The groups that the ranks train in, each named for its job."""

import atexit
import ctypes
import os
import weakref
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mylib.comm.group import Group
from mylib.comm.machines import Machines, machine_id
from mylib.comm.world import chosen_transport, join, leave, local_device
from mylib.torch_versions import process_groups


class Grid(NamedTuple):
    """A group's ranks as rows of neighbours: `rank = across.rank * within.size + within.rank`."""

    within: Group  # This rank's row: consecutive ranks, which have the fastest links.
    across: Group  # This rank's column: the rank at the same place in each row.


@dataclass(frozen=True)
class Topology:
    """Jobs that fall to the same ranks share one `Group`, and so one log of collectives.

    Without `shard_ranks` all ranks share one copy of the state, so `shard` is the world, and each
    rank is alone in `replicate`. Unless sequences are split, `batch` is the world too.
    """

    world: Group  # Starts from rank 0's weights, decides on each step, and saves.
    shard: Group  # Divides a copy of the state, by reduce-scatter and all-gather.
    replicate: Group  # Holds the same shard, in different copies of the state.
    batch: Group  # Takes different batches, whose gradients are averaged.
    sequence: Group  # Takes the same batch, and splits its tokens.

    @classmethod
    def open(cls, device: torch.device, transport: str) -> "Topology":
        """A collective."""
        ranks = tuple(range(dist.get_world_size()))
        world = Group(device, (ranks,), transport)
        world.heartbeat.start(world.exchange)
        # A lone rank sends nothing, and gloo is the transport that then sets nothing up.
        alone = Group(device, tuple((rank,) for rank in ranks), "gloo")
        return cls(world=world, shard=world, replicate=alone, batch=world, sequence=alone)

    def with_sequence_groups(self, size: int, transport: str) -> "Topology":
        """A collective. Neighbours share a sequence, as they have the fastest links."""
        ranks = self.world.ranks
        neighbours = tuple(ranks[start : start + size] for start in range(0, len(ranks), size))
        # Even if it has every rank, or its all-to-alls would queue behind the gradients.
        sequence = Group(self.device, neighbours, transport, self.world.heartbeat)
        sequence.follow(self.world)
        strided = tuple(ranks[start::size] for start in range(size))
        batch = Group(self.device, strided, "gloo", self.world.heartbeat)
        return replace(self, batch=batch, sequence=sequence)

    def with_replicas(self, shard_ranks: int) -> "Topology":
        """A collective. Each group of that many neighbours holds a whole copy of the state."""
        if shard_ranks == self.world.size:
            return self
        shard, replicate = _grid(self.world, shard_ranks, self.world.size)
        return replace(self, shard=shard, replicate=replicate)

    def subdivide(self, size: int) -> Grid:
        """`shard`, in groups of `size` neighbours. The first call for a size is a collective."""
        return _grid(self.world, size, self.shard.size)

    @property
    def machines(self) -> Machines:
        return self.world.machines

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def has_failed(self) -> bool:
        return any(group.failure is not None for group in vars(self).values())


def _grid(world: Group, width: int, span: int) -> Grid:
    """Each run of `span` of the world's ranks, in rows of `width`."""
    if width < 1 or span % width:
        raise ValueError(f"Groups of {width} don't divide {span} ranks.")
    ranks = world.ranks
    rows = tuple(ranks[start : start + width] for start in range(0, world.size, width))
    columns = tuple(
        ranks[start + place : start + span : width]
        for start in range(0, world.size, span)
        for place in range(width)
    )
    return Grid(world.subgroup(rows), world.subgroup(columns))


# By device, transport and machine, and then by the size of the sequence groups.
_topologies: dict[tuple[torch.device, str, bytes], dict[int, Topology]] = {}
_default_group: weakref.ref[Any] | None = None


def current_topology(sequence_size: int = 1) -> Topology:
    """The one that this process's engines share, so that their collectives are checked together.

    It lasts until exit, a failure, or the end of torch's default group. Opening it is a collective.
    """
    global _default_group
    device, transport = local_device(), chosen_transport()
    key = (device, transport, machine_id())
    known = _default_group and _default_group()
    if known is None or known is not dist.group.WORLD:
        _close_all()  # Their process groups went with the default group that the user destroyed.
    join()
    _default_group = weakref.ref(dist.group.WORLD)
    if any(each.has_failed for each in _topologies.get(key, {}).values()):
        _close(_topologies.pop(key))
    if key not in _topologies:
        _topologies[key] = {1: Topology.open(device, transport)}
        # Registered after `join`'s handler, so that it runs before that one.
        atexit.unregister(_close_all)
        atexit.register(_close_all)
    by_size = _topologies[key]
    if sequence_size not in by_size:
        by_size[sequence_size] = by_size[1].with_sequence_groups(sequence_size, transport)
    return by_size[sequence_size]


def _close(by_size: dict[int, Topology]) -> None:
    for group in dict.fromkeys(g for each in by_size.values() for g in vars(each).values()):
        group.close()


def _close_all() -> None:
    while _topologies:
        _close(_topologies.popitem()[1])


def _never_close() -> None:
    """In a forked child, which lacks gloo's threads and would hang or crash in ending them."""
    if dist.is_initialized():
        atexit.unregister(_close_all)
        atexit.unregister(leave)
        # A reference that is never dropped keeps the destructors from running at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([dict(_topologies), process_groups()]))


os.register_at_fork(after_in_child=_never_close)
