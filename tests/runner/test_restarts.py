"""A restart on fewer or more ranks keeps the global batch, the samples and the MLflow run."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from mylib.config.batches import Batch, split_batch
from mylib.launcher.spark import _most_usable_ranks
from tests.cases import first_are_quick
from tests.engine.harness import error_of
from tests.ranks import free_port
from tests.runner import elastic
from tests.runner.jobs import eventually

LOSS = "train/loss"
MICRO, ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def saving(folder, every=2, **keys):
    return {"checkpoint": {"dir": str(folder / "saves"), "every_steps": every}, **keys}


@pytest.mark.parametrize(
    ("given", "ranks", "sequence_size", "expected"),
    [
        ((None, 4, 1), 2, 1, (4, 6)),
        ((None, 4, 1), 8, 1, (3, 2)),
        ((None, 4, 1), 24, 1, (2, 1)),
        ((None, 4, 1), 8, 2, (4, 3)),
        ((48, None, 4), 8, 1, (1, 6)),
    ],
)
def test_the_micro_batch_never_grows(given, ranks, sequence_size, expected):
    assert split_batch(48, Batch(*given), ranks, sequence_size) == (48, *expected)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 6),
        ({"train_batch_size": 20, "sequence_parallel_size": 2}, 4),
        ({"zero_optimization": {"shard_ranks": 4}}, 4),
        ({"zero_optimization": {"shard_ranks": "machine"}}, 6),
        ({"zero_optimization": {"shard_ranks": 8}}, 6),
        ({"zero_optimization": {"zero_hpz_partition_size": 4}}, 4),
        ({"zero_optimization": {"shard_ranks": 2, "zero_hpz_partition_size": 1}}, 6),
        ({"sequence_parallel_size": 8}, 7),
    ],
)
def test_spark_restarts_on_the_most_ranks_that_the_config_can_use(keys, expected):
    assert _most_usable_ranks(range(7, 0, -1), {"train_batch_size": 24} | keys) == expected


@pytest.mark.parametrize(
    ("sizes", "counts"),
    first_are_quick(
        2,
        [
            ({MICRO: 4}, (2, 1, 2)),
            ({MICRO: 8, ACCUMULATION: "auto", "train_batch_size": 8}, (1, 2, 1)),
            ({MICRO: 2, ACCUMULATION: 2}, (2, 4, 1)),
            ({MICRO: 4, ACCUMULATION: 1, "train_batch_size": 8}, (2, 1, 4)),
            ({MICRO: "auto", "train_batch_size": 8}, (2, 1, 4)),
        ],
    ),
)
def test_each_start_takes_the_same_batches(ranks, tmp_path, monkeypatch, sizes, counts):
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    for count, steps in zip(counts, (3, 7, 11), strict=True):
        weights = ranks(count, elastic.train, steps, saving(tmp_path, **sizes))[0]
        elastic.assert_matches_plain_torch(weights, steps)


@pytest.mark.parametrize("resume", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_the_batch_is_kept_before_the_first_save_too(ranks, tmp_path, monkeypatch, resume):
    config = saving(tmp_path)
    config["checkpoint"]["resume"] = resume
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    ranks(2, elastic.train, 1, config)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    elastic.assert_matches_plain_torch(ranks(1, elastic.train, 3, config)[0], 3)


def samples_in_a_step(steps, config):
    seen = set()
    elastic.train(steps, config, lambda engine: seen.add(engine.train_batch_size()))
    return seen


@pytest.mark.parametrize("variable", ["TORCHELASTIC_RUN_ID", "MYLIB_JOB_ID"])
def test_nor_is_it_taken_from_another_job(ranks, tmp_path, monkeypatch, variable):
    config = saving(tmp_path, **{MICRO: 4})
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    monkeypatch.setenv(variable, "monday")
    assert ranks(2, samples_in_a_step, 1, config) == [{8}, {8}]
    # This job's first start failed before `initialize`.
    monkeypatch.setenv(variable, "tuesday")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert ranks(1, samples_in_a_step, 1, config) == [{4}]


@pytest.mark.parametrize("resume", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_a_new_run_never_takes_the_batch_of_an_earlier_job(ranks, tmp_path, monkeypatch, resume):
    config = saving(tmp_path, **{MICRO: 4})
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    assert ranks(2, samples_in_a_step, 1, config) == [{8}, {8}]
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "0")
    new_run = config | {"checkpoint": config["checkpoint"] | {"resume": resume}}
    assert ranks(1, samples_in_a_step, 2, new_run) == [{4}]
    assert ranks(1, samples_in_a_step, 3, config) == [{4}]


def test_ranks_that_cant_share_the_batch_are_refused_unless_it_is_changed(
    ranks, tmp_path, monkeypatch
):
    def samples_in_a_step(**sizes):
        seen = []
        elastic.train(3, saving(tmp_path, **sizes), lambda e: seen.append(e.train_batch_size()))
        return seen

    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    ranks(1, elastic.train, 2, saving(tmp_path, **{MICRO: 3}))
    for error in ranks(2, error_of, lambda: samples_in_a_step(**{MICRO: 3})):
        assert "global batch is 3 samples, which 2 ranks can't share equally" in error
        assert "numbers of ranks: 1, 3." in error
    assert ranks(2, samples_in_a_step, **{MICRO: 3, "train_batch_size": 6}) == [[6], [6]]


class Agents:
    """Real torchrun agents, with one rank each. The first holds the rendezvous."""

    def __init__(self, steps, config, **variables):
        self._port, self._script = free_port(), [elastic.__file__, str(steps), json.dumps(config)]
        root = str(Path(__file__).parents[2])
        self._variables = os.environ | {"PYTHONPATH": root, "OMP_NUM_THREADS": "1", **variables}
        self._lost = []
        self.started = []

    def start(self, nodes="1:2", ranks=1):
        timing = "last_call_timeout=6,keep_alive_interval=2,keep_alive_max_attempt=3"
        flags = {
            "nnodes": nodes,
            "nproc-per-node": ranks,
            "max-restarts": 3,
            "monitor-interval": 0.5,
            "rdzv-backend": "c10d",
            "rdzv-endpoint": f"127.0.0.1:{self._port}",
            "rdzv-conf": f"is_host={int(not self.started)},{timing}",
            "local-addr": "127.0.0.1",
        }
        words = [f"--{name}={value}" for name, value in flags.items()]
        with Path(f"agent-{len(self.started)}.log").open("w") as log:
            command = [sys.executable, "-m", "torch.distributed.run", *words, *self._script]
            self.started.append(psutil.Popen(command, env=self._variables, stderr=log))
        return self.started[-1]

    def lose(self, agent, how):
        self._lost += (processes := [agent, *agent.children(recursive=True)])
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(how)

    def close(self):
        for agent in self.started:
            if agent.poll() is None:
                self.lose(agent, signal.SIGKILL)
        for process in self._lost:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def held_at(step, ranks):
    """Waits until every rank is held after that step. Gives the file that holds them."""
    eventually(lambda: len(list(Path().glob(f"hold-{step}-{ranks}.rank-*"))) == ranks, 300)
    return Path(f"hold-{step}-{ranks}")


def assert_one_whole_run(uri, steps):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    [run] = client.search_runs(["0"])
    points = sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, LOSS))
    assert [step for step, _ in points] == list(range(1, steps + 1))
    assert [loss for _, loss in points] == pytest.approx(elastic.plain_torch(steps)[1], rel=1e-4)
    assert run.info.status == "FINISHED"


@pytest.fixture
def uri(tmp_path, monkeypatch):
    monkeypatch.delenv("MYLIB_TRACKING")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return (tmp_path / "runs").as_uri()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_torchrun_goes_on_without_a_frozen_machine_and_then_with_a_new_one(tmp_path, uri):
    config = saving(tmp_path, every=3, mlflow={"tracking_uri": uri})
    own_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "MYLIB_MACHINE_TIMEOUT": "3"}
    agents = Agents(12, config, **own_store)
    for name in ("hold-5-2", "hold-8-1"):
        Path(name).touch()
    try:
        first, second = agents.start(), agents.start()
        hold = held_at(5, 2)
        agents.lose(second, signal.SIGSTOP)
        hold.unlink()
        hold = held_at(8, 1)
        third = agents.start()
        # The agent sends SIGTERM to make room for the new machine, and the next step saves.
        eventually(lambda: Path("agent-0.log").read_text().count("closing signal SIGTERM"), 300)
        hold.unlink()
        assert [first.wait(300), third.wait(300)] == [0, 0]
    finally:
        agents.close()

    said = Path("agent-0.log").read_text()
    assert "PeerError: Lost machine 1" in said
    assert "Resumed from step 3" in said
    assert "Resumed from step 9" in said
    elastic.assert_matches_plain_torch(torch.load("weights.pt"), 12)
    assert_one_whole_run(uri, 12)


@pytest.mark.thorough
def test_a_restart_doesnt_meet_dead_ranks_in_the_store_of_torchruns_agent(tmp_path):
    agents = Agents(4, saving(tmp_path))
    Path("hold-3-2").touch()
    try:
        agent = agents.start(nodes="1", ranks=2)
        hold = held_at(3, 2)
        agent.children()[0].kill()
        hold.unlink()
        assert agent.wait(200) == 0
    finally:
        agents.close()
    assert "Resumed from step 2" in Path("agent-0.log").read_text()
    elastic.assert_matches_plain_torch(torch.load("weights.pt"), 4)
