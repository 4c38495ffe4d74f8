"""A plain save returns before the disk has it. What a kill, a power cut or a bad disk does then."""

import errno
import os
import shutil
import threading
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from mylib import CheckpointError, checkpoint
from mylib.checkpoint import files, flushing
from mylib.checkpoint.together import Until
from tests.engine.harness import error_of
from tests.storage.disks import cut_power, is_flushed, is_in_a_flush, syncs_after
from tests.storage.jobs import JOB
from tests.storage.samples import flip_bit, loaded_step, on_threads, save, start_save, tags

DATA = "rank-1-0000.safetensors"


@contextmanager
def in_the_page_cache(top, step):
    """A committed save whose flush gets nowhere until the block ends."""

    def commit(peers):
        saving = start_save(peers, top, step, until=Until.WRITTEN)
        saving.settle()
        return saving

    def stall(_path):
        if is_in_a_flush():
            stalled.set()
            disk.wait(100)

    stalled, disk = threading.Event(), threading.Event()
    with syncs_after(stall):
        saving = on_threads(2, commit)[0].result()
        try:
            assert stalled.wait(100)  # Or the flush could meet a disk that the block swaps in.
            assert not saving.flush.ended
            yield saving.save.path
        finally:
            disk.set()
            saving.flush.wait()


def broken(path):
    if path.suffix == ".safetensors":
        raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.fixture
def reboot(monkeypatch, tmp_path_factory):
    other = tmp_path_factory.mktemp("proc") / "boot_id"
    other.write_text("another-boot\n")
    return lambda: monkeypatch.setattr(flushing, "_BOOT_ID", other)


def test_a_save_loads_before_its_flush_which_syncs_everything_and_then_says_so(tmp_path):
    with in_the_page_cache(tmp_path, 1) as path:
        assert (loaded_step(tmp_path), is_flushed(path)) == (1, False)
        before = {each: each.read_bytes() for each in path.iterdir()}
    assert is_flushed(path)
    assert {each: each.read_bytes() for each in path.iterdir()} == before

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


def test_a_torn_save_takes_no_place_among_the_kept_and_goes_in_its_turn(tmp_path):
    save(tmp_path, 1)
    cut_power(save(tmp_path, 2).path)
    for step, keep, left in [(3, None, [1, 2, 3]), (4, 3, [1, 2, 3, 4]), (5, 3, [3, 4, 5])]:
        save(tmp_path, step, keep=keep)
        assert tags(tmp_path) == [f"global_step{each}" for each in left]


@pytest.mark.parametrize("disk_fails", [False, True])
def test_nothing_is_pruned_until_the_saves_that_stay_are_on_the_disk(tmp_path, disk_fails):
    def break_the_second(path):
        if disk_fails and path.parent == second:
            broken(path)

    save(tmp_path, 1)
    warns = pytest.warns(UserWarning, match="No save was deleted") if disk_fails else nullcontext()
    with in_the_page_cache(tmp_path, 2) as second:
        with syncs_after(break_the_second), warns:
            save(tmp_path, 3, keep=2, latest=False)
        assert is_flushed(second) != disk_fails
        assert ("global_step1" in tags(tmp_path)) == disk_fails


def test_a_save_that_came_through_a_power_cut_is_checked_once(tmp_path, reboot):
    with in_the_page_cache(tmp_path, 2) as path:
        reboot()
        assert (loaded_step(tmp_path), is_flushed(path)) == (2, True)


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
        def waits(tag, **options):
            return not (engine.save_checkpoint(tmp_path, tag, **options) / flushing.NOTE).exists()

        with syncs_after(lambda _: None):
            engine = JOB.start(2)
            found = {"new": waits("a"), "replacing": waits("a"), "asked": waits("b", wait="disk")}
            engine.destroy()
        return found

    assert ranks(1, run) == [{"new": False, "replacing": True, "asked": True}]


def test_a_wait_that_is_wrong_or_differs_between_ranks_is_refused(ranks, tmp_path):
    def run():
        engine = JOB.start(0)
        waits = ["yes", [False, True][engine.group.rank], [True, "disk"][engine.group.rank]]
        return [error_of(partial(engine.save_checkpoint, tmp_path, wait=each)) for each in waits]

    for wrong, *differing in ranks(2, run):
        assert wrong == "CheckpointError: wait must be True, False or 'disk', not 'yes'."
        assert "same `wait`, but rank 0 gave False and rank 1 gave True" in differing[0]
        assert "rank 0 gave True and rank 1 gave 'disk'" in differing[1]
    assert not list(tmp_path.iterdir())


def test_flushes_do_not_pile_up_behind_a_slow_disk(ranks, tmp_path):
    def run():
        engine, paths, backlogs = JOB.start(0), [], []
        with pytest.MonkeyPatch.context() as patch, syncs_after(lambda _: time.sleep(0.03)):
            patch.setattr(flushing, "MOST_AT_ONCE", 2)
            for tag in range(5):
                paths.append(engine.save_checkpoint(tmp_path, tag))
                backlogs.append(sum(not is_flushed(path) for path in paths))
            engine.destroy()
        return max(backlogs)

    assert ranks(1, run)[0] <= 2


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
