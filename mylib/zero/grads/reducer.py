"""When each bucket's gradients are reduced during a backward pass.

Below stage 3 the buckets go in one fixed order, each as soon as this rank expects nothing more for
it, so ranks may take different branches. In stage 3 a unit's buckets go when backward leaves it.

A gradient is late if it misses its bucket's turn, as those of stage 3's root always do. Buckets
that were late on any rank in the last step are reduced at the end of each pass. Other late
gradients are set aside until the step's exchange, so that a pass needs none of its own.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mylib.comm import Group
from mylib.torch_versions import accumulation_hooks, ignoring_subclasses
from mylib.zero.grads.gradients import Contents, Gradients
from mylib.zero.params.bucket import Bucket
from mylib.zero.plan.inventory import TRAINABLE_DTYPES


@dataclass
class FirstReducer:
    """Of the models under one loss, only the first to get a gradient reduces during the pass.

    Each keeps its own buckets in order, but ranks that take different branches would interleave
    two models' buckets differently. Stage 3 is exempt, as its ranks all take the same path.
    """

    reducer: "Reducer | None" = None


class Reducer:
    """It alone decides when a bucket is reduced, and owns a hook on each parameter until `close`.

    A step is one `collecting` for each backward pass, then `reduce_late_buckets` and `end_step`.
    From the first pass it learns the buckets' order, and how many gradients each of them gets.
    """

    def __init__(self, gradients: Gradients, group: Group, stage: int) -> None:
        self.was_reached = self.is_finished = False  # Of the running pass, or else of the last.
        # Whether every gradient is reduced, and the ranks have agreed on which parameters have one.
        self.is_fully_reduced = True
        self.hooked = np.zeros(0, dtype=bool)  # The parameters that have ever taken gradients.
        # Those that took them in the last pass, until it is fully reduced.
        self.awaited = self.hooked.copy()
        self._gradients = gradients
        self._group = group
        self._stage = stage
        self._buckets = gradients.buckets
        self._first: FirstReducer | None = None  # Set during a pass.
        self._is_last = self._has_started = False
        self._communicating = False  # Stages 0 and 1 only sum locally until the last pass.
        self._order: list[int] = []
        self._learning = True
        self._has_gaps = False  # Whether a rank has ever lacked a gradient that it awaited.
        self._late = np.zeros(0, dtype=bool)  # On this rank, in this step.
        self._expected_late = self._late.copy()  # The same on every rank.
        self._next = 0  # In `_order`, the first bucket that this pass hasn't reduced.
        self._arrivals: list[int] = []
        self._expected: list[int] = []
        self._completions: dict[int, None] = {}  # Buckets in the order of their last gradient.
        self._counted = False
        self._frozen: dict[int, tuple[Bucket, int]] = {}  # With no hook yet, and their places.
        hooks: list[tuple[dict[int, Any], Any]] = []  # Each parameter's table, and our handle.
        self._hooks = hooks
        self.close = weakref.finalize(self, lambda: [handle.remove() for _, handle in hooks])

    def add_parameters(self, buckets: Sequence[Bucket]) -> None:
        """Take on the buckets of new parameters, any of which may thaw at any time."""
        added = (0, sum(len(each.indices) for each in buckets))
        self.hooked, self.awaited = np.pad(self.hooked, added), np.pad(self.awaited, added)
        self._gradients.add_buckets([], len(self.hooked))
        for bucket in buckets:
            if bucket.layout.dtype in TRAINABLE_DTYPES:
                self._frozen |= {
                    index: (bucket, place) for place, index in enumerate(bucket.indices)
                }
        self.follow_thaws()

    def follow_thaws(self) -> None:
        with ignoring_subclasses():
            frozen = self._frozen.items()
            thawed = [index for index, (b, place) in frozen if b.parameters[place].requires_grad]
            self.add_buckets([self._frozen[index][0] for index in thawed])
            numbers = {each: number for number, each in enumerate(self._buckets)} if thawed else {}
            for index in thawed:
                bucket, place = self._frozen.pop(index)
                parameter, number = bucket.parameters[place], numbers[bucket]
                if self._stage < 3:  # In stage 3 the schedule tells when a unit is done.
                    handle = parameter.register_post_accumulate_grad_hook(_hook(self, number))
                    self._hooks.append((accumulation_hooks(parameter), handle))
                self.hooked[index] = True
                self._expected[number] += 1

    def add_buckets(self, buckets: Sequence[Bucket]) -> None:
        """From now on, these are reduced too."""
        if new := [each for each in dict.fromkeys(buckets) if each not in self._gradients.contents]:
            numbers = range(len(self._buckets), len(self._buckets) + len(new))
            self._gradients.add_buckets(new, len(self.hooked))
            self._order += reversed(numbers) if self._stage < 3 else ()
            self._late = np.pad(self._late, (0, len(new)))
            self._expected_late = np.pad(self._expected_late, (0, len(new)))
            self._expected += [0] * len(new)
            self._learning, self._counted, self._completions = True, False, {}

    @contextmanager
    def collecting(self, first: FirstReducer, *, last: bool, factor: float) -> Iterator[None]:
        """Around a backward pass, whose gradients times `factor` have this model's loss scale.

        `last` says that the update follows it. If the pass reaches the model, call `finish` inside.
        """
        for table, handle in self._hooks:
            # Ours takes the gradient away, so the script's own must come first.
            if len(table) > 1 and next(reversed(table)) != handle.id:
                table[handle.id] = table.pop(handle.id)
        self._first, self._is_last = first, last
        self._gradients.incoming_factor, self._gradients.expects_update = factor, last
        self._next, self._arrivals = 0, [0] * len(self._buckets)
        self.was_reached = self.is_finished = self._has_started = False
        try:
            if first.reducer is self:
                self._start()
            yield
        finally:
            self.look_for_gradients()
            self._first = self._gradients.incoming_factor = None

    def look_for_gradients(self) -> None:
        """In stage 3, a pass that gave gradients only to the root has gone unnoticed so far."""
        if self._stage == 3 and not self.was_reached:
            with ignoring_subclasses():
                parameters = (each for bucket in self._buckets for each in bucket.parameters)
                self.was_reached = any(each.grad is not None for each in parameters)

    def reduce_unit(self, name: str, buckets: Sequence[Bucket]) -> None:
        if trained := [each for each in buckets if each.takes_gradients()]:
            self._start()
            self._group.check(f"the gradients of {name}")
            self._reduce([each for each in trained if each in self._gradients.contents])

    def finish(self, *, across_ranks: bool) -> None:
        """Finishing `across_ranks` takes an exchange, so it is done only if asked for or needed."""
        self._start()
        self._advance(force=True)
        known = self._expected if self._counted else self._arrivals
        self._expected, self._counted = list(map(max, known, self._arrivals)), True
        if not self._communicating:
            for bucket in filter(self._gradients.waiting_in, self._buckets):
                self._gradients.accumulate_locally(bucket)
        else:
            self._finish_communicating(across_ranks)
        self.is_finished = True

    def _finish_communicating(self, across_ranks: bool) -> None:
        self._late |= self._waiting()
        if not self._learning:
            self._group.check("the end of a backward pass")
            self._reduce_flagged(self._expected_late)
        for bucket in filter(self._gradients.waiting_in, self._buckets):
            self._gradients.set_aside(bucket)
        if across_ranks or self._learning or self._has_gaps or self._group.size == 1:
            self.finish_across_ranks()

    def reduce_local_sums(self) -> None:
        """Reduce what stages 0 and 1 have only summed locally, if the update came unannounced."""
        if Contents.LOCAL in self._gradients.contents.values():
            self.finish_across_ranks()

    def flags(self) -> NDArray[np.bool_]:
        """By bucket, which were late and which are waiting. By parameter, which have gradients."""
        used = self._gradients.used
        return np.concatenate([self._late, self._waiting(), used, ~used])

    def reduce_late_buckets(self, flags: NDArray[np.bool_]) -> bool:
        """Given the `flags` that are set on any rank, reduce what is waiting. Says if any was."""
        by_bucket, by_parameter = np.split(flags, [2 * len(self._buckets)])
        self._expected_late, waiting = by_bucket.reshape(2, len(self._buckets))
        used, unused = by_parameter.reshape(2, len(self.hooked))
        self._has_gaps |= bool((unused & self.awaited).any())
        if waiting.any():
            self._gradients.allocate(accumulating=False)
        self._reduce_flagged(waiting)
        self._gradients.used[:], self.awaited[:], self.is_fully_reduced = used, False, True
        return bool(waiting.any())

    def finish_across_ranks(self, label: str = "the last reductions of a backward pass") -> None:
        """As `reduce_late_buckets`, with an exchange of its own."""
        self.reduce_late_buckets(self._group.any(label, self.flags()))
        if self._learning and self._counted:
            self._learn_order()

    def end_step(self) -> None:
        self._late[:] = False

    def _start(self) -> None:
        if self._has_started:
            return
        self.was_reached = self._has_started = True
        self.is_fully_reduced = False
        contents = set(self._gradients.contents.values())
        self._gradients.allocate(
            accumulating=not self._is_last or bool(contents - {Contents.EMPTY})
        )
        self._communicating = self._is_last or self._stage >= 2 or Contents.REDUCED in contents
        if self._communicating:
            self._group.check("the start of a backward pass")
        with ignoring_subclasses():
            for bucket in self._buckets:
                self.awaited[bucket.indices] |= [each.requires_grad for each in bucket.parameters]

    def _reduce(self, buckets: Sequence[Bucket]) -> None:
        for bucket in reversed(buckets):
            self._gradients.start_reduction(bucket)

    def _waiting(self) -> NDArray[np.bool_]:
        return np.array([self._gradients.waiting_in(each) for each in self._buckets], dtype=bool)

    def _reduce_flagged(self, flags: NDArray[np.bool_]) -> None:
        chosen = [bucket for bucket, flag in zip(self._buckets, flags, strict=True) if flag]
        if self._stage < 2:
            self._gradients.finish_reductions()  # They work in place, where a second one adds.
        self._reduce(chosen)
        self._gradients.finish_reductions()

    def _arrived(self, index: int) -> None:
        if self._first is None:
            return  # The gradient waits in `.grad`, like one that the script has put there.
        self.was_reached = True
        self._arrivals[index] += 1
        if self._learning:
            self._completions.pop(index, None)
            self._completions[index] = None
        self._first.reducer = self._first.reducer or self
        if self._first.reducer is self and self._arrivals[index] >= self._expected[index]:
            self._start()
            self._advance(force=False)

    def _advance(self, *, force: bool) -> None:
        while self._next < len(self._order):
            index = self._order[self._next]
            if not force and self._arrivals[index] < self._expected[index]:
                return
            self._next += 1
            if self._communicating:
                self._gradients.start_reduction(self._buckets[index])
            else:
                self._gradients.accumulate_locally(self._buckets[index])

    def _learn_order(self) -> None:
        """Adopt the order in which rank 0's gradients came, so that no bucket holds up the rest."""
        ours = [*self._completions, *(i for i in self._order if i not in self._completions)]
        orders = self._group.exchange("the order of buckets", np.array(ours, np.int32).tobytes())
        self._order, self._learning = np.frombuffer(orders[0], np.int32).tolist(), False


def _hook(reducer: Reducer, index: int) -> Callable[[Tensor], None]:
    # The garbage collector can't see through a tensor's hooks in every torch version.
    reference = weakref.ref(reducer)

    def arrived(_parameter: Tensor) -> None:
        if (alive := reference()) is not None:
            alive._arrived(index)

    return arrived
