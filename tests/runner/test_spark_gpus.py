"""What the Spark backend makes of a cluster's settings. test_machines.py has a real Spark."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import mylib
from mylib.launcher import spark

TASK, EXECUTOR = "spark.task.resource.gpu.amount", "spark.executor.resource.gpu.amount"


@pytest.fixture
def cluster(monkeypatch):
    """Makes a session with two executors and these settings the active one."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # The driver's, which excuses nothing.

    def activate(settings, version="4.0.0"):
        session = mock.Mock(conf={"spark.driver.host": "127.0.0.1"} | settings)
        session.sparkContext._jsc.sc().statusTracker().getExecutorInfos.return_value = range(3)
        monkeypatch.setattr(spark, "_active_session", lambda: session)
        monkeypatch.setitem(sys.modules, "pyspark", SimpleNamespace(__version__=version))

    return activate


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({EXECUTOR: "4"}, "is unset, so Spark would give the ranks none"),
        ({EXECUTOR: "4", TASK: "0"}, "is 0, so"),
        ({EXECUTOR: "1", TASK: "0.25"}, "is 0.25, so"),
        ({TASK: "0.1"}, "is 0.1, so"),
        ({EXECUTOR: "4", TASK: "2"}, "pyspark 4.0.0 starts one rank for each task"),
    ],
)
def test_settings_that_would_leave_the_gpus_idle_or_hang_are_refused(cluster, settings, words):
    cluster(settings)
    with pytest.raises(mylib.MylibError, match=f"{words}.*Set {TASK} to 1"):
        mylib.launch(print, backend="spark")


def test_there_is_a_rank_for_each_gpu_that_tasks_can_have(cluster):
    def count(settings, version="4.0.0"):
        cluster(settings, version)
        return len(spark.Spark(None).ranks)

    assert count({}) == 2
    assert count({EXECUTOR: "4", TASK: "1"}) == 8
    assert count({EXECUTOR: "5", TASK: "2"}, "4.2.0") == 8
    with pytest.raises(mylib.MylibError, match=r"nproc is 3.*Give a multiple"):
        spark.Spark(3)
    assert count({EXECUTOR: "4", "spark.executorEnv.CUDA_VISIBLE_DEVICES": ""}) == 2


def test_an_executor_refuses_to_pass_over_gpus_that_spark_doesnt_know(cluster, monkeypatch):
    class Distributor:
        """Does here what TorchDistributor does on an executor when it is to use no GPU."""

        def __init__(self, count, local_mode, use_gpu):
            assert not use_gpu

        def run(self, fn, *args):
            with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", RANK="0", LOCAL_RANK="0"):
                fn(*args)

    cluster({})
    module = SimpleNamespace(TorchDistributor=Distributor)
    monkeypatch.setitem(sys.modules, "pyspark.ml.torch.distributor", module)
    monkeypatch.setattr(
        mylib.environment, "usable_gpus", lambda: 0 if "CUDA_VISIBLE_DEVICES" in os.environ else 2
    )
    with pytest.raises(
        mylib.RunFailed, match="Rank 0's machine has 2 GPUs, but Spark gave it none"
    ):
        mylib.launch(print, nproc=1, backend="spark")


# What TorchDistributor starts for a rank, on a machine of that name with 8 cores.
_TASK = """
import json, socket, sys
from mylib.launcher import spark
socket.gethostname, spark.usable_cores = lambda: sys.argv[1], lambda: 8
spark._supervise_one_rank(*json.loads(sys.argv[2]))
"""


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["0 2 4", "0 1 8", "1 2 4"]),
        ({TASK: "1", "spark.executorEnv.OMP_NUM_THREADS": "3"}, ["0 2 3", "0 1 3", "0 2 3"]),
    ],
)
def test_the_ranks_of_a_machine_share_it(cluster, monkeypatch, settings, expected):
    class Distributor:
        def __init__(self, count, local_mode, use_gpu):
            self.alone = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
            self.alone |= {"WORLD_SIZE": str(count), "CUDA_VISIBLE_DEVICES": "5" * use_gpu}

        def run(self, fn, *args):
            tasks = [
                subprocess.Popen(
                    [sys.executable, "-c", _TASK, machine, json.dumps(args)],
                    env=os.environ | self.alone | {"RANK": str(rank), "GROUP_RANK": str(rank)},
                )
                for rank, machine in enumerate(["first", "second", "first"])
            ]
            assert [task.wait() for task in tasks] == [0, 0, 0]

    def say():
        print(*map(os.environ.get, ["LOCAL_RANK", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS"]))
        print(os.environ["MYLIB_MACHINE"])

    cluster(settings)
    module = SimpleNamespace(TorchDistributor=Distributor)
    monkeypatch.setitem(sys.modules, "pyspark.ml.torch.distributor", module)
    job = mylib.launch(say, nproc=3, backend="spark")
    shares, machines = zip(*(rank.log for rank in job.snapshot().ranks), strict=True)
    assert list(shares) == expected
    assert machines[0] == machines[2] != machines[1]
