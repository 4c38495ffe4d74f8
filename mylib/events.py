"""What a rank tells the outside, and what the outside asks of it.

The engine emits events and obeys requests. It doesn't know who is at the other end: a supervisor,
the MLflow writer, a signal handler or nobody.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from enum import IntFlag
from typing import Any


@dataclass(frozen=True)
class Started:
    """An engine is ready to train. Every rank emits it."""

    rank: int
    world_size: int
    config: dict[str, Any]
    parameters: int
    device: str
    transport: str
    kernels: str
    total_steps: int | None


@dataclass(frozen=True)
class Stepped:
    """An optimizer step ended. Every rank emits it; only `memory/peak_bytes` differs by rank."""

    rank: int
    step: int
    metrics: dict[str, float]
    skipped: bool = False


@dataclass(frozen=True)
class Logged:
    """The user's own numbers, from `engine.log`."""

    rank: int
    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Saved:
    """A checkpoint was committed."""

    rank: int
    step: int
    path: str


@dataclass(frozen=True)
class Resumed:
    """A checkpoint was loaded. It names the MLflow run that it was saved in, if any.

    `unsent_metrics` are those records of that run's journal that MLflow lacked at the save.
    """

    rank: int
    step: int
    path: str
    mlflow_run_id: str | None
    unsent_metrics: str = ""


@dataclass(frozen=True)
class Restarted:
    """The job has been started again, and may repeat steps that it has reported.

    It names the job's MLflow run if no checkpoint does.
    """

    rank: int
    mlflow_run_id: str | None = None


@dataclass(frozen=True)
class Straggling:
    """The `slow` ranks hold the others up at nearly every step, or none does any more."""

    rank: int
    slow: tuple[int, ...]
    message: str


Event = Started | Stepped | Logged | Saved | Resumed | Restarted | Straggling
Reader = Callable[[Event], None]


class Request(IntFlag):
    """What any one rank can ask of all ranks, to be done at the next step boundary."""

    NONE = 0
    SAVE = 1
    STOP = 2


class Stopped(BaseException):
    """Raised by `engine.step()` on every rank to honour a stop request.

    Like KeyboardInterrupt, it passes through a training loop's `except Exception`.
    """


_readers: list[Reader] = []
_requests: list[Request] = []
# Whether this rank has obeyed a stop. Its `Stopped` may be caught, or end a script as SystemExit.
has_stopped = False
# Work that may outlast the program's own code, such as a background save. Each entry waits for its
# work, and raises if that failed.
background_work: set[Callable[[], None]] = set()
# A forked child has none of the threads that do this work.
os.register_at_fork(after_in_child=background_work.clear)
# Each is called before this process launches a job, to give up what that job may need.
before_launch: list[Callable[[], None]] = []


def subscribe(reader: Reader) -> None:
    """Call `reader` with each event, on the emitting thread. It must return at once."""
    _readers.append(reader)


def unsubscribe(reader: Reader) -> None:
    _readers.remove(reader)


def emit(event: Event) -> None:
    for reader in tuple(_readers):
        reader(event)


def request(what: Request) -> None:
    """Takes no lock, so signal handlers and other threads may call it."""
    _requests.append(what)


def take_requests() -> Request:
    taken = Request.NONE
    while _requests:
        taken |= _requests.pop()
    return taken


def wait_for_background_work() -> None:
    """Waits for all of it, even if a part fails."""
    with ExitStack() as stack:
        while background_work:
            stack.callback(background_work.pop())
