"""Whatever the file system does to a save, the last complete one loads, whole."""

import errno
import fcntl
import itertools
import mmap
import os
import shutil
import threading
from contextlib import contextmanager
from io import FileIO

import psutil
import pytest
import safetensors.torch
import torch

from mylib import CheckpointError, checkpoint
from mylib.checkpoint import files, lifecycle
from tests.cases import first_are_quick
from tests.storage.samples import (
    loaded_step,
    on_threads,
    save,
    start_save,
    state_at,
    tags,
    try_save,
)

GROWING, DELETING = ("open", "write", "fsync", "close", "mkdir", "replace"), ("unlink", "rmdir")
BY_DESCRIPTOR = ("write", "fsync", "close")


@contextmanager
def failing(kind, at):
    """Fails the call numbered `at` among those that change the disk. A write is half done.

    After it, a `full` disk allows only deleting, and a `killed` process does nothing at all.
    Yields a list that holds the failed calls.
    """
    calls, failed, lock = itertools.count(), [], threading.Lock()

    def wrap(name, real):
        def call(*args, **kwargs):
            if name == "open" and not args[1] & os.O_CREAT:
                return real(*args, **kwargs)
            with lock:
                number = next(calls)
            lasts = kind == "killed" or (kind == "full" and name in GROWING)
            if number < at or (number > at and not lasts):
                return real(*args, **kwargs)
            if name == "write" and number == at:
                fcntl.fcntl(args[0], fcntl.F_SETFL, 0)
                real(args[0], args[1][: len(args[1]) // 2])
            if name == "close":
                real(*args)  # The descriptor is gone, whatever the answer.
            failed.append(name)
            code = errno.ENOSPC if kind == "full" else errno.EIO
            raise OSError(code, os.strerror(code), None if name in BY_DESCRIPTOR else args[0])

        return call

    class File(FileIO):
        def close(self):
            if not self.closed:
                wrap("close", FileIO.close)(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "FileIO", File)
        for name in {*GROWING, *DELETING} - {"close"}:
            # No power is cut here, and thousands of real syncs would take minutes.
            real = (lambda descriptor: None) if name == "fsync" else getattr(os, name)
            patch.setattr(os, name, wrap(name, real))
        yield failed


def open_files_in(top):
    return [file.path for file in psutil.Process().open_files() if str(top) in file.path]


@pytest.mark.filterwarnings("ignore:.*couldn't be deleted")
@pytest.mark.pairwise
@pytest.mark.parametrize("tag", first_are_quick(1, ["same", None]))
@pytest.mark.parametrize("background", first_are_quick(1, [False, True]))
@pytest.mark.parametrize("kind", ["once", "full", "killed"])
def test_a_failure_at_every_write_sync_and_close(tmp_path, monkeypatch, kind, background, tag):
    def prune(*args):
        failed_before_pruning.extend(failed)
        real_prune(*args)

    save(tmp_path / "before", 1, tag=tag)
    real_prune, failed_before_pruning, calls = lifecycle.prune, [], set()
    monkeypatch.setattr(lifecycle, "prune", prune)
    top, seen = tmp_path / "run", set()
    for at in itertools.count():
        shutil.copytree(tmp_path / "before", top)
        with failing(kind, at) as failed:
            outcomes = try_save(top, 2, ranks=2, tag=tag, keep=1, background=background)
        # Making a folder that is there already may fail with no harm.
        assert set(failed_before_pruning) <= {"mkdir"}, "a failure went unreported"
        calls.update(failed)
        errors = [outcome.exception() for outcome in outcomes]
        assert open_files_in(top) == []
        step = loaded_step(top)
        seen.add(step)
        if any(errors):
            assert all(isinstance(error, CheckpointError) for error in errors)
            assert str(tmp_path) in str(errors[0])
            # Only a process that dies just after its commit leaves a save that it didn't report.
            assert step == 1 or kind == "killed"
        else:
            assert step == 2
        if any(errors) and kind == "full":
            assert len(list(top.glob("*/*/rank-1*"))) == 0, "the space wasn't given back"

        if kind == "once":
            assert (top / "latest").read_text() == checkpoint.newest(top).tag
        assert (top / "latest").exists()

        ended = not failed
        with failing("once", at=10**9) as failed:
            save(top, 3, tag=tag, keep=1)
        assert (loaded_step(top), len(tags(top))) == (3, 1)
        shutil.rmtree(top)
        if ended:
            break
    assert at > 30
    assert calls == {*GROWING, *DELETING}
    assert seen == {1, 2}


def test_a_rank_that_fails_in_the_background_does_not_keep_rank_0_waiting(tmp_path, monkeypatch):
    real = os.open

    def refuse_rank_1(path, *args, **kwargs):
        if "rank-1-" in str(path) and str(path).endswith("0001.safetensors"):
            raise OSError(errno.EIO, "Input/output error", path)
        return real(path, *args, **kwargs)

    save(tmp_path, 1)
    monkeypatch.setattr(os, "open", refuse_rank_1)
    started = on_threads(2, lambda peers: start_save(peers, tmp_path, 2, background=True))
    for outcome, message in zip(started, ["Rank 1 didn't finish", "Input/output"], strict=True):
        with pytest.raises(CheckpointError, match=message):
            outcome.result().wait_alone()
        assert outcome.result().failed
    assert loaded_step(tmp_path) == 1


def test_a_folder_that_the_ranks_do_not_share_is_refused(tmp_path, monkeypatch):
    real = os.open

    def on_another_machine(path, *args, **kwargs):
        return real(tmp_path / path.name if "rank-1-" in str(path) else path, *args, **kwargs)

    monkeypatch.setattr(os, "open", on_another_machine)
    for outcome in try_save(tmp_path / "run", 1, ranks=2):
        with pytest.raises(CheckpointError, match="folder that every machine shares"):
            outcome.result()


@pytest.fixture
def cloud_mount(monkeypatch):
    """Refuses what object stores behind a mount refuse, and writes a little at a time."""
    real_open, real_write, real_fcntl, real_mmap = os.open, os.write, fcntl.fcntl, mmap.mmap

    def refuse(*args, **kwargs):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    def open_once(path, flags, *args, **kwargs):
        if flags & (os.O_RDWR | os.O_APPEND) or (flags & os.O_WRONLY and not flags & os.O_EXCL):
            refuse()
        return real_open(path, flags, *args, **kwargs)

    def no_direct_io(descriptor, command, *args):
        return real_fcntl(descriptor, command, *args) if command == fcntl.F_GETFL else refuse()

    for name in ("rename", "replace", "link", "symlink", "lseek", "pwrite", "pwritev"):
        monkeypatch.setattr(os, name, refuse)
    for name in ("ftruncate", "posix_fallocate", "fsync", "lockf", "chmod"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(fcntl, "fcntl", no_direct_io)
    monkeypatch.setattr(os, "open", open_once)
    monkeypatch.setattr(os, "write", lambda descriptor, data: real_write(descriptor, data[:1000]))
    monkeypatch.setattr(
        mmap, "mmap", lambda file, *a, **k: real_mmap(file, *a, **k) if file == -1 else refuse()
    )


@pytest.mark.parametrize("background", [False, True])
def test_a_cloud_mount_saves_prunes_loads_and_exports(
    tmp_path, cloud_mount, monkeypatch, background
):
    for step, tag in [(1, None), (2, "best"), (3, "best"), (4, None)]:
        save(tmp_path / "run", step, ranks=2, tag=tag, keep=1, background=background)
        assert loaded_step(tmp_path / "run") == step
        path = checkpoint.export(tmp_path / "run", tmp_path / "export")
    monkeypatch.undo()
    assert tags(tmp_path / "run") == ["best", "global_step4"]
    assert (tmp_path / "run" / "latest").read_text() == "global_step4"
    assert list(path.parent.iterdir()) == [path]
    assert torch.equal(safetensors.torch.load_file(path)["big"], state_at(4)["weight", "big"])


def test_a_failed_export_leaves_the_last_one(tmp_path):
    path = checkpoint.export(save(tmp_path / "run", 1).path, tmp_path / "export")
    before = path.read_bytes()
    save(tmp_path / "run", 2)
    with failing("full", at=4), pytest.raises(CheckpointError, match="No space left"):
        checkpoint.export(tmp_path / "run", tmp_path / "export")
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before
