"""One training step, phase by phase. The phases are the same in every stage and placement.

    engine(batch)        forward     Weights     params/weights.py
    loss.backward()      backward    Reducer     grads/reducer.py
    optimizer.step()     reduce      Reducer
                         clip        this file
                         update      Updater     update/updater.py
                         all_gather  Weights

Each phase has the one owner that is named beside it, in `mylib.zero`. `engine.backward` and
`engine.step` make those same two calls, and `mylib.engine.routing` brings them here.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from mylib.config import ResolvedConfig
from mylib.engine import inputs, loss_scaling
from mylib.engine.totals import Flags, Totals, exchange_totals
from mylib.events import Request
from mylib.torch_versions import AutogradCall
from mylib.zero import registry, replicas
from mylib.zero.cpu.tied_embeddings import adding_rows_in_place
from mylib.zero.grads.reducer import FirstReducer
from mylib.zero.params.bucket import Bucket
from mylib.zero.state import ZeroState
from mylib.zero.storage.offloader import Kind
from mylib.zero.update.binding import OptimizerBinding


def forward(
    model: nn.Module,
    config: ResolvedConfig,
    device: torch.device,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call the model. In stage 3, its hooks all-gather each unit and release it afterwards."""
    args, kwargs = inputs.prepare((args, kwargs), config, device)
    if not config.torch_autocast.enabled:
        return model(*args, **kwargs)
    name = config.torch_autocast.dtype
    with torch.autocast(device.type, getattr(torch, name) if name else None):
        return model(*args, **kwargs)


def backward(call: AutogradCall, trained: Mapping[ZeroState, bool], own: ZeroState | None) -> Any:
    """Run autograd, and start each bucket's reduce-scatter as soon as its gradients are there.

    `trained` has the models that may get gradients, each with whether its update comes next. Only
    `own`, whose engine was called, is sure to get any. Afterwards `.grad` shows their mean.
    """
    first = FirstReducer(None if own is None else own.reducer)
    for zero in trained:
        zero.grad_attributes.hide()
    try:
        with ExitStack() as collecting:
            call, scale = collecting.enter_context(loss_scaling.scaled(call, list(trained), own))
            for zero, last in trained.items():
                factor = zero.scaler.scale / scale
                collecting.enter_context(zero.reducer.collecting(first, last=last, factor=factor))
            with ExitStack() as gathering:
                for zero in registry.live_states():
                    on_unit_done = zero.reducer.reduce_unit if zero in trained else None
                    gathering.enter_context(
                        zero.weights.backward(call, on_unit_done, is_own=zero is own)
                    )
                tied = {index for zero in trained for index in zero.tied_embeddings}
                gathering.enter_context(
                    adding_rows_in_place(call.roots, () if call.inputs else tied)
                )
                result = call.run()
            for zero in trained:
                zero.reducer.look_for_gradients()
            reached = [zero for zero in trained if zero.reducer.was_reached]
            for zero in sorted(reached, key=lambda each: each.reducer is not first.reducer):
                zero.reducer.finish(across_ranks=zero is not own)
    except BaseException:
        for zero in trained:
            zero.weights.check_fit()  # torch's own error for a resized parameter names none.
        raise
    finally:
        for zero in trained:
            zero.grad_attributes.show_after_pass(has_graph=call.create_graph)
    return result


def reduce(
    zero: ZeroState,
    among: Flags,
    label: str,
    loss: Tensor | None = None,
    requests: Request = Request.NONE,
    rate: float = 0.0,
) -> Totals:
    """Finish reducing the gradients, and agree with the other ranks on the norm of some."""
    zero.offloader.reload(Kind.lp_params, Kind.lp_grads)
    zero.reducer.reduce_local_sums()
    while True:
        zero.gradients.average_replicas()
        totals = exchange_totals(zero, among, label, loss, requests, rate)
        # Some rank may have got a gradient too late for its bucket, and that changes the norm.
        if not zero.reducer.reduce_late_buckets(totals.reducer_flags):
            if not math.isfinite(totals.grad_norm):  # The step is skipped, and must leave no trace.
                zero.gradients.forget_rounding_errors()
            return totals


def clip(norm: float, max_norm: float) -> float:
    """The factor of torch's `clip_grad_norm_`, which the update applies. A limit of 0 is none."""
    return min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0


def update(
    zero: ZeroState, binding: OptimizerBinding, totals: Totals, factor: float
) -> list[Bucket]:
    """Step this rank's shard of each bucket that has gradients, and return those buckets."""
    used = zero.gradients.used & binding.members
    buckets = [bucket for bucket in zero.gradients.buckets if used[bucket.indices].any()]
    zero.weights.reshard(buckets, totals.weight_flags)
    binding.apply(buckets, used, factor * totals.grad_scale)
    for bucket in buckets:
        bucket.note_update(used[bucket.indices])
    zero.reducer.end_step()
    replicas.compare_after_update(zero)
    return buckets


def all_gather(zero: ZeroState, totals: Totals, updated: list[Bucket]) -> None:
    """In stages 1 and 2, send the new weights to all ranks. Stage 3 does so in the next forward."""
    zero.weights.start_all_gather(updated, totals.weight_flags)
