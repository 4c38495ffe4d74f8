"""The line under the panel's buttons: what they would do now, and why any of them is off."""

from dataclasses import dataclass, replace

from mylib.config.fields import value_at
from mylib.display import Snapshot
from mylib.widgets.form import describe_changes
from mylib.widgets.records import RunRecord
from mylib.widgets.runs import ENDED_WITH_KERNEL
from mylib.widgets.saves import find_resumable
from mylib.widgets.settings import Settings

_RUNNING = "Start and Resume wait for this run to end."
_UNSAVED = "It has no checkpoint folder, so Save now is off, and Stop or a restart keeps nothing."
_FAILED = (
    "The run failed, and the Run tab says why. Change the settings, or fix the code and run its "
    "cell, and then start again."
)


@dataclass(frozen=True)
class Advice:
    text: str
    why_not_start: str | None = None
    why_not_resume: str | None = None
    differs_from_saved: bool = False


def advise(latest: Snapshot | None, form: Settings, records: list[RunRecord]) -> Advice:
    if latest is not None and not latest.ended:
        is_unsaved = latest.started is not None and not latest.can_save
        return Advice(f"{_RUNNING} {_UNSAVED}" if is_unsaved else _RUNNING, _RUNNING, _RUNNING)
    advice = on_resuming(form, records)
    return replace(advice, text=f"{on_ending(latest, _FAILED)} {advice.text}".lstrip())


def on_ending(latest: Snapshot | None, if_failed: str) -> str:
    """For an end that the user didn't ask for."""
    if latest is not None and ENDED_WITH_KERNEL in latest.notices:
        return f"The last run ended with its kernel{'' if latest.saved else ', and saved nothing'}."
    return if_failed if latest is not None and latest.status == "failed" else ""


def on_resuming(form: Settings, records: list[RunRecord]) -> Advice:
    folder = value_at(form["config"], "checkpoint.dir")
    resumable = find_resumable(folder)
    if resumable is None:
        reason = "Resume needs a checkpoint folder, which you can set under Configure."
        if folder:
            reason = f"Resume needs a checkpoint, and {folder} holds none."
        return Advice(reason, why_not_resume=reason)
    if resumable.saved is None:
        return Advice(resumable.damage)
    text = f"Resume goes on from step {resumable.saved.step:,} in {folder}"
    maker = resumable.made_by(records)
    if maker is None:
        return Advice(f"{text}, with the form's settings. This panel didn't make that save.")
    if changes := describe_changes(maker.settings, form):
        return Advice(f"{text}. Changed since that run: {changes}.", differs_from_saved=True)
    return Advice(f"{text}, with the same settings.")
