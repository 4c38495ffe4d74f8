"""bitsandbytes' 4-bit weights: all that the engine knows of that library.

A `Params4bit` holds two codes in each byte, in a tensor of any dtype, so its elements are bits and
not numbers. They are sharded like any frozen weights, but never cast or compared. Its scales, at
most an eighth of that size by default, are in a `quant_state` that stays whole on every rank.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mylib.errors import MylibError
from mylib.torch_versions import forward_hook_tables, is_compiling

# In a state dict, these follow a packed weight's name and a dot.
SCALE_KEYS = (
    "absmax",
    "quant_map",
    "nested_absmax",
    "nested_quant_map",
    "quant_state.bitsandbytes__nf4",
    "quant_state.bitsandbytes__fp4",
)


def is_packed(tensor: object) -> bool:
    return _is_a("Params4bit", tensor)


def is_int8(tensor: Tensor) -> bool:
    """LLM.int8() weights. Their layer keeps a reference of its own to their memory."""
    return _is_a("Int8Params", tensor) and tensor.dtype == torch.int8


def layers_of(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The modules that have a packed weight, each with that weight's name."""
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if is_packed(parameter) and parameter is getattr(module, "weight", None):
                yield name, module


def prepare(model: nn.Module, device: torch.device) -> None:
    """Bring each packed weight into its lasting form. It changes no result of the model."""
    for name, layer in layers_of(model):
        if layer.weight.is_meta:
            raise MylibError(
                f"The 4-bit weight '{name}' is on the meta device, and has no values. Load the "
                "model with mylib.hf.from_pretrained(..., quantization_config=...)."
            )
        if not layer.weight.bnb_quantized:
            layer.weight.to(device)  # The first move quantizes it, in place.
        elif getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
            layer.state_dict()  # This undoes the rearranging.
        keep_format(layer)
        if _forget_view not in forward_hook_tables(layer)[1].values():
            layer.register_forward_hook(_forget_view)


def keep_format(layer: Any) -> None:
    """On some CPUs a layer's first inference would rearrange its weight, and change its shape."""
    layer.support_avx512bf16_for_cpu = False


def bias_dtypes(model: nn.Module) -> dict[int, torch.dtype]:
    """By id. A layer casts its bias in place, to the dtype that it computes in."""
    return {
        id(layer.bias): layer.compute_dtype
        for _, layer in layers_of(model)
        if getattr(layer, "bias", None) is not None and getattr(layer, "compute_dtype", None)
    }


def scales_of(state: Any) -> list[Tensor]:
    """The tensors of a `quant_state` that depend on the weight's values."""
    return [state.absmax, *((state.state2.absmax, state.offset) if state.nested else ())]


def scale_names(name: str) -> list[str]:
    return [f"{name}.{key}" for key in SCALE_KEYS]


def load_scales(model: nn.Module, entries: Mapping[str, Any]) -> None:
    """From a state dict, as the layers' own `load_state_dict` takes only the codes."""
    for name, layer in layers_of(model):
        names = scale_names(name.replace("_orig_mod.", ""))
        if found := {each: entries[each] for each in names if each in entries}:
            state = type(layer.weight.quant_state).from_dict(found, layer.weight.device)
            layer.quant_state = layer.weight.quant_state = state


@dataclass(frozen=True)
class _SavedWeight:
    """Unpacks as the pair that bitsandbytes saves for backward, with a view that is made anew."""

    weight: Tensor
    shape: torch.Size

    def __iter__(self) -> Iterator[Tensor | None]:
        return iter((None, self.weight.view(self.shape)))


def _forget_view(layer: nn.Module, _inputs: Any, output: Any) -> None:
    """bitsandbytes saves a view of the weight as a plain attribute of its autograd node.

    That looks like a view that the script keeps, so stage 3 would never free the weight.
    """
    node = None if is_compiling() else getattr(output, "grad_fn", None)
    if node is not None and not hasattr(node, "tensors"):  # A cast to the input's dtype follows.
        node = node.next_functions[0][0]
    saved = getattr(node, "tensors", None)
    if isinstance(saved, tuple) and saved[0] is None and saved[1] is not None:
        weight: Any = layer.weight
        if saved[1].data_ptr() == weight.data_ptr():
            vars(node)["tensors"] = _SavedWeight(weight, saved[1].shape)


def _is_a(name: str, tensor: object) -> bool:
    """A model can have such a parameter only once the library has been imported."""
    return isinstance(tensor, getattr(sys.modules.get("bitsandbytes.nn"), name, ()))
