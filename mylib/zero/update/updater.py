"""What every way of updating the shards has in common."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim import Optimizer

from mylib.zero.plan.settings import Place
from mylib.zero.storage.shard import COMPUTE, CORRECTION, GRAD, MASTER, Shard
from mylib.zero.storage.tiles import Tile, Tiler
from mylib.zero.views.optimizer_state import Entry, OptimizerState

# For each parameter, the number of its group in the optimizer, or -1 if it takes no step.
Groups = NDArray[np.int64]


class Updater:
    """One way to step an optimizer's groups. It lasts until they no longer fit it."""

    # For each group: the keys of a parameter's arrays, those of its numbers, and the arrays' start.
    array_keys: list[tuple[str, ...]]
    scalar_keys: list[tuple[str, ...]]
    initial_values: list[float]

    def __init__(self, optimizer: Optimizer, state: OptimizerState, tiler: Tiler) -> None:
        self._optimizer = optimizer
        self._state = state
        self._tiler = tiler
        self._device = tiler.allocator.device if tiler.side is Place.DEVICE else torch.device("cpu")

    def fits_optimizer(self) -> bool:
        return len(self._optimizer.param_groups) == len(self.initial_values)

    def apply(self, shards: Sequence[Shard], groups: Groups, grad_scale: float) -> None:
        """Step on the gradients times `grad_scale`. The step counts include this step already."""
        raise NotImplementedError

    def scalars_of(self, parameter: int, group: int) -> Entry:
        """The numbers in a parameter's entry of `optimizer.state`."""
        raise NotImplementedError

    def forget_views(self) -> None:
        """Drop what it keeps of the arrays between steps, so that their memory can be freed."""

    def _tiles(self, shards: Sequence[Shard]) -> Iterator[Tile]:
        """As they are stored, which only the kernels can work on if they are compact."""
        state = [MASTER, CORRECTION, *self._state.keys]
        return self._tiler.tiles(shards, [GRAD, *state], [*state, COMPUTE], encoded=True)


def shows_edits(tile: Tile) -> bool:
    """Whether the tile has the present compute weights, apart from the master weights."""
    arrays = tile.shard.arrays
    return arrays[COMPUTE] is not arrays[MASTER] and arrays[COMPUTE] not in tile.streamed


def plain_numbers(state: dict[str, Any]) -> dict[str, Any]:
    """The scalars of a parameter's optimizer state."""
    values = {
        key: value.item() if getattr(value, "ndim", 1) == 0 else value
        for key, value in state.items()
    }
    return {key: value for key, value in values.items() if isinstance(value, int | float)}
