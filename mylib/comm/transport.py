"""What every way of moving tensors between ranks provides."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

POLL_SECONDS = 0.1

Consumer = Callable[[Sequence[Tensor]], None]
# The elements that each rank sends to each, as [sender, receiver]. Every rank has the same table.
Counts = NDArray[np.int64]


class Work(Protocol):
    def wait(self) -> None:
        """After this, the outputs may be read and the inputs overwritten. Call it once."""


class Transport(Protocol):
    """Collectives pair by position: every rank starts the same ones in the same order."""

    name: str

    @property
    def sums_in_transit(self) -> bool:
        """Whether a reduce-scatter does the sum itself, and so in the dtype of what it is given."""

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Zeroed memory that this transport sends from at the least cost."""

    def start_all_gather(self, whole: Tensor, shard: Tensor) -> Work:
        """Fill `whole` with each rank's `shard`, which may be its own slice of `whole`."""

    def start_reduce_scatter(self, whole: Tensor, consume: Consumer) -> Work:
        """Call `consume` with the terms of this rank's slice of the sum.

        They are that slice of each rank's `whole`, in rank order, or else their sum, which
        overwrites `whole`. The call comes before `wait` ends, and they are valid only in it.
        """

    def start_all_to_all(self, received: Tensor, sent: Tensor, counts: Counts) -> Work:
        """Each tensor starts with a run for each rank, in rank order, and may be longer."""

    def exchange(self, frame: bytes) -> list[bytes]:
        """Gather equally long frames on the host, without waiting for any device."""

    def close(self) -> None: ...


class Pending:
    """Work that is finished by calling a function."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish = finish

    def wait(self) -> None:
        self._finish()


def followed_by(work: Work, action: Callable[[], None]) -> Work:
    """Work whose `wait` also runs `action` on the outputs of `work`."""

    def finish() -> None:
        work.wait()
        action()

    return Pending(finish)
