"""Allocating a layout's arrays, and moving the model's weights into them a bucket at a time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from mylib.comm import Group
from mylib.torch_versions import alias_of
from mylib.zero import construction, host_memory
from mylib.zero.bucket import Bucket
from mylib.zero.construction import Reader
from mylib.zero.layout import BucketLayout
from mylib.zero.placement import Allocator, Place
from mylib.zero.released import nothing_like, ordinary_class
from mylib.zero.settings import Settings
from mylib.zero.tiles import COMPUTE, MASTER, Shard, Tiler


def make_shards(
    layouts: Sequence[BucketLayout], settings: Settings, allocator: Allocator, group: Group
) -> list[Shard]:
    """With room for the weights, if they are offloaded."""
    count, index = (group.size, group.rank) if settings.stage else (1, 0)
    shards = [Shard(each, index * each.numel // count, each.numel // count) for each in layouts]
    if not allocator.is_on_device(settings.parameters):
        shapes = [(shard.numel, shard.layout.dtype) for shard in shards]
        arrays = allocator.arrays(shapes, settings.parameters, copied=True)
        for shard, array in zip(shards, arrays, strict=True):
            shard.arrays[COMPUTE] = array
    return shards


def reserve(
    shards: Sequence[Shard], keys: Sequence[str], settings: Settings, allocator: Allocator
) -> None:
    """Give trained shards those of the optimizer's arrays that they need and don't yet have."""
    side_by_side = settings.optimizer.place is settings.parameters.place or all(
        map(allocator.is_on_device, (settings.parameters, settings.optimizer))
    )
    wanted = [
        (shard, key)
        for shard in shards
        for key in keys
        if shard.layout.trainable and key not in shard.arrays
        if key != MASTER or shard.layout.dtype != torch.float32 or not side_by_side
    ]
    shapes = [(shard.numel, torch.float32) for shard, _ in wanted]
    arrays = allocator.arrays(shapes, settings.optimizer, copied=False)
    for (shard, key), array in zip(wanted, arrays, strict=True):
        shard.arrays[key] = array


def check_room(
    buckets: Sequence[Bucket], moments: int, freed: int, settings: Settings, device: torch.device
) -> None:
    """Raise the GPU's out-of-memory error now, if the state won't fit once `freed` bytes are."""
    needed = 0
    for bucket in buckets:
        numel, share, width = bucket.layout.numel, bucket.shard.numel, bucket.layout.dtype.itemsize
        if settings.parameters.place is Place.DEVICE:
            needed += width * (share if settings.stage == 3 else numel)
        gradient = 4 if settings.accumulating else width
        if bucket.layout.trainable and settings.stage < 2:
            needed += gradient * numel
        if bucket.layout.trainable and settings.optimizer.place is Place.DEVICE:
            needed += (4 * (moments + (width < 4)) + gradient * (settings.stage >= 2)) * share
    torch.empty(max(needed - freed, 0), dtype=torch.uint8, device=device)


def move_in(bucket: Bucket, stage: int, allocator: Allocator, tiler: Tiler, group: Group) -> bool:
    """Fill a bucket from rank 0's parameters and free their memory. A collective.

    Says whether every rank saw all the values. If not, the whole weights have yet to be gathered.
    """
    shard, layout, whole = bucket.shard, bucket.layout, None
    deferred = [construction.undefer(parameter) for parameter in bucket.parameters]
    values = _rank_0s(
        {index: each for index, each in enumerate(bucket.parameters) if not deferred[index]}, group
    )
    if stage < 3:
        whole = group.transport.allocate(layout.numel, layout.dtype)
        ours = whole[shard.start :][: shard.numel]
        # On a GPU the users of `whole` are counted, to tell whether the script keeps a view.
        shard.arrays[COMPUTE] = allocator.on_device(alias_of(ours) if whole.is_cuda else ours)
        if shard.numel < layout.numel:
            for index, value in values.items():
                layout.members[index].of(whole).view(value.shape).copy_(value)
    elif COMPUTE not in shard.arrays:
        shard.arrays[COMPUTE] = allocator.on_device(
            group.transport.allocate(shard.numel, layout.dtype)
        )
    shard.arrays.setdefault(MASTER, shard.arrays[COMPUTE])
    readers = {
        member.parameter: deferred[index] or reader_of(values[index])
        for index, member in enumerate(layout.members)
    }
    write_values(shard, MASTER, readers, tiler, overwrite=True)
    for parameter in bucket.parameters:
        parameter.__class__ = ordinary_class(parameter)
        parameter.grad = None
        parameter.data = nothing_like(parameter.shape, layout.dtype, group.device)
    if whole is None:
        bucket.release()
    else:
        bucket.settle_in(whole)
    return not any(deferred)


def write_values(
    shard: Shard, key: str, readers: Mapping[int, Reader], tiler: Tiler, *, overwrite: bool = False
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
        if key == MASTER and tile.tensors[COMPUTE] is not target:
            tile.tensors[COMPUTE].copy_(target)


def reader_of(tensor: Tensor) -> Reader:
    flat = tensor.detach().reshape(-1)
    return lambda start, stop: flat[start:stop]


def _rank_0s(parameters: Mapping[int, nn.Parameter], group: Group) -> dict[int, Tensor]:
    """Their values, as ranks may have been seeded differently: one broadcast for each dtype."""
    values: dict[int, Tensor] = {}
    by_dtype: defaultdict[torch.dtype, list[int]] = defaultdict(list)
    for index, parameter in parameters.items():
        lot = construction.lot_of(parameter)
        if lot is not None and (parked := lot.discharge(parameter)) is not None:
            values[index] = parked  # They were rank 0's already.
        else:
            values[index] = parameter.detach()
            by_dtype[parameter.dtype].append(index)
    for dtype, indices in by_dtype.items() if group.size > 1 else ():
        sizes = [values[index].numel() for index in indices]
        flat = host_memory.scratch(sum(sizes), dtype, group.device)
        for index, part in zip(indices, flat.split(sizes), strict=True):
            value = values[index]
            values[index] = part.view(value.shape).copy_(value) if group.rank == 0 else part
        group.broadcast(flat)
    return {index: value.view(parameters[index].shape) for index, value in values.items()}
