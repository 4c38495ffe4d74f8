"""What a config means for one run: "auto" filled, the batch sizes worked out, conflicts found."""

from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from mylib.config.fields import Support, is_auto, leaves, policy_of
from mylib.config.optimizers import REFUSED_OPTIMIZERS
from mylib.config.problems import Problem
from mylib.config.schema import Keys

BATCH_KEYS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)

_TRAINER = "which only mylib.hf.Trainer can fill"

# For every other key, "auto" means the default, as it does in DeepSpeed's own blocks.
_UNFILLABLE = {
    "zero_optimization.stage": "which takes a model to fill; pass the config to `initialize`",
    "optimizer.params.lr": f"{_TRAINER}; give a learning rate, such as 1e-4",
    "scheduler.params.warmup_num_steps": f"{_TRAINER}; give a number of steps, such as 100",
    "scheduler.params.cycle_min_lr": f"{_TRAINER}; give a learning rate",
    "scheduler.params.cycle_max_lr": f"{_TRAINER}; give a learning rate",
}


def given_keys(config: Keys) -> Iterator[tuple[str, FieldInfo, Any]]:
    """Every key that was given, with those in the `params` of the types that mylib declares."""
    yield from config.given()
    for name, block in (("optimizer", config.optimizer), ("scheduler", config.scheduler)):
        if block and (kind := block.canonical(block.type)) and not is_auto(block.params):
            yield from block.PARAMS[kind].model_validate(block.params).given(f"{name}.params.")


def is_refused(field: FieldInfo, value: Any) -> bool:
    policy = policy_of(field)
    if policy.support is not Support.REFUSED or is_auto(value) or value == field.default:
        return False
    return policy.in_use is None or policy.in_use(value)


def refusals(config: Keys) -> list[Problem]:
    problems = [
        Problem(path, str(field.description))
        for path, field, value in given_keys(config)
        if is_refused(field, value)
    ]
    if config.optimizer and (advice := REFUSED_OPTIMIZERS.get(config.optimizer.type.lower())):
        problems.append(Problem("optimizer.type", f"mylib lacks {config.optimizer.type}. {advice}"))
    return problems


def fill(document: dict[str, Any], world_size: int) -> list[Problem]:
    """Replaces every "auto" of `document` in place, and fills in what follows from the rest."""
    autos = [path for path, value in leaves(document) if is_auto(value)]
    problems = [Problem(p, f'is "auto", {_UNFILLABLE[p]}') for p in autos if p in _UNFILLABLE]
    _drop_autos(document)
    # A resolved config is logged and saved, so it holds no secret.
    (document.get("comet") or {}).pop("api_key", None)
    size = document.get("sequence_parallel_size", 1)
    problems += check_sequence_size(size, world_size)
    problems += _fill_batch_sizes(document, max(1, world_size // size), autos)
    if scheduler := document.get("scheduler"):
        problems += _fill_schedule(scheduler, document.get("total_steps"), autos)
    return problems


def check_sequence_size(size: int, ranks: int) -> list[Problem]:
    message = f"is {size}, which doesn't divide the {ranks} rank(s); choose one that does"
    return [Problem("sequence_parallel_size", message)] if ranks % size else []


def check_shard_ranks(size: int, ranks: int, ranks_per_machine: int) -> list[Problem]:
    if ranks % size:
        message = f"is {size}, which doesn't divide the {ranks} rank(s); choose one that does"
    elif ranks_per_machine % size and size % ranks_per_machine:
        message = (
            f"is {size}, but a machine has {ranks_per_machine} ranks, so some groups would have "
            f"part of a second one; choose a divisor or a multiple of {ranks_per_machine}"
        )
    else:
        return []
    return [Problem("zero_optimization.shard_ranks", f'{message}, or "machine"')]


def _drop_autos(block: dict[str, Any]) -> None:
    for name, value in list(block.items()):
        if is_auto(value):
            del block[name]
        elif isinstance(value, dict) and name != "tags":
            _drop_autos(value)


def _fill_batch_sizes(document: dict[str, Any], ranks: int, autos: list[str]) -> list[Problem]:
    total, micro, steps = (document.get(name) for name in BATCH_KEYS)
    problems = []
    if not total and not micro:
        total_key, micro_key, _ = BATCH_KEYS
        found = f'is "auto", {_TRAINER}' if micro_key in autos else "is missing"
        problems.append(Problem(micro_key, f"{found}; give it, such as 8, or give {total_key}"))
    steps = steps or (max(1, total // (micro * ranks)) if total and micro else 1)
    micro = micro or max(1, (total or 0) // (steps * ranks))
    product = micro * steps * ranks
    if total and total != product:
        unit = "sequence group" if document.get("sequence_parallel_size", 1) > 1 else "rank"
        message = (
            f"is {total}, but micro-batch {micro} x accumulation {steps} x {ranks} {unit}(s) is "
            f"{product}; make it {product}, or change one of the others"
        )
        problems.append(Problem(BATCH_KEYS[0], message))
    document.update(zip(BATCH_KEYS, (product, micro, steps), strict=True))
    return problems


def _fill_schedule(block: dict[str, Any], total: int | None, autos: list[str]) -> list[Problem]:
    kind, params = block["type"].lower(), block.setdefault("params", {})
    if kind == "warmupdecaylr" and "scheduler.params.warmup_max_lr" in autos:
        params["warmup_max_lr"] = None
    if kind in ("warmupdecaylr", "warmupcosinelr") and not params.get("total_num_steps"):
        if total is None:
            path = "scheduler.params.total_num_steps"
            found = f'is "auto", {_TRAINER}' if path in autos else "is missing"
            return [Problem(path, f"{found}; give the number of optimizer steps, or total_steps")]
        params["total_num_steps"] = total
    return []


def conflicts(config: Keys) -> Iterator[Problem]:
    """Keys that are each valid, but not together. `config` has no "auto" left."""
    if config.fp16.enabled and config.bf16.enabled:
        yield Problem("fp16.enabled", "is true, and so is bf16.enabled; choose one")
    zero = config.zero_optimization
    if zero.master_weight_bits < 32 and not config.bf16.enabled:
        message = f"is {zero.master_weight_bits}, which needs bf16.enabled; turn that on, or use 32"
        yield Problem("zero_optimization.master_weight_bits", message)
    if zero.zero_quantized_nontrainable_weights and zero.stage < 3:
        yield Problem(
            "zero_optimization.zero_quantized_nontrainable_weights",
            f"is true, but stage {zero.stage} keeps every weight whole, so it would save nothing; "
            "use stage 3, which also suits one rank, or remove the key",
        )
    for name in ("offload_optimizer", "offload_param"):
        if zero[name].device == "nvme" and not zero[name].nvme_path:
            path = f"zero_optimization.{name}.nvme_path"
            yield Problem(path, "is missing; device 'nvme' needs a folder on a local disk")
    yield from config.data_efficiency.conflicts(config.sequence_parallel_size)
    for name in ("every_steps", "every_minutes", "max_restarts"):
        if config.checkpoint[name] and not config.checkpoint.dir:
            yield Problem(f"checkpoint.{name}", "needs checkpoint.dir, the folder to save in")
