"""Attention over the blocks that a layout keeps, as dense attention on gathered keys.

Neighbouring rows of blocks keep nearly the same keys, so a few of them form a *band*, which gathers
its keys once and masks the blocks that a row doesn't keep. Bands that keep about as many blocks
as each other go into one tile, where they take the place of the heads.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mylib.layers.tiled_attention import Tile, scores_per_tile, tiled_attention

_QUERIES_PER_BAND = 64
# A group's bands are padded to its longest, so each must keep at least this share of as many.
_LEAST_FILL = 0.8


class Bias(NamedTuple):
    values: Tensor  # [batch or 1, heads or 1, queries or 1, keys]
    keeps_nonzero: bool = False  # It is a mask of ones and zeros, and isn't added.


@dataclass(frozen=True)
class _Group:
    """Bands that gather the same number of blocks."""

    heads: Tensor  # [bands, 1]
    bands: Tensor  # [bands, 1], each one's place in its head
    columns: Tensor  # [bands, blocks]
    kept: Tensor | None  # [bands, rows, blocks], or None if every row keeps them all

    def __getitem__(self, some: slice) -> "_Group":
        kept = None if self.kept is None else self.kept[some]
        return _Group(self.heads[some], self.bands[some], self.columns[some], kept)


class BlockSparseAttention:
    """Attention for one layout of [heads, blocks, blocks], on one device."""

    def __init__(self, layout: Tensor, block: int, device: torch.device) -> None:
        self._block, self._blocks = block, layout.shape[-1]
        rows_per_band = math.gcd(self._blocks, max(1, _QUERIES_PER_BAND // block))
        self._band = rows_per_band * block
        self._groups = list(_group_bands(layout.cpu().unflatten(1, (-1, rows_per_band)), device))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, biases: Sequence[Bias]) -> Tensor:
        """The inputs are [batch, heads, length, width]."""
        batch, _, _, width = query.shape
        # A key costs a score for each query of the band, or its gathered copy if that is larger.
        cost_of_block = max(1, batch) * self._block * max(self._band, width)
        modes = [bias.keeps_nonzero for bias in biases]
        tiles = partial(self._tiles, scores_per_tile(query) // cost_of_block, modes)
        inputs = (each.contiguous() for each in (query, key, value))
        values = (bias.values.detach() if bias.keeps_nonzero else bias.values for bias in biases)
        return tiled_attention(tiles, *inputs, *values)

    def _tiles(self, most_blocks: int, modes: Sequence[bool]) -> Iterator[Tile]:
        block, bands_per_head = self._block, self._blocks * self._block // self._band
        for group in self._groups:
            bands, blocks = group.columns.shape
            step = max(1, most_blocks // blocks)
            for start in range(0, bands, step):
                some = group[start : start + step]
                yield Tile(
                    queries=_Runs(some.heads * bands_per_head + some.bands, self._band),
                    keys=_Runs(some.heads * self._blocks + some.columns, block),
                    biases=[_BiasBlocks(some, self._band, block, mode) for mode in modes],
                    kept=None if some.kept is None else _for_each_token(some.kept, block),
                )


def _group_bands(layout: Tensor, device: torch.device) -> Iterator[_Group]:
    """`layout` is [heads, bands, rows, blocks]."""
    by_band, bands_per_head = layout.flatten(0, 1), layout.shape[1]
    gathered = by_band.any(1)
    counts = gathered.sum(1)
    while (most := int(counts.max())) > 0:
        members = (counts >= _LEAST_FILL * most).nonzero()
        chosen = members.flatten()
        counts[chosen] = 0
        # The kept blocks come first. Those that pad a shorter band are masked like any other.
        columns = gathered[chosen].sort(dim=1, descending=True, stable=True).indices[:, :most]
        kept = by_band[chosen].take_along_dim(columns[:, None], dim=2)
        yield _Group(
            heads=(members // bands_per_head).to(device),
            bands=(members % bands_per_head).to(device),
            columns=columns.contiguous().to(device),
            kept=None if kept.all() else kept.to(device),
        )


def _for_each_token(kept: Tensor, block: int) -> Tensor:
    return kept.repeat_interleave(block, 2).repeat_interleave(block, 1)[None]


@dataclass(frozen=True)
class _Runs:
    """Runs of `size` tokens of a contiguous [batch, heads, length, width], counted over heads."""

    numbers: Tensor  # [bands, runs]
    size: int

    def read(self, whole: Tensor) -> Tensor:
        runs = self._in_runs(whole).index_select(1, self.numbers.flatten())
        return torch.unflatten(runs, 1, self.numbers.shape).flatten(2, 3)

    def add_to(self, whole: Tensor, part: Tensor) -> None:
        self._in_runs(whole).index_add_(1, self.numbers.flatten(), self._in_runs(part))

    def _in_runs(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 2, (-1, self.size)).flatten(1, 2)


@dataclass(frozen=True)
class _BiasBlocks:
    """The entries of a `Bias` for a group's queries and keys."""

    group: _Group
    band: int
    block: int
    keeps_nonzero: bool

    def read(self, whole: Tensor) -> Tensor:
        blocks, index = self._locate(whole)
        part = blocks[index].permute(2, 0, 3, 1, 4).flatten(3)
        return part != 0 if self.keeps_nonzero else part

    def add_to(self, whole: Tensor, part: Tensor) -> None:
        blocks, index = self._locate(whole)
        part = part.unflatten(3, (-1, self.block)).permute(1, 3, 0, 2, 4)
        blocks.index_put_(index, part, accumulate=True)

    def _locate(self, whole: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """A view of [heads, bands, blocks, batch, queries, keys], and the group's index into it."""
        band = min(self.band, whole.shape[2])
        blocks = whole.unflatten(3, (-1, self.block)).unflatten(2, (-1, band))
        blocks, group = blocks.permute(1, 2, 4, 0, 3, 5), self.group
        # The remainder is 0 along a dimension of size 1, which all share.
        return blocks, (group.heads % blocks.shape[0], group.bands % blocks.shape[1], group.columns)
