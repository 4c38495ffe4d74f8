"""What is known of a run, kept in memory that hardly grows with its length."""

import math
import re
import threading
import time
from collections import deque
from dataclasses import replace
from typing import Any

from mylib import events
from mylib.display.snapshot import Point, RankView, Snapshot
from mylib.redaction import redact_text, remember
from mylib.tracking.redact import redact

POINTS = 1024
LOG_LINES = 200
_LINE_LENGTH = 2000
_MOST_SERIES = 256
_MOST_NOTICES = 20
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Series:
    """One metric's history, in at most `POINTS` points.

    It keeps every value at first. Each time it fills up, neighbouring points are averaged, and a
    point stands for twice as many values from then on. Averages leave out NaN and infinities, so
    that one overflow doesn't erase a stretch of the curve.
    """

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._window = 1
        self._step = 0
        self._recent: list[float] = []  # The values that have no point yet.

    def add(self, step: int, value: float) -> None:
        if step < self._step:
            self.rewind(step - 1)
        self._step = step
        self._recent.append(value)
        if len(self._recent) < self._window:
            return
        self._points.append((step, _mean(self._recent)))
        self._recent = []
        if len(self._points) == POINTS:
            pairs = zip(self._points[::2], self._points[1::2], strict=True)
            self._points = [(end, _mean([a, b])) for (_, a), (end, b) in pairs]
            self._window *= 2

    def rewind(self, step: int) -> None:
        """Forget what came after `step`, as a run that goes back to a checkpoint does."""
        if step < self._step:
            self._points = [point for point in self._points if point[0] <= step]
            self._step, self._recent = step, []

    def points(self) -> tuple[Point, ...]:
        unfinished = [(self._step, _mean(self._recent))] if self._recent else []
        return (*self._points, *unfinished)


def _mean(values: list[float]) -> float:
    finite = list(filter(math.isfinite, values))
    return sum(finite) / len(finite) if finite else values[-1]


class Log:
    """The last lines of a rank's output, as a terminal would leave them."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=LOG_LINES)
        self._unfinished = ""
        self._finished = 0
        self._redacted: tuple[str, ...] | None = ()

    def write(self, text: str) -> None:
        self._redacted = None
        self._finished += text.count("\n")
        *lines, last = (self._unfinished + text).rsplit("\n", LOG_LINES + 1)
        self._lines.extend(_as_shown(line) for line in lines[-LOG_LINES:])
        redrawn_from = last.rstrip("\r").rfind("\r") + 1
        self._unfinished = last[redrawn_from:][:_LINE_LENGTH]

    @property
    def count(self) -> int:
        """How many lines there have been, with one that is unfinished."""
        return self._finished + bool(_as_shown(self._unfinished))

    def lines(self) -> tuple[str, ...]:
        """With secrets masked, since a notebook saves the lines that it shows."""
        if self._redacted is None:
            last = _as_shown(self._unfinished)
            lines = (*self._lines, last)[-LOG_LINES:] if last else tuple(self._lines)
            self._redacted = tuple(redact_text("\n".join(lines)).split("\n")) if lines else ()
        return self._redacted


def _as_shown(line: str) -> str:
    return _ESCAPE.sub("", line.rstrip("\r").rpartition("\r")[2][:_LINE_LENGTH])


class Progress:
    """All that a display shows of a run: its status, metrics, and each rank's state and log.

    It lasts as long as the `Run`, across restarts. Only the run's thread writes, and any thread may
    take a snapshot. The run's step and metrics are those of the first rank.
    """

    def __init__(self, ranks: range) -> None:
        self._lock = threading.Lock()
        self._began = time.monotonic()
        self._first_rank = ranks[0]
        self._facts = Snapshot()
        self._ranks = {rank: RankView(rank) for rank in ranks}
        self._logs = {rank: Log() for rank in ranks}
        self._series: dict[str, Series] = {}
        self._latest: dict[str, float] = {}
        self._pace: deque[tuple[float, int]] = deque(maxlen=100)

    @property
    def facts(self) -> Snapshot:
        """A snapshot without the parts that take time to copy."""
        return self._facts

    def set(self, **facts: Any) -> None:
        self._facts = replace(self._facts, **facts)

    def resize(self, ranks: range) -> None:
        """For a restart on other ranks. Those that stay keep their logs."""
        with self._lock:
            self._ranks = {rank: self._ranks.get(rank, RankView(rank)) for rank in ranks}
            self._logs = {rank: self._logs.get(rank, Log()) for rank in ranks}

    def set_rank(self, rank: int, **facts: Any) -> None:
        self._ranks[rank] = replace(self._ranks[rank], **facts)

    def rank(self, rank: int) -> RankView:
        with self._lock:
            return self._view(rank)

    def _view(self, rank: int) -> RankView:
        log = self._logs[rank]
        return replace(self._ranks[rank], log=log.lines(), lines_printed=log.count)

    def notify(self, notice: str) -> None:
        self.set(notices=(*self._facts.notices, redact_text(notice))[-_MOST_NOTICES:])

    def write(self, rank: int, text: str) -> None:
        with self._lock:
            self._logs[rank].write(text)

    def record(self, batch: list[events.Event]) -> None:
        """Takes events that all come from one rank."""
        last_step, skipped = None, 0
        with self._lock:
            for event in batch:
                if isinstance(event, events.Stepped):
                    last_step = event
                    skipped += event.skipped
                if not isinstance(event, events.Stepped | events.Logged):
                    self._record_milestone(event)
                elif event.rank == self._first_rank:
                    self._plot(event.step, event.metrics)
            if last_step is not None:
                self._record_step(last_step, skipped)

    def _record_milestone(self, event: events.Event) -> None:
        if isinstance(event, events.Started):
            self.set_rank(event.rank, state="training", device=event.device)
        if event.rank != self._first_rank:
            return
        if isinstance(event, events.Started):
            self._pace.clear()
            remember(event.config)
            shown = replace(event, config=redact(event.config))
            total_steps = event.total_steps or self._facts.total_steps
            self.set(started=shown, total_steps=total_steps, straggling=None)
        elif isinstance(event, events.Saved):
            self.set(saved=event)
        elif isinstance(event, events.Straggling):
            self.set(straggling=event if event.slow else None)
        elif isinstance(event, events.Resumed):
            self._pace.clear()
            self.set(step=event.step, saved=events.Saved(event.rank, event.step, event.path))
            for series in self._series.values():
                series.rewind(event.step)

    def _record_step(self, event: events.Stepped, skipped: int) -> None:
        peak = int(event.metrics.get("memory/peak_bytes", 0))
        self.set_rank(event.rank, step=event.step, peak_bytes=peak)
        if event.rank == self._first_rank:
            self._pace.append((time.monotonic(), event.step))
            self.set(step=event.step, skipped_steps=self._facts.skipped_steps + skipped)

    def _plot(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if name not in self._series:
                if len(self._series) == _MOST_SERIES:
                    continue
                self._series[name] = Series()
            self._series[name].add(step, value)
            self._latest[name] = value

    def seconds(self) -> float:
        return time.monotonic() - self._began

    def snapshot(self) -> Snapshot:
        with self._lock:
            facts = self._facts
            return replace(
                facts,
                seconds=facts.seconds if facts.ended else self.seconds(),
                seconds_left=None if facts.ended else self._seconds_left(),
                latest=dict(self._latest),
                series={name: series.points() for name, series in self._series.items()},
                ranks=tuple(map(self._view, self._ranks)),
            )

    def _seconds_left(self) -> float | None:
        if not self._pace or self._facts.total_steps is None:
            return None
        (then, first), (now, last) = self._pace[0], self._pace[-1]
        if last <= first:
            return None
        return max(self._facts.total_steps - last, 0) * (now - then) / (last - first)
