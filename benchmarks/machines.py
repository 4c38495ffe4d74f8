"""Bytes and step times on 2 machines of 2 CPU ranks, with a slow link between the machines.

python -m benchmarks.machines [--width N] [--layers N] [--tokens N] [--accumulation N]

Each machine is a torchrun agent in a network namespace of its own. The link is slowed until plain
stage 3 takes twice as long as it did, and so spends half of its step waiting. The contenders then
take turns on that same link, in the same processes.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mylib
from benchmarks import bf16
from benchmarks import machines_network as network
from mylib.comm import bytes_to_other_machines

RANKS_EACH = 2
ADAMW = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
PLAIN, GROUPS, HPZ, ZEROPP, PEER = "stage 3", "shard_ranks", "hpZ", "all of ZeRO++", "FSDP2 hybrid"
_HPZ = {"zero_hpz_partition_size": RANKS_EACH}
OPTIONS: dict[str, dict[str, Any]] = {
    PLAIN: {},
    GROUPS: {"shard_ranks": "machine"},
    HPZ: _HPZ,
    ZEROPP: _HPZ | {"zero_quantized_weights": True, "zero_quantized_gradients": True},
}
_VOCABULARY, _SEQUENCE = 512, 128
_CALIBRATIONS = 4

Step = Callable[[], Tensor]  # One optimizer step, which gives its last loss.


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(_VOCABULARY, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Linear(width, _VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        targets = tokens.roll(-1, 1).flatten()
        return nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), targets)


def with_mylib(model: Transformer, batches: Tensor, zero: dict[str, Any]) -> Step:
    config = {
        "train_micro_batch_size_per_gpu": batches.shape[1],
        "gradient_accumulation_steps": len(batches),
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": 3, **zero},
    }
    engine = mylib.initialize(model=model, config=config)[0]

    def step() -> Tensor:
        for tokens in batches:
            loss: Tensor = engine(tokens)
            engine.backward(loss)
            engine.step()
        return loss

    return step


def with_fsdp(model: Transformer, batches: Tensor) -> Step:
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2, RANKS_EACH), mesh_dim_names=("replicate", "shard"))
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16)  # Its gradients cross in bf16 too.
    for block in model.blocks:
        fsdp.fully_shard(block, mesh=mesh, mp_policy=policy)
    sharded = fsdp.fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)

    def step() -> Tensor:
        for number, tokens in enumerate(batches, 1):
            sharded.set_requires_all_reduce(number == len(batches))
            loss: Tensor = model(tokens)
            (loss / len(batches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


@dataclass
class Contender:
    step: Step
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    counted: int = 0  # By mylib, over all ranks, in the last step.
    on_the_wire: int = 0

    def take_step(self) -> float:
        """Its seconds, the same on every rank."""
        dist.barrier()
        counted, on_the_wire = bytes_to_other_machines(), network.bytes_over_link()
        began = time.perf_counter()
        self.losses.append(self.step().item())
        dist.barrier()
        found = [time.perf_counter() - began, network.bytes_over_link() - on_the_wire]
        totals = torch.tensor([*found, bytes_to_other_machines() - counted], dtype=torch.float64)
        dist.all_reduce(totals)
        seconds, on_the_wire, counted = totals.tolist()
        ranks = dist.get_world_size()
        self.counted, self.on_the_wire = round(counted), round(on_the_wire / ranks)
        return float(seconds / ranks)


def slow_the_link(plain: Contender) -> tuple[float, float]:
    """The link's bytes a second, and plain stage 3's seconds before it was slowed."""
    unhindered = median(plain.take_step() for _ in range(5))
    one_way, link_seconds = plain.on_the_wire / 2, unhindered
    for attempt in range(1, _CALIBRATIONS + 1):
        if mylib.comm.get_local_rank() == 0:
            network.limit_speed(one_way / link_seconds)
        if attempt < _CALIBRATIONS:
            missing = 2 * unhindered - median(plain.take_step() for _ in range(3))
            link_seconds = max(link_seconds + missing, link_seconds / 2)
    return one_way / link_seconds, unhindered


def on_each_rank(args: argparse.Namespace) -> None:
    if bf16.is_slow():
        bf16.speed_up()
    mylib.init_distributed()
    generator = torch.Generator().manual_seed(dist.get_rank())
    shape = args.accumulation, -(-args.tokens // _SEQUENCE), _SEQUENCE
    batches = torch.randint(_VOCABULARY, shape, generator=generator)
    contenders = {
        name: Contender(with_mylib(Transformer(args.width, args.layers), batches, zero))
        for name, zero in OPTIONS.items()
    }
    contenders[PEER] = Contender(with_fsdp(Transformer(args.width, args.layers), batches))
    for each in [*contenders.values()] * 2:
        each.take_step()
    speed, unhindered = slow_the_link(contenders[PLAIN])
    for each in [*contenders.values()] * args.steps:
        each.seconds.append(each.take_step())
    if dist.get_rank() == 0:
        report(contenders, speed, unhindered)


def report(contenders: dict[str, Contender], speed: float, unhindered: float) -> None:
    seconds = {name: median(each.seconds) for name, each in contenders.items()}
    print(
        f"The link carries {speed * 8 / 1e6:,.0f} Mbit/s each way. Plain stage 3 took "
        f"{unhindered:.3f} s before it was slowed, so it now waits for "
        f"{1 - unhindered / seconds[PLAIN]:.0%} of its step.\n"
    )
    print(f"{'':14}{'counted MB':>12}{'on the wire':>13}{'seconds':>9}{'speed':>8}{'loss':>9}")
    steps = min(len(each.losses) for each in contenders.values())
    for name, each in contenders.items():
        counted = f"{each.counted / 1e6:.1f}" if each.counted else "-"
        print(
            f"{name:14}{counted:>12}{each.on_the_wire / 1e6:13.1f}{seconds[name]:9.3f}"
            f"{seconds[PLAIN] / seconds[name]:7.2f}x{each.losses[steps - 1]:9.4f}"
        )
    best = min((GROUPS, HPZ), key=seconds.__getitem__)
    fewer = contenders[PLAIN].counted / contenders[ZEROPP].counted
    print(f"\nBytes are a step's, in both directions. The loss is rank 0's, in step {steps}.")
    for aim, ratio, target in (
        ("Plain stage 3's bytes over ZeRO++'s", fewer, 4),
        (f"{best} against plain stage 3", seconds[PLAIN] / seconds[best], 1.5),
        (f"{best} against {PEER}", seconds[PEER] / seconds[best], 1),
    ):
        print(f"{aim}: {ratio:.2f}x; target {target}x: {'met' if ratio >= target else 'MISSED'}")


def start_agents() -> int:
    variables = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": network.DEVICE,
        "MYLIB_TRACKING": "off",
        "OMP_NUM_THREADS": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",  # Of addresses that have no names.
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += [f"--nproc-per-node={RANKS_EACH}", f"--master-addr={network.ADDRESSES[0]}"]
    script = ["-m", "benchmarks.machines", "--on-a-rank", *sys.argv[1:]]
    with network.two_machines() as machines:
        agents = [
            subprocess.Popen([*inside, *torchrun, f"--node-rank={number}", *script], env=variables)
            for number, inside in enumerate(machines)
        ]
        try:
            return next(filter(None, (agent.wait() for agent in agents)), 0)
        finally:
            for agent in agents:
                agent.terminate()
                agent.wait()


def positive(text: str) -> int:
    """argparse puts this function's name into its error."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--width", type=positive, default=512, help="of the model; a multiple of 4")
    add("--layers", type=positive, default=6)
    add("--tokens", type=positive, default=256, help="in one rank's micro-batch")
    add("--accumulation", type=positive, default=1, help="micro-batches in a step")
    add("--steps", type=positive, default=7, help="timed for each contender")
    add("--on-a-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.on_a_rank:
        on_each_rank(args)
    else:
        sys.exit(start_agents())


if __name__ == "__main__":
    main()
