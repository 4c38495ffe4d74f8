"""A parameter's part of a tile, as the kernels take it."""

from collections.abc import Sequence

from torch import Tensor

from mylib import ops
from mylib.ops.codec import origin_of, padded
from mylib.zero.plan.layout import Segment
from mylib.zero.storage.shard import COMPUTE, CORRECTION, GRAD, MASTER
from mylib.zero.storage.tiles import Tile
from mylib.zero.update.updater import shows_edits


def span_of(
    tile: Tile, segment: Segment, keys: Sequence[str], grad: Tensor | None = None
) -> ops.Span:
    """For a step of the weights, on the shard's gradient or on one that is laid out as the tile."""
    tensors, is_stochastic = tile.tensors, tile.shard.is_stochastic
    run = _run_of(tile, segment)
    return ops.Span(
        master=tensors[MASTER][run],
        grad=(tensors[GRAD] if grad is None else grad)[run],
        state=_state_of(tile, segment, keys),
        weights=None if tensors[COMPUTE] is tensors[MASTER] else tensors[COMPUTE][run],
        follows_weights=shows_edits(tile),
        correction=tensors[CORRECTION][run] if CORRECTION in tensors else None,
        is_stochastic=is_stochastic,
        origin=origin_of(segment.parameter, segment.start),
    )


def direction_span(tile: Tile, segment: Segment, keys: Sequence[str], out: Tensor) -> ops.Span:
    """For a rule whose result goes to `out`, which is laid out as the tile, and not to weights."""
    run = _run_of(tile, segment)
    origin = origin_of(segment.parameter, segment.start)
    state = _state_of(tile, segment, keys)
    return ops.Span(out[run], tile.tensors[GRAD][run], state, origin=origin)


def pass_over(tile: Tile, segment: Segment) -> None:
    """For a segment that takes no step. Streamed compute weights are written back all the same."""
    master, compute = tile.tensors[MASTER], tile.tensors[COMPUTE]
    if compute is not master and not shows_edits(tile):
        segment.of(compute).copy_(segment.of(master))


def _run_of(tile: Tile, segment: Segment) -> slice:
    """A compact span is whole blocks. The padding up to the next parameter is zeros throughout."""
    is_compact = tile.shard.is_stochastic or bool(tile.shard.curves)
    return slice(
        segment.offset, segment.offset + (padded(segment.length) if is_compact else segment.length)
    )


def _state_of(tile: Tile, segment: Segment, keys: Sequence[str]) -> tuple[Tensor, ...]:
    run, curves = _run_of(tile, segment), tile.shard.curves
    return tuple(tile.stored(k, segment) if k in curves else tile.tensors[k][run] for k in keys)
