"""`launch`: a run with the display that suits where it was started, and Interrupt to stop it."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from mylib.display import Display
from mylib.launcher.run import Run
from mylib.launcher.starting import background_notices, in_notebook, start

# A signal that another thread takes is seen by the main one only when it wakes.
_WAKE_SECONDS = 0.2


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    *,
    nproc: int | Literal["auto"] = "auto",
    backend: str = "local",
    wait: bool = True,
    stall_timeout: float | None = None,
) -> Run:
    """Call `fn(*args)` on `nproc` ranks, with a live display and one MLflow run.

    `backend` is "local" or "spark". While this waits, the first Interrupt stops the run at a step
    boundary and the second kills it; a failure raises RunFailed. With `wait=False` it returns at
    once, and `Run.result()` waits. A run that takes no step and prints nothing for `stall_timeout`
    seconds fails with each rank's stack.
    """
    run = start(
        fn,
        args,
        nproc=nproc,
        backend=backend,
        display=choose_display(),
        stall_timeout=stall_timeout,
        notices=[] if wait else background_notices(backend, "run"),
    )
    if wait:
        wait_in_foreground(run)
        if run.status == "failed":
            run.result()
    return run


def wait_in_foreground(run: Run, *, on_interrupt: Callable[[], None] | None = None) -> None:
    """Wait for a run to end, and pass this process's Interrupts and SIGTERM on to it."""
    with _forwarding_sigterm(run):
        try:
            try:
                _wait(run)
            except KeyboardInterrupt:
                (on_interrupt or run.stop)()
                _wait(run)
        except BaseException:
            run.kill()
            _wait(run)
            raise


def _wait(run: Run) -> None:
    while not run.wait(_WAKE_SECONDS):
        pass


@contextmanager
def _forwarding_sigterm(run: Run) -> Iterator[None]:
    """The ranks get the time to save, and then the signal does what it would have done."""
    previous = signal.getsignal(signal.SIGTERM)
    if previous is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        run.terminate()

    signal.signal(signal.SIGTERM, forward)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
    if received:
        sys.stdout.flush()
        signal.raise_signal(signal.SIGTERM)


def choose_display() -> Display:
    """Imports only the one that it needs: every worker imports this package, and needs neither."""
    if not in_notebook():
        from mylib.display.terminal import TerminalDisplay

        return TerminalDisplay()
    from mylib.display.dashboard import NotebookDisplay

    return NotebookDisplay()
