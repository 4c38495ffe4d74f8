"""A file that says which process is using a folder, so that a second job keeps out of it.

A lock won't do, as cloud mounts have none. A claim that a killed job left must not keep its restart
out: on the same machine its process is looked up, and from elsewhere its heartbeat is watched.
"""

import gc
import os
import re
import socket
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from mylib.checkpoint import files
from mylib.checkpoint.manifest import Damaged
from mylib.errors import CheckpointError
from mylib.processes import restart_count

_PREFIX = ".claim-"
_HOLDER = re.compile(r"([0-9]{1,20})-([0-9a-f]{8})-([0-9]{1,9})")
_TICK_SECONDS = 0.5
_TICKS_A_BEAT = 10
_SILENT_SECONDS = 20.0  # After this long with no beat, a job on another machine has ended.
_KNOCK_SECONDS = 3.0
_CLOCK_SLACK_SECONDS = 2.0  # A process's start time is known only to the second.


class Holder(NamedTuple):
    """A process, from the moment that it began to use a folder."""

    since_ns: int
    machine: str
    pid: int

    @classmethod
    def now(cls) -> "Holder":
        return cls(time.time_ns(), _this_machine(), os.getpid())

    @classmethod
    def parse(cls, text: str) -> "Holder | None":
        match = _HOLDER.fullmatch(text)
        return cls(int(match[1]), match[2], int(match[3])) if match else None

    def __str__(self) -> str:
        return f"{self.since_ns}-{self.machine}-{self.pid}"

    @property
    def is_another_process_here(self) -> bool:
        """Whether it runs on this machine. A later process may have been given its id."""
        if self.machine != _this_machine() or self.pid == os.getpid():
            return False
        try:
            process = psutil.Process(self.pid)
            is_same = process.create_time() <= self.since_ns / 1e9 + _CLOCK_SLACK_SECONDS
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


class Claim:
    """Holds a folder until `release`. Making one raises if another job has that folder."""

    def __init__(self, top: Path) -> None:
        self._holder = Holder.now()
        self._path = top / f"{_PREFIX}{self._holder}"
        self._released = threading.Event()
        self._writing = threading.RLock()
        # Ours comes first, so that of two jobs that start together the later sees the other.
        self._beat()
        threading.Thread(target=self._keep, name="mylib-claim", daemon=True).start()
        try:
            for path in top.glob(f"{_PREFIX}*"):
                other = Holder.parse(path.name.removeprefix(_PREFIX))
                if other is not None and other < self._holder:
                    _check_ended(path, other)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        if os.getpid() == self._holder.pid:  # A forked child has only a copy.
            self._released.set()
            with self._writing, suppress(OSError):
                self._path.unlink()

    def _keep(self) -> None:
        ticks = 0
        while not self._released.wait(_TICK_SECONDS):
            ticks += 1
            if ticks % _TICKS_A_BEAT == 0:
                self._beat()
            with suppress(OSError):
                if _knock(self._path).exists():
                    gc.collect()  # A dropped engine gives its claim up only when it is collected.
                    _knock(self._path).unlink()

    def _beat(self) -> None:
        with self._writing, suppress(OSError):  # It is for a save to report a disk that fails.
            self._path.unlink(missing_ok=True)  # Some mounts can't overwrite a file.
            if not self._released.is_set():
                with self._path.open("x") as file:
                    file.write(f"{time.time():.3f} {socket.gethostname()}")


def _check_ended(path: Path, holder: Holder) -> None:
    is_here = holder.machine == _this_machine()
    # The start before a restart may have been given up for lost while its process is only frozen.
    goes_by_beats = not is_here or (restart_count() > 0 and holder.is_another_process_here)
    if _is_beating(path) if goes_by_beats else _is_held_here(path, holder):
        place = "this machine" if is_here else _read(path).partition(" ")[2] or "another machine"
        raise CheckpointError(
            f"Another job is using checkpoint.dir, {path.parent}: process {holder.pid} on {place}. "
            "The two would replace each other's saves. Give this job a folder of its own, or end "
            "that one first (in a notebook, with engine.destroy())."
        )
    with suppress(OSError):
        path.unlink()


def _is_held_here(path: Path, holder: Holder) -> bool:
    if not holder.is_another_process_here:
        return False
    deadline = time.monotonic() + _KNOCK_SECONDS
    with suppress(OSError):
        _knock(path).touch()
        while _knock(path).exists() and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 10)
        _knock(path).unlink()
    return holder.is_another_process_here and path.exists()


def _is_beating(path: Path) -> bool:
    """It is watched until it changes, or until its last beat is too long ago."""
    first, age = _read(path), 0.0
    with suppress(ValueError):
        age = max(0.0, time.time() - float(first.partition(" ")[0]))
    deadline = time.monotonic() + _SILENT_SECONDS - age
    while time.monotonic() < deadline:
        time.sleep(_TICK_SECONDS)
        if _read(path) not in ("", first):
            return True
    return False


def _knock(claim: Path) -> Path:
    """The file by which a second job asks a claim's process whether it still needs the folder."""
    return claim.with_name(f"{claim.name}.knock")


def _read(path: Path) -> str:
    try:
        return files.read_whole(path, files.PAGE).decode(errors="replace")
    except Damaged:
        return ""


def _this_machine() -> str:
    """Differs wherever process ids mean something else: on another host, boot or container."""
    facts = socket.gethostname()
    with suppress(OSError):
        facts += Path("/proc/sys/kernel/random/boot_id").read_text()
        facts += str(Path("/proc/self/ns/pid").readlink())
    return f"{zlib.crc32(facts.encode()):08x}"
