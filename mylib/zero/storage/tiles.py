"""The one way to work on sharded state, wherever it is placed: a tile at a time.

An array in the working side's memory is used in place, as a single tile. Any other is streamed
through pooled buffers, the next tile being read and the last one written while this one is used.

Compact arrays come decoded, and are encoded again when they are written. A caller that works on
them as they are stored asks for `encoded` blocks, and for the CORRECTION beside the MASTER.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from mylib import ops
from mylib.comm import Work
from mylib.ops.codec import padded
from mylib.zero.plan.layout import Segment
from mylib.zero.plan.settings import Place
from mylib.zero.storage.compact import decoding, is_decoded, with_corrections
from mylib.zero.storage.placement import Allocator, Array, TwoHopTransfer
from mylib.zero.storage.shard import COMPUTE, MASTER, Shard

TILE_NUMEL = 1 << 21
_TILES_AHEAD = 1
_TILES_BEHIND = 2


@dataclass(eq=False)
class Tile:
    """A range of a shard, with its arrays as tensors in the working side's memory."""

    shard: Shard
    start: int  # In the bucket.
    stop: int
    tensors: dict[str, Tensor] = field(default_factory=dict)
    streamed: dict[Array, Tensor] = field(default_factory=dict)

    def segments(self) -> tuple[Segment, ...]:
        return self.shard.layout.segments(self.start, self.stop)

    def stored(self, key: str, segment: Segment) -> Tensor:
        """A segment of an array that is still encoded, or of any other, padded to whole blocks."""
        start, stop = segment.offset, padded(segment.offset + segment.length)
        if key in self.shard.curves:
            start, stop = ops.encoded_bytes(start), ops.encoded_bytes(stop)
        return self.tensors[key][start:stop]

    def follow_compute_weights(self) -> None:
        """Give the master weights the edits that were made to the compute weights."""
        master, compute = self.tensors[MASTER], self.tensors[COMPUTE]
        if compute is not master:
            master.copy_(ops.with_edits(master, compute))

    def refresh_compute_weights(self) -> None:
        """Call after writing the master weights."""
        if self.tensors[COMPUTE] is not self.tensors[MASTER]:
            self.tensors[COMPUTE].copy_(self.tensors[MASTER])


@dataclass(eq=False)
class _Transfer:
    """A tile's buffers, with the work that must finish before they are touched."""

    tile: Tile
    buffers: list[Tensor]
    works: list[Work]

    def wait(self) -> None:
        while self.works:
            self.works.pop().wait()

    def start_second_hops(self) -> None:
        for work in self.works:
            if isinstance(work, TwoHopTransfer):
                work.start_second_hop()


class Tiler:
    """Brings tiles to one side: the device or the host.

    It owns a pool of buffers for as long as it lives, and the writes that are still in flight.
    """

    def __init__(self, allocator: Allocator, side: Place, behind: int = 0) -> None:
        """`behind` tiles may be on their way back at once, if that is more than usual."""
        self.side = side
        self.copier = allocator.copier
        self._behind = max(behind, _TILES_BEHIND)
        self.allocator = allocator
        self._spare: list[Tensor] = []
        self._writing: deque[_Transfer] = deque()

    def tiles(
        self,
        shards: Iterable[Shard],
        read: Sequence[str],
        write: Sequence[str] = (),
        *,
        encoded: bool = False,
    ) -> Iterator[Tile]:
        """Each tile is valid until the next. A key that is only written starts as garbage."""
        cuts = (tile for shard in shards for tile in self._cut(shard, [*read, *write], encoded))
        reading: deque[_Transfer] = deque()
        try:
            for tile in cuts:
                reading.append(self._start_reads(tile, read, write))
                if len(reading) > _TILES_AHEAD:
                    yield from self._use(reading.popleft(), read, write, encoded)
            while reading:
                yield from self._use(reading.popleft(), read, write, encoded)
        finally:
            for abandoned in reading:
                abandoned.wait()
            self.finish_writes()

    def whole(
        self, shard: Shard, read: Sequence[str], write: Sequence[str], part: range | None = None
    ) -> Iterator[Tile]:
        """The shard, or a part of it, as one tile. Its write goes on until `finish_writes`.

        A part of an encoded array starts on a block, and comes padded to whole blocks.
        """
        part = part or range(shard.numel)
        if any(key in shard.curves for key in (*read, *write)):
            part = range(part.start, padded(part.stop))
        tile = Tile(shard, shard.start + part.start, shard.start + part.stop)
        earlier = (transfer.tile for transfer in self._writing if transfer.tile.shard is shard)
        if any(each.start < tile.stop and tile.start < each.stop for each in earlier):
            self.finish_writes()  # Or this would read, or be overtaken by, the earlier write.
        yield from self._use(self._start_reads(tile, read, write), read, write, False)

    def finish_writes(self, leave: int = 0) -> None:
        while len(self._writing) > leave:
            transfer = self._writing.popleft()
            transfer.wait()  # The buffers are about to be handed to another tile.
            self._spare += transfer.buffers

    def free_buffers(self) -> None:
        self.finish_writes()
        self._spare.clear()

    def _cut(self, shard: Shard, keys: Sequence[str], encoded: bool) -> Iterator[Tile]:
        arrays = [shard.arrays[key] for key in with_corrections(keys) if key in shard.arrays]
        resident = all(array.view(self.side) is not None for array in arrays)
        is_in_place = resident and not is_decoded(shard, keys, encoded)
        length = shard.numel if is_in_place else TILE_NUMEL
        for start in range(shard.start, shard.stop, length):
            yield Tile(shard, start, min(start + length, shard.stop))

    def _start_reads(self, tile: Tile, read: Sequence[str], write: Sequence[str]) -> _Transfer:
        transfer = _Transfer(tile, [], [])
        read, write = with_corrections(read), with_corrections(write)
        made: dict[Array, Tensor] = {}
        for key in (*read, *write):
            array = tile.shard.arrays.get(key)
            if array is None:
                continue
            start, numel = _extent(tile, key)
            if array not in made and (view := array.view(self.side)) is not None:
                made[array] = view if numel == len(view) else view[start : start + numel]
            elif array not in made:
                nbytes = numel * array.dtype.itemsize
                transfer.buffers.append(self._take_buffer(nbytes))
                made[array] = tile.streamed[array] = transfer.buffers[-1][:nbytes].view(array.dtype)
                if key in read:
                    transfer.works.append(array.start_read(start, made[array], self.side))
            tile.tensors[key] = made[array]
        return transfer

    def _use(
        self, transfer: _Transfer, read: Sequence[str], write: Sequence[str], encoded: bool
    ) -> Iterator[Tile]:
        transfer.wait()  # The tile's contents are still on their way.
        tile = transfer.tile
        if is_decoded(tile.shard, [*read, *write], encoded):
            with decoding(tile.shard, tile.tensors, read, write, encoded):
                yield tile
        else:
            yield tile
        written = {tile.shard.arrays.get(key): key for key in with_corrections(write)}
        for array, tensor in tile.streamed.items():
            if array in written:
                start, _ = _extent(tile, written[array])
                transfer.works.append(array.start_write(start, tensor, self.side))
        if tile.streamed:
            for earlier in self._writing:
                earlier.start_second_hops()  # So that the disk is done when it is waited for.
            self._writing.append(transfer)
            self.finish_writes(leave=self._behind if transfer.works else 0)

    def _take_buffer(self, nbytes: int) -> Tensor:
        self._spare.sort(key=len)
        for index, buffer in enumerate(self._spare):
            if len(buffer) >= nbytes:
                return self._spare.pop(index)
        del self._spare[:1]  # Replacing one keeps the pool from growing with each new size.
        return self.allocator.buffer(nbytes, self.side)


def _extent(tile: Tile, key: str) -> tuple[int, int]:
    """The tile's start and length in one of its shard's arrays."""
    start, numel = tile.start - tile.shard.start, tile.stop - tile.start
    if key in tile.shard.curves:
        return ops.encoded_bytes(start), ops.encoded_bytes(numel)
    return start, numel
