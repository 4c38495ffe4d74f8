"""The gradients of a save that is made between the micro-batches of one optimizer step."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from mylib.checkpoint.manifest import GRADIENT
from mylib.checkpoint.reader import Reader
from mylib.engine import totals
from mylib.events import Request
from mylib.zero.gradients import Contents
from mylib.zero.tiles import GRAD

if TYPE_CHECKING:
    from mylib.engine.engine import Engine


def reduce_so_far(engine: "Engine") -> totals.Totals | None:
    """A collective. Returns None if the save is to hold no gradients."""
    ours = bytes([bool(engine.state.gradients.used.any()), engine.awaiting_step])
    has_gradients, awaits_step = map(
        any, zip(*engine.group.exchange("save_checkpoint", ours), strict=True)
    )
    if has_gradients and awaits_step:
        # Whether a resumed script repeats this micro-batch, skips it or calls step() is unknown.
        warnings.warn(
            "A checkpoint made between backward() and step() holds no gradients, so a run resumed "
            "from it begins that optimizer step again. Save after step().",
            stacklevel=6,
        )
    if awaits_step or not has_gradients:
        return None
    return totals.add_up(engine.state, "the gradients of a save", engine.summed_loss, Request.NONE)


def describe(engine: "Engine", so_far: totals.Totals) -> dict[str, Any]:
    return {
        "micro_batches": engine.config.gradient_accumulation_steps,
        "loss": so_far.loss,
        "loss_scale": engine.scaler.scale,
    }


def restore(
    engine: "Engine", reader: Reader, saved: dict[str, Any], names: Sequence[str | None]
) -> None:
    """`names` are the parameters' in the save. The engine's own gradients have been discarded."""
    state, gradients = engine.state, engine.state.gradients
    stored = reader.tensors.get(GRADIENT, {})
    sources = {
        index: name
        for index, name in enumerate(names)
        if name is not None and name in stored and state.specs[index].group is not None
    }
    buckets = state.access.buckets_of(state.parameters[index] for index in sources)
    gradients.allocate(accumulating=True)
    for tile in state.tiler.tiles([bucket.shard for bucket in buckets], [], [GRAD]):
        run = tile.tensors[GRAD].zero_()
        for segment in tile.shard.layout.segments(tile.start, tile.stop):
            if segment.parameter in sources:
                reader.fill(GRADIENT, sources[segment.parameter], segment.start, segment.of(run))
        run.mul_(engine.scaler.scale / saved["loss_scale"])
    for bucket in buckets:
        gradients.contents[bucket] = Contents.REDUCED
        gradients.recount(bucket)
    gradients.used[list(sources)] = True
    engine.summed_loss = torch.tensor(saved["loss"], device=engine.device)
