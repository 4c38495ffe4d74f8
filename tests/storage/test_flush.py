"""A plain save returns before the disk has it. What a kill, a power cut or a bad disk does then."""

import errno
import os
import shutil
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from mylib import CheckpointError, checkpoint
from mylib.checkpoint import files, flushing
from mylib.checkpoint.together import Until
from tests.engine.harness import error_of
from tests.storage.disks import mount_as
from tests.storage.jobs import JOB, placed
from tests.storage.samples import flip_bit, loaded_step, on_threads, save, start_save, tags

DATA = "rank-1-0000.safetensors"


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


@contextmanager
def in_the_page_cache(top, step):
    """A committed save whose flush gets nowhere until the block ends."""

    def commit(peers):
        saving = start_save(peers, top, step, until=Until.WRITTEN)
        saving.settle()
        return saving

    disk = threading.Event()
    with syncs_after(lambda _: disk.wait(100)):
        saving = on_threads(2, commit)[0].result()
        try:
            assert not saving.flush.ended
            yield saving.save.path
        finally:
            disk.set()
            saving.flush.wait()


def broken(path):
    if path.suffix == ".safetensors":
        raise OSError(errno.EIO, os.strerror(errno.EIO))


def is_flushed(path):
    return (path / flushing.NOTE).read_bytes().endswith(b"done\n")


@pytest.fixture
def reboot(monkeypatch, tmp_path_factory):
    other = tmp_path_factory.mktemp("proc") / "boot_id"
    other.write_text("another-boot\n")
    return lambda: monkeypatch.setattr(flushing, "_BOOT_ID", other)


def test_a_save_loads_before_its_flush_which_syncs_everything_and_then_says_so(tmp_path):
    with in_the_page_cache(tmp_path, 1) as path:
        assert (loaded_step(tmp_path), is_flushed(path)) == (1, False)
    assert is_flushed(path)

    synced = []
    with syncs_after(synced.append):
        path = save(tmp_path, 2, ranks=2, until=Until.WRITTEN).path
    assert set(synced[:-1]) == {*path.iterdir(), path, path.parent, tmp_path, tmp_path / "latest"}
    assert synced[-1] == path / flushing.NOTE


def zeroed(path):
    path.write_bytes(bytes(path.stat().st_size))


def emptied(path):
    path.write_bytes(b"")


@pytest.mark.parametrize("note_is_lost", [False, True])
@pytest.mark.parametrize("loss", [zeroed, emptied, Path.unlink])
@pytest.mark.parametrize("name", [DATA, "manifest.json"])
def test_a_power_cut_in_the_flush_costs_that_save_alone(
    tmp_path, reboot, caplog, name, loss, note_is_lost
):
    save(tmp_path, 1)
    with in_the_page_cache(tmp_path, 2) as path:
        loss(path / name)
        if note_is_lost:
            emptied(path / flushing.NOTE)
        reboot()
        assert [each.status for each in checkpoint.saves(tmp_path)] == ["interrupted", "complete"]
        assert loaded_step(tmp_path) == 1
        assert f"{path} is passed over" in caplog.text
        note = (path / flushing.NOTE).read_bytes()
    (path / flushing.NOTE).write_bytes(note)  # A flush doesn't outlive its machine.
    save(tmp_path, 3)
    assert tags(tmp_path) == ["global_step1", "global_step3"]


def test_a_save_that_came_through_a_power_cut_is_checked_once(tmp_path, reboot, monkeypatch):
    with in_the_page_cache(tmp_path, 2) as path:
        reboot()
        with monkeypatch.context() as patch:
            patch.setattr(files, "sync", os.fsync)
            assert loaded_step(tmp_path) == 2
        assert is_flushed(path)


@pytest.mark.parametrize("case", ["same boot", "a copy", "flushed"])
def test_damage_that_no_power_cut_explains_is_an_error(tmp_path, reboot, case):
    def refuses(top):
        flip_bit(next(top.glob(f"global_step2/*/{DATA}")), 8 * files.PAGE + 1)
        with pytest.raises(CheckpointError, match="doesn't match its checksum"):
            checkpoint.verify(top)

    save(tmp_path / "run", 1)
    with in_the_page_cache(tmp_path / "run", 2):
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        if case == "same boot":
            return refuses(tmp_path / "run")
    reboot()
    return refuses(tmp_path / ("copy" if case == "a copy" else "run"))


def test_a_save_may_be_moved_or_deleted_during_its_flush(tmp_path):
    with in_the_page_cache(tmp_path / "run", 1) as path:
        (tmp_path / "run").rename(tmp_path / "moved")
    assert loaded_step(tmp_path / "moved") == 1
    assert is_flushed(tmp_path / "moved" / path.relative_to(tmp_path / "run"))
    with in_the_page_cache(tmp_path / "run", 1):
        shutil.rmtree(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_nearest_mount_decides_whether_a_flush_may_follow(tmp_path, monkeypatch):
    kinds = {"/": "ext4", tmp_path / "nfs": "nfs4", tmp_path / "nfs/local": "xfs"}
    mounts = [SimpleNamespace(mountpoint=str(at), fstype=kind) for at, kind in kinds.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    (tmp_path / "link").symlink_to(tmp_path / "nfs")
    names = ["nfs-not", "nfs", "link", "nfs/local"]
    follows = [flushing.can_follow(tmp_path / name / "save") for name in names]
    assert follows == [True, False, False, True]


def test_which_saves_wait_for_the_disk(ranks, tmp_path):
    def run():
        def waits(engine, tag, **options):
            path = engine.save_checkpoint(tmp_path / "run", tag, **options)
            return not (path / flushing.NOTE).exists()

        with syncs_after(lambda _: None):
            engine, on_nvme = JOB.start(2), placed(JOB, "nvme", tmp_path).start(3)
            found = {
                "plain": waits(engine, "a"),
                "replacing": waits(engine, "a"),
                "asked": waits(engine, "b", wait="disk"),
                "short of memory": waits(on_nvme, "c"),
            }
            engine.destroy(), on_nvme.destroy()
        return found, error_of(lambda: JOB.start(0).save_checkpoint(tmp_path, wait="yes"))

    found, message = ranks(1, run)[0]
    assert found == {"plain": False, "replacing": True, "asked": True, "short of memory": True}
    assert message == "CheckpointError: wait must be True, False or 'disk', not 'yes'."


@pytest.mark.parametrize("call", ["step", "save"])
def test_a_failed_flush_is_raised_once_on_every_rank(ranks, tmp_path, call):
    def run():
        engine = JOB.start(2)
        with syncs_after(broken):
            engine.save_checkpoint(tmp_path, "first")
            for flush in engine.saver._flushes:
                error_of(flush.wait)
        again = {
            "step": lambda: JOB.advance(engine, 2),
            "save": lambda: engine.save_checkpoint(tmp_path, "second"),
        }[call]
        message = error_of(again)
        again()
        engine.destroy()
        return message

    for message in ranks(2, run):
        assert "save-000001 didn't reach the disk: Input/output error" in message


def test_destroy_waits_for_the_flush_and_raises_its_failure(ranks, tmp_path):
    def run():
        engines = JOB.start(2), JOB.start(2)
        with syncs_after(lambda _: time.sleep(0.02)):
            path = engines[0].save_checkpoint(tmp_path, "slow")
            engines[0].destroy()
            assert is_flushed(path)
        with syncs_after(broken):
            engines[1].save_checkpoint(tmp_path, "lost")
            return error_of(engines[1].destroy)

    assert "didn't reach the disk" in ranks(1, run)[0]
