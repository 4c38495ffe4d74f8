"""The one exchange before each update, and the step's only wait for the device's compute."""

import math
import struct
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mylib.comm.group import any_of
from mylib.errors import MylibError
from mylib.events import Request
from mylib.zero.state import ZeroState

_NUMBERS = struct.Struct("dddB")


@dataclass(frozen=True)
class Totals:
    """The same on every rank."""

    scaled_norm: float  # Still times the loss scale; not finite if any gradient isn't.
    loss: float
    rates: tuple[float, ...]  # By rank.
    requests: Request
    used: NDArray[np.bool_]
    buffer_flags: NDArray[np.bool_]


def add_up(
    state: ZeroState, label: str, loss: Tensor | None, requests: Request, rate: float = 0.0
) -> Totals:
    state.finish_local_sums()
    squares = state.gradients.sum_of_squares()
    loss = torch.full_like(squares, math.nan) if loss is None else loss.to(squares)
    parts = [state.gradients.used, state.buffers.flags(), state.flags()]
    flags = np.concatenate(parts)
    ours = _NUMBERS.pack(*state.group.read(torch.stack([squares, loss])), rate, requests)
    answers = state.group.exchange(label, ours + np.packbits(flags).tobytes())
    all_squares, losses, rates, asked = zip(*map(_NUMBERS.unpack_from, answers), strict=True)
    flags = any_of([answer[_NUMBERS.size :] for answer in answers], len(flags))
    used, buffer_flags, of_buckets = np.split(flags, np.cumsum([len(part) for part in parts[:-1]]))
    if state.catch_up(of_buckets):  # The norm has changed.
        return add_up(state, label, loss, requests, rate)
    return Totals(
        scaled_norm=math.sqrt(sum(all_squares)),
        loss=sum(losses) / len(losses),
        rates=rates,
        requests=Request(int(np.bitwise_or.reduce(asked))),
        used=used,
        buffer_flags=buffer_flags,
    )


def check_rates(rates: tuple[float, ...]) -> None:
    """Each rank updates its own shard, so no one optimizer would give the result."""
    for rank, rate in enumerate(rates):
        if not math.isclose(rate, rates[0], rel_tol=1e-6):
            raise MylibError(
                f"The learning rate is {rates[0]:g} on rank 0, and {rate:g} on rank {rank}. Change "
                "it alike on every rank: step the scheduler on all, and give ReduceLROnPlateau a "
                "number that was averaged over them."
            )


def clip_factor(norm: float, limit: float) -> float:
    """As torch's `clip_grad_norm_`. A limit of 0 means none."""
    return min(1.0, limit / (norm + 1e-6)) if limit else 1.0
