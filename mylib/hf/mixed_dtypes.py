"""Lets a user's loss mix fp32 floats with a 16-bit model's weights and activations.

Autocast would round what needs no rounding, and knows nothing of `lerp` or `h[mask] = x`. Here an
operation is left as it is unless torch refuses its mix of types.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from mylib.nested import map_tensors, tensors_in


class _Mixing(TorchFunctionMode):
    """Active during one call of the user's loss. It retries what fails, with one dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        # Some losses take a mix, only for their backward pass to refuse it.
        is_loss = name.endswith(("_loss", "_with_logits", "cross_entropy"))
        if is_loss and self._is_mixed((args, kwargs)):
            return _call_in(torch.float32, func, args, kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error, torch.cuda.OutOfMemoryError) or not self._is_mixed((args, kwargs)):
                raise
        # A cast would copy a tensor that is written to, so the others take its type.
        written = kwargs.get("out")
        if args and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))):
            written = args[0]
        is_float = isinstance(written, Tensor) and written.is_floating_point()
        return _call_in(written.dtype if is_float else self.dtype, func, args, kwargs)

    def _is_mixed(self, arguments: Any) -> bool:
        found = {each.dtype for each in tensors_in(arguments) if each.is_floating_point()}
        return self.dtype in found and len(found) > 1


def _call_in(dtype: torch.dtype, func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_tensors(
        (args, kwargs), lambda each: each.to(dtype) if each.is_floating_point() else each
    )
    return func(*args, **kwargs)


def allowed_in(
    loss: Callable[..., Any], get_dtype: Callable[[], torch.dtype | None]
) -> Callable[..., Any]:
    """`loss`, free to mix types whenever `get_dtype` says that the model has 16 bits."""

    @wraps(loss)
    def mixed(*args: Any, **kwargs: Any) -> Any:
        if (dtype := get_dtype()) not in (torch.bfloat16, torch.float16) or is_allowed():
            return loss(*args, **kwargs)
        with _Mixing(dtype):
            return loss(*args, **kwargs)

    return mixed


def is_allowed() -> bool:
    return isinstance(_get_current_function_mode(), _Mixing)


@contextmanager
def paused() -> Iterator[None]:
    """For the engine's own work: the mode slows a model, and its recomputation would differ."""
    if not is_allowed():
        yield
        return
    mode = _get_current_function_mode()
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()
