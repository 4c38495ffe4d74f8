"""The live view of a run, as the panel and `launch` show it."""

import threading
import time
from collections.abc import Sequence

import ipywidgets
from IPython import get_ipython
from IPython.display import DisplayHandle

from mylib.display import parts, readout
from mylib.display.charts import Curve
from mylib.display.logs import LogView
from mylib.display.markup import tag
from mylib.display.snapshot import Controls, Snapshot

# A double click on Stop must not kill the run before it has saved.
_SECONDS_BEFORE_KILL = 2.0
# Characters, shared by all ranks. Databricks cuts a cell's output at 50,000.
_LOG_CHARACTERS = 40_000


def redraw_interval(seconds_run: float) -> float:
    """Longer as the run goes on: its charts hardly move, and updates pile up if no tab is open."""
    return min(max(seconds_run / 30, 0.4), 5.0)


class Dashboard:
    """Draws snapshots into a fixed set of widgets, and passes clicks on to the run.

    `follow` points it at a run, and may be called again for the next one. Stop turns into Kill
    shortly after it is clicked. Only the widgets that changed are sent to the browser.
    """

    def __init__(self) -> None:
        self.status = parts.html()
        self.facts = parts.html("", "grow")
        self.stop = parts.button("Stop", self._stop)
        self.save = parts.button("Save now", self._save)
        self._alerts, self._overview, self._charts = parts.html(), parts.html(), parts.html()
        # A box keeps its place when its HTML is replaced, if the widget itself is what scrolls.
        self._ranks = parts.html("", "scroll")
        self.logs = parts.styled(ipywidgets.Tab(), "logs")
        self._log_views: list[LogView] = []
        self.body = parts.rows(self._alerts, self._overview, self._charts, self._ranks, self.logs)
        self._compared: Sequence[Curve] = ()
        self._run: Controls | None = None
        self._drawn: Snapshot | None = None
        self._stopping_since: float | None = None
        # The run's thread draws while the kernel's handles clicks.
        self._lock = threading.RLock()
        self._enable_buttons(None)

    def follow(self, run: Controls) -> None:
        with self._lock:
            self._run, self._drawn, self._stopping_since = run, None, None
            self.draw(Snapshot())

    def draw(self, snapshot: Snapshot) -> None:
        with self._lock:
            if snapshot.status == "stopping" and self._stopping_since is None:
                self._stopping_since = time.monotonic()
            self._enable_buttons(snapshot)
            if not self._is_due(snapshot):
                return
            has_just_failed = snapshot.failure and not (self._drawn and self._drawn.failure)
            self._drawn = snapshot
            self.status.value = readout.status(snapshot.status)
            self.facts.value = readout.facts(snapshot)
            self._alerts.value = readout.alerts(snapshot)
            self._overview.value = readout.overview(snapshot)
            self._charts.value = readout.charts(snapshot, self._compared)
            self._ranks.value = readout.ranks(snapshot)
            self._draw_logs(snapshot)
            if has_just_failed and readout.telling_rank(snapshot) < len(snapshot.ranks):
                self.logs.selected_index = readout.telling_rank(snapshot)

    def compare(self, curves: Sequence[Curve]) -> None:
        """Lays other runs' losses under this run's, and under those of the runs that follow."""
        with self._lock:
            self._compared = curves
            if self._drawn is not None:
                self._charts.value = readout.charts(self._drawn, curves)

    def _is_due(self, new: Snapshot) -> bool:
        old = self._drawn
        if old is None or (new.status, new.saved) != (old.status, old.saved):
            return True
        is_news = new.ended or (new.notices, new.straggling) != (old.notices, old.straggling)
        return is_news or new.seconds - old.seconds >= redraw_interval(new.seconds)

    def _draw_logs(self, snapshot: Snapshot) -> None:
        old = self.logs.children
        if snapshot.ranks and len(old) != len(snapshot.ranks):
            self._log_views = [LogView() for _ in snapshot.ranks]
            views = zip(snapshot.ranks, self._log_views, strict=True)
            parts.fill_tabs(self.logs, {f"Rank {r.rank} log": view.widget for r, view in views})
            self.logs.selected_index = 0
            parts.close_all(old)
        parts.set_visible(self.logs, bool(snapshot.ranks))
        for rank, view in zip(snapshot.ranks, self._log_views, strict=False):
            view.show(rank, _LOG_CHARACTERS // len(snapshot.ranks))

    def _enable_buttons(self, snapshot: Snapshot | None) -> None:
        why_not_stop = why_not_save = None
        may_kill = False
        if snapshot is None or snapshot.ended:
            why_not_stop = why_not_save = "No run is going."
        elif self._stopping_since is not None:
            may_kill = self._may_kill()
            why_not_save = "The run is stopping."
            why_not_stop = None if may_kill else f"{why_not_save} In a moment you can kill it."
        elif snapshot.started is None:
            why_not_save = "There is nothing to save until training has begun."
        elif not snapshot.can_save:
            why_not_save = "This run has no checkpoint folder, so nothing can be saved."
        parts.disable(self.stop, why_not_stop)
        parts.disable(self.save, why_not_save)
        self.stop.description = "Kill" if may_kill else "Stop"
        self.stop.button_style = "danger" if may_kill else ""

    def _may_kill(self) -> bool:
        since = self._stopping_since
        return since is not None and time.monotonic() - since >= _SECONDS_BEFORE_KILL

    def _stop(self) -> None:
        with self._lock:
            if self._run is None:
                return
            if self._may_kill():
                self._run.kill()
            elif self._stopping_since is None:
                self._run.stop()
                self._stopping_since = time.monotonic()
            self._enable_buttons(self._drawn)

    def _save(self) -> None:
        if self._run is not None:
            self._run.save()


class NotebookDisplay:
    """How `launch` shows one run in a notebook.

    It owns a dashboard, which `open` displays. `close` frees its widgets and puts a static summary
    in its place, which is saved with the notebook.
    """

    def __init__(self) -> None:
        self._dashboard = board = Dashboard()
        self._buttons = parts.bar(board.stop, board.save)
        self._hint = parts.html(
            tag("p.muted", "Interrupt the kernel to stop at the next step, and again to kill.")
        )
        top = parts.bar(board.status, board.facts, self._buttons)
        content = parts.rows(parts.styles(), top, board.body, self._hint)
        self._widget = parts.styled(content, "root", "padded")
        self._output = DisplayHandle()

    def open(self, run: Controls) -> None:
        self._dashboard.follow(run)
        if shell := get_ipython():
            # A busy kernel hears no clicks, so the buttons wait for the cell's end.
            parts.set_visible(self._buttons, False)
            shell.events.register("post_run_cell", self._offer_buttons)
        self._output.display(parts.view_of(self._widget, "Training…"), raw=True)

    def update(self, snapshot: Snapshot) -> None:
        self._dashboard.draw(snapshot)

    def write(self, rank: int, text: str) -> None:
        """Snapshots carry the tail of each log, which keeps the cell's output bounded."""

    def close(self, snapshot: Snapshot) -> None:
        self.amend(snapshot)
        parts.close_all([self._widget])

    def amend(self, snapshot: Snapshot) -> None:
        self._output.update(readout.summary(snapshot), raw=True)

    def _offer_buttons(self, _result: object) -> None:
        get_ipython().events.unregister("post_run_cell", self._offer_buttons)
        parts.set_visible(self._buttons, True)
        parts.set_visible(self._hint, False)
