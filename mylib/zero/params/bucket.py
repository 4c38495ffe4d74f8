"""A bucket's whole weights, which the model's parameters are views of, and their lifetime.

The script may edit those weights at any time, by any means, so the compute weights are the truth:
a master weight counts only while it rounds to its compute weight. The update applies that rule
as it reads them, and `adopt_edits` applies it for everything else.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from itertools import compress, count

import torch
from torch import Tensor, nn

from mylib.comm import Group, Work
from mylib.errors import MylibError
from mylib.torch_versions import (
    alias_of,
    count_as_edited,
    edit_count,
    ignoring_subclasses,
    storage_users,
)
from mylib.zero.params import kept_views
from mylib.zero.params.fingerprint import differ, fingerprint
from mylib.zero.params.placeholder import Placeholder, nan_like, ordinary_class
from mylib.zero.plan.inventory import TRAINABLE_DTYPES
from mylib.zero.plan.layout import BucketLayout, Form, ParameterSpec
from mylib.zero.plan.settings import Place, Settings
from mylib.zero.storage.placement import MemoryArray
from mylib.zero.storage.shard import COMPUTE, MASTER, Shard
from mylib.zero.storage.tiles import Tiler


class Status(Enum):
    RELEASED = auto()
    IN_FLIGHT = auto()
    GATHERED = auto()


class Bucket:
    """What every stage does with a bucket. It owns `whole`, and points its parameters into it."""

    def __init__(
        self,
        shard: Shard,
        parameters: Sequence[nn.Parameter],
        specs: Sequence[ParameterSpec],
        group: Group,
        tiler: Tiler,
    ) -> None:
        self.shard = shard
        self.layout: BucketLayout = shard.layout
        self.indices = list(shard.members)
        self.parameters = [parameters[index] for index in self.indices]
        self.specs = [specs[index] for index in self.indices]
        self.label = f"the bucket of '{self.specs[0].name}'"
        self.status = Status.RELEASED
        self.whole: Tensor | None = None
        self.on_replacement: Callable[[], None] = lambda: None
        self._writes = 0  # To the parameters, as torch had counted them at the last look.
        self._group = group
        self._tiler = tiler
        self._views: list[Tensor] = []
        # Each parameter's offset in bytes, unless it is empty and has no address, and its shape.
        self._offsets = [
            (member.offset * spec.dtype.itemsize if member.length else None, spec.shape)
            for member, spec in zip(self.layout.members, self.specs, strict=True)
        ]
        middles = [member.offset + member.length // 2 for member in self.layout.members]
        self._middles = torch.tensor(middles, device="cpu").clamp_(max=self.layout.numel - 1)
        self._own_users = 0  # The engine's tensors in the memory of `whole`, less the parameters.
        self._fingerprint: Tensor | None = None  # Kept only where the update can't see edits.
        self._classes = [ordinary_class(parameter) for parameter in self.parameters]

    def views_of(self, flat: Tensor) -> list[Tensor]:
        members = zip(self.layout.members, self.specs, strict=True)
        return [member.of(flat).view(spec.shape) for member, spec in members]

    def places(self) -> list[nn.Parameter]:
        """For each parameter, one that is in the memory where its values are."""
        return self.parameters

    def takes_gradients(self) -> bool:
        with ignoring_subclasses():
            return any(each.requires_grad for each in self.parameters)

    def start_all_gather(self) -> Work:
        """Fill the whole from every rank's shard."""
        ours = self.shard.arrays[COMPUTE].view(Place.DEVICE)
        assert self.whole is not None and ours is not None
        return self._group.start_all_gather(self.whole, ours)

    def is_viewed(self) -> bool:
        """Whether the script can reach the memory, other than through the parameters."""
        raise NotImplementedError

    def write_back(self) -> None:
        """Carry edits of the whole weights into the shard's compute weights, if on the device."""
        raise NotImplementedError

    def was_edited(self) -> Tensor | None:
        """Writes back. Gives a flag on the device, or None if the update would see any edit."""
        self.write_back()
        return None if self._fingerprint is None else differ(self._fingerprint, self._take_print())

    def adopt_edits(self) -> None:
        """Carry edits all the way into the master weights."""
        self.write_back()
        arrays = self.shard.arrays
        if arrays[MASTER] is not arrays[COMPUTE]:
            for tile in self._tiler.tiles([self.shard], [MASTER, COMPUTE], [MASTER]):
                tile.follow_compute_weights()
        self.note_values()

    def stop_encoding(self, settings: Settings) -> None:
        """Store the weights as the model computes with them, so that they can be trained."""

    def note_values(self) -> None:
        """Call when the shard's compute weights are the rounding of its master weights."""
        arrays, side = self.shard.arrays, self._tiler.side
        is_seen = arrays[MASTER] is arrays[COMPUTE] or arrays[COMPUTE].view(side) is not None
        self._fingerprint = None if is_seen else self._take_print()

    def note_update(self, changed: Iterable[bool]) -> None:
        count_as_edited(list(compress(self.parameters, changed)))
        self.note_values()

    def was_written(self) -> bool:
        """Whether the script has written to it since the last call, in a way that torch records."""
        before, self._writes = self._writes, sum(map(edit_count, self.parameters))
        return before != self._writes

    def take_sample(self) -> Tensor | None:
        """One element of each parameter, for the ranks to compare, if there are any to compare."""
        has_numbers = self.layout.dtype in TRAINABLE_DTYPES and self.layout.form is not Form.PACKED
        if self.status is not Status.GATHERED or not has_numbers:
            return None
        assert self.whole is not None
        self._middles = self._middles.to(self.whole.device, non_blocking=True)
        return self.whole.index_select(0, self._middles)

    def misfits(self) -> list[int]:
        """The positions of the parameters that were cast, moved or resized."""
        return [
            position
            for position in self._replaced()
            if _describe(self.parameters[position]) != _describe(self._views[position])
        ]

    def undo_misfits(self) -> None:
        for position in self.misfits():
            self.parameters[position].data = self._views[position]

    def check_fit(self) -> None:
        for position in self.misfits():
            raise MylibError(
                f"Parameter '{self.specs[position].name}' has become "
                f"{_describe(self.parameters[position])}, but the engine trains it as "
                f"{_describe(self._views[position])}. Cast, move and resize the model before "
                "initialize, or call initialize again."
            )

    def hand_back(self, values: Sequence[Tensor]) -> None:
        """Make the parameters ordinary ones again."""
        for parameter, original, value in zip(self.parameters, self._classes, values, strict=True):
            parameter.__class__ = original
            parameter.data = value

    def bind(self) -> None:
        self.hand_back(self._views)
        self.status = Status.GATHERED

    def _take_print(self) -> Tensor:
        ours = self.shard.arrays[COMPUTE].view(Place.DEVICE)
        assert ours is not None
        return fingerprint(ours)

    def _replaced(self) -> list[int]:
        """The positions of the parameters that were given other memory, as by `p.data = ...`."""
        if self.status is not Status.GATHERED:
            return []
        assert self.whole is not None
        start = self.whole.data_ptr()
        return [
            position
            for position, each, (offset, shape) in zip(count(), self.parameters, self._offsets)
            if each.shape != shape
            or (offset is not None and each.data_ptr() - start != offset)
            or not each.is_contiguous()
        ]

    def _foreign_views(self, replaced: int = 0) -> int:
        """How many tensors that aren't the engine's are in the memory of `whole`."""
        assert self.whole is not None
        bound = len(self.parameters) - replaced if self.status is Status.GATHERED else 0
        return storage_users(self.whole) - self._own_users - bound

    def _take_replacements(self) -> None:
        if not (replaced := self._replaced()):
            return
        self.check_fit()
        self.on_replacement()
        self._writes = -1
        if (number := self._foreign_views(len(replaced))) > 0:
            self._evict_views([self._views[position] for position in replaced], number)
        for position in replaced:
            self._views[position].copy_(self.parameters[position].detach())
        self.bind()

    def _evict_views(self, places: Sequence[Tensor], number: int) -> None:
        """After `old = p.data; p.data = new`, `old` must keep its values, so it gets a copy."""
        for young in (True, False):
            found = self._script_views(young=young)
            if len(found) >= number:
                break
        starts = [(place.data_ptr(), place.data_ptr() + place.nbytes) for place in places]
        for view in found:
            if any(start <= view.data_ptr() < stop for start, stop in starts):
                view.data = view.detach().clone()

    def _script_views(self, *, young: bool) -> list[Tensor]:
        assert self.whole is not None
        replaced = {id(self.parameters[position]) for position in self._replaced()}
        bound = set(map(id, self.parameters)) - replaced
        views = kept_views.python_views(self.whole, young=young)
        return [each for each in views if id(each) not in bound]


class ResidentBucket(Bucket):
    """Below stage 3 it is always gathered, and the compute weights are a part of `whole`.

    Only `offload_states` takes `whole` away, until the weights are next used.
    """

    _array: MemoryArray

    def allocate(self) -> list[Tensor]:
        """Gives each parameter's place."""
        self.was_written()
        whole = self._group.transport.allocate(self.layout.numel, self.layout.dtype)
        self.shard.arrays[COMPUTE] = self._array = self._tiler.allocator.on_device(whole)
        self._lay_out(whole)
        return self._views

    def let_go(self, placeholder: type[Placeholder]) -> None:
        nan = nan_like(torch.Size(), self.layout.dtype, self._group.device)
        for parameter, original in zip(self.parameters, self._classes, strict=True):
            parameter.data = nan.expand(parameter.shape)
            parameter.__class__ = placeholder.mixed_into(original)
        self.whole, self._views, self.status = None, [], Status.RELEASED

    def take_back(self, whole: Tensor) -> None:
        self._lay_out(whole)
        self.bind()

    def is_viewed(self) -> bool:
        assert self.whole is not None
        return storage_users(self.whole) != self._users_at_first + len(self.parameters)

    def write_back(self) -> None:
        self._array.in_place()
        assert self.whole is not None
        if self.whole.untyped_storage().nbytes() < self.whole.nbytes:
            raise MylibError(f"The memory of {self.label} was freed. Leave its storage as it is.")
        self._take_replacements()

    def note_update(self, changed: Iterable[bool]) -> None:
        super().note_update(changed)
        self.was_written()
        assert self.whole is not None
        # Only newer views than this can be the old values of a parameter that is replaced.
        self._own_users = storage_users(self.whole) - len(self.parameters)

    def _lay_out(self, whole: Tensor) -> None:
        self.whole, self._views, ours = whole, self.views_of(whole), self.shard.of(whole)
        # On a GPU the users of `whole` are counted, and the kernels' own views must not count.
        self._array.tensor = alias_of(ours) if ours.is_cuda else ours
        del ours
        self._own_users = self._users_at_first = storage_users(whole)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
