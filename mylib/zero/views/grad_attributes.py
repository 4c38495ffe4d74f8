"""What is in each parameter's `.grad`, and what the script has done to it since.

During a backward pass `.grad` is autograd's, and the reducer empties it. At all other times it
holds a `ShardedTensor`, which the script may use, drop or replace, as it would torch's own.
"""

import sys
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from mylib.errors import MylibError
from mylib.torch_versions import grad_of, has_storage, ignoring_subclasses, set_grad, storage_id_of
from mylib.zero.grads.gradients import Contents
from mylib.zero.plan.inventory import TRAINABLE_DTYPES
from mylib.zero.views.gradient_source import Factor, GradientSource
from mylib.zero.views.source import LocalPart
from mylib.zero.views.tensor import ShardedTensor

Mask = NDArray[np.bool_]

_IN_BACKWARD = "That can't be done during a backward pass. Use a clone that was made before it."
INCOMPLETE = (
    "An error interrupted a backward pass, so its gradients are incomplete. The weights are "
    "intact: if it failed on every rank, call engine.zero_grad() on every rank to drop this "
    "step's gradients and go on."
)


class GradAttributes:
    """It owns the tensors that it shows in `.grad`, and reuses each unless the script keeps it.

    Nothing tells it of the script's changes, so it looks for them in `adopt`, before each use.
    """

    def __init__(
        self, model: nn.Module, parameters: Sequence[nn.Parameter], source: GradientSource
    ) -> None:
        self.source = source
        source.on_fully_reduced = self._hide_missing
        self._parameters = parameters
        self._bucket_of = source.bucket_of
        self._gradients = source.gradients
        self._reducer = source.reducer
        self._views: dict[int, ShardedTensor] = {}
        self._loans: dict[int, ShardedTensor] = {}
        self._shown: list[int] = []  # The same on every rank.
        self._assigned: dict[int, Tensor] = {}  # The script's own tensors, which stay in `.grad`.
        self._drops: dict[int, int] = {}  # How often each has been dropped once it was reduced.
        # The garbage collector doesn't follow `.grad`, so it would never free the cycle from there
        # to the source and back. For the same reason the source must not refer to the model.
        self._finalizer = weakref.finalize(model, _drop_views, weakref.ref(self))

    @property
    def is_incomplete(self) -> bool:
        return self.source.refusal is INCOMPLETE

    def history(self) -> int:
        """It differs between ranks if only some have dropped a gradient that all share."""
        return zlib.crc32(np.array(sorted(self._drops.items())).tobytes())

    def assigned_storages(self) -> set[int]:
        """Those of the script's own tensors that are in `.grad` now."""
        with ignoring_subclasses():
            grads = list(map(grad_of, self._parameters))
        return {storage_id_of(each) for each in grads if type(each) is Tensor and has_storage(each)}

    def are_cleared(self, among: Mask) -> bool:
        """Whether there were gradients for these, and the script has dropped or zeroed them all."""
        shown = [index for index in self._shown if among[index]]
        with ignoring_subclasses():
            left = (index for index in shown if grad_of(self._parameters[index]) is not None)
            return bool(shown) and all(index in self.source.zeroed for index in left)

    def restore(self) -> None:
        """Undo the clearing that `are_cleared` has found."""
        self.source.zeroed.clear()
        self._place()

    def adopt(self) -> None:
        """Make the shards agree with `.grad`. A tensor of the script's is this rank's gradient."""
        with ignoring_subclasses():
            found = list(map(grad_of, self._parameters))
        views = self._views
        given = {
            index: grad.whole() if isinstance(grad, ShardedTensor) else grad
            for index, grad in enumerate(found)
            if grad is not None
            and grad is not views.get(index)
            and self._bucket_of[index].layout.dtype in TRAINABLE_DTYPES
        }
        gone = [index for index in self._shown if found[index] is None or index in given]
        del found
        for view in list(self._loans.values()):
            if view.parameter not in gone:
                view.take_back()
        if gone or self.source.zeroed:
            self._drop(gone)
        self._assigned = given
        self._reducer.add_buckets([self._bucket_of[index] for index in given])
        scale = self.source.scaler.scale
        for index, grad in given.items():
            dense = (grad.to_dense() if grad.is_sparse else grad).detach()
            scaled = dense if scale == 1 else dense.float() * scale
            self._gradients.add(self._bucket_of[index], index, scaled)
        if given:
            self._shown = sorted({*self._shown, *given})
            self.source.forget(())

    def hide(self) -> None:
        """Before a backward pass, and after `adopt`."""
        self.source.flush()
        self._reducer.was_reached = False
        self.source.refusal = _IN_BACKWARD
        self._set_to_none(self._shown)

    def show(self, *, has_graph: bool = False) -> None:
        """After the gradients have changed. Until they are fully reduced, all count as there."""
        self.source.refusal, self.source.has_graph = None, has_graph
        self.source.forget(())
        if self._reducer.is_fully_reduced:
            self._hide_missing()
            self._shown = np.flatnonzero(self._gradients.used).tolist()
        else:
            self._shown = sorted({*self._shown, *np.flatnonzero(self._reducer.awaited).tolist()})
        self._place()
        for view in list(self._loans.values()):
            view.renew_loan()
        for index, grad in self._assigned.items():
            grad.detach().copy_(self.source.whole(index))

    def show_after_pass(self, *, has_graph: bool) -> None:
        if not self._reducer.was_reached:
            self.source.refusal = None
        elif self._reducer.is_finished:
            self.show(has_graph=has_graph)
            return
        else:  # It failed. Clearing what is shown lets the script go on.
            self.source.refusal = INCOMPLETE
            self._shown = sorted({*self._shown, *np.flatnonzero(self._reducer.hooked).tolist()})
            self._assigned.clear()
        # A parameter that was resized takes no gradient of its old shape, and has an error coming.
        with suppress(MylibError):
            self._place()

    def common_factor(self, among: Mask) -> Factor:
        """What the stored gradients of these parameters are still to be multiplied by."""
        for index in self._shown if Contents.EMPTY in self._gradients.contents.values() else ():
            # A gradient that was zeroed, and has had no backward pass since.
            if self._gradients.used[index] and not self._gradients.waiting_in(
                self._bucket_of[index]
            ):
                self._gradients.fill_if_empty(self._bucket_of[index])
        is_scaled = bool(self.source.factors)
        return self.source.common_factor([i for i in self._shown if among[i]] if is_scaled else [])

    def scale(self, among: Mask, factor: float) -> None:
        with ignoring_subclasses():
            for index in self._shown:
                if among[index] and (grad := self._parameters[index].grad) is not None:
                    grad.detach().mul_(factor)

    def change_loss_scale(self, ratio: float) -> None:
        """Call when the loss scale has been multiplied by `ratio`."""
        for index in self._shown if ratio != 1 else ():
            self.source.scale(index, ratio)

    def zero_grad(self, set_to_none: bool) -> None:
        with ignoring_subclasses():
            for parameter in self._parameters:
                if set_to_none:
                    parameter.grad = None
                elif parameter.grad is not None:
                    parameter.grad.detach().zero_()

    def clear(self, among: Mask) -> None:
        self._set_to_none([index for index in self._shown if among[index]])
        self.adopt()

    def discard(self) -> None:
        """Drop every gradient, with no collective."""
        self._set_to_none(range(len(self._parameters)))
        self._let_go(self._shown)
        self._gradients.finish_reductions()
        self._gradients.clear()
        self.source.forget(self._shown)
        self.source.refusal, self._reducer.is_fully_reduced = None, True
        self._reducer.awaited[:] = False
        self._shown, self._assigned, self._drops = [], {}, {}

    def close(self) -> None:
        """When training ends, perhaps after an error, and so with no use of the arrays."""
        self._set_to_none(self._shown)
        self.source.refusal = "The engine that had it has been destroyed. Keep a clone instead."
        self._shown, self._assigned = [], {}
        self._views.clear()
        self._finalizer.detach()

    def _hide_missing(self) -> None:
        """The ranks have compared their gradients, and perhaps none has one that was shown."""
        used, views = self._gradients.used, self._views
        with ignoring_subclasses():
            missing = [
                i
                for i in self._shown
                if not used[i] and self._parameters[i].grad is views.get(i, self)
            ]
        if missing:
            self._set_to_none(missing)
            self.source.forget(missing)
            self._shown = sorted(set(self._shown).difference(missing))

    def _drop(self, gone: Sequence[int]) -> None:
        """A gradient that was zeroed is dropped too, but goes on counting as one."""
        gradients = self._gradients
        zeroed = sorted(self.source.zeroed.difference(gone))
        was_used, cleared = gradients.used[zeroed], {*gone, *zeroed}
        self._let_go(gone)
        staying = {self._bucket_of[index] for index in self._shown if index not in cleared}
        for index in sorted(cleared):
            bucket = self._bucket_of[index]
            if gradients.contents[bucket] is Contents.REDUCED and index not in self._assigned:
                self._drops[index] = self._drops.get(index, 0) + 1
            if bucket in staying:
                self.source.erase(index)
        gradients.clear([bucket for bucket in gradients.buckets if bucket not in staying])
        gradients.used[list(gone)] = self._reducer.awaited[list(cleared)] = False
        gradients.used[zeroed] = was_used
        self.source.forget(cleared)
        self._shown = sorted(set(self._shown).difference(gone))

    def _let_go(self, indices: Sequence[int]) -> None:
        """In torch, a gradient that the script has kept outlives `zero_grad`."""
        views = self._views
        for index in indices:
            # The two references are the table's and the argument's.
            if index in views and (sys.getrefcount(views[index]) > 2 or views[index].requires_grad):
                views.pop(index).let_go(partial(self._copy_of, index))

    def _copy_of(self, index: int) -> LocalPart | MylibError:
        gradients, bucket = self._gradients, self._bucket_of[index]
        if (
            self.is_incomplete
            or gradients.waiting_in(bucket)
            or gradients.differs_by_replica(bucket)
        ):
            return MylibError(
                f"The script kept {self.source.label(index)}, which was dropped before the ranks "
                "had reduced it. Keep p.grad.clone() instead."
            )
        return self.source.local_part_as_it_is(index)

    def _place(self) -> None:
        views, assigned = self._views, self._assigned
        with ignoring_subclasses():
            for index in self._shown:
                if index not in views:
                    views[index] = ShardedTensor.of(self.source, index, self._loans)
                try:
                    set_grad(self._parameters[index], assigned.get(index, views[index]))
                except RuntimeError:
                    self._bucket_of[index].check_fit()  # torch's own error names no parameter.
                    raise

    def _set_to_none(self, indices: Sequence[int]) -> None:
        with ignoring_subclasses():
            for index in indices:
                set_grad(self._parameters[index], None)


def _drop_views(reference: weakref.ref[GradAttributes]) -> None:
    if (attributes := reference()) is not None:
        attributes.close()
