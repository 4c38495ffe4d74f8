"""A bucket's whole weights, which the model's parameters are views of, and their lifetime."""

from collections.abc import Sequence
from enum import Enum, auto

import torch
from torch import Tensor, nn

from mylib.comm import Group, Pending, Work
from mylib.errors import MylibError
from mylib.torch_versions import edit_count
from mylib.zero.copier import Copier
from mylib.zero.layout import BucketLayout, ParameterSpec
from mylib.zero.placement import DiskArray, Place
from mylib.zero.recycling import Recycler
from mylib.zero.released import OnUse, nothing_like, ordinary_class, placeholder_class
from mylib.zero.tiles import COMPUTE, MASTER, Shard, Tiler


class Presence(Enum):
    RELEASED = auto()
    ARRIVING = auto()
    GATHERED = auto()


class Bucket:
    """Below stage 3 it is gathered for good, and its shard's weights are a view of the whole."""

    def __init__(
        self,
        shard: Shard,
        parameters: Sequence[nn.Parameter],
        specs: Sequence[ParameterSpec],
        group: Group,
        tiler: Tiler,
        recycler: Recycler,
        refuse: OnUse,
    ) -> None:
        self.shard = shard
        self.layout: BucketLayout = shard.layout
        self.parameters = [parameters[member.parameter] for member in self.layout.members]
        self.specs = [specs[member.parameter] for member in self.layout.members]
        self.label = f"the bucket of '{self.specs[0].name}'"
        self.presence = Presence.RELEASED
        self.holds = 0
        # Whether the user may have views of the weights, which must then outlive the release.
        self.exposed = False
        self.whole: Tensor | None = None
        self._group = group
        self._tiler = tiler
        self._recycler = recycler
        self._views: list[Tensor] = []
        self._arrival: Work | None = None
        self._reading: tuple[Work, Tensor] | None = None
        self._stamps: list[tuple[int, int]] = []
        self._audits_left = 2
        self._classes = [ordinary_class(parameter) for parameter in self.parameters]
        self._released_classes = [placeholder_class(each, refuse) for each in self._classes]
        nothing = nothing_like(torch.Size(), self.layout.dtype, group.device)
        self._nothings = [nothing.expand(spec.shape) for spec in self.specs]

    def views_of(self, flat: Tensor) -> list[Tensor]:
        members = zip(self.layout.members, self.specs, strict=True)
        return [member.of(flat).view(spec.shape) for member, spec in members]

    def own_slice(self, flat: Tensor) -> Tensor:
        return flat.chunk(self._group.size)[self._group.rank]

    def is_viewed_by(self, tensor: Tensor) -> bool:
        if self.presence is not Presence.GATHERED or tensor.layout is not torch.strided:
            return False
        assert self.whole is not None
        return tensor.untyped_storage().data_ptr() == self.whole.untyped_storage().data_ptr()

    def settle_in(self, whole: Tensor) -> None:
        self.whole, self._views, self.holds = whole, self.views_of(whole), 1
        self._bind()

    def start_gather(self) -> None:
        if self.whole is None:
            # A tensor made during inference could not be trained with afterwards.
            with torch.inference_mode(False):
                layout = self.layout
                self.whole = torch.empty(
                    layout.numel, dtype=layout.dtype, device=self._group.device
                )
                self._views = self.views_of(self.whole)
            self.whole.untyped_storage().resize_(0)
        self._recycler.refill(self.whole)
        self._arrival = self.start_refresh()
        self.presence = Presence.ARRIVING

    def finish_gather(self) -> None:
        self._await_arrival()
        self._bind()

    def start_refresh(self) -> Work:
        """Fill the whole from every rank's shard."""
        whole, array = self.whole, self.shard.arrays[COMPUTE]
        assert whole is not None
        if (shard := array.view(Place.DEVICE)) is not None:
            return self._group.start_gather(whole, shard)
        ours = self.own_slice(whole)
        if self._tiler.copier is not None:
            return self._start_upload_and_gather(self._tiler.copier, whole, ours)
        fetch = array.start_read(0, ours, Place.DEVICE)

        def finish() -> None:
            fetch.wait()  # The gather sends what this brings.
            self._group.start_gather(whole, ours).wait()

        return Pending(finish)

    def read_ahead(self) -> None:
        """On a GPU, start to read a shard from disk, so that it can go up when it is prefetched."""
        array, copier = self.shard.arrays[COMPUTE], self._tiler.copier
        if copier is not None and isinstance(array, DiskArray) and self._reading is None:
            [pinned] = copier.pinned([(self.shard.numel, array.dtype)])
            self._reading = array.start_read(0, pinned, Place.HOST), pinned

    def end_read_ahead(self) -> Tensor | None:
        """What was read, if anything was. Call it before the shard changes."""
        if self._reading is None:
            return None
        (reading, pinned), self._reading = self._reading, None
        reading.wait()
        return pinned

    def release(self) -> None:
        if self.presence is Presence.GATHERED:
            self.adopt_edits()
        self._await_arrival()  # Or an unused prefetch would write into freed memory.
        for parameter, nothing, released in zip(
            self.parameters, self._nothings, self._released_classes, strict=True
        ):
            if type(parameter) is not released:
                parameter.data = nothing
                parameter.__class__ = released
        if self.exposed:
            self.whole, self._views, self.exposed = None, [], False
        elif self.whole is not None:
            # Autograd's saved views share this storage, and come back to life with it.
            self._recycler.empty(self.whole)
        self.presence = Presence.RELEASED

    def hand_back(self, values: Sequence[Tensor]) -> None:
        """Make the parameters ordinary ones again."""
        for parameter, original, value in zip(self.parameters, self._classes, values, strict=True):
            parameter.__class__ = original
            parameter.data = value

    def adopt_edits(self, *, search: bool = False, source: int | None = None) -> None:
        """Carry the user's changes to the gathered weights into the shard.

        Those made through `.data` leave no trace, and are found only with `search`. With a
        `source` this is a collective, and that rank's weights replace the others'.
        """
        if not search and self._stamp() == self._stamps:
            return
        assert self.whole is not None
        for parameter, view, spec in zip(self.parameters, self._views, self.specs, strict=True):
            if parameter.data_ptr() != view.data_ptr() or parameter.dtype != view.dtype:
                _check_replacement(parameter, view, spec.name)
                view.copy_(parameter.detach())
        if source is not None:
            self._group.broadcast(self.whole, source)
        for tile in self._tiler.tiles([self.shard], [MASTER], [MASTER, COMPUTE]):
            master, compute = tile.tensors[MASTER], tile.tensors[COMPUTE]
            edited = self.whole[tile.start : tile.stop].to(master.device)
            if master.data_ptr() != edited.data_ptr():
                # Values that weren't touched keep the precision that only the master has.
                torch.where(master.to(edited.dtype) == edited, master, edited, out=master)
                compute.copy_(edited)
        self._bind()

    def audit(self) -> None:
        """Refuse an edit through `.data` that is about to be lost.

        Looking means reading the shard, so only the first calls do. Such edits are a habit.
        """
        if not self._audits_left or self.presence is not Presence.GATHERED:
            return
        self._audits_left -= 1
        self.adopt_edits()
        assert self.whole is not None
        for tile in self._tiler.tiles([self.shard], [MASTER]):
            master, ours = tile.tensors[MASTER], self.whole[tile.start : tile.stop]
            if master.data_ptr() == ours.data_ptr():
                continue
            for segment in tile.segments():
                kept = segment.of(master).to(ours.dtype)
                if not _same(kept, segment.of(ours).to(kept.device)):
                    indices = [member.parameter for member in self.layout.members]
                    name = self.specs[indices.index(segment.parameter)].name
                    raise MylibError(
                        f"Parameter '{name}' was changed through .data, which the engine can't "
                        "follow. Change the parameter itself, under torch.no_grad(), or do it "
                        "inside `with engine.gathered():`."
                    )

    def _start_upload_and_gather(self, copier: Copier, whole: Tensor, ours: Tensor) -> Work:
        self.read_ahead()
        from_disk = self.end_read_ahead()
        source = self.shard.arrays[COMPUTE].view(Place.HOST) if from_disk is None else from_disk
        assert source is not None
        # A host that never waited could run ahead until it had the whole disk in pinned memory.
        upload = copier.start_upload(ours, source, host_waits=from_disk is not None)
        with copier.after_uploads():
            gather = self._group.start_gather(whole, ours)

        def finish() -> None:
            upload.wait()
            gather.wait()

        return Pending(finish)

    def _await_arrival(self) -> None:
        if self._arrival is not None:
            arrival, self._arrival = self._arrival, None
            arrival.wait()

    def _bind(self) -> None:
        for parameter, original, view in zip(
            self.parameters, self._classes, self._views, strict=True
        ):
            parameter.__class__ = original
            parameter.data = view
        self._stamps = self._stamp()
        self.presence = Presence.GATHERED

    def _stamp(self) -> list[tuple[int, int]]:
        return [(edit_count(parameter), parameter.data_ptr()) for parameter in self.parameters]


def _same(first: Tensor, second: Tensor) -> bool:
    """NaNs match, and so does a denormal number that a kernel rounded to zero."""
    return torch.equal(first, second) or torch.allclose(first, second, 0, 1e-37, equal_nan=True)


def _check_replacement(parameter: Tensor, view: Tensor, name: str) -> None:
    def describe(tensor: Tensor) -> str:
        return f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"

    if describe(parameter) != describe(view):
        raise MylibError(
            f"Parameter '{name}' has become {describe(parameter)}, but the engine trains it as "
            f"{describe(view)}. Cast, move and resize the model before calling initialize."
        )
