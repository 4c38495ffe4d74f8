"""A rank that is always slow is named, and nothing else is."""

import os
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from mylib import events
from mylib.comm import current_topology
from mylib.comm.heartbeat import Heartbeat
from mylib.comm.machines import Machines
from mylib.display import readout
from mylib.engine import stragglers
from mylib.launcher.progress import Progress
from tests.runner import training
from tests.storage.jobs import with_warnings


@pytest.fixture
def found():
    events.subscribe((seen := []).append)
    yield seen
    events.unsubscribe(seen.append)


def observe(work):
    """`work` has the seconds for which each rank computes, by step. A machine has 8 ranks."""
    size = work.shape[1]
    machines = Machines(tuple(tuple(range(first, first + 8)) for first in range(0, size, 8)))
    world = SimpleNamespace(rank=0, size=size, machines=machines, heartbeat=Heartbeat(machines))
    watcher, steps = stragglers.Stragglers(world), work.max(axis=1, keepdims=True)
    for waited, (seconds,) in zip(np.cumsum(steps - work, axis=0), steps, strict=True):
        watcher.observe(waited, seconds)


def noisy(steps, ranks, spread):
    return np.random.default_rng(0).lognormal(0, spread, (steps, ranks))


@pytest.mark.parametrize("spread", [0.02, 0.5])
def test_noise_and_slow_spells_raise_no_alarm(found, spread):
    work = noisy(500, 4096, spread)
    work[::10, 0] += 30  # As when rank 0 writes a save.
    work[100:108, 5] *= 3
    observe(work)
    assert found == []


def test_a_slow_machine_of_two_is_named_once_and_cleared(found):
    work = noisy(200, 16, 0.02)
    work[:100, 8:] *= 1.5
    observe(work)
    assert [event.slow for event in found] == [tuple(range(8, 16)), ()]
    assert "ranks 8, 9, 10, 11, 12, 13, 14, 15 on machine 1" in found[0].message


def test_a_real_slow_rank_reaches_the_log_and_the_dashboard(ranks):
    def run():
        rank = int(os.environ["RANK"])
        os.environ["MYLIB_MACHINE"] = str(rank)
        stragglers._WINDOW_SECONDS = 0
        events.subscribe((seen := []).append)
        for pause in (0.1, 0.5, 2.0):  # On a busy host, a short one is lost in the noise.
            train = partial(training.train, 17, lambda _, pause=pause: time.sleep(pause * rank))
            _, said = with_warnings(train)
            named = [event for event in seen if isinstance(event, events.Straggling)]
            if any(current_topology().world.exchange("the verdict", b"named" if named else b"")):
                break
        return named, said

    ([event], said), _ = ranks(2, run, fresh=True)
    assert event.slow == (1,)
    assert f"rank 1 on machine 1 ({os.uname().nodename})" in event.message
    assert event.message in said
    progress = Progress(range(2))
    progress.record([event])
    assert "Slow at nearly every step: rank 1" in readout.alerts(progress.snapshot())
    assert readout.ranks(progress.snapshot()).count("Slow") == 1
