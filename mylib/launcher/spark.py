"""Runs the supervisors on a Spark cluster's executors, through TorchDistributor."""

import math
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from packaging.version import Version

from mylib import environment
from mylib.errors import MylibError
from mylib.launcher import wire
from mylib.launcher.hub import LauncherError
from mylib.launcher.supervisor import supervise
from mylib.processes import usable_cores

_GPUS_A_TASK = "spark.task.resource.gpu.amount"
_GPUS_AN_EXECUTOR = "spark.executor.resource.gpu.amount"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_THREADS = "OMP_NUM_THREADS"
_ONE_GPU_A_TASK = f"Set {_GPUS_A_TASK} to 1 in the cluster's Spark config, and restart the cluster."
_OR_ON_CPUS = f"To train on the CPUs, set spark.executorEnv.{_VISIBLE} to an empty string."
# Before this, TorchDistributor starts one rank a task and waits for one a GPU (SPARK-41916).
_SEVERAL_GPUS_SINCE = (4, 2)
_WIND_DOWN_SECONDS = 1.0
# Before a restart, how long Spark has to end the old tasks and to replace a lost executor.
_RECOVERY_SECONDS = 15.0
_POLL_SECONDS = 0.2
_RESTARTS = "MYLIB_RESTART_COUNT"
_LOST_EXECUTOR = re.compile(r"ExecutorLostFailure .*")


class Spark:
    """The backend for a Spark cluster. Making one checks the cluster's GPU settings.

    TorchDistributor only places the processes, with one Spark job for each attempt. Events and
    results come back over the links to the hub. Spark itself never retries such a job, as its one
    stage is a barrier that gives the result.
    """

    shares_files = False
    captures_output = True
    can_restart = True

    def __init__(self, nproc: int | None) -> None:
        self._session = _active_session()
        self.variables = {k: v for k, v in os.environ.items() if k.startswith("MYLIB_")}
        self.variables |= {_RESTARTS: "0", "MYLIB_JOB_ID": uuid.uuid4().hex}
        self._follows_cluster = nproc is None
        self._job_group = ""
        if threads := self._setting(f"spark.executorEnv.{_THREADS}", ""):
            self.variables[_THREADS] = threads
        # The executors' setting decides. Users often hide the GPUs from the driver alone.
        self._wants_cpus = self._setting(f"spark.executorEnv.{_VISIBLE}", "all") == ""
        self._gpus_a_task = self._count_gpus_a_task()
        self.ranks = range(nproc or self._count_ranks())
        if len(self.ranks) % (self._gpus_a_task or 1):
            raise MylibError(
                f"nproc is {nproc}, but {_GPUS_A_TASK} is {self._gpus_a_task}, so ranks start "
                f"{self._gpus_a_task} at a time. Give a multiple of that."
            )
        self.host = self._setting("spark.driver.host", "")
        if not self.host:
            raise MylibError(
                "Spark's executors can't reach this process: spark.driver.host is unset."
            )

    def _setting(self, name: str, default: str) -> str:
        return str(self._session.conf.get(name, default))

    def _count_gpus_a_task(self) -> int:
        """TorchDistributor hides every GPU from a task that has less than a whole one."""
        given = self._setting(_GPUS_A_TASK, "")
        amount = float(given or 0)
        has_gpus = amount > 0 or float(self._setting(_GPUS_AN_EXECUTOR, "0")) > 0
        if amount < 1 and has_gpus and not self._wants_cpus:
            raise MylibError(
                f"The executors have GPUs, but {_GPUS_A_TASK} is {given or 'unset'}, so Spark "
                f"would give the ranks none. {_ONE_GPU_A_TASK} {_OR_ON_CPUS}"
            )
        if amount > 1 and (found := _pyspark_version()).release < _SEVERAL_GPUS_SINCE:
            raise MylibError(
                f"{_GPUS_A_TASK} is {given}, but pyspark {found} starts one rank for each task, "
                f"and would wait for the others for ever. {_ONE_GPU_A_TASK}"
            )
        return int(amount)

    def _count_ranks(self, stuck_tasks: int = 0) -> int:
        """One for each executor, or for each of their GPUs."""
        try:
            tracker = self._session.sparkContext._jsc.sc().statusTracker()
            executors = len(tracker.getExecutorInfos()) - 1  # The driver is listed too.
        except Exception as error:
            raise MylibError(
                "This Spark session doesn't list its executors: give nproc."
            ) from error
        if not self._gpus_a_task:
            return max(executors - stuck_tasks, 1)
        tasks = max(int(self._setting(_GPUS_AN_EXECUTOR, "1")) // self._gpus_a_task, 1)
        return max(max(executors, 1) * tasks - stuck_tasks, 1) * self._gpus_a_task

    def prepare_restart(self, config: dict[str, Any], go_on: Callable[[], bool]) -> None:
        """With no `nproc`, it takes as many of the ranks that are left as the config can use."""
        self.variables[_RESTARTS] = str(int(self.variables[_RESTARTS]) + 1)
        self._cancel(self._job_group)
        if not self._follows_cluster:
            return
        deadline = time.monotonic() + _RECOVERY_SECONDS
        # Spark lists a silent executor for minutes, but its task doesn't end when it is cancelled.
        while (free := self._count_ranks(self._count_stuck_tasks())) < len(self.ranks):
            if time.monotonic() > deadline or not go_on():
                break
            time.sleep(_POLL_SECONDS)
        self.ranks = range(_most_usable_ranks(range(free, 0, -(self._gpus_a_task or 1)), config))

    def _count_stuck_tasks(self) -> int:
        tracker = self._session.sparkContext.statusTracker()
        jobs = filter(None, map(tracker.getJobInfo, tracker.getJobIdsForGroup(self._job_group)))
        stages = (tracker.getStageInfo(stage) for job in jobs for stage in job.stageIds)
        return sum(stage.numActiveTasks for stage in stages if stage)

    @contextmanager
    def supervisors(self, contact: wire.Contact, report: Callable[[str], None]) -> Iterator[None]:
        self._job_group = group = f"mylib-{uuid.uuid4().hex}"
        variables = self.variables | {wire.CONTACT_VARIABLE: contact.encode()}
        thread = threading.Thread(
            target=self._distribute,
            args=(variables, report, group),
            name="mylib-spark",
            daemon=True,
        )

        def cancel_if_running() -> None:
            if thread.is_alive():
                self._cancel(group)

        thread.start()
        try:
            yield
        finally:
            # The workers have gone. Their tasks take a few more seconds, unless they never began.
            thread.join(_WIND_DOWN_SECONDS)
            canceller = threading.Timer(30, cancel_if_running)
            canceller.daemon = True
            canceller.start()

    def _distribute(
        self, variables: dict[str, str], report: Callable[[str], None], group: str
    ) -> None:
        from pyspark.ml.torch.distributor import TorchDistributor

        with suppress(Exception):  # Spark Connect has no job groups.
            self._session.sparkContext.setJobGroup(group, "mylib.launch", interruptOnCancel=True)
        try:
            distributor = TorchDistributor(
                len(self.ranks), local_mode=False, use_gpu=self._gpus_a_task > 0
            )
            distributor.run(_supervise_one_rank, variables, self._wants_cpus)
        except Exception as error:
            if lost := _LOST_EXECUTOR.search(str(error)):
                report(f"Spark has lost an executor: {lost[0][:1000]}")
                return
            report(
                "Spark couldn't run the ranks. Every executor needs mylib and torch, and there "
                f"must be a free task slot for each of the {len(self.ranks)}.\n{str(error)[:4000]}"
            )

    def _cancel(self, group: str) -> None:
        with suppress(Exception):
            self._session.sparkContext.cancelJobGroup(group)


def _most_usable_ranks(counts: range, config: dict[str, Any]) -> int:
    """The first of `counts` that can share the batch, and if possible fills the config's groups.

    If none can, it is the first of all, and `initialize` then says what is wrong with it.
    """
    batch, sequence_size = (
        config.get("train_batch_size", 0),
        config.get("sequence_parallel_size", 1),
    )
    sharing = [n for n in counts if n % sequence_size == 0 and batch % (n // sequence_size) == 0]
    sizes = map(config.get("zero_optimization", {}).get, ("shard_ranks", "zero_hpz_partition_size"))
    group = math.lcm(*(size for size in sizes if isinstance(size, int) and size > 0))
    in_whole_groups = [n for n in sharing if n % group == 0]
    return (in_whole_groups or sharing or counts)[0]


def _active_session() -> Any:
    try:
        from pyspark.sql import SparkSession
    except ImportError as error:
        install = environment.pip_command("pyspark")
        raise MylibError(f'backend="spark" needs pyspark: run `{install}`.') from error
    try:
        return SparkSession.active()
    except Exception as error:
        raise MylibError(
            'backend="spark" needs a Spark session: call SparkSession.builder.getOrCreate() first.'
        ) from error


def _pyspark_version() -> Version:
    import pyspark

    return Version(pyspark.__version__)


def _supervise_one_rank(variables: dict[str, str], wants_cpus: bool) -> None:
    """Called on an executor, in a process that torchrun has given a rank."""
    rank = int(os.environ["RANK"])
    contact = wire.Contact.decode(variables[wire.CONTACT_VARIABLE])
    with closing(wire.Link.connect(contact)) as link:
        if not wants_cpus and (hidden := _count_hidden_gpus()):
            # Report it through the hub, as an exception would be buried in torchrun's log.
            problem = (
                f"Rank {rank}'s machine has {hidden} GPU{'s' * (hidden > 1)}, but Spark gave it "
                f"none. Set {_GPUS_AN_EXECUTOR} to the GPUs of an executor."
            )
            link.send(LauncherError(f"{problem} {_ONE_GPU_A_TASK} {_OR_ON_CPUS}"))
            return
        # Each task has a torchrun of its own, which takes it to be alone on its machine.
        link.send(wire.Placed(rank, int(os.environ["WORLD_SIZE"]), socket.gethostname()))
        try:
            neighbours: list[int] = link.receive()
        except (EOFError, OSError):  # The run ended before every rank was placed.
            return
    os.environ.update(_share_of_machine(len(neighbours)) | variables)
    os.environ["MYLIB_MACHINE"] = f"that of rank {neighbours[0]}"  # GROUP_RANK is the task's own.
    # LOCAL_RANK picks among the visible GPUs, and Spark shows a task only its own.
    has_gpus = bool(os.environ.get(_VISIBLE))
    local_rank = int(os.environ["LOCAL_RANK"]) if has_gpus else neighbours.index(rank)
    supervise({rank: local_rank}, capture=True)


def _share_of_machine(ranks: int) -> dict[str, str]:
    """mylib divides the host's memory by LOCAL_WORLD_SIZE. Spark's default is one thread a task."""
    return {"LOCAL_WORLD_SIZE": str(ranks), _THREADS: str(max(usable_cores() // ranks, 1))}


def _count_hidden_gpus() -> int:
    """The GPUs here that Spark hides from this task. The driver can't know of these."""
    if os.environ.get(_VISIBLE) != "":
        return 0
    del os.environ[_VISIBLE]
    try:
        return environment.usable_gpus()
    finally:
        os.environ[_VISIBLE] = ""
