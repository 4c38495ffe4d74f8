"""Stages 1 and 2 on GPUs: the all-gather that follows an update overlaps the next forward pass.

The GPU waits for a block's new weights only when that block is called. Until then its parameters
are of a subclass that waits as soon as anything reads them, so a script sees only new weights.
Weights that could be read in some other way are waited for at once.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from mylib.torch_versions import SharedPreHook, is_compiling, run_when_traced, storage_users
from mylib.zero import units
from mylib.zero.bucket import Bucket
from mylib.zero.released import intercepting_class

_overlaps: "WeakValueDictionary[int, GatherOverlap]" = WeakValueDictionary()


class _Arrival:
    """One bucket's latest gather. It holds no training state, as the model may outlive that."""

    def __init__(self, bucket: Bucket, blocks: set[nn.Module | None]) -> None:
        assert bucket.whole is not None
        self.blocks = blocks  # Those that use it. None is the rest of the model.
        self._whole, self._parameters = bucket.whole, bucket.parameters
        self._own_users = storage_users(bucket.whole)
        self._classes = [type(parameter) for parameter in self._parameters]
        self._intercepting = {
            kind: intercepting_class(kind, self._on_use) for kind in self._classes
        }
        self._pending: tuple[torch.cuda.Event, torch.cuda.Stream] | None = None

    @property
    def is_viewed(self) -> bool:
        """Whether the script keeps a view, such as `p.data`, whose reads nothing can intercept."""
        return storage_users(self._whole) > self._own_users

    def expect(self, gathered: torch.cuda.Event) -> None:
        self._pending = gathered, torch.cuda.current_stream(self._whole.device)
        for parameter, kind in zip(self._parameters, self._classes, strict=True):
            parameter.__class__ = self._intercepting[kind]

    def finish(self) -> None:
        if self._pending is not None:
            (gathered, training), self._pending = self._pending, None
            for stream in (training, torch.cuda.current_stream(self._whole.device)):
                stream.wait_event(gathered)
            for parameter, kind in zip(self._parameters, self._classes, strict=True):
                parameter.__class__ = kind

    def _on_use(self, _operands: list[nn.Parameter]) -> None:
        self.finish()


class GatherOverlap:
    """Owns a hook on each block, which is there from an update until the block's next call.

    A block's wait is put off only if its hook ran since the last update: compiled code and CUDA
    graphs use the weights without it.
    """

    def __init__(self, model: nn.Module, buckets: Sequence[Bucket], device: torch.device) -> None:
        found, unit_of = units.assign_parameters(model, _blocks_of(model))
        modules = [None, *(unit.module for unit in found[1:])]
        self._arrivals = {
            bucket: _Arrival(bucket, {modules[unit_of[id(each)]] for each in bucket.parameters})
            for bucket in buckets
        }
        self._stream = torch.cuda.Stream(device)
        self._needs: dict[nn.Module, list[_Arrival]] = {each.module: [] for each in found[1:]}
        for bucket, arrival in self._arrivals.items():
            assert bucket.whole is not None
            bucket.whole.record_stream(self._stream)  # The model may be dropped during a gather.
            for block in arrival.blocks:
                if block is not None:
                    self._needs[block].append(arrival)
        self._hook = SharedPreHook(_Hook(self._enter, id(self)))
        self._compiled = False
        _overlaps[id(self)] = self
        self._attach()

    def publish(self, buckets: Sequence[Bucket]) -> None:
        """Start the buckets' gathers, in the order that they will be needed. A collective."""
        called = {block for block in self._needs if not (self._compiled or self._hook.is_on(block))}
        urgent = []
        for bucket in sorted(buckets, key=lambda each: None not in self._arrivals[each].blocks):
            arrival = self._arrivals[bucket]
            if arrival.is_viewed or not arrival.blocks <= called:
                urgent.append(arrival)
            work = bucket.start_refresh()
            with torch.cuda.stream(self._stream):
                work.wait()
            arrival.expect(self._stream.record_event())
        for arrival in urgent:
            arrival.finish()
        if not self._compiled:
            self._attach()

    def finish(self) -> None:
        for arrival in self._arrivals.values():
            arrival.finish()

    def close(self) -> None:
        self.finish()
        for block in self._needs:
            self._hook.remove_from(block)

    def _attach(self) -> None:
        for block in self._needs:
            self._hook.prepend_to(block)

    def _enter(self, block: nn.Module) -> None:
        # A shallow copy of the block shares its hooks, and its parameters.
        for arrival in self._needs.get(block, self._arrivals.values()):
            arrival.finish()
        self._hook.remove_from(block)


class _Hook:
    """Breaks no compiled graph, and does nothing in a copy of the model."""

    def __init__(self, enter: Callable[[nn.Module], None] | None = None, key: int = 0) -> None:
        self._enter, self._key = enter, key

    def __call__(self, block: nn.Module, _inputs: Any) -> None:
        if is_compiling():
            _stop_overlapping(self._key)
        elif self._enter is not None:
            self._enter(block)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()


@run_when_traced
def _stop_overlapping(key: int) -> bool:
    """A compiled graph runs no hook, and would be compiled again for the subclass."""
    if overlap := _overlaps.get(key):
        overlap._compiled = True
        overlap.finish()
    return True


def _blocks_of(model: nn.Module) -> list[nn.Module]:
    # torch's encoder takes another path, with other results, if its first layer has a subclass.
    firsts = [each.layers[:1] for each in model.modules() if type(each) is nn.TransformerEncoder]
    found = units.find_units(model, patterns=(), smallest_leaf=0)
    return [block for block in found if not any(block in first for first in firsts)]
