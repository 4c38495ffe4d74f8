"""From what the user names (a module, a Hugging Face model or a count) to a model's shape."""

import math
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from mylib.config import Config
from mylib.config.memory import ModelShape, Strategy, parse_count, typical_proportions
from mylib.errors import ConfigError

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Workload:
    """One micro-batch on one rank: a sample of it, or its size."""

    batch: Any
    batch_size: int
    sequence_length: int | None
    checkpointing: bool


@dataclass(frozen=True)
class Subject:
    name: str
    shape: ModelShape
    basis: str
    """A sentence on where the activations' figure comes from."""


def describe(model: Any, config: Config, workload: Workload, *, gpu: bool) -> Subject:
    return Describer(model, gpu=gpu)(config, workload)


class Describer:
    """Gives one model's shape under any config and workload. A named model is built only once."""

    def __init__(self, model: Any, *, gpu: bool) -> None:
        self._count, self._gpu = _count_in(model), gpu
        self._name, self._module = type(model).__name__, model
        if self._count is not None:
            return
        if isinstance(model, str | os.PathLike):
            self._name, self._module = os.fspath(model), _skeleton(model)
        elif not hasattr(model, "named_parameters"):
            raise ConfigError(
                f"Can't plan for a {self._name}. Give a torch module, a Hugging Face model's name "
                "or folder, or a number of parameters such as '7B'."
            )

    def __call__(self, config: Config, workload: Workload) -> Subject:
        if self._count is not None:
            return _of_count(self._count, config, workload, self._gpu)
        return _of_module(self._name, self._module, config, workload, self._gpu)

    def can_use(self, switch: str) -> bool:
        """Whether the model has the parts that one of the `activations` switches needs."""
        if self._count is None:
            from mylib.activations.switches import Switches

            try:
                Switches(self._module, Config.load({"activations": {switch: True}}))
            except ConfigError:
                return False
        return self._gpu or switch != "offload"

    def can_split(self, size: int) -> bool:
        """Whether `sequence_parallel_size` would split the model's sequences by itself."""
        if self._count is not None:
            return size & (size - 1) == 0  # Such sizes divide the heads of most models.
        from mylib.sequence.parallelism import SequenceParallelism

        config = Config.load({"sequence_parallel_size": size, "zero_optimization": {"stage": 3}})
        try:
            return SequenceParallelism(self._module, config).splits_calls
        except ConfigError:
            return False

    @property
    def positions(self) -> int | None:
        """The length that a Hugging Face model was made for."""
        return getattr(getattr(self._module, "config", None), "max_position_embeddings", None)


def _skeleton(name: "str | os.PathLike[str]") -> Any:
    from mylib.hf.versions import require

    require("Planning for a Hugging Face model", "transformers")
    import torch

    from mylib.hf.skeleton import build_skeleton

    try:
        # Otherwise each parameter takes address space for a moment, which a large one is refused.
        with torch.device("meta"):
            return build_skeleton(name)
    except (RuntimeError, NotImplementedError):  # Its constructor reads a tensor's values.
        return build_skeleton(name)


def _count_in(model: Any) -> int | None:
    if isinstance(model, str):
        model = parse_count(model)
    if not isinstance(model, int | float):
        return None
    if not 1000 <= model < math.inf:
        raise ConfigError(f"A model of {model:g} parameters? Give a count such as '125M' or 7e9.")
    return round(model)


def _of_count(count: int, config: Config, workload: Workload, gpu: bool) -> Subject:
    shape = ModelShape.of_count(count)
    if workload.batch is not None:
        raise ConfigError("A parameter count can't run a batch. Give sequence_length instead.")
    if workload.sequence_length is None:
        return Subject("A model", shape, "Activations are left out: give a sequence length.")
    depth, hidden, vocabulary = typical_proportions(count)
    width = Strategy.of(config).width
    on = {name for name, value in config.activations.to_dict().items() if value is True}
    tokens = workload.batch_size * -(-workload.sequence_length // config.sequence_size())
    # With fused attention a block keeps about 17 values for each token and hidden dimension, and
    # 8 of those in its MLP.
    block = (9 if "tiled_mlp" in on else 17) * hidden * width * tokens
    is_recomputed = workload.checkpointing or "recompute" in on
    saved = hidden * width * tokens if is_recomputed else block
    offloaded = depth - 1 if "offload" in on and gpu else 0
    kept = saved * (2 if offloaded else depth) + block * is_recomputed
    # The loss holds the logits three times over in fp32, or else a chunk and the head's gradient.
    loss = vocabulary * (7 * hidden if "chunked_loss" in on else 3 * 4 * tokens)
    shape = replace(shape, activations=kept + loss, offloaded_activations=saved * offloaded)
    basis = f"Activations are a guess for a transformer of {depth} blocks, {hidden} wide."
    return Subject("A model", shape, basis)


def _of_module(
    name: str, model: "nn.Module", config: Config, workload: Workload, gpu: bool
) -> Subject:
    import torch

    from mylib.planner.tracing import trace
    from mylib.zero.plan.units import ROOT, assign_parameters, find_units

    # What is still "auto" counts as its default.
    defaulted = config.updated(dict.fromkeys(config.autos()))
    zero = defaulted.zero_optimization
    _, units = assign_parameters(
        model, find_units(model, zero.units, zero.stage3_param_persistence_threshold)
    )
    blocks = {parameter: unit for parameter, unit in units.items() if unit != ROOT}
    shape = ModelShape.of_module(model, blocks)
    if not shape.parameters:
        raise ConfigError(f"{name} has no parameters, so there is nothing to plan.")
    if workload.checkpointing and not getattr(model, "supports_gradient_checkpointing", False):
        raise ConfigError(
            f"The planner can't turn on activation checkpointing in {name}. Leave the option out, "
            "and call torch.utils.checkpoint in the model's own forward."
        )
    batch = workload.batch if workload.batch is not None else _text_batch(model, name, workload)
    if batch is None:
        return Subject(name, shape, "Activations are left out: give a batch or a sequence length.")
    half = torch.bfloat16 if defaulted.bf16.enabled or defaulted.fp16.enabled else None
    prepare = _checkpoint if workload.checkpointing else lambda _model: None
    try:
        with torch.autocast(
            "cpu", torch.bfloat16, enabled=defaulted.torch_autocast.enabled is True
        ):
            peaks = trace(
                model, batch, defaulted, dtype=half, gpu=gpu, in_blocks=blocks, prepare=prepare
            )
    except ConfigError:  # A switch doesn't fit the model, and `initialize` would say so too.
        raise
    except Exception as error:  # The model's own code can raise anything.
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        basis = (
            f"Activations are left out, as the model can't run this batch without values ({cause})."
        )
        return Subject(name, shape, basis)
    shape = replace(
        shape,
        activations=peaks.plain,
        root_gradients=peaks.keeping_root - peaks.plain,
        offloaded_activations=peaks.on_host,
    )
    return Subject(name, shape, "Activations are traced from one micro-batch.")


def _text_batch(model: Any, name: str, workload: Workload) -> dict[str, Any] | None:
    import torch

    if workload.sequence_length is None:
        return None
    if getattr(model, "main_input_name", None) != "input_ids":
        raise ConfigError(f"{name} doesn't take token ids. Give a batch, not a sequence length.")
    tokens = torch.ones(workload.batch_size, workload.sequence_length, dtype=torch.long)
    predicts_tokens = model.get_output_embeddings() is not None
    return {"input_ids": tokens} | ({"labels": tokens} if predicts_tokens else {})


def _checkpoint(model: Any) -> None:
    # The name changed in transformers 5.23.
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
