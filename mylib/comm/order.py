"""The order of a rank's collective calls, and a watchdog that compares it with other ranks'.

Collectives pair by position. If two ranks disagree on what comes next they hang, abort or mix up
their data, so each keeps a trail of labels that can be compared on the host.
"""

import json
import threading
import zlib
from collections import deque
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice

import torch.distributed as dist

from mylib import torch_versions

_KEPT_LABELS = 4096
_POSTED_LABELS = 64
_TICK_SECONDS = 0.5
# An asynchronous collective of the user's can look like a deadlock for a while.
_TICKS_TO_CALL_DEADLOCK = 20
_RULE = (
    "Every rank must make the same engine calls in the same order. In ZeRO stage 3 they must also "
    "enter the same units in the same order: put code that differs by rank inside one unit "
    "(zero_optimization.units), run it inside engine.gathered(), or use stage 2."
)


@dataclass(frozen=True)
class Post:
    """Where a rank has got to."""

    rank: int
    length: int
    latest: list[str]
    user_collectives: int = 0
    ended: bool = False

    def label_at(self, position: int) -> str | None:
        index = position - (self.length - len(self.latest))
        return self.latest[index] if 0 <= index < len(self.latest) else None

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: bytes) -> "Post":
        return cls(**json.loads(text))


def disagreement(posts: list[Post]) -> str | None:
    """Describe the first position at which two or more ranks are known to differ."""
    # Only where two posts overlap, as the watchdog asks twice a second during a long pass.
    start = sorted(post.length - len(post.latest) for post in posts)[1]
    for position in range(start, sorted(post.length for post in posts)[-2]):
        ranks_by_label: dict[str, list[int]] = {}
        for post in sorted(posts, key=lambda post: post.rank):
            if (label := post.label_at(position)) is not None:
                ranks_by_label.setdefault(label, []).append(post.rank)
        if len(ranks_by_label) > 1:
            return out_of_step(ranks_by_label)
    return None


def out_of_step(ranks_by_label: dict[str, list[int]]) -> str:
    places = [f"{name_ranks(ranks)} reached {label}" for label, ranks in ranks_by_label.items()]
    return f"The ranks are out of step: {', while '.join(places)}. {_RULE}"


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class Trail:
    def __init__(self, rank: int) -> None:
        self.length = 0
        self.digest = 0
        self.last = ""
        self._rank = rank
        self._labels: deque[str] = deque(maxlen=_KEPT_LABELS)
        self._lock = threading.Lock()

    def add(self, label: str) -> None:
        with self._lock:
            self._labels.append(label)
            self.length += 1
        self.last = label
        self.digest = zlib.crc32(label.encode(), self.digest)

    def post(
        self, labels: int = _POSTED_LABELS, user_collectives: int = 0, ended: bool = False
    ) -> Post:
        with self._lock:
            latest = list(islice(reversed(self._labels), labels))[::-1]
            return Post(self._rank, self.length, latest, user_collectives, ended)


class Watchdog:
    """While this rank stands still, posts its trail to the store and reads its neighbours'.

    It is a thread because a GPU rank can be stuck in the user's code, on a collective that the
    engine queued long before. The first rank to find a fault posts the verdict for all.
    """

    def __init__(self, trail: Trail, name: str) -> None:
        self.verdict: str | None = None
        self.abandoned = False  # A neighbour ended before it got as far as this rank.
        self.awaited: str | None = None  # The label at which the host is waiting for the others.
        self._trail = trail
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._store: dist.Store | None = dist.PrefixStore(name, torch_versions.default_store())
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="mylib-watchdog", daemon=True)
        if self._size > 1:
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def last_verdict(self) -> str | None:
        """The verdict, even if it was posted since the last tick."""
        with suppress(RuntimeError):
            self._fetch_verdict()
        return self.verdict

    def ended_ranks(self) -> list[int]:
        try:
            posts = [self._read(rank) for rank in range(self._size)]
        except RuntimeError:
            return []
        return [post.rank for post in posts if post and post.ended]

    def _watch(self) -> None:
        assert self._store is not None
        posted, length, ticks = None, -1, 0
        try:
            while not self._stopping.wait(_TICK_SECONDS):
                if not dist.is_initialized():
                    break
                ticks = ticks + 1 if length == self._trail.length else 0
                length = self._trail.length
                if ticks:
                    post = self._trail.post(user_collectives=torch_versions.collectives_started())
                    if post != posted:
                        self._store.set(str(self._rank), post.encode())
                        posted, ticks = post, 1
                    self._compare(post, ticks)
            self._store.set(str(self._rank), self._trail.post(ended=True).encode())
        except RuntimeError:
            pass  # The store went with its host, and the transport reports that.
        self._store = None

    def _compare(self, ours: Post, ticks: int) -> None:
        assert self._store is not None
        if self._fetch_verdict():
            return
        # If any two ranks differ then two neighbours do, so nobody needs to read every post.
        for rank in {(self._rank - 1) % self._size, (self._rank + 1) % self._size}:
            theirs = self._read(rank)
            if theirs is None:
                continue
            self.abandoned |= theirs.ended and theirs.length < ours.length
            fault = disagreement([self._trail.post(_KEPT_LABELS), theirs])
            if fault is None and self.awaited and ticks >= _TICKS_TO_CALL_DEADLOCK:
                fault = _deadlock(self.awaited, ours, theirs)
            if fault is not None:
                self.verdict = self._store.compare_set("verdict", "", fault).decode()
                return

    def _fetch_verdict(self) -> bool:
        store = self._store
        if store is not None and store.check(["verdict"]):
            self.verdict = store.get("verdict").decode()
        return self.verdict is not None

    def _read(self, rank: int) -> Post | None:
        store = self._store
        if store is None or not store.check([str(rank)]):
            return None
        return Post.decode(store.get(str(rank)))


def _deadlock(awaited: str, ours: Post, theirs: Post) -> str | None:
    """The usual `if rank == 0: engine.save_checkpoint(...)`, followed by a barrier."""
    if theirs.length < ours.length and theirs.user_collectives > ours.user_collectives:
        elsewhere = "a torch.distributed call of the script's own, such as a barrier"
        return out_of_step({awaited: [ours.rank], elsewhere: [theirs.rank]})
    return None
