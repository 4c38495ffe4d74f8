"""Averaging the shards' gradients across the replicas, which takes the slow links.

With `shard_ranks`, a reduction leaves each replica the mean over its own ranks, and the true
gradient is the mean of those. That stays so however many reductions are added up, and however often
they are averaged. So the averaging can wait for a step's last reduction, or for the first use.

It is a reduce-scatter and then an all-gather. One rank alone sums each element, so every replica
gets the same bits.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mylib import ops
from mylib.comm import Group, Work
from mylib.zero.params.bucket import Bucket


class AveragingSchedule:
    """It knows which buckets differ between the replicas, and guesses which reduction is the last.

    A script may accumulate without saying so, and a bucket may be reduced twice in a pass, so the
    guess is that a step is like the one before. A wrong guess costs only time.
    """

    def __init__(self) -> None:
        self.apart: set[Bucket] = set()  # Those whose averaging has yet to be arranged.
        self._counts: Counter[Bucket] = Counter()  # Of reductions in passes that may be the last.
        self._counts_before: dict[Bucket, int] = {}

    def note_reduction(self, bucket: Bucket, *, may_be_last: bool) -> bool:
        """Says whether to average the bucket as soon as this reduction has finished."""
        self._counts[bucket] += may_be_last
        is_due = may_be_last and self._counts[bucket] == self._counts_before.get(bucket, 1)
        (self.apart.discard if is_due else self.apart.add)(bucket)
        return is_due

    def clear(self, buckets: Collection[Bucket]) -> None:
        self.apart.difference_update(buckets)
        for bucket in buckets:
            if count := self._counts.pop(bucket, 0):
                self._counts_before[bucket] = count


@dataclass
class _Averaging:
    work: Work
    values: Tensor
    sent: Tensor | None  # Held until the reduce-scatter has read it.
    then: Callable[[], None]


class Averager:
    """It owns the averagings in flight, of which `window` may be in each of the two phases.

    When each moves on depends on counts alone, so it is the same on every rank.
    """

    def __init__(self, group: Group, reduction_dtype: torch.dtype, window: int) -> None:
        self._group = group
        self._wire_dtype = reduction_dtype if group.transport.sums_in_transit else None
        self._window = window
        self._summing: deque[_Averaging] = deque()
        self._gathering: deque[_Averaging] = deque()

    def padded_copy(self, values: Tensor) -> Tensor:
        """One whose length the replicas divide."""
        copy = values.new_empty(len(values) + -len(values) % self._group.size)
        copy[: len(values)].copy_(values)
        copy[len(values) :].zero_()
        return copy

    def start(self, label: str, values: Tensor, then: Callable[[], None]) -> None:
        """A collective. Replace `values` with the replicas' mean, and afterwards call `then`."""
        group, scale = self._group, 1 / self._group.size
        sent = values.to(self._wire_dtype or values.dtype)
        if self._wire_dtype is torch.float16:
            sent, scale = sent.mul_(scale), 1.0  # The sum could overflow where the mean won't.

        def add_up(terms: Sequence[Tensor]) -> None:
            ops.reduce(terms, self._own_slice(values), scale=scale)

        group.note(f"the averaging across replicas of {label}")
        work = group.start_reduce_scatter(sent, add_up)
        self._summing.append(_Averaging(work, values, sent, then))
        self._advance(leave=self._window)

    def finish(self) -> None:
        self._advance(leave=0)

    def _advance(self, leave: int) -> None:
        while len(self._summing) > leave:
            each = self._summing.popleft()
            each.work.wait()  # The all-gather sends the sum, and overwrites the terms.
            each.work = self._group.start_all_gather(each.values, self._own_slice(each.values))
            each.sent = None
            self._gathering.append(each)
        while len(self._gathering) > leave:
            each = self._gathering.popleft()
            each.work.wait()  # `then` reads the other replicas' sums.
            each.then()

    def _own_slice(self, values: Tensor) -> Tensor:
        return values.view(self._group.size, -1)[self._group.rank]
