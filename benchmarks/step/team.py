"""One contender's ranks: processes that stay alive, and take a step when they are told to."""

import multiprocessing
import os
import socket
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import bf16
from benchmarks.step.contenders import Contender, device
from benchmarks.step.workloads import Workload

_SAMPLE_SECONDS = 0.005

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["benchmarks.step.imports"])


@dataclass(frozen=True)
class Step:
    seconds: float
    loss: float
    parameters: int
    trained_parameters: int
    device_bytes: int


class ContenderFailed(Exception):
    pass


def _serve(
    pipe: Connection, contender: Contender, workload: Workload, variables: dict[str, str]
) -> None:
    os.environ.update(variables)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(device())
    if workload.widens_products:
        bf16.speed_up()
    pipe.send(None)
    try:
        pipe.recv()
        model = workload.build()
        parameters = sum(parameter.numel() for parameter in model.parameters())
        trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
        micro_step = contender.prepare(model, workload)
        rank, count = int(variables["RANK"]), workload.accumulation
        batches = [workload.batch(rank, micro).to(device()) for micro in range(count)]

        def step() -> torch.Tensor:
            losses = [micro_step(batches[i], i == count - 1).detach() for i in range(count)]
            return torch.stack(losses).mean()

        while True:
            loss, seconds = (_timed_on_gpu if on_gpu else _timed)(step)
            device_bytes = on_gpu and torch.cuda.max_memory_allocated()
            pipe.send(Step(seconds, loss, parameters, trained, device_bytes))
            pipe.recv()
    except Exception:
        pipe.send(traceback.format_exc())


def _timed(step: Callable[[], torch.Tensor]) -> tuple[float, float]:
    began = time.perf_counter()
    return step().item(), time.perf_counter() - began


def _timed_on_gpu(step: Callable[[], torch.Tensor]) -> tuple[float, float]:
    """The second of two steps, as the first may leave work that overlaps it, as in training."""
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    began.record()
    loss = step()
    ended.record()
    ended.synchronize()
    return loss.item(), began.elapsed_time(ended) / 1000


def _read_bytes(pid: int | None, file: str, *names: str) -> list[int]:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    values = dict(line.split()[:2] for line in lines if line.endswith(" kB"))
    return [1024 * int(values[f"{name}:"]) for name in names]


class _Gauge:
    """A rank's peak proportional set size, above what it began with. Libraries are left out."""

    def __init__(self, pid: int | None) -> None:
        self.peak_bytes = 0.0
        self._pid = pid
        self._samples: list[list[int]] = []
        [self._imports_bytes] = _read_bytes(pid, "status", "RssAnon")

    def sample(self) -> None:
        self._samples.append(_read_bytes(self._pid, "status", "RssAnon", "RssShmem"))

    def end_step(self) -> None:
        """This rank's part of the shared memory takes too long to read for every sample."""
        self.sample()
        [part] = _read_bytes(self._pid, "smaps_rollup", "Pss_Shmem")
        share = part / max(self._samples[-1][1], 1)
        peak = max(own + share * shared for own, shared in self._samples)
        self.peak_bytes = max(self.peak_bytes, peak - self._imports_bytes)
        self._samples.clear()


class Team:
    def __init__(self, contender: Contender, workload: Workload, ranks: int) -> None:
        self.contender = contender
        self.steps: list[Step] = []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
            "OMP_NUM_THREADS": max(1, len(os.sched_getaffinity(0)) // ranks),
        }
        self._pipes, self._processes = [], []
        for rank in range(ranks):
            ours, theirs = _context.Pipe()
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank}
            arguments = (theirs, contender, workload, {k: str(v) for k, v in variables.items()})
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        for pipe in self._pipes:
            pipe.recv()
        # A GPU counts its own memory.
        watched = [] if torch.cuda.is_available() else self._processes
        self._gauges = [_Gauge(process.pid) for process in watched]

    @property
    def peak_bytes(self) -> float:
        """The mean of the peaks. The peak of the mean would favour ranks that drift apart."""
        if not self._gauges:
            return self.steps[-1].device_bytes
        return fmean(gauge.peak_bytes for gauge in self._gauges)

    def step(self, *, sample_memory: bool = False) -> None:
        """The first also builds the model. Sampling takes time, so those steps aren't timed."""
        for pipe in self._pipes:
            pipe.send(None)
        replies: list[Step] = []
        waiting, gauges = list(self._pipes), self._gauges if sample_memory else []
        while waiting:
            for pipe in wait(waiting, _SAMPLE_SECONDS if sample_memory else None):
                waiting.remove(pipe)
                try:
                    replies.append(pipe.recv())
                except EOFError:
                    raise ContenderFailed("a rank died") from None
                if isinstance(replies[-1], str):
                    raise ContenderFailed(replies[-1])
            for gauge in gauges:
                gauge.sample()
        for gauge in gauges:
            gauge.end_step()
        self.steps.append(
            Step(
                max(reply.seconds for reply in replies),
                sum(reply.loss for reply in replies) / len(replies),
                replies[0].parameters,
                replies[0].trained_parameters,
                max(reply.device_bytes for reply in replies),
            )
        )

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
