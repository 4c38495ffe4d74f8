"""All that is decided before any weights load: the examples, the steps and the engine's config."""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mylib.config import Config
from mylib.errors import ConfigError, DataError
from mylib.finetuning import batching, fitting, models
from mylib.finetuning.data import Examples, Rows, tokenize
from mylib.finetuning.data.records import plural
from mylib.finetuning.output import Output, Record
from mylib.finetuning.recipe import Method, Recipe
from mylib.finetuning.results import Preview
from mylib.planner.options import Cluster
from mylib.processes import restart_count
from mylib.tracking.redact import redact

_EPOCHS = 3
_BATCH_SIZE = 16
_LEARNING_RATES = {"full": 2e-5, "lora": 2e-4, "qlora": 2e-4}
_TEXT_WINDOW = 1024
_NO_LIMIT = 10**9
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 200
_WARM_UP_SHARE = 0.05
_SAVE_MINUTES, _SAVES_KEPT = 10, 2
# The config's other keys change how a run is computed or recorded, and not what it computes.
_KEYS_THAT_DECIDE_THE_RESULT = (
    "optimizer",
    "scheduler",
    "gradient_clipping",
    "bf16.enabled",
    "fp16.enabled",
    "torch_autocast.enabled",
)


@dataclass(frozen=True)
class Job:
    """Rank 0 makes it, and sends it to the others."""

    recipe: Recipe
    examples: Examples
    tokenizer: Any
    held_out: int
    steps: int
    batch_size: int
    method: Method
    tokens: int
    """The most in one rank's forward pass."""
    config: Config
    settings: Record
    """What decides the result, and so must be the same for a run to resume."""
    call_digest: str
    began: str
    preview: Preview

    @property
    def saves_adapter(self) -> bool:
        return self.method != "full" and not self.recipe.merge


def prepare(recipe: Recipe, rows: Rows, output: Output, scratch: Path, cluster: Cluster) -> Job:
    """A run that is resumed keeps its date, method and batch size, on any day and machines."""
    record = output.earlier()
    began = record.get("began") or datetime.now().isoformat(timespec="seconds")
    # With overwrite too, the same call must resume, and not choose anew and discard its own work.
    call_digest = _call_digest(recipe, rows)
    may_resume = not recipe.overwrite or record.get("call_digest") == call_digest
    earlier = record.get("settings", {}) if may_resume else {}
    model_config, tokenizer = models.read_description(recipe)
    examples = tokenize(
        rows,
        tokenizer,
        max_length=_max_length(recipe, model_config, rows),
        overlong=recipe.overlong,
        chat_template=recipe.chat_template,
        now=datetime.fromisoformat(began),
        folder=scratch,
    )
    _check_vocabulary(recipe, model_config, tokenizer, examples)
    held_out = _count_held_out(recipe, int(examples.groups[-1]) + 1)
    training, tested = batching.split(examples.groups, held_out, recipe.seed)
    groups = max(cluster.ranks // recipe.config.sequence_size(), 1)
    batch_size = _batch_size(recipe, groups, earlier)
    in_epoch = batching.steps_in_epoch(len(training), batch_size)
    steps = recipe.steps or math.ceil((recipe.epochs or _EPOCHS) * in_epoch)

    per_step = np.mean(examples.lengths) * min(batch_size, len(training))
    demand = fitting.Demand(int(np.max(examples.lengths)), math.ceil(per_step / groups))
    is_4_bit = bool(getattr(model_config, "quantization_config", None))
    asked = recipe
    if recipe.method == "auto" and "method" in earlier:
        asked = recipe.model_copy(update={"method": earlier["method"]})
    fit = fitting.choose(asked, _base_config(recipe), demand, cluster, is_4_bit)

    rate = recipe.learning_rate or _LEARNING_RATES[fit.method]
    settings = {
        "model": redact(recipe.model),
        "revision": getattr(model_config, "_commit_hash", None),
        "weights_digest": models.weights_digest(recipe),
        "data_digest": rows.digest,
        "tokens_digest": examples.digest,
        "method": fit.method,
        **({} if fit.method == "full" else recipe.adapter_options),
        "held_out": held_out,
        "batch_size": batch_size,
        "steps": steps,
        "learning_rate": rate,
        "seed": recipe.seed,
        **{key: _as_text(recipe.config.value(key)) for key in _KEYS_THAT_DECIDE_THE_RESULT},
    }
    summary = (
        f"Data: {plural(len(training), 'example')} from {rows.origin}, and {len(tested):,} held "
        f"out. Of all their {np.sum(examples.lengths):,} tokens, {np.sum(examples.targets):,} are "
        "trained.",
        *rows.notes,
        *examples.notes,
        f"Schedule: {plural(steps, 'step')} of {plural(min(batch_size, len(training)), 'example')}"
        f", which is {steps / in_epoch:.3g} epochs, at a learning rate of up to {rate:g}.",
    )
    preview = Preview(tuple(examples.spans(int(training[0]), tokenizer)), summary, fit.reasons)
    config = _complete(fit.config, recipe, settings, rows.origin)
    config = config.updated({"checkpoint.dir": str(output.checkpoints)})
    # Given outright, the engine's batch of packed rows isn't held over from before a restart.
    config = config.updated({"train_batch_size": config.resolve(cluster.ranks).train_batch_size})
    return Job(
        recipe=recipe,
        examples=examples,
        tokenizer=tokenizer,
        held_out=held_out,
        steps=steps,
        batch_size=batch_size,
        method=fit.method,
        tokens=fit.tokens,
        config=config,
        settings=settings,
        call_digest=call_digest,
        began=began,
        preview=preview,
    )


def warm_up_steps(steps: int) -> int:
    return int(_WARM_UP_SHARE * steps)


def _call_digest(recipe: Recipe, rows: Rows) -> str:
    options = recipe.model_dump(exclude={"config", "overwrite"})
    call = redact([options, recipe.config.to_dict(), rows.digest])
    return hashlib.sha256(json.dumps(call, sort_keys=True).encode()).hexdigest()[:32]


def _as_text(value: Any) -> str | None:
    """A value or a block of the config, with any secret masked."""
    return None if value in (None, {}) else json.dumps(redact(value), sort_keys=True)


def _check_vocabulary(
    recipe: Recipe, model_config: Any, tokenizer: Any, examples: Examples
) -> None:
    """On a GPU, a token with no embedding would end the run with a bare device-side assert."""
    size, token = getattr(model_config.get_text_config(), "vocab_size", 0), examples.highest_token
    if size and token >= size:
        raise DataError(
            f"The examples have the token {tokenizer.convert_ids_to_tokens(token)!r}, number "
            f"{token:,}, but {recipe.model} has embeddings for only {size:,} tokens. Keep it out "
            "of the data and the chat template, or call the model's "
            f"resize_token_embeddings({len(tokenizer)}) and save it again."
        )


def _max_length(recipe: Recipe, model_config: Any, rows: Rows) -> int:
    limit = getattr(model_config.get_text_config(), "max_position_embeddings", None) or _NO_LIMIT
    if (recipe.max_length or 0) > limit:
        raise ConfigError(
            f"max_length is {recipe.max_length:,}, but {recipe.model} takes at most {limit:,} "
            "tokens. Give that many or fewer."
        )
    return recipe.max_length or (min(limit, _TEXT_WINDOW) if rows.kind == "text" else limit)


def _count_held_out(recipe: Recipe, examples: int) -> int:
    size = recipe.held_out
    if size is None:
        return min(math.ceil(_HELD_OUT_SHARE * examples), _MOST_HELD_OUT, examples - 1)
    count = math.ceil(size * examples) if size < 1 else int(size)
    if count >= examples:
        raise ConfigError(
            f"held_out is {size:g}, which leaves none of the {examples:,} examples to train on. "
            "Give less, or 0."
        )
    return count


def _batch_size(recipe: Recipe, groups: int, earlier: Record) -> int:
    micro, passes = (
        value if isinstance(value := recipe.config.value(key), int) else None
        for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    )
    # A restart may have other ranks, and the place in the data follows from the batch size.
    if recipe.batch_size or (micro and not (restart_count() and "batch_size" in earlier)):
        return recipe.batch_size or (micro or 1) * (passes or 1) * groups
    return int(earlier.get("batch_size", max(_BATCH_SIZE, groups)))


def _base_config(recipe: Recipe) -> Config:
    """The user's, with a precision and an optimizer. To the engine, a sample is a packed row."""
    config = recipe.config.updated(dict.fromkeys(recipe.config.autos()))
    changes: dict[str, Any] = {"train_batch_size": None, "train_micro_batch_size_per_gpu": 1}
    if all(config.value(f"{key}.enabled") is None for key in ("bf16", "fp16", "torch_autocast")):
        changes |= dict(_fastest_precision())
    if config.value("optimizer.type") is None:
        changes |= {"optimizer.type": "AdamW", "optimizer.params.weight_decay": 0.0}
    return config.updated(changes)


def _fastest_precision() -> Iterator[tuple[str, Any]]:
    """Where the hardware has no bf16 arithmetic, it is slower than fp32."""
    if not torch.cuda.is_available():
        features = Path("/proc/cpuinfo")
        yield "bf16.enabled", features.exists() and "avx512_bf16" in features.read_text()
    elif torch.version.hip or torch.cuda.get_device_capability()[0] >= 8:
        yield "bf16.enabled", True
    else:
        yield "fp16.enabled", True
        yield "fp16.initial_scale_power", 10  # From higher, the first steps would be skipped.


def _complete(config: Config, recipe: Recipe, settings: Record, origin: str) -> Config:
    steps, rate = settings["steps"], settings["learning_rate"]
    for_the_scheduler = {
        "scheduler.params.warmup_max_lr": rate,
        "scheduler.params.warmup_num_steps": warm_up_steps(steps),
    }
    tags = {f"finetune.{name}": value for name, value in settings.items() if value is not None}
    tags["finetune.data"] = origin
    defaults = {
        "checkpoint.keep": _SAVES_KEPT,
        "checkpoint.exclude_frozen_parameters": True,
        "mlflow.run_name": f"{Path(recipe.model).name}-{settings['method']}",
    }
    if not config.checkpoint.every_steps:
        defaults["checkpoint.every_minutes"] = _SAVE_MINUTES
    return config.updated(
        {key: value for key, value in defaults.items() if config.value(key) is None}
        | {key: value for key, value in for_the_scheduler.items() if key in recipe.config.autos()}
        | {"total_steps": steps, "optimizer.params.lr": rate}
        | {"mlflow.tags": tags | config.mlflow.tags, "mlflow.register_as": recipe.register_as}
    )
