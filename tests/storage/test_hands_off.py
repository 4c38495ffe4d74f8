"""The config's `checkpoint` block, requests, SIGTERM and SIGKILL."""

import itertools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from mylib import CheckpointError, checkpoint, events
from mylib.checkpoint import distributed
from mylib.engine.checkpointing import preemption, snapshot
from mylib.tracking import databricks
from mylib.tracking.destination import MlflowContext
from mylib.zero import access
from tests.cases import first_are_quick
from tests.engine.harness import Job, Stack, assert_same, error_of
from tests.ranks import RankFailure
from tests.runner.jobs import eventually
from tests.storage.disks import disturbed, full, stalled_until
from tests.storage.jobs import JOB, uninterrupted
from tests.storage.samples import tags


def saving_to(folder, **block):
    return JOB.but(config={"checkpoint": {"dir": str(folder), **block}})


def test_a_folder_in_databricks_workspace_is_named_once(ranks, tmp_path):
    def run(folder, saved_in=()):
        with (
            mock.patch.multiple(databricks, is_here=lambda: True, WORKSPACE=tmp_path / "Workspace"),
            mock.patch("mylib.tracking.job.MlflowContext.here", lambda: MlflowContext(tmp_path)),
            mock.patch("mylib.engine.checkpointing.checkpointer._log") as log,
        ):
            engine = saving_to(tmp_path / folder).start(1)
            for other in saved_in:
                engine.save_checkpoint(tmp_path / other)
            engine.destroy()
        return ["/Volumes/" in str(call) for call in log.warning.call_args_list]

    assert ranks(1, run, "Workspace/saves") == [[True]]
    assert ranks(1, run, "Volumes/saves", ["Workspace/a", "Workspace/b"]) == [[True]]
    assert ranks(1, run, "Volumes/saves", ["Volumes/a"]) == [[]]


@pytest.mark.parametrize("background", [False, True])
def test_a_run_saves_prunes_and_resumes_by_itself(ranks, transport, tmp_path, background):
    job = saving_to(tmp_path, every_steps=2, keep=2, background=background)

    def run(last):
        seen = []
        events.subscribe(seen.append)
        engine = job.start(3)
        job.advance(engine, last - engine.global_steps, first=engine.global_steps).destroy()
        events.unsubscribe(seen.append)
        seen = [each for each in seen if isinstance(each, events.Saved | events.Resumed)]
        return [(type(each).__name__, each.step) for each in seen], engine.full_state_dict()

    assert ranks(2, run, 5)[0][0] == [("Saved", 2), ("Saved", 4)]
    (seen, weights), (seen_by_1, _) = ranks(2, run, 7)
    assert (seen, seen_by_1) == ([("Resumed", 4), ("Saved", 6)], [("Resumed", 4)])
    assert tags(tmp_path) == ["global_step4", "global_step6"]
    assert_same(weights, ranks(2, JOB.but(steps=7).train, 3)[0], tolerance=0)


def test_resume_can_be_turned_off_but_not_for_a_restart(ranks, tmp_path):
    job = saving_to(tmp_path, every_steps=1, resume=False)

    def run():
        job.advance(job.start(0)).destroy()
        fresh = job.start(0)
        os.environ["MYLIB_RESUME"] = "1"
        restarted = job.start(0)
        fresh.destroy(), restarted.destroy()
        return fresh.global_steps, restarted.global_steps

    assert ranks(1, run) == [(0, 3)]


def test_one_ranks_clock_or_request_saves_all(ranks, tmp_path):
    job = saving_to(tmp_path, every_minutes=60)

    def run():
        engine = job.advance(job.start(2), 1)
        engine.checkpointer._saved_at -= 3601 * engine.group.rank
        job.advance(engine, 2)
        events.request(events.Request.SAVE if engine.group.rank else events.Request.NONE)
        job.advance(engine, 2).destroy()

    ranks(2, run)
    assert tags(tmp_path) == ["global_step2", "global_step4"]


def test_a_folder_that_can_not_be_written_is_refused_at_the_start(ranks, tmp_path):
    (tmp_path / "file").touch()
    (message,) = ranks(1, error_of, lambda: saving_to(tmp_path / "file" / "run").start(0))
    assert message.startswith(f"CheckpointError: {tmp_path}/file/run couldn't be written")


@pytest.mark.parametrize("by_hand", [False, True])
def test_training_goes_on_while_a_background_save_holds_the_earlier_step(ranks, tmp_path, by_hand):
    job = JOB if by_hand else saving_to(tmp_path, every_steps=3, background=True)

    def run():
        disk = threading.Event()
        with disturbed("rank", stalled_until(disk)):
            engine = job.advance(job.start(2), 3)
            if by_hand:
                engine.save_checkpoint(tmp_path, wait=False)
            weights = engine.full_state_dict()
            job.advance(engine, 2)
            assert checkpoint.newest(tmp_path) is None
            engine.group.exchange("the check")
            disk.set()
            engine.destroy()
        return weights

    weights = ranks(2, run)[0]
    torch.testing.assert_close(checkpoint.read_state_dict(tmp_path), dict(weights), atol=0, rtol=0)


def test_a_load_waits_for_the_save_that_the_caller_did_not(ranks, tmp_path):
    def run():
        engine, counts = JOB.advance(JOB.start(3), 2), [1, 2]
        path = engine.save_checkpoint(tmp_path, client_state={"counts": counts}, wait=False)
        counts.append(3)
        JOB.advance(engine, 1, first=2)
        assert engine.load_checkpoint(tmp_path) == (str(path), {"counts": [1, 2]})
        return engine.global_steps

    assert ranks(2, run) == [2, 2]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_background_failure_reaches_every_rank_at_a_step(ranks, tmp_path, by_hand):
    job = JOB if by_hand else saving_to(tmp_path, every_steps=1000, background=True)

    def run():
        engine = job.start(2)
        with disturbed("rank-1", full):
            if by_hand:
                engine.save_checkpoint(tmp_path, wait=False)
            else:
                events.request(events.Request.SAVE)
            with pytest.raises(CheckpointError, match=r"No space left.*On rank 1"):
                job.advance(engine, 999)
        engine.save_checkpoint(tmp_path)
        engine.destroy()

    ranks(2, run)
    assert [save.status for save in checkpoint.saves(tmp_path)] == ["complete"]


def test_sigterm_on_one_rank_saves_and_stops_all_at_the_next_boundary(ranks, tmp_path):
    job = saving_to(tmp_path, background=True).but(accumulation=2)

    def run():
        called = []
        signal.signal(signal.SIGTERM, lambda *_: called.append(tags(tmp_path)))
        engine = job.advance(job.start(3), 2)
        for _ in range(3 * engine.group.rank):
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(events.Stopped) as stop:
            job.advance(engine, first=2)
        return engine.micro_steps, getattr(stop.value, "code", None), called

    assert ranks(2, run, fresh=True) == [(6, None, []), (6, 143, [["global_step3"]])]
    assert checkpoint.verify(tmp_path).step == 3


@pytest.mark.parametrize("context", first_are_quick(1, ["fork", "spawn"]))
def test_sigterm_to_every_process_saves_though_the_step_needs_more_batches(
    ranks, tmp_path, context
):
    job = Job(Stack, accumulation=8, config=saving_to(tmp_path).config)

    def run():
        rank = (engine := job.start(2)).group.rank
        # torch ends a worker that takes 5 seconds to exit, as one may on a busy machine.
        torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 100
        loader = DataLoader(range(99), None, num_workers=1, multiprocessing_context=context)
        with pytest.raises(SystemExit) as stop:
            for micro in loader:
                engine.backward(job.loss(engine, rank, micro))
                engine.step()
                if micro == 8:
                    (worker,) = multiprocessing.active_children()
                    os.kill(worker.pid, signal.SIGTERM), signal.raise_signal(signal.SIGTERM)
        engine.destroy()
        worker.join(100)
        return stop.value.code, worker.exitcode

    assert ranks(2, run, fresh=True) == [(143, 0)] * 2
    expected = dict(job.but(steps=2).reference(2))
    torch.testing.assert_close(checkpoint.read_state_dict(tmp_path), expected, atol=2e-6, rtol=0)


def test_a_process_that_ends_in_the_middle_of_an_epoch_takes_its_workers_along(ranks, tmp_path):
    def train(kept):
        kept += [saving_to(tmp_path).start(0), iter(DataLoader(range(99), num_workers=1))]
        next(kept[1])

    def run():
        child = multiprocessing.get_context("fork").Process(target=train, args=([],))
        child.start(), child.join(100)
        child.kill()
        return child.exitcode

    assert ranks(1, run, fresh=True) == [0]


def test_a_trainers_own_save_at_a_stop_outlives_an_earlier_failure(ranks, tmp_path):
    def run():
        engine = JOB.advance(JOB.start(2), 1)
        with disturbed("rank", full):
            engine.save_checkpoint(tmp_path, wait=False)
            distributed._await_background_saves()
        engine.checkpointer.after_step(
            events.Request.STOP, lambda: engine.save_checkpoint(tmp_path)
        )

    ranks(1, run, fresh=True)
    assert checkpoint.verify(tmp_path).step == 1


def test_sigterm_still_saves_after_a_background_save_has_failed(ranks, tmp_path):
    def run():
        engine = saving_to(tmp_path).start(2)
        with disturbed("rank", full):
            engine.save_checkpoint(wait=False)
            distributed._await_background_saves()
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit) as stop:
            JOB.advance(engine, 1)
        return stop.value.code

    assert ranks(1, run, fresh=True) == [143]
    assert checkpoint.verify(tmp_path).step == 1


def test_no_rank_waits_for_a_background_save_whose_folder_has_gone(ranks, tmp_path):
    def run():
        gone, engine = threading.Event(), JOB.start(2)
        with disturbed("rank-1", stalled_until(gone)):
            path = engine.save_checkpoint(tmp_path, wait=False)
            if engine.group.rank == 1:
                eventually((path / "rank-0.done").exists)
                shutil.rmtree(path)
                gone.set()
            with pytest.raises(CheckpointError) as failure:
                engine.destroy()
        return str(failure.value)

    first, second = ranks(2, run)
    assert "Rank 1 didn't finish its part" in first
    assert "its folder is gone" in second


def test_sigterm_saves_each_of_two_engines(ranks, tmp_path):
    def run():
        engines = [saving_to(tmp_path / name).start(0) for name in "ab"]
        signal.raise_signal(signal.SIGTERM)
        JOB.advance(engines[0], 1)
        with pytest.raises(SystemExit):
            JOB.advance(engines[1], 1)

    ranks(1, run, fresh=True)
    assert tags(tmp_path / "a") == tags(tmp_path / "b") == ["global_step1"]


@pytest.mark.parametrize("case", ["idle", "destroyed"])
def test_sigterm_still_ends_a_process_that_takes_no_more_steps(ranks, tmp_path, case):
    def run():
        preemption._GRACE_SECONDS = 0.1 if case == "idle" else 1000
        engine = saving_to(tmp_path).start(0)
        child = multiprocessing.get_context("fork").Process(
            target=signal.raise_signal, args=[signal.SIGTERM]
        )
        child.start(), child.join()
        assert child.exitcode == -signal.SIGTERM
        signal.raise_signal(signal.SIGTERM)
        if case == "destroyed":
            engine.destroy()
        time.sleep(100)

    with pytest.raises(RankFailure, match="the process died"):
        ranks(1, run, fresh=True)


def kill_at_random_moments(ranks, folder, rounds):
    """Each round resumes, saves on every step, and is killed. Returns how many died mid-save."""
    rng, interrupted = random.Random(0), 0

    def job_for(background, **block):
        return saving_to(folder / "run", keep=1, background=background, **block)

    def train(victim, delay, background, tag):
        snapshot.file_bytes_for = lambda *_: 2000
        job = job_for(background, **({} if tag else {"every_steps": 1}))
        engine = job.start(2)
        events.subscribe(
            lambda event: (
                isinstance(event, events.Saved) and (folder / f"{event.step}.saved").touch()
            )
        )
        if engine.group.rank == victim:
            subprocess.Popen(["sh", "-c", f"sleep {delay:.4f}; kill -9 {os.getpid()}"])
        while True:
            job.advance(engine, 1, first=engine.global_steps)
            if tag == "same":
                engine.save_checkpoint(tag=tag)
            elif tag == "new":
                engine.save_checkpoint(tag=f"new-{engine.global_steps}")

    def check(step):
        straight = uninterrupted(folder)
        JOB.advance(straight, step - straight.global_steps, first=straight.global_steps)
        engine = JOB.start(2)
        engine.load_checkpoint(folder / "run")
        pieces = [
            access.pieces_to_read(each.state, each.state.saved_keys) for each in (engine, straight)
        ]
        assert all(torch.equal(a.tensor, b.tensor) for a, b in zip(*pieces, strict=True))
        assert (engine.global_steps, engine.get_lr()) == (step, straight.get_lr())

    ranks(2, lambda: JOB.start(2).save_checkpoint(folder / "run"))
    for tag in itertools.islice(itertools.cycle([None, "same", "new"]), rounds):
        plan = rng.randrange(2), rng.uniform(0, 0.3), rng.random() < 0.5, tag
        with pytest.raises(RankFailure, match=r"the process died|PeerError"):
            ranks(2, train, *plan, fresh=True)
        interrupted += any(
            save.status == "interrupted" for save in checkpoint.saves(folder / "run")
        )
        step = checkpoint.verify(folder / "run").step
        assert step >= max((int(path.stem) for path in folder.glob("*.saved")), default=0)
        ranks(2, check, step)
    return interrupted


def test_a_few_real_kills(ranks, tmp_path):
    kill_at_random_moments(ranks, tmp_path, 4)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_hundred_real_kills(ranks, tmp_path):
    interrupted = kill_at_random_moments(ranks, tmp_path, 100)
    print(f"{interrupted} kills left an interrupted save")
    assert interrupted >= 10
