"""Turns one job's events into a journal, and starts the process that sends it to MLflow."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal

from mylib.events import Event, Logged, Restarted, Resumed, Started, Stepped
from mylib.processes import python_command
from mylib.redaction import redact_text, remember
from mylib.tracking import databricks
from mylib.tracking.destination import MlflowContext, choose, is_local, is_switched_off
from mylib.tracking.journal import PENDING, Journal, Record
from mylib.tracking.redact import redact

Outcome = Literal["FINISHED", "FAILED", "KILLED"]
# The sender's request for new credentials. The answer is one line of JSON on its standard input.
RENEW = b"renew\n"

_WRITE_SECONDS = 0.25
_SERVER_WAIT_SECONDS = 20.0
_LOCAL_STORE_WAIT_SECONDS = 120.0
# For a model's upload, and on a machine that won't be there to send the rest.
_LONGEST_WAIT_SECONDS = 3600.0
_LAST_RETRIES = 6
_MOST_UNSENT_RECORDS = 10_000
_STILL_SENDING = (
    "MLflow doesn't have all of this run yet. The rest is being sent in the background."
)


@dataclass(frozen=True)
class Delivery:
    """How far a job has got to MLflow.

    For a store with no server, `url` works once the command in `hint` runs. `problem` holds up the
    sending, for good if `needs_experiment`. `refusal` is why a part was left out.
    """

    run_id: str | None = None
    url: str | None = None
    hint: str | None = None
    problem: str | None = None
    needs_experiment: bool = False
    refusal: str | None = None
    complete: bool = False


class Tracker:
    """Records rank 0's events for one job. Handing it an event never waits and never raises.

    It owns a thread that writes events to the journal. The first `Started` event creates the
    journal and starts the sender process, whose reports update `delivery`. `end` writes the final
    status, and `wait` gives the sender time to finish.
    """

    def __init__(self, context: MlflowContext) -> None:
        self._context = context
        self._job = uuid.uuid4().hex
        self._reference = context.active_run or PENDING + self._job
        self._inbox: deque[tuple[float, Event]] = deque()
        self._journal: Journal | None = None
        self._listener: threading.Thread | None = None
        self._wait_seconds = _SERVER_WAIT_SECONDS
        self._started: Started | None = None
        self._has_model = False
        self._run_is_named = False
        self._stopped_waiting = False
        self._writing = threading.Lock()
        self._ended = threading.Event()
        self._opened = threading.Event()
        self.delivery = Delivery()
        self.has_stepped = False
        threading.Thread(target=self._keep_writing, name="mylib-tracker", daemon=True).start()

    def __call__(self, event: Event) -> None:
        if event.rank != 0:
            return
        if isinstance(event, Stepped):
            self.has_stepped = True
        elif isinstance(event, Started):
            # An untracked engine, such as a reference model's, may start before the run's own.
            if self._started is None or is_switched_off(self._started.config.get("mlflow") or {}):
                self._started = event
        elif isinstance(event, Resumed | Restarted) and event.mlflow_run_id:
            if self._may_switch_runs():
                self._reference = event.mlflow_run_id
            elif event.mlflow_run_id != self.reference:
                return  # What it says of the metrics is about another run.
        self._inbox.append((time.time(), event))

    def successor(self) -> "Tracker":
        """A new tracker that goes on in the run that this one has ended."""
        assert self._started is not None
        tracker = Tracker(self._context)
        tracker._reference, tracker.has_stepped = self.reference, True
        tracker(self._started)
        return tracker

    def _may_switch_runs(self) -> bool:
        return not (self.has_stepped or self._context.active_run)

    @property
    def reference(self) -> str:
        """What a checkpoint keeps so that a resumed job finds this run."""
        return self.delivery.run_id or self._reference

    @property
    def notice(self) -> str | None:
        """What the user should know, if MLflow isn't getting everything."""
        problem, refusal = self.delivery.problem, self.delivery.refusal
        left_out = refusal and (
            f"MLflow refused a part of this run ({refusal}). The rest is sent, and at the end the "
            "run's artifacts get every number, in the folder metrics."
        )
        if self.delivery.complete or self._listener is None:
            return f"This run isn't tracked: {problem}." if problem else left_out
        assert self._journal is not None
        if self.delivery.needs_experiment:
            return (
                f"MLflow refuses this run's experiment ({problem}). Set mlflow.experiment to "
                f"another. This run is kept in {self._journal.folder}: once it has ended, send it "
                "with `python -m mylib.tracking --experiment NAME`."
            )
        if not self._ended.is_set():
            behind = f"MLflow is behind ({problem}). Training goes on; nothing is lost."
            return behind if problem else left_out
        if self._listener.is_alive():
            return _STILL_SENDING if self._stopped_waiting else None
        return (
            f"Part of this run hasn't reached MLflow ({problem or 'the sender ended early'}). "
            f"It is kept in {self._journal.folder}. Send it with `python -m mylib.tracking`."
        )

    def unsent_metrics(self) -> str:
        """The latest records that MLflow doesn't have yet, as JSON. Empty if there are none."""
        self._write()
        records: list[Record] = []
        if self._journal is not None:
            with suppress(OSError):
                records, _ = self._journal.read(self._journal.progress()[0], sys.maxsize)
        each = (one for record in records for one in record.get("recovered", [record]))
        metrics = [record for record in each if "metrics" in record]
        return json.dumps(metrics[-_MOST_UNSENT_RECORDS:]) if metrics else ""

    def add_artifact(self, folder: Path) -> None:
        """Takes the folder over."""
        self._write()
        if self._journal is not None:
            try:
                aside = shutil.move(folder, self._journal.folder / folder.name)
                Path(aside).rename(self._journal.artifacts / folder.name)
                self._has_model = True
            except OSError as error:
                self.delivery = replace(self.delivery, problem=str(error))

    def end(self, outcome: Outcome, reason: str = "") -> None:
        self._ended.set()
        self._write()  # The config may yet be waiting, with secrets that the reason quotes.
        self._write({"status": outcome, "reason": redact_text(reason), "time": _now()})

    def wait(self, seconds: float | None = None, go_on: Callable[[], bool] = lambda: True) -> None:
        """Give the sender time to finish. One that needs longer carries on by itself."""
        if self._context.ends_with_job or (self._has_model and seconds is None):
            seconds = _LONGEST_WAIT_SECONDS
        deadline = time.monotonic() + (self._wait_seconds if seconds is None else seconds)
        while self._listener and self._listener.is_alive():
            if time.monotonic() > deadline or not go_on():
                self._stopped_waiting = True
                return
            self._listener.join(0.1)

    def late_news(self) -> Iterator[None]:
        """After `wait` has given up: yields when MLflow has the run, and when sending ends."""
        if self._stopped_waiting and self._listener is not None:
            self._opened.wait()
            yield
            self._listener.join()
            yield

    def wait_for_run(self) -> None:
        if self._listener is not None:
            self._opened.wait(self._wait_seconds)

    def _keep_writing(self) -> None:
        while not self._ended.wait(_WRITE_SECONDS):
            self._write()

    def _write(self, ending: Record | None = None) -> None:
        with self._writing:
            try:
                # Read first: every event that decides the run is then among those written below.
                has_stepped = self.has_stepped
                records = list(self._take_records())
                if self._journal is None:
                    return
                if records:
                    self._journal.append(records)
                # Until the first step, a checkpoint may yet be loaded that names an older run.
                if (has_stepped or ending) and not self._run_is_named:
                    self._journal.name_run(self._reference)
                    self._run_is_named = True
                if ending:
                    self._journal.end(ending)
            except OSError as error:
                self.delivery = replace(self.delivery, problem=f"can't write to disk: {error}")

    def _take_records(self) -> Iterator[Record]:
        for _ in range(len(self._inbox)):
            moment, event = self._inbox.popleft()
            if isinstance(event, Started):
                yield from self._start(event)
            elif isinstance(event, Stepped | Logged):
                metrics = {name: float(value) for name, value in event.metrics.items()}
                yield {"time": int(moment * 1000), "step": event.step, "metrics": metrics}
            elif isinstance(event, Resumed) and event.unsent_metrics:
                yield {"recovered": json.loads(event.unsent_metrics)}
            elif isinstance(event, Restarted):
                yield {"restarted": True}

    def _start(self, event: Started) -> Iterator[Record]:
        block = event.config.get("mlflow") or {}
        if self._journal is None and is_switched_off(block):
            return
        remember(event.config)
        config = redact(event.config)
        if self._journal is None:
            destination = choose(block, self._context)
            self._journal = Journal.create(self._job, destination)
            (self._journal.artifacts / "config.json").write_text(json.dumps(config, indent=2))
            self._start_sender(self._journal, destination.uri)
        facts = ("world_size", "parameters", "device", "transport", "kernels")
        yield {"started": {"config": config, "facts": {key: getattr(event, key) for key in facts}}}

    def _start_sender(self, journal: Journal, uri: str) -> None:
        if is_local(uri):
            self._wait_seconds = _LOCAL_STORE_WAIT_SECONDS
        retries = str(_LAST_RETRIES if self._context.ends_with_job else 0)
        process = subprocess.Popen(
            [*python_command("mylib.tracking.sender"), journal.folder, str(os.getpid()), retries],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=self._context.folder,
            env=self._context.client_variables(uri),
            start_new_session=True,  # Out of reach of the Interrupt that stops the job.
        )
        self._listener = threading.Thread(
            target=self._listen, args=(process,), name="mylib-delivery", daemon=True
        )
        self._listener.start()

    def _listen(self, process: "subprocess.Popen[bytes]") -> None:
        with process:
            reports: IO[bytes] = process.stdout  # type: ignore[assignment]
            for line in reports:
                if line == RENEW:
                    self._renew_credentials(process.stdin)  # type: ignore[arg-type]
                    continue
                self.delivery = Delivery(**json.loads(line))
                if self.delivery.run_id:
                    self._opened.set()
        self._opened.set()

    def _renew_credentials(self, sender: IO[bytes]) -> None:
        """Through a pipe, so that no token is ever on disk."""
        uri = self._context.uri
        fresh = databricks.credentials(uri) if uri and self._context.credentials else {}
        with suppress(OSError):
            sender.write(json.dumps(fresh).encode() + b"\n")


def _now() -> int:
    return int(time.time() * 1000)
