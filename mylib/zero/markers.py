"""Markers: nodes in the autograd graph that say when backward gets to a call of a unit.

Autograd runs the newest ready node first. A marker is made after all of its call's nodes, so it
runs before any of them, even those that backward enters by a side door such as an auxiliary loss.
A hook on the output's own node would not, and is lost if a view is later changed in place.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Marker(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, reached: Callable[[], None]) -> Tensor:
        ctx.reached = reached
        ctx.set_materialize_grads(False)
        # A view, which returning `tensor` would make, can't be changed in place.
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        ctx.reached()
        return grad, None


def map_tensors(value: Any, change: Callable[[Any], Any], leaves: tuple[type, ...] = ()) -> Any:
    """`value` with each tensor changed, in tuples, lists, dicts and dataclasses of any subclass.

    Instances of `leaves` are changed whole, as tensors are.
    """
    if isinstance(value, (Tensor, *leaves)):
        return change(value)
    if isinstance(value, tuple):
        items = [map_tensors(item, change, leaves) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    entries: list[tuple[Any, Any]]
    assign: Callable[[Any, Any, Any], None]
    if isinstance(value, list | dict | UserDict):
        entries = list(enumerate(value) if isinstance(value, list) else value.items())
        assign = type(value).__setitem__
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        entries = [
            (each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)
        ]
        assign = object.__setattr__
    else:
        return value
    result = value
    for key, old in entries:
        if (new := map_tensors(old, change, leaves)) is not old:
            result = copy.copy(value) if result is value else result
            assign(result, key, new)
    return result
