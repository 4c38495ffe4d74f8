"""A panel's latest run, which outlasts the panel: one of this kernel, or one found on disk."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from mylib.checkpoint.claims import Holder
from mylib.config.fields import value_at
from mylib.display import Controls, Snapshot
from mylib.display.charts import thin
from mylib.launcher import Run
from mylib.widgets.draft import OVERRIDES
from mylib.widgets.records import PanelFolder, Request, RunRecord
from mylib.widgets.saves import find_resumable
from mylib.widgets.settings import Settings

_RECORD_SECONDS = 5.0
_POLL_SECONDS = 1.0
# After this long with no new record, a run on another machine has ended.
_SILENT_SECONDS = 60.0
ENDED_WITH_KERNEL = "The run ended with its kernel, and its last few seconds may be missing here."
_OTHER_CONFIG = (
    "The function trains with another config than the one that it was given, so the form may have "
    "no effect. Pass it on, as initialize(config=config) or TrainingArguments(deepspeed=config)."
)


class Viewer(Protocol):
    def show_run(self, run: "FollowedRun") -> None:
        """Its `snapshot` is new. Any thread may call this."""


class FollowedRun:
    """Hands each snapshot of a run to every panel that watches it."""

    controls: Controls
    run: Run | None = None

    def __init__(self, run_id: str, began: float) -> None:
        self.id, self.began = run_id, began
        self.snapshot = Snapshot()
        self._viewers: list[Viewer] = []
        self._lock = threading.RLock()

    def watch(self, viewer: Viewer) -> None:
        with self._lock:
            self._viewers.append(viewer)
            viewer.show_run(self)

    def _publish(self, snapshot: Snapshot) -> None:
        with self._lock:
            self.snapshot = snapshot
            for viewer in self._viewers:
                viewer.show_run(self)


class OwnRun(FollowedRun):
    """The display of a run that this kernel launches. It keeps the run's record up to date.

    `earlier` is the run that it resumes, whose charts it continues. `opened` is called once the
    launch has been accepted. `gives_config` is false if the run makes its own config.
    """

    def __init__(
        self,
        folder: PanelFolder,
        settings: Settings,
        earlier: RunRecord | None,
        opened: Callable[[FollowedRun], None],
        gives_config: bool = True,
    ) -> None:
        super().__init__(f"{time.time_ns():016x}", time.time())
        self._folder, self._settings, self._launcher = folder, settings, str(Holder.now())
        self._follows = earlier.id if earlier else None
        self._earlier = as_it_stands(earlier) if earlier else Snapshot()
        self._opened, self._gives_config = opened, gives_config
        self._recorded_at = 0.0
        self._trouble: tuple[str, ...] = ()

    def open(self, run: Controls) -> None:
        self.controls = run
        own_runs[self._folder.path] = self
        self._opened(self)

    def update(self, snapshot: Snapshot) -> None:
        for request in self._folder.take_requests(self.id):
            getattr(self.controls, request)()
        snapshot, old = continued(self._earlier, snapshot), self.snapshot
        is_news = snapshot.ended or (snapshot.status, snapshot.saved) != (old.status, old.saved)
        if is_news or time.monotonic() >= self._recorded_at + _RECORD_SECONDS:
            self._record(snapshot)
        notices = [*snapshot.notices, *self._trouble]
        # Every config that comes from the form has this key.
        if self._gives_config and snapshot.started and OVERRIDES not in snapshot.started.config:
            notices.append(_OTHER_CONFIG)
        self._publish(replace(snapshot, notices=tuple(notices)))

    close = amend = update

    def write(self, rank: int, text: str) -> None:
        """Snapshots carry the tail of each log."""

    def _record(self, snapshot: Snapshot) -> None:
        facts = {
            "id": self.id,
            "follows": self._follows,
            "launcher": self._launcher,
            # The launcher's exit handler stops the run, after the main thread has ended.
            "is_kernel_exiting": not threading.main_thread().is_alive(),
        }
        times = {"began": self.began, "updated": time.time()}
        self._recorded_at, self._trouble = time.monotonic(), ()
        try:
            self._folder.record(RunRecord.of(snapshot, self._settings, **facts, **times))
        except OSError as error:
            self._trouble = (
                f"The panel can't keep a record of this run ({error}), so it won't show the run "
                "after a restart. Training goes on. Make room or allow writing there.",
            )


# The latest run of each panel's folder. Running a panel's cell again doesn't end its run.
own_runs: dict[Path, OwnRun] = {}


class FoundRun(FollowedRun):
    """A run of another kernel, or of one that has gone. A thread follows it until it has ended."""

    def __init__(self, folder: PanelFolder, record: RunRecord) -> None:
        super().__init__(record.id, record.began)
        self._folder, self._record = folder, record
        self.controls, self.snapshot = self, as_it_stands(record)
        if not self.snapshot.ended:
            threading.Thread(target=self._follow, name="mylib-found", daemon=True).start()

    def stop(self) -> None:
        self._request("stop")

    def save(self) -> None:
        self._request("save")

    def kill(self) -> None:
        self._request("kill")
        for pid in _orphans(self._record):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _request(self, what: Request) -> None:
        if _has_launcher(self._record):
            self._folder.request(self.id, what)

    def _follow(self) -> None:
        while not self.snapshot.ended:
            time.sleep(_POLL_SECONDS)
            self._record = self._folder.run(self.id) or self._record
            self._publish(as_it_stands(self._record))


def find_latest(folder: PanelFolder, records: list[RunRecord]) -> FollowedRun | None:
    own = own_runs.get(folder.path)
    if not records or (own and (own.id >= records[0].id or not own.snapshot.ended)):
        return own
    return FoundRun(folder, records[0])


def as_it_stands(record: RunRecord) -> Snapshot:
    """The record's snapshot, corrected for what has become of the run's kernel since."""
    snapshot = record.snapshot
    if snapshot.status == "stopped" and record.is_kernel_exiting:
        return replace(snapshot, notices=(ENDED_WITH_KERNEL,))
    if snapshot.ended:
        return snapshot
    if _has_launcher(record):
        notice = "Another kernel started this run. The buttons work here, and its result is there."
        return replace(snapshot, notices=(notice,))
    if _orphans(record):
        notice = "This run's kernel has ended, so its ranks are saving before they stop."
        return replace(snapshot, status="stopping", notices=(notice,))
    resumable = find_resumable(value_at(record.form.config, "checkpoint.dir"))
    saved = resumable.saved if resumable and resumable.made_by([record]) else snapshot.saved
    step = max(snapshot.step, saved.step if saved else 0)
    return replace(
        snapshot,
        status="stopped",
        step=step,
        saved=saved,
        ranks=tuple(replace(rank, state="stopped", step=step, stack="") for rank in snapshot.ranks),
        notices=(ENDED_WITH_KERNEL,),
    )


def _has_launcher(record: RunRecord) -> bool:
    launcher = Holder.parse(record.launcher)
    if launcher and launcher.machine == Holder.now().machine:
        return launcher.is_another_process_here
    return abs(time.time() - record.updated) < _SILENT_SECONDS


def _orphans(record: RunRecord) -> list[int]:
    """The ranks that still run on this machine without their kernel."""
    launcher = Holder.parse(record.launcher)
    if launcher is None or _has_launcher(record):
        return []
    seen = launcher._replace(since_ns=int(record.updated * 1e9))
    pids = (rank.pid for rank in record.state.ranks if rank.pid)
    return [pid for pid in pids if seen._replace(pid=pid).is_another_process_here]


def continued(earlier: Snapshot, resumed: Snapshot) -> Snapshot:
    """A resumed run's charts begin with those of the run whose checkpoint it loaded."""
    if earlier.saved is None:
        return resumed
    steps = (points[0][0] for points in resumed.series.values() if points)
    first = min(steps, default=earlier.saved.step + 1)
    if first < earlier.saved.step:
        return resumed
    series = dict(resumed.series)
    for name, points in earlier.series.items():
        before = thin([point for point in points if point[0] < first])
        series[name] = (*before, *series.get(name, ()))
    return replace(
        resumed,
        step=resumed.step or earlier.saved.step,
        series=series,
        latest={**earlier.latest, **resumed.latest},
        saved=resumed.saved or earlier.saved,
    )
