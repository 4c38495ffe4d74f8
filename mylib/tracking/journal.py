"""A job's numbers on disk, from the moment they are made until MLflow has them.

Format 1 is a folder that holds:

    job.json        the format, the destination, the job's name and when it began
    run.json        which run to write to, once that is known
    records.jsonl   one JSON object a line: {"started"}, {"time", "step", "metrics"},
                    {"recovered"} with a checkpoint's records of metrics, or {"restarted"}
    end.json        the final status, once the records are complete
    artifacts/      files to upload
    incomplete      present if MLflow lacks some of the records for good
    sent.json       how many bytes of the records MLflow has, and the run's id
"""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import platformdirs

from mylib.errors import MylibError
from mylib.private_folders import is_own, make_private
from mylib.tracking.destination import Destination
from mylib.tracking.redact import redact

FORMAT = 1
# MLflow picks run ids, so a checkpoint saved before the server answers names its run by the job.
PENDING = "pending-"
Record = dict[str, Any]


def homes() -> list[Path]:
    """Where journals are kept. The second serves when the home folder is read-only."""
    return [
        platformdirs.user_state_path("mylib") / "unsent",
        Path(tempfile.gettempdir()) / f"mylib-unsent-{os.getuid()}",
    ]


def waiting() -> list[Path]:
    """This user's journals. Oldest first, so that a resumed run ends with its last job's status."""
    headers = [header for home in homes() if is_own(home) for header in home.glob("*/job.json")]
    return [header.parent for header in sorted(headers, key=lambda h: h.stat().st_mtime_ns)]


def writable_home() -> Path:
    for home in homes():
        try:
            make_private(home)
        except OSError:
            continue
        if os.access(home, os.W_OK):
            return home
    raise OSError(f"none of {', '.join(map(str, homes()))} can be written to")


class Journal:
    """One job's folder, in the format above. It keeps nothing in memory.

    The tracker creates it and appends to it. The sender, in another process, reads it and deletes
    it once MLflow has everything.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.artifacts = folder / "artifacts"
        self.lock = folder / "lock"  # Held by whoever is sending.
        self._records = folder / "records.jsonl"

    @classmethod
    def create(cls, job: str, destination: Destination) -> "Journal":
        journal = cls(writable_home() / job)
        journal.artifacts.mkdir(parents=True)
        journal._records.touch()
        header = {"format": FORMAT, "job": job, "to": redact(asdict(destination))}
        journal._put("job.json", header | {"time": int(time.time() * 1000)})
        return journal

    def header(self) -> tuple[str, Destination]:
        header = self._get("job.json")
        if header.get("format") != FORMAT:
            raise MylibError(
                f"{self.folder} holds no run that this version can send: its format is "
                f"{header.get('format')}, and {FORMAT} was expected."
            )
        return header["job"], Destination(**header["to"])

    def start_time(self) -> int | None:
        return self._get("job.json").get("time")

    def name_run(self, reference: str) -> None:
        self._put("run.json", {"reference": reference})

    def run_reference(self) -> str | None:
        return self._get("run.json").get("reference")

    def names_of_run(self) -> set[str]:
        """Each reference by which a checkpoint of this job may name its run."""
        names = (PENDING + self.folder.name, self.run_reference(), self.progress()[1])
        return set(filter(None, names))

    def end(self, ending: dict[str, Any]) -> None:
        self._put("end.json", ending)

    def ending(self) -> dict[str, Any] | None:
        return self._get("end.json") or None

    def append(self, records: Iterable[Record]) -> None:
        with self._records.open("ab") as file:
            file.write("".join(json.dumps(record) + "\n" for record in records).encode())

    def read(self, offset: int, limit: int) -> tuple[list[Record], int]:
        """Up to `limit` whole records from `offset`, and the offset after them."""
        records: list[Record] = []
        with self._records.open("rb") as file:
            file.seek(offset)
            while len(records) < limit and (line := file.readline()).endswith(b"\n"):
                offset += len(line)
                try:
                    records.append(json.loads(line))
                except ValueError:  # A full disk cut this line short.
                    continue
        return records, offset

    def progress(self) -> tuple[int, str | None]:
        sent = self._get("sent.json")
        return sent.get("offset", 0), sent.get("run_id")

    def note_progress(self, offset: int, run_id: str) -> None:
        self._put("sent.json", {"offset": offset, "run_id": run_id})

    def note_incomplete(self) -> None:
        (self.folder / "incomplete").touch()

    def attach_records_if_incomplete(self, name: str) -> None:
        """Points that MLflow doesn't have as metrics are then still in the run, as an artifact."""
        if (self.folder / "incomplete").exists():
            (self.artifacts / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(self._records, self.artifacts / name)

    def _get(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_text()))
        except (FileNotFoundError, ValueError):
            return {}

    def _put(self, name: str, content: dict[str, Any]) -> None:
        aside = self.folder / f"{name}.new"
        aside.write_text(json.dumps(content))
        aside.replace(self.folder / name)
