"""The optimizer's step on this rank's shards: unscale, clip, update and write the weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from mylib import ops
from mylib.comm import Group
from mylib.errors import MylibError
from mylib.optim.fused import rule_of
from mylib.zero import elementwise
from mylib.zero.layout import ParameterSpec, Segment
from mylib.zero.placement import Place
from mylib.zero.tiles import COMPUTE, GRAD, MASTER, Shard, Tile, Tiler


@dataclass(frozen=True)
class _Cohort:
    """A tile's segments that share a group and a step count, and so one call of a kernel."""

    group: int
    parameters: list[int]
    batch: ops.Batch

    @cached_property
    def rows(self) -> Tensor:
        """`parameters`, as an index where the batch is. A blocking copy would wait for a GPU."""
        return torch.tensor(self.parameters, device="cpu").to(self.batch.device, non_blocking=True)


class Updater:
    """A parameter that no rank used is skipped, as in torch, so each has its own step count."""

    def __init__(
        self,
        optimizer: Optimizer | None,
        specs: Sequence[ParameterSpec],
        tiler: Tiler,
        group: Group,
    ) -> None:
        self.steps = np.zeros(len(specs), dtype=np.int64)
        self.scalars: dict[int, dict[str, Any]] = {}  # Of an optimizer with no fused kernel.
        self._optimizer = optimizer
        self._specs = specs
        self._tiler = tiler
        self._group = group
        self._device = group.device if tiler.side is Place.DEVICE else torch.device("cpu")
        self._lags = self.steps.copy()
        self._cohorts: dict[Shard, tuple[Tensor, list[_Cohort]]] = {}
        rules = self._rules()
        self._shapes: list[elementwise.StateShape] = []
        self.initial_values = [0.0] * len(rules)
        if optimizer is not None and None in rules:
            groups = optimizer.param_groups
            self._shapes = [elementwise.probe(optimizer, each, self._device) for each in groups]
            keys = [key for shape in self._shapes for key in shape.arrays]
        else:
            keys = [key for rule in rules if rule for key in rule.state_keys]
            self.initial_values = [rule.initial_value for rule in rules if rule]
        self.state_keys = tuple(dict.fromkeys(keys))

    def apply(self, shards: Sequence[Shard], used: NDArray[np.bool_], grad_scale: float) -> None:
        rules = self._rules()
        if len(rules) != len(self.initial_values) or (None in rules and not self._shapes):
            raise MylibError(
                "The optimizer has gained a group, or a kind of state, since initialize. Give it "
                "all its groups and options before that call."
            )
        self.steps += used
        if self._shapes:
            self._apply_elementwise(shards, used, grad_scale)
            return
        lags = np.where(used, self.steps.max(initial=0) - self.steps, -1)
        if not np.array_equal(lags, self._lags):
            self._lags, self._cohorts = lags, {}
        if isinstance(rules[0], ops.Lamb):
            self._apply_lamb(shards, rules, grad_scale)
            return
        for rule, cohort, step in self._calls(shards, rules):
            ops.update(rule, cohort.batch, step=step, grad_scale=grad_scale)

    def state_of(self, parameter: int, arrays: dict[str, Tensor]) -> dict[str, Any]:
        """A parameter's entry in `optimizer.state`, around these runs of its arrays."""
        if not self._shapes:
            return {"step": torch.tensor(float(self.steps[parameter]), device="cpu"), **arrays}
        shape = self._shapes[self._group_of(parameter)]
        scalars = shape.scalars_like(self.scalars.get(parameter, {}))
        return scalars | {key: arrays[key] for key in shape.arrays}

    def _rules(self) -> list[Any]:
        optimizer = self._optimizer
        return [rule_of(optimizer, group) for group in optimizer.param_groups] if optimizer else []

    def _group_of(self, parameter: int) -> int:
        group = self._specs[parameter].group
        assert group is not None
        return group

    def _tiles(self, shards: Sequence[Shard]) -> Iterator[Tile]:
        state = [MASTER, *self.state_keys]
        return self._tiler.tiles(shards, read=[GRAD, *state], write=[*state, COMPUTE])

    def _calls(
        self, shards: Sequence[Shard], rules: Sequence[Any]
    ) -> Iterator[tuple[Any, _Cohort, int]]:
        for tile in self._tiles(shards):
            grad, cohorts = self._cohorts.get(tile.shard, (None, []))
            if grad is not tile.tensors[GRAD]:
                cohorts = self._make_cohorts(tile)
                if not tile.streamed:
                    self._cohorts[tile.shard] = (tile.tensors[GRAD], cohorts)
            for cohort in cohorts:
                yield rules[cohort.group], cohort, int(self.steps[cohort.parameters[0]])

    def _make_cohorts(self, tile: Tile) -> list[_Cohort]:
        master, compute = tile.tensors[MASTER], tile.tensors[COMPUTE]
        members: defaultdict[tuple[int, int], list[Segment]] = defaultdict(list)
        for segment in tile.segments():
            lag = int(self._lags[segment.parameter])
            if lag >= 0:
                members[self._group_of(segment.parameter), lag].append(segment)
            elif tile.streamed and compute is not master:
                segment.of(compute).copy_(segment.of(master))  # The whole tile is written back.

        def span(segment: Segment) -> ops.Span:
            return ops.Span(
                master=segment.of(master),
                grad=segment.of(tile.tensors[GRAD]),
                state=tuple(segment.of(tile.tensors[key]) for key in self.state_keys),
                weights=None if compute is master else segment.of(compute),
            )

        return [
            _Cohort(
                group, [each.parameter for each in segments], ops.Batch(list(map(span, segments)))
            )
            for (group, _), segments in members.items()
        ]

    def _apply_lamb(self, shards: Sequence[Shard], rules: Sequence[Any], grad_scale: float) -> None:
        """Two passes, as a trust ratio needs a whole parameter's norms, from all its shards."""
        squares = torch.zeros(len(self._specs), 2, dtype=torch.float64, device=self._device)
        for rule, cohort, step in self._calls(shards, rules):
            part = ops.lamb_moments(rule, cohort.batch, step=step, grad_scale=grad_scale)
            squares.index_add_(0, cohort.rows, part)
        if any(shard.numel < shard.layout.numel for shard in shards):
            squares = self._sum_over_ranks("LAMB's norms", squares)
        for rule, cohort, step in self._calls(shards, rules):
            ratios = rule.trust_ratios(squares.index_select(0, cohort.rows))
            ops.lamb_apply(rule, cohort.batch, step=step, ratios=ratios)

    def _sum_over_ranks(self, label: str, ours: Tensor) -> Tensor:
        """On the side where the update runs, so that the host doesn't wait for the device."""
        group = self._group
        if self._tiler.side is Place.HOST:
            answers = group.exchange(label, ours.numpy().tobytes())
            parts = torch.frombuffer(bytearray().join(answers), dtype=ours.dtype)
        else:
            parts = ours.new_empty(group.size * ours.numel())
            group.note(label)
            group.start_gather(parts, ours.view(-1)).wait()
        return parts.view(group.size, *ours.shape).sum(0)

    def _apply_elementwise(
        self, shards: Sequence[Shard], used: NDArray[np.bool_], grad_scale: float
    ) -> None:
        # Kept aside, as a parameter's later tiles start from the same old ones.
        scalars: dict[int, dict[str, Any]] = {}
        for tile in self._tiles(shards):
            segments = [segment for segment in tile.segments() if used[segment.parameter]]
            scalars |= self._step_tile(tile, segments, grad_scale)
            if tile.tensors[COMPUTE] is not tile.tensors[MASTER]:
                tile.tensors[COMPUTE].copy_(tile.tensors[MASTER])
        # A rank with no part of a parameter must not keep scalars that it once loaded for it.
        self.scalars = {index: old for index, old in self.scalars.items() if not used[index]}
        self.scalars |= scalars

    def _step_tile(
        self, tile: Tile, segments: Sequence[Segment], grad_scale: float
    ) -> dict[int, dict[str, Any]]:
        assert self._optimizer is not None
        grad = tile.tensors[GRAD].float() * grad_scale
        runs = [{key: each.of(tile.tensors[key]) for key in self.state_keys} for each in segments]
        pieces = []
        for segment, arrays in zip(segments, runs, strict=True):
            weights = segment.of(tile.tensors[MASTER])
            weights.grad = segment.of(grad)
            # Given no state, the optimizer makes its own first values, which need not be zeros.
            first = self.steps[segment.parameter] == 1
            state = {} if first else self.state_of(segment.parameter, arrays)
            pieces.append(
                (self._optimizer.param_groups[self._group_of(segment.parameter)], weights, state)
            )
        _, states = elementwise.step_pieces(self._optimizer, pieces)
        scalars = {}
        for segment, arrays, state in zip(segments, runs, states, strict=True):
            shape = self._shapes[self._group_of(segment.parameter)]
            if unknown := [
                key
                for key in state.keys() - {*shape.arrays, *shape.scalars}
                if state[key] is not None
            ]:
                raise MylibError(
                    f"The optimizer now keeps {unknown[0]!r}, which it didn't at initialize. "
                    "Turn on options such as momentum before that call."
                )
            for key in shape.arrays:
                if state[key] is not arrays[key]:
                    arrays[key].copy_(state[key])
            # Tensors stay as they are, as reading each would wait for the GPU.
            scalars[segment.parameter] = {key: state[key] for key in shape.scalars if key in state}
        return scalars


def plain_numbers(state: dict[str, Any]) -> dict[str, Any]:
    """The scalars of a parameter's optimizer state."""
    values = {
        key: value.item() if getattr(value, "ndim", 1) == 0 else value
        for key, value in state.items()
    }
    return {key: value for key, value in values.items() if isinstance(value, int | float)}
