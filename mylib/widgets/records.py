"""What a panel keeps on disk, so that it outlives the cell and the kernel. Secrets are masked.

Each training function of each notebook, and its fine-tuning, has a folder in `.mylib/panels`:

    form.json       the form's settings, each beside what the cell gave at the time
    run-ID.json     a run's settings and its last snapshot
    run-ID.stop     a request to that run from another kernel; also .save and .kill
"""

import hashlib
import json
import math
import os
import uuid
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import platformdirs
from pydantic import BaseModel, Field

from mylib.display import RankView, Snapshot
from mylib.display.snapshot import Point, Status
from mylib.errors import RunFailed
from mylib.events import Saved, Started
from mylib.tracking import databricks
from mylib.tracking.redact import redact
from mylib.widgets.settings import Settings, reapply

Request = Literal["stop", "save", "kill"]

_MOST_FORMS = 8
_MOST_RUNS = 50
_MOST_SERIES = 16
_LOG_CHARACTERS = 8_000


class _Stored(BaseModel):
    format: Literal[1] = 1


Stored = TypeVar("Stored", bound=_Stored)


class _Settings(BaseModel):
    config: dict[str, Any]
    nproc: Any
    backend: Any


class _Form(BaseModel):
    given: _Settings
    edited: _Settings


class _Forms(_Stored):
    forms: list[_Form] = []  # The latest first.


class _Snapshot(BaseModel):
    status: Status
    step: int
    total_steps: int | None
    skipped_steps: int
    restarts: int
    seconds: float = Field(allow_inf_nan=False)
    seconds_left: float | None
    latest: dict[str, float]
    series: dict[str, tuple[Point, ...]]
    ranks: tuple[RankView, ...]
    started: Started | None
    saved: Saved | None
    failure: tuple[str, int | None, str] | None
    mlflow_run_id: str | None
    mlflow_url: str | None
    mlflow_hint: str | None


class RunRecord(_Stored):
    """A run as its kernel last saw it. `follows` is the id of the run that it resumed."""

    id: str = Field(pattern="^[0-9a-f]+$")
    follows: str | None
    launcher: str
    began: float
    updated: float
    is_kernel_exiting: bool = False
    form: _Settings
    state: _Snapshot

    @classmethod
    def of(cls, snapshot: Snapshot, settings: Settings, **facts: Any) -> "RunRecord":
        """Leaves out the snapshot's notices, which hold only while the run's kernel lives."""
        state = {field.name: getattr(snapshot, field.name) for field in fields(snapshot)}
        state["series"] = dict(list(snapshot.series.items())[:_MOST_SERIES])
        state["ranks"] = [_with_short_log(rank, len(snapshot.ranks)) for rank in snapshot.ranks]
        if failure := snapshot.failure:
            state["failure"] = str(failure), failure.rank, failure.traceback
        return cls.model_validate({**facts, "form": redact(settings), "state": state})

    @property
    def settings(self) -> Settings:
        return self.form.model_dump()

    @property
    def snapshot(self) -> Snapshot:
        state = dict(self.state)
        state["failure"] = RunFailed(*self.state.failure) if self.state.failure else None
        return Snapshot(**state)


def _with_short_log(rank: RankView, ranks: int) -> RankView:
    tail = "\n".join(rank.log)[-math.ceil(_LOG_CHARACTERS / ranks) :]
    return replace(rank, log=tuple(tail.split("\n")) if tail else ())


class PanelFolder:
    """One panel's folder, which the first write makes. A file that can't be read counts as none."""

    def __init__(self, function: str) -> None:
        here, identity = Path.cwd(), f"{_notebook()} {function}"
        self._top = here / ".mylib"
        if not os.access(here, os.W_OK):
            self._top, identity = platformdirs.user_state_path("mylib"), f"{here} {identity}"
        digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]
        self.path = self._top / "panels" / f"{function[:40]}-{digest}"

    def recall(self, given: Settings) -> Settings | None:
        """The settings that the form last had, with what the cell has changed since."""
        forms = self._forms()
        if not forms:
            return None
        masked = _Settings(**redact(given))
        form = next((each for each in forms if each.given == masked), forms[0])
        return reapply(form.given.model_dump(), form.edited.model_dump(), given)

    def keep(self, given: Settings, edited: Settings) -> None:
        form = _Form(given=redact(given), edited=redact(edited))
        others = [each for each in self._forms() if each.given != form.given]
        self._write("form.json", _Forms(forms=[form, *others][:_MOST_FORMS]))

    def _forms(self) -> list[_Form]:
        return (self._read("form.json", _Forms) or _Forms()).forms

    def runs(self) -> list[RunRecord]:
        """The newest first."""
        return [run for name in self._run_files() if (run := self._read(name, RunRecord))]

    def run(self, run_id: str) -> RunRecord | None:
        return self._read(f"run-{run_id}.json", RunRecord)

    def record(self, run: RunRecord) -> None:
        self._write(f"run-{run.id}.json", run)
        for name in self._run_files()[_MOST_RUNS:]:
            (self.path / name).unlink(missing_ok=True)

    def request(self, run_id: str, what: Request) -> None:
        (self.path / f"run-{run_id}.{what}").touch()

    def take_requests(self, run_id: str) -> list[Request]:
        taken = []
        for what in get_args(Request):
            with suppress(OSError):
                (self.path / f"run-{run_id}.{what}").unlink()
                taken.append(what)
        return taken

    def _run_files(self) -> list[str]:
        """Ids begin with the time, so they sort by it."""
        return sorted((path.name for path in self.path.glob("run-*.json")), reverse=True)

    def _read(self, name: str, kind: type[Stored]) -> Stored | None:
        try:
            return kind.model_validate(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, RecursionError):
            return None

    def _write(self, name: str, content: _Stored) -> None:
        if not self.path.is_dir():
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path.parent / ".gitignore").write_text("*\n")
        aside = self.path / f".{uuid.uuid4().hex}"
        try:
            aside.write_text(json.dumps(content.model_dump()))
            aside.replace(self.path / name)
        finally:
            aside.unlink(missing_ok=True)


def _notebook() -> str:
    """Its name, or nothing where the front end keeps that to itself."""
    name = databricks.notebook_path() or os.environ.get("JPY_SESSION_NAME", "")
    # Older Jupyter servers name a session at random.
    return Path(name).name if databricks.is_here() or name.endswith(".ipynb") else ""
