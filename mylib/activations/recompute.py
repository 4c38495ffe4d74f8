"""`activations.recompute`: a block keeps only its input, and runs again during backward.

It runs again inside the module's hooks, so stage 3 gathers nothing more than it does without.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mylib.activations.replay import in_present_modes
from mylib.activations.wrapping import ForwardWrapper, warn_once
from mylib.errors import MylibError
from mylib.torch_versions import edit_count, is_compiling, keeps_running_statistics

# By a buffer's module and its name there.
_Buffers = dict[tuple[nn.Module, str], Tensor]


class Recomputed(ForwardWrapper):
    """A block under torch's non-reentrant checkpoint, which replays dropout and autocast."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__(block)
        # By `training`: the buffers that a call changes, known after the first.
        self._changing: dict[bool, list[tuple[nn.Module, str]]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block, values = self.module, [*args, *kwargs.values()]
        checkpoints_itself = block.training and getattr(block, "gradient_checkpointing", False)
        if checkpoints_itself or not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        if any(hasattr(value, "get_seq_length") for value in values):
            warn_once(
                f"activations.recompute skips each {type(block).__name__} that is given a cache, "
                "which it would fill twice. Call model.train(), and don't pass use_cache=True."
            )
            return self.forward(*args, **kwargs)
        if is_compiling():
            return checkpoint(self.forward, *args, use_reentrant=False, **kwargs)
        return self._checkpoint(values, len(args), list(kwargs))

    def _checkpoint(self, values: list[Any], positional: int, names: list[str]) -> Any:
        forward = in_present_modes(self.module, self.forward)

        def call(values: list[Any]) -> Any:
            keywords = dict(zip(names, values[positional:], strict=True))
            return forward(*values[:positional], **keywords)

        # Tensors go through the checkpoint, so that nothing here keeps an offloaded one alive.
        tensors = {place: each for place, each in enumerate(values) if isinstance(each, Tensor)}
        others = [None if isinstance(each, Tensor) else _unshared(each) for each in values]
        places, first_call, buffers = list(tensors), [values], self._copy_buffers()

        def run(*saved: Tensor) -> Any:
            if first_call:
                with self._noting_changed_buffers():
                    return call(first_call.pop())
            restored = dict(zip(places, saved, strict=True))
            with _using(buffers):
                return call([restored.get(i, _unshared(each)) for i, each in enumerate(others)])

        edits = list(map(edit_count, tensors.values()))
        output = checkpoint(run, *tensors.values(), use_reentrant=False)
        if edits != list(map(edit_count, tensors.values())):
            raise MylibError(
                f"activations.recompute can't run {type(self.module).__name__} again, as it "
                "changes its input in place. Write x = x + y for x += y, and use inplace=False."
            )
        return output

    def _copy_buffers(self) -> _Buffers:
        """A second run must start from the same running statistics, and not move them again."""
        changing = self._changing.get(self.module.training)
        places = _buffers_of(self.module) if changing is None else changing
        return {(owner, name): getattr(owner, name).clone() for owner, name in places}

    @contextmanager
    def _noting_changed_buffers(self) -> Iterator[None]:
        before = {} if self.module.training in self._changing else _buffers_of(self.module)
        edits = {place: edit_count(buffer) for place, buffer in before.items()}
        yield
        changed = [
            place
            for place, buffer in before.items()
            if keeps_running_statistics(place[0])  # Its kernels don't count their edits.
            or getattr(*place) is not buffer
            or edit_count(buffer) != edits[place]
        ]
        self._changing.setdefault(self.module.training, changed)


class WithoutCache(ForwardWrapper):
    """transformers caches every layer's keys and values by default, even in training."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # `from_pretrained` leaves a model in eval mode, and some scripts train it so.
        trains = self.module.training or self.argument("labels", args, kwargs) is not None
        is_open = kwargs.get("use_cache") is None
        is_open &= "use_cache" not in self.argument_names[: len(args)]
        if trains and is_open and torch.is_grad_enabled():
            kwargs["use_cache"] = False
        return self.forward(*args, **kwargs)


def _unshared(value: Any) -> Any:
    """Blocks may pass results on to later ones by adding to a list or a dict."""
    return copy(value) if isinstance(value, list | dict) else value


def _buffers_of(block: nn.Module) -> _Buffers:
    return {
        (owner, name): buffer
        for owner in block.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    }


@contextmanager
def _using(buffers: _Buffers) -> Iterator[None]:
    current = {place: getattr(*place) for place in buffers}
    try:
        for (owner, name), buffer in buffers.items():
            setattr(owner, name, buffer.clone())
        yield
    finally:
        for (owner, name), buffer in current.items():
            setattr(owner, name, buffer)
