"""`panel`, and the kind of panel that configures and starts a training function."""

import os
from collections.abc import Callable
from typing import Any, Literal

import ipywidgets
from IPython.display import DisplayHandle, display

from mylib import launcher
from mylib.config import Config, Source
from mylib.display import Snapshot, parts
from mylib.errors import MylibError
from mylib.finetuning import prompting
from mylib.launcher import Run
from mylib.tracking import databricks
from mylib.widgets import guidance, jobs, runs
from mylib.widgets.configure import ConfigureTab
from mylib.widgets.draft import Draft
from mylib.widgets.finetuning import Choices, FinetuneController
from mylib.widgets.frame import Frame
from mylib.widgets.latest import LatestFunction
from mylib.widgets.memory import MemoryView
from mylib.widgets.saves import find_resumable
from mylib.widgets.settings import Settings

Train = Callable[[dict[str, Any]], object]

# None is what `panel(train())` gets by mistake, and is refused.
_NO_FUNCTION: Any = object()


def panel(
    fn: Train = _NO_FUNCTION,
    config: Source | Config | None = None,
    *,
    model: object = None,
    nproc: int | Literal["auto"] = "auto",
    backend: Literal["local", "spark"] = "local",
    **options: Any,
) -> "Panel":
    """The panel: set up the environment, configure a run, start it and watch it.

    Without `fn` it fine-tunes a language model. `model`, `data`, `output` and the other arguments
    of `finetune` then fill in its form, and `data` may be a table.

    With `fn` it runs `fn(config)`. `model` is then a module, a Hugging Face model's name or folder,
    a number of parameters or text such as "7B", and serves only the memory bar.

    In a Databricks job nobody can click, so the run starts at once.
    """
    controller: Frame
    prompting.close_all()  # The panel that this one replaces may have a model loaded.
    if fn is _NO_FUNCTION:
        choices = Choices(model=model, config=config, nproc=nproc, backend=backend, **options)
        run = choices.finetune_in_job() if databricks.in_job() else None
        controller = FinetuneController(choices)
    elif not callable(fn):
        raise MylibError(
            f"panel needs the training function, not {type(fn).__name__}: write "
            "mylib.panel(train, config), without calling train. To fine-tune a language model, "
            "write mylib.panel(model=..., data=...)."
        )
    elif options:
        raise MylibError(
            f"panel takes no {next(iter(options))} beside a training function. Leave it out, or "
            "leave out the function to fine-tune a language model."
        )
    else:
        draft = Draft(config, nproc, backend)
        run = jobs.launch_draft(fn, draft) if databricks.in_job() else None
        is_file = isinstance(config, str | os.PathLike) and os.path.isfile(config)  # noqa: PTH113
        controller = Controller(fn, draft, model, str(config) if is_file else "")
    if run is None:
        controller.recover()
    controller.job_run = run
    return Panel(controller)


class Panel(ipywidgets.VBox):
    """What `mylib.panel` returns."""

    def __init__(self, controller: Frame) -> None:
        super().__init__(controller.sections)
        self._controller = controller
        parts.styled(self, "root")

    @property
    def run(self) -> Run | None:
        """The latest run that this panel started in this kernel, even before its cell was rerun."""
        return self._controller.run

    @property
    def config(self) -> dict[str, Any]:
        """The form's config. Raises ConfigError while it has errors."""
        return self._controller.config

    def _ipython_display_(self, **_: object) -> None:
        display(parts.view_of(self, "mylib's panel: run this cell to show it."), raw=True)
        # A widget is lost with its kernel. This second output is saved with the notebook.
        self._controller.record = DisplayHandle()
        self._controller.record.display(self._controller.summary(), raw=True)


class Controller(Frame):
    """The panel of a training function. Its form edits the function's config, in `draft`."""

    def __init__(self, fn: Train, draft: Draft, model: object, path: str) -> None:
        name = getattr(fn, "__name__", "")
        name = name if name.isidentifier() else "train"
        super().__init__(name, draft.settings(), draft)
        self.draft = draft
        self._fn = LatestFunction(fn)
        memory = MemoryView(model, [gpu.memory for gpu in self._host.gpus])
        self.configure = ConfigureTab(draft, memory, name, path, self._on_edit)
        self._assemble(name, self.configure.widget)

    @property
    def config(self) -> dict[str, Any]:
        return self.draft.checked().to_dict()

    def _settings(self) -> Settings:
        return self.draft.settings()

    def _set_form(self, settings: Settings) -> None:
        self.draft.restore(settings)
        self._refresh()

    def _refresh(self) -> None:
        self.configure.form.refresh()

    def _advise(self, latest: Snapshot | None) -> guidance.Advice:
        return guidance.advise(latest, self.draft.settings(), self._records)

    def _on_news(self, run: runs.FollowedRun) -> None:
        if started := run.snapshot.started:
            self.configure.memory.learn(started.parameters)
        super()._on_news(run)

    def _launch(self, resume: bool, confirmed: bool = False) -> None:
        self.starting_over.withdraw()
        if self._is_running:
            return
        with parts.errors_shown_in(self.message):
            self._check_nothing_is_going()
            if self.draft.review().errors:
                self.tab = "Configure"
            folder = self.draft.checked().checkpoint.dir
            fn = self._fn.get()
            resumable = find_resumable(folder)
            if resume and not resumable:
                self._enable_buttons()
                raise MylibError(f"{folder} holds no checkpoint now. Click Start to begin anew.")
            if resumable and not resume and not confirmed:
                self.starting_over.ask(
                    f"{folder} holds checkpoints, which a new run may replace with its own. To "
                    "keep them, resume or choose another folder.",
                    lambda: self._launch(resume=False, confirmed=True),
                )
                return
            earlier = resumable.made_by(self._records) if resumable and resume else None
            run = runs.OwnRun(self._folder, self.draft.settings(), earlier, self._follow)
            backend = self.draft.get("backend")
            run.run = launcher.start(
                fn,
                (self.draft.for_run(resume),),
                nproc=self.draft.get("nproc"),
                backend=backend,
                display=run,
                notices=self._background_notices(backend),
            )
            self.undoing.withdraw()
            self.tab = "Run"

    def _load_saved_settings(self) -> None:
        resumable = find_resumable(self.draft.get("checkpoint.dir"))
        if maker := resumable and resumable.made_by(self._records):
            self._load_settings(maker.settings, "the saved run")
