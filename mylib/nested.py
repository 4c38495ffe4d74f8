"""The tensors inside a batch or a model's output.

torch's pytree stops at dataclasses and at subclasses of containers that weren't registered.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import Any

from torch import Tensor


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


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found
