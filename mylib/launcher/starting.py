"""Checks what a launch was given, and starts it."""

import linecache
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, Literal

from mylib import environment, events
from mylib.display.snapshot import Display
from mylib.errors import MylibError
from mylib.launcher import pickling, wire
from mylib.launcher.backends import Backend, Local
from mylib.launcher.run import Job, Run
from mylib.redaction import remember
from mylib.tracking import databricks
from mylib.tracking.destination import MlflowContext

Count = int | Literal["auto"]


def start(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    *,
    nproc: Count = "auto",
    backend: str = "local",
    display: Display | None = None,
    stall_timeout: float | None = None,
    notices: Sequence[str] = (),
    on_end: Callable[[], None] | None = None,
) -> Run:
    """Call `fn(*args)` on every rank, and return at once. `on_end` runs once no rank is left."""
    if not callable(fn):
        raise MylibError(
            f"launch needs a function, not {type(fn).__name__}: pass train, not train()."
        )
    if not isinstance(args, tuple | list):
        raise MylibError(f"args is a {type(args).__name__}, not a tuple. For one, write args=(x,).")
    chosen = _choose_backend(backend, nproc)
    path = [str(Path(entry).absolute()) for entry in sys.path] if chosen.shares_files else []
    return start_on(chosen, fn, args, display, stall_timeout, path, notices, on_end)


def start_on(
    backend: Backend,
    fn: Callable[..., Any],
    args: Sequence[Any],
    display: Display | None,
    stall_timeout: float | None,
    path: list[str],
    notices: Sequence[str] = (),
    on_end: Callable[[], None] | None = None,
) -> Run:
    """`path` goes ahead of each worker's own module search path."""
    if wire.LOADING_VARIABLE in os.environ:
        raise MylibError(
            "A worker imported the module that holds the function, and that module called launch "
            'again. Put the call under `if __name__ == "__main__":`.'
        )
    if stall_timeout is not None and not stall_timeout > 0:
        raise MylibError(f"stall_timeout is {stall_timeout}: give seconds above 0, or None.")
    for given in args:  # A config, or an object such as TrainingArguments.
        remember(given if isinstance(given, dict) else getattr(given, "__dict__", None))
    expected_torch = environment.expected_torch()
    context = MlflowContext.here()
    backend.variables.update(context.variables())
    assignment = wire.Assignment(
        variables={},
        path=path,
        sources=_sources_without_files(),
        torch=expected_torch,
    )
    with nullcontext() if backend.shares_files else pickling.modules_by_value(_user_folders()):
        payload = _pack(fn, tuple(args))
    for release in events.before_launch:
        release()
    job = Job(payload, assignment, backend, context, stall_timeout, tuple(notices), in_notebook())
    return Run(job, display, on_end)


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


def background_notices(backend: str, run: str) -> list[str]:
    """What to say of a run that no cell waits for, which the user's code knows as `run`."""
    # A Spark job keeps its cluster from counting as idle.
    is_at_risk = backend == "local" or databricks.in_job()
    warning = databricks.background_warning(run) if is_at_risk else None
    return [warning] if warning else []


def count_ranks(nproc: Count = "auto") -> int:
    """For "auto", one rank for each GPU that torch can use, or one that has all the cores."""
    if nproc == "auto":
        return max(environment.usable_gpus(), 1)
    if isinstance(nproc, bool) or not isinstance(nproc, int) or nproc < 1:
        raise MylibError(f'nproc is {nproc!r}: give a whole number from 1, or "auto".')
    return nproc


def _choose_backend(name: str, nproc: Count) -> Backend:
    if name == "local":
        return Local(count_ranks(nproc))
    if name == "spark":
        from mylib.launcher.spark import Spark

        return Spark(None if nproc == "auto" else count_ranks(nproc))
    raise MylibError(f'backend is {name!r}: choose "local" or "spark".')


def _user_folders() -> set[Path]:
    script = getattr(sys.modules["__main__"], "__file__", None)
    return {Path.cwd(), Path(script).absolute().parent} if script else {Path.cwd()}


def _sources_without_files() -> dict[str, list[str]]:
    """IPython keeps each cell's text in linecache, with no modification time."""
    entries = list(linecache.cache.items())
    return {name: list(e[2]) for name, e in entries if len(e) == 4 and e[1] is None}


def _pack(fn: Callable[..., Any], args: tuple[Any, ...]) -> IO[bytes]:
    payload = tempfile.TemporaryFile()  # noqa: SIM115

    @contextmanager
    def emptied() -> Iterator[IO[bytes]]:
        payload.seek(0)
        payload.truncate()
        yield payload
        payload.flush()

    try:
        pickling.dump((fn, args), emptied)
    except Exception as error:
        payload.close()
        culprit = pickling.find_unpicklable({getattr(fn, "__name__", "fn"): fn, "args": args})
        if culprit is None:
            raise MylibError(
                f"The function and its arguments couldn't be packed: {error}"
            ) from error
        raise MylibError(
            f"Can't send {culprit} to the workers: {error}. Create it inside the function, or pass "
            "what is needed to create it."
        ) from None
    return payload
