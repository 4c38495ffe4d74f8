"""The engine's half of `mylib selftest`: stages, placements and precisions against plain torch."""

import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from mylib.comm import local_device
from mylib.comm.world import chosen_transport
from mylib.engine.engine import Engine
from mylib.engine.initialize import initialize
from mylib.ops.selftest import Check
from mylib.optim.fused import FusedLamb
from mylib.zero.plan.settings import largest_bucket

_WIDTH = 96
_ACCUMULATION = 2
_CLIPPING = 0.5
_LOSS_SCALE = 256.0
_TOLERANCE = 1e-5
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class _Case:
    stage: int
    optimizer_place: str = "none"
    parameter_place: str = "none"
    dtype: torch.dtype = torch.float32
    lamb: bool = False
    large: bool = False  # With a parameter that is reduced in pieces.
    resumed_stage: int | None = None  # After a step, it is saved and loaded into this one.

    @property
    def steps(self) -> int:
        # After one step, a weight that rounds the other way in 16 bits would change all the rest.
        return 3 if self.dtype is torch.float32 and not self.large else 1

    def __str__(self) -> str:
        places = {"optimizer": self.optimizer_place, "parameters": self.parameter_place}
        notes = [f"{what} on {place}" for what, place in places.items() if place != "none"]
        notes += ["LAMB"] * self.lamb + ["a large parameter"] * self.large
        notes += [f"resumed in stage {self.resumed_stage}"] * (self.resumed_stage is not None)
        return ", ".join([f"stage {self.stage}", *notes, str(self.dtype).removeprefix("torch.")])


def _cases() -> Iterator[_Case]:
    placements = [
        *((stage, "none", "none") for stage in range(4)),
        *((stage, place, "none") for stage in (1, 2, 3) for place in ("cpu", "nvme")),
        *((3, *places) for places in product(("none", "cpu", "nvme"), ("cpu", "nvme"))),
    ]
    for dtype, placement in product(filter(_computes_in, _DTYPES), placements):
        yield _Case(*placement, dtype)
    yield from (_Case(stage, lamb=True) for stage in range(4))
    yield _Case(2, "cpu", lamb=True)
    yield from (_Case(1, resumed_stage=3), _Case(3, "cpu", "cpu", resumed_stage=2))
    yield _Case(2, large=True)


def _computes_in(dtype: torch.dtype) -> bool:
    """GPUs from before Ampere have no bfloat16 arithmetic."""
    device = local_device()
    old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return not (old_gpu and dtype is torch.bfloat16)


def check_engine(swap_folder: str, save_folder: str) -> list[Check]:
    """Runs on every rank. Rank 0 has the verdicts."""
    device, checks, plain_torch = local_device(), [], cache(_plain_torch)
    if device.type == "cpu":
        transports = ["shared", "torch"]
    else:  # With "torch", even a single GPU calls NCCL.
        transports = ["gloo" if chosen_transport() == "gloo" else "torch"]
    for transport, case in product(transports, _cases()):
        os.environ["MYLIB_TRANSPORT"] = transport
        engine = _train(case, swap_folder, save_folder)
        found = engine.full_state_dict()
        with engine.gathered():
            state = engine.module.state_dict()
            computed_with = {name: each.to("cpu", copy=True) for name, each in state.items()}
        engine.destroy()
        if found is not None:
            unsharded = _Case(0, dtype=case.dtype, lamb=case.lamb, large=case.large)
            problem = _problem(found, computed_with, plain_torch(unsharded, engine.group.size))
            checks.append(Check(f"{case}, {engine.group.transport.name}", problem))
    return checks


def _train(case: _Case, swap_folder: str, save_folder: str) -> Engine:
    def start(stage: int) -> Engine:
        model, config = _model(case), _config(case, stage, swap_folder)
        return initialize(model=model, optimizer=_optimizer(case, model), config=config)[0]

    engine = start(case.stage)
    for micro in range(case.steps * _ACCUMULATION):
        if case.resumed_stage is not None and micro == _ACCUMULATION:
            engine.save_checkpoint(save_folder, "selftest")
            engine.destroy()
            engine = start(case.resumed_stage)
            engine.load_checkpoint(save_folder, "selftest")
        engine.backward(_loss(engine, engine.group.rank, micro, case.dtype))
        engine.step()
    return engine


class _Lookup(nn.Module):
    """Adds rows from all over a table of more than two buckets, as an embedding would."""

    def __init__(self) -> None:
        super().__init__()
        rows = 17 * largest_bucket(local_device()) // 8 // _WIDTH
        self.table = nn.Parameter(torch.zeros(rows, _WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        spread = self.table[:: len(self.table) // (5 * len(x))][: 5 * len(x)]
        return x + spread.view(5, *x.shape).sum(0)


def _model(case: _Case) -> nn.Module:
    torch.manual_seed(0)
    layers = ([nn.Linear(_WIDTH, 133), nn.Tanh(), nn.Linear(133, _WIDTH)] for _ in range(3))
    first = [_Lookup()] if case.large else []
    return nn.Sequential(*first, nn.LayerNorm(_WIDTH), *(nn.Sequential(*each) for each in layers))


def _optimizer(case: _Case, model: nn.Module) -> torch.optim.Optimizer:
    kind = FusedLamb if case.lamb else torch.optim.AdamW
    # The default eps magnifies rounding noise in gradients that are nearly zero.
    return kind(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0.1)


def _config(case: _Case, stage: int, folder: str) -> dict[str, Any]:
    parameter_place = case.parameter_place if stage == 3 else "none"
    return {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": _ACCUMULATION,
        "gradient_clipping": _CLIPPING,
        "bf16": {"enabled": case.dtype is torch.bfloat16},
        "fp16": {"enabled": case.dtype is torch.float16, "loss_scale": _LOSS_SCALE},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 20_000,
            "offload_optimizer": {"device": case.optimizer_place, "nvme_path": folder},
            "offload_param": {"device": parameter_place, "nvme_path": folder},
        },
    }


def _loss(model: nn.Module, rank: int, micro: int, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(1000 * micro + rank)
    inputs = torch.randn(8, _WIDTH, generator=generator).to(local_device(), dtype)
    loss: Tensor = (model(inputs) - inputs).float().square().mean()
    return loss


def _plain_torch(case: _Case, ranks: int) -> dict[str, Tensor]:
    """Every rank's micro-batches in turn, in one process, with fp32 master weights by hand."""
    master = _model(case).to(local_device())
    optimizer = _optimizer(case, master)
    scale = _LOSS_SCALE if case.dtype is torch.float16 else 1.0
    for step in range(case.steps):
        model = copy.deepcopy(master).to(case.dtype)
        for micro, rank in product(range(_ACCUMULATION), range(ranks)):
            loss = _loss(model, rank, step * _ACCUMULATION + micro, case.dtype)
            grads = torch.autograd.grad(loss * scale / _ACCUMULATION, list(model.parameters()))
            for weight, grad in zip(master.parameters(), grads, strict=True):
                share = grad.float() / (scale * ranks)
                weight.grad = share if weight.grad is None else weight.grad + share
        nn.utils.clip_grad_norm_(master.parameters(), _CLIPPING)
        optimizer.step()
        optimizer.zero_grad()
    return master.cpu().state_dict()


def _problem(
    found: dict[str, Tensor], computed_with: dict[str, Tensor], expected: dict[str, Tensor]
) -> str | None:
    for name, weight in found.items():
        distance = float((weight - expected[name]).abs().max())
        if not distance <= _TOLERANCE:
            return f"'{name}' is {distance:.1e} from plain torch's; the limit is {_TOLERANCE:.0e}"
        if not torch.equal(computed_with[name], weight.to(computed_with[name].dtype)):
            return f"the model's '{name}' isn't its master weight, rounded"
    return None
