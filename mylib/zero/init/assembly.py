"""Building a model's `ZeroState`: plan the layout, move the weights in, and connect the parts."""

import zlib
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mylib.comm import Group, Topology
from mylib.config import ResolvedConfig
from mylib.errors import MylibError
from mylib.optim.scaler import LossScaler
from mylib.torch_versions import ignoring_subclasses
from mylib.zero import packed, registry, replicas
from mylib.zero.agreement import EditLog, first_that_differs
from mylib.zero.cpu import host_memory, tied_embeddings
from mylib.zero.cpu.recycling import Recycler
from mylib.zero.grads.gradients import Gradients
from mylib.zero.grads.quantized import QuantizedReduction
from mylib.zero.grads.reducer import Reducer
from mylib.zero.init import handover, meta, moving
from mylib.zero.init.partitioning import Partitioner
from mylib.zero.params.bucket import Bucket, ResidentBucket
from mylib.zero.params.buffers import Buffers
from mylib.zero.params.ds_attributes import set_ds_attributes
from mylib.zero.params.gatherer import Gatherer
from mylib.zero.params.overlap import GatherOverlap, can_overlap
from mylib.zero.params.schedule import UnitSchedule
from mylib.zero.params.sharded_bucket import ShardedBucket
from mylib.zero.params.weights import Weights
from mylib.zero.params.zeropp_bucket import ZeroPlusPlusBucket
from mylib.zero.plan.inventory import (
    TRAINABLE_DTYPES,
    Inventory,
    check_dense,
    check_no_overlap,
    compute_dtypes,
    form_of,
    take_inventory,
)
from mylib.zero.plan.layout import BucketLayout, Form, ParameterSpec, lay_out
from mylib.zero.plan.settings import Place, Settings
from mylib.zero.plan.units import ROOT
from mylib.zero.plan.zeropp import ZeroPlusPlus
from mylib.zero.state import ZeroState
from mylib.zero.storage.offloader import Offloader
from mylib.zero.storage.placement import Allocator
from mylib.zero.storage.shard import Shard
from mylib.zero.storage.tiles import Tiler
from mylib.zero.views.grad_attributes import GradAttributes
from mylib.zero.views.gradient_source import GradientSource
from mylib.zero.views.source import ShardDirectory


class _Registrations:
    """Counts the parameters and modules that any module is given, from the first engine on."""

    count = 0

    @classmethod
    def start(cls) -> None:
        if not cls.count:
            cls.count = 1
            nn.modules.module.register_module_parameter_registration_hook(cls._add)
            nn.modules.module.register_module_module_registration_hook(cls._add)

    @classmethod
    def _add(cls, *_: Any) -> None:
        cls.count += 1


def build_state(
    model: nn.Module, config: ResolvedConfig, optimizer: Optimizer | None, topology: Topology
) -> ZeroState:
    """A collective."""
    settings = Settings.of(config, topology.device)

    # Get a model that has values, and that no other engine has.
    handover.warn_of_kept_views(model)
    handover.take_over(model, optimizer)
    on_disk = settings.parameters.place is Place.DISK
    partitioner = Partitioner(topology.world, settings.parameters.folder if on_disk else None)
    packed.prepare(model, topology.device)
    meta.materialize(model, optimizer, partitioner)

    # Plan. Nothing large is allocated yet, and the model is untouched if any of this refuses it.
    inventory = take_inventory(model, optimizer, config.zero_optimization, settings.dtype)
    state = _empty_state(
        model, inventory, settings, topology, LossScaler.of(config, topology.device.type)
    )
    buckets = _plan_buckets(state, "initialize")
    binding = state.binding = None if optimizer is None else state.bind(optimizer)
    replicas.check_same_arithmetic(state)

    # Move the weights and the optimizer's state in.
    trained = [bucket for bucket in buckets if bucket.specs[0].trained]
    grads = [parameter.grad for parameter in state.parameters]

    def allocate_the_rest() -> None:
        if binding is not None:
            binding.state.reserve(bucket.shard for bucket in trained)
            state.reducer.add_buckets(trained)
            state.gradients.allocate(accumulating=False)

    state_bytes = state.binding.state.bytes_per_element if state.binding else 0
    incomplete = moving.move_in(
        buckets, allocate_the_rest, state_bytes, settings, state.tiler, topology
    )
    moving.move_the_rest(model, inventory, settings.dtype, topology.world)
    host_memory.return_freed_memory()

    # Hook into the model and the optimizer.
    if settings.stage == 3:
        gatherer = Gatherer(topology.shard, settings.prefetch_numel)
        state.weights.schedule = UnitSchedule(inventory.units, gatherer, topology.world)
        state.weights.schedule.keep_alive = state
    registry.register(state)
    _Registrations.start()
    state.registrations_seen = _Registrations.count
    _connect(state, buckets, incomplete)
    _restore_gradients(state.parameters, grads)
    if binding is not None:
        binding.attach()
        binding.refresh()
    return state


def follow_model(
    state: ZeroState,
    *,
    always: bool = False,
    is_early: bool = False,
    in_use: Callable[[], Container[int]] | None = None,
) -> None:
    """Take in the layers that the script has added to the model. A collective, if there are any.

    They start from rank 0's values if that `is_early` enough, before the ranks have used their own.
    A call that may be about another model gives the ids of the tensors that it has `in_use`.
    """
    if state.registrations_seen == _Registrations.count and not always:
        return
    inventory = state.inventory
    new = {
        name: each
        for name, each in inventory.unlisted(state.model).items()
        if isinstance(each, nn.Parameter) and not each.is_complex() and not registry.owner_of(each)
    }
    if new and in_use is not None:
        ids = in_use()
        if not any(id(each) in ids for each in state.model.parameters()):
            return
    state.registrations_seen = _Registrations.count
    if not new:
        return
    for name, parameter in new.items():
        check_dense(name, parameter)
    check_no_overlap(dict(state.model.named_parameters()))
    world, label = state.topology.world, f"the adding of parameter '{next(iter(new))}'"
    if not is_early and (place := first_that_differs(world, label, [*new.values()])) is not None:
        raise MylibError(
            f"The new parameter '{list(new)[place]}' differs between the ranks. Seed them alike "
            "when you make it, or call the engine and not the model, which then takes rank 0's."
        )
    for index, spec in enumerate(inventory.specs):
        if spec.name in new:
            inventory.specs[index] = replace(spec, name=f"{spec.name} (replaced, {index})")
    packed.prepare(state.model, state.topology.device)
    grads, dtypes = [], compute_dtypes(state.model, state.settings.dtype)
    for name, parameter in new.items():
        dtype = dtypes[id(parameter)]
        form = form_of(parameter, dtype, state.settings.encodes_frozen)
        trained = parameter.requires_grad and dtype in TRAINABLE_DTYPES and form is Form.PLAIN
        inventory.add(parameter, ParameterSpec(name, parameter.shape, dtype, ROOT, trained, form))
        grads.append(parameter.grad)
    buckets = _plan_buckets(state, label)
    incomplete = moving.move_in(
        buckets, lambda: None, 0, state.settings, state.tiler, state.topology
    )
    _connect(state, buckets, incomplete)
    _restore_gradients(new.values(), grads)


def overlap_all_gathers(state: ZeroState) -> None:
    """Call again when the model's parameters or the engine's optimizer have changed."""
    state.weights.end_overlap()
    if state.settings.stage in (1, 2) and state.binding and can_overlap(state.topology.shard):
        optimizer = state.binding.optimizer
        state.weights.overlap = GatherOverlap(
            state.model, state.buckets, state.parameters, optimizer
        )


def _empty_state(
    model: nn.Module,
    inventory: Inventory,
    settings: Settings,
    topology: Topology,
    scaler: LossScaler,
) -> ZeroState:
    world, allocator = topology.world, Allocator(topology.device)
    side = Place.DEVICE if settings.optimizer.place is Place.DEVICE else Place.HOST
    bucket_of: dict[int, Bucket] = {}
    directory = ShardDirectory(
        {}, inventory.specs, Tiler(allocator, Place.DEVICE), topology.shard, EditLog(world)
    )
    offloader = Offloader(allocator)
    gradients = Gradients(topology, allocator, offloader, settings)
    zeropp = ZeroPlusPlus.of(settings, topology)
    if zeropp.gradients_grid is not None:
        gradients.quantized = QuantizedReduction(zeropp.gradients_grid, allocator, scaler)
    reducer = Reducer(gradients, world, settings.stage)
    source = GradientSource(directory, bucket_of, gradients, reducer, scaler)
    return ZeroState(
        model=model,
        topology=topology,
        settings=settings,
        zeropp=zeropp,
        inventory=inventory,
        bucket_of=bucket_of,
        directory=directory,
        tiler=Tiler(allocator, side),
        offloader=offloader,
        weights=Weights(world),
        buffers=Buffers(world),
        gradients=gradients,
        reducer=reducer,
        grad_attributes=GradAttributes(model, inventory.parameters, source),
        scaler=scaler,
    )


def _plan_buckets(state: ZeroState, label: str) -> list[Bucket]:
    """For the parameters that are in none yet."""
    settings, specs, group = state.settings, state.specs, state.topology.shard
    sizes = group.size, settings.bucket_numel, settings.slice_alignment
    layouts = lay_out(specs, *sizes, start=len(state.bucket_of))
    _check_ranks_agree(label, state.model, specs, layouts, settings, state.topology.world)
    shards = [Shard(layout, group, settings.stage) for layout in layouts]
    parts = state.parameters, specs, group, state.tiler
    if settings.stage < 3:
        return [ResidentBucket(shard, *parts) for shard in shards]
    recycler = Recycler(layouts, group.device, frugal=settings.parameters.place is Place.DISK)
    make: Callable[..., Bucket] = ShardedBucket
    if state.zeropp.quantizes_weights or state.zeropp.keeps_secondary_copy:
        make = partial(ZeroPlusPlusBucket, zeropp=state.zeropp)
    return [make(each, *parts, recycler=recycler, placeholder=registry.Released) for each in shards]


def _connect(state: ZeroState, buckets: Sequence[Bucket], incomplete: Sequence[Bucket]) -> None:
    """Tell the state's parts of buckets that have just been filled. A collective."""
    state.buckets += buckets
    for bucket in buckets:
        state.bucket_of |= dict.fromkeys(bucket.indices, bucket)
        state.directory.shards.update(dict.fromkeys(bucket.indices, bucket.shard))
        for parameter in bucket.parameters:
            set_ds_attributes(parameter, sharded=state.settings.stage == 3)
    with ignoring_subclasses():
        state.tied_embeddings = tied_embeddings.find_tied(state.model)
    state.weights.add(buckets)
    state.weights.all_gather(incomplete)
    state.reducer.add_parameters(buckets)
    state.buffers.watch(state.model)
    overlap_all_gathers(state)


def _restore_gradients(parameters: Iterable[nn.Parameter], grads: Iterable[Tensor | None]) -> None:
    """Those from before the parameters moved in, which torch would add to the next step's."""
    with ignoring_subclasses():
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = None if grad is None else grad.to(parameter.device, parameter.dtype)


def _check_ranks_agree(
    label: str,
    model: nn.Module,
    specs: Sequence[ParameterSpec],
    layouts: Sequence[BucketLayout],
    settings: Settings,
    world: Group,
) -> None:
    buffers = [(name, tuple(each.shape)) for name, each in model.named_buffers()]
    summary = f"{len(specs)} parameters with {sum(each.shape.numel() for each in specs):,} elements"
    zeropp = settings.hpz_ranks, settings.quantizes_weights, settings.quantizes_gradients
    digest = zlib.crc32(repr((specs, layouts, buffers, settings.stage, zeropp)).encode())
    answers = world.exchange(label, f"{summary} (layout {digest:08x})".encode())
    if odd := [rank for rank, answer in enumerate(answers) if answer != answers[0]]:
        raise MylibError(
            f"Rank 0 has {answers[0].decode()}, and rank {odd[0]} has "
            f"{answers[odd[0]].decode()}. Every rank must give initialize the same model, "
            "optimizer groups and config."
        )
