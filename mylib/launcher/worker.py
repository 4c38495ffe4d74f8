"""One rank: a fresh interpreter that is sent a function, calls it and reports what happens."""

import faulthandler
import linecache
import os
import re
import signal
import sys
import tarfile
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO

from mylib import environment, errors, events, tracking
from mylib.errors import MylibError, PeerError
from mylib.launcher import pickling, wire
from mylib.launcher.supervisor import STACK_SIGNAL
from mylib.tracking.job import Launcher, delegate_to

_BATCH_SECONDS = 0.2
# The hub queues a number of batches, so this bounds what a fast rank can pile up in a kernel.
_BATCH_EVENTS = 64
# How gloo, NCCL and the store say that the other end has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|remote process exited|ncclRemoteError"
    r"|Connection was likely closed|gloo.*Broken pipe|Failed to recv, got 0 bytes"
)


class Reporter:
    """A worker's end of its link to the hub. It lasts as long as the process.

    It owns two threads. One sends this rank's events in batches, so that a step pays only for
    appending one. The other takes the launcher's requests, and kills the process if the link
    closes.
    """

    def __init__(self, link: wire.Link, rank: int, run_reference: str) -> None:
        self._link = link
        self._rank = rank
        self._waiting: deque[events.Event] = deque()
        self._flushing = threading.Lock()
        self._end_acknowledged = threading.Event()
        self._pid = os.getpid()
        self._has_stepped = False
        self._saves_if_orphaned = False
        self.launcher = Launcher(run_reference, self._send_artifact)
        for work in (self._keep_flushing, self._listen):
            threading.Thread(target=work, name="mylib-reporter", daemon=True).start()

    def __call__(self, event: events.Event) -> None:
        self._waiting.append(event)
        if isinstance(event, events.Stepped):
            self._has_stepped = True
        elif not isinstance(event, events.Logged):
            self.flush()  # A restart depends on these, and the process may die at any time.
        if isinstance(event, events.Resumed) and event.mlflow_run_id and self._may_switch_runs():
            # The launcher will say the same, but perhaps not before the next checkpoint.
            self.launcher.reference = event.mlflow_run_id

    def _may_switch_runs(self) -> bool:
        return not self._has_stepped and "MLFLOW_RUN_ID" not in os.environ

    def flush(self) -> None:
        if os.getpid() != self._pid:  # A forked child shares the link, but not its lock.
            return
        with self._flushing, suppress(OSError):
            taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
            if self._rank != 0:
                taken = _condensed(taken)
            for start in range(0, len(taken), _BATCH_EVENTS):
                self._link.send(wire.EventBatch(taken[start : start + _BATCH_EVENTS]))

    def send_result(self, result: object) -> None:
        self.flush()
        try:
            pickling.dump(result, lambda: self._link.sending_file(wire.Upload("result")))
        except Exception as error:
            culprit = pickling.find_unpicklable({"result": result})
            raise MylibError(
                f"The function's {culprit or 'result'} can't be sent back: {error}. Return plain "
                "data and tensors, such as engine.full_state_dict()."
            ) from None

    def end(self, ended: wire.Ended) -> None:
        self.flush()
        with suppress(OSError):  # An orphaned rank has nobody to tell.
            self._link.send(ended)
            self._end_acknowledged.wait()

    def _send_artifact(self, folder: Path) -> None:
        with (
            self._link.sending_file(wire.Upload("artifact")) as file,
            tarfile.open(fileobj=file, mode="w|") as archive,
        ):
            archive.add(folder, folder.name)

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(_BATCH_SECONDS)
            self.flush()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                match self._link.receive():
                    case events.Request() as request:
                        events.request(request)
                    case wire.RunReference(reference):
                        self.launcher.reference = reference
                    case wire.EndAcknowledged():
                        self._end_acknowledged.set()
                    case wire.SaveIfOrphaned():
                        self._saves_if_orphaned = True
        if self._saves_if_orphaned:
            self._end_acknowledged.set()
            time.sleep(wire.LAST_SAVE_SECONDS)
        # The supervisor ends workers when the run goes away, but it may have been killed too.
        os.killpg(self._pid, signal.SIGKILL)


def _condensed(batch: list[events.Event]) -> list[events.Event]:
    """For ranks other than 0, whose metrics aren't plotted: only their latest step is shown."""
    steps = [event for event in batch if isinstance(event, events.Stepped)]
    others = [event for event in batch if not isinstance(event, events.Stepped | events.Logged)]
    return [*others, *steps[-1:]]


def _set_up_process(assignment: wire.Assignment) -> None:
    os.environ.update(assignment.variables)
    sys.path[:] = dict.fromkeys([*assignment.path, *sys.path])
    # Cells have no files. With their text here, tracebacks show their lines.
    for name, lines in assignment.sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)


def _call(payload: IO[bytes]) -> object:
    os.environ[wire.LOADING_VARIABLE] = "1"
    with payload:
        fn, args = pickling.load(payload)
    del os.environ[wire.LOADING_VARIABLE]
    try:
        return fn(*args)
    except SystemExit as request:
        if request.code:
            raise
        return None


def _describe(rank: int, error: BaseException) -> wire.Ended:
    if isinstance(error, events.Stopped):
        return wire.Ended(rank, "stopped")
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), "<frozen runpy>")
    while len(report.stack) > 1 and report.stack[0].filename.startswith(ours):
        del report.stack[0]
    return wire.Ended(
        rank,
        "failed",
        error=f"{type(error).__name__}: {error}".removesuffix(": "),
        traceback="".join(report.format()),
        is_secondary=isinstance(error, PeerError) or _LOST_PEER.search(str(error)) is not None,
        code=error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1,
        own_error=_sendable(error) if isinstance(error, MylibError) else None,
    )


def _sendable(error: MylibError) -> MylibError:
    """Its masked message, in the nearest class that the launcher has without importing torch."""
    kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
    plain: MylibError = kind(str(error))
    return plain


def main(stack_descriptor: str) -> None:
    # faulthandler answers from inside the signal, even while the interpreter lock is held.
    faulthandler.register(STACK_SIGNAL, int(stack_descriptor))
    faulthandler.enable(int(stack_descriptor))
    sys.argv[:] = [""]
    rank = int(os.environ["RANK"])
    link = wire.Link.connect(wire.Contact.decode(os.environ.pop(wire.CONTACT_VARIABLE)))
    link.send(wire.WorkerHello(rank))
    assignment: wire.Assignment = link.receive()
    payload = link.receive_file()
    assert payload is not None
    reporter = Reporter(link, rank, assignment.run_reference)
    events.subscribe(reporter)
    delegate_to(reporter.launcher)
    pid = os.getpid()  # A child that the function forks comes back here too, and isn't the rank.
    try:
        _set_up_process(assignment)
        environment.check_rank(assignment.torch, rank)
        try:
            result = _call(payload)
        except events.Stopped:
            events.wait_for_background_work()
            raise
        if os.getpid() != pid:
            return
        events.wait_for_background_work()
        tracking.flush()
        if rank == 0:
            reporter.send_result(result)
        ended = wire.Ended(rank, "stopped" if events.has_stopped else "finished")
    except BaseException as error:
        if os.getpid() != pid:
            raise
        ended = _describe(rank, error)
        if ended.outcome == "failed":
            sys.last_value = error  # Exit handlers then know not to wait for the other ranks.
            # The launcher ends every rank as soon as it hears, and a save in flight with them.
            if not ended.is_secondary and not isinstance(error, KeyboardInterrupt):
                with suppress(MylibError):
                    events.wait_for_background_work()
    reporter.end(ended)
    sys.exit(ended.code)
