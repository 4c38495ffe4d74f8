"""The public calls: each checks its arguments and hands them to the device's kernels.

None of them waits for a GPU, and none allocates in proportion to its input.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mylib.ops.batch import FLOAT32, FLOAT64, STORED, Batch, check_blocks, check_tensor
from mylib.ops.codec import Curve
from mylib.ops.dispatch import REFERENCE, kernels_for
from mylib.ops.kernels import Kernels
from mylib.ops.rules import Adam, Compactable, Lamb, Rule


def update(rule: Rule, batch: Batch, *, step: int, grad_scale: float = 1.0) -> None:
    """Scales the gradients, applies the rule and writes the weights. `step` counts from 1.

    Under `Lamb`, each span is taken for a whole parameter; shards use the two calls below.
    """
    if batch.is_compact and isinstance(rule, Adam):
        # With no eps a block's padding would be 0 / 0, and its NaN would spread by the scale.
        rule = replace(rule, eps=max(rule.eps, torch.finfo(torch.float32).tiny))
    if isinstance(rule, Lamb):
        squares = lamb_moments(rule, batch, step=step, grad_scale=grad_scale)
        lamb_apply(rule, batch, step=step, ratios=rule.trust_ratios(squares))
    elif batch:
        _checked_kernels(rule, batch, step).update(rule, batch, step, grad_scale)


def encode(values: Tensor, out: Tensor, curve: Curve = Curve.LINEAR) -> None:
    """Rounds whole blocks of values to the nearest codes. `out` is `encoded_bytes` of uint8."""
    check_tensor("values", values, STORED, out.device, values.numel())
    check_blocks("out", out, out.device, values.numel())
    kernels_for(out.device).encode(values, out, curve)


def decode(blocks: Tensor, out: Tensor, curve: Curve = Curve.LINEAR) -> None:
    check_tensor("out", out, STORED, out.device, out.numel())
    check_blocks("blocks", blocks, out.device, out.numel())
    kernels_for(out.device).decode(blocks, out, curve)


def lamb_moments(rule: Lamb, batch: Batch, *, step: int, grad_scale: float = 1.0) -> Tensor:
    """Advances the moments. Gives each span's sums of master**2 and update**2: [spans, 2]."""
    squares = torch.zeros(len(batch), 2, dtype=torch.float64, device=batch.device)
    if batch:
        _checked_kernels(rule, batch, step).lamb_moments(rule, batch, step, grad_scale, squares)
    return squares


def lamb_apply(rule: Lamb, batch: Batch, *, step: int, ratios: Tensor) -> None:
    """Takes the step that `lamb_moments` prepared, scaled by one trust ratio for each span."""
    if batch:
        ratios = ratios.contiguous()
        check_tensor("ratios", ratios, FLOAT32, batch.device, len(batch))
        _checked_kernels(rule, batch, step).lamb_apply(rule, batch, step, ratios)


def reduce(
    sources: Sequence[Tensor],
    out: Tensor,
    *,
    scale: float = 1.0,
    accumulate: bool = False,
    squares: Tensor | None = None,
) -> None:
    """`out = (out if accumulate) + scale * sum(sources)`, summed in float32 in the order given.

    `out` may be one of the sources. `squares`, one float64 element, is overwritten with the sum of
    squares of what was stored.
    """
    if len(sources) == 0:
        raise ValueError("reduce was given no sources; expected at least one")
    device, length = out.device, out.numel()
    check_tensor("out", out, STORED, device, length)
    dtypes = (sources[0].dtype,) if sources[0].dtype in STORED else STORED
    start, size = out.data_ptr(), length * out.element_size()
    source_size = length * sources[0].element_size()
    for source in sources:
        check_tensor("a source", source, dtypes, device, length)
        offset = source.data_ptr() - start
        if -source_size < offset < size and (offset, source_size) != (0, size):
            raise ValueError("out overlaps part of a source; it must be that source, or apart")
    if squares is not None:
        check_tensor("squares", squares, FLOAT64, device, 1)
    kernels_for(device).reduce(sources, out, scale, accumulate, squares)


def sum_of_squares(tensors: Sequence[Tensor], out: Tensor) -> None:
    """Overwrites `out`, one float64 element. It is non-finite exactly when an input is."""
    device = out.device
    check_tensor("out", out, FLOAT64, device, 1)
    for tensor in tensors:
        check_tensor("a tensor", tensor, STORED, device, tensor.numel())
    kernels_for(device).sum_of_squares(tensors, out)


def squares_of_each(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Each tensor's sum of squares, in float64."""
    out = torch.empty(len(tensors), dtype=torch.float64, device=device)
    for tensor in tensors:
        check_tensor("a tensor", tensor, STORED, out.device, tensor.numel())
    if tensors:
        kernels_for(out.device).squares_of_each(tensors, out)
    return out


def _checked_kernels(rule: Rule, batch: Batch, step: int) -> Kernels:
    if step < 1:
        raise ValueError(f"step is {step}; steps count from 1")
    if batch.state_count != len(rule.state_keys):
        raise ValueError(
            f"the spans have {batch.state_count} state tensors; "
            f"{type(rule).__name__} expects {', '.join(rule.state_keys) or 'none'}"
        )
    if batch.is_compact and not isinstance(rule, Compactable):
        raise ValueError(f"{type(rule).__name__} has no kernel for compact spans; give it float32")
    return REFERENCE if batch.has_float64 else kernels_for(batch.device)
