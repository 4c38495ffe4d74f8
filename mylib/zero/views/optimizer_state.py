"""An optimizer's state: its sharded arrays, and the entries of `optimizer.state` that show them.

The entries are ordinary dicts, which the script may read, edit, replace or delete. Whole tensors
that turn up in them, as they do before `initialize` and after `load_state_dict`, are taken in.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mylib.errors import MylibError
from mylib.ops.codec import BLOCK, BLOCK_BYTES, Curve, encoded_bytes
from mylib.zero.plan.settings import Place, Placement
from mylib.zero.storage.placement import Array, MemoryArray
from mylib.zero.storage.shard import Shard
from mylib.zero.views.source import ShardDirectory, Source
from mylib.zero.views.tensor import ShardedTensor

Entry = dict[str, Any]


class OptimizerState:
    """It owns the arrays, which last for as long as the optimizer's entries refer to them.

    A parameter that no rank used is skipped, as in torch, so each has its own step count.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        parameters: Sequence[nn.Parameter],
        directory: ShardDirectory,
        placement: Placement,
    ) -> None:
        self.keys: tuple[str, ...] = ()
        self.curves: dict[str, Curve] = {}  # Of the keys that are kept in 8 bits.
        self.keys_of: Sequence[tuple[str, ...]] = ()  # Those that each parameter's group needs.
        self.shards: dict[Shard, Shard] = {}  # Each that has arrays here, and the same with them.
        self.steps = np.zeros(0, dtype=np.float32)  # The entries' "step" may be views of this.
        self.scalars: dict[int, Entry] = {}  # Any other numbers, by parameter.
        self.shown: dict[int, Entry] = {}  # What was put in the entry of each that has state.
        self._optimizer = optimizer
        self._parameters = parameters
        self._shard_of: dict[int, Shard] = {}
        self._directory = replace(directory, shards=self._shard_of)
        self._placement = placement
        self._arrays: dict[Shard, dict[str, Array]] = {}
        self._sources: dict[str, Source] = {}
        self._loans: dict[int, ShardedTensor] = {}
        self._dirty: set[int] = set()  # They have no state, but their arrays aren't zeros.

    @property
    def bytes_per_element(self) -> float:
        """On average over the parameters that need any arrays."""
        widths = {key: BLOCK_BYTES / BLOCK if key in self.curves else 4 for key in self.keys}
        pairs = zip(self._directory.specs, self.keys_of, strict=True)
        needs = [(s.shape.numel(), sum(widths[key] for key in keys)) for s, keys in pairs if keys]
        return sum(numel * width for numel, width in needs) / max(1, sum(n for n, _ in needs))

    def reserve(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            if shard not in self.shards:
                self.shards[shard] = shard.with_arrays(
                    self._arrays.setdefault(shard, {}), self.curves
                )
                self._shard_of |= dict.fromkeys(shard.members, self.shards[shard])
        wanted = [
            (shard, key)
            for shard, own in self._arrays.items()
            for key in self.keys
            if key not in own and any(key in self.keys_of[index] for index in shard.members)
        ]
        shapes = [
            (encoded_bytes(shard.numel), torch.uint8)
            if key in self.curves
            else (shard.numel, torch.float32)
            for shard, key in wanted
        ]
        arrays = self._directory.tiler.allocator.arrays(shapes, self._placement, copied=False)
        for (shard, key), array in zip(wanted, arrays, strict=True):
            self._arrays[shard][key] = array

    def grow(self) -> bool:
        """Make room for new parameters. Says whether there were any."""
        added = len(self._parameters) - len(self.steps)
        if added:
            self.steps = np.pad(self.steps, (0, added))
        return added > 0

    def step_of(self, index: int) -> Tensor:
        return torch.from_numpy(self.steps)[index]

    def source(self, key: str) -> Source:
        if key not in self._sources:
            self._sources[key] = Source(key, self._directory)
        return self._sources[key]

    def changed(self, indices: Iterable[int]) -> list[int]:
        """Those whose entries aren't as they were shown."""
        for view in list(self._loans.values()):
            view.take_back()
        # By id, as a tensor's hash is a Python function.
        entries = {id(key): entry for key, entry in self._optimizer.state.items()}
        parameters, changed = self._parameters, []
        for index in indices:
            entry, shown = entries.get(id(parameters[index])), self.shown.get(index)
            if not entry or shown is None:
                if entry or shown:
                    changed.append(index)
                continue
            for key, value in shown.items():
                if entry.get(key) is not value:
                    changed.append(index)
                    break
        return changed

    def take_in(self, index: int, keys: Sequence[str], scalar_keys: Sequence[str]) -> bool:
        """Make the state what the entry says. Says whether the parameter has any now."""
        entry = self._optimizer.state.get(self._parameters[index]) or {}
        shown = self.shown.pop(index, {})
        given = {key: entry[key] for key in (*keys, *scalar_keys) if entry.get(key) is not None}
        wholes = {
            key: value.whole() if isinstance(value, ShardedTensor) else value
            for key, value in given.items()
            if key in keys and value is not shown.get(key)
        }
        for key in keys:
            if key in shown and given.get(key) is not shown[key]:
                self._let_go(shown, key)
            if key in wholes:
                self._fill(index, key, wholes[key])
            elif given and key not in given:
                self.source(key).zero(index)
        if not given:
            self.steps[index] = 0
            self.scalars.pop(index, None)
            self._dirty |= {index} if shown or index in self._shard_of else set()
            return False
        self.scalars[index] = {key: given[key] for key in scalar_keys if key in given}
        self.steps[index] = float(given.get("step", max(self.steps[index], 1)))
        self.shown[index] = {key: shown[key] for key in keys if key in shown}
        return True

    def begin(self, index: int, keys: Sequence[str], value: float) -> None:
        """Give a parameter that has no state the first values of its arrays."""
        for key in keys if value or index in self._dirty else ():
            self.source(key).edit(index, lambda run, _: run.fill_(value))
        self._dirty.discard(index)

    def show(self, index: int, keys: Sequence[str], scalars: Mapping[str, Any]) -> None:
        old = self.shown.get(index, {})
        views = {
            key: old[key] if key in old else ShardedTensor.of(self.source(key), index, self._loans)
            for key in keys
        }
        self.shown[index] = {**scalars, **views}
        if self.shown[index]:
            self._optimizer.state[self._parameters[index]].update(self.shown[index])

    def hide(self, index: int) -> None:
        """The parameter has no state now, whatever is in its arrays."""
        self.shown.pop(index, None)
        self._optimizer.state.pop(self._parameters[index], None)
        self._dirty.add(index)

    def await_writes(self) -> None:
        """Edits reach offloaded arrays by way of the device, and the host is about to use those."""
        if sum(source.take_writes() for source in self._sources.values()):
            self._directory.group.read(torch.zeros(1, device=self._directory.group.device))

    def renew_loans(self) -> None:
        for view in list(self._loans.values()):
            view.renew_loan()

    def leave_device(self) -> None:
        """When training ends. The entries still work, and hold only their own arrays."""
        for shard, arrays in self._arrays.items():
            for key, array in arrays.items():
                if isinstance(array, MemoryArray) and array.copier and array.place is Place.DEVICE:
                    arrays[key] = replace(array, tensor=array.tensor.cpu(), place=Place.HOST)
            self.shards[shard].arrays = arrays
        self.shards, self._arrays = {}, {}

    def _fill(self, index: int, key: str, whole: Tensor) -> None:
        spec = self._directory.specs[index]
        if whole.shape != spec.shape:
            raise MylibError(
                f"The optimizer's {key} of '{spec.name}' has shape {tuple(whole.shape)}, and the "
                f"parameter has {tuple(spec.shape)}. Delete its entry from optimizer.state, or "
                "make the optimizer again."
            )
        flat = whole.detach().reshape(-1)
        self.source(key).edit(index, lambda run, where: run.copy_(flat[where]))

    def _let_go(self, shown: Entry, key: str) -> None:
        """A tensor that the script has taken out of the state, and kept, keeps its values."""
        reference = weakref.ref(shown.pop(key))
        if (view := reference()) is not None:
            view.let_go(partial(view.source.local_part, view.parameter))
