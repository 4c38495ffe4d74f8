"""The cross-entropy of an output layer, from the logits of a few labelled positions at a time.

A linear layer's gradients are worked out beside the loss, while each chunk's logits are there, so
this takes the same three matrix products as the plain loss. Any other layer, such as one with an
adapter, is tiled, and runs again in backward.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mylib.activations.replay import Autocast, in_present_modes
from mylib.activations.tiling import refuse_create_graph, spans, summing_dtype, tiled

# A chunk is a quarter as long as the model is wide, so that its logits take less memory than the
# layer's gradient. But in shorter chunks than this, adding to that gradient would take most time.
_SHORTEST_CHUNK = 128
# In how many slices a 16-bit product is added to the fp32 gradient.
_SLICES = 8

_Gradients = list[Tensor | None]


@dataclass(frozen=True)
class Head:
    """From hidden states to logits: a layer, and then steps such as a scale or a soft cap."""

    layer: nn.Module
    forward: Callable[[Tensor], Tensor]
    autocast: Autocast
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()

    def __call__(self, hidden: Tensor) -> Tensor:
        with self.autocast.restored():
            return self.finish(self.forward(hidden))

    def finish(self, logits: Tensor) -> Tensor:
        return reduce(lambda result, step: step(result), self.steps, logits)

    @property
    def is_linear(self) -> bool:
        """Not if its weight is quantized, or computed from other parameters."""
        if getattr(self.forward, "__func__", None) is not nn.Linear.forward:
            return False
        weight = dict(self.layer.named_parameters(recurse=False)).get("weight")
        return weight is not None and not hasattr(weight, "__tensor_flatten__")


def cross_entropy(
    head: Head,
    hidden: Tensor,
    labels: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
) -> Tensor:
    """torch's `cross_entropy(head(hidden), labels)`, for a matrix of hidden states."""
    size = chunk_size or max(_SHORTEST_CHUNK, hidden.shape[-1] // 4)
    rows = (labels != ignore_index).nonzero()[:, 0]  # The one wait for the device.
    count = len(rows)
    total: Tensor
    if head.is_linear and reduction != "none" and weight is None and not label_smoothing:
        layer, problem = head.layer, _Problem(head, rows, labels[rows], size)
        is_training = torch.is_grad_enabled()
        total = LinearCrossEntropy.apply(layer.weight, layer.bias, hidden, problem, is_training)  # type: ignore[no-untyped-call]
    else:
        logits_of = in_present_modes(head.layer, head)

        def losses_of(hidden: Tensor, labels: Tensor) -> Tensor:
            logits = logits_of(hidden)
            dtype = summing_dtype(logits.dtype)
            return functional.cross_entropy(
                logits.to(dtype),
                labels,
                weight=None if weight is None else weight.to(dtype),
                ignore_index=ignore_index,
                reduction="none",
                label_smoothing=label_smoothing,
            )

        # With no label at all, an ignored row still gives every parameter its gradient of zeros.
        rows = rows if count else rows.new_zeros(1)
        chosen, parameters = hidden.index_select(0, rows), head.layer.parameters()
        losses = tiled(
            losses_of, chosen, labels[rows], tile_size=size, dim=0, parameters=parameters
        )
        if reduction == "none":
            return losses.new_zeros(labels.shape).index_copy(0, rows, losses)
        total = losses.sum()
    if reduction == "sum":
        return total
    if not count:  # As in torch, the mean of no labels is NaN, and its gradients are zeros.
        return total + torch.nan
    return total / (count if weight is None else weight[labels[rows]].sum(dtype=total.dtype))


@dataclass(frozen=True)
class _Problem:
    head: Head
    rows: Tensor
    labels: Tensor
    chunk_size: int


class LinearCrossEntropy(torch.autograd.Function):
    """The sum of the losses. The weight's gradient is a tensor that nothing else refers to."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        bias: Tensor | None,
        hidden: Tensor,
        problem: _Problem,
        is_training: bool,
    ) -> Tensor:
        ctx.problem = problem
        ctx.save_for_backward(weight, bias, hidden)
        # fp16's gradients need the loss scale, which only backward knows.
        is_early = is_training and (problem.head.autocast.dtype or weight.dtype) != torch.float16
        wanted = [is_early and needed for needed in ctx.needs_input_grad[:3]]
        total, gradients = _sweep(problem, weight, bias, hidden, wanted)
        ctx.gradients = gradients if is_early else None
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("the chunked loss")
        weight, bias, hidden = ctx.saved_tensors
        # They are given away, so a second pass through a retained graph works them out again.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            gradients = _sweep(ctx.problem, weight, bias, hidden, ctx.needs_input_grad, grad)[1]
        else:
            gradients = [None if each is None else each.mul_(grad) for each in gradients]
        return *gradients, None, None


def _sweep(
    problem: _Problem,
    weight: Tensor,
    bias: Tensor | None,
    hidden: Tensor,
    wanted: list[bool],
    scale: Tensor | None = None,
) -> tuple[Tensor, _Gradients]:
    """The sum of the losses, and those of its gradients that are `wanted`, times `scale`."""
    dtype = problem.head.autocast.dtype or weight.dtype
    wide = summing_dtype(dtype)
    weight_grad = torch.zeros_like(weight, dtype=wide) if wanted[0] else None
    bias_grad = torch.zeros_like(bias, dtype=wide) if bias is not None and wanted[1] else None
    hidden_grad = torch.zeros_like(hidden) if wanted[2] else None
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    total = hidden.new_zeros((), dtype=wide)
    with torch.autocast(hidden.device.type, enabled=False):
        for span in spans(len(problem.rows), problem.chunk_size):
            rows, labels = problem.rows[span], problem.labels[span]
            chunk = hidden.index_select(0, rows).to(dtype)
            logits = functional.linear(chunk, weight, bias)
            loss, grad = _loss_and_gradient(problem.head, logits, labels, any(wanted), scale)
            total += loss
            del logits
            if hidden_grad is not None:
                hidden_grad.index_copy_(0, rows, (grad @ weight).to(hidden.dtype))
            if weight_grad is not None:
                _add_product(weight_grad, grad.T, chunk)
            if bias_grad is not None:
                bias_grad += grad.sum(0, dtype=wide)
            del grad
    return total, [weight_grad, bias_grad, hidden_grad]


def _loss_and_gradient(
    head: Head, raw: Tensor, labels: Tensor, differentiate: bool, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradient is that of the layer's own output, and means nothing unless asked for."""
    with torch.set_grad_enabled(differentiate):
        logits = head.finish(raw.requires_grad_(differentiate))
    log_probs = logits.log_softmax(-1, dtype=summing_dtype(logits.dtype))
    chosen = log_probs.gather(1, labels[:, None])
    if not differentiate:
        return -chosen.sum(), log_probs
    # The softmax, less 1 at the label.
    grad = log_probs.exp_().scatter_(1, labels[:, None], chosen.expm1())
    if scale is not None:
        grad *= scale
    if logits is not raw:
        (grad,) = torch.autograd.grad(logits, raw, grad)
    return -chosen.sum(), grad.to(raw.dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    for target, rows in zip(total.chunk(_SLICES), left.chunk(_SLICES), strict=True):
        target += rows @ right
