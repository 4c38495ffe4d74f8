"""A bucket of stage 3, whose whole weights exist only while something needs them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mylib import ops
from mylib.comm import Group, Pending, Work
from mylib.torch_versions import (
    edit_count,
    has_storage,
    storage_id_of,
    storage_users,
)
from mylib.zero.cpu.recycling import Recycler
from mylib.zero.params.bucket import Bucket, Status
from mylib.zero.params.fingerprint import differ, fingerprint
from mylib.zero.params.kept_views import NewViews
from mylib.zero.params.placeholder import Placeholder, nan_like
from mylib.zero.plan.settings import Place, Settings
from mylib.zero.storage.filling import decode_weights
from mylib.zero.storage.placement import DiskArray
from mylib.zero.storage.shard import COMPUTE, MASTER

# A unit that sets its own weights from its input, as ActNorm does, does so in its first calls.
_RELEASES_SAMPLED = 4


class ShardedBucket(Bucket):
    """It goes round from RELEASED to IN_FLIGHT, to GATHERED and back.

    A release points the parameters to placeholders and frees the memory. If the script keeps a view
    of that memory, it *lingers* instead, which no other rank needs to know until the next update.

    If the shards are encoded, their blocks are what the ranks gather, and each decodes them all.
    """

    def __init__(self, *bucket: Any, recycler: Recycler, placeholder: type[Placeholder]) -> None:
        super().__init__(*bucket)
        self.is_used_outside_unit = (
            False  # Whether the script has had the weights outside its unit's calls.
        )
        self.lingers = False
        self.is_quantized = False  # From the start of a gather in 8 bits, until the release.
        self.is_shard_lent = False  # Whether the script has ever had the shard, as `ds_tensor`.
        self.is_written_back = False  # Set while no code of the script's can run.
        # Set on the device if an edit was found too late to keep it.
        self.lost_edit: Tensor | None = None
        self._recycler = recycler
        self._all_gather: Work | None = None
        self._reading: tuple[Work, Tensor] | None = None
        self._as_gathered: tuple[Tensor, int] | None = None  # Only if `_is_stored_apart`.
        self._new_views: NewViews | None = None  # From a gather until the release.
        self._usual_views: set[int] = set()  # Numbers of views that were all autograd's.
        self.tensors_of_unit: Callable[[], Iterable[Tensor]] = list
        self._released_classes = [placeholder.mixed_into(each) for each in self._classes]
        nan = nan_like(torch.Size(), self.layout.dtype, self._group.device)
        self._nans = [nan.expand(spec.shape) for spec in self.specs]
        self._samples: Tensor | None = None  # Summed over the releases since the last step.
        self._releases = 0

    @property
    def is_offloaded(self) -> bool:
        return self.shard.arrays[COMPUTE].view(Place.DEVICE) is None

    @property
    def _is_stored_apart(self) -> bool:
        """Writing back is then slow or lossy, so it is done only if the weights were edited."""
        return self.is_offloaded or self.shard.has_encoded_weights

    def places(self) -> list[nn.Parameter]:
        if self.lingers and self.status is Status.RELEASED:
            return [nn.Parameter(view, requires_grad=False) for view in self._views]
        return self.parameters

    def is_viewed_by(self, tensor: Tensor) -> bool:
        if self.status is not Status.GATHERED or not has_storage(tensor):
            return False
        assert self.whole is not None
        return storage_id_of(tensor) == storage_id_of(self.whole)

    def is_viewed(self) -> bool:
        if self.whole is None:
            return False
        if self.whole.is_cpu and self.whole.is_shared():  # With another process.
            return True
        if (views := self._foreign_views()) <= 0 or self.is_used_outside_unit or self.lingers:
            return views > 0
        if self.status is not Status.GATHERED or self._new_views is None:
            return False
        # `buffer.data = weight.data` makes a view of an old object, which only the count shows.
        is_unusual = views not in self._usual_views
        if is_unusual and any(map(self.is_viewed_by, self.tensors_of_unit())):
            return True
        if self._new_views.is_any_kept(besides=set(map(id, self.parameters))):
            return True
        self._usual_views.add(views)
        return False

    def start_gather(self, *, for_call: bool) -> None:
        """`for_call` says that only its unit's own call will see the weights."""
        if self.lingers:
            self.write_back()
        else:
            if self.whole is None:
                self._allocate().untyped_storage().resize_(0)
            assert self.whole is not None
            self._recycler.refill(self.whole)
        start = self._start_all_gather_for_call if for_call else self.start_all_gather
        self._all_gather = start()
        self.status = Status.IN_FLIGHT

    def finish_gather(self) -> None:
        self._await_all_gather()
        self.bind()
        self.note_gathered()
        assert self.whole is not None
        self._new_views = NewViews(self.whole)

    def start_all_gather(self) -> Work:
        whole = self.whole
        assert whole is not None
        if not self.shard.has_encoded_weights:
            return self._start_gather_into(whole)
        ours = self.shard.arrays[COMPUTE].view(Place.DEVICE)
        if ours is not None and self.shard.is_whole:
            return Pending(lambda: ops.decode(ours, whole))
        return self._start_decoding(self._start_gather_into)

    def drop_secondary_copy(self, *, free: bool = False) -> None:
        """Every rank calls it before the shards may change. Only ZeRO++ keeps such a copy."""

    def explain_lost_edit(self) -> str:
        return (
            "through .data. With offload_param on a GPU, or 8-bit frozen weights there, the engine "
            "learns that too late to keep the change. Change the parameter itself, under "
            "torch.no_grad()."
        )

    def read_ahead(self) -> None:
        """On a GPU, start to read a shard from disk, so that it can go up when it is prefetched."""
        array, copier = self.shard.arrays[COMPUTE], self._tiler.copier
        if copier is not None and isinstance(array, DiskArray) and self._reading is None:
            [pinned] = copier.pinned([self.shard.stored_weights])
            self._reading = array.start_read(0, pinned, Place.HOST), pinned

    def end_read_ahead(self) -> Tensor | None:
        """What was read, if anything was. Call it before the shard changes."""
        if self._reading is None:
            return None
        (reading, pinned), self._reading = self._reading, None
        reading.wait()
        return pinned

    def release(self) -> None:
        self._await_all_gather()  # Or an unused prefetch would write into freed memory.
        if self.status is Status.GATHERED and not self.is_written_back:
            self._write_back_unless_it_waits()
            self._releases += 1
            if self.is_used_outside_unit or self._releases <= _RELEASES_SAMPLED:
                self._samples = self.take_sample()
        self.lingers, self._new_views = self.is_viewed(), None
        for parameter, nan, released in zip(
            self.parameters, self._nans, self._released_classes, strict=True
        ):
            if type(parameter) is not released:
                parameter.data = nan
                parameter.__class__ = released
        self.status = Status.RELEASED
        self.is_used_outside_unit = self.is_quantized = False
        # Autograd's saved views share this storage, and come back to life with it.
        if not self.lingers and self.whole is not None and not self._recycler.empty(self.whole):
            self.whole, self._views = None, []

    def take_sample(self) -> Tensor | None:
        """With the samples of the releases since the last call added in."""
        earlier, self._samples = self._samples, None
        now = None if self.is_quantized else super().take_sample()
        if now is None or earlier is None:
            return earlier if now is None else now
        return earlier + now

    def stop_lingering(self) -> None:
        """Before the shard changes, as what lingers would no longer be its values."""
        if self.lingers and self.status is Status.RELEASED:
            self.write_back()
            self.whole, self._views, self.lingers = None, [], False

    def write_back(self) -> None:
        if self.is_written_back or not self._is_whole():
            return
        self._take_replacements()
        if not self._is_stored_apart:
            compute = self.shard.arrays[COMPUTE].view(Place.DEVICE)
            assert compute is not None
            compute.copy_(self._ours())
        elif self._differs_from_gathered():
            self._write_through_tiles()

    def stop_encoding(self, settings: Settings) -> None:
        if self.shard.has_encoded_weights:
            self.end_read_ahead()
            decode_weights(self.shard, settings, self._tiler, self._group)
            if not self.is_offloaded:
                self._as_gathered = None

    def was_edited(self) -> Tensor | None:
        if self._as_gathered is None:
            return super().was_edited()
        self._take_replacements()
        return self._differs_from_gathered() if self._is_whole() else None

    def note_values(self) -> None:
        if not self.is_offloaded:
            super().note_values()

    def note_gathered(self) -> None:
        """Call when `whole` has the shard's values. They may be out of reach later."""
        if self._is_stored_apart:
            self._as_gathered = fingerprint(self._ours()), self._count_edits()

    def _write_back_unless_it_waits(self) -> None:
        """Asking a GPU whether a unit's call has edited its weights would stall every layer.

        So an edit that torch has no record of is found only at the next step, and is an error.
        """
        if (
            self._as_gathered is None
            or self._tiler.copier is None
            or self.is_used_outside_unit
            or self.lingers
            or self._replaced()
            or self._count_edits() != self._as_gathered[1]
        ):
            self.write_back()
        else:
            self._lose_edit(self._differs_from_gathered())

    def _lose_edit(self, is_lost: Tensor) -> None:
        self.lost_edit = is_lost if self.lost_edit is None else self.lost_edit | is_lost

    def _write_through_tiles(self) -> None:
        assert self.whole is not None
        self.end_read_ahead()
        for tile in self._tiler.tiles([self.shard], [MASTER], [MASTER, COMPUTE]):
            master = tile.tensors[MASTER]
            edited = self.whole[tile.start : tile.stop].to(master.device)
            master.copy_(
                edited if tile.tensors[COMPUTE] is master else ops.with_edits(master, edited)
            )
            tile.refresh_compute_weights()
        self.note_gathered()

    def _differs_from_gathered(self) -> Tensor:
        assert self._as_gathered is not None
        return differ(self._as_gathered[0], fingerprint(self._ours()))

    def _count_edits(self) -> int:
        return sum(map(edit_count, self.parameters)) if self.status is Status.GATHERED else 0

    def _is_whole(self) -> bool:
        return self.status is Status.GATHERED or (self.lingers and self.status is Status.RELEASED)

    def _ours(self) -> Tensor:
        assert self.whole is not None
        return self.shard.own_slice(self.whole)

    def _allocate(self) -> Tensor:
        # A tensor made during inference could not be trained with afterwards.
        with torch.inference_mode(False):
            layout = self.layout
            self.whole = torch.empty(layout.numel, dtype=layout.dtype, device=self._group.device)
            self._views = self.views_of(self.whole)
        self._own_users = storage_users(self.whole)
        return self.whole

    def _start_all_gather_for_call(self) -> Work:
        return self.start_all_gather()

    def _start_decoding(self, start: Callable[[Tensor], Work], *, discard: bool = False) -> Work:
        """`start` gathers blocks of the codec, which then become the whole weights."""
        whole = self.whole
        assert whole is not None
        blocks = torch.empty(ops.encoded_bytes(len(whole)), dtype=torch.uint8, device=whole.device)
        blocks.untyped_storage().resize_(0)
        self._recycler.refill(blocks)
        gather = start(blocks)

        def finish() -> None:
            gather.wait()  # The blocks are still on their way.
            if not discard:
                ops.decode(blocks, whole)
            self._recycler.empty(blocks)

        return Pending(finish)

    def _start_gather_into(self, whole: Tensor) -> Work:
        """Of all the shards, as they are stored."""
        return self._start_gather_among(self._group, whole)

    def _start_gather_among(self, group: Group, gathered: Tensor) -> Work:
        """Of the shards of `group`, as they are stored."""
        array = self.shard.arrays[COMPUTE]
        if (on_device := array.view(Place.DEVICE)) is not None:
            return group.start_all_gather(gathered, on_device)
        ours = gathered.view(group.size, -1)[group.rank]
        fetch = self._start_fetch(ours)
        if self._tiler.copier is None:

            def fetch_and_gather() -> None:
                fetch.wait()  # The gather sends what this brings.
                group.start_all_gather(gathered, ours).wait()

            return Pending(fetch_and_gather)
        with self._tiler.copier.after_uploads():
            gather = group.start_all_gather(gathered, ours)

        def finish() -> None:
            fetch.wait()
            gather.wait()

        return Pending(finish)

    def _start_fetch(self, target: Tensor) -> Work:
        """Bring an offloaded shard to the device."""
        array, copier = self.shard.arrays[COMPUTE], self._tiler.copier
        if copier is None:
            return array.start_read(0, target, Place.DEVICE)
        self.read_ahead()
        from_disk = self.end_read_ahead()
        source = array.view(Place.HOST) if from_disk is None else from_disk
        assert source is not None
        # A host that never waited could run ahead until it had the whole disk in pinned memory.
        return copier.start_upload(target, source, host_waits=from_disk is not None)

    def _await_all_gather(self) -> None:
        if self._all_gather is not None:
            work, self._all_gather = self._all_gather, None
            work.wait()
