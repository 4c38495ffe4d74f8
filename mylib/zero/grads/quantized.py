"""`zero_quantized_gradients`: a reduce-scatter that crosses between machines in 4 bits.

The ranks of a machine first sum their gradients as they are. Each then rounds its column of that
sum, and sends each slice to its owner, who adds up the machines' terms in float32. So a gradient is
rounded once, however many ranks there are.

What the rounding left out is added to the next gradients that the rank sends (error feedback).
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mylib import ops
from mylib.comm import Grid, Work
from mylib.comm.hierarchical import sum_columns
from mylib.comm.transport import Consumer, followed_by
from mylib.ops import codec
from mylib.optim.scaler import LossScaler
from mylib.zero.params.bucket import Bucket
from mylib.zero.storage.placement import Allocator, MemoryArray


@dataclass(frozen=True)
class _Residual:
    """What the last rounding of one piece of a bucket left out."""

    blocks: MemoryArray  # In 8 bits, as it is as long as a column and not as a shard.
    loss_scale: float  # The one that is a factor in it.


class QuantizedReduction:
    """It owns the residuals of the error feedback, for as long as the engine trains."""

    def __init__(self, grid: Grid, allocator: Allocator, scaler: LossScaler) -> None:
        self._grid = grid
        self._allocator = allocator
        self._scaler = scaler
        self._residuals: dict[tuple[Bucket, range], _Residual] = {}

    def start(self, bucket: Bucket, piece: range, flat: Tensor, consume: Consumer) -> Work:
        """As `Group.start_reduce_scatter`, for `flat`, which has that piece of every slice."""
        across = self._grid.across
        column = sum_columns(self._grid, flat)
        sent = self._round_with_feedback(column, (bucket, piece))
        received = torch.empty_like(sent)
        counts = np.broadcast_to(np.int64(len(sent) // across.size), (across.size, across.size))

        def add_up(_kept_alive: Tensor = sent) -> None:
            consume([codec.decoded_from_4_bits(received).view(across.size, -1).sum(0)])

        return followed_by(across.start_all_to_all(received, sent, counts), add_up)

    def arrays(self) -> Iterable[MemoryArray]:
        return [residual.blocks for residual in self._residuals.values()]

    def forget_errors(self) -> None:
        self._residuals.clear()

    def _round_with_feedback(self, column: Tensor, key: tuple[Bucket, range]) -> Tensor:
        """Gives the blocks to send, and overwrites `column`."""
        if (residual := self._residuals.get(key)) is None:
            stored = column.new_empty(ops.encoded_bytes(len(column)), dtype=torch.uint8)
        else:
            stored, errors = residual.blocks.in_place(), torch.empty_like(column)
            ops.decode(stored, errors)
            errors *= self._scaler.scale / residual.loss_scale
            # An error may be no larger than the gradients that it joins. Or what is left of one
            # spike would swamp the next steps, and a gradient of zero wouldn't stay zero.
            blocks = column.view(-1, codec.BLOCK)
            largest = blocks.abs().amax(1, keepdim=True)
            blocks += errors.view_as(blocks).clamp_(-largest, largest)
        sent = codec.encoded_in_4_bits(column)
        # An overflow goes on to its owner, as NaN, but must not come back in later steps.
        ops.encode(column.sub_(codec.decoded_from_4_bits(sent)).nan_to_num_(0, 0, 0), stored)
        self._residuals[key] = _Residual(self._allocator.on_device(stored), self._scaler.scale)
        return sent
