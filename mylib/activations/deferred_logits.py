"""Logits that haven't been computed: the hidden states, and what would turn them into logits.

The model's own code goes on to use them as it always does, and each operation is one of these:

    a scale, a soft cap or a cast    is noted, to be applied to each chunk
    a reshape or slice of positions  is applied to the hidden states
    `cross_entropy`                  is computed a chunk at a time
    anything else                    computes the logits after all

So nothing here knows how any model scales its logits, shifts its labels or weighs its loss.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from mylib.activations.cross_entropy import Head, cross_entropy
from mylib.activations.replay import grad_mode
from mylib.errors import MylibError
from mylib.torch_versions import (
    edit_count,
    ignoring_subclasses,
    never_compiled,
    tree_leaves,
    tree_map_only,
    wrapper_tensor,
)

METADATA = frozenset(
    """
    __hash__ __len__ device dim dtype element_size get_device is_complex is_cpu is_cuda
    is_floating_point is_meta is_nested is_sparse layout ndim numel requires_grad shape size
    """.split()  # noqa: SIM905
)
_ELEMENTWISE = frozenset(
    """
    __rmul__ __truediv__ add bfloat16 clamp contiguous div double float half mul sigmoid sub tanh to
    """.split()  # noqa: SIM905
)
_RESHAPES = frozenset({"flatten", "reshape", "squeeze", "unsqueeze", "view"})
_ON_THE_GRADIENT = frozenset({"register_hook", "retain_grad"})
_WITHOUT = "Turn activations.chunked_loss off, or call the model without labels."


@dataclass
class Origin:
    """One call of the output layer, which all the logits that come from it share."""

    before_computing: Callable[[str], None]
    """Told which operation needs the whole logits. It may raise."""
    before_loss: Callable[[Head], None]
    layer_state: object
    is_grad_enabled: bool


class DeferredLogits(Tensor):
    _head: Head
    _hidden: Tensor
    _origin: Origin
    _computed: Tensor | None

    @staticmethod
    def of(head: Head, hidden: Tensor, origin: Origin, row: Tensor) -> "DeferredLogits":
        """`row` has the logits' dtype and last dimension."""
        shape = torch.Size([*hidden.shape[:-1], row.shape[-1]])
        logits = cast(DeferredLogits, wrapper_tensor(DeferredLogits, shape, row.dtype, row.device))
        logits._head, logits._hidden, logits._origin, logits._computed = head, hidden, origin, None
        is_trained = hidden.requires_grad or any(p.requires_grad for p in head.layer.parameters())
        if origin.is_grad_enabled and is_trained:
            # A custom autograd function takes its inputs without asking their class.
            with ignoring_subclasses():
                logits.requires_grad_().register_hook(_refuse_gradient)
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _operate(func, args, kwargs or {})

    @classmethod
    def _operate(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operation_name(func)
        if name in METADATA:
            with ignoring_subclasses():
                return func(*args, **kwargs)
        if args and isinstance(logits := args[0], cls):
            deferred = logits._defer(func, name, args[1:], kwargs)
            if deferred is not None:
                return deferred
        args, kwargs = tree_map_only(cls, lambda each: each._compute(name), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda each: each._compute(str(func)), (args, kwargs))
        return func(*args, **kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredLogits(shape={tuple(self.shape)}, dtype={self.dtype})"

    def _defer(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes or name in _ON_THE_GRADIENT:
            self._origin.before_computing(name)
            raise MylibError(f"These logits aren't stored, so `{name}` can't work. {_WITHOUT}")
        if func is functional.cross_entropy:
            return self._cross_entropy(*args, **kwargs)
        has_tensors = any(isinstance(each, Tensor) for each in tree_leaves((args, kwargs)))
        if has_tensors or torch.is_grad_enabled() != self._origin.is_grad_enabled:
            return None
        if name in _ELEMENTWISE:
            return self._then(lambda logits: func(logits, *args, **kwargs))
        if name in _RESHAPES:
            like = func(torch.empty(self.shape, dtype=self.dtype, device="meta"), *args, **kwargs)
            if like.shape[-1:] == self.shape[-1:] and like.dtype == self.dtype:
                return self._at(self._hidden.reshape(*like.shape[:-1], self._hidden.shape[-1]))
        return self._index(*args) if name == "__getitem__" else None

    def _index(self, index: Any) -> Tensor | None:
        index = index if isinstance(index, tuple) else (index,)
        if not index or not all(each is ... or type(each) in (int, slice) for each in index):
            return None
        reaches_vocabulary = index[-1] is not ... and (... in index or len(index) == self.dim())
        if not reaches_vocabulary or index[-1] == slice(None):
            return self._at(self._hidden[index])
        if index[:-1] == (...,) and isinstance(index[-1], slice):  # It drops padding tokens.
            return self._then(lambda logits: logits[index])
        return None

    def _then(self, step: Callable[[Tensor], Tensor]) -> Tensor | None:
        before = self._no_rows()
        if (after := step(before)) is before:
            return self
        if after.device != self.device or not after.is_floating_point():
            return None
        head = replace(self._head, steps=(*self._head.steps, step))
        return self.of(head, self._hidden, self._origin, after)

    def _at(self, hidden: Tensor) -> Tensor:
        return self.of(self._head, hidden, self._origin, self._no_rows())

    def _no_rows(self) -> Tensor:
        return torch.empty(0, self.shape[-1], dtype=self.dtype, device=self.device)

    def _cross_entropy(self, target: Tensor, **options: Any) -> Tensor | None:
        unsupported = [options.pop(name, None) for name in ("size_average", "reduce")]
        if (
            any(each is not None for each in unsupported)
            or options["reduction"] not in ("mean", "sum", "none")
            or (self.dim(), target.shape, target.dtype) != (2, self.shape[:1], torch.long)
        ):
            return None
        self._check_layer()
        self._origin.before_loss(self._head)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._origin.is_grad_enabled):
            return cross_entropy(self._head, self._hidden, target, **options)

    def _compute(self, operation: str) -> Tensor:
        if self._computed is None:
            self._origin.before_computing(operation)
            self._check_layer()
            with grad_mode(self._origin.is_grad_enabled):
                self._computed = self._head(self._hidden)
        return self._computed

    def _check_layer(self) -> None:
        if state_of(self._head.layer) != self._origin.layer_state:
            raise MylibError(
                "activations.chunked_loss computes logits only when they are read, and the output "
                "layer has changed since this call. Read them before the optimizer's step or the "
                "switching of an adapter, as with logits = output.logits.detach()."
            )


_operate = never_compiled(DeferredLogits._operate, "mylib computes these logits in chunks")


def operation_name(func: Any) -> str:
    """That of a function or a property, as `__torch_function__` is given it."""
    name: str = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name


def state_of(layer: nn.Module) -> object:
    """Changes with its weights, and with flags such as the one that turns an adapter off."""
    with ignoring_subclasses():
        edits = [edit_count(each) for each in layer.parameters() if not each.is_inference()]
    if next(layer.children(), None) is None:
        return edits
    attributes = (value for module in layer.modules() for value in vars(module).values())
    return edits, [value for value in attributes if isinstance(value, bool | str)]


def _refuse_gradient(_grad: Tensor) -> None:
    raise MylibError(
        f"A custom autograd function was given logits that aren't stored. {_WITHOUT} Or give the "
        "function logits.clone()."
    )
