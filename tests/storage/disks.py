"""Disks that are slow or full, or that lose power."""

import errno
import os
import stat
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from mylib.checkpoint import files


def disturb(prefix, trouble, assign=setattr):
    """From now on, `trouble(path)` comes before each file of tensors whose name starts so."""

    def start(path, *args, **kwargs):
        if path.name.startswith(prefix) and path.suffix == ".safetensors":
            trouble(path)
        return undisturbed(path, *args, **kwargs)

    undisturbed = files.start
    assign(files, "start", start)


@contextmanager
def disturbed(prefix, trouble):
    with pytest.MonkeyPatch.context() as patch:
        disturb(prefix, trouble, patch.setattr)
        yield


def full(path):
    raise OSError(errno.ENOSPC, "No space left on device", str(path))


def stalled_until(event):
    def stall(_path):
        assert event.wait(100)

    return stall


class VolatileDisk:
    """Follows a folder's syncs, to say what a power cut would leave at each moment.

    A file's sync keeps its bytes, and a folder's keeps its names. Whatever is there at the start
    counts as synced.
    """

    def __init__(self, root):
        self.root = root
        self.moments = []  # For each sync, the trees that a power cut just before it could leave.
        self._synced = {}  # By inode: a file's bytes, or a folder's names and their inodes.
        self._held = {}  # While a file is open, no other is given its inode.
        self._lock = threading.Lock()
        for path in (root, *root.rglob("*")):
            self._keep(path)

    @contextmanager
    def watching(self):
        def fsync(descriptor):
            path = Path(f"/proc/self/fd/{descriptor}").readlink()
            if path.is_relative_to(self.root):
                with self._lock:
                    self.moments.append(self.outcomes())
                    self._keep(path)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            yield self
        for descriptor in self._held.values():
            os.close(descriptor)

    def outcomes(self):
        """A journal may have saved changes of names that no one synced: none, all, or deletions."""
        choices = [
            lambda synced, _present: synced,
            lambda _synced, present: present,
            lambda synced, present: {name: synced[name] for name in synced.keys() & present.keys()},
        ]
        return [self._tree(self.root, self._entry(self.root), choose) for choose in choices]

    def _tree(self, path, entry, choose):
        inode, is_folder = entry
        if not is_folder:
            return self._synced.get(inode, b"")
        names = choose(self._synced.get(inode, {}), self._names(path))
        return {name: self._tree(path / name, each, choose) for name, each in names.items()}

    def _keep(self, path):
        inode, is_folder = self._entry(path)
        self._synced[inode] = self._names(path) if is_folder else path.read_bytes()

    def _names(self, folder):
        return {path.name: self._entry(path) for path in folder.glob("*")}

    def _entry(self, path):
        status = path.stat()
        if status.st_ino not in self._held:
            self._held[status.st_ino] = os.open(path, os.O_PATH)
        return status.st_ino, stat.S_ISDIR(status.st_mode)


def after_power_cut(tree, path):
    """Makes the folder that the next boot finds."""
    if isinstance(tree, bytes):
        path.write_bytes(tree)
    else:
        path.mkdir()
        for name, branch in tree.items():
            after_power_cut(branch, path / name)
    return path


def contents(path):
    return {p.name: contents(p) for p in path.iterdir()} if path.is_dir() else path.read_bytes()
