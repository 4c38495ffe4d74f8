"""Keeps the workers that feed training alive through a SIGTERM to every process, as Slurm sends it.

The step that saves needs them. `import mylib` sets this up, since a loader or a pool may
start before `initialize`. They outlast the signal only while their parent has a run to save.
"""

import mmap
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

_POLL_SECONDS = 0.05
_LOADER = "torch.utils.data._utils.worker"
_POOLS = ("multiprocessing.pool", "multiprocessing.managers", "concurrent.futures.process")

NEEDED, PREEMPTED = range(2)
flags = mmap.mmap(-1, 2)  # This process sets them, and the children that it forks see them.


def defer_sigterm(is_needed: Callable[[], object]) -> None:
    """In a worker."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.signal(signal.SIGTERM, _ignore)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.set_wakeup_fd(wakeup)
    parent = os.getppid()

    def has_own_handler() -> bool:
        return signal.getsignal(signal.SIGTERM) is not _ignore

    def end_later() -> None:
        """A thread, as a handler never runs in a worker that is stuck in native code."""
        while signal.SIGTERM not in os.read(signals, 64) or has_own_handler():
            pass
        while is_needed() and os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(0)  # As torch's handler does. Any other status makes a loader raise.

    threading.Thread(target=end_later, name="mylib-sigterm", daemon=True).start()


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, it isn't inherited by a program that the worker runs."""


def _forking() -> tuple[str | None, Any]:
    """The kind of worker that is being forked, and its handle. multiprocessing has no such hook."""
    frame = sys._getframe(1).f_back
    if frame is None or frame.f_globals.get("__name__") != "multiprocessing.popen_fork":
        return None, None
    target = getattr(frame.f_locals.get("process_obj"), "_target", None)
    return getattr(target, "__module__", None), frame.f_locals.get("self")


def _shields_pools(parents: mmap.mmap) -> bool:
    """A handler of the program's own is left to the workers that inherit it."""
    return bool(parents[NEEDED]) or signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _ignore)


def _in_parent() -> None:
    kind, handle = _forking()
    if kind in _POOLS and _shields_pools(flags):
        # A pool ends its own workers with SIGTERM, and waits for them.
        handle.terminate = partial(type(handle).kill, weakref.proxy(handle))


def _in_child() -> None:
    global flags
    parents, flags = flags, mmap.mmap(-1, 2)
    if signal.getsignal(signal.SIGTERM) is _ignore:  # A worker's child, which has no such thread.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
    kind, _ = _forking()
    if kind == _LOADER:
        from mylib.torch_versions import set_up_loader_workers

        set_up_loader_workers(lambda: defer_sigterm(lambda: parents[NEEDED]))
    elif kind in _POOLS and _shields_pools(parents):
        # One that left before its pool closed would take the queue's lock along.
        defer_sigterm(lambda: parents[NEEDED] or parents[PREEMPTED])


os.register_at_fork(before=_in_parent, after_in_child=_in_child)
