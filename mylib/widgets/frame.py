"""What both kinds of panel share: the row of buttons, the tabs, and the run that they watch."""

import time
from abc import ABC, abstractmethod
from typing import Any

import ipywidgets
from IPython.display import DisplayHandle
from ipywidgets import Widget

from mylib import launcher
from mylib.display import Snapshot, parts, readout
from mylib.display.dashboard import Dashboard
from mylib.display.markup import notice, tag
from mylib.environment import read_host
from mylib.errors import MylibError
from mylib.launcher import Run
from mylib.widgets import runs
from mylib.widgets.draft import Draft
from mylib.widgets.environment import EnvironmentTab, has_torch
from mylib.widgets.form import describe_changes
from mylib.widgets.guidance import Advice
from mylib.widgets.history import HistoryTab
from mylib.widgets.records import PanelFolder, RunRecord
from mylib.widgets.settings import Settings, fill_secrets

_SUMMARY_SECONDS = 15.0


class Frame(ABC):
    """A panel's behaviour, but for its form and what Start launches. It lasts as long as the panel.

    It watches one run at a time, which it started or which `recover` found. Each edit of the form
    is written to the panel's folder, which goes by `name`. `tracked` names the MLflow experiment.
    """

    def __init__(self, name: str, given: Settings, tracked: Draft, needs_hf: bool = False) -> None:
        self.job_run: Run | None = None
        self.record: DisplayHandle | None = None
        self._folder = PanelFolder(name)
        self._given = self._kept = given
        self._records: list[RunRecord] = []
        self._watched: runs.FollowedRun | None = None
        self._phase: object = None
        self._summary_due = 0.0
        self._host = host = read_host()
        # Colab drops updates that a thread sends between cells, so it gets a Refresh button.
        self._threads = threads = host.platform != "colab"

        self.dashboard = board = Dashboard()
        self.start = parts.button("Start", lambda: self._launch(resume=False))
        self.resume = parts.button("Resume", lambda: self._launch(resume=True))
        self.guidance = parts.html("", "grow")
        self.use_saved = parts.button("Use that run's settings", self._load_saved_settings)
        self.message = parts.html("", "alerts")
        self.starting_over = parts.Confirmation("Start over")
        self.undoing = parts.Confirmation("Undo", gentle=True)
        self.environment = EnvironmentTab(
            host, self._refresh, lambda: self._is_running, threads, needs_hf
        )
        self.history = HistoryTab(
            tracked, self._folder, threads, board.compare, self._load_settings
        )
        self._watch = parts.rows(parts.html(tag("div.blank", "Click Start to see a run here.")))
        self.tabs = ipywidgets.Tab()

    @property
    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The training config that the form has."""

    @abstractmethod
    def _settings(self) -> Settings:
        """What the form holds."""

    @abstractmethod
    def _set_form(self, settings: Settings) -> None:
        """The inverse of `_settings`."""

    @abstractmethod
    def _refresh(self) -> None:
        """Redraws the form, and ends by calling `_on_edit`."""

    @abstractmethod
    def _advise(self, latest: Snapshot | None) -> Advice:
        """What Start and Resume would do now."""

    @abstractmethod
    def _launch(self, resume: bool) -> None:
        """Start or Resume was clicked."""

    @abstractmethod
    def _load_saved_settings(self) -> None:
        """Takes the settings of the run that Resume would go on with."""

    def _assemble(self, title: str, form: Widget, **after_run: Widget) -> None:
        """`after_run` are further tabs, by their titles."""
        board = self.dashboard
        refresh = [] if self._threads else [parts.button("Refresh", self._resend)]
        header = parts.bar(
            parts.html(tag("span.title", title)),
            parts.styled(parts.bar(board.status), "grow"),
            *(self.start, self.resume, board.stop, board.save, *refresh),
        )
        pages = {"Environment": self.environment.widget, "Configure": form, "Run": self._watch}
        pages |= {**after_run, "History": self.history.widget}
        self._titles = list(pages)
        parts.fill_tabs(self.tabs, pages)
        self.tab = "Configure"
        self.tabs.observe(lambda _: self._reveal_tab(), "selected_index")

        notes = [parts.bar(self.guidance, self.use_saved)]
        notes += [self.starting_over.widget, self.undoing.widget]
        notes += [
            _OtherRun(run).widget
            for folder, run in runs.own_runs.items()
            if folder != self._folder.path and not run.snapshot.ended
        ]
        notes = [parts.styled(note, "alerts") for note in notes]
        header = parts.styled(header, "header")
        self.sections = (parts.styles(), header, *notes, self.message, self.tabs)
        self._refresh()
        if not has_torch():
            self.tab = "Environment"

    @property
    def tab(self) -> str:
        """The title of the tab that is open."""
        return str(self._titles[self.tabs.selected_index or 0])

    @tab.setter
    def tab(self, title: str) -> None:
        self.tabs.selected_index = self._titles.index(title)

    @property
    def run(self) -> Run | None:
        return (self._watched and self._watched.run) or self.job_run

    @property
    def _is_running(self) -> bool:
        return self._watched is not None and not self._watched.snapshot.ended

    def recover(self) -> None:
        """Brings back the settings and the latest run of this panel's last showing."""
        self._records = self._folder.runs()
        if recalled := self._folder.recall(self._given):
            self._take_settings(recalled, "Your edits from last time are back")
        if latest := runs.find_latest(self._folder, self._records):
            self._follow(latest)
        if self._is_running:
            self.tab = "Run"

    def summary(self) -> dict[str, str]:
        if (run := self._watched) is None:
            return {"text/plain": ""}
        return readout.summary(run.snapshot, began=run.began)

    def show_run(self, run: runs.FollowedRun) -> None:
        if run is not self._watched:
            return  # MLflow has answered late about the run before.
        snapshot = run.snapshot
        phase = run.id, snapshot.status, snapshot.can_save, snapshot.mlflow_run_id
        is_news, self._phase = phase != self._phase or snapshot.ended, phase
        if is_news:
            if snapshot.ended:
                self._records = self._folder.runs()
            self._on_news(run)
        self.dashboard.draw(snapshot)
        # A page that is reloaded hears no more of this output, so it can't wait for the run's end.
        if self.record and (is_news or time.monotonic() >= self._summary_due):
            self._summary_due = time.monotonic() + _SUMMARY_SECONDS
            self.record.update(self.summary(), raw=True)
        if snapshot.ended and self.tab == "History":
            self.history.reveal()

    def _on_news(self, run: runs.FollowedRun) -> None:
        """The run has begun to train, is stopping or has ended."""
        self._enable_buttons()

    def _follow(self, run: runs.FollowedRun) -> None:
        self._watched = run
        self.dashboard.follow(run.controls)
        self._watch.children = (self.dashboard.facts, self.dashboard.body)
        run.watch(self)

    def _check_nothing_is_going(self) -> None:
        if self.environment.installing:
            raise MylibError("Bootstrap is still at work. Start the run once it has ended.")
        self._records = self._folder.runs()
        latest = runs.find_latest(self._folder, self._records)
        if latest and not latest.snapshot.ended:
            self._follow(latest)
            self.tab = "Run"
            raise MylibError(
                "Nothing was started, because another panel has started a run since. It is shown "
                "here. Stop it, or wait for its end."
            )

    @staticmethod
    def _background_notices(backend: str) -> list[str]:
        warnings = launcher.background_notices(backend, "console.run")
        return [f"{warning} Here `console` is what mylib.panel returned." for warning in warnings]

    def _load_settings(self, stored: Settings, origin: str) -> None:
        if not self._take_settings(stored, f"Loaded the settings of {origin}"):
            self.message.value = notice(
                "neutral", f"The form has the settings of {origin} already."
            )
        self.tab = "Configure"

    def _take_settings(self, stored: Settings, headline: str) -> bool:
        """Puts them in the form, says what changed, and offers to undo that."""
        before = self._settings()
        settings, missing = fill_secrets(stored, before)
        self._set_form(settings)
        changes = describe_changes(before, settings)
        if changes:
            self.undoing.ask(f"{headline}: {changes}.", lambda: self._set_form(before))
        if missing:
            text = (
                f"Secrets aren't stored, so give {', '.join(missing)} again in the cell's config."
            )
            self.message.value = notice("warning", text)
        return bool(changes or missing)

    def _reveal_tab(self) -> None:
        if self.tab == "Environment":
            self.environment.reveal()
        elif self.tab == "History":
            self.history.reveal()

    def _on_edit(self) -> None:
        self.starting_over.withdraw()
        advice = "The form works, but won't come back. To keep its settings, save them to a file."
        with parts.errors_shown_in(self.message, advice):
            if (settings := self._settings()) != self._kept:
                self.undoing.withdraw()
                self._folder.keep(self._given, settings)
                self._kept = settings
        self._enable_buttons()

    def _enable_buttons(self) -> None:
        advice = self._advise(self._watched.snapshot if self._watched else None)
        self.start.button_style = "primary" if advice.why_not_resume else ""
        self.resume.button_style = "primary"
        parts.disable(self.start, advice.why_not_start)
        parts.disable(self.resume, advice.why_not_resume)
        self.guidance.value = tag("p.muted", advice.text)
        parts.set_visible(self.use_saved, advice.differs_from_saved)

    def _resend(self) -> None:
        for widget in parts.walk(self.sections):
            widget.send_state()


class _OtherRun:
    """A line for a run of another function, whose own panel may be gone, with a way to stop it."""

    def __init__(self, run: runs.FollowedRun) -> None:
        self._board = board = Dashboard()
        text = parts.html(tag("span.muted", "A run from an earlier panel:"))
        self.widget = parts.bar(text, board.status, board.stop)
        board.follow(run.controls)
        run.watch(self)

    def show_run(self, run: runs.FollowedRun) -> None:
        self._board.draw(Snapshot(run.snapshot.status))
