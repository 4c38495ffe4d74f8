"""Which floats of a batch are rounded to 16 bits, and where.

The model's weights have 16 bits, so the floats that go into its call get 16 too. A batch may also
hold numbers that only the loss reads, such as reference log-probabilities, sample weights or
targets, and bf16 would make -701.3 into -700. Those keep their type, and logits come out in fp32.
"""

import inspect
import re
from collections.abc import Collection, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mylib.nested import map_tensors, tensors_in

_16_BITS = (torch.bfloat16, torch.float16)
# transformers' names for images, sound and embeddings.
_MEDIA = re.compile(r"pixel_values|input_features$|input_values$|inputs_embeds$")


def is_layer_input(name: str, model: nn.Module) -> bool:
    """Whether this entry of a batch is known to go straight into the model's first layers."""
    first = next(iter(inspect.signature(model.forward).parameters), None)
    return name in (first, getattr(model, "main_input_name", None)) or bool(_MEDIA.search(name))


def has_wide(value: Any, dtype: torch.dtype) -> bool:
    """Whether it is, or holds, a float of another type."""
    return any(each.is_floating_point() and each.dtype != dtype for each in tensors_in(value))


def rounded(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(value, lambda each: each.to(dtype) if each.is_floating_point() else each)


def widened(value: Any) -> Any:
    return map_tensors(value, lambda each: each.float() if each.dtype in _16_BITS else each)


@dataclass(frozen=True)
class CallCast:
    """Rounds the floats of a model's call, other than its labels."""

    dtype: torch.dtype
    label_names: Collection[str]
    labels: Collection[Any]
    """The batch's own, which a call may pass by position or under another name."""

    def __call__(self, value: Any, name: str = "") -> Any:
        is_label = name in self.label_names or any(value is label for label in self.labels)
        return value if is_label else rounded(value, self.dtype)


def cast_at_layers(model: nn.Module) -> list[RemovableHandle]:
    """Makes torch's 16-bit layers take any floats, for a loss that calls the model's parts."""
    return [
        module.register_forward_pre_hook(_cast_inputs)
        for module in model.modules()
        if module._parameters and _is_torchs_layer(module)
    ]


def _is_torchs_layer(module: nn.Module) -> bool:
    kinds = (kind for kind in type(module).__mro__ if kind is not nn.Module)
    return any(kind.__module__.startswith("torch.nn.modules.") for kind in kinds)


def _cast_inputs(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    weight = next(layer.parameters(recurse=False), None)
    if weight is None or weight.dtype not in _16_BITS:
        return None
    return tuple(
        each.to(weight.dtype) if isinstance(each, Tensor) and each.is_floating_point() else each
        for each in args
    )


def widen_outputs(model: nn.Module) -> None:
    """A loss may sum over thousands of logits, which 16 bits can't do."""
    if _widen not in model._forward_hooks.values():
        model.register_forward_hook(_widen)


def _widen(_model: nn.Module, _args: Any, output: Any) -> Any:
    if not isinstance(output, MutableMapping):
        return output
    # Hidden states and caches may yet meet 16-bit weights.
    for name in [name for name in output if "logits" in str(name)]:
        output[name] = widened(output[name])
    return output
