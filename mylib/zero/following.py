"""Following the model through forward and backward in stage 3, to hold the units that it is in."""

import math
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mylib.comm import Group
from mylib.torch_versions import (
    backward_reaches,
    in_backward,
    never_compiled,
    next_node_number,
    node_numbers,
)
from mylib.zero.bucket import Bucket, Presence
from mylib.zero.gathering import Gatherer
from mylib.zero.markers import Marker, map_tensors
from mylib.zero.reduction import Reducer
from mylib.zero.units import ROOT, Unit, kept_tensors

_CALLS_REMEMBERED = 1 << 14
_CALLS_SEARCHED = 2  # For views that a unit keeps, which is a habit.
_WHY_NOT_COMPILED = (
    "ZeRO stage 3 gathers weights here, between graphs. Leave out fullgraph=True, or give it only "
    "to the units, before initialize, as in blocks[i] = torch.compile(blocks[i], fullgraph=True)"
)


@dataclass(eq=False)
class _Call:
    unit: int
    forward_pass: int
    began: int
    recomputed: bool  # By activation checkpointing, inside backward.
    ended: float = math.inf
    entered: bool = False  # By the running backward pass.
    markers: list[weakref.ref[Any]] = field(default_factory=list)


class _Hook:
    """Stays out of compiled graphs, and does nothing in a copy of the model."""

    def __init__(self, action: Callable[..., Any] | None = None) -> None:
        self._action = action and never_compiled(action, _WHY_NOT_COMPILED)

    def __call__(self, *args: Any) -> Any:
        return None if self._action is None else self._action(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()


class Follower:
    """Holds the root unit from its first use until the update, and any other while called."""

    def __init__(
        self,
        units: Sequence[Unit],
        buckets: Sequence[Bucket],
        gatherer: Gatherer,
        reducer: Reducer,
        group: Group,
    ) -> None:
        self._reducer = reducer
        self._units = units
        self._gatherer = gatherer
        self._group = group
        self._buckets: list[list[Bucket]] = [[] for _ in units]
        for bucket in buckets:
            self._buckets[bucket.layout.unit].append(bucket)
        self._clock = count()
        self._forward_pass = 0
        self._forward: list[_Call] = []  # Calls that are running.
        self._backward: list[_Call] = []  # Calls that the running backward pass needs.
        self._recent: deque[_Call] = deque(maxlen=_CALLS_REMEMBERED)  # Calls that it may get to.
        self._to_come: Counter[int] = Counter()
        self._searched: Counter[int] = Counter()
        self._until_backward_ends: list[Bucket] = []
        self._until_update: list[Bucket] = []
        # Since the update: the autograd nodes made inside each `exposing`, and what it gathered.
        self._exposures: deque[tuple[range, list[Bucket]]] = deque(maxlen=_CALLS_REMEMBERED)
        self._root_held = False
        self._root_exposures = 0
        self._handles = list(self._attach())

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    @contextmanager
    def exposing(self, label: str, buckets: Sequence[Bucket]) -> Iterator[None]:
        """Hold buckets for the user. Forward calls in here may differ by rank: leave no holds."""
        has_root = set(self._buckets[ROOT]) <= set(buckets)
        self._root_exposures += has_root
        absent = [bucket for bucket in buckets if bucket.presence is not Presence.GATHERED]
        first_node = next_node_number()
        self._gatherer.hold(buckets)
        try:
            self._gatherer.gather(label, buckets, prefetch=False)
            yield
        finally:
            for bucket in buckets:
                bucket.exposed = True
            if absent:
                self._exposures.append((range(first_node, next_node_number()), absent))
            self._root_exposures -= has_root
            self._gatherer.drop(buckets)

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        self.recover()
        self._hold_root()
        self._hold_exposed(loss)
        with self.following(loss):
            yield

    @contextmanager
    def following(self, loss: Tensor) -> Iterator[None]:
        """Any engine's backward pass, as one model's loss may come through another model."""
        if self._forward:  # It runs inside this model's forward pass.
            yield
            return
        handle = loss.register_hook(lambda _grad: self._plan_backward())
        try:
            yield
            self._leave_calls(lambda _call: True)
        finally:
            handle.remove()
            self.recover()
            self._gatherer.drop(_drain(self._until_backward_ends))

    def recover(self) -> None:
        """Let go of calls that an interrupt, or a backward pass of the user's, left open."""
        for call in _drain(self._forward) + _drain(self._backward):
            call.entered = False
            self._gatherer.drop(self._buckets[call.unit])
        self._gatherer.end_pass()

    def release_all(self) -> None:
        """The weights are about to change, so every graph and every gathered copy is stale."""
        self.recover()
        self._gatherer.drop(_drain(self._until_backward_ends) + _drain(self._until_update))
        self._recent.clear()
        self._exposures.clear()
        self._root_held = False

    def _attach(self) -> Iterator[Any]:
        model = self._units[ROOT].module
        yield model.register_forward_pre_hook(_Hook(self._begin_pass), prepend=True)
        yield model.register_forward_hook(_Hook(self._end_pass), always_call=True)
        for number, unit in enumerate(self._units):
            if number != ROOT:
                begin, end = _Hook(partial(self._begin, number)), _Hook(self._end)
                yield unit.module.register_forward_pre_hook(begin, prepend=True)
                yield unit.module.register_forward_hook(end, always_call=True)
        # Scripts also call parts of the model, as `generate` does with an encoder.
        hold_root = _Hook(self._hold_root)
        for module in _outside(model, {unit.module for unit in self._units}):
            yield module.register_forward_pre_hook(hold_root, prepend=True)

    def _hold_root(self, *_: Any) -> None:
        if not self._root_held and not self._root_exposures:
            buckets = self._buckets[ROOT]
            self._gatherer.hold(buckets)
            self._until_update += buckets
            self._gatherer.gather("the root unit", buckets)
            for bucket in buckets:
                bucket.exposed = True
            self._root_held = True

    def _begin_pass(self, *_: Any) -> None:
        if not in_backward() and not self._forward:
            self._forward_pass += 1
            self.recover()
        self._hold_root()

    def _end_pass(self, *_: Any) -> None:
        if not in_backward() and self._group.failure is None:
            self._gatherer.end_pass()

    def _begin(self, unit: int, *_: Any) -> None:
        call = _Call(unit, self._forward_pass, next(self._clock), in_backward())
        self._forward.append(call)
        self._gatherer.hold(self._buckets[unit])
        self._hold_root()
        if call.recomputed:
            # A reentrant checkpoint ran its own backward pass on these, before this one began.
            ancestors = self._units[unit].ancestors
            self._leave_calls(
                lambda other: (
                    other.recomputed and other.entered and other.unit not in (unit, *ancestors)
                )
            )
        phase = "the recomputation" if call.recomputed else "the forward pass"
        self._gatherer.gather(f"{phase} of {self._units[unit].name}", self._buckets[unit])

    def _end(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        if not self._forward:  # An error came before `_begin`.
            return None
        self._hold_viewed(self._forward[-1].unit)
        for bucket in self._buckets[self._forward[-1].unit]:
            if bucket.holds == 1:  # It is about to be released.
                bucket.audit()
        call = self._forward.pop()
        call.ended = next(self._clock)
        if self._group.failure is not None:
            return None
        output = self._mark(call, output)
        if call.recomputed:
            self._backward.append(call)
        else:
            self._gatherer.drop(self._buckets[call.unit])
        return output

    def _hold_viewed(self, unit: int) -> None:
        """For good: a kept view, as in `self.w = self.weight.t()`, would point to freed memory."""
        self._searched[unit] += 1
        if self._searched[unit] <= _CALLS_SEARCHED:
            kept = [tensor for *_, tensor in kept_tensors(self._units[unit].module)]
            buckets = self._buckets[unit]
            self._gatherer.hold(each for each in buckets if any(map(each.is_viewed_by, kept)))

    def _mark(self, call: _Call, output: Any) -> Any:
        buckets = self._buckets[call.unit]
        found_tensors = False

        def mark(tensor: Tensor) -> Tensor:
            nonlocal found_tensors
            found_tensors = True
            if any(bucket.is_viewed_by(tensor) for bucket in buckets):
                tensor = tensor.clone()  # A view of the weights would not survive their release.
            if tensor.requires_grad and torch.is_grad_enabled():
                tensor = Marker.apply(tensor, partial(self._enter, call))  # type: ignore[no-untyped-call]
                call.markers.append(weakref.ref(tensor.grad_fn))
            return tensor

        output = map_tensors(output, mark)
        trainable = any(bucket.layout.trainable for bucket in buckets)
        may_have_nodes = torch.is_grad_enabled() and (
            call.markers or trainable or not found_tensors
        )
        if may_have_nodes and not call.recomputed:
            self._recent.append(call)
        return output

    def _hold_exposed(self, loss: Tensor) -> None:
        """What was computed inside `gathered`, such as a penalty on the weights, has no markers."""
        if not self._exposures:
            return
        numbers = node_numbers(loss) if any(nodes for nodes, _ in self._exposures) else set()
        used = [not numbers.isdisjoint(nodes) for nodes, _ in self._exposures]
        flags = self._group.any("the backward pass of gathered weights", np.array(used))
        for (_, buckets), flag in zip(self._exposures, flags, strict=True):
            if flag:
                self._hold_throughout("weights that were used while gathered", buckets)

    def _hold_throughout(self, label: str, buckets: Sequence[Bucket]) -> None:
        self._gatherer.hold(buckets)
        self._until_backward_ends += buckets
        self._gatherer.gather(label, buckets, prefetch=False)

    def _plan_backward(self) -> None:
        """A call whose output the loss doesn't use may still be entered, by a tensor it stashed.

        No marker will announce that, so its unit is held throughout.
        """
        calls = list(self._recent)
        # A later backward pass may come to any forward pass whose graph is still there.
        alive = {call.forward_pass for call in calls if any(each() for each in call.markers)}
        alive.add(self._forward_pass)
        self._recent.clear()
        self._recent += [call for call in calls if call.forward_pass in alive]
        reached = {
            call: any((node := marker()) and backward_reaches(node) for marker in call.markers)
            for call in calls
        }
        self._to_come = Counter(call.unit for call in calls if reached[call])
        passes = {call.forward_pass for call in calls if reached[call]}
        if not passes and self._reducer.running:
            passes = {self._forward_pass}
        unmarked = {
            call.unit for call in calls if not reached[call] and call.forward_pass in passes
        }
        for unit in sorted(unmarked):
            label = f"{self._units[unit].name}, whose output the loss doesn't use"
            self._hold_throughout(label, self._buckets[unit])

    def _enter(self, call: _Call) -> None:
        if call.entered:
            return
        buckets = self._buckets[call.unit]
        call.entered = True
        if call not in self._backward:
            self._gatherer.hold(buckets)
            self._backward.append(call)
        if torch.is_grad_enabled():
            # With create_graph, the new graph uses the weights, and has no markers. Other
            # backward passes may come before its own.
            self._gatherer.hold(buckets)
            self._until_update += buckets
        self._leave_calls(lambda other: other.began > call.ended)
        self._gatherer.gather(f"the backward pass of {self._units[call.unit].name}", buckets)

    def _leave_calls(self, is_finished: Callable[[_Call], bool]) -> None:
        for call in [call for call in self._backward if is_finished(call)]:
            buckets = self._buckets[call.unit]
            if call.entered and self._reducer.running:
                # A unit that was called several times has its gradients only after the last.
                self._to_come[call.unit] -= not call.recomputed
                if self._to_come[call.unit] <= 0:
                    self._group.check(f"the gradients of {self._units[call.unit].name}")
                    self._reducer.reduce(buckets)
            call.entered = False
            self._backward.remove(call)
            self._gatherer.drop(buckets)


def _outside(module: nn.Module, units: set[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        takes_hooks = not isinstance(child, torch.jit.ScriptModule)
        if takes_hooks and child not in units and next(child.parameters(), None) is not None:
            yield child
            yield from _outside(child, units)


def _drain(items: list[Any]) -> list[Any]:
    drained = items[:]
    items.clear()
    return drained
