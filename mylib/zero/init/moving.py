"""Allocating the shards' arrays, and moving the model's weights into them a bucket at a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor, nn

from mylib.comm import Group, Topology
from mylib.config.memory import MASTER_BYTES
from mylib.torch_versions import ignoring_subclasses, spectral_norm_vectors
from mylib.zero import packed
from mylib.zero.cpu import host_memory
from mylib.zero.init.deferred import undefer
from mylib.zero.init.partitioning import partitioner_of
from mylib.zero.params.bucket import Bucket, ResidentBucket
from mylib.zero.params.buffers import broadcast_coalesced
from mylib.zero.params.placeholder import nan_like, ordinary_class
from mylib.zero.params.sharded_bucket import ShardedBucket
from mylib.zero.params.zeropp_bucket import ZeroPlusPlusBucket
from mylib.zero.plan.inventory import Inventory
from mylib.zero.plan.layout import Form
from mylib.zero.plan.settings import Place, Settings
from mylib.zero.storage.filling import allocate_masters, allocate_weights, reader_of, write_values
from mylib.zero.storage.shard import COMPUTE, MASTER
from mylib.zero.storage.tiles import Tiler


def move_in(
    buckets: Sequence[Bucket],
    allocate_the_rest: Callable[[], None],
    state_bytes: float,
    settings: Settings,
    tiler: Tiler,
    topology: Topology,
) -> list[Bucket]:
    """Allocate the state and fill it. A lack of room is found before the model is touched.

    `allocate_the_rest` makes the gradients, and `state_bytes` an element for the optimizer. Returns
    the buckets of which each rank has read only its shard, and so must yet be gathered.
    """
    shards, allocator = [bucket.shard for bucket in buckets], tiler.allocator
    trained = [bucket.shard for bucket in buckets if bucket.specs[0].trained]
    if not allocator.is_on_device(settings.parameters):
        shapes = [shard.stored_weights for shard in shards]
        arrays = allocator.arrays(shapes, settings.parameters, copied=True)
        for shard, array in zip(shards, arrays, strict=True):
            shard.arrays[COMPUTE] = array
    with ignoring_subclasses():
        parameters = (each for bucket in buckets for each in bucket.parameters)
        on_gpu = sum(each.untyped_storage().nbytes() for each in parameters if each.is_cuda)
    # A model that is on the GPU makes room for the state as it moves in.
    if on_gpu and settings.optimizer.place is not Place.DISK:
        _check_room(buckets, state_bytes, on_gpu, settings, topology.device)
    else:
        allocate_masters(trained, settings, allocator)
        allocate_the_rest()
    incomplete = []
    for bucket in buckets:
        allocate_masters([bucket.shard] * bucket.specs[0].trained, settings, allocator)
        if not _move_bucket_in(bucket, settings, tiler, topology):
            incomplete.append(bucket)
    allocate_the_rest()
    if rounded := [b for b in buckets if isinstance(b, ZeroPlusPlusBucket) and b.may_quantize]:
        # An infinity, as in a mask, would turn the rest of its block into NaN.
        for bucket in compress(rounded, _have_non_finite(rounded, tiler, topology.world)):
            bucket.may_quantize = False
    return incomplete


def move_the_rest(
    model: nn.Module, inventory: Inventory, dtype: torch.dtype | None, group: Group
) -> None:
    """Buffers, and the parameters that no bucket holds, go to the device and keep their dtype."""
    moved: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.device != group.device:
                setattr(module, name, moved.setdefault(buffer, buffer.to(group.device)))
        for name in spectral_norm_vectors(module) if dtype else ():  # They multiply the weight.
            setattr(module, name, module.get_buffer(name).to(dtype))
    for parameter in [each for each in model.parameters() if id(each) not in inventory.indices]:
        parameter.data = parameter.to(group.device).data
        broadcast_coalesced([parameter], group)


def _check_room(
    buckets: Sequence[Bucket],
    state_bytes: float,
    freed: int,
    settings: Settings,
    device: torch.device,
) -> None:
    """Raise the GPU's out-of-memory error now, if the state won't fit once `freed` bytes are."""
    needed = 0
    for bucket in buckets:
        numel, share, width = bucket.layout.numel, bucket.shard.numel, bucket.layout.dtype.itemsize
        if settings.parameters.place is Place.DEVICE:
            length, stored = bucket.shard.stored_weights
            needed += stored.itemsize * (length if settings.stage == 3 else numel)
        gradient = 4 if settings.accumulating else width
        if bucket.specs[0].trained and settings.stage < 2:
            needed += gradient * numel
        if bucket.specs[0].trained and settings.optimizer.place is Place.DEVICE:
            master = MASTER_BYTES[settings.master_bits] * (width < 4)
            needed += int((state_bytes + master + gradient * (settings.stage >= 2)) * share)
    torch.empty(max(needed - freed, 0), dtype=torch.uint8, device=device)


def _move_bucket_in(bucket: Bucket, settings: Settings, tiler: Tiler, topology: Topology) -> bool:
    """Fill a bucket from rank 0's parameters and free their memory. A collective.

    Says whether every rank saw all the values. If not, the whole weights have yet to be gathered.
    """
    shard, layout, allocator = bucket.shard, bucket.layout, tiler.allocator
    world = topology.world
    deferred = [undefer(parameter) for parameter in bucket.parameters]
    values = _rank_0_values(
        {index: each for index, each in enumerate(bucket.parameters) if not deferred[index]}, world
    )
    if isinstance(bucket, ResidentBucket):
        views = bucket.allocate()
        for index, value in values.items() if not shard.is_whole else ():
            views[index].copy_(value)
    elif COMPUTE not in shard.arrays:
        shard.arrays[COMPUTE] = allocate_weights(shard, settings, allocator, topology.shard)
    shard.arrays.setdefault(MASTER, shard.arrays[COMPUTE])
    readers = {
        member.parameter: deferred[index] or reader_of(values[index])
        for index, member in enumerate(layout.members)
    }
    write_values(shard, MASTER, readers, tiler, overwrite=True)
    if shard.has_encoded_weights and _have_non_finite([bucket], tiler, world)[0]:
        # An infinity, as in a mask, would turn the rest of its block into NaN.
        bucket.stop_encoding(settings)
        write_values(shard, MASTER, readers, tiler, overwrite=True)
    if layout.form is Form.PACKED:
        _share_scales(bucket, [each is not None for each in deferred], world)
    for parameter in bucket.parameters:
        parameter.__class__ = ordinary_class(parameter)
        parameter.grad = None
        parameter.data = nan_like(parameter.shape, layout.dtype, world.device)
    bucket.note_values()
    if isinstance(bucket, ShardedBucket):
        bucket.release()
    else:
        bucket.bind()
    return not any(deferred)


def _have_non_finite(buckets: Sequence[Bucket], tiler: Tiler, group: Group) -> list[bool]:
    """For each bucket, on any rank. A collective."""
    tiles = tiler.tiles([bucket.shard for bucket in buckets], [COMPUTE])
    found = {tile.shard for tile in tiles if not tile.tensors[COMPUTE].isfinite().all()}
    flags = np.array([bucket.shard in found for bucket in buckets])
    return list(map(bool, group.any(f"the encoding of {buckets[0].label}", flags)))


def _share_scales(bucket: Bucket, were_deferred: Sequence[bool], group: Group) -> None:
    """From a rank that has seen the weight: rank 0, or the first that read it from a file."""
    for member, parameter, was_deferred in zip(
        bucket.layout.members, bucket.parameters, were_deferred, strict=True
    ):
        state = vars(parameter)["quant_state"]
        state.to(group.device)
        source = member.offset // len(bucket.shard.own) if was_deferred else 0
        for scales in packed.scales_of(state) if group.size > 1 else ():
            group.broadcast(scales.view(-1), source)


def _rank_0_values(parameters: Mapping[int, nn.Parameter], group: Group) -> dict[int, Tensor]:
    """The ranks may have been seeded differently. It takes one broadcast for each dtype."""
    values: dict[int, Tensor] = {}
    by_dtype: defaultdict[torch.dtype, list[int]] = defaultdict(list)
    for index, parameter in parameters.items():
        partitioner = partitioner_of(parameter)
        if partitioner is not None and (whole := partitioner.remove(parameter)) is not None:
            values[index] = whole  # They were rank 0's already.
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
