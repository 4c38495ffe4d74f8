"""Saving and opening a checkpoint on many ranks. Whatever fails on one of them is raised on all."""

import errno
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

from mylib import events
from mylib.checkpoint import folder, lifecycle, parts, verifying
from mylib.checkpoint.folder import DeepSpeedSave, Folder, Save
from mylib.checkpoint.manifest import Contents, Damaged, Manifest, Summary, merge
from mylib.checkpoint.reader import Reader, reader_for
from mylib.checkpoint.writer import Writer
from mylib.errors import CheckpointError, MylibError, PeerError

_PATIENCE_SECONDS = 30 * 60
_COMMIT_SECONDS = 120
_POLL_SECONDS = 0.02
_BACKGROUND = "mylib-commit"
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT)

_log = logging.getLogger("mylib")

T = TypeVar("T")


class Peers(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def exchange(self, label: str, payload: bytes = b"") -> list[bytes]: ...


class _PartMissing(CheckpointError, PeerError):
    """The rank whose part it is knows why."""


def gather_results(peers: Peers, label: str, work: Callable[[], Any]) -> list[Any]:
    """Does `work` on every rank and returns all the results, which travel as JSON."""
    cause: Exception | None = None
    try:
        outcome = [None, work()]
    except Exception as error:
        cause, outcome = error, [_explain(error), None]
    outcomes = [json.loads(text) for text in peers.exchange(label, json.dumps(outcome).encode())]
    failures = {rank: message for rank, (message, _) in enumerate(outcomes) if message}
    if failures:
        rank, message = min(failures.items())
        where = f" (On rank {rank}.)" if len(failures) < peers.size else ""
        raise CheckpointError(message + where) from cause
    return [result for _, result in outcomes]


def on_every_rank(peers: Peers, label: str, work: Callable[[], T]) -> T:
    """Does `work` on every rank and returns this rank's result, once all have one."""
    results: list[T] = []
    gather_results(peers, label, lambda: results.append(work()))
    return results[0]


def _explain(error: BaseException) -> str:
    if isinstance(error, MylibError):
        return str(error)
    if isinstance(error, FileNotFoundError) and error.filename:
        return (
            f"{error.filename} couldn't be written, as its folder is gone. Check that no other job "
            "saves there and that nothing deletes or unmounts it, and save again."
        )
    if isinstance(error, OSError) and error.filename:
        cure = "Free some space" if error.errno in _OUT_OF_SPACE else "Check that disk"
        return (
            f"{error.filename} couldn't be written: {error.strerror}. Earlier saves are intact. "
            f"{cure} or choose another folder, and save again."
        )
    return f"The checkpoint failed with {type(error).__name__}: {error}"


def _require_same(what: str, given: Sequence[Any]) -> None:
    for rank, value in enumerate(given):
        if value != given[0]:
            raise CheckpointError(
                f"Every rank must give the same {what}, but rank 0 gave {given[0]} and "
                f"rank {rank} gave {value}."
            )


def check_writable(peers: Peers, top: Folder) -> None:
    """So that a wrong folder shows at the start of a run, and not at its first save."""

    def probe() -> None:
        path = folder.as_path(top) / f".probe-{secrets.token_hex(8)}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        path.unlink()

    on_every_rank(peers, "the check of checkpoint.dir", probe)


def _await_background_saves() -> None:
    """An engine that was dropped, as when a cell is run again, may still be saving."""
    for thread in threading.enumerate():
        if thread.name == _BACKGROUND:
            thread.join()


def open_verified(
    peers: Peers, top: Folder, tag: str | int | None, missing_ok: bool, needs_optimizer: bool = True
) -> Reader | None:
    """Rank 0 chooses a save. The ranks then check all its bytes between them."""

    def choose() -> list[Any]:
        request = [str(folder.as_path(top)), None if tag is None else str(tag)]
        find = folder.newest if missing_ok else folder.require
        save = find(top, tag) if peers.rank == 0 else None
        return [request, save and [str(save.path), isinstance(save, DeepSpeedSave)]]

    def verify() -> Reader:
        path, is_deepspeeds = Path(chosen[0][0]), chosen[0][1]
        save = DeepSpeedSave(path, needs_optimizer) if is_deepspeeds else Save(path)
        reader = reader_for(save, peers.rank, peers.size)
        verifying.check_share(reader.save, peers.rank, peers.size)
        return reader

    _await_background_saves()
    requests, chosen = zip(*gather_results(peers, "load_checkpoint", choose), strict=True)
    _require_same("folder and tag", requests)
    return on_every_rank(peers, "the check of a checkpoint", verify) if chosen[0] else None


class PendingSave:
    """A save from its start to its commit. `write`, then `wait`, on every rank.

    It owns this rank's writer and, in the background, a thread that commits the save by itself.
    That thread can't use collectives, which belong to training, so ranks report through the folder.
    """

    def __init__(
        self,
        peers: Peers,
        top: Folder,
        tag: str | int,
        *,
        keep: int | None = None,
        spared: int = 0,
        background: bool = False,
        check: Callable[[Save], None] = lambda last: None,
        on_commit: Callable[[Save], None] = lambda save: None,
    ) -> None:
        """On rank 0, `check` is shown the save that this one follows, and may refuse."""
        self.peers, self._keep, self._spared, self._on_commit = peers, keep, spared, on_commit
        self._background = background
        self._written: Future[None] = Future()
        self._committed: Future[None] = Future()
        self._hopeless = threading.Event()
        self._thread: threading.Thread | None = None
        self._counts = False
        self._has_indexes = peers.size > parts.MOST_RANKS_IN_ONE_LIST

        def request() -> tuple[str, str]:
            return str(folder.tag_folder(folder.as_path(top), tag)), repr(not background)

        _await_background_saves()
        homes, waits = zip(*gather_results(peers, "the naming of a save", request), strict=True)
        _require_same("folder and tag", homes)
        _require_same("`wait`", waits)
        home = Path(homes[0])

        def begin() -> str | None:
            if peers.rank > 0:
                return None
            if last := lifecycle.last_of_series(home.parent, home.name):
                check(last)
            return str(lifecycle.begin(home.parent, home.name).path)

        self.save = Save(Path(gather_results(peers, "the start of a save", begin)[0]))

    @property
    def failed(self) -> bool:
        """Whether this rank already knows that `wait` will raise."""
        return any(step.done() and step.exception() for step in (self._written, self._committed))

    def write(
        self,
        fill: Callable[[Writer], None],
        summary: Summary,
        file_bytes: int,
        memory_bytes: int = 0,
    ) -> None:
        """In the background, training may then change all that `fill` gave to the writer."""
        self._writer = Writer(
            self.save.path, self.peers.rank, file_bytes, memory_bytes, has_index=self._has_indexes
        )

        def stage() -> str:
            # A cached mount may not show rank 0's folder yet. One that isn't shared fails later.
            self.save.path.mkdir(parents=True, exist_ok=True)
            fill(self._writer)
            return self._writer.finish().model_dump_json()

        try:
            self._parts = gather_results(self.peers, "the contents of a save", stage)
        except BaseException as error:
            self._writer.abandon()
            if isinstance(error, CheckpointError):
                # No rank may still be making files when the folder goes.
                self.peers.exchange("the end of a failed save")
                self._give_up()
            raise
        self._summary = summary
        if self._background:
            # Not a daemon: a script that simply ends waits for its last save.
            self._thread = threading.Thread(target=self._finish_alone, name=_BACKGROUND)
            events.background_work.add(self.wait_alone)
            self._thread.start()

    def wait(self) -> None:
        """Returns on every rank once the save is on the disk, or raises on every rank."""
        events.background_work.discard(self.wait_alone)
        if self._thread is None:
            _capture(self._written, self._writer.wait)
        try:
            gather_results(self.peers, "the end of a save", self._written.result)
        except BaseException as error:
            self._hopeless.set()
            if self._thread:
                self._thread.join()
            if isinstance(error, CheckpointError):
                self._give_up()
            raise
        if self._thread is None and self.peers.rank == 0:
            _capture(self._committed, self._commit)
        gather_results(self.peers, "the commit of a save", self._join)

    def wait_alone(self) -> None:
        """Waits for a background save with no collective, as the other ranks may be gone."""
        events.background_work.discard(self.wait_alone)
        try:
            self._join()
            self._written.result()
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(_explain(error)) from error
        # If this rank now left with an error, a launcher would end rank 0 before its commit.
        deadline = time.monotonic() + _COMMIT_SECONDS
        while self.peers.rank and self._is_pending() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _is_pending(self) -> bool:
        return lifecycle.is_begun(self.save) and not self._report("any", "failed").exists()

    def _join(self) -> None:
        if self._thread:
            self._thread.join()
        if self._committed.done():
            self._committed.result()

    def _finish_alone(self) -> None:
        _capture(self._written, self._write_and_report)
        if self.peers.rank == 0 and not self._written.exception():
            _capture(self._committed, self._commit_once_reported)
        for step in (self._written, self._committed):
            # It is raised later, but a notebook may never make another call.
            if step.done() and (error := step.exception()):
                _log.error("A background save failed. %s", _explain(error))

    def _write_and_report(self) -> None:
        try:
            self._writer.wait()
            self._report(self.peers.rank, "done").touch(exist_ok=False)
        except BaseException:
            with suppress(OSError):
                self._report(self.peers.rank, "failed").touch(exist_ok=False)
                # So that each waiting rank has one file to look for, and not one for every rank.
                self._report("any", "failed").touch(exist_ok=False)
            raise

    def _commit_once_reported(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for rank in range(1, self.peers.size):  # Rank 0 gets here once its own part is written.
            while not self._report(rank, "done").exists():
                gave_up = self._report(rank, "failed").exists() or time.monotonic() > deadline
                if (
                    gave_up
                    or not lifecycle.is_begun(self.save)
                    or self._hopeless.wait(_POLL_SECONDS)
                ):
                    raise _PartMissing(
                        f"Rank {rank} didn't finish its part of {self.save.path}, so that save "
                        "doesn't count. Earlier saves are intact."
                    )
        self._commit()

    def _report(self, rank: int | str, outcome: str) -> Path:
        return self.save.path / f"rank-{rank}.{outcome}"

    def _commit(self) -> None:
        try:
            lifecycle.commit(self.save, self._manifest())
        except BaseException:
            self._give_up()
            raise
        self._counts = True
        lifecycle.prune(self.save, self._keep, self._spared)
        self._on_commit(self.save)

    def _manifest(self) -> Manifest:
        if not lifecycle.is_begun(self.save):
            raise lifecycle.in_use(
                self.save.path.parents[1], f"seems to have deleted the unfinished {self.save.path}"
            )
        latest = self._summary.latest or lifecycle.replaces_latest(self.save)
        summary = self._summary.model_copy(update={"latest": latest})
        try:
            if self._has_indexes:
                reports = [parts.Report.model_validate_json(part) for part in self._parts]
                contents = parts.collect_tensors(self.save.path, reports)
            else:
                reports, contents = [], merge(list(map(Contents.model_validate_json, self._parts)))
            manifest = Manifest(summary=summary, contents=contents, parts=[r.part for r in reports])
            manifest.check()
        except Damaged as damage:
            raise CheckpointError(f"The save in {self.save.path} {damage}.") from None
        for name, file in contents.files.items():
            path = self.save.path / name
            if not path.is_file() or path.stat().st_size != file.nbytes:
                raise CheckpointError(
                    f"Rank 0 doesn't see all of {path}, which another rank wrote. Save to a "
                    "folder that every machine shares."
                )
        return manifest

    def _give_up(self) -> None:
        """Gives the space back, which matters most when the disk is full."""
        if self.peers.rank == 0 and not self._counts:
            lifecycle.withdraw(self.save)


def _capture(outcome: Future[None], work: Callable[[], None]) -> None:
    try:
        work()
        outcome.set_result(None)
    except Exception as error:
        outcome.set_exception(error)
