"""The update of an optimizer that has no fused kernel: its own `step`, on flat pieces of a tile."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from mylib.errors import MylibError
from mylib.zero.storage.shard import GRAD, MASTER, Shard
from mylib.zero.storage.tiles import Tile, Tiler
from mylib.zero.update.probe import probe, step_pieces, watching
from mylib.zero.update.updater import Groups, Updater, shows_edits
from mylib.zero.views.optimizer_state import Entry, OptimizerState

# A run of one parameter: its weights, which carry their `.grad`, and its arrays.
_Pieces = dict[int, tuple[Tensor, dict[str, Tensor]]]


class ElementwiseUpdater(Updater):
    """It keeps what a probe has shown of each group's state, until a group is added."""

    def __init__(self, optimizer: Optimizer, state: OptimizerState, tiler: Tiler) -> None:
        super().__init__(optimizer, state, tiler)
        self._shapes = [probe(optimizer, group, self._device) for group in optimizer.param_groups]
        self.array_keys = [shape.arrays for shape in self._shapes]
        self.scalar_keys = [tuple(shape.scalars) for shape in self._shapes]
        self.initial_values = [0.0] * len(self._shapes)

    def apply(self, shards: Sequence[Shard], groups: Groups, grad_scale: float) -> None:
        # Kept aside, as a parameter's later tiles start from the same old ones.
        scalars: dict[int, Entry] = {}
        for tile in self._tiles(shards):
            if shows_edits(tile):
                tile.follow_compute_weights()
            scalars |= self._step(self._pieces_of(tile, groups, grad_scale), groups)
            tile.refresh_compute_weights()
        # The script may read a parameter's numbers on a rank that has no part of it.
        elsewhere = {
            index: self._blank_piece(groups[index])
            for index in np.flatnonzero(groups >= 0).tolist()
            if index not in scalars and self.scalar_keys[groups[index]]
        }
        self._state.scalars |= scalars | self._step(elsewhere, groups)

    def scalars_of(self, parameter: int, group: int) -> Entry:
        scalars = self._state.scalars
        scalars[parameter] = self._shapes[group].scalars_like(scalars.get(parameter, {}))
        return scalars[parameter]

    def _pieces_of(self, tile: Tile, groups: Groups, grad_scale: float) -> _Pieces:
        grad, pieces = tile.tensors[GRAD].float() * grad_scale, {}
        for segment in tile.segments():
            if (group := groups[segment.parameter]) >= 0:
                weights = segment.of(tile.tensors[MASTER])
                weights.grad = segment.of(grad)
                arrays = {key: segment.of(tile.tensors[key]) for key in self.array_keys[group]}
                pieces[segment.parameter] = weights, arrays
        return pieces

    def _blank_piece(self, group: int) -> tuple[Tensor, dict[str, Tensor]]:
        keys = self.array_keys[group]
        blanks = torch.zeros(2 + len(keys), 1, dtype=torch.float32, device=self._device)
        weights, weights.grad, *arrays = blanks
        return weights, dict(zip(keys, arrays, strict=True))

    def _step(self, pieces: _Pieces, groups: Groups) -> dict[int, Entry]:
        """Gives each parameter's new numbers."""
        calls = []
        for index, (weights, arrays) in pieces.items():
            old = self._shapes[groups[index]].scalars_like(self._state.scalars.get(index, {}))
            # Given no state, the optimizer makes its own first values, which need not be zeros.
            state = old | arrays if index in self._state.shown else {}
            calls.append((self._optimizer.param_groups[groups[index]], weights, state))
        with watching(self._optimizer, on_pieces=True):
            states = step_pieces(self._optimizer, calls) if calls else []
        scalars = {}
        for (index, (_, arrays)), state in zip(pieces.items(), states, strict=True):
            known = self.scalar_keys[groups[index]]
            for key in state.keys() - {*arrays, *known}:
                if state[key] is not None:
                    raise MylibError(
                        f"The optimizer now keeps {key!r}, which it didn't at initialize. Turn on "
                        "options such as momentum before that call."
                    )
            for key, array in arrays.items():
                if state[key] is not array:
                    array.copy_(state[key])
            # Tensors stay as they are, as reading each would wait for the GPU.
            scalars[index] = {key: state[key] for key in known if key in state}
        return scalars
