"""The logits of a split call, which stay in parts unless the script reads them."""

from typing import Any, cast

import torch
from torch import Tensor

from mylib.activations.deferred_logits import METADATA, operation_name
from mylib.activations.replay import grad_mode
from mylib.errors import MylibError
from mylib.sequence.splitting import Split
from mylib.torch_versions import ignoring_subclasses, tree_map_only, wrapper_tensor


class LazyLogits(Tensor):
    """They have the whole batch's shape. Their first use gathers them, which is a collective."""

    _part: Tensor
    _split: Split
    _whole: Tensor | None

    @staticmethod
    def of(part: Tensor, split: Split) -> "LazyLogits":
        shape = torch.Size([part.shape[0], split.length, *part.shape[2:]])
        logits = cast(LazyLogits, wrapper_tensor(LazyLogits, shape, part.dtype, part.device))
        logits._part, logits._split, logits._whole = part, split, None
        if part.requires_grad:
            # A custom autograd function takes its inputs without asking their class.
            with ignoring_subclasses():
                logits.requires_grad_().register_hook(_refuse_gradient)
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        if name in METADATA:
            with ignoring_subclasses():
                return func(*args, **kwargs or {})
        if name == "float" and args[0]._whole is None:  # Trainers widen what they may never read.
            return cls.of(args[0]._part.float(), args[0]._split)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._gather, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype})"

    def _gather(self) -> Tensor:
        if self._whole is None:
            self._split.group.exchange("the reading of logits that sequence_parallel_size split")
            with grad_mode(self._part.requires_grad):
                self._whole = self._split.gather(self._part)
        return self._whole


def _refuse_gradient(_grad: Tensor) -> None:
    raise MylibError(
        "A custom autograd function was given logits that sequence_parallel_size has left in "
        "parts. Give it logits.clone()."
    )
