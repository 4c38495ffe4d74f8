"""What the ranks send one another in an optimizer step, and how long the links take for it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from mylib.config.memory import FP32, ModelShape, Strategy, gathered_bytes
from mylib.errors import ConfigError

# In bytes a second. A cloud's ordinary network between two machines is 25 Gbit/s.
DEFAULT_LINK_SPEED = 25e9 / 8
_SPEED_BETWEEN_GPUS = 100e9
_SPEED_BETWEEN_CPU_RANKS = 5e9
_IN_4_BITS = 18 / 32  # Bytes for an element of a quantized gradient.
_PREFIXES = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}


@dataclass(frozen=True)
class Traffic:
    sent: int
    """The bytes from one rank to all the others."""
    to_other_machines: int
    """The part of those that is for ranks on other machines."""
    over_link: int
    """The bytes that leave one machine. NCCL sends a piece once, however many ranks it is for."""
    seconds: float
    """By bandwidth alone, and as if none of it overlapped with compute."""


@dataclass(frozen=True)
class _Transfer:
    """All-gathers or reduce-scatters of `nbytes` in all, in which each rank has one slice."""

    nbytes: float
    ranks: int
    stride: int = 1  # Between the numbers of the group's ranks.


def predict(
    shape: ModelShape, strategy: Strategy, ranks: int, link_speed: float = DEFAULT_LINK_SPEED
) -> Traffic:
    each = strategy.machine_ranks or ranks
    sent = remote = over_link = 0.0
    for transfer in _transfers(shape, strategy, ranks):
        here = min(transfer.ranks, max(each // transfer.stride, 1))
        slice_bytes = transfer.nbytes / transfer.ranks
        sent += slice_bytes * (transfer.ranks - 1)
        remote += slice_bytes * (transfer.ranks - here)
        if here < transfer.ranks:
            # Each group's ring leaves the machine once. gloo's ranks send for themselves.
            by_ring = slice_bytes * (transfer.ranks - 1) * each / here
            over_link += by_ring if strategy.gpu else slice_bytes * (transfer.ranks - here) * each
    inner_speed = _SPEED_BETWEEN_GPUS if strategy.gpu else _SPEED_BETWEEN_CPU_RANKS
    seconds = over_link / link_speed + (sent - remote) / inner_speed
    return Traffic(round(sent), round(remote), round(over_link), seconds)


def parse_speed(text: object) -> float:
    """Bytes a second, from text such as 100Gbit/s, 100Gbps or 12.5GB/s."""
    pattern = r"(\d+\.?\d*)\s*([kKmMgGtT])(bit|b|B)(?:/s|ps)?"
    if not (match := re.fullmatch(pattern, str(text).strip())) or not float(match[1]):
        raise ConfigError(
            f"link_speed is {text!r}; give a speed with its unit, such as '100Gbit/s' or '12GB/s'."
        )
    return float(match[1]) * _PREFIXES[match[2].lower()] / (1 if match[3] == "B" else 8)


def _transfers(shape: ModelShape, strategy: Strategy, ranks: int) -> Iterator[_Transfer]:
    group = strategy.sharded_over(ranks)
    reduced = shape.trainable * (strategy.accumulation if strategy.stage >= 2 else 1)
    if strategy.stage == 3 and strategy.quantizes_gradients:
        near = strategy.first_hop_ranks(ranks)
        yield _Transfer(reduced * strategy.reduction_width, near)
        yield _Transfer(reduced / near * _IN_4_BITS, group // near, near)
    else:
        yield _Transfer(reduced * strategy.reduction_width, group)

    # The replicas average a shard's gradients, by a reduce-scatter and an all-gather.
    stored = FP32 if strategy.accumulation > 1 else strategy.width
    both_ways = stored + (strategy.gpu_reduction_width if strategy.gpu else stored)
    yield _Transfer(shape.trainable / group * both_ways, ranks // group, group)

    if strategy.stage == 3:
        yield from _stage_3_gathers(shape, strategy, ranks)
    else:
        # Stage 0 gathers the summed gradients in place of the weights.
        width = strategy.width if strategy.stage else strategy.summed_width
        yield _Transfer(shape.trainable * width, group)


def _stage_3_gathers(shape: ModelShape, strategy: Strategy, ranks: int) -> Iterator[_Transfer]:
    """The blocks are gathered for forward and again for backward, and the root once in a step."""
    group, keeps_copy = strategy.sharded_over(ranks), strategy.keeps_secondary_copy(ranks)
    root, blocks = shape.root * strategy.width, gathered_bytes(shape, strategy)
    every_gather = root + 2 * strategy.accumulation * blocks
    if not keeps_copy and not strategy.quantizes_weights:
        yield _Transfer(every_gather, group)
        return
    near = strategy.hpz_ranks if keeps_copy else strategy.first_hop_ranks(ranks)
    yield _Transfer((root + blocks if keeps_copy else every_gather) / near, group // near, near)
    yield _Transfer(every_gather, near)
