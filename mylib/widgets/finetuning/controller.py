"""The fine-tuning panel's buttons: when they work, what they ask first, and what they start."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mylib import finetuning
from mylib.config.fields import value_at
from mylib.display import Snapshot, parts
from mylib.display.markup import notice, tag
from mylib.errors import MylibError
from mylib.finetuning.output import Output
from mylib.hf.versions import require
from mylib.launcher import Run
from mylib.widgets import guidance, runs
from mylib.widgets.draft import Draft
from mylib.widgets.finetuning.choices import OPTIONS, Choices
from mylib.widgets.finetuning.form import Form
from mylib.widgets.finetuning.preview import PreviewView
from mylib.widgets.finetuning.result import ResultTab, read_tuned
from mylib.widgets.frame import Frame
from mylib.widgets.guidance import Advice
from mylib.widgets.saves import Resumable, find_resumable
from mylib.widgets.settings import Settings

_READING = "Checking every row of the data. The run starts after that."
_FAILED = "The run failed, and the Run tab says why."
_NO_CHECKPOINT = "The output folder holds no unfinished run."


class FinetuneController(Frame):
    """The panel of `finetune`. Its form edits that function's arguments, in `choices`."""

    def __init__(self, choices: Choices) -> None:
        self._tracked = Draft({})
        # No function can have this name, so no other panel shares its folder.
        super().__init__("fine-tuning", choices.settings(), self._tracked, needs_hf=True)
        self.choices = choices
        self.is_starting = False
        self._output: Output | None = None  # None while the form has a problem.
        self._collected: str | None = None  # The id of the last run whose result was fetched.
        self.form = Form(choices, self._on_edit)
        self.preview = PreviewView(choices, self._check_form, self._blame)
        self.result = ResultTab(lambda: choices.get("trust_remote_code") is True)
        self.python = parts.html()
        code = parts.section("The same in Python", self.python)
        page = parts.rows(self.form.widget, self.preview.widget, code)
        self._assemble("Fine-tune", page, Result=self.result.widget)
        try:
            require("Fine-tuning", "transformers")
        except MylibError as error:
            self.message.value = notice("warning", f"{error} Bootstrap, below, does that too.")
            self.tab = "Environment"

    @property
    def config(self) -> dict[str, Any]:
        return self.choices.recipe().config.to_dict()

    def _settings(self) -> Settings:
        return self.choices.settings()

    def _set_form(self, settings: Settings) -> None:
        self.choices.restore(settings)
        self._refresh()

    def _refresh(self) -> None:
        self.form.refresh()

    def _on_edit(self) -> None:
        self._output = None
        if not self.choices.problems():
            self._output = self.choices.output()
            self._tracked.load(self.choices.recipe().config)
        self.python.value = tag("div.scroll.code", tag("pre", self.choices.python()))
        self.preview.refresh()
        super()._on_edit()

    def _reveal_tab(self) -> None:
        super()._reveal_tab()
        if self.tab == "Result":
            if self._output and (tuned := read_tuned(self._output.folder)):
                self.result.show(tuned)
            self._enable_buttons()

    def _run_settings(self) -> Settings:
        """The form's, and where the run saves and is tracked, which its record is asked for."""
        settings = self._settings()
        settings["config"]["mlflow"] = self._tracked.get("mlflow") or {}
        if self._output:
            settings["config"]["checkpoint"] = {"dir": str(self._output.checkpoints)}
        return settings

    def _resumable(self) -> Resumable | None:
        return find_resumable(str(self._output.checkpoints)) if self._output else None

    def _advise(self, latest: Snapshot | None) -> Advice:
        if self.is_starting:
            return Advice(_READING, _READING, _READING)
        if self._is_running:
            return guidance.advise(latest, self._run_settings(), self._records)
        ending = guidance.on_ending(latest, _FAILED)
        if self._resumable():
            advice = guidance.on_resuming(self._run_settings(), self._records)
            text = f"{ending} {advice.text}".lstrip()
            return Advice(text, differs_from_saved=advice.differs_from_saved)
        if self.choices.missing():
            text = "Choose a model and your data, and click Start. mylib works out the rest."
        elif self._output and read_tuned(self._output.folder):
            text = "The output folder holds a tuned model, which you can try under Result."
        else:
            text = "Start tunes the model, and saves it in the output folder."
        return Advice(f"{ending} {text}".lstrip(), why_not_resume=_NO_CHECKPOINT)

    def _enable_buttons(self) -> None:
        super()._enable_buttons()
        is_going = self.is_starting or self._is_running
        self.result.enable("A run needs the memory. Wait for its end." if is_going else None)

    def _check_form(self) -> bool:
        """Looks again, as files may have come or gone since the last edit."""
        self._refresh()
        if problems := self.choices.missing() | self.choices.problems():
            self.form.show(problems)
            self.tab = "Configure"
        return not problems

    def _blame(self, error: Exception) -> bool:
        """Shows an error beside the field that it is about, if there is one."""
        if name := self.choices.blame(error):
            self.form.show({name: str(error)})
            self.tab = "Configure"
        return name is not None

    def _launch(self, resume: bool) -> None:
        self.starting_over.withdraw()
        if self._is_running or self.is_starting or not self._check_form():
            return
        with parts.errors_shown_in(self.message):
            self._check_nothing_is_going()
            if resume and not self._resumable():
                raise MylibError(f"{_NO_CHECKPOINT} Click Start to begin anew.")
            if doubt := self._what_would_be_lost(resume):
                label, question = doubt
                self.starting_over.confirm.description = label
                self.starting_over.ask(question, partial(self._begin, resume, overwrite=True))
            else:
                self._begin(resume, overwrite=False)

    def _what_would_be_lost(self, resume: bool) -> tuple[str, str] | None:
        """A label for the button that goes ahead all the same, and the question beside it."""
        folder = f"The folder {self.choices.get('output')}"
        discards = not resume and self._resumable() is not None
        unfinished = f"{folder} holds an unfinished run, which starting over discards."
        try:
            self.choices.output(overwrite=False)
        except MylibError:
            question = f"{folder} isn't empty. When this run ends, it replaces any model in there."
            if discards:
                question = f"{unfinished} {question}"
            elif resume:
                question += " If the data or the options have changed, it starts from step 0."
            return "Replace", f"{question} To keep that, choose another output folder."
        keep = "To keep it, resume or choose another output folder."
        return ("Start over", f"{unfinished} {keep}") if discards else None

    def _begin(self, resume: bool, overwrite: bool) -> None:
        with parts.errors_shown_in(self.message):
            self._check_nothing_is_going()
            get, resumable = self.choices.get, self._resumable()
            config = self.choices.recipe().config
            if resumable:
                config = config.updated({"checkpoint.resume": resume})
            earlier = resumable.made_by(self._records) if resumable and resume else None
            run = runs.OwnRun(
                self._folder, self._run_settings(), earlier, self._follow, gives_config=False
            )
            start = partial(
                finetuning.start,
                self.choices.recipe(config=config, overwrite=overwrite),
                get("data"),
                get("output"),
                nproc=get("nproc"),
                backend=get("backend"),
                display=run,
                notices=self._background_notices(get("backend")),
            )
            self.is_starting = True
            self._enable_buttons()
            parts.run_in_background(partial(self._start, start, run), threads=True)

    def _start(self, start: Callable[[], Run], run: runs.OwnRun) -> None:
        try:
            with parts.errors_shown_in(self.message):
                try:
                    run.run = start()
                except MylibError as error:
                    if not self._blame(error):
                        raise
                else:
                    self.undoing.withdraw()
                    self.tab = "Run"
        finally:
            self.is_starting = False
            self._enable_buttons()

    def _on_news(self, run: runs.FollowedRun) -> None:
        super()._on_news(run)
        if run.snapshot.status == "finished" and run.run and run.id != self._collected:
            self._collected = run.id
            # This may be the run's own thread, which gives the result only once this has returned.
            parts.run_in_background(partial(self._collect, run.run), threads=True)

    def _collect(self, run: Run) -> None:
        with parts.errors_shown_in(self.message):
            self.result.show(finetuning.result_of(run))
            if self.tab == "Run":
                self.tab = "Result"

    def _load_saved_settings(self) -> None:
        resumable = self._resumable()
        if maker := resumable and resumable.made_by(self._records):
            self._load_settings(maker.settings, "the saved run")

    def _load_settings(self, stored: Settings, origin: str) -> None:
        given = stored["config"]
        if "model" not in given:  # Only MLflow knows the run, whose tags don't say where data is.
            tags = value_at(given, "mlflow.tags") or {}
            tagged = Choices(**{name: self.choices.values.get(name) for name in ("data", "output")})
            for name in OPTIONS.keys() - {"data"}:
                if f"finetune.{name}" in tags:
                    tagged.enter(name, str(tags[f"finetune.{name}"]))
            given = tagged.values
        if "model" not in given:
            self.message.value = notice("neutral", f"{origin} wasn't a run of mylib.finetune.")
            return
        options = {name: value for name, value in given.items() if name in OPTIONS}
        super()._load_settings(stored | {"config": options}, origin)
