"""The fused update: one kernel for each bucket unscales, clips, steps and writes 16-bit weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from mylib import ops
from mylib.optim.fused import rule_of
from mylib.zero.plan.layout import Segment
from mylib.zero.storage.shard import Shard
from mylib.zero.storage.tiles import Tile, Tiler
from mylib.zero.update.spans import pass_over, span_of
from mylib.zero.update.updater import Groups, Updater
from mylib.zero.views.optimizer_state import Entry, OptimizerState


def rules_of(optimizer: Optimizer) -> list[Any]:
    """The kernel's rule for each group, with today's options. It is None where no kernel fits."""
    return [rule_of(optimizer, group) for group in optimizer.param_groups]


@dataclass(frozen=True)
class _Launch:
    """A tile's segments that share a group and a step count, and so one launch of a kernel."""

    param_group: int
    parameters: list[int]
    batch: ops.Batch

    @cached_property
    def rows(self) -> Tensor:
        """`parameters`, as an index where the batch is. A blocking copy would wait for a GPU."""
        return torch.tensor(self.parameters, device="cpu").to(self.batch.device, non_blocking=True)


class FusedUpdater(Updater):
    """It keeps each resident shard's launches until its memory or the stepped parameters change."""

    def __init__(self, optimizer: Optimizer, state: OptimizerState, tiler: Tiler) -> None:
        super().__init__(optimizer, state, tiler)
        rules = rules_of(optimizer)
        self.array_keys = [rule.state_keys for rule in rules]
        self.scalar_keys = [("step",)] * len(rules)
        self.initial_values = [rule.initial_value for rule in rules]
        # Each parameter's group, and how many steps it is behind the furthest.
        self._kinds = np.zeros((2, 0), dtype=np.int64)
        self._kept: dict[Shard, tuple[list[int], list[_Launch]]] = {}

    def fits_optimizer(self) -> bool:
        return super().fits_optimizer() and None not in rules_of(self._optimizer)

    def apply(self, shards: Sequence[Shard], groups: Groups, grad_scale: float) -> None:
        for rule, launch, step in self._launches(shards, groups):
            ops.update(rule, launch.batch, step=step, grad_scale=grad_scale)

    def scalars_of(self, parameter: int, group: int) -> Entry:
        return {"step": self._state.step_of(parameter)}

    def forget_views(self) -> None:
        self._kept = {}

    def _launches(
        self, shards: Sequence[Shard], groups: Groups
    ) -> Iterator[tuple[Any, _Launch, int]]:
        """Each with its rule and its step count."""
        rules, steps, stepped = rules_of(self._optimizer), self._state.steps, groups >= 0
        kinds = np.stack([groups, (steps[stepped].max(initial=0) - steps) * stepped]).astype(int)
        if not np.array_equal(kinds, self._kinds):
            self._kinds, self._kept = kinds, {}
        for tile in self._tiles(shards):
            # A launch has bare addresses, and `share_memory_` moves a storage under its tensors.
            addresses = [tensor.data_ptr() for tensor in tile.tensors.values()]
            planned_for, launches = self._kept.get(tile.shard, (None, []))
            if planned_for != addresses or tile.streamed:
                launches = self._plan_launches(tile)
                if not tile.streamed:
                    self._kept[tile.shard] = (addresses, launches)
            for launch in launches:
                yield rules[launch.param_group], launch, int(steps[launch.parameters[0]])

    def _plan_launches(self, tile: Tile) -> list[_Launch]:
        members: defaultdict[tuple[int, int], list[Segment]] = defaultdict(list)
        for segment in tile.segments():
            group, lag = self._kinds[:, segment.parameter].tolist()
            if group >= 0:
                members[group, lag].append(segment)
            else:
                pass_over(tile, segment)
        return [
            _Launch(
                group,
                [each.parameter for each in segments],
                ops.Batch(span_of(tile, each, self.array_keys[group]) for each in segments),
            )
            for (group, _), segments in members.items()
        ]
