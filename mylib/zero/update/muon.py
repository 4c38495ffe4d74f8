"""Muon's update: two fused passes over the shards, with the owners' Newton-Schulz between them.

The momentum is sharded like any other state. Only the direction travels, and in 16 bits.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch.optim import Optimizer

from mylib import ops
from mylib.comm import Group
from mylib.optim.fused_base import FusedOptimizer
from mylib.optim.muon import newton_schulz_for
from mylib.optim.newton_schulz import NewtonSchulz
from mylib.zero.plan.inventory import Inventory
from mylib.zero.storage.shard import COMPUTE, CORRECTION, GRAD, MASTER, Shard
from mylib.zero.storage.tiles import Tile, Tiler
from mylib.zero.update.fused import FusedUpdater, rules_of
from mylib.zero.update.owners import Relay, plan_rounds, tiles_with_relays
from mylib.zero.update.spans import direction_span, pass_over, span_of
from mylib.zero.update.updater import Groups
from mylib.zero.views.optimizer_state import Entry, OptimizerState

_DIRECTION = "direction"
[_MOMENTUM] = ops.MuonMomentum.state_keys


class MuonUpdater(FusedUpdater):
    """Groups that are Adam's take the ordinary fused update."""

    def __init__(
        self,
        optimizer: Optimizer,
        state: OptimizerState,
        tiler: Tiler,
        group: Group,
        inventory: Inventory,
        bucket_numel: int,
    ) -> None:
        super().__init__(optimizer, state, tiler)
        self._group, self._inventory, self._bucket_numel = group, inventory, bucket_numel
        if not isinstance(optimizer, FusedOptimizer):  # torch's Muon counts no steps.
            self.scalar_keys = [()] * len(self.scalar_keys)

    def apply(self, shards: Sequence[Shard], groups: Groups, grad_scale: float) -> None:
        rules = rules_of(self._optimizer)
        muons = [n for n, rule in enumerate(rules) if isinstance(rule, ops.MuonMomentum)]
        is_muon = np.isin(groups, muons)
        adams = np.where(is_muon, -1, groups)
        super().apply([s for s in shards if adams[[*s.members]].max() >= 0], adams, grad_scale)

        specs, parameters = self._inventory.specs, self._inventory.parameters
        options = self._optimizer.param_groups
        matrices = {
            index: newton_schulz_for(options[groups[index]], parameters[index], specs[index].shape)
            for index in np.flatnonzero(is_muon).tolist()
        }
        self._step_matrices(shards, matrices, np.where(is_muon, groups, -1), grad_scale)

    def scalars_of(self, parameter: int, group: int) -> Entry:
        return super().scalars_of(parameter, group) if self.scalar_keys[group] else {}

    def _step_matrices(
        self,
        shards: Sequence[Shard],
        matrices: Mapping[int, NewtonSchulz],
        groups: Groups,
        grad_scale: float,
    ) -> None:
        group, costs = self._group, {index: each.cost for index, each in matrices.items()}
        rounds = plan_rounds(shards, costs, group.rank, group.size, self._bucket_numel)
        if not rounds:
            return
        relay = Relay(rounds, torch.bfloat16, group)
        weights = [MASTER, CORRECTION]
        for round_ in rounds:
            relays = {_DIRECTION: relay}
            tiles = partial(tiles_with_relays, self._tiler, group, round_, relays, encoded=True)
            for tile in tiles(read=[GRAD, _MOMENTUM], write=[_MOMENTUM, _DIRECTION]):
                self._advance_momentum(tile, groups, grad_scale)
            relay.send_to_owners(round_)
            for index in round_.owned:
                relay.put(round_, index, matrices[index](relay.whole(round_, index)))
            relay.send_back(round_)
            for tile in tiles(read=[_DIRECTION, *weights], write=[*weights, COMPUTE]):
                self._descend(tile, groups, matrices)

    def _advance_momentum(self, tile: Tile, groups: Groups, grad_scale: float) -> None:
        launches: defaultdict[tuple[int, int], list[ops.Span]] = defaultdict(list)
        for segment in tile.segments():
            if (group := groups[segment.parameter]) >= 0:
                span = direction_span(tile, segment, [_MOMENTUM], tile.tensors[_DIRECTION])
                launches[group, int(self._state.steps[segment.parameter])].append(span)
        rules = rules_of(self._optimizer)
        for (group, step), spans in launches.items():
            ops.update(rules[group], ops.Batch(spans), step=step, grad_scale=grad_scale)

    def _descend(self, tile: Tile, groups: Groups, matrices: Mapping[int, NewtonSchulz]) -> None:
        launches: defaultdict[tuple[int, int, float], list[ops.Span]] = defaultdict(list)
        for segment in tile.segments():
            if (group := groups[index := segment.parameter]) >= 0:
                kind = group, int(self._state.steps[index]), matrices[index].rate_factor
                launches[kind].append(span_of(tile, segment, [], tile.tensors[_DIRECTION]))
            else:
                pass_over(tile, segment)
        for (group, step, factor), spans in launches.items():
            options = self._optimizer.param_groups[group]
            rule = ops.Descent(float(options["lr"]), options["weight_decay"])
            ops.update(rule, ops.Batch(spans), step=step, grad_scale=factor)
