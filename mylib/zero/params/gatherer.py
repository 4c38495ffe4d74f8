"""Which of stage 3's buckets are gathered: holds on them, and the prefetch of those to come."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from mylib.comm import Group
from mylib.torch_versions import outside_transforms
from mylib.zero.params.bucket import Status
from mylib.zero.params.sharded_bucket import ShardedBucket


class Hold(Enum):
    """Why a bucket must stay gathered, which says until when."""

    CALL = auto()  # Its unit is running, forward or backward.
    USER = auto()  # The script is inside `gathered`.
    LOAN = auto()  # The script has used one of its parameters, and none of another bucket since.
    UNTIL_BACKWARD_ENDS = auto()  # The running backward pass may use it with no warning.
    UNTIL_UPDATE = auto()  # It is the root's, or a graph with no markers uses it.
    KEPT_VIEW = auto()  # Some rank had a view of it at the last update.


class Gatherer:
    """It owns the holds, and releases a bucket when the last on it is dropped.

    It learns which gather follows which, and prefetches by that, at most `budget` elements ahead.
    """

    def __init__(self, group: Group, budget: int) -> None:
        self.holds: dict[ShardedBucket, list[Hold]] = {}
        self._group = group
        self._budget = budget
        self._successors: dict[str, tuple[str, Sequence[ShardedBucket]]] = {}
        self._previous: str | None = None

    def hold(self, buckets: Iterable[ShardedBucket], reason: Hold) -> None:
        for bucket in buckets:
            self.holds[bucket].append(reason)
            if reason is not Hold.CALL:  # The script may edit it, and not alike on every rank.
                bucket.drop_secondary_copy()

    def drop(self, buckets: Iterable[ShardedBucket], reason: Hold) -> None:
        for bucket in buckets:
            self.holds[bucket].remove(reason)
            self._release_if_free(bucket)

    def drop_all(self, reason: Hold) -> None:
        for bucket, holds in self.holds.items():
            self.drop([bucket] * holds.count(reason), reason)

    def gather(
        self, label: str, buckets: Sequence[ShardedBucket], *, prefetch: bool = True
    ) -> None:
        """A collective, unless all the buckets are here already."""
        # Outside a unit's call, weights that were gathered in 8 bits must give way to exact ones.
        rounded = [each for each in buckets if each.is_quantized and not self._is_for_call(each)]
        absent = [each for each in buckets if each.status is not Status.GATHERED or each in rounded]
        if not absent:
            return
        with outside_transforms():
            self._group.check(label)
            for bucket in rounded:
                bucket.release()
            if prefetch:
                if self._previous is not None:
                    self._successors[self._previous] = (label, buckets)
                self._previous = label
            self._start(absent)
            if prefetch:
                self._prefetch_after(label)
            for bucket in absent:
                bucket.finish_gather()

    def end_pass(self) -> None:
        """Give up prefetches that weren't needed. What follows a pass is not predicted."""
        self._previous = None
        for bucket in self.holds:
            bucket.end_read_ahead()
            self._release_if_free(bucket)

    def _is_for_call(self, bucket: ShardedBucket) -> bool:
        """With no hold yet, it is being prefetched for one."""
        return all(hold is Hold.CALL for hold in self.holds[bucket])

    def _release_if_free(self, bucket: ShardedBucket) -> None:
        if not self.holds[bucket] and bucket.status is not Status.RELEASED:
            with outside_transforms():
                bucket.release()

    def _start(self, buckets: Iterable[ShardedBucket]) -> None:
        for bucket in buckets:
            if bucket.status is Status.RELEASED:
                self._group.note(f"the gathering of {bucket.label}")
                bucket.start_gather(for_call=self._is_for_call(bucket))

    def _prefetch_after(self, label: str) -> None:
        """Start on what followed last time: one unit on any budget, and more as it allows."""
        spent, seen = 0, {label}
        while self._budget and (successor := self._successors.get(label)):
            label, buckets = successor
            numel = sum(bucket.layout.numel for bucket in buckets)
            if label in seen:
                return
            if spent and spent + numel > self._budget:
                for bucket in buckets:
                    if bucket.status is Status.RELEASED:
                        bucket.read_ahead()
                return
            self._start(buckets)
            spent += numel
            seen.add(label)
