"""Filling a config's "auto" from a training script's own settings, as transformers does."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any

from mylib.config import Config, InvalidConfig, Problem
from mylib.config.fields import is_auto

DEFAULT_CONFIG = {"zero_optimization": {"stage": "auto"}}
# The engine builds these from the config, so the arguments needn't be changed to match.
_CONFIGS_OWN = ("optimizer.", "scheduler.")
_ARGUMENTS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "total_steps": "max_steps",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
}


@dataclass(frozen=True)
class Setting:
    """The script's value for a key of the config."""

    path: str
    value: Any
    source: str | None = None
    """What the script calls it. With None, the config may say otherwise."""
    always: bool = False
    """Whether it also fills the key where the config leaves that out."""


def fill(config: Config, settings: Iterable[Setting]) -> Config:
    """`config` with each "auto" that `settings` know filled. Raises all disagreements together."""
    values, problems = {}, []
    for setting in settings:
        given = config.value(setting.path)
        if is_auto(given) or (given is None and setting.always):
            values[setting.path] = setting.value
        elif config.overrides_trainer is True and setting.path.startswith(_CONFIGS_OWN):
            continue
        elif given is not None and setting.source and not _agree(given, setting.value):
            message = f'is {given}, but {setting.source} is {setting.value}; make it "auto"'
            problems.append(Problem(setting.path, message))
    if problems:
        raise InvalidConfig(problems, "Beside the script's own settings, the config")
    return config.updated(values)


def _agree(given: Any, value: Any) -> bool:
    if isinstance(given, list) and isinstance(value, list):
        return len(given) == len(value) and all(map(_agree, given, value))
    if isinstance(given, float) and isinstance(value, int | float):
        return math.isclose(given, value)
    return bool(given == value)


def _batches_at_once(config: Config, ranks: int) -> int:
    return max(1, ranks // config.sequence_size())


def overridden_arguments(config: Config, args: Any, ranks: int) -> dict[str, Any]:
    """The training arguments that a config with `overrides_trainer` replaces."""
    given = {path: config.value(path) for path in (*_ARGUMENTS, "train_batch_size")}
    given = {path: value for path, value in given.items() if not (value is None or is_auto(value))}
    values = {name: given[path] for path, name in _ARGUMENTS.items() if path in given}
    if values.get("fp16") or values.get("bf16"):
        values = {"fp16": False, "bf16": False} | values
    if total := given.get("train_batch_size"):
        micro, accumulation = "per_device_train_batch_size", "gradient_accumulation_steps"
        known, unknown = (micro, accumulation) if micro in values else (accumulation, micro)
        size = values.get(known, getattr(args, known))
        values.setdefault(unknown, max(total // (_batches_at_once(config, ranks) * size), 1))
    return values


def trainer_settings(config: Config, args: Any, steps: int | None) -> Iterator[Setting]:
    """What TrainingArguments say. `steps` is the length of training, if there is any."""
    micro, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    batches = _batches_at_once(config, args.world_size)
    if args.accelerator_config.split_batches:
        micro = max(1, micro // batches)
    total = micro * accumulation * batches
    for path, value, source in (
        ("train_micro_batch_size_per_gpu", micro, "per_device_train_batch_size"),
        ("gradient_accumulation_steps", accumulation, "gradient_accumulation_steps"),
        ("train_batch_size", total, "the batch size x accumulation x ranks"),
        ("gradient_clipping", max(0.0, args.max_grad_norm or 0.0), "max_grad_norm"),
    ):
        yield Setting(path, value, source, always=True)
    # With autocast, the weights stay in fp32 and the flags only say that compute is mixed.
    autocast = config.torch_autocast.enabled is True
    for name in ("fp16", "bf16"):
        enabled = bool(getattr(args, name) or getattr(args, f"{name}_full_eval"))
        yield Setting(f"{name}.enabled", enabled and not autocast, name, always=True)
    if config.optimizer:
        bare = not config.optimizer.params and config.optimizer.type.lower().startswith("adam")
        for name, value, source in (
            ("lr", args.learning_rate, "learning_rate"),
            ("betas", [args.adam_beta1, args.adam_beta2], "[adam_beta1, adam_beta2]"),
            ("eps", args.adam_epsilon, "adam_epsilon"),
            ("weight_decay", args.weight_decay, "weight_decay"),
        ):
            yield Setting(f"optimizer.params.{name}", value, source, always=bare)
    if steps:
        warmup = max(1, args.get_warmup_steps(steps))
        yield Setting("total_steps", steps, always=True)
        yield Setting("scheduler.params.total_num_steps", steps, "the number of steps")
        yield Setting("scheduler.params.warmup_num_steps", warmup, "the number of warm-up steps")
        yield Setting("scheduler.params.warmup_min_lr", 0)
        yield Setting("scheduler.params.warmup_max_lr", args.learning_rate, "learning_rate")


def run_settings(args: Any, model: Any) -> Iterator[Setting]:
    """Names an MLflow run, and tags it with the model and the arguments that aren't defaults."""
    if args.run_name not in (None, args.output_dir):
        yield Setting("mlflow.run_name", args.run_name, always=True)
    defaults = {field.name: field.default for field in fields(args)}
    values = args.to_dict() | {"model": getattr(model, "name_or_path", None)}
    for name, value in values.items():
        is_plain = isinstance(value, int | float | str) and value not in ("", defaults.get(name))
        if is_plain and name != "deepspeed" and not name.endswith("_token"):
            yield Setting(f"mlflow.tags.trainer_{name}", str(value), always=True)


def model_settings(model: Any) -> Iterator[Setting]:
    """The sizes that follow from a model's width. With none stated, they keep their defaults."""
    if width := _hidden_size(getattr(model, "config", None)):
        yield Setting("zero_optimization.reduce_bucket_size", width * width)
        yield Setting("zero_optimization.stage3_prefetch_bucket_size", int(0.9 * width * width))
        yield Setting("zero_optimization.stage3_param_persistence_threshold", 10 * width)


def _hidden_size(model_config: Any) -> int | None:
    for part in (model_config, getattr(model_config, "text_config", None)):
        if size := getattr(part, "hidden_size", None) or max(getattr(part, "hidden_sizes", [0])):
            return int(size)
    return None
