"""Which of stage 3's buckets are gathered: holds on them, and the prefetch of those to come."""

from collections.abc import Iterable, Sequence

from mylib.comm import Group
from mylib.zero.bucket import Bucket, Presence


class Gatherer:
    """A bucket stays gathered while it is held. `budget` caps the elements fetched ahead."""

    def __init__(self, buckets: Sequence[Bucket], group: Group, budget: int) -> None:
        self._buckets = buckets
        self._group = group
        self._budget = budget
        self._successors: dict[str, tuple[str, Sequence[Bucket]]] = {}
        self._previous: str | None = None

    def hold(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            bucket.holds += 1

    def drop(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            bucket.holds -= 1
            if bucket.holds == 0 and bucket.presence is not Presence.RELEASED:
                bucket.release()

    def gather(self, label: str, buckets: Sequence[Bucket], *, prefetch: bool = True) -> None:
        """A collective, unless all the buckets are here already."""
        absent = [bucket for bucket in buckets if bucket.presence is not Presence.GATHERED]
        if not absent:
            return
        self._group.check(label)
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
        for bucket in self._buckets:
            bucket.end_read_ahead()
            if bucket.holds == 0 and bucket.presence is not Presence.RELEASED:
                bucket.release()

    def _start(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            if bucket.presence is Presence.RELEASED:
                self._group.note(f"the gathering of {bucket.label}")
                bucket.start_gather()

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
                    if bucket.presence is Presence.RELEASED:
                        bucket.read_ahead()
                return
            self._start(buckets)
            spent += numel
            seen.add(label)
