"""A model's training state, sharded as the stage says. The stage changes sizes, not the steps."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from mylib.comm import Group
from mylib.config import ResolvedConfig
from mylib.errors import MylibError
from mylib.torch_versions import ignoring_subclasses
from mylib.zero import assembly, handover, host_memory, meta, owners, tied_embeddings
from mylib.zero.access import Access
from mylib.zero.bucket import Bucket, Presence
from mylib.zero.buffers import Buffers, broadcast_together
from mylib.zero.construction import Lot
from mylib.zero.following import Follower
from mylib.zero.gathering import Gatherer
from mylib.zero.gradients import Contents, Gradients
from mylib.zero.inventory import take_inventory
from mylib.zero.layout import lay_out
from mylib.zero.lease import Lease
from mylib.zero.overlap import GatherOverlap, can_overlap
from mylib.zero.placement import Allocator, Place
from mylib.zero.recycling import Recycler
from mylib.zero.reduction import Reducer
from mylib.zero.settings import Settings
from mylib.zero.tiles import COMPUTE, MASTER, Tiler
from mylib.zero.update import Updater


class ZeroState:
    def __init__(
        self, model: nn.Module, config: ResolvedConfig, optimizer: Optimizer | None, group: Group
    ) -> None:
        self.model, self.group = model, group
        self.settings = settings = Settings.of(config, group.device)
        self.retired = False
        self._follower: Follower | None = None
        self._overlap: GatherOverlap | None = None
        self._held = np.zeros(0, dtype=bool)
        handover.warn_of_kept_views(model)
        handover.take_over(model, optimizer)
        on_disk = settings.parameters.place is Place.DISK
        meta.materialize(
            model, optimizer, Lot(group, settings.parameters.folder if on_disk else None)
        )

        self._inventory = take_inventory(model, optimizer, config.zero_optimization, settings.dtype)
        self.parameters, self.specs = self._inventory.parameters, self._inventory.specs
        self.units = self._inventory.units
        self.indices = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.original_dtypes = [parameter.dtype for parameter in self.parameters]
        layouts = lay_out(self.specs, group.size, settings.bucket_numel, settings.slice_alignment)
        self._check_ranks_agree(layouts)

        allocator = Allocator(group.device)
        on_device = settings.optimizer.place is Place.DEVICE
        self.tiler = Tiler(allocator, Place.DEVICE if on_device else Place.HOST)
        self.updater = Updater(optimizer, self.specs, self.tiler, group)
        shards = assembly.make_shards(layouts, settings, allocator, group)
        recycler, refuse = Recycler(layouts, group.device, frugal=on_disk), owners.refuse_released
        self.buckets = [
            Bucket(shard, self.parameters, self.specs, group, self.tiler, recycler, refuse)
            for shard in shards
        ]
        self.gradients = Gradients(self.buckets, len(self.specs), group, allocator, settings)
        self.access = Access(self)

        owners.states[self] = None
        self._move_in(allocator)
        self._move_in_the_rest()
        self.buffers = Buffers(model, group)
        self.sync_buffers()
        host_memory.return_freed_memory()

        self.lease = None
        if optimizer is not None:
            handover.import_optimizer_state(self, optimizer)
            trained = [bucket.shard for bucket in self.gradients.buckets]
            self.lease = Lease(optimizer, trained, self.specs, self.updater, self.tiler.side)
        with ignoring_subclasses():
            self._tied = tied_embeddings.find_tied(model)
        self.reducer = Reducer(self.gradients, group, settings.stage)
        if settings.stage == 3:
            gatherer = Gatherer(self.buckets, group, settings.prefetch_numel)
            self._follower = Follower(self.units, self.buckets, gatherer, self.reducer, group)
        elif settings.stage > 0 and self.lease is not None and can_overlap(group):
            lists = [self.parameters, *self.lease.original]
            self._overlap = GatherOverlap(model, self.gradients.buckets, lists)

    def backward(self, loss: Tensor, *, last: bool, retain_graph: bool) -> None:
        """When this returns, the gradients are in the buckets and no longer in `.grad`."""
        self.reducer.start(last=last)
        try:
            with ExitStack() as stack:
                for state in owners.states:
                    if (follower := state._follower) and state.group is self.group:
                        follow = follower.backward if state is self else follower.following
                        stack.enter_context(follow(loss))
                stack.enter_context(tied_embeddings.adding_rows(loss, self._tied))
                loss.backward(retain_graph=retain_graph)
        finally:
            self.reducer.running = False
        self.reducer.finish()
        with ignoring_subclasses():
            for index in self._inventory.unowned:
                self.parameters[index].grad = None

    def finish_local_sums(self) -> None:
        """Reduce what stages 0 and 1 have only summed locally, if the update came unannounced."""
        if Contents.LOCAL in self.gradients.contents.values():
            self.reducer.reduce_remainder()

    def flags(self) -> NDArray[np.bool_]:
        """What the ranks must agree on before an update. `catch_up` takes their union."""
        held = self._held if self._overlap is None else self._overlap.held
        return np.concatenate([self.reducer.flags(), held])

    def catch_up(self, flags: NDArray[np.bool_]) -> bool:
        """Reduce the gradients that came late, and say whether there were any."""
        late, self._held = np.split(flags, [2 * len(self.gradients.buckets)])
        return self.reducer.catch_up(late)

    def await_device(self) -> None:
        """Before the host touches offloaded arrays, whose copies may still be queued."""
        self.group.read(self.gradients.sum_of_squares())

    def has_loose_gradients(self) -> bool:
        with ignoring_subclasses():
            return any(parameter.grad is not None for parameter in self.parameters)

    def drop_loose_gradients(self) -> None:
        """Those that a backward pass other than the engine's left in `.grad`."""
        with ignoring_subclasses():
            for parameter in self.parameters:
                parameter.grad = None

    def discard_gradients(self) -> None:
        self.gradients.finish_reductions()
        self.gradients.clear()
        self.drop_loose_gradients()

    def update(self, used: NDArray[np.bool_], grad_scale: float) -> None:
        """`used` marks the parameters that had a gradient on any rank."""
        self._check_still_frozen()
        self._finish_gathers()
        for bucket in self.buckets:
            bucket.audit()
        reduced = [
            each for each, held in self.gradients.contents.items() if held is Contents.REDUCED
        ]
        self.settle(reduced)
        if self.lease is not None:
            self.lease.announce_step()
            self.updater.apply([bucket.shard for bucket in reduced], used, grad_scale)
        if self._overlap is None:
            self.publish(reduced)
        else:
            self._overlap.publish(reduced, self._held)
        self.reducer.end_step()

    def settle(self, buckets: Sequence[Bucket] | None = None) -> None:
        """Make the shards the only truth about the weights, before they are read or changed."""
        if self._follower is not None:
            self._follower.release_all()
        self.adopt_edits(buckets)

    def end_prefetch(self) -> None:
        if self._follower is not None:
            self._follower.recover()

    def adopt_edits(self, buckets: Sequence[Bucket] | None = None) -> None:
        self._finish_gathers()
        for bucket in self.buckets if buckets is None else buckets:
            if bucket.presence is Presence.GATHERED:
                bucket.adopt_edits()

    def publish(self, buckets: Sequence[Bucket] | None = None) -> None:
        """Bring the gathered weights up to date with every rank's shards. A collective."""
        if self.settings.stage > 0:
            chosen = self.buckets if buckets is None else buckets
            works = [each.start_refresh() for each in chosen if each.presence is Presence.GATHERED]
            for work in works:
                work.wait()

    def sync_buffers(self) -> None:
        """A collective."""
        flags = self.group.any("the synchronizing of buffers", self.buffers.flags())
        self.buffers.sync(flags, unchanged_too=True)

    @contextmanager
    def gathered(
        self, parameters: Sequence[Tensor] | None = None, source: int | None = None
    ) -> Iterator[None]:
        """Edits are kept: `source`'s, or else each rank's to the part that it owns."""
        self._finish_gathers()
        buckets = self.buckets if parameters is None else self.access.buckets_of(parameters)
        label = (
            "engine.gathered()" if parameters is None else f"the gathering of {buckets[0].label}"
        )
        with self._follower.exposing(label, buckets) if self._follower else nullcontext():
            yield
            if source is not None:
                self.group.exchange(f"the end of rank {source}'s edits to {buckets[0].label}")
            for bucket in buckets if source is not None or parameters is None else ():
                bucket.adopt_edits(search=True, source=source)

    def drop_training_state(self) -> None:
        """Keep only the weights, so that the model can still be run and saved."""
        self.reducer.close()
        if self._overlap is not None:
            self._overlap.finish()
            self._overlap = None
        if self.lease is not None:
            self.lease.end()
            self.lease = None
        self.gradients.free()
        self.updater = Updater(None, self.specs, self.tiler, self.group)
        for bucket in self.buckets:
            bucket.shard.arrays = {key: bucket.shard.arrays[key] for key in (MASTER, COMPUTE)}

    def retire(self) -> None:
        """Let go of the model, whose parameters are whole again."""
        self.drop_training_state()
        if self._follower is not None:
            self._follower.close()
        owners.states.pop(self, None)
        self.retired = True

    def _check_ranks_agree(self, layouts: Sequence[Any]) -> None:
        buffers = [(name, tuple(each.shape)) for name, each in self.model.named_buffers()]
        numel = sum(each.shape.numel() for each in self.specs)
        summary = f"{len(self.specs)} parameters with {numel:,} elements"
        digest = zlib.crc32(repr((self.specs, layouts, buffers, self.settings.stage)).encode())
        answers = self.group.exchange("initialize", f"{summary} (layout {digest:08x})".encode())
        if odd := [rank for rank, answer in enumerate(answers) if answer != answers[0]]:
            raise MylibError(
                f"Rank 0 has {answers[0].decode()}, and rank {odd[0]} has "
                f"{answers[odd[0]].decode()}. Every rank must give initialize the same model, "
                "optimizer groups and config."
            )

    def _finish_gathers(self) -> None:
        if self._overlap is not None:
            self._overlap.finish()

    def _move_in(self, allocator: Allocator) -> None:
        """Allocate the state and fill it. A lack of room is found before the model is touched."""
        settings, keys = self.settings, self.updater.state_keys
        shards = [bucket.shard for bucket in self.gradients.buckets]

        def allocate_all() -> None:
            assembly.reserve(shards, (MASTER, *keys), settings, allocator)
            self.gradients.allocate(accumulating=settings.accumulating)

        with ignoring_subclasses():
            on_gpu = sum(p.untyped_storage().nbytes() for p in self.parameters if p.is_cuda)
        # A model that is on the GPU makes room for the state as it moves in.
        if on_gpu and settings.optimizer.place is not Place.DISK:
            assembly.check_room(self.buckets, len(keys), on_gpu, settings, self.group.device)
        else:
            allocate_all()
        incomplete = []
        for bucket in self.buckets:
            assembly.reserve([bucket.shard], [MASTER], settings, allocator)
            if not assembly.move_in(bucket, settings.stage, allocator, self.tiler, self.group):
                incomplete.append(bucket)
        allocate_all()
        self.publish(incomplete)

    def _move_in_the_rest(self) -> None:
        """Buffers keep their dtype. So do the parameters that no bucket holds."""
        device = self.group.device
        moved: dict[Tensor, Tensor] = {}
        for module in self.model.modules():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if buffer.device != device:
                    setattr(module, name, moved.setdefault(buffer, buffer.to(device)))
        others = [each for each in self.model.parameters() if id(each) not in self.indices]
        for parameter in others:
            parameter.data = parameter.to(device).data
            broadcast_together([parameter], self.group)

    def _check_still_frozen(self) -> None:
        with ignoring_subclasses():
            thawed = [
                index for index in self._inventory.idle if self.parameters[index].requires_grad
            ]
        if thawed:
            raise MylibError(
                f"Parameter '{self.specs[thawed[0]].name}' was frozen at initialize, so it has no "
                "optimizer state. Call initialize again, or leave it trainable for that call and "
                "freeze it afterwards."
            )
