"""Errors that name a wrong argument of an op, before torch's kernels fail on it less clearly."""

from collections.abc import Collection
from numbers import Integral

import torch
from torch import Tensor

from mylib.errors import MylibError
from mylib.torch_versions import autocast_dtype


def check_shape(op: str, name: str, tensor: object, **sizes: int | Collection[int] | None) -> None:
    """`sizes` has, for each dimension in order, the size or sizes allowed, or None for any."""
    allowed = {dim: {size} if isinstance(size, int) else size for dim, size in sizes.items()}
    if not isinstance(tensor, Tensor):
        found = f"a {type(tensor).__name__}"
    elif tensor.dim() == len(allowed) and all(
        choices is None or size in choices
        for size, choices in zip(tensor.shape, allowed.values(), strict=True)
    ):
        return
    else:
        found = str(list(tensor.shape))
    expected = ", ".join(
        dim if choices is None else f"{dim}={' or '.join(map(str, sorted(set(choices))))}"
        for dim, choices in allowed.items()
    )
    raise MylibError(f"{op} needs {name} of the shape [{expected}], and got {found}.")


def check_floats(op: str, **tensors: Tensor) -> None:
    """They must be on one device and have one floating-point dtype, unless autocast casts them."""
    check_device(op, **tensors)
    (first_name, first), *_ = tensors.items()
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise MylibError(f"{op} needs {name} in a floating-point dtype, not {tensor.dtype}.")
        if tensor.dtype != first.dtype and autocast_dtype(first.device) is None:
            raise MylibError(
                f"{op} got {name} in {tensor.dtype} and {first_name} in {first.dtype}. Cast them "
                "to one dtype."
            )


def check_device(op: str, **tensors: Tensor) -> None:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != first.device:
            raise MylibError(
                f"{op} got {name} on {tensor.device} and {first_name} on {first.device}. Move "
                "them to one device."
            )


def check_additive(op: str, name: str, mask: Tensor) -> None:
    """A tokenizer's mask of ones and zeros would mask nothing if it were added to the scores."""
    if not mask.is_floating_point() and mask.dtype is not torch.bool:
        raise MylibError(
            f"{op} adds {name} to the scores, so it can't be {mask.dtype}. For a mask of ones "
            "and zeros, pass it as .bool()."
        )


def check_count(op: str, name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise MylibError(f"{op} needs {name} to be an integer of at least {least}, not {value!r}.")


def check_choice(op: str, name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise MylibError(
            f"{op} needs {name} to be {' or '.join(map(repr, choices))}, not {value!r}."
        )
