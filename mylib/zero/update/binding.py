"""One of the user's optimizers, bound to a model's shards. Its groups and its state stay real.

The script may change either at any time, so `refresh` looks at both before each use.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from mylib import ops
from mylib.comm import get_rank
from mylib.optim import low_bit
from mylib.torch_versions import ignoring_subclasses, unscale_before_step
from mylib.zero.params.bucket import Bucket
from mylib.zero.plan.inventory import Inventory, check_trainable
from mylib.zero.plan.settings import Settings
from mylib.zero.storage.filling import allocate_masters, copy_to_masters
from mylib.zero.storage.tiles import Tiler
from mylib.zero.update.bit_widths import announce_substitution, check_bit_widths, state_curves
from mylib.zero.update.elementwise import ElementwiseUpdater
from mylib.zero.update.fused import FusedUpdater, rules_of
from mylib.zero.update.lamb import LambUpdater
from mylib.zero.update.muon import MuonUpdater
from mylib.zero.update.probe import NotElementwise
from mylib.zero.update.stand_ins import as_core
from mylib.zero.update.updater import Updater, plain_numbers
from mylib.zero.update.whole_matrix import WholeMatrixUpdater
from mylib.zero.views.optimizer_state import OptimizerState
from mylib.zero.views.source import ShardDirectory
from mylib.zero.views.tensor import ShardedTensor


class OptimizerBinding:
    """It owns the optimizer's sharded state and the way to update it, and hooks until `end`."""

    def __init__(
        self,
        optimizer: Optimizer,
        inventory: Inventory,
        bucket_of: Mapping[int, Bucket],
        directory: ShardDirectory,
        tiler: Tiler,
        settings: Settings,
    ) -> None:
        """It refuses an optimizer that can't be sharded, and changes nothing until `attach`."""
        self.optimizer = optimizer
        self.state = OptimizerState(optimizer, inventory.parameters, directory, settings.optimizer)
        self.group_of = np.zeros(0, dtype=np.int64)  # By parameter, and -1 if it is in none.
        self.members = np.zeros(0, dtype=bool)
        self.stepped: set[int] = set()  # The parameters that it has ever updated.
        self.has_others = False  # Whether the groups train tensors that aren't this model's.
        self._inventory = inventory
        self._bucket_of = bucket_of
        self._group = directory.group
        self._tiler = tiler
        self._settings = settings
        self._ids: list[list[int]] = []  # Of each group's parameters, when last looked at.
        self._handles: list[Any] = []
        self._loading: dict[Tensor, dict[str, Any]] = {}
        self._updater = self._choose_updater()
        self.follow_groups()
        self._list_keys()

    @property
    def is_fused(self) -> bool:
        """Whether mylib's kernels do all of the update."""
        return type(self._updater) in (FusedUpdater, LambUpdater)

    def attach(self) -> None:
        optimizer = self.optimizer
        unscale_before_step(optimizer)
        low_bit.use_torchs_loading(optimizer)
        if get_rank() == 0:
            announce_substitution(optimizer)
        self._handles += [
            optimizer.register_state_dict_post_hook(_with_whole_tensors, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self._begin_load),
            optimizer.register_load_state_dict_post_hook(self._end_load, prepend=True),
        ]

    def refresh(self) -> None:
        """Follow the script's changes to the groups and the state. It may be a collective."""
        is_outdated = self.state.grow()
        if not self._updater.fits_optimizer():
            self.state.scalars |= {index: self.scalars(index) for index in self.state.shown}
            self._updater, is_outdated = self._choose_updater(), True
        self.follow_groups()
        self._list_keys()
        changed = self.state.changed(np.flatnonzero(self.members).tolist())
        for index in filter(self._is_frozen_and_blank, list(changed)):
            changed.remove(index)
            self.state.hide(index)
        self.reserve(self._bucket_of[index] for index in changed)
        for index in changed:
            entry = self.optimizer.state.get(self._inventory.parameters[index], {})
            low_bit.check_entry(self.optimizer, entry)
            keys = self._arrays_of(index), self._updater.scalar_keys[self.group_of[index]]
            if self.state.take_in(index, *keys) or (entry and self._steps_whole_matrices):
                self._show(index)
        for index in list(self.state.shown) if is_outdated else ():
            if self.members[index]:
                self._show(index)

    def follow_groups(self) -> None:
        ids = [list(map(id, group["params"])) for group in self.optimizer.param_groups]
        indices = self._inventory.indices
        if ids != self._ids or len(self.group_of) != len(indices):
            self._ids, self.group_of = ids, np.full(len(indices), -1)
            for number, group in enumerate(ids):
                self.group_of[[indices[each] for each in group if each in indices]] = number
            self.members = self.group_of >= 0
            self.has_others = any(
                id(each) not in indices and each.requires_grad
                for group in self.optimizer.param_groups
                for each in group["params"]
            )

    def trained(self) -> NDArray[np.bool_]:
        """The parameters that it trains now, or has state for."""
        with ignoring_subclasses():
            takes_gradients = [each.requires_grad for each in self._inventory.parameters]
        trained = np.array(takes_gradients, dtype=bool)
        trained[list(self.state.shown)] = True
        trained &= np.pad(self.members, (0, len(trained) - len(self.members)))
        return trained

    def reserve(self, buckets: Iterable[Bucket]) -> None:
        """Give buckets that it hasn't trained before their master weights and its arrays."""
        new = [each for each in dict.fromkeys(buckets) if each.shard not in self.state.shards]
        for bucket in new:
            check_trainable(bucket.specs[0].name, bucket.layout.dtype, bucket.layout.form)
        give_master_weights(new, self._settings, self._tiler)
        self.state.reserve(bucket.shard for bucket in new)

    def apply(self, buckets: Sequence[Bucket], used: NDArray[np.bool_], grad_scale: float) -> None:
        """Step the `used` parameters, which are in these buckets, on their gradients times that."""
        state, updater = self.state, self._updater
        self.reserve(buckets)
        indices = np.flatnonzero(used).tolist()
        fresh = [index for index in indices if index not in state.shown]
        for index in fresh:
            group = self.group_of[index]
            state.begin(index, updater.array_keys[group], updater.initial_values[group])
        self.stepped.update(fresh)
        state.await_writes()
        state.steps += used
        shards = [state.shards[bucket.shard] for bucket in buckets]
        updater.apply(shards, np.where(used, self.group_of, -1), grad_scale)
        # A fused update's entries are views, which follow it by themselves.
        for index in fresh if isinstance(updater, FusedUpdater) else indices:
            self._show(index)
        state.renew_loans()

    def array_of(self, index: int, key: str) -> Tensor | None:
        """One of a trained parameter's arrays, even before its first step."""
        if not self.trained()[index] or key not in self.state.keys_of[index]:
            return None
        if index not in self.state.shown:
            group = self.group_of[index]
            self.reserve([self._bucket_of[index]])
            keys, value = self._updater.array_keys[group], self._updater.initial_values[group]
            self.state.begin(index, keys, value)
            if not isinstance(self._updater, FusedUpdater):  # It makes its own first values.
                return ShardedTensor.of(self.state.source(key), index, {})
            self._show(index)
        array: Tensor | None = self.state.shown[index].get(key)
        return array

    def scalars(self, index: int) -> dict[str, Any]:
        """For a checkpoint: a parameter's "step" and other numbers, and any choice of arrays."""
        numbers = plain_numbers(self.state.scalars.get(index, {}))
        if self._steps_whole_matrices and index in self.state.shown:
            numbers["arrays"] = list(self.state.shown[index])
        is_counted_here = isinstance(self._updater, FusedUpdater) or "step" not in numbers
        return numbers | {
            "step": int(self.state.steps[index] if is_counted_here else numbers["step"])
        }

    def extras(self, index: int) -> dict[str, Any]:
        """What the script or a subclass keeps in a parameter's entry, beside the sharded state."""
        entry = self.optimizer.state.get(self._inventory.parameters[index]) or {}
        shown = self.state.shown.get(index, {})
        return {
            key: value
            for key, value in entry.items()
            if key not in shown and (value is not None or self._steps_whole_matrices)
        }

    def load(self, index: int, scalars: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
        """Call when a checkpoint has filled the parameter's arrays."""
        self.state.steps[index], self.state.scalars[index] = scalars["step"], dict(scalars)
        if "arrays" in scalars:
            self.state.hide(index)
            self.state.show(index, scalars["arrays"], {})
        elif scalars["step"]:
            self._show(index)
        else:
            self.state.hide(index)
        for key, value in extras.items():
            is_tensor = isinstance(value, Tensor)
            entry = self.optimizer.state[self._inventory.parameters[index]]
            entry[key] = value.to(self._group.device) if is_tensor and value.ndim else value

    def forget_views(self) -> None:
        self._updater.forget_views()

    def end(self) -> None:
        """The state stays with the optimizer, as in torch, but off the GPU."""
        while self._handles:
            self._handles.pop().remove()
        self.state.leave_device()

    @property
    def _steps_whole_matrices(self) -> bool:
        """If so, an entry holds the optimizer's own values too, beside those that are shown."""
        return isinstance(self._updater, WholeMatrixUpdater)

    def _choose_updater(self) -> Updater:
        core = as_core(self.optimizer)
        check_bit_widths(core, self._settings)
        rules, parts = rules_of(core), (core, self.state, self._tiler)
        for_owners = self._group, self._inventory, self._settings.bucket_numel
        updater: Updater
        if None in rules:
            try:
                updater = ElementwiseUpdater(*parts)
            except NotElementwise:
                updater = WholeMatrixUpdater(*parts, *for_owners)
        elif any(isinstance(rule, ops.MuonMomentum) for rule in rules):
            updater = MuonUpdater(*parts, *for_owners)
        elif isinstance(rules[0], ops.Lamb):
            updater = LambUpdater(*parts, self._group)
        else:
            updater = FusedUpdater(*parts)
        every_key = (key for keys in updater.array_keys for key in keys)
        self.state.keys = tuple(dict.fromkeys((*self.state.keys, *every_key)))
        self.state.curves |= state_curves(core, self.state.keys, self._settings)
        return updater

    def _list_keys(self) -> None:
        by_group = [*self._updater.array_keys, ()]  # The last is for -1, which is no group.
        self.state.keys_of = [by_group[group] for group in self.group_of.tolist()]

    def _arrays_of(self, index: int) -> tuple[str, ...]:
        updater, group = self._updater, int(self.group_of[index])
        if isinstance(updater, WholeMatrixUpdater):
            return updater.arrays_of(index, group)
        return updater.array_keys[group]

    def _is_frozen_and_blank(self, index: int) -> bool:
        """torch's Adagrad makes state for every parameter, which a frozen one has no use for."""
        parameter = self._inventory.parameters[index]
        if parameter.requires_grad or index in self.state.shown:
            return False
        return float(self.optimizer.state[parameter].get("step", 1)) == 0

    def _show(self, index: int) -> None:
        scalars = self._updater.scalars_of(index, self.group_of[index])
        self.state.show(index, self._arrays_of(index), scalars)

    def _begin_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """torch would round the state to the compute dtype, and put it all on the device."""
        pairs = zip(optimizer.param_groups, saved["param_groups"], strict=False)
        places = {
            place: parameter
            for group, saved_group in pairs
            for parameter, place in zip(group["params"], saved_group["params"], strict=False)
            if id(parameter) in self._inventory.indices and place in saved["state"]
        }
        self._loading = {
            parameter: {key: _copy_if_number(each) for key, each in saved["state"][place].items()}
            for place, parameter in places.items()
        }
        rest = {place: entry for place, entry in saved["state"].items() if place not in places}
        return saved | {"state": rest}

    def _end_load(self, optimizer: Optimizer) -> None:
        loaded, self._loading = self._loading, {}
        optimizer.state.update(loaded)
        self.refresh()


def give_master_weights(buckets: Sequence[Bucket], settings: Settings, tiler: Tiler) -> None:
    """For buckets that have been frozen until now."""
    for bucket in buckets:
        bucket.write_back()
        bucket.stop_encoding(settings)
    allocated = allocate_masters([bucket.shard for bucket in buckets], settings, tiler.allocator)
    copy_to_masters(allocated, tiler)
    for bucket in buckets:
        if bucket.shard in allocated:
            bucket.note_values()


def _with_whole_tensors(_optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """A copy on the CPU, so that one rank can save it, and any optimizer can load it."""

    def whole(value: Any) -> Any:
        if isinstance(value, ShardedTensor):
            return value.whole().to("cpu", copy=True)
        return _copy_if_number(value)

    entries = state_dict["state"].items()
    state = {place: {key: whole(each) for key, each in entry.items()} for place, entry in entries}
    return state_dict | {"state": state}


def _copy_if_number(value: Any) -> Any:
    return value.clone() if type(value) is Tensor and value.ndim == 0 else value
