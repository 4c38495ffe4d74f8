"""Filling a shard from whole parameters' values, of which it reads only its own part."""

import copy
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from mylib.comm import Group
from mylib.zero.plan.settings import Settings
from mylib.zero.storage.placement import Allocator, Array
from mylib.zero.storage.shard import COMPUTE, CORRECTION, MASTER, Shard
from mylib.zero.storage.tiles import Tiler

# Gives the elements from `start` to `stop` of one flattened parameter.
RangeReader = Callable[[int, int], Tensor]


def allocate_masters(
    shards: Sequence[Shard], settings: Settings, allocator: Allocator
) -> list[Shard]:
    """Give master weights of their own to those that need them and have none, and list those."""
    if settings.master_bits < 32:
        compact = [shard for shard in shards if shard.layout.dtype == torch.bfloat16]
        _allocate_compact_masters(compact, settings, allocator)
        shards = [shard for shard in shards if not shard.is_stochastic]
    side_by_side = settings.optimizer.place is settings.parameters.place or all(
        map(allocator.is_on_device, (settings.parameters, settings.optimizer))
    )
    wanted = [
        shard
        for shard in shards
        if shard.arrays.get(MASTER) in (None, shard.arrays.get(COMPUTE))
        if shard.layout.dtype != torch.float32 or not side_by_side
    ]
    shapes = [(shard.numel, torch.float32) for shard in wanted]
    arrays = allocator.arrays(shapes, settings.optimizer, copied=False)
    for shard, array in zip(wanted, arrays, strict=True):
        shard.arrays[MASTER] = array
    return wanted


def _allocate_compact_masters(
    shards: Sequence[Shard], settings: Settings, allocator: Allocator
) -> None:
    """They are the compute weights, so there is nothing to copy: a correction starts as zero."""
    new = [shard for shard in shards if not shard.is_stochastic]
    for shard in new:
        shard.is_stochastic = True
    if settings.master_bits == 24:
        shapes = [(shard.numel, torch.int8) for shard in new]
        arrays = allocator.arrays(shapes, settings.optimizer, copied=False)
        for shard, array in zip(new, arrays, strict=True):
            shard.arrays[CORRECTION] = array


def allocate_weights(shard: Shard, settings: Settings, allocator: Allocator, group: Group) -> Array:
    """An array for the compute weights of one shard of stage 3."""
    if allocator.is_on_device(settings.parameters):
        return allocator.on_device(group.transport.allocate(*shard.stored_weights))
    return allocator.arrays([shard.stored_weights], settings.parameters, copied=True)[0]


def decode_weights(shard: Shard, settings: Settings, tiler: Tiler, group: Group) -> None:
    """From now on the shard stores plain weights. They are the values that its blocks stood for."""
    plain = copy.copy(shard)
    plain.curves = {}
    # Until the end it is filed under another key, so that a lack of room changes nothing.
    array = allocate_weights(plain, settings, tiler.allocator, group)
    for tile in tiler.tiles([shard.with_arrays({"plain": array}, {})], [COMPUTE], ["plain"]):
        tile.tensors["plain"].copy_(tile.tensors[COMPUTE])
    for key in (MASTER, COMPUTE):
        shard.arrays[key] = array
        del shard.curves[key]


def copy_to_masters(shards: Sequence[Shard], tiler: Tiler) -> None:
    for tile in tiler.tiles(shards, [COMPUTE], [MASTER]):
        tile.tensors[MASTER].copy_(tile.tensors[COMPUTE])


def write_values(
    shard: Shard,
    key: str,
    readers: Mapping[int, RangeReader],
    tiler: Tiler,
    *,
    overwrite: bool = False,
) -> None:
    """Set the shard's part of some parameters' values, or with `overwrite`, of all."""
    written = [key, COMPUTE] if key == MASTER else [key]
    for tile in tiler.tiles([shard], [] if overwrite else [key], written):
        target = tile.tensors[key]
        if overwrite and tile.streamed:
            target.zero_()
        for segment in tile.segments():
            if read := readers.get(segment.parameter):
                segment.of(target).copy_(read(segment.start, segment.start + segment.length))
        if key == MASTER:
            tile.refresh_compute_weights()


def reader_of(tensor: Tensor) -> RangeReader:
    flat = tensor.detach().reshape(-1)
    return lambda start, stop: flat[start:stop]
