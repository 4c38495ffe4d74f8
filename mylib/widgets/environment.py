"""The Environment tab: a profile, whether it fits, what it would install, and installing it."""

from collections import deque
from collections.abc import Callable
from importlib.util import find_spec

import ipywidgets

from mylib import environment
from mylib.display import markup, parts
from mylib.display.markup import Markup, notice, pill, tag
from mylib.environment import Host, Report
from mylib.errors import ProfileError, RestartRequired

_PROGRESS_LINES = 200
_PROGRESS_CHARACTERS = 10_000
_IF_FAILED = "Put right what the message names, or choose another profile. Then try again."
_RUN_IS_GOING = (
    "A run is going, and it may fail if the packages that it uses are replaced. Stop it first, or "
    "wait for its end."
)


def has_torch() -> bool:
    return find_spec("torch") is not None


def describe_host(host: Host) -> str:
    place = f"{host.platform.title()} {host.runtime or ''}".strip()
    gpus = [f"{host.gpus.count(gpu)} x {gpu}" for gpu in dict.fromkeys(host.gpus)]
    return " · ".join([place, f"Python {host.python}", host.machine, *(gpus or ["no GPU"])])


def describe_cautions(report: Report) -> list[Markup]:
    return [notice("warning", text) for text in report.cautions]


def describe_plan(report: Report) -> Markup:
    plan = report.plan
    if plan is None or not plan.changes:
        text = "Nothing to install. Bootstrap checks torch and builds the kernels."
        return tag("div.stack", tag("p.muted", text), *describe_cautions(report))
    rows = ((each.name, each.old or "not installed", each.new, each.why) for each in plan.changes)
    table = markup.table(("Package", "Now", "After bootstrap", ""), rows)
    notes = (tag("p.muted", note) for note in plan.notes)
    return tag("div.stack", tag("h4", "Plan"), tag("div.scroll", table), *notes)


class EnvironmentTab:
    """Previews and installs a profile. It owns its widgets and at most one running task.

    Both tasks wait for other processes, so they run on a thread where the platform allows it. The
    controls are disabled until the task ends.
    """

    def __init__(
        self,
        host: Host,
        changed: Callable[[], None],
        is_running: Callable[[], bool],
        threads: bool,
        needs_hf: bool,
    ) -> None:
        self._host, self._changed, self._threads = host, changed, threads
        self._is_running = is_running
        self._lines: deque[str] = deque(maxlen=_PROGRESS_LINES)
        self._why_not: str | None = None
        self._doubt = ""
        self.installing = False
        names = [profile.name for profile in environment.list_profiles()]
        self.profile = ipywidgets.Dropdown(options=["auto", *names])
        self.hf = ipywidgets.Checkbox(
            needs_hf, description="Add the Hugging Face libraries", indent=False
        )
        for control in (self.profile, self.hf):
            control.observe(lambda _: self._work("Checking", self._preview), "value")
        self.bootstrap = parts.button("Bootstrap", self._start_install, "primary")
        self.state, self.verdict, self.plan = parts.html(), parts.html(), parts.html()
        self.progress, self.outcome = parts.html(), parts.html()
        self.advice = parts.html()
        self.replacing = parts.Confirmation("Install anyway")
        self.widget = parts.rows(
            parts.html(tag("p.muted", describe_host(host))),
            parts.bar(parts.styled(self.profile, "wide"), self.hf, self.bootstrap, self.state),
            self.replacing.widget,
            self.verdict,
            self.plan,
            self.progress,
            self.outcome,
            self.advice,
        )

    def reveal(self) -> None:
        """The first check waits until somebody looks."""
        if not self.state.value:
            self._work("Checking", self._preview)

    def _start_install(self, confirmed: bool = False) -> None:
        if self.bootstrap.disabled:
            return
        doubt = f"{self._doubt} {_RUN_IS_GOING if self._is_running() else ''}".strip()
        if doubt and not confirmed:
            self.replacing.ask(doubt, lambda: self._start_install(confirmed=True))
        else:
            self.installing = True
            self._work("Working", self._install)

    def _work(self, label: str, task: Callable[[], Markup]) -> None:
        def run() -> None:
            state = None
            try:
                with parts.errors_shown_in(self.outcome):
                    state = task()
            finally:
                self.installing = False
                parts.disable(self.profile, None)
                parts.disable(self.hf, None)
                parts.disable(self.bootstrap, self._why_not)
                self.bootstrap.button_style = "" if self._doubt else "primary"
                self.advice.value = "" if state else tag("p.muted", _IF_FAILED)
                self.state.value = state or pill("Failed", "bad")

        self.replacing.withdraw()
        for control in (self.bootstrap, self.profile, self.hf):
            parts.disable(control, f"{label}. Wait for that to end.")
        self.state.value, self.progress.value, self.advice.value = pill(label, "busy"), "", ""
        parts.run_in_background(run, self._threads)

    def _preview(self) -> Markup:
        self._why_not, self._doubt = None, ""
        self.verdict.value = self.plan.value = ""
        if self.profile.value == "auto":
            choice = environment.choose(self._host)
        else:
            choice = environment.Choice(environment.load_profile(self.profile.value), ())
        profile, verdict = choice.profile, environment.judge(choice.profile, self._host)
        is_in_doubt = self.profile.value != "auto" and bool(verdict.problems or verdict.notes)
        better = self._name_better_than(profile.name) if is_in_doubt else None
        self.verdict.value = tag(
            "div.stack",
            tag("div.line", tag("b", profile.name), tag("span.muted", profile.description)),
            tag("p", " ".join(choice.reasons)) if choice.reasons else None,
            *(notice("bad", problem) for problem in verdict.problems),
            *(notice("warning", note) for note in verdict.notes),
            tag("p", tag("b", better)) if better else None,
        )
        if not verdict.fits:
            self._why_not = "This profile doesn't fit this machine."
            return pill("Doesn't fit", "bad")
        self.plan.value = describe_plan(self._bootstrap(lambda _: None, dry_run=True))
        if better:
            self._doubt = f"{profile.name} isn't meant for this machine. {better}"
            return pill("Not for this machine", "warning")
        return pill("Fits", "good")

    def _name_better_than(self, name: str) -> str | None:
        try:
            best = environment.choose(self._host).profile
        except ProfileError as error:
            return str(error)
        if best.name == name:
            return None
        if best.name in self.profile.options:
            return f"Choose {best.name}, which suits this machine."
        return f"Choose auto, which keeps the installed torch {best.torch}."

    def _bootstrap(self, progress: Callable[[str], None], dry_run: bool = False) -> Report:
        name, extras = self.profile.value, ["hf"] if self.hf.value else []
        return environment.bootstrap(name, extras=extras, dry_run=dry_run, progress=progress)

    def _install(self) -> Markup:
        self._lines.clear()
        try:
            report = self._bootstrap(self._on_progress)
        except RestartRequired as restart:
            self.outcome.value = notice("warning", str(restart))
            return pill("Restart needed", "warning")
        self.plan.value = ""
        facts = str(report).removeprefix(report.verdict).strip("\n")
        self.outcome.value = tag(
            "div.stack",
            notice("good" if report.ok else "bad", report.verdict),
            *describe_cautions(report),
            tag("details", tag("summary.muted", "Report"), tag("div.scroll", tag("pre", facts))),
        )
        self._changed()
        return pill("Ready", "good") if report.ok else pill("Not ready", "bad")

    def _on_progress(self, line: str) -> None:
        self._lines.append(line)
        self.progress.value = markup.log(self._lines, _PROGRESS_CHARACTERS)
