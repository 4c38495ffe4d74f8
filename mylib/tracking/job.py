"""What the engine calls. Under a launcher the launcher tracks; otherwise rank 0 does."""

import atexit
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from mylib import events
from mylib.redaction import redact_text
from mylib.tracking import databricks
from mylib.tracking.destination import MlflowContext, is_asked_for, is_switched_off
from mylib.tracking.exiting import final_exit, watch_exit
from mylib.tracking.tracker import Outcome, Tracker

if TYPE_CHECKING:
    from torch import nn

    from mylib.tracking.model import TrainedModel, Weights

_log = logging.getLogger("mylib")


class Configured(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


@dataclass
class Launcher:
    """A worker's stand-in for the tracker, which lives in the process that launched it."""

    reference: str | None
    add_artifact: Callable[[Path], None]


@dataclass
class _Job:
    """This process's tracking state, from the first `attach` until the last engine is flushed.

    Under a launcher, `launcher` is set. Otherwise rank 0 owns a `tracker`. `engines` and `models`
    are keyed by the id of each engine's model. `paused` stands in for the tracker of a run that
    the end of a cell has ended.
    """

    launcher: Launcher | None = None
    tracker: Tracker | None = None
    paused: "_PausedRun | None" = None
    is_tracked: bool = False
    engines: set[int] = field(default_factory=set)
    models: "dict[int, TrainedModel]" = field(default_factory=dict)
    models_logged: int = 0
    pid: int = 0


@dataclass(frozen=True)
class _PausedRun:
    """Reads the events in place of an ended tracker, and reopens its run if training goes on."""

    ended: Tracker

    @property
    def reference(self) -> str:
        return self.ended.reference

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Stepped | events.Logged) and (tracker := _reopen()):
            tracker(event)


_job = _Job()


def delegate_to(launcher: Launcher) -> None:
    _job.launcher = launcher


def attach(
    config: Configured | Mapping[str, Any],
    model: "nn.Module",
    rank: int,
    weights: "Weights | None" = None,
) -> None:
    """Track the engine that is being built around `model`, if anything asks for that.

    Engines that are built before the first step share a run. One built later starts a new job, as
    when a cell is run again.
    """
    block = _block(config)
    if is_switched_off(block):
        return
    _job.pid = os.getpid()
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)  # Again, so that it runs before the process group is taken down.
    if _job.launcher is None and rank == 0:
        _drop_paused()
        if _job.tracker is not None and _job.tracker.has_stepped:
            _end("FINISHED", wait=False)
        if _job.tracker is None and is_asked_for(block, context := MlflowContext.here()):
            _job.tracker = Tracker(context)
            events.subscribe(_job.tracker)
            watch_exit()
            _watch_cells()
    _job.is_tracked = True
    _job.engines.add(id(model))
    if block.get("log_model", block.get("register_as")) and weights is not None:
        from mylib.tracking.model import TrainedModel

        _job.models[id(model)] = TrainedModel(model, weights, rank)


def is_on(config: Configured) -> bool:
    """Whether an engine with this config would be tracked."""
    block = _block(config)
    if is_switched_off(block):
        return False
    return _job.launcher is not None or is_asked_for(block, MlflowContext.here())


def _block(config: Configured | Mapping[str, Any]) -> Mapping[str, Any]:
    return (config if isinstance(config, Mapping) else config.to_dict()).get("mlflow") or {}


def run_id() -> str | None:
    """What a checkpoint keeps to name this job's MLflow run."""
    tracker = _job.launcher or _job.tracker or _job.paused
    return tracker.reference if tracker and _job.is_tracked else None


def unsent_metrics() -> str:
    """What a checkpoint keeps of the metrics that are only on this machine so far."""
    return _job.tracker.unsent_metrics() if _job.tracker else ""


def flush(model: "nn.Module | None" = None) -> None:
    """The engine around `model` is done, or with no model, all are. The last one ends the run."""
    error = sys.exc_info()[1]
    for key in list(_job.models) if model is None else [id(model)]:
        # After an error the other ranks may never come to gather the weights.
        if (trained := _job.models.pop(key, None)) and _outcome(error) == "FINISHED":
            _reopen()
            log_model(trained.save)
    _job.engines -= set(_job.engines) if model is None else {id(model)}
    if not _job.engines:
        _end(_outcome(error), error)


def log_model(save: Callable[[Path], bool]) -> None:
    """`save` writes a model in MLflow's format, and says whether this rank has done so."""
    _job.models_logged += 1
    name = "model" if _job.models_logged == 1 else f"model-{_job.models_logged}"
    with tempfile.TemporaryDirectory(prefix="mylib-model-") as scratch:
        try:
            if save(Path(scratch, name)) and (tracker := _job.launcher or _job.tracker):
                tracker.add_artifact(Path(scratch, name))
        except Exception as error:  # The weights themselves are still the caller's to keep.
            problem = redact_text(f"{type(error).__name__}: {error}")
            _log.warning("The model wasn't logged to MLflow: %s", problem)


def _outcome(error: BaseException | None) -> Outcome:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "FINISHED"
    return "KILLED" if isinstance(error, KeyboardInterrupt | events.Stopped) else "FAILED"


def _end(outcome: Outcome, error: BaseException | None = None, *, wait: bool = True) -> None:
    if _drop_paused() or _job.tracker is not None:
        _job.engines.clear()
        _job.models_logged = 0
    _end_tracker(outcome, error, wait)


def _end_tracker(outcome: Outcome, error: BaseException | None, wait: bool) -> None:
    tracker, _job.tracker = _job.tracker, None
    if tracker is None:
        return
    events.unsubscribe(tracker)
    tracker.end(outcome, f"{type(error).__name__}: {error}" if outcome == "FAILED" else "")
    if wait:
        tracker.wait()
    if tracker.notice:
        _log.warning("%s", tracker.notice)


def _watch_cells() -> None:
    """Databricks runs no exit handler, so there any cell may be the last chance to end the run."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if (
        shell
        and databricks.is_here()
        and _after_cell not in shell.events.callbacks["post_run_cell"]
    ):
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    tracker, error = _job.tracker, result.error_in_exec
    if tracker is None or not tracker.has_stepped:
        return
    _end_tracker(_outcome(error), error, wait=True)
    _job.paused = _PausedRun(tracker)
    events.subscribe(_job.paused)
    if _job.models:
        _log.warning("Call engine.destroy() when training is done, or its model isn't logged.")


def _drop_paused() -> _PausedRun | None:
    paused, _job.paused = _job.paused, None
    if paused is not None:
        events.unsubscribe(paused)
    return paused


def _reopen() -> Tracker | None:
    if paused := _drop_paused():
        _job.tracker = paused.ended.successor()
        events.subscribe(_job.tracker)
    return _job.tracker


def _at_exit() -> None:
    if os.getpid() != _job.pid or _job.launcher is not None:
        return
    # At a prompt, the last error may be any typo. In a script it is what ended the script.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if error is not None:
        _end(_outcome(error), error)
    elif events.has_stopped:
        _end("KILLED")
    elif (request := final_exit()) and request.code:
        _end("FAILED", request)
    else:
        flush()
