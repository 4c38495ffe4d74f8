"""A launched job: the handle that its caller holds, and the thread that drives it to its end."""

import atexit
import logging
import os
import tarfile
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Literal

from mylib import events
from mylib.display.snapshot import Display, Point, Snapshot, Status
from mylib.errors import RunFailed
from mylib.launcher import pickling, wire
from mylib.launcher.attempt import Attempt
from mylib.launcher.backends import Backend
from mylib.launcher.causes import Cause
from mylib.launcher.hub import Hub
from mylib.launcher.progress import Progress
from mylib.tracking.destination import MlflowContext
from mylib.tracking.tracker import Outcome, Tracker

_log = logging.getLogger("mylib")

_TICK_SECONDS = 0.1
_DRAW_SECONDS = 0.5
# Drawing holds the interpreter's lock, so it gets at most this share of a notebook's time.
_DRAW_SHARE = 0.1
# A failure is raised after this long even if MLflow lacks part of the run. Sending goes on.
_FAILURE_SECONDS = 3.5
_STOPPED_CODE = 130
_OUTCOMES: dict[Status, Outcome] = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


@dataclass(frozen=True)
class Job:
    """What a run needs to start its workers. `payload` holds the pickled function and arguments.

    `notices` are for the display to show from the start.
    """

    payload: IO[bytes]
    assignment: wire.Assignment
    backend: Backend
    context: MlflowContext
    stall_timeout: float | None
    notices: tuple[str, ...] = ()
    # Jupyter kills a kernel seconds into a restart, and Databricks runs no exit handler, so a
    # notebook's ranks can't count on their launcher to see a last save through.
    saves_if_orphaned: bool = False


class Run:
    """A job that is running or has ended. Any thread may use it.

    It owns the job's progress, display, MLflow tracker and result, and one thread that starts on
    construction. That thread makes an attempt, and another after each failure that the config lets
    it restart from. Then it ends the MLflow run, closes the display and sets `done`. `stop`,
    `save`, `terminate` and `kill` only queue a command for that thread.
    """

    def __init__(
        self, job: Job, display: Display | None, on_end: Callable[[], None] | None = None
    ) -> None:
        self._job = job
        self._on_end = on_end
        self._display = display
        self._progress = Progress(job.backend.ranks)
        self._progress.set(notices=job.notices)
        self._tracker = Tracker(job.context)
        # Appending takes no lock, so a signal handler may do it.
        self._commands: deque[Literal["save", "stop", "terminate", "kill"]] = deque()
        self._is_stopping = False
        self._has_checkpoint = False
        self._next_drawing = 0.0
        self._reference = self._tracker.reference
        self._result_file: IO[bytes] | None = None
        self._result: Any = None
        self._loading = threading.Lock()
        self._exit_code: int | None = None
        self._done = threading.Event()
        self._pid = os.getpid()
        atexit.register(self._save_before_exit)
        self._show("open", self)
        threading.Thread(target=self._run_to_end, name="mylib-run", daemon=True).start()

    def stop(self) -> None:
        """Stop at the next step boundary, with a checkpoint if the config names a folder."""
        self._commands.append("stop")

    def save(self) -> None:
        """Save a checkpoint at the next step boundary, and go on."""
        self._commands.append("save")

    def terminate(self) -> None:
        """Send SIGTERM to every rank."""
        self._commands.append("terminate")

    def kill(self) -> None:
        """End every rank now. Nothing is saved."""
        self._commands.append("kill")

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the run to end, in whatever way. Says whether it has."""
        return self._done.wait(timeout)

    def result(self, timeout: float | None = None) -> Any:
        """What the function returned on rank 0. Raises RunFailed if it never returned."""
        if not self.wait(timeout):
            raise TimeoutError(f"The run hasn't ended after {timeout} s.")
        facts = self._progress.facts
        if facts.failure is not None:
            raise facts.failure
        if facts.status == "stopped" and self._result_file is None:
            kept = (
                f"Its last checkpoint is {facts.saved.path}."
                if facts.saved
                else "It saved nothing."
            )
            raise RunFailed(
                f"The run was stopped at step {facts.step}, so it has no result. {kept}"
            )
        with self._loading:
            if self._result_file is not None and not self._result_file.closed:
                self._result = pickling.load(self._result_file)
                self._result_file.close()
        return self._result

    @property
    def status(self) -> Status:
        return self._progress.facts.status

    @property
    def exit_code(self) -> int | None:
        """What a command would exit with: 0, 130 if stopped, or the first failed rank's code."""
        return self._exit_code

    @property
    def metrics(self) -> dict[str, list[Point]]:
        """Each metric's (step, value) points, thinned by averaging in a long run."""
        return {name: list(points) for name, points in self._progress.snapshot().series.items()}

    @property
    def mlflow_run_id(self) -> str | None:
        """None until MLflow has the run, which is made at the first step."""
        if self.done:
            self._tracker.wait_for_run()
        return self._tracker.delivery.run_id

    def snapshot(self) -> Snapshot:
        snapshot, delivery = self._progress.snapshot(), self._tracker.delivery
        notice = self._tracker.notice
        return replace(
            snapshot,
            notices=(*snapshot.notices, notice) if notice else snapshot.notices,
            mlflow_run_id=delivery.run_id,
            mlflow_url=delivery.url,
            mlflow_hint=delivery.hint,
        )

    def __repr__(self) -> str:
        return f"<mylib.Run {self.status} at step {self._progress.facts.step}>"

    def _save_before_exit(self) -> None:
        """The ranks end with this process, and would lose all since their last checkpoint."""
        if self._progress.facts.can_save and os.getpid() == self._pid and not self.done:
            _log.warning("Python is exiting, so the run stops and saves. Interrupt to kill it.")
            self.stop()
            self.wait(wire.LAST_SAVE_SECONDS)

    def _run_to_end(self) -> None:
        try:
            attempt = self._attempt()
            while self._restarts_after(attempt):
                attempt = self._attempt()
            self._result_file = attempt.result
            self._finish(attempt.is_finished, attempt.cause, attempt.failed_at)
        except Exception as error:
            cause = Cause(None, f"The launcher failed: {error}", traceback.format_exc())
            self._finish(False, cause, time.monotonic())
        finally:
            self._job.payload.close()
            if self._on_end is not None:
                self._on_end()
            self._show("close", self.snapshot())
            self._done.set()
            atexit.unregister(self._save_before_exit)
        for _ in self._tracker.late_news():
            self._show("amend", self.snapshot())

    def _attempt(self) -> Attempt:
        job, backend = self._job, self._job.backend
        resume = {"MYLIB_RESUME": "1"} if self._has_checkpoint else {}
        assignment = replace(
            job.assignment,
            variables=job.assignment.variables | resume,
            run_reference=self._tracker.reference,
        )
        attempt = Attempt(
            backend.ranks,
            self._progress,
            job.stall_timeout,
            backend.captures_output,
            self._add_artifact,
        )
        hub = Hub(backend.host, assignment, job.payload)
        # Closing the hub makes supervisors exit, so it must happen before the backend waits for
        # them. The outer `closing` is for a backend that fails to start.
        with closing(hub), backend.supervisors(hub.contact, hub.report), closing(hub):
            while not attempt.is_over:
                link, message = hub.receive(_TICK_SECONDS)
                attempt.handle(link, message)
                self._forward(message)
                self._apply_commands(attempt)
                attempt.check_clock()
                if job.saves_if_orphaned and self._progress.facts.can_save:
                    attempt.save_if_orphaned()
                if self._reference != self._tracker.reference:
                    self._reference = self._tracker.reference
                    attempt.tell_workers(wire.RunReference(self._reference))
                self._draw()
        return attempt

    def _forward(self, message: object) -> None:
        if isinstance(message, wire.Output):
            self._show("write", message.rank, message.text)
        elif isinstance(message, wire.EventBatch):
            for event in message.events:
                self._tracker(event)
                self._has_checkpoint |= isinstance(event, events.Saved | events.Resumed)
            if self.status == "starting":
                self._progress.set(status="running")

    def _apply_commands(self, attempt: Attempt) -> None:
        while self._commands:
            command = self._commands.popleft()
            if command == "save":
                attempt.request(events.Request.SAVE)
                continue
            self._is_stopping = True
            self._progress.set(status="stopping")
            if command == "stop":
                attempt.request(events.Request.STOP)
            elif command == "terminate":
                attempt.terminate()
            else:
                attempt.kill()

    def _restarts_after(self, attempt: Attempt) -> bool:
        facts, cause = self._progress.facts, attempt.cause
        if cause is None or facts.started is None or self._is_stopping or attempt.terminated:
            return False
        allowed = (facts.started.config.get("checkpoint") or {}).get("max_restarts") or 0
        if facts.restarts >= allowed or not self._job.backend.can_restart:
            return False
        backend, ranks_before = self._job.backend, self._job.backend.ranks
        self._progress.set(status="starting", restarts=facts.restarts + 1)
        backend.prepare_restart(facts.started.config, self._draw_unless_killed)
        self._progress.resize(backend.ranks)
        self._tracker(events.Restarted(0))
        origin = "the last checkpoint" if self._has_checkpoint else "the beginning"
        if backend.ranks != ranks_before:
            origin += f", on {len(backend.ranks)} rank(s) in place of {len(ranks_before)}"
        self._progress.notify(
            f"Restart {facts.restarts + 1} of {allowed}, from {origin}. {cause.summary}"
        )
        return True

    def _finish(self, is_finished: bool, cause: Cause | None, failed_at: float | None) -> None:
        status: Status = "finished" if is_finished else "failed" if cause else "stopped"
        cause = None if is_finished else cause
        seconds = self._progress.seconds()
        self._tracker.end(_OUTCOMES[status], cause.summary if cause else "")
        limit = None if failed_at is None else failed_at + _FAILURE_SECONDS - time.monotonic()
        self._tracker.wait(limit, self._draw_unless_killed)
        self._exit_code = cause.code if cause else 0 if is_finished else _STOPPED_CODE
        self._progress.set(status=status, failure=cause and cause.error(), seconds=seconds)

    def _draw_unless_killed(self) -> bool:
        self._draw()
        return "kill" not in self._commands

    def _add_artifact(self, file: IO[bytes]) -> None:
        with file, tempfile.TemporaryDirectory(prefix="mylib-artifact-") as scratch:
            try:
                with tarfile.open(fileobj=file) as archive:
                    # Python 3.10.12 brought the filters, and 3.12 warns if none is chosen.
                    archive.extraction_filter = getattr(tarfile, "data_filter", None)
                    archive.extractall(scratch)
            except OSError as error:
                self._progress.notify(f"The model wasn't logged to MLflow: {error}.")
            else:
                self._tracker.add_artifact(next(Path(scratch).iterdir()))

    def _draw(self) -> None:
        if self._display is not None and time.monotonic() >= self._next_drawing:
            began = time.thread_time()
            self._show("update", self.snapshot())
            pause = max(_DRAW_SECONDS, (time.thread_time() - began) / _DRAW_SHARE)
            self._next_drawing = time.monotonic() + pause

    def _show(self, method: str, *args: object) -> None:
        if self._display is None:
            return
        try:
            getattr(self._display, method)(*args)
        except Exception as error:
            self._display = None
            _log.warning("The display failed, and the run goes on without it: %r", error)
