"""Reading and writing sharded state by parameter: as this rank's pieces, or as whole tensors.

A key is MASTER, COMPUTE, GRAD or one of the optimizer's. Frozen parameters have the first two.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mylib.ops import Curve
from mylib.zero.params.bucket import Bucket
from mylib.zero.state import ZeroState
from mylib.zero.storage.compact import dtype_of, with_corrections
from mylib.zero.storage.filling import reader_of, write_values
from mylib.zero.storage.shard import COMPUTE, CORRECTION, MASTER
from mylib.zero.storage.tiles import Tile


@dataclass(frozen=True)
class Piece:
    """A flat run of one key of one parameter. It is valid until the next piece is taken."""

    name: str
    key: str
    start: int
    tensor: Tensor
    # The parameter's offset in its bucket, and the length of each rank's slice of that bucket.
    slicing: tuple[int, int]
    # A compact run is as it is stored, and padded to whole blocks.
    curve: Curve | None = None  # If `tensor` is blocks of the codec.
    corrections: Tensor | None = None  # If it is the first 16 bits of 24.


def pieces_to_read(state: ZeroState, keys: Sequence[str]) -> Iterator[Piece]:
    """Every element comes up on exactly one rank. No collective is involved."""
    if MASTER in keys:
        state.weights.adopt_edits()
    state.await_device()
    if state.topology.replicate.rank == 0:
        shards = map(state.shard_of, state.buckets)
        for tile in state.tiler.tiles(shards, with_corrections(keys), encoded=True):
            own = tile.shard.own
            start, stop = max(tile.start, own.start), min(tile.stop, own.stop)
            yield from _pieces(state, tile, keys, start, stop, corrections=True)


def pieces_to_write(state: ZeroState, keys: Sequence[str]) -> Iterator[Piece]:
    """Every element comes up, with its present value, on each rank that holds it.

    Master weights of 24 bits come in float32. Take them inside `weights.rewriting`.
    """
    state.await_device()
    written = [*keys, COMPUTE] if MASTER in keys else keys
    for tile in state.tiler.tiles(map(state.shard_of, state.buckets), keys, written, encoded=True):
        yield from _pieces(state, tile, keys, tile.start, tile.stop, corrections=False)
        if MASTER in keys:
            tile.refresh_compute_weights()


def whole_tensors(
    state: ZeroState, key: str, parameters: Iterable[Tensor] | None = None
) -> Iterator[tuple[int, Tensor]]:
    """Each parameter's index and whole weights, a bucket at a time. Every rank exhausts it.

    `key` is MASTER or COMPUTE. The tensors are views on the device: copy those that you keep.
    """
    chosen = state.parameters if parameters is None else list(parameters)
    wanted, buckets = {state.indices.get(id(each)) for each in chosen}, state.buckets_of(chosen)
    state.weights.adopt_edits(buckets)
    for bucket in buckets:
        views = bucket.views_of(_all_gather(state, bucket, key))
        for index, view in zip(bucket.indices, views, strict=True):
            if index in wanted:
                yield index, view


def set_master(state: ZeroState, parameter: Tensor, value: Tensor) -> None:
    """Every rank gives the same whole value. A collective."""
    index = state.indices[id(parameter)]
    bucket = state.bucket_of[index]
    with state.weights.rewriting(f"the setting of '{state.specs[index].name}'", [bucket]):
        state.await_device()
        write_values(bucket.shard, MASTER, {index: reader_of(value)}, state.tiler)


def _pieces(
    state: ZeroState, tile: Tile, keys: Sequence[str], start: int, stop: int, *, corrections: bool
) -> Iterator[Piece]:
    segments = [
        replace(each, offset=each.offset + start - tile.start)
        for each in tile.shard.layout.segments(start, stop)
    ]
    for key in filter(tile.tensors.__contains__, keys):
        curve = tile.shard.curves.get(key)
        is_split = corrections and key == MASTER and CORRECTION in tile.tensors
        for each in segments:
            run = tile.stored(key, each) if curve or is_split else each.of(tile.tensors[key])
            low_bits = tile.stored(CORRECTION, each) if is_split else None
            slicing = tile.shard.members[each.parameter].offset, len(tile.shard.own)
            name = state.specs[each.parameter].name
            yield Piece(name, key, each.start, run, slicing, curve, low_bits)


def _all_gather(state: ZeroState, bucket: Bucket, key: str) -> Tensor:
    group, shard = state.topology.shard, bucket.shard
    group.exchange(f"the reading of {key} in {bucket.label}")
    whole = torch.empty(bucket.layout.numel, dtype=dtype_of(shard, key), device=group.device)
    for tile in state.tiler.tiles([shard], [key]):
        whole[tile.start : tile.stop].copy_(tile.tensors[key])
    if not shard.is_whole:
        group.start_all_gather(whole, shard.own_slice(whole)).wait()
    return whole
