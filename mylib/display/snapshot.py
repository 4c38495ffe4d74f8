"""What a display sees of a run: immutable snapshots whose size doesn't grow with its length."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from mylib.errors import RunFailed
from mylib.events import Saved, Started, Straggling

Status = Literal["starting", "running", "stopping", "finished", "stopped", "failed"]
# An interrupted rank was sound itself, but lost another that failed.
RankState = Literal[
    "starting", "training", "stalled", "finished", "stopped", "failed", "interrupted", "killed"
]
Point = tuple[int, float]


@dataclass(frozen=True)
class RankView:
    """One rank. `log` holds its last lines of output; `stack` is set while it is stalled."""

    rank: int
    state: RankState = "starting"
    pid: int | None = None
    device: str = ""
    step: int = 0
    peak_bytes: int = 0
    log: tuple[str, ...] = ()
    stack: str = ""
    lines_printed: int = 0


@dataclass(frozen=True)
class Snapshot:
    """A run at one moment.

    `series` holds at most 1,024 (step, value) points a metric: every value at first, then the means
    of ever longer stretches. `latest` holds each metric's last value. Any may be NaN or infinite.
    If there is an `mlflow_hint`, that command starts the server for `mlflow_url`.
    """

    status: Status = "starting"
    step: int = 0
    total_steps: int | None = None
    skipped_steps: int = 0
    restarts: int = 0
    seconds: float = 0.0
    seconds_left: float | None = None
    latest: Mapping[str, float] = field(default_factory=dict)
    series: Mapping[str, tuple[Point, ...]] = field(default_factory=dict)
    ranks: tuple[RankView, ...] = ()
    started: Started | None = None
    saved: Saved | None = None
    straggling: Straggling | None = None
    failure: RunFailed | None = None
    notices: tuple[str, ...] = ()
    mlflow_run_id: str | None = None
    mlflow_url: str | None = None
    mlflow_hint: str | None = None

    @property
    def ended(self) -> bool:
        return self.status in ("finished", "stopped", "failed")

    @property
    def can_save(self) -> bool:
        """Whether an engine has started, with a folder for checkpoints in its config."""
        return bool(self.started and (self.started.config.get("checkpoint") or {}).get("dir"))


class Controls(Protocol):
    """What a display's buttons can do. Any thread may call these, and they return at once."""

    def stop(self) -> None: ...

    def save(self) -> None: ...

    def kill(self) -> None: ...


class Display(Protocol):
    """Shows a run. `open` is called on the launching thread, the rest on one thread of the run's.

    A display that raises is dropped with a warning, and the run goes on.
    """

    def open(self, run: Controls) -> None:
        """The workers are about to start."""

    def update(self, snapshot: Snapshot) -> None:
        """Called about twice a second."""

    def write(self, rank: int, text: str) -> None:
        """A rank's output as it comes, not cut at line ends. Snapshots hold its tail too."""

    def close(self, snapshot: Snapshot) -> None:
        """The run has ended and no worker is left."""

    def amend(self, snapshot: Snapshot) -> None:
        """After `close`, MLflow has answered. A failure is shown without waiting for that."""


def describe_stacks(stacks: Mapping[int, str]) -> str:
    return "\n\n".join(f"Rank {rank} is at:\n{stack}" for rank, stack in sorted(stacks.items()))


def describe_mlflow_run(snapshot: Snapshot) -> str | None:
    if snapshot.mlflow_run_id is None:
        return None
    where = snapshot.mlflow_url
    if snapshot.mlflow_hint:
        where = f"run `{snapshot.mlflow_hint}` and open {where}"
    return f"MLflow run {snapshot.mlflow_run_id}" + (f": {where}" if where else "")
