"""Python values as JSON and tensors, for what other formats would pickle.

JSON's own scalars and lists stand for themselves. Anything else is an object with one member,
whose name says what it is. Tensors and arrays are numbered, and stored beside the JSON.
"""

import json
import re
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mylib.checkpoint.manifest import DTYPES, Damaged
from mylib.errors import CheckpointError

_MAX_DEPTH = 50

Text = str | Path | bytes | bytearray
# Given a value, the keys and command-line flag that lead to it, and its path: what to store.
# It never sees a dict's keys.
Edit = Callable[[Text, tuple[str, ...], str], Text]

_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_NAMESPACES: dict[str, Any] = {"argparse": Namespace, "namespace": SimpleNamespace}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}
_KINDS = {
    kind: name for table in (_SEQUENCES, _MAPPINGS, _NAMESPACES) for name, kind in table.items()
}

# No objects and no records: the bytes of an array must mean nothing but themselves.
_ARRAY_DTYPE = re.compile(r"[<>|][biufcSUmM][1-9][0-9]{0,8}(\[[0-9]*[a-zA-Z]{1,2}\])?")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bytes_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def encode(value: object, label: str, edit: Edit | None = None) -> list[Tensor]:
    """The JSON's bytes, then the tensors that it refers to. `label` names the value in errors."""
    tensors: list[Tensor] = []

    def number(tensor: Tensor) -> int:
        tensors.append(tensor)
        return len(tensors)

    def tree(item: Any, path: str, depth: int, names: tuple[str, ...] | None) -> object:
        """`names` is None within a dict's key."""

        def under(name: object) -> tuple[str, ...] | None:
            return (*names, name) if names is not None and isinstance(name, str) else names

        def each(items: Any) -> list[object]:
            return [
                tree(part, f"{path}[{i}]", depth + 1, under(before) if _is_flag(before) else names)
                for i, (before, part) in enumerate(pairwise(["", *items]))
            ]

        def pairs(items: dict[Any, Any], step: str = "[{!r}]") -> list[object]:
            return [
                [
                    tree(key, f"a key of {path}", depth + 1, None),
                    tree(part, path + step.format(key), depth + 1, under(key)),
                ]
                for key, part in items.items()
            ]

        kind = type(item)
        if depth > _MAX_DEPTH:
            raise CheckpointError(
                f"{path[:100]}... contains itself, or is nested more than {_MAX_DEPTH} deep, so "
                "it can't be saved. Flatten it, or leave it out."
            )
        if edit and names is not None and isinstance(item, Text):
            item = edit(item, names, path)
        if item is None or kind in (bool, float, str):
            return item
        if kind is int:
            return item if abs(item) < 1 << 63 else {"int": hex(item)}
        if kind is list:
            return each(item)
        if kind in _SEQUENCES.values():
            return {_KINDS[kind]: each(item)}
        if kind in _MAPPINGS.values():
            return {_KINDS[kind]: pairs(item)}
        if kind in _NAMESPACES.values():
            return {_KINDS[kind]: pairs(vars(item), ".{}")}
        if kind is deque:
            return {"deque": [item.maxlen, each(item)]}
        if kind is defaultdict and item.default_factory in _FACTORIES.values():
            return {"defaultdict": [item.default_factory.__name__, pairs(item)]}
        if (leaf := _encode_leaf(item, number)) is not None:
            return leaf
        raise CheckpointError(
            f"{path} is {_describe(item)}, which a checkpoint can't hold, as it stores no pickle. "
            "Turn it into numbers, strings, containers, tensors or arrays, or leave it out."
        )

    text = json.dumps(tree(value, label, 0, ()), separators=(",", ":"))
    return [bytes_tensor(text.encode()), *tensors]


def _is_flag(item: object) -> bool:
    return isinstance(item, str) and item.startswith("--") and "=" not in item


def _encode_leaf(item: Any, number: Callable[[Tensor], int]) -> dict[str, object] | None:
    if isinstance(item, Tensor):
        return {"tensor": number(item.detach())} if is_storable(item) else None
    if type(item) is np.ndarray or isinstance(item, np.generic):
        array = np.asarray(item)
        if not _ARRAY_DTYPE.fullmatch(array.dtype.str):
            return None
        fields = [array.dtype.str, array.shape, number(bytes_tensor(array.tobytes()))]
        return {"array" if type(item) is np.ndarray else "scalar": fields}
    if type(item) in (bytes, bytearray):
        return {type(item).__name__: number(bytes_tensor(item))}
    if type(item) is complex:
        return {"complex": [item.real, item.imag]}
    if isinstance(item, Path):
        return {"path": str(item)}
    if isinstance(item, torch.device):
        return {"device": str(item)}
    if isinstance(item, torch.dtype) and dtype_name(item) in DTYPES:
        return {"dtype": dtype_name(item)}
    return None


def is_storable(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return dense and not tensor.is_meta and dtype_name(tensor.dtype) in DTYPES


def _describe(item: object) -> str:
    if isinstance(item, Tensor):
        return f"a tensor of {item.dtype} with layout {item.layout} on {item.device}"
    if isinstance(item, np.ndarray):
        return f"an array of {item.dtype}"
    return f"of type {type(item).__module__}.{type(item).__qualname__}".replace("builtins.", "")


def decode(read: Callable[[int], Tensor]) -> Any:
    """`read` gives the tensors that `encode` returned, by position."""
    read = _once_each(read)

    def value(node: Any) -> Any:
        if isinstance(node, list):
            return [value(part) for part in node]
        if not isinstance(node, dict):
            return node
        ((name, body),) = node.items()
        if name in _SEQUENCES:
            return _SEQUENCES[name](value(body))
        if name in _MAPPINGS:
            return _MAPPINGS[name](dict(value(body)))
        if name in _NAMESPACES:
            namespace = _NAMESPACES[name]()
            vars(namespace).update(value(body))
            return namespace
        if name == "deque":
            return deque(value(body[1]), body[0])
        if name == "defaultdict":
            return defaultdict(_FACTORIES[body[0]], value(body[1]))
        return _decode_leaf(name, body, read)

    try:
        return value(json.loads(read(0).numpy().tobytes()))
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError) as error:
        raise Damaged(f"lists a value that makes no sense ({str(error)[:200]})") from None


def _decode_leaf(name: str, body: Any, read: Callable[[int], Tensor]) -> object:
    match name, body:
        case "tensor", int():
            return read(body)
        case "array" | "scalar", [str(dtype), list(shape), int(index)] if _ARRAY_DTYPE.fullmatch(
            dtype
        ):
            array = read(index).numpy().view(dtype).reshape(shape)
            return array if name == "array" else array[()]
        case "bytes" | "bytearray", int():
            data = read(body).numpy().tobytes()
            return data if name == "bytes" else bytearray(data)
        case "int", str():
            return int(body, 16)
        case "complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case "path", str():
            return Path(body)
        case "device", str():
            return torch.device(body)
        case "dtype", str() if body in DTYPES and hasattr(torch, body):
            return getattr(torch, body)
    raise ValueError(f"an unknown kind, {name!r}")


def _once_each(read: Callable[[int], Tensor]) -> Callable[[int], Tensor]:
    """A few bytes of JSON must not be able to ask for one large tensor a million times."""
    seen: set[int] = set()

    def guarded(index: int) -> Tensor:
        if index in seen:
            raise ValueError(f"tensor {index} is used twice")
        seen.add(index)
        return read(index)

    return guarded
