"""A machine is killed or frozen, and every other rank must say which. Each is a pool's process."""

import ctypes
import os
import signal
import time

import pytest
import torch.distributed as dist

import mylib
from mylib.comm import heartbeat
from tests.cases import first_are_quick
from tests.runner import training
from tests.runner.jobs import eventually

KILLED, FROZEN = signal.SIGKILL, signal.SIGSTOP
HOW = {KILLED: "its processes are gone", FROZEN: "it hasn't answered for 2 s"}


def place(machines):
    rank = int(os.environ["RANK"])
    os.environ.update(MYLIB_MACHINE=str(machines[rank]), MYLIB_MACHINE_TIMEOUT="2")
    return rank


def last_words(folder, machines, lost, how, then):
    """Trains in a child, which may be killed or frozen. Gives what that said, and its exit code."""
    rank = place(machines)

    def before_step(engine):
        if engine.global_steps == 2:
            engine.group.exchange("the loss")
            if machines[rank] == lost:
                time.sleep(0.2)  # So that its neighbours too have left the exchange.
                os.kill(os.getpid(), how)
            then()

    said = folder / f"said-{rank}"
    if (child := os.fork()) == 0:
        with said.open("w") as file:
            os.dup2(file.fileno(), 2)
            heartbeat._TICKS_TO_END_PROCESS = 16
            try:
                training.train(4, before_step, zero_optimization={"stage": 3})
            except BaseException as error:
                print(f"{type(error).__name__}: {error}", file=file, flush=True)
        os._exit(0)
    if machines[rank] == lost:
        eventually(lambda: len(list(folder.glob("done-*"))) == len(machines) - machines.count(lost))
        os.kill(child, signal.SIGKILL)
        return None
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    (folder / f"done-{rank}").touch()
    return said.read_text(), code


@pytest.mark.parametrize(
    ("machines", "lost", "how", "named"),
    first_are_quick(
        2,
        [
            ([0, 1, 1], 0, FROZEN, "rank 0"),
            ([0, 1, 2], 2, KILLED, "rank 2"),
            ([0, 1, 1, 2, 2], 1, FROZEN, "ranks 1, 2"),
            ([0, 0, 1, 2], 0, KILLED, "ranks 0, 1"),
        ],
    ),
)
def test_every_other_rank_names_the_lost_machine(ranks, tmp_path, machines, lost, how, named):
    results = ranks(len(machines), last_words, tmp_path, machines, lost, how, int, fresh=True)
    survivors = [said for said, _ in filter(None, results)]
    assert len(survivors) == len(machines) - machines.count(lost)
    for said in survivors:
        assert f"Lost machine {lost} ({os.uname().nodename}), with {named}: {HOW[how]}" in said


@pytest.mark.thorough
def test_a_rank_in_a_collective_of_the_scripts_ends_its_process(ranks, tmp_path):
    (said, code), _ = ranks(2, last_words, tmp_path, [0, 1], 1, FROZEN, dist.barrier, fresh=True)
    assert code == 1
    assert "Lost machine 1" in said
    assert "Rank 0 is in a call that can't be interrupted" in said


@pytest.mark.thorough
def test_a_machine_that_holds_the_interpreters_lock_for_long_is_not_lost(ranks):
    def run():
        rank = place([0, 1])

        def pause(engine):
            if engine.global_steps == 1 and rank == 0:
                ctypes.PyDLL(None).sleep(4)

        return training.train(3, pause)

    training.assert_matches_plain_torch(ranks(2, run, fresh=True)[0], steps=3, ranks=2)


def test_a_bad_time_out_is_refused(ranks, monkeypatch):
    def run():
        with pytest.raises(mylib.ConfigError, match="MYLIB_MACHINE_TIMEOUT is 'soon'"):
            training.train(1)

    monkeypatch.setenv("MYLIB_MACHINE_TIMEOUT", "soon")
    ranks(1, run, fresh=True)
