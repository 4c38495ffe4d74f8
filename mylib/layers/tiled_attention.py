"""Attention a tile at a time, so that the scores of all queries never exist at once.

A tile is some queries with every key that they attend to, so its softmax is complete. Forward
keeps only the inputs. Backward computes each tile again, and adds its gradients into place.

flex_attention would do this in one kernel, but it has no backward on CPUs, needs a compiler, and
is missing from torch 2.2.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import scaled_dot_product_attention

from mylib.activations.tiling import summing_dtype
from mylib.torch_versions import autocast_dtype, never_compiled

# Below this many scores, a tile would spend its time in Python.
_SMALLEST_TILE = 2**16
# A CPU wants a tile that stays in its cache, and a GPU one that keeps it busy.
_LARGEST_CPU_TILE, _LARGEST_GPU_TILE = 2**20, 2**26


class Part(Protocol):
    """The share of a tensor that one tile uses. It is read with 4 dimensions, as attention's."""

    def read(self, whole: Tensor) -> Tensor: ...

    def add_to(self, whole: Tensor, part: Tensor) -> None: ...


@dataclass(frozen=True)
class Tile:
    queries: Part  # It is also the tile's part of the output.
    keys: Part  # It is also its part of the values.
    biases: Sequence[Part]
    kept: Tensor | None = None  # False where a query doesn't attend to one of the tile's keys.

    @property
    def parts(self) -> list[Part]:
        return [self.queries, self.keys, self.keys, *self.biases]


def scores_per_tile(query: Tensor) -> int:
    """About as many as the query has elements, so that memory grows only as the inputs do."""
    largest = _LARGEST_CPU_TILE if query.is_cpu else _LARGEST_GPU_TILE
    return min(max(query.numel(), _SMALLEST_TILE), largest)


def tiled_attention(
    tiles: Callable[[], Iterable[Tile]], query: Tensor, key: Tensor, value: Tensor, *biases: Tensor
) -> Tensor:
    """A bias is added to the scores, unless it is read as bool: it then keeps those that are true.

    A query that is in no tile, or that has no key left, gets zeros.
    """
    if dtype := autocast_dtype(query.device):
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    output: Tensor = _apply(tiles, query, key, value, *biases)
    return output


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: Callable[[], Iterable[Tile]], *inputs: Tensor) -> Tensor:
        ctx.tiles = tiles
        ctx.save_for_backward(*inputs)
        output = torch.zeros_like(inputs[0])
        for tile in tiles():
            pieces = [part.read(whole) for part, whole in zip(tile.parts, inputs, strict=True)]
            tile.queries.add_to(output, attend(scaled_dot_product_attention, *pieces, tile.kept))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        if inputs[0].is_contiguous():  # Or each tile's read might copy all of it.
            output_grad = output_grad.contiguous()
        # By the input's position. Many tiles add to a key's gradient, so 16 bits would lose much.
        sums = {
            place: torch.zeros_like(whole, dtype=summing_dtype(whole.dtype))
            for place, whole in enumerate(inputs)
            if ctx.needs_input_grad[1 + place]
        }
        with torch.autocast(output_grad.device.type, enabled=False):
            for tile in ctx.tiles():
                _add_gradients(tile, inputs, output_grad, sums)
        return None, *(
            sums.pop(place).to(whole.dtype) if place in sums else None
            for place, whole in enumerate(inputs)
        )


_apply = never_compiled(_TiledAttention.apply, "The compiler would unroll the loop over the tiles.")


def _add_gradients(
    tile: Tile, inputs: Sequence[Tensor], output_grad: Tensor, sums: dict[int, Tensor]
) -> None:
    parts = tile.parts
    pieces = [part.read(whole).detach() for part, whole in zip(parts, inputs, strict=True)]
    wanted = [pieces[place].requires_grad_() for place in sums]
    # The fused kernels' backward starts from each row's logsumexp. In a row that is masked all
    # over with -1e9, that has lost the row's sum to rounding, and the gradients come out wrong.
    is_biased = any(bias.is_floating_point() for bias in pieces[3:])
    with torch.enable_grad():
        kernel = _unfused_attention if is_biased else scaled_dot_product_attention
        output = attend(kernel, *pieces, tile.kept)
    grads = torch.autograd.grad(output, wanted, tile.queries.read(output_grad))
    for (place, total), grad in zip(sums.items(), grads, strict=True):
        parts[place].add_to(total, grad.to(total.dtype))


def attend(
    kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *biases: Tensor | None
) -> Tensor:
    """Calls an attention kernel with the sum of the biases. A query with no key left gets zeros."""
    terms = [_additive(each, query.dtype) for each in biases if each is not None]
    if not terms:
        return kernel(query, key, value)
    bias = reduce(torch.add, terms)
    # Before torch 2.5 a row with no key gives NaN, which backward would spread to every weight.
    is_empty = bias.detach().amax(-1, keepdim=True).isneginf()
    return kernel(query, key, value, bias.masked_fill(is_empty, 0)).masked_fill(is_empty, 0)


def _additive(bias: Tensor, dtype: torch.dtype) -> Tensor:
    if bias.dtype is torch.bool:
        return torch.full_like(bias, -torch.inf, dtype=dtype).masked_fill_(bias, 0)
    return bias.to(dtype)


def _unfused_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    scores: Tensor = (query * query.shape[-1] ** -0.5) @ key.mT
    scores = scores.to(summing_dtype(scores.dtype)).add_(bias)
    return scores.softmax(-1).to(value.dtype) @ value
