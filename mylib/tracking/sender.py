"""The one writer to MLflow: a process of its own that sends a journal as it grows.

As a separate process it can't hold up training or take its interpreter lock, and it survives to
record the status of a job that was killed.
"""

import json
import os
import select
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import groupby, takewhile
from pathlib import Path

from filelock import FileLock

from mylib.errors import MylibError
from mylib.redaction import MASK, redact_text
from mylib.tracking import limits
from mylib.tracking.destination import is_databricks
from mylib.tracking.journal import PENDING, Journal, Record, waiting
from mylib.tracking.provenance import describe_environment
from mylib.tracking.store import ExperimentRefused, Store, directions
from mylib.tracking.thinning import Thinning
from mylib.tracking.tracker import RENEW, Delivery

_RECORDS_A_ROUND = 500
_ROUND_SECONDS = 10.0
_LONGEST_PAUSE = 30.0
_RENEWAL_SECONDS = 30.0
_EARLIER_SENDER_SECONDS = 15.0


class Sender:
    """Moves one journal's contents to MLflow. It owns the connection and the offset sent so far.

    Call `send_records` as the journal grows, and `finish` once at the end. After an error, the same
    call takes up where it stopped.
    """

    def __init__(
        self, journal: Journal, uri: str | None = None, experiment: str | None = None
    ) -> None:
        self._journal = journal
        self._job, destination = journal.header()
        # The journal's address has its password masked, so prefer the variable if they match.
        ambient = os.environ.get("MLFLOW_TRACKING_URI", "")
        kept = ambient if redact_text(ambient) == destination.uri else destination.uri
        name = experiment or destination.experiment_name
        self._destination = replace(destination, uri=uri or kept, experiment_name=name)
        self._thinning = Thinning()
        self._offset, self._run_id = journal.progress()
        self._store: Store | None = None
        self._logged_before_restart: dict[str, set[int]] = {}
        self._uploaded: set[Path] = set()
        self.delivery = Delivery()

    def send_records(self, on_open: Callable[[], None] = lambda: None) -> None:
        _, run_id = self._open()
        on_open()
        while True:
            records, offset = self._journal.read(self._offset, _RECORDS_A_ROUND)
            if offset == self._offset:
                return
            for are_metrics, stretch in groupby(records, lambda record: "metrics" in record):
                if are_metrics:
                    self._send_metrics(_without(self._logged_before_restart, list(stretch)))
                else:
                    for record in stretch:
                        self._send_milestone(record)
            self._note_omissions()
            self._offset = offset
            self._journal.note_progress(offset, run_id)
            if len(records) < _RECORDS_A_ROUND:
                return

    def _send_milestone(self, record: Record) -> None:
        store, run_id = self._open()
        if "started" in record:
            store.log_start(run_id, record["started"])
        elif "recovered" in record:
            self._send_metrics(_without(store.logged_steps(run_id), record["recovered"]))
        else:
            # MLflow can't take a point back, so a step that is repeated keeps its first.
            self._logged_before_restart = store.logged_steps(run_id)

    def _send_metrics(self, records: list[Record]) -> None:
        store, run_id = self._open()
        thinning = self._thinning
        if is_databricks(self._destination.uri):
            records, thinning = thinning.apply(records)
        store.log_metrics(run_id, records)
        self._thinning = thinning

    def _note_omissions(self) -> None:
        refusal = self.connect().refusal
        if refusal or self._thinning.has_dropped:
            self._journal.note_incomplete()
        self.delivery = replace(self.delivery, refusal=refusal and explain(MylibError(refusal)))

    def send_artifacts(self) -> None:
        store, run_id = self._open()
        present = set(self._journal.artifacts.iterdir())
        if present != self._uploaded:
            store.log_artifacts(run_id, self._journal.artifacts)
            self._uploaded = present

    def finish(self) -> None:
        """Send what is left and remove the journal. A job that recorded no end was killed."""
        store, run_id = self._open()
        # No part's failure may cost another. The status goes before the artifacts, which may take
        # longer than the machine has left.
        try:
            self.send_records()
            store.log_metrics(run_id, list(self._thinning.held.values()))  # Each final value.
        finally:
            try:
                store.log_end(run_id, self._journal.ending() or {"status": "KILLED"})
            finally:
                self._note_omissions()
                self._journal.attach_records_if_incomplete(f"metrics/{self._job}.jsonl")
                self.send_artifacts()
        if self._destination.register_as and (self._journal.artifacts / "model").is_dir():
            store.register_model(run_id, "model", self._destination.register_as)
        shutil.rmtree(self._journal.folder)

    def connect(self) -> Store:
        if MASK in self._destination.uri:
            raise MylibError(
                f"the credentials in {self._destination.uri} weren't kept: give the whole address "
                "in MLFLOW_TRACKING_URI, or with --tracking-uri"
            )
        self._store = self._store or Store(self._destination, locks=self._journal.folder.parent)
        return self._store

    def _open(self) -> tuple[Store, str]:
        store = self.connect()
        if self.delivery.run_id is None:
            reference = self._run_id or self._journal.run_reference() or PENDING + self._job
            run = store.open_run(reference, self._job, self._journal.start_time())
            self.delivery = directions(self._destination.uri, run)
        assert self.delivery.run_id is not None
        return store, self.delivery.run_id


def _without(logged: dict[str, set[int]], records: list[Record]) -> list[Record]:
    def new_points(record: Record) -> dict[str, float]:
        step, points = record["step"], record["metrics"].items()
        return {name: v for name, v in points if step not in logged.get(limits.fit_key(name), ())}

    if not logged:
        return records
    return [{**record, "metrics": points} for record in records if (points := new_points(record))]


def _finish_earlier_starts(journal: Journal, uri: str) -> None:
    """Before a restarted job writes to its run, or an older status and points could come later.

    An earlier start's sender on this machine is waited for. If it was killed, this does its work.
    """
    first_records, _ = journal.read(0, _RECORDS_A_ROUND)
    if not any("restarted" in record or "recovered" in record for record in first_records):
        return
    for earlier in map(Journal, takewhile(journal.folder.__ne__, waiting())):
        if journal.run_reference() in earlier.names_of_run():
            # What fails stays on disk, for `python -m mylib.tracking`.
            with suppress(Exception), FileLock(earlier.lock, _EARLIER_SENDER_SECONDS):
                if earlier.start_time() is None:  # Its sender has finished, and the lock made this.
                    shutil.rmtree(earlier.folder)
                else:
                    Sender(earlier, uri).finish()


def explain(error: Exception) -> str:
    text = str(error) if isinstance(error, MylibError) else f"{type(error).__name__}: {error}"
    return redact_text(" ".join(text.split()))[:300]


def follow(
    journal: Journal,
    uri: str,
    job_is_alive: Callable[[], bool],
    report: Callable[[Delivery], None],
    last_retries: int = 0,
) -> None:
    """Send a journal until its job ends, outlasting whatever the server does meanwhile."""
    sender = Sender(journal, uri)

    def is_over() -> bool:
        return not job_is_alive() or journal.ending() is not None

    def attempt(action: Callable[[], object], may_renew: bool = True) -> bool:
        try:
            action()
        except Exception as error:
            if may_renew and is_databricks(uri) and _renew_credentials():
                return attempt(action, may_renew=False)
            is_final = isinstance(error, ExperimentRefused)
            report(replace(sender.delivery, problem=explain(error), needs_experiment=is_final))
            return False
        return True

    with ThreadPoolExecutor(1) as background:
        described = background.submit(describe_environment, journal.artifacts)
        attempt(sender.connect)
        while journal.run_reference() is None and not is_over():
            time.sleep(0.1)
        with suppress(OSError):  # Another sender may remove its journal at any moment.
            _finish_earlier_starts(journal, uri)
        pause, artifacts_tried = _ROUND_SECONDS, False
        while not is_over():
            if attempt(lambda: sender.send_records(lambda: report(sender.delivery))):
                report(sender.delivery)
                pause = _ROUND_SECONDS
                # A model comes at the end, and must not hold up the status.
                has_model = any(journal.artifacts.glob("model*"))
                if described.done() and not artifacts_tried and not has_model:
                    artifacts_tried = True
                    with suppress(Exception):  # Tried again, and reported, at the end.
                        sender.send_artifacts()
            else:
                pause = min(2 * pause, _LONGEST_PAUSE)
            wake = time.monotonic() + pause
            while time.monotonic() < wake and not is_over():
                time.sleep(0.1)
        attempt(lambda: sender.send_records(lambda: report(sender.delivery)))
    for retry in range(last_retries + 1):
        if retry:
            time.sleep(min(2.0**retry, _LONGEST_PAUSE))
        if attempt(sender.finish):
            report(replace(sender.delivery, complete=True))
            return


def _renew_credentials() -> bool:
    """Asks the job's process, which alone can fetch a notebook's token. Says if any has changed."""
    try:
        os.write(1, RENEW)
        if not select.select([sys.stdin], [], [], _RENEWAL_SECONDS)[0]:
            return False
        fresh = json.loads(sys.stdin.readline())
    except (OSError, ValueError):  # The job is gone.
        return False
    has_changed = not fresh.items() <= os.environ.items()
    os.environ.update(fresh)
    return has_changed


def _report(delivery: Delivery) -> None:
    with suppress(OSError):  # The job may be gone.
        os.write(1, json.dumps(asdict(delivery)).encode() + b"\n")


def main(folder: str, parent: str, last_retries: str) -> None:
    journal = Journal(Path(folder))
    sys.stdout = sys.stderr  # MLflow prints links, and descriptor 1 is for reports alone.
    with FileLock(journal.lock):
        uri = os.environ["MLFLOW_TRACKING_URI"]
        follow(journal, uri, lambda: os.getppid() == int(parent), _report, int(last_retries))
