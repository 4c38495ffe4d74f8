"""Bringing each parameter whole to one rank, its owner, and sending the result back to the shards.

The state stays in flat shards. The buckets go in rounds, of about one bucket for each rank, so the
buffers don't grow with the model. In a round, one all-to-all takes every rank's pieces to their
owners, and another takes them back. Every rank works out the same plan, from the layout alone.
"""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from mylib.comm import Group
from mylib.comm.transport import Counts
from mylib.zero.storage.placement import Array
from mylib.zero.storage.shard import Shard
from mylib.zero.storage.tiles import Tile, Tiler

# A round lasts as long as its busiest owner. It may end once that has this little over the mean.
_TOLERATED_IMBALANCE = 1.1


@dataclass(frozen=True)
class Round:
    """Some buckets whose parameters travel together, as this rank sees them."""

    slices: dict[Shard, slice]  # Where this rank's slice of each lies, among those of the round.
    counts: Counts  # What each holder sends to each owner.
    held: list[slice]  # This rank's pieces among its slices, in the order of their owners.
    owned: dict[int, list[slice]]  # The pieces of each of its parameters, among those it receives.


def plan_rounds(
    shards: Sequence[Shard], costs: Mapping[int, int], rank: int, ranks: int, bucket_numel: int
) -> list[Round]:
    """For the parameters in `costs`, which says how much work each is for its owner."""
    costs = {index: cost for index, cost in costs.items() if cost}  # An empty one has no pieces.
    rounds: list[Round] = []
    filling: list[Shard] = []
    members: dict[int, int] = {}
    shards = [shard for shard in shards if not costs.keys().isdisjoint(shard.members)]
    for shard in shards:
        filling.append(shard)
        members |= {index: costs[index] for index in shard.members if index in costs}
        buckets_each = sum(len(each.own) for each in filling) / bucket_numel
        is_last = shard is shards[-1]
        if is_last or (buckets_each >= 0.5 and len(members) >= ranks):
            owners, busiest = choose_owners(members, ranks)
            is_balanced = busiest * ranks <= _TOLERATED_IMBALANCE * sum(members.values())
            if is_last or is_balanced or buckets_each >= 2:
                rounds.append(_route(filling, owners, rank, ranks))
                filling, members = [], {}
    return rounds


def choose_owners(costs: Mapping[int, int], ranks: int) -> tuple[dict[int, int], int]:
    """The dearest go first, each to the rank with the least work. Also gives the largest load."""
    loads, owners = [(0, rank) for rank in range(ranks)], {}
    for index in sorted(costs, key=lambda each: -costs[each]):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + costs[index], owners[index]))
    return owners, max(loads)[0]


def _route(shards: Sequence[Shard], owners: Mapping[int, int], rank: int, ranks: int) -> Round:
    starts = accumulate((len(shard.own) for shard in shards), initial=0)
    slices = {s: slice(at, at + len(s.own)) for s, at in zip(shards, starts, strict=False)}
    counts = np.zeros((ranks, ranks), dtype=np.int64)
    held: list[slice] = []
    owned: dict[int, list[slice]] = {index: [] for index in owners if owners[index] == rank}
    received = 0
    pieces = sorted(
        (holder, owners[index], index, place.start + start, length)
        for shard, place in slices.items()
        for index in shard.members.keys() & owners
        for holder, start, length in _pieces_of(shard, index)
    )
    for holder, owner, index, start, length in pieces:
        counts[holder, owner] += length
        if holder == rank:
            held.append(slice(start, start + length))
        if owner == rank:
            # A lone rank sends nothing, and finds its parameters where they lie.
            at = received if ranks > 1 else start
            owned[index].append(slice(at, at + length))
            received += length
    return Round(slices, counts, held, owned)


def _pieces_of(shard: Shard, index: int) -> Iterator[tuple[int, int, int]]:
    """Each rank whose slice has a piece of the parameter, with the piece's start and length."""
    member, length = shard.members[index], len(shard.own)
    start, stop = member.offset, member.offset + member.length
    while start < stop:
        holder, offset = divmod(start, length)
        yield holder, offset, min(length - offset, stop - start)
        start += length - offset


class Relay:
    """Carries one array to the owners and back. It owns buffers on the device that fit any round.

    Make one for each step: activations are gone by then, so its memory adds nothing to their peak.
    """

    def __init__(self, rounds: Sequence[Round], dtype: torch.dtype, group: Group) -> None:
        def largest(measure: Callable[[Round], int]) -> int:
            return max(1, *map(measure, rounds))

        self._group = group
        numel = largest(lambda round_: sum(len(shard.own) for shard in round_.slices))
        self.slices = self._received = torch.empty(numel, dtype=dtype, device=group.device)
        if group.size > 1:
            allocate, rank = group.transport.allocate, group.rank
            self._sent = allocate(largest(lambda each: int(each.counts[rank].sum())), dtype)
            self._received = allocate(largest(lambda each: int(each.counts[:, rank].sum())), dtype)

    def send_to_owners(self, round_: Round) -> None:
        if self._group.size > 1:
            for piece, packed in self._packing(round_):
                packed.copy_(piece)
            self._group.note("the sending of whole parameters to their owners")
            self._group.start_all_to_all(self._received, self._sent, round_.counts).wait()

    def whole(self, round_: Round, index: int) -> Tensor:
        """A flat copy of a parameter that this rank owns."""
        return torch.cat([self._received[piece] for piece in round_.owned[index]])

    def put(self, round_: Round, index: int, whole: Tensor) -> None:
        pieces = [self._received[piece] for piece in round_.owned[index]]
        runs = whole.reshape(-1).split([len(piece) for piece in pieces])
        for piece, run in zip(pieces, runs, strict=True):
            piece.copy_(run)

    def send_back(self, round_: Round) -> None:
        if self._group.size > 1:
            self._group.note("the sending of whole parameters back to the shards")
            self._group.start_all_to_all(self._sent, self._received, round_.counts.T).wait()
            for piece, packed in self._packing(round_):
                piece.copy_(packed)

    def _packing(self, round_: Round) -> Iterator[tuple[Tensor, Tensor]]:
        pieces = [self.slices[piece] for piece in round_.held]
        lengths = [len(piece) for piece in pieces]
        return zip(pieces, self._sent[: sum(lengths)].split(lengths), strict=True)


def tiles_with_relays(
    tiler: Tiler,
    group: Group,
    round_: Round,
    relays: Mapping[str, Relay],
    read: Sequence[str],
    write: Sequence[str],
    *,
    encoded: bool = False,
) -> Iterator[Tile]:
    """The round's tiles, in which each relay's slices are one more array, under its key."""

    def with_arrays(shard: Shard, tensors: Mapping[str, Tensor]) -> Shard:
        arrays: dict[str, Array] = {k: tiler.allocator.on_device(t) for k, t in tensors.items()}
        return shard.with_arrays(arrays, {})

    slices = {
        shard: {key: relay.slices[place] for key, relay in relays.items()}
        for shard, place in round_.slices.items()
    }
    if all(shard.numel == len(shard.own) for shard in slices):
        yield from tiler.tiles(
            map(with_arrays, slices, slices.values()), read, write, encoded=encoded
        )
        return
    # In stage 0 a rank updates whole buckets, and still relays only its own slice of each.
    for shard, own in slices.items():
        wholes = {key: each.new_empty(shard.numel) for key, each in own.items()}
        for key in filter(wholes.__contains__, read):
            group.note("the all-gather of the owners' results")
            group.start_all_gather(wholes[key], own[key]).wait()
        yield from tiler.tiles([with_arrays(shard, wholes)], read, write, encoded=encoded)
        for key in filter(wholes.__contains__, write):
            own[key].copy_(shard.own_slice(wholes[key]))
