"""The one exchange before each update, and the step's only wait for the device's compute."""

import math
import struct
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mylib.comm import waiting
from mylib.comm.group import union_of
from mylib.errors import MylibError
from mylib.events import Request
from mylib.zero.agreement import are_alike
from mylib.zero.params.weights import lost_edit_error
from mylib.zero.state import ZeroState

# A rank's sum of squares, loss, gradients' factor, signature of edits, checksum of weights, rate,
# seconds of waiting, hash of dropped gradients, and requests.
_NUMBERS = struct.Struct("dddddddIB")

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Totals:
    """The same on every rank. A flag is set if it is on any rank."""

    grad_norm: float  # With no loss scale in it. It isn't finite if any gradient isn't.
    grad_scale: float  # What turns the stored gradients into the true ones.
    loss: float
    rates: tuple[float, ...]  # By rank.
    waited: tuple[float, ...]  # By rank: the seconds that it has waited for others, in all.
    requests: Request
    buffer_flags: Flags
    reducer_flags: Flags
    weight_flags: Flags


def exchange_totals(
    zero: ZeroState, among: Flags, label: str, loss: Tensor | None, requests: Request, rate: float
) -> Totals:
    """The norm is that of the gradients of the parameters in `among`."""
    world, factor = zero.topology.world, zero.grad_attributes.common_factor(among)
    squares = zero.gradients.sum_of_squares(among)
    weight_edits, buffer_edits = zero.weights.edit_flags(), zero.buffers.edit_flags()

    wanted = {
        "squares": squares,
        "loss": loss,
        "factor": factor,
        "edits": zero.directory.edits.take(),
    }
    samples = zero.weights.take_samples()
    wanted["weights"] = torch.cat([*samples.values()]).double().nansum() if samples else 0.0
    on_device = {name: each for name, each in wanted.items() if isinstance(each, Tensor)}
    tensors = [each.to(squares) for each in on_device.values()]
    edits = [*weight_edits.values(), *buffer_edits.values()]
    row = torch.stack(tensors)
    read = iter(world.read(torch.cat([row, torch.stack(edits)]) if edits else row))
    numbers = wanted | {"loss": math.nan} | dict(zip(on_device, read, strict=False))
    lost = zero.weights.take_edits([key for key in weight_edits if next(read)])
    edited_buffers = set(compress(buffer_edits, read))

    lost_flags = np.array([bucket in lost for bucket in zero.buckets], dtype=bool)
    parts = [zero.buffers.flags(edited_buffers), zero.reducer.flags(), zero.weights.flags()]
    flags = np.concatenate([*parts, zero.weights.written_flags(), lost_flags])
    on_host = (rate, waiting.seconds_so_far(world.device), zero.grad_attributes.history(), requests)
    ours = (*(numbers[name] for name in wanted), *on_host)
    answers = world.exchange(label, _NUMBERS.pack(*ours) + np.packbits(flags).tobytes())

    columns = zip(*map(_NUMBERS.unpack_from, answers), strict=True)
    all_squares, losses, factors, edit_totals, checksums, rates, waited, histories, asked = columns
    flags = union_of([answer[_NUMBERS.size :] for answer in answers], len(flags))
    *parts, by_bucket = np.split(flags, np.cumsum([len(part) for part in parts]))
    written, lost_flags = by_bucket.reshape(2, len(zero.buckets))
    zero.weights.check_edited_alike(written, samples if len(set(checksums)) > 1 else {})
    for bucket in compress(zero.buckets, lost_flags):
        raise lost_edit_error(bucket)
    _check_gradient_edits(factors, edit_totals, histories)
    grad_scale = factors[0] / zero.scaler.scale
    return Totals(
        math.sqrt(sum(all_squares) / zero.topology.replicate.size) * abs(grad_scale),
        grad_scale,
        sum(losses) / len(losses),
        rates,
        waited,
        Request(int(np.bitwise_or.reduce(asked))),
        *parts,
    )


def check_rates(rates: tuple[float, ...]) -> None:
    """Each rank updates its own shard, so no one optimizer would give the result."""
    if (rank := _odd_rank(rates)) is not None:
        raise MylibError(
            f"The learning rate is {rates[0]:g} on rank 0, and {rates[rank]:g} on rank {rank}. "
            "Change it alike on every rank: step the scheduler on all, and give ReduceLROnPlateau "
            "a number that was averaged over them."
        )


def _check_gradient_edits(
    factors: tuple[float, ...], edit_totals: tuple[float, ...], histories: tuple[int, ...]
) -> None:
    shared = "After backward each gradient is the mean over the ranks, of which each has a part"
    if len(set(histories)) > 1:
        raise MylibError(
            f"Only some ranks have dropped a gradient. {shared}, so call zero_grad() on all of "
            "them. To leave out one rank's batch, multiply its loss by 0."
        )
    if not are_alike(edit_totals):
        raise MylibError(
            f"The ranks have edited a gradient or the optimizer's state with different values. "
            f"{shared}, so seed any noise alike. To add a gradient of each rank's own, assign the "
            "sum, as in p.grad = p.grad + other, and the engine averages it."
        )
    if (rank := _odd_rank(factors)) is not None:
        raise MylibError(
            f"The gradients were scaled by {factors[0]:g} on rank 0, and by {factors[rank]:g} on "
            f"rank {rank}. {shared}, so scale them alike. To weight a batch, scale its loss."
        )


def _odd_rank(numbers: tuple[float, ...]) -> int | None:
    is_odd = ~np.isclose(numbers, numbers[0], rtol=1e-6, atol=0, equal_nan=True)
    return int(is_odd.argmax()) if is_odd.any() else None
