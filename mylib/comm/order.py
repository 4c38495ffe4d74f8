"""The order of a rank's collective calls, in a form that ranks can compare.

Collectives pair by position. If two ranks disagree on what comes next they hang, abort or mix up
their data, so each keeps a log of labels that can be compared on the host.
"""

import json
import threading
import zlib
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice

KEPT_LABELS = 4096
_REPORTED_LABELS = 64
_RULE = (
    "Every rank must make the same engine calls in the same order, and so take as many batches. "
    "Gradients, the optimizer's state and stage 3's weights are sharded, so every rank must read "
    "or edit them alike, even if only one prints or saves the result. "
    "In ZeRO stage 3 they must also enter the same units in the same order: put code that differs "
    "by rank inside one unit (zero_optimization.units), run it inside engine.gathered(), or use "
    "stage 2."
)


@dataclass(frozen=True)
class Progress:
    """How far a rank has got, as it tells the others: its count of calls, and the latest labels."""

    rank: int
    length: int
    latest: list[str]
    collectives: dict[str, int] = field(default_factory=dict)  # Started, by torch's groups.
    awaits: list[int] = field(default_factory=list)  # The ranks that a blocking call waits for.
    may_wait: bool = False  # Whether it may be waiting for a call that doesn't block.
    ended: bool = False

    def label_at(self, position: int) -> str | None:
        index = position - (self.length - len(self.latest))
        return self.latest[index] if 0 <= index < len(self.latest) else None

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str | bytes) -> "Progress":
        return cls(**json.loads(text))


def disagreement(reports: list[Progress]) -> str | None:
    """Describe the first position at which two or more ranks are known to differ."""
    # The watchdog asks twice a second, so look only where at least two ranks' labels overlap.
    start = sorted(report.length - len(report.latest) for report in reports)[1]
    for position in range(start, sorted(report.length for report in reports)[-2]):
        ranks_by_label: dict[str, list[int]] = {}
        for report in sorted(reports, key=lambda report: report.rank):
            if (label := report.label_at(position)) is not None:
                ranks_by_label.setdefault(label, []).append(report.rank)
        if len(ranks_by_label) > 1:
            return out_of_step(ranks_by_label)
    return None


def out_of_step(ranks_by_label: dict[str, list[int]]) -> str:
    places = [f"{name_ranks(ranks)} reached {label}" for label, ranks in ranks_by_label.items()]
    return f"The ranks are out of step: {', while '.join(places)}. {_RULE}"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class CallLog:
    """The labels of one group's collectives on this rank, and a rolling hash of them all.

    The training thread adds to it, and the watchdog's thread reads it.
    """

    def __init__(self, rank: int) -> None:
        self.length = 0
        self.digest = 0
        self.last = ""
        self.followers: list[CallLog] = []  # They get every label that this one does.
        self._rank = rank
        self._labels: deque[str] = deque(maxlen=KEPT_LABELS)
        self._lock = threading.Lock()

    def add(self, label: str) -> None:
        with self._lock:
            self._labels.append(label)
            self.length += 1
        self.last = label
        self.digest = zlib.crc32(label.encode(), self.digest)
        for follower in self.followers:
            follower.add(label)

    def progress(self, labels: int = _REPORTED_LABELS) -> Progress:
        with self._lock:
            latest = list(islice(reversed(self._labels), labels))[::-1]
            return Progress(self._rank, self.length, latest)
