"""Which floats of a batch are rounded to 16 bits, and where.

The stock Trainer keeps them all in fp32 and leaves the rounding to autocast. A batch may hold
numbers that only the loss reads, such as reference log-probabilities, sample weights or targets,
and bf16 would make -701.3 into -700. So a float is rounded only on its way into a layer, and the
loss gets the logits in fp32.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_16_BITS = (torch.bfloat16, torch.float16)
# transformers' names for images, sound and embeddings.
_MEDIA = re.compile(r"pixel_values|input_features$|input_values$|inputs_embeds$")


def is_layer_input(name: str, model: nn.Module) -> bool:
    """Whether this entry of a batch is known to go straight into the model's first layers."""
    first = next(iter(inspect.signature(model.forward).parameters), None)
    return name in (first, getattr(model, "main_input_name", None)) or bool(_MEDIA.search(name))


def has_wide_floats(value: Any, dtype: torch.dtype) -> bool:
    """Whether a batch has floats of another type than `dtype`, other than its labels."""
    if isinstance(value, Mapping):
        value = [item for name, item in value.items() if name != "labels"]
    if isinstance(value, list | tuple):
        return any(has_wide_floats(item, dtype) for item in value)
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != dtype


def cast_at_layers(model: nn.Module) -> list[RemovableHandle]:
    """Makes torch's 16-bit layers take any floats, which autocast doesn't do for its norms."""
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
    if not hasattr(output, "to_tuple"):
        return convert_to_fp32(output)
    # A transformers output. Its hidden states and cache may yet go into 16-bit layers.
    for name in [name for name in output if "logits" in name]:
        output[name] = convert_to_fp32(output[name])
    return output
