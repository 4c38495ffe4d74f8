"""Stage 3's schedule: which units are gathered at each point of forward and backward.

Forward is followed with hooks on the units, and backward with markers that those hooks put into
autograd's graph. Nothing is traced ahead, so the model may take another path in each step.
"""

import math
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import compress, count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mylib.comm import Group
from mylib.errors import MylibError
from mylib.nested import map_tensors
from mylib.torch_versions import (
    AutogradCall,
    backward_reaches,
    consumers_behind,
    in_backward,
    never_compiled,
    next_node_number,
    node_number,
    root_nodes,
    under_transforms,
)
from mylib.zero.params.bucket import Status
from mylib.zero.params.gatherer import Gatherer, Hold
from mylib.zero.params.markers import Marker
from mylib.zero.params.sharded_bucket import ShardedBucket
from mylib.zero.plan.units import ROOT, Unit, kept_tensors

_CALLS_REMEMBERED = 1 << 14
_WHY_NOT_COMPILED = (
    "ZeRO stage 3 gathers weights here, between graphs. Leave out fullgraph=True, or give it only "
    "to the units, before initialize, as in blocks[i] = torch.compile(blocks[i], fullgraph=True)"
)

# Called with a unit's name and buckets, once backward has made all of its gradients.
OnUnitDone = Callable[[str, Sequence[ShardedBucket]], None]

# Gives the nodes behind a pass's roots by number. Most passes never need to walk them.
_Graph = Callable[[], dict[int, Any]]


@dataclass(eq=False)
class _Call:
    """One forward call of a unit. Backward passes through the calls in the opposite order."""

    unit: int
    forward_pass: int
    began: int  # On the schedule's clock, as `ended` is.
    recomputed: bool  # By activation checkpointing, inside backward.
    nodes: range  # The numbers of the autograd nodes that it made.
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


class UnitSchedule:
    """It owns the hooks on the model until `close`, and a record of each call of a unit.

    A call is in `_forward` while it runs, and holds its unit. It then waits in `_recent`, holding
    nothing. When backward reaches its marker it moves to `_backward` and holds the unit again,
    until backward reaches an earlier call. A call that activation checkpointing repeats goes
    straight from `_forward` to `_backward`. The update ends their holds, through `release_all`.

    The root unit is held from its first use until the update. Any other parameter that the script
    uses outside its unit's call is lent to it: its bucket is gathered until the next is needed.
    """

    def __init__(self, units: Sequence[Unit], gatherer: Gatherer, group: Group) -> None:
        # The hooks keep this alive, and with it the state that has the model's only weights.
        self.keep_alive: object = None
        self._units = units
        self._gatherer = gatherer
        self._group = group
        self._buckets: list[list[ShardedBucket]] = [[] for _ in units]
        self._clock = count()
        self._forward_pass = 0
        self._forward: list[_Call] = []
        self._recent: deque[_Call] = deque(maxlen=_CALLS_REMEMBERED)
        self._backward: list[_Call] = []
        self._is_in_backward = False  # Whether the running pass has entered any call.
        self._to_come: Counter[int] = Counter()  # By unit, the calls that backward has yet to pass.
        self._on_unit_done: OnUnitDone | None = None  # Set during a pass that accumulates.
        # Since the update: the autograd nodes made during each loan or `gathered`, and its buckets.
        self._exposures: deque[tuple[range, list[ShardedBucket]]] = deque(maxlen=_CALLS_REMEMBERED)
        self._loan: tuple[int, Sequence[ShardedBucket]] = 0, ()  # With its first node's number.
        self._root_since: int | None = None  # While the root is held, the first node that used it.
        self._root_nodes = range(0)  # Those that were made while it was last held.
        self._root_exposures = 0
        self._handles = list(self._attach())

    def add(self, buckets: Sequence[ShardedBucket]) -> None:
        for bucket in buckets:
            self._buckets[bucket.layout.unit].append(bucket)
            self._gatherer.holds[bucket] = []
            unit = weakref.ref(self._units[bucket.layout.unit].module)
            bucket.tensors_of_unit = partial(_tensors_of, unit)
        if self._root_since is not None:
            self._gather_root(buckets)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    @contextmanager
    def gathered(self, label: str, buckets: Sequence[ShardedBucket]) -> Iterator[None]:
        """Hold buckets for the user.

        Ranks may make different forward calls in here, so those must leave no hold on the root.
        """
        has_root = set(self._buckets[ROOT]) <= set(buckets)
        self._root_exposures += has_root
        absent = [bucket for bucket in buckets if bucket.status is not Status.GATHERED]
        first_node = next_node_number()
        self._gatherer.hold(buckets, Hold.USER)
        try:
            self._gatherer.gather(label, buckets, prefetch=False)
            yield
        finally:
            for bucket in buckets:
                bucket.is_used_outside_unit = True
            if absent:
                self._exposures.append((range(first_node, next_node_number()), absent))
            self._root_exposures -= has_root
            self._gatherer.drop(buckets, Hold.USER)

    def gather_for_use(self, label: str, buckets: Sequence[ShardedBucket]) -> None:
        """Gather buckets for one operation of the script's, and perhaps a few more."""
        self._gatherer.hold(buckets, Hold.LOAN)
        self._end_loan()
        self._loan = next_node_number(), buckets
        self._gatherer.gather(label, buckets, prefetch=False)
        for bucket in buckets:
            bucket.is_used_outside_unit = True

    def keep_gathered(self, buckets: Sequence[ShardedBucket]) -> None:
        """These, and no others, stay whole through the update, so that views of them follow it."""
        holds = self._gatherer.holds
        before = [bucket for bucket in holds if Hold.KEPT_VIEW in holds[bucket]]
        self._gatherer.hold(buckets, Hold.KEPT_VIEW)
        self._gatherer.drop(before, Hold.KEPT_VIEW)
        self._gatherer.gather("the weights that the script has views of", buckets, prefetch=False)
        for bucket in buckets:
            bucket.is_used_outside_unit = True

    @contextmanager
    def backward(
        self, call: AutogradCall, on_unit_done: OnUnitDone | None, *, is_own: bool
    ) -> Iterator[None]:
        """Around any backward pass at all. Only `engine.backward` is known to be this model's.

        A pass that doesn't come through the model must change nothing, as a rank may run it alone.
        """
        if self._forward and not is_own:  # It runs inside a unit, which is held already.
            yield
            return
        graph = cache(lambda: {node_number(node): node for node in consumers_behind(call.roots)})
        if is_own:
            self.end_open_calls()
        if is_own or (self._root_since is None and _has_any(graph, self._root_nodes)):
            self._hold_root()
        self._hold_exposed(graph, is_own)
        # With create_graph, the new graph uses the weights, and has no markers.
        hold = Hold.UNTIL_UPDATE if call.create_graph else Hold.UNTIL_BACKWARD_ENDS
        # Autograd tells which nodes it will run only once it is running.
        plan = cache(partial(self._plan_backward, graph, hold, is_own))
        self._on_unit_done = on_unit_done
        with ExitStack() as hooks:
            for node in root_nodes(call.roots):
                hooks.enter_context(node.register_prehook(lambda _grads: plan()))
            hooks.callback(self._end_backward)
            yield
            self._leave_calls(lambda _call: True)

    def end_open_calls(self) -> None:
        """Let go of calls that an interrupt, or a backward pass of the user's, left open."""
        calls, self._forward, self._backward = self._forward + self._backward, [], []
        for call in calls:
            call.entered = False
            self._gatherer.drop(self._buckets[call.unit], Hold.CALL)
        self._gatherer.end_pass()

    def release_all(self) -> None:
        """Before the weights change. A graph may outlive that, if it uses only other weights."""
        self.end_open_calls()
        self._end_loan()
        self._gatherer.drop_all(Hold.UNTIL_BACKWARD_ENDS)
        self._gatherer.drop_all(Hold.UNTIL_UPDATE)
        self._exposures.clear()
        self._forward_pass += 1
        if self._root_since is not None:
            self._root_nodes, self._root_since = range(self._root_since, next_node_number()), None

    def release_idle(self) -> None:
        """End the loan and the root's hold early. A graph that used them gathers them again."""
        if self._forward or in_backward():
            return
        self.end_open_calls()
        self._end_loan()
        root = self._buckets[ROOT]
        is_in_use = any(Hold.USER in self._gatherer.holds[bucket] for bucket in root)
        if self._root_since is not None and not is_in_use:
            self._root_nodes, self._root_since = range(self._root_since, next_node_number()), None
            self._exposures.append((self._root_nodes, list(root)))
            self._gatherer.drop(root, Hold.UNTIL_UPDATE)

    def _attach(self) -> Iterator[Any]:
        model = self._units[ROOT].module
        yield model.register_forward_pre_hook(_Hook(self._begin_pass), prepend=True)
        yield model.register_forward_hook(_Hook(self._end_pass), always_call=True)
        for number, unit in enumerate(self._units):
            if number != ROOT:
                begin, end = _Hook(partial(self._begin_call, number)), _Hook(self._end_call)
                yield unit.module.register_forward_pre_hook(begin, prepend=True)
                yield unit.module.register_forward_hook(end, always_call=True)
        # Scripts also call parts of the model, as `generate` does with an encoder.
        hold_root = _Hook(self._hold_root)
        for module in _modules_outside(model, {unit.module for unit in self._units}):
            yield module.register_forward_pre_hook(hold_root, prepend=True)

    def _hold_root(self, *_: Any) -> None:
        if self._root_since is None and not self._root_exposures:
            self._gather_root(self._buckets[ROOT])
            self._root_since = next_node_number()

    def _gather_root(self, buckets: Sequence[ShardedBucket]) -> None:
        self._gatherer.hold(buckets, Hold.UNTIL_UPDATE)
        self._gatherer.gather("the root unit", buckets)
        for bucket in buckets:
            bucket.is_used_outside_unit = True

    def _end_loan(self) -> None:
        (first_node, buckets), self._loan = self._loan, (0, ())
        if buckets:
            self._exposures.append((range(first_node, next_node_number()), list(buckets)))
        self._gatherer.drop(buckets, Hold.LOAN)

    def _begin_pass(self, *_: Any) -> None:
        if not in_backward() and not self._forward:
            self._forward_pass += 1
            self.end_open_calls()
            self._end_loan()
        self._hold_root()

    def _end_pass(self, *_: Any) -> None:
        if not in_backward() and self._group.failure is None:
            self._gatherer.end_pass()

    def _begin_call(self, unit: int, *_: Any) -> None:
        nodes = range(next_node_number(), 0)
        call = _Call(unit, self._forward_pass, next(self._clock), in_backward(), nodes)
        self._forward.append(call)
        self._gatherer.hold(self._buckets[unit], Hold.CALL)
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

    def _end_call(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        if not self._forward:  # An error came before `_begin_call`.
            return None
        call = self._forward.pop()
        call.ended, call.nodes = next(self._clock), range(call.nodes.start, next_node_number())
        if self._group.failure is not None:
            return None
        if under_transforms() and torch.is_grad_enabled():  # They can't follow a marker.
            label = f"{self._units[call.unit].name}, under torch.func"
            self._hold(label, self._buckets[call.unit], Hold.UNTIL_UPDATE)
        else:
            output = self._add_markers(call, output)
        if call.recomputed:
            self._backward.append(call)
        else:
            self._gatherer.drop(self._buckets[call.unit], Hold.CALL)
        return output

    def _add_markers(self, call: _Call, output: Any) -> Any:
        buckets = self._buckets[call.unit]
        found_tensors = False

        def mark(tensor: Tensor) -> Tensor:
            nonlocal found_tensors
            found_tensors = True
            if any(bucket.is_viewed_by(tensor) for bucket in buckets):
                tensor = tensor.clone()  # A view of the weights would not survive their release.
            if tensor.requires_grad and torch.is_grad_enabled():
                tensor = Marker.apply(tensor, partial(_reach, weakref.ref(self), call))  # type: ignore[no-untyped-call]
                call.markers.append(weakref.ref(tensor.grad_fn))
            return tensor

        output = map_tensors(output, mark)
        # Not by the nodes that it made, as those may differ by rank.
        may_have_nodes = torch.is_grad_enabled() and (
            call.markers or not found_tensors or any(each.takes_gradients() for each in buckets)
        )
        if may_have_nodes and not call.recomputed:
            self._recent.append(call)
        return output

    def _hold_exposed(self, graph: _Graph, is_own: bool) -> None:
        """What was computed outside the units, such as a penalty on the weights, has no markers."""
        used = np.array([_has_any(graph, nodes) for nodes, _ in self._exposures], dtype=bool)
        if is_own and self._exposures:
            used = self._group.any("the backward pass of gathered weights", used)
        for _, buckets in compress(self._exposures, used):
            self._hold("weights that were used while gathered", buckets, Hold.UNTIL_BACKWARD_ENDS)

    def _hold(self, label: str, buckets: Sequence[ShardedBucket], reason: Hold) -> None:
        self._gatherer.hold(buckets, reason)
        self._gatherer.gather(label, buckets, prefetch=False)

    def _end_backward(self) -> None:
        self._on_unit_done = None
        if self._is_in_backward:
            self._is_in_backward = False
            self.end_open_calls()
        self._gatherer.drop_all(Hold.UNTIL_BACKWARD_ENDS)

    def _plan_backward(self, graph: _Graph, hold: Hold, is_own: bool) -> None:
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
        if is_own:
            passes = passes or {self._forward_pass}
        unmarked = [call for call in calls if not reached[call]]
        if passes and self._on_unit_done is not None:
            # Whether or not this rank's loss uses them, as another's may.
            unmarked = [call for call in unmarked if call.forward_pass in passes]
        else:
            unmarked = [call for call in unmarked if _has_any(graph, call.nodes, backward_reaches)]
        for unit in sorted({call.unit for call in unmarked}):
            label = f"{self._units[unit].name}, whose output the loss doesn't use"
            self._hold(label, self._buckets[unit], hold)

    def _enter_call(self, call: _Call) -> None:
        if call.entered:
            return
        buckets = self._buckets[call.unit]
        call.entered = self._is_in_backward = True
        if call not in self._backward:
            self._gatherer.hold(buckets, Hold.CALL)
            self._backward.append(call)
        if torch.is_grad_enabled():
            # With create_graph. Other backward passes may come before the new graph's own.
            self._gatherer.hold(buckets, Hold.UNTIL_UPDATE)
        self._leave_calls(lambda other: other.began > call.ended)
        self._gatherer.gather(f"the backward pass of {self._units[call.unit].name}", buckets)

    def _leave_calls(self, is_finished: Callable[[_Call], bool]) -> None:
        for call in [call for call in self._backward if is_finished(call)]:
            buckets = self._buckets[call.unit]
            if call.entered and self._on_unit_done is not None:
                # A unit that was called several times has its gradients only after the last.
                self._to_come[call.unit] -= not call.recomputed
                if self._to_come[call.unit] <= 0:
                    self._on_unit_done(self._units[call.unit].name, buckets)
            call.entered = False
            self._backward.remove(call)
            self._gatherer.drop(buckets, Hold.CALL)


def _reach(schedule: "weakref.ref[UnitSchedule]", call: _Call) -> None:
    """The garbage collector can't see into a graph, so a model that kept its loss would stay."""
    if (alive := schedule()) is None:
        raise MylibError("This loss's model was freed, with its weights. Keep it until backward.")
    alive._enter_call(call)


def _tensors_of(unit: weakref.ref[nn.Module]) -> list[Tensor]:
    """Other than its parameters."""
    if (module := unit()) is None:
        return []
    return [*module.buffers(), *(tensor for _, _, tensor in kept_tensors(module))]


def _has_any(graph: _Graph, numbers: range, is_wanted: Callable[[Any], bool] = bool) -> bool:
    nodes = graph() if numbers else {}
    shorter = numbers if len(numbers) < len(nodes) else nodes
    return any(each in nodes and each in numbers and is_wanted(nodes[each]) for each in shorter)


def _modules_outside(module: nn.Module, units: set[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        takes_hooks = not isinstance(child, torch.jit.ScriptModule)
        if takes_hooks and child not in units and next(child.parameters(), None) is not None:
            yield child
            yield from _modules_outside(child, units)
