"""A save that counts while its bytes are still in the page cache, and their way to the disk.

Only a machine that goes down can lose those bytes. So such a save holds a note that names the boot
which wrote it, and the note keeps its sticky bit until the disk has everything. After another boot,
a save whose note still has the bit counts only if all its checksums hold.

The flush changes no name and no byte, so the caller may copy, move or delete the save meanwhile.
"""

import atexit
import logging
import os
import stat
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

import psutil

from mylib import events
from mylib.checkpoint import files
from mylib.checkpoint.manifest import Damaged, Manifest, Unreadable
from mylib.errors import CheckpointError

NOTE = "flush"
MOST_AT_ONCE = 8  # A run that saves faster than its disk writes must wait in the end.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_AROUND = (".", "..", "../..", "../../latest")

# One rank can sync these for all, and after a crash they show new names in the order of making.
_LOCAL = {"ext3", "ext4", "xfs", "btrfs", "zfs", "overlay"}

_log = logging.getLogger("mylib")
_left_to_rank_0: deque[Path] = deque(maxlen=MOST_AT_ONCE)


def can_follow(save: Path) -> bool:
    """Whether a flush may come after the commit. A network's mount uploads on closing anyway."""
    try:
        mounts = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    except OSError:
        return False
    real = save.resolve()
    kind = next((mounts[str(above)] for above in real.parents if str(above) in mounts), None)
    return kind in _LOCAL and _BOOT_ID.exists()


def leave_note(save: Path) -> None:
    """Before any of the save's data. The inode tells the folder from a copy of it."""
    note = save / NOTE
    files.write(note, [b"%s %d\n" % (_boot(), save.stat().st_ino)], sync=False)
    note.chmod(note.stat().st_mode | stat.S_ISVTX)


class Flush:
    """Runs on a thread. The program's end waits for it, as it does for any thread pool."""

    def __init__(self, save: Path) -> None:
        thread = ThreadPoolExecutor(1, "mylib-flush")
        self._outcome = thread.submit(self._run, save, os.open(save, os.O_RDONLY))
        thread.shutdown(wait=False)

    @property
    def ended(self) -> bool:
        return self._outcome.done()

    @property
    def failed(self) -> bool:
        return self.ended and self._outcome.exception() is not None

    def wait(self) -> None:
        self._outcome.result()

    @staticmethod
    def _run(save: Path, folder: int) -> None:
        try:
            _flush_and_close(folder)
        except OSError as error:
            message = (
                f"{save} didn't reach the disk: {error.strerror}. Earlier saves are intact. "
                "Check that disk or choose another folder, and save again."
            )
            # If a plain script ends before another step, nothing is left to raise it.
            _log.error("%s", message)
            raise CheckpointError(message) from error


def complete(save: Path) -> None:
    """Returns once a committed save is on the disk, even if its own flush was cut short."""
    if _unflushed_since(save) == "this boot":
        _flush_and_close(os.open(save, os.O_RDONLY))


def complete_before_exit(save: Path) -> None:
    """For the other ranks: when one of them fails, a launcher ends rank 0 and its flush."""
    _left_to_rank_0.append(save)
    events.loose_ends.add(_complete_for_rank_0)


@atexit.register
def _complete_for_rank_0() -> None:
    while _left_to_rank_0:
        with suppress(OSError):  # Rank 0 reports it.
            complete(_left_to_rank_0.popleft())


def was_torn(save: Path, manifest: Manifest | Damaged) -> bool:
    """Whether the machine went down during the flush, and some of the save went with it."""
    if _unflushed_since(save) != "another boot":
        return False
    try:
        if isinstance(manifest, Damaged):
            raise manifest
        with closing(files.Source(save)) as source:
            source.check(manifest.contents.extents())
    except Damaged as damage:
        return not isinstance(damage, Unreadable)
    _mark_flushed(save / NOTE)  # Or each look at the folder would read all this again.
    return False


def _unflushed_since(save: Path) -> Literal["this boot", "another boot"] | None:
    try:
        if not (save / NOTE).lstat().st_mode & stat.S_ISVTX:
            return None
        note = files.read_whole(save / NOTE, files.PAGE)
        this_boot, this_inode = _boot(), save.stat().st_ino
    except (Damaged, OSError):
        return None
    if not note.strip(b"\0"):
        return "another boot"  # The note's own bytes were lost.
    boot, _, inode = note.strip().partition(b" ")
    if inode != b"%d" % this_inode:
        return None
    return "this boot" if boot == this_boot else "another boot"


def _flush_and_close(folder: int) -> None:
    """A descriptor follows a folder that is moved."""
    try:
        for name in (*os.listdir(folder), *_AROUND):
            with suppress(FileNotFoundError):
                files.sync_path(Path(name), folder)
        _mark_flushed(Path(NOTE), folder)
    finally:
        os.close(folder)


def _mark_flushed(note: Path, folder: int | None = None) -> None:
    """Without the mark, a save is only checked once more."""
    with suppress(OSError):
        os.chmod(note, os.stat(note, dir_fd=folder).st_mode & ~stat.S_ISVTX, dir_fd=folder)
        files.sync_path(note, folder)


def _boot() -> bytes:
    return _BOOT_ID.read_bytes().strip()
