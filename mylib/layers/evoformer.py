"""The attention of AlphaFold's Evoformer: along each row of an alignment, with two biases.

Its scores have the shape [batch, rows, heads, length, length], far larger than its inputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from torch import Tensor

from mylib.errors import MylibError
from mylib.layers.checks import check_device, check_floats, check_shape
from mylib.layers.tiled_attention import Tile, scores_per_tile, tiled_attention

_OP = "DS4Sci_EvoformerAttention"
_ALL = slice(None)


def DS4Sci_EvoformerAttention(
    Q: Tensor, K: Tensor, V: Tensor, biases: Sequence[Tensor | None] = ()
) -> Tensor:
    """`softmax(Q Kᵀ / √width + biases) V`, for inputs of [batch, rows, length, heads, width].

    `biases` holds a mask of [batch, rows, 1, 1, length], and then a pair bias of
    [batch, 1, heads, length, length]. Either may be None, and both get gradients.
    """
    given = _checked_biases(Q, K, V, biases)
    query, key, value = (each.transpose(2, 3) for each in (Q, K, V))
    tiles = partial(_tiles, query.shape, len(given), scores_per_tile(query))
    return tiled_attention(tiles, query, key, value, *given).transpose(2, 3).contiguous()


@dataclass(frozen=True)
class _Slices:
    """Of a tensor of [batch, rows, heads, length, any]. A dimension of size 1 is shared by all."""

    sample: int
    rows: slice
    positions: slice

    def read(self, whole: Tensor) -> Tensor:
        rows = self.rows if whole.shape[1] > 1 else _ALL
        positions = self.positions if whole.shape[3] > 1 else _ALL
        return whole[self.sample, rows, :, positions]

    def add_to(self, whole: Tensor, part: Tensor) -> None:
        self.read(whole).add_(part)


def _tiles(shape: Sequence[int], biases: int, most_scores: int) -> Iterator[Tile]:
    """A tile has several whole rows if they fit, and else some of one row's queries."""
    batch, rows, heads, length, _ = shape
    queries_that_fit = max(1, most_scores // max(1, heads * length))
    row_step = max(1, queries_that_fit // max(1, length))
    starts = range(batch), range(0, rows, row_step), range(0, length, queries_that_fit)
    for sample, row, position in product(*starts):
        some_rows = slice(row, row + row_step)
        queries = _Slices(sample, some_rows, slice(position, position + queries_that_fit))
        yield Tile(queries, _Slices(sample, some_rows, _ALL), [queries] * biases)


def _checked_biases(
    Q: Tensor, K: Tensor, V: Tensor, biases: Sequence[Tensor | None]
) -> list[Tensor]:
    dims = ("batch", "rows", "length", "heads", "width")
    check_shape(_OP, "Q", Q, **dict.fromkeys(dims))
    for name, tensor in (("K", K), ("V", V)):
        check_shape(_OP, name, tensor, **dict(zip(dims, Q.shape, strict=True)))
    check_floats(_OP, Q=Q, K=K, V=V)
    if not isinstance(biases, list | tuple) or len(biases) > 2:
        raise MylibError(f"{_OP} needs biases to be a list of at most two: [mask, pair_bias].")
    batch, rows, length, heads, _ = Q.shape
    expected = {
        "biases[0], the mask,": {"rows": rows, "heads": 1, "queries": 1},
        "biases[1], the pair bias,": {"rows": 1, "heads": heads, "queries": length},
    }
    for (name, sizes), bias in zip(expected.items(), biases, strict=False):
        if bias is not None:
            check_shape(_OP, name, bias, batch=batch, **sizes, keys=length)
            check_floats(_OP, **{name: bias})
            check_device(_OP, Q=Q, **{name: bias})
    return [bias for bias in biases if bias is not None]
