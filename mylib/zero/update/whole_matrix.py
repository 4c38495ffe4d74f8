"""The update of an optimizer that needs whole parameters: its own `step`, on each one's owner.

State that has its parameter's shape is sharded, and travels to the owner with the weights and the
gradient. The rest, such as Adafactor's rows and columns, is sent to every rank after each round. It
lies in `optimizer.state` as it would in plain torch, where scripts and checkpoints find it.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from mylib.comm import Group
from mylib.comm.objects import all_gather_objects
from mylib.errors import MylibError
from mylib.torch_versions import tree_map_only
from mylib.zero.plan.inventory import Inventory
from mylib.zero.storage.shard import COMPUTE, GRAD, MASTER, Shard
from mylib.zero.storage.tiles import Tiler
from mylib.zero.update.owners import Relay, Round, plan_rounds, tiles_with_relays
from mylib.zero.update.probe import labels_of, probe_whole, step_pieces
from mylib.zero.update.updater import Groups, Updater, shows_edits
from mylib.zero.views.optimizer_state import Entry, OptimizerState

# A parameter's state after its step: the keys that are in the shards, and all the rest.
_Outcome = tuple[tuple[str, ...], Entry]


class WholeMatrixUpdater(Updater):
    """It keeps what a probe has shown of each group's state, until a group is added."""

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
        self._dtypes = [probe_whole(optimizer, g, group.device) for g in optimizer.param_groups]
        self.array_keys = [tuple(dtypes) for dtypes in self._dtypes]
        self.scalar_keys = [()] * len(self._dtypes)
        self.initial_values = [0.0] * len(self._dtypes)

    def apply(self, shards: Sequence[Shard], groups: Groups, grad_scale: float) -> None:
        group, specs = self._group, self._inventory.specs
        sizes = {i: specs[i].shape.numel() for i in np.flatnonzero(groups >= 0).tolist()}
        rounds = plan_rounds(shards, sizes, group.rank, group.size, self._bucket_numel)
        if not rounds:
            return
        changed = [MASTER, *self._state.keys]
        relays = {key: Relay(rounds, torch.float32, group) for key in (GRAD, *changed)}
        for round_ in rounds:
            self._read_shards(round_, relays)
            for relay in relays.values():
                relay.send_to_owners(round_)
            outcomes = self._step_on_owners(round_, relays, groups, grad_scale)
            for key in changed:
                relays[key].send_back(round_)
            self._write_shards(round_, {key: relays[key] for key in changed})
            for index, (arrays, rest) in outcomes.items():
                entry = self._optimizer.state[self._inventory.parameters[index]]
                entry.clear()
                entry.update(rest)
                self._state.show(index, arrays, {})

    def scalars_of(self, parameter: int, group: int) -> Entry:
        return {}

    def arrays_of(self, index: int, group: int) -> tuple[str, ...]:
        """Which of its group's arrays a parameter has. That may depend on its shape and its age."""
        entry = self._optimizer.state.get(self._inventory.parameters[index]) or {}
        shown = self._state.shown.get(index, {})
        return tuple(dict.fromkeys((*shown, *self._arrays_in(entry, index, group))))

    def _arrays_in(self, entry: Entry, index: int, group: int) -> tuple[str, ...]:
        shape = self._inventory.specs[index].shape
        return tuple(
            key
            for key in self.array_keys[group]
            if isinstance(entry.get(key), Tensor) and entry[key].shape == shape
        )

    def _read_shards(self, round_: Round, relays: Mapping[str, Relay]) -> None:
        copies = {_copy_of(key): relay for key, relay in relays.items()}
        read = [*relays, COMPUTE]
        for tile in tiles_with_relays(self._tiler, self._group, round_, copies, read, [*copies]):
            if shows_edits(tile):
                tile.follow_compute_weights()
            for key in relays.keys() & tile.tensors:
                tile.tensors[_copy_of(key)].copy_(tile.tensors[key])

    def _write_shards(self, round_: Round, relays: Mapping[str, Relay]) -> None:
        copies = {_copy_of(key): relay for key, relay in relays.items()}
        write = [*relays, COMPUTE]
        for tile in tiles_with_relays(self._tiler, self._group, round_, copies, [*copies], write):
            for key in relays.keys() & tile.tensors:
                tile.tensors[key].copy_(tile.tensors[_copy_of(key)])
            tile.refresh_compute_weights()

    def _step_on_owners(
        self, round_: Round, relays: Mapping[str, Relay], groups: Groups, grad_scale: float
    ) -> dict[int, _Outcome]:
        """Every rank gets every parameter's outcome, or an error if any owner had one."""
        outcomes: dict[int, _Outcome] = {}
        label = "the sharing of the optimizer's state"
        for index in round_.owned:
            try:
                outcomes[index] = self._step(round_, relays, index, groups[index], grad_scale)
            except Exception as error:
                name = self._inventory.specs[index].name
                all_gather_objects(self._group, label, f"'{name}' with {error!r}")
                raise
        for rank, theirs in enumerate(all_gather_objects(self._group, label, outcomes)):
            if isinstance(theirs, str):
                raise MylibError(
                    f"{type(self._optimizer).__name__} failed on rank {rank}, for {theirs}."
                )
            outcomes |= theirs
        return dict(sorted(outcomes.items()))

    def _step(
        self, round_: Round, relays: Mapping[str, Relay], index: int, group: int, grad_scale: float
    ) -> _Outcome:
        parameter, device = self._inventory.parameters[index], self._group.device

        def whole(key: str) -> Tensor:
            return relays[key].whole(round_, index).view(self._inventory.specs[index].shape)

        def own_copy(tensor: Tensor) -> Tensor:
            """Loaded state may be on the CPU, where only a single number can stay."""
            return tensor.to(device if tensor.ndim else tensor.device, copy=True)

        weights = whole(MASTER)
        weights.grad = whole(GRAD).mul_(grad_scale)
        vars(weights).update(labels_of(parameter))
        shown = self._state.shown.get(index, {})
        state = {
            key: whole(key).to(self._dtypes[group].get(key, torch.float32))
            if key in shown
            else tree_map_only(Tensor, own_copy, value)
            for key, value in self._optimizer.state.get(parameter, {}).items()
        }
        [state] = step_pieces(
            self._optimizer, [(self._optimizer.param_groups[group], weights, state)]
        )
        arrays = self._arrays_in(state, index, group)
        relays[MASTER].put(round_, index, weights)
        for key in arrays:
            relays[key].put(round_, index, state.pop(key))
        return arrays, state


def _copy_of(key: str) -> str:
    return f"relayed {key}"
