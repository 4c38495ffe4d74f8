"""Offload to NVMe and checkpoints, against the disk and against DeepSpeed in the same run.

    python -m benchmarks.storage [nvme] [large] [checkpoint] [nvme-checkpoint] [--folder DIR]

Each case runs in fresh processes, and prints its figures beside its target.
"""

import argparse
import mmap
import os
import resource
import shutil
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from benchmarks import checkpoints
from benchmarks.blocks import (
    WIDTH,
    build_model,
    config_for,
    in_fresh_ranks,
    show,
    start,
    take_step,
    timed,
)

STATE_BYTES = 16  # A parameter's 16-bit weight and gradient, master weight and two moments.
UPDATE_BYTES = 28  # An update reads all but the 16-bit weight, and writes all but the gradient.


def disk_speed(folder, nbytes, block=8 << 20):
    """Bytes a second, read plus written, for direct sequential I/O: the best of three ways."""
    nbytes -= nbytes % (8 * block)
    buffers = [mmap.mmap(-1, block, flags=mmap.MAP_PRIVATE) for _ in range(8)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(block))
    path = folder / "probe"
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_DIRECT)
    path.unlink()
    os.posix_fallocate(descriptor, 0, nbytes)

    def sweep(threads, *calls):
        def run(thread):
            for offset in range(thread * block, nbytes, threads * block):
                for call in calls:
                    call(descriptor, [buffers[thread]], offset)

        with ThreadPoolExecutor(threads) as pool:
            return timed(lambda: list(pool.map(run, range(threads))))

    sweep(4, os.pwritev)  # The first write to reserved space is slower, as the first step is.
    in_turn = sweep(4, os.preadv) + sweep(4, os.pwritev)
    at_once = [sweep(threads, os.preadv, os.pwritev) for threads in (2, 8)]
    os.close(descriptor)
    return 2 * nbytes / min(in_turn, *at_once)


def offloaded_worker(folder, parameters, steps, with_checkpoint):
    import mylib

    place = {"device": "nvme", "nvme_path": str(folder)}
    config = config_for(stage=3, offload_optimizer=place, offload_param=place)
    # What importing torch, building kernels and a first backward pass take isn't the model's.
    warm_up(mylib, config)
    baseline = psutil.Process().memory_info().rss
    with mylib.zero.Init(config_dict_or_path=config):
        model = build_model(parameters)
    engine = start(mylib, model, config)
    figures = {"parameters": sum(each.numel() for each in model.parameters())}
    figures["losses"], figures["steps"], figures["updates"] = zip(
        *(take_step(engine) for _ in range(steps)), strict=True
    )
    if with_checkpoint:
        figures["save"] = timed(engine.save_checkpoint, folder / "saves")
        expected = take_step(engine)[0]
        figures["load"] = timed(engine.load_checkpoint, folder / "saves")
        assert take_step(engine)[0] == expected, "the load didn't bring the saved weights back"
    return figures | {"added": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - baseline}


def warm_up(library, config):
    import torch

    engine = start(library, torch.nn.Linear(WIDTH, 8), config)
    take_step(engine)
    engine.destroy()


def offloaded(folder, parameters, steps, with_checkpoint):
    needed = parameters * (STATE_BYTES + 4 + 12 * with_checkpoint)
    print(f"{parameters / 1e6:,.0f}M parameters, stage 3, optimizer and parameters on NVMe, 1 rank")
    if shutil.disk_usage(folder).free < needed:
        return show("skipped", f"it needs {needed / 1e9:.0f} GB of free disk")
    # A disk is faster on a small file than on a large one, and its speed drifts.
    probe = partial(disk_speed, folder, int(parameters) * STATE_BYTES)
    before = probe()
    run = in_fresh_ranks(1, offloaded_worker, folder, parameters, steps, with_checkpoint)
    after = probe()
    disk = (before + after) / 2
    state = STATE_BYTES * run["parameters"]
    speed = UPDATE_BYTES * run["parameters"] / statistics.median(run["updates"][1:])
    share = run["added"] / state
    show("state", f"{state / 1e9:.1f} GB (memory: {psutil.virtual_memory().total / 1e9:.1f} GB)")
    show("loss", " ".join(f"{loss:.4f}" for loss in run["losses"]))
    show(
        "step, of which update",
        ", ".join(f"{statistics.median(run[key][1:]):.2f} s" for key in ("steps", "updates")),
    )
    show("disk, read and write", f"{before / 1e9:.2f} GB/s before, {after / 1e9:.2f} after")
    show(
        "update",
        f"{speed / 1e9:.2f} GB/s, {speed / disk:.0%} of the disk",
        "70%",
        speed >= 0.7 * disk,
    )
    if with_checkpoint:
        show("save until on the disk, load", f"{run['save']:.2f} s, {run['load']:.2f} s")
    show(
        "peak added memory",
        f"{run['added'] / 1e6:.0f} MB, {share:.1%} of the state",
        "under 10%",
        share < 0.1,
    )
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "cases", nargs="*", help="nvme, large, checkpoint or nvme-checkpoint; by default all"
    )
    parser.add_argument(
        "--folder", type=Path, default=tempfile.gettempdir(), help="on the disk to measure"
    )
    parser.add_argument("--parameters", type=float, help="in place of each case's own size")
    parser.add_argument("--stage", type=int, default=2, help="for the checkpoint case")
    args = parser.parse_args()
    cases = {
        "nvme": lambda folder: offloaded(folder, args.parameters or 400e6, 8, True),
        "large": lambda folder: offloaded(folder, args.parameters or 2e9, 4, False),
        "checkpoint": lambda folder: checkpoints.in_memory(
            folder, args.parameters or 100e6, args.stage
        ),
        "nvme-checkpoint": lambda folder: checkpoints.on_nvme(folder, args.parameters or 400e6),
    }
    if unknown := set(args.cases) - set(cases):
        parser.error(f"no case is named {unknown.pop()!r}")
    for name in args.cases or cases:
        with tempfile.TemporaryDirectory(prefix="mylib-bench-", dir=args.folder) as folder:
            cases[name](Path(folder))


if __name__ == "__main__":
    main()
