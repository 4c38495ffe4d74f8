"""SIGTERM, which is how a spot machine is told to go, held back until training has been saved."""

import _thread
import logging
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NoReturn
from weakref import WeakSet

from mylib.events import Request, Stopped
from mylib.torch_versions import set_up_loader_workers

# A process that has finished training, or sits in a notebook, must still be one that SIGTERM ends.
_GRACE_SECONDS = 120.0
_GRACE_STEPS = 3
_POLL_SECONDS = 0.05

_log = logging.getLogger("mylib")


class Terminated(Stopped, SystemExit):
    """Ends a script with no traceback, and with the status that SIGTERM would have given it."""


class _Watch:
    """One for the process, as the signal is. Each engine that can save is a watcher."""

    def __init__(self) -> None:
        self._watchers: WeakSet[object] = WeakSet()
        self._unsaved: set[int] = set()
        self._previous: Any = None
        self._pid = 0
        self._needs_workers: Any = None  # A flag that loader workers see.
        self._overdue = False
        self.signalled = False
        self._saves = 0
        self.step_seconds = 0.0

    def add(self, watcher: object) -> None:
        if not _in_main_thread():
            return
        self._watchers.add(watcher)
        if signal.getsignal(signal.SIGTERM) != self._handle:
            self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._needs_workers = multiprocessing.RawValue("b")
            set_up_loader_workers(partial(_defer_sigterm, self._needs_workers))
            # At exit, multiprocessing runs this and then ends the workers with SIGTERM.
            multiprocessing.util.Finalize(None, self._let_workers_go, exitpriority=0)
        self._needs_workers.value = True

    def remove(self, watcher: object) -> None:
        self._watchers.discard(watcher)
        if not self._watchers and _in_main_thread():
            self._restore()
            if self.signalled:
                self._pass_on()

    def request(self, watcher: object) -> Request:
        """With several engines, each saves at its own step and the last one stops them all."""
        if not self.signalled or watcher not in self._watchers:
            return Request.NONE
        saves_now = id(watcher) in self._unsaved
        self._unsaved.discard(id(watcher))
        return Request.SAVE if saves_now and self._unsaved else Request.SAVE | Request.STOP

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """The grace period doesn't end while a save is being written."""
        self._saves += 1
        try:
            yield
        finally:
            self._saves -= 1

    def terminate(self) -> NoReturn:
        """The program's own handler has waited until now, since it might have exited."""
        self.signalled = False
        if callable(self._previous):
            self._previous(signal.SIGTERM, None)
        raise Terminated(128 + signal.SIGTERM)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # A forked child, such as a pool's worker, has nothing to save.
        if self._overdue or not self._watchers or os.getpid() != self._pid:
            self._restore()
            self._pass_on()
        elif not self.signalled:
            self._unsaved = {id(watcher) for watcher in self._watchers}
            self.signalled = True
            # threading.Thread takes locks that the interrupted code may be holding.
            _thread.start_new_thread(self._expire, ())

    def _expire(self) -> None:
        time.sleep(max(_GRACE_SECONDS, _GRACE_STEPS * self.step_seconds))
        while self._saves:
            time.sleep(1)
        if self.signalled:
            _log.error("No step followed SIGTERM, so the run ends with no new save.")
            self._overdue = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _let_workers_go(self) -> None:
        if os.getpid() == self._pid:
            self._needs_workers.value = False

    def _restore(self) -> None:
        self._let_workers_go()
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)

    def _pass_on(self) -> None:
        self.signalled = self._overdue = False
        if callable(self._previous):
            self._previous(signal.SIGTERM, None)
        else:
            signal.signal(signal.SIGTERM, self._previous)
            signal.raise_signal(signal.SIGTERM)


def _defer_sigterm(is_needed: Any) -> None:
    """In a loader's worker. Slurm signals every process, and the last step needs its batches."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.set_wakeup_fd(wakeup)

    def end_later() -> None:
        """A thread, as a handler never runs in a worker that is stuck in native code."""
        while signal.SIGTERM not in os.read(signals, 64):
            pass
        while is_needed.value:
            time.sleep(_POLL_SECONDS)
        os._exit(0)  # As torch's handler does. Any other status makes the parent raise.

    threading.Thread(target=end_later, name="mylib-sigterm", daemon=True).start()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


watch = _Watch()
