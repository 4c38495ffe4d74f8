"""More than one machine: Spark executors, and network namespaces joined by a virtual cable."""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import mylib
from tests.runner.jobs import eventually, is_gone

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
# These JVMs are too short-lived to gain from the optimizing compiler or from parallel collection.
LEAN_JAVA = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
ADDRESSES = ("10.213.0.1", "10.213.0.2")
SCRIPT = """
import sys, torch
from tests.runner import training

if weights := training.train(3, mlflow={"tracking_uri": sys.argv[-1]}):
    torch.save(dict(weights), "weights.pt")
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def new_run(store, monkeypatch):
    """Gives the one run that the test has added to the store."""
    from mlflow import MlflowClient

    monkeypatch.delenv("MYLIB_TRACKING")
    client = MlflowClient(store)
    old = {run.info.run_id for run in client.search_runs(["0"])}

    def only_one():
        [run] = [run for run in client.search_runs(["0"]) if run.info.run_id not in old]
        return run, [m.step for m in client.get_metric_history(run.info.run_id, "train/loss")]

    return only_one


@pytest.fixture(scope="module")
def spark():
    from pyspark.sql import SparkSession

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("JAVA_TOOL_OPTIONS", LEAN_JAVA)
        session = (
            SparkSession.builder.master("local-cluster[2,1,1024]")
            .config("spark.driver.host", "127.0.0.1")
            .config("spark.ui.enabled", "false")
            .config("spark.executorEnv.PYTHONPATH", str(ROOT))
            .getOrCreate()
        )
    wait_for_two_executors(session)
    yield session
    session.stop()


def wait_for_two_executors(session):
    with_driver = session.sparkContext._jsc.sc().statusTracker().getExecutorInfos
    eventually(lambda: len(with_driver()) == 3, 400, pause=0.5)  # Each question costs the JVM.


def test_spark_gives_the_same_result_events_and_single_run(spark, store, new_run, monkeypatch):
    from tests.runner import training

    Path("beside.py").write_text("def steps():\n    return 3")
    monkeypatch.syspath_prepend(Path.cwd())
    import beside

    def train():
        print("rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"])
        print("local", os.environ["LOCAL_RANK"], "of", os.environ["LOCAL_WORLD_SIZE"])
        assert mylib.comm.current_topology().machines.ranks == ((0, 1),)
        return training.train(beside.steps(), mlflow={"tracking_uri": store})

    job = mylib.launch(train, backend="spark")

    training.assert_matches_plain_torch(job.result(), steps=3, ranks=2)
    assert [step for step, _ in job.metrics["train/loss"]] == [1, 2, 3]
    assert all(f"rank {rank.rank} of 2" in rank.log for rank in job.snapshot().ranks)
    assert all(f"local {rank.rank} of 2" in rank.log for rank in job.snapshot().ranks)
    run, steps = new_run()
    assert (run.info.run_id, run.info.status, steps) == (job.mlflow_run_id, "FINISHED", [1, 2, 3])


def test_a_spark_table_gives_the_rows_to_fine_tune_on(spark, tmp_path):
    from mylib.finetuning.data import read

    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "NA"}]
    table = spark.sql(
        "SELECT array(struct('user' AS role, 'Hi' AS content), "
        "struct('assistant' AS role, 'NA' AS content)) AS Messages"
    )
    assert [row.messages for row in read(table, folder=tmp_path)] == [chat]


def test_a_failure_on_an_executor_names_its_rank_and_ends_the_other(spark):
    def train():
        import time

        return 1 / 0 if os.environ["RANK"] == "1" else time.sleep(600)

    job = mylib.launch(train, nproc=2, backend="spark", wait=False)
    with pytest.raises(mylib.RunFailed, match="Rank 1 failed: ZeroDivisionError"):
        job.result()
    eventually(lambda: all(is_gone(rank.pid) for rank in job.snapshot().ranks if rank.pid))
    eventually(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_spark_goes_on_after_the_loss_of_an_executor(spark, store, new_run, tmp_path, how):
    """Spark replaces an executor that was killed. It keeps a frozen one, which is left out."""
    from tests.runner import elastic

    config = {
        "checkpoint": {"dir": str(tmp_path / "saves"), "every_steps": 3, "max_restarts": 1},
        "mlflow": {"tracking_uri": store},
    }

    def train():
        os.environ.update(MYLIB_MACHINE=os.environ["RANK"], MYLIB_MACHINE_TIMEOUT="3")
        return elastic.train(8, config, lambda engine: elastic.wait_if_told(tmp_path, engine))

    wait_for_two_executors(spark)
    (hold := tmp_path / "hold-5-2").touch()
    job = mylib.launch(train, backend="spark", wait=False)
    eventually(lambda: len(list(tmp_path.glob("hold-5-2.*"))) == 2, 400)
    rank = psutil.Process(job.snapshot().ranks[0].pid)
    executor = next(each for each in rank.parents() if each.name() == "java")
    lost = [executor, *executor.children(recursive=True)]
    try:
        for process in lost:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(how)
        hold.unlink()
        elastic.assert_matches_plain_torch(job.result(400), 8)
    finally:
        for process in lost:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    [notice] = [each for each in job.snapshot().notices if each.startswith("Restart 1")]
    assert os.uname().nodename in notice
    assert how == signal.SIGKILL or "on 1 rank(s) in place of 2" in notice
    run, steps = new_run()
    assert (run.info.status, steps) == ("FINISHED", list(range(1, 9)))


@pytest.fixture
def machines():
    names = [f"mylib-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def without_an_interface():
    return {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}


def test_the_master_finds_its_interface_though_its_own_name_means_loopback(machines):
    """As on Debian, whose hosts file does that. "127.1" stands for such a name."""
    code = "from tests.runner import training; training.train(1)"
    shared = without_an_interface() | {"PYTHONPATH": str(ROOT), "MYLIB_TRACKING": "off"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_PORT": "29500"}
    nodes = [
        subprocess.Popen(
            ["ip", "netns", "exec", name, sys.executable, "-c", code],
            env=shared | {"RANK": str(rank), "MASTER_ADDR": ADDRESSES[0] if rank else "127.1"},
        )
        for rank, name in enumerate(machines)
    ]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()


@pytest.mark.parametrize(
    "launcher", ["torch.distributed.run --nnodes=2", "mylib run --nproc=1 --num_nodes=2"]
)
def test_two_networks_dont_share_memory_and_make_one_run(machines, store, new_run, launcher):
    """The namespaces have one host name, one boot id and one /dev/shm, as containers may."""
    import torch

    from tests.runner import training

    Path("train.py").write_text(SCRIPT)
    variables = without_an_interface() | {"PYTHONPATH": str(ROOT)}
    nodes = [
        subprocess.Popen(
            [
                *("ip", "netns", "exec", name, sys.executable, "-m", *launcher.split()),
                *(f"--node_rank={rank}", f"--master_addr={ADDRESSES[0]}", "train.py", store),
            ],
            env=variables,
        )
        for rank, name in enumerate(machines)
    ]
    try:
        assert [node.wait(600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()

    training.assert_matches_plain_torch(torch.load("weights.pt"), steps=3, ranks=2)
    run, steps = new_run()
    assert (run.info.status, steps) == ("FINISHED", [1, 2, 3])
    assert run.data.tags["mylib.transport"] == "torch.distributed (gloo)"
