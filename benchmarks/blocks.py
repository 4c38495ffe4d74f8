"""A model of any size, and fresh ranks to run it on, for the benchmarks of storage."""

import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WIDTH = 1024
BLOCK_PARAMETERS = 8 * WIDTH * WIDTH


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


def show(label, value, target=None, met=None):
    verdict = "" if target is None else f"   target: {target}, {'met' if met else 'MISSED'}"
    print(f"  {label:<34}{value}{verdict}", flush=True)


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
    module = sys.modules[worker.__module__].__spec__.name
    call = json.dumps([module, worker.__name__, str(folder), *args])
    command = [sys.executable, "-m", "benchmarks.blocks", call]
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


def be_a_rank(module, worker, folder, *args):
    result = getattr(importlib.import_module(module), worker)(Path(folder), *args)
    if os.environ["RANK"] == "0":
        Path(folder, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    be_a_rank(*json.loads(sys.argv[1]))
