"""A save that counts while its bytes are still in the page cache, and their way to the disk.

Only a machine that goes down can lose those bytes. So such a save holds a note that names the boot
which wrote it, and gains a last line once the disk has everything. After another boot, a save whose
note lacks that line counts only if all its checksums hold.

The flush makes and deletes no file, so the caller may copy, move or delete the save meanwhile.
"""

import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path

import psutil

from mylib.checkpoint import files
from mylib.checkpoint.manifest import Damaged, Manifest, Unreadable
from mylib.errors import CheckpointError

NOTE = "flush"
_DONE = b"done\n"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_THREADS = 4

# One rank can sync these for all, and after a crash they show new names in the order of making.
_LOCAL = {"ext3", "ext4", "xfs", "btrfs", "zfs", "overlay"}

_log = logging.getLogger("mylib")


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
    files.write(save / NOTE, [b"%s %d\n" % (_boot(), save.stat().st_ino)], sync=False)


class Flush:
    """The program's end waits for it, as it does for any thread pool."""

    def __init__(self, save: Path) -> None:
        self._save = save
        names = [*(path.name for path in save.iterdir()), ".", "..", "../..", "../../latest"]
        self._folder = os.open(save, os.O_RDONLY)
        threads = ThreadPoolExecutor(_THREADS, "mylib-flush")
        syncs = [threads.submit(self._sync, name) for name in names]
        self._outcome = threads.submit(self._conclude, syncs)
        threads.shutdown(wait=False)

    @property
    def ended(self) -> bool:
        return self._outcome.done()

    @property
    def failed(self) -> bool:
        return self.ended and self._outcome.exception() is not None

    def wait(self) -> None:
        self._outcome.result()

    def _sync(self, name: str) -> None:
        with suppress(FileNotFoundError, PermissionError):
            descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=self._folder)
            try:
                files.sync(descriptor)
            finally:
                os.close(descriptor)

    def _conclude(self, syncs: list[Future[None]]) -> None:
        try:
            for sync in wait(syncs).done:
                sync.result()
            _mark_done(NOTE, self._folder)
        except OSError as error:
            message = (
                f"{self._save} didn't reach the disk: {error.strerror}. Earlier saves are intact. "
                "Check that disk or choose another folder, and save again."
            )
            # If a plain script ends before another step, nothing is left to raise it.
            _log.error("%s", message)
            raise CheckpointError(message) from error
        finally:
            os.close(self._folder)


def was_torn(save: Path, manifest: Manifest | Damaged) -> bool:
    """Whether the machine went down during the flush, and some of the save went with it."""
    if not _is_in_doubt(save):
        return False
    try:
        if isinstance(manifest, Damaged):
            raise manifest
        with closing(files.Source(save)) as source:
            source.check(manifest.contents.extents())
    except Damaged as damage:
        return not isinstance(damage, Unreadable)
    _mark_done(save / NOTE)  # Or each look at the folder would read all this again.
    return False


def _is_in_doubt(save: Path) -> bool:
    try:
        note = files.read_whole(save / NOTE, files.PAGE)
        this_boot, this_inode = _boot(), save.stat().st_ino
    except (Damaged, OSError):
        return False
    if note.endswith(_DONE):
        return False
    if not note.strip(b"\0"):
        return True  # The note's own bytes were lost.
    boot, _, inode = note.strip().partition(b" ")
    return boot != this_boot and inode == b"%d" % this_inode


def _mark_done(note: str | Path, folder: int | None = None) -> None:
    """Without the mark, a save is only checked once more."""
    with suppress(OSError):
        descriptor = os.open(note, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW, dir_fd=folder)
        try:
            os.write(descriptor, _DONE)
            files.sync(descriptor)
        finally:
            os.close(descriptor)


def _boot() -> bytes:
    return _BOOT_ID.read_bytes().strip()
