"""Disks that are slow, full or of another kind."""

import errno
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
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


def mount_as(patch, kind):
    """Whatever really holds the tests' files."""
    mounts = [SimpleNamespace(mountpoint="/", fstype=kind)]
    patch.setattr(psutil, "disk_partitions", lambda all: mounts)
