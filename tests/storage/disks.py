"""Disks that are slow, full or of another kind."""

import errno
import os
import stat
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from mylib.checkpoint import files, flushing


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


def mount_as(patch, kind):
    """Whatever really holds the tests' files."""
    mounts = [SimpleNamespace(mountpoint="/", fstype=kind)]
    patch.setattr(psutil, "disk_partitions", lambda all: mounts)


def is_flushed(save):
    note = save / flushing.NOTE
    return not note.exists() or not note.stat().st_mode & stat.S_ISVTX


def cut_power(save):
    """As a new boot finds a save whose flush never began."""
    (save / flushing.NOTE).write_bytes(b"")
    (save / flushing.NOTE).chmod(0o644 | stat.S_ISVTX)
    for path in save.glob("*.safetensors"):
        path.write_bytes(b"")


@contextmanager
def syncs_after(trouble):
    """On a local disk, where `trouble(path)` comes before each sync."""

    def sync(descriptor):
        trouble(Path(f"/proc/self/fd/{descriptor}").readlink())
        os.fsync(descriptor)

    with pytest.MonkeyPatch.context() as patch:
        mount_as(patch, "ext4")
        patch.setattr(files, "sync", sync)
        yield


def is_in_a_flush():
    return threading.current_thread().name.startswith("mylib-flush")
