"""Offload to NVMe and checkpoints, against the disk and against DeepSpeed in the same run.

    python -m benchmarks.storage [nvme] [large] [checkpoint] [--folder DIR]

Each case runs in fresh processes, and prints its figures beside its target.
"""

import argparse
import json
import mmap
import os
import resource
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

WIDTH = 1024
BLOCK_PARAMETERS = 8 * WIDTH * WIDTH
STATE_BYTES = 16  # A parameter's 16-bit weight and gradient, master weight and two moments.
UPDATE_BYTES = 28  # An update reads all but the 16-bit weight, and writes all but the gradient.


def build_model(parameters):
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(WIDTH)
            self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

        def forward(self, x):
            return x + self.down(torch.relu(self.up(self.norm(x))))

    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(max(2, round(parameters / BLOCK_PARAMETERS)))))


def config_for(**zero):
    return {
        "train_micro_batch_size_per_gpu": 16,
        "bf16": {"enabled": True},
        "zero_optimization": zero,
    }


def start(library, model, config):
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return library.initialize(model=model, optimizer=optimizer, config=config)[0]


def take_step(engine):
    """The loss on a fixed batch, and the seconds of the whole step and of its update."""
    import torch

    from benchmarks import bf16

    if bf16.is_slow():
        bf16.speed_up()
    batch = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()
    began = time.perf_counter()
    loss = engine(batch).float().square().mean()
    engine.backward(loss)
    update = timed(engine.step)
    return loss.item(), time.perf_counter() - began, update


def timed(work, *args):
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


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


def checkpoint_worker(folder, parameters, name, stage):
    import importlib

    import torch.distributed as dist

    library = importlib.import_module(name)
    library.init_distributed("gloo")
    engine = start(library, build_model(parameters), config_for(stage=stage))
    take_step(engine)

    def together(work, *args, **options):
        dist.barrier()
        return timed(lambda: (work(*args, **options), dist.barrier()))

    def save(saves, **options):
        """DeepSpeed has one way to save, which leaves the disk to the system."""
        return together(engine.save_checkpoint, saves, **(options if name == "mylib" else {}))

    def clear(saves):
        if name == "mylib":
            engine.saver.settle()
        if dist.get_rank() == 0:
            os.sync()
            shutil.rmtree(saves)
            os.sync()  # Or the next save would pay for discarding these blocks.

    figures = defaultdict(list)
    for turn in range(3):
        saves = folder / f"{name}-{turn}"
        figures["save"].append(save(saves))
        figures["load, straight after"].append(together(engine.load_checkpoint, saves))
        together(flush, saves)
        figures["save again under that tag"].append(save(saves))
        figures["load, straight after that"].append(together(engine.load_checkpoint, saves))
        clear(saves)
        figures["save, until it is on the disk"].append(
            save(saves, wait="disk") + together(flush, saves)
        )
        forget(saves)
        figures["load, from a cold cache"].append(together(engine.load_checkpoint, saves))
        clear(saves)
        figures["save, with wait=False"].append(save(saves, wait=False))
        clear(saves)
    return figures


def seconds_to_keep(folder, nbytes, block=16 << 20):
    """What no save that waits for the disk can beat: direct writes of one buffer, and one sync."""
    buffer = mmap.mmap(-1, block, flags=mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    buffer.write(os.urandom(block))
    path = folder / "probe"
    descriptor = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, nbytes)
    with ThreadPoolExecutor(4) as pool:
        writes = partial(pool.map, partial(os.pwrite, descriptor, buffer), range(0, nbytes, block))
        seconds = timed(lambda: (list(writes()), os.fsync(descriptor)))
    os.close(descriptor)
    path.unlink()
    os.sync()
    return seconds


def flush(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def forget(folder):
    """Takes a folder's files out of the page cache, as they are on a new machine."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def in_fresh_ranks(size, worker, folder, *args):
    """Rank 0's result."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = os.environ | {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "LOCAL_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // size)),
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "MYLIB_TRACKING": "off",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    call = json.dumps([worker.__name__, *args])
    command = [
        sys.executable,
        "-m",
        "benchmarks.storage",
        "--folder",
        str(folder),
        "--worker",
        call,
    ]
    with tempfile.TemporaryFile("w+") as log:
        ranks = [
            subprocess.Popen(
                command,
                env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=log,
                stderr=log,
            )
            for rank in range(size)
        ]
        for process in ranks:
            process.wait()
        # DeepSpeed sometimes aborts on its way out, so the result decides and not the status.
        if not (folder / "result.json").exists():
            log.seek(0)
            sys.exit(log.read()[-4000:])
    result = json.loads((folder / "result.json").read_text())
    (folder / "result.json").unlink()
    return result


def show(label, value, target=None, met=None):
    verdict = "" if target is None else f"   target: {target}, {'met' if met else 'MISSED'}"
    print(f"  {label:<34}{value}{verdict}", flush=True)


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
        show("save, load", f"{run['save']:.2f} s, {run['load']:.2f} s")
    show(
        "peak added memory",
        f"{run['added'] / 1e6:.0f} MB, {share:.1%} of the state",
        "under 10%",
        share < 0.1,
    )
    return None


def checkpoints(folder, parameters, stage):
    print(
        f"{parameters / 1e6:,.0f}M parameters, stage {stage}, 2 ranks: "
        "mylib, DeepSpeed (median of 6)"
    )
    times = defaultdict(lambda: defaultdict(list))
    # In this order, a disk that drifts favors neither.
    for name in ("mylib", "deepspeed", "deepspeed", "mylib"):
        run = in_fresh_ranks(2, checkpoint_worker, folder, parameters, name, stage)
        for key, seconds in run.items():
            times[key][name] += seconds
    disk = statistics.median(seconds_to_keep(folder, int(parameters) * 12) for _ in range(3))
    show("the disk alone, for these bytes", f"{disk:.2f} s")
    for key, seconds in times.items():
        ours, theirs = (statistics.median(seconds[name]) for name in ("mylib", "deepspeed"))
        ratio = theirs / ours
        show(key, f"{ours:.2f} s, {theirs:.2f} s: {ratio:.2f}x as fast", "1x", ratio >= 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help="nvme, large or checkpoint; by default all")
    parser.add_argument(
        "--folder", type=Path, default=tempfile.gettempdir(), help="on the disk to measure"
    )
    parser.add_argument("--parameters", type=float, help="in place of each case's own size")
    parser.add_argument("--stage", type=int, default=2, help="for the checkpoint case")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        result = globals()[args.worker[0]](args.folder, *args.worker[1:])
        if os.environ["RANK"] == "0":
            (args.folder / "result.json").write_text(json.dumps(result))
        return
    cases = {
        "nvme": lambda folder: offloaded(folder, args.parameters or 400e6, 8, True),
        "large": lambda folder: offloaded(folder, args.parameters or 2e9, 4, False),
        "checkpoint": lambda folder: checkpoints(folder, args.parameters or 100e6, args.stage),
    }
    if unknown := set(args.cases) - set(cases):
        parser.error(f"no case is named {unknown.pop()!r}")
    for name in args.cases or cases:
        with tempfile.TemporaryDirectory(prefix="mylib-bench-", dir=args.folder) as folder:
            cases[name](Path(folder))


if __name__ == "__main__":
    main()
