"""What is left in one of mylib's steps on a CPU: the engine's time, page faults and idle heap.

The ranks share memory, whatever MYLIB_TRANSPORT says.

python -m benchmarks.step.anatomy lora,1024,fp32,1 [--stages 1 3]
"""

import argparse
import cProfile
import ctypes
import os
import pstats
import resource
import time

import torch
import torch.distributed as dist

import mylib
from benchmarks import bf16
from benchmarks.step import arguments
from benchmarks.step.contenders import line_up
from benchmarks.step.workloads import Workload

_STEPS = 2
# Where a step enters the engine, apart from the calls that run the model's own passes.
_ENGINE = {
    "engine/engine.py": ("step",),
    "zero/following.py": ("__call__", "_enter", "backward"),
    "zero/reduction.py": ("start", "arrived", "finish"),
    "zero/tied_embeddings.py": ("adding_rows",),
}


def _idle_heap_bytes() -> int:
    class Heap(ctypes.Structure):  # glibc's `struct mallinfo2`, whose ninth field is free bytes.
        _fields_ = (("sizes", ctypes.c_size_t * 10),)

    read = ctypes.CDLL(None).mallinfo2
    read.restype = Heap
    return int(read().sizes[8])


def _seconds_in(profile: cProfile.Profile, functions: dict[str, tuple[str, ...]]) -> float:
    return sum(
        cumulative
        for (path, _, name), (*_, cumulative, _) in pstats.Stats(profile).stats.items()
        if any(path.endswith(file) and name in names for file, names in functions.items())
    )


def dissect(workload: Workload, stage: int) -> dict[str, float]:
    if workload.widens_products:
        bf16.speed_up()
    model, idle = workload.build(), []
    parameters = sum(parameter.numel() for parameter in model.parameters())
    micro_step = line_up([stage])[0].prepare(model, workload)
    model.register_forward_hook(lambda *_: idle.append(_idle_heap_bytes()))

    def take_steps() -> None:
        for micro in [*range(workload.accumulation)] * _STEPS:
            tokens = workload.batch(dist.get_rank(), micro)
            micro_step(tokens, micro == workload.accumulation - 1)

    take_steps()
    profile, before = cProfile.Profile(), resource.getrusage(resource.RUSAGE_SELF)
    began = time.perf_counter()
    profile.runcall(take_steps)
    seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF)
    totals = {
        "seconds a step": seconds,
        "in the engine": _seconds_in(profile, _ENGINE),
        "of which in collectives, with their waits": _seconds_in(
            profile, {"comm/shared.py": ("_start", "_wait_for")}
        ),
        "in the system": after.ru_stime - before.ru_stime,
        "thousands of page faults": (after.ru_minflt - before.ru_minflt) / 1000,
    }
    figures = {label: total / _STEPS for label, total in totals.items()}
    figures["idle heap after forward, bytes a parameter"] = idle[-1] / parameters
    sums = torch.tensor(list(figures.values()))
    dist.all_reduce(sums)
    return dict(zip(figures, (sums / dist.get_world_size()).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", type=arguments.workload)
    parser.add_argument("--stages", type=int, nargs="+", choices=arguments.STAGES, default=[1, 3])
    args = parser.parse_args()
    os.environ.update(MYLIB_TRACKING="off", HF_HUB_DISABLE_TELEMETRY="1")
    for stage in args.stages:
        figures = mylib.launch(dissect, args=(args.workload, stage), nproc=2).result()
        print(f"{args.workload}, stage {stage}, the mean of 2 ranks")
        for label, figure in figures.items():
            print(f"  {label:<44}{figure:8.3f}", flush=True)


if __name__ == "__main__":
    main()
