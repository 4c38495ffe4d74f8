"""Causal attention for a packed row in bf16 on a CPU, as batched matrix products.

On documents of a few hundred tokens, SDPA's CPU kernel takes as long as all of a small model's
linear layers. This takes a third of that, and keeps neither the output nor repeated key heads. As
in SDPA, the scores are fp32, exist for a block of queries at a time, and are computed again in
backward.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.activations.tiling import refuse_create_graph

_BLOCK = 128

# Some of the row's positions as queries, and the positions that the last of them sees.
Block = tuple[slice, Tensor]


def attend_on_cpu(
    q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], prefix: int, scale: float | None
) -> Tensor:
    """The tensors have the shape (1, heads, tokens, width), with perhaps fewer heads of keys."""
    # Queries that share a key head become one matrix's rows: (key heads, tokens, group, width).
    grouped = q[0].unflatten(0, (k.shape[1], -1)).transpose(1, 2).contiguous()
    blocks = list(_blocks(lengths, prefix))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    output: Tensor = _Attention.apply(grouped, k[0], v[0], blocks, scale)  # type: ignore[no-untyped-call]
    return output.transpose(0, 1).flatten(1, 2).transpose(0, 1)[None]


def _blocks(lengths: Sequence[int], prefix: int) -> Iterator[Block]:
    start = 0
    for length in lengths:
        shared = prefix if start else 0  # The first document holds the prefix itself.
        end = start + length - shared
        seen = torch.cat([torch.arange(shared), torch.arange(start, end)])
        for first in range(start, end, _BLOCK):
            last = min(first + _BLOCK, end)
            yield slice(first, last), seen[: shared + last - start]
        start = end


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[Block], scale: float
    ) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.blocks, ctx.scale = blocks, scale
        output = q.new_empty(*q.shape[:-1], v.shape[-1])
        for rows, seen in blocks:
            weights = _weights(q[:, rows], k.index_select(1, seen), scale)
            values = weights.to(v.dtype) @ v.index_select(1, seen)
            output[:, rows] = values.view_as(output[:, rows])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("packed attention")
        q, k, v = ctx.saved_tensors
        q_grad = torch.empty_like(q)
        k_grad, v_grad = (torch.zeros(each.shape) for each in (k, v))
        for rows, seen in ctx.blocks:
            keys, values = k.index_select(1, seen), v.index_select(1, seen)
            weights, output_grad = (
                _weights(q[:, rows], keys, ctx.scale),
                grad[:, rows].flatten(1, 2),
            )
            v_grad.index_add_(1, seen, (weights.to(v.dtype).mT @ output_grad).float())
            weighted = weights * (output_grad @ values.mT)
            scores_grad = weighted.addcmul_(weights, weighted.sum(-1, keepdim=True), value=-1)
            scores_grad = scores_grad.to(q.dtype)
            q_grad[:, rows] = (scores_grad @ keys).view_as(q[:, rows])
            k_grad.index_add_(1, seen, (scores_grad.mT @ q[:, rows].flatten(1, 2)).float())
        return q_grad.mul_(ctx.scale), k_grad.mul_(ctx.scale), v_grad, None, None


def _weights(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """The queries are the last of the keys' positions. The result has a row for each of a group."""
    count = queries.shape[1]
    scores = queries.flatten(1, 2).float().mul_(scale) @ keys.float().mT
    future = torch.full((count, count), -torch.inf).triu_(1)
    scores.unflatten(1, (count, -1))[..., -count:] += future[:, None]
    return scores.softmax(-1)
