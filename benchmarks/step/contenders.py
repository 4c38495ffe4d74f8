"""Who is timed. Each takes the same model and gives back one function that runs a micro-batch."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.step.workloads import Workload

ADAMW = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
CLIPPING = 1.0
_BLOCKS = ("GPT2Block", "LlamaDecoderLayer")

MicroStep = Callable[[Tensor, bool], Tensor]  # Tokens, and whether an update follows: the loss.


@dataclass(frozen=True)
class Contender:
    family: str
    stage: int | None  # What it shards, in ZeRO's terms. None for the floor.
    prepare: Callable[[nn.Module, Workload], MicroStep] = field(compare=False)
    variant: str = ""
    offload: bool = False

    @property
    def name(self) -> str:
        stage = f" {self.stage}" if self.family in ("mylib", "DeepSpeed") else ""
        notes = [note for note in (self.variant, "offload" * self.offload) if note]
        return ", ".join([self.family + stage, *notes])


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return torch.device("cpu")


def _loss(model: Callable[..., Any], tokens: Tensor) -> Tensor:
    loss: Tensor = model(input_ids=tokens, labels=tokens).loss
    return loss


def _join() -> None:
    # FSDP2's offloaded gradients are clipped on the CPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device().type == "cuda" else "gloo")


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _floor(model: nn.Module, workload: Workload) -> MicroStep:
    model.to(device(), workload.dtype)

    def micro_step(tokens: Tensor, last: bool) -> Tensor:
        loss = _loss(model, tokens)
        loss.backward()
        if last:
            model.zero_grad()
        return loss

    return micro_step


def _torch_loop(
    model: nn.Module,
    workload: Workload,
    around: Callable[[bool], Any],
    *,
    autocast: bool,
    shard: Callable[[torch.optim.Optimizer], object] = lambda _optimizer: None,
) -> MicroStep:
    optimizer = torch.optim.AdamW(_trainable(model), **ADAMW, fused=True)
    shard(optimizer)

    def micro_step(tokens: Tensor, last: bool) -> Tensor:
        with around(last):
            with torch.autocast(device().type, torch.bfloat16, enabled=autocast):
                loss = _loss(model, tokens)
            (loss / workload.accumulation).backward()
        if last:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], CLIPPING)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return micro_step


def _ddp(model: nn.Module, workload: Workload) -> MicroStep:
    _join()
    ddp = nn.parallel.DistributedDataParallel(model.to(device()), gradient_as_bucket_view=True)

    def syncing(last: bool) -> Any:
        return nullcontext() if last else ddp.no_sync()

    return _torch_loop(ddp, workload, syncing, autocast=workload.precision == "bf16")


def _fsdp(model: nn.Module, workload: Workload, *, reshard: bool, offload: bool) -> MicroStep:
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    _join()
    # The bytes that mylib sends: fp32 between GPUs, and the gradients' own dtype between CPUs.
    reduce_dtype = torch.float32 if device().type == "cuda" else None
    shard = partial(
        fsdp.fully_shard,
        mesh=init_device_mesh(device().type, (dist.get_world_size(),)),
        reshard_after_forward=reshard,
        mp_policy=fsdp.MixedPrecisionPolicy(workload.dtype, reduce_dtype),
        offload_policy=fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy(),
    )
    for block in [each for each in model.modules() if type(each).__name__ in _BLOCKS]:
        shard(block)
    shard(model, reshard_after_forward=False)
    return _torch_loop(model, workload, lambda _last: nullcontext(), autocast=False)


def _engine(
    model: nn.Module,
    workload: Workload,
    *,
    library: str,
    zero: dict[str, Any],
    transport: str = "shared",
    torch_adamw: bool = False,
) -> MicroStep:
    """mylib and DeepSpeed, from one config and with one loop."""
    os.environ["MYLIB_TRANSPORT"] = transport
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": workload.accumulation,
        "gradient_clipping": CLIPPING,
        "bf16": {"enabled": workload.precision == "bf16"},
        "zero_optimization": zero,
    }
    optimizer = None
    if torch_adamw:
        optimizer = torch.optim.AdamW(_trainable(model), **ADAMW, fused=True)
    else:
        config["optimizer"] = {"type": "AdamW", "params": ADAMW}
    if library == "deepspeed":
        _join()  # DeepSpeed's own call compiles an all-reduce that only its inference uses.
    engine = __import__(library).initialize(
        model=model, model_parameters=_trainable(model), optimizer=optimizer, config=config
    )[0]

    def micro_step(tokens: Tensor, _last: bool) -> Tensor:
        loss = _loss(engine, tokens)
        engine.backward(loss)
        engine.step()
        return loss

    return micro_step


def _fewer_bits(model: nn.Module, workload: Workload, *, zero: dict[str, Any]) -> MicroStep:
    master = 24 if workload.precision == "bf16" else 32
    bits = {"optimizer_state_bits": 8, "master_weight_bits": master}
    return _engine(model, workload, library="mylib", zero=zero | bits)


def _plain_loop(model: nn.Module, workload: Workload, *, zero: dict[str, Any]) -> MicroStep:
    """mylib under the loop that DDP and FSDP2 have, with torch's own clipping."""
    import mylib

    os.environ["MYLIB_TRANSPORT"] = "shared"
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": workload.accumulation,
        "bf16": {"enabled": workload.precision == "bf16"},
        "zero_optimization": zero,
    }

    def shard(optimizer: torch.optim.Optimizer) -> object:
        return mylib.initialize(model=model, optimizer=optimizer, config=config)

    return _torch_loop(model, workload, lambda _last: nullcontext(), autocast=False, shard=shard)


def _at_stage(stage: int, offload: bool) -> list[Contender]:
    zero: dict[str, Any] = {"stage": stage}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    ours = partial(_engine, library="mylib", zero=zero)
    theirs = partial(_engine, library="deepspeed", zero=zero)
    small = zero | {"reduce_bucket_size": int(1e7), "allgather_bucket_size": int(1e7)}
    entry = partial(Contender, stage=stage, offload=offload)
    plain = partial(_plain_loop, zero=zero)
    entries = [entry("mylib", prepare=ours), entry("mylib", prepare=plain, variant="plain loop")]
    if not torch.cuda.is_available():
        entries += [entry("mylib", prepare=partial(ours, transport="torch"), variant="gloo")]
    if stage == 2:
        entries += [entry("mylib", prepare=partial(_fewer_bits, zero=zero), variant="fewer bits")]
    if stage == 0:
        return [*entries, entry("DDP", prepare=_ddp)]
    tuned = partial(theirs, zero=small, torch_adamw=not offload)
    if find_spec("deepspeed"):
        entries += [
            entry("DeepSpeed", prepare=theirs),
            entry("DeepSpeed", prepare=tuned, variant="tuned"),
        ]
    if stage > 1:
        prepare = partial(_fsdp, reshard=stage == 3, offload=offload)
        entries += [entry("FSDP2", prepare=prepare, variant="resharded" if stage == 3 else "kept")]
    return entries


FLOOR = Contender("floor", None, _floor)


def line_up(stages: list[int]) -> list[Contender]:
    offloaded = [stage for stage in stages if stage > 1 and torch.cuda.is_available()]
    return [
        *(each for stage in stages for each in _at_stage(stage, offload=False)),
        *(each for stage in offloaded for each in _at_stage(stage, offload=True)),
    ]
