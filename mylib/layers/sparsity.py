"""The sparsity configs: which blocks of keys each block of queries attends to.

A layout has the shape [heads, blocks, blocks], and is 1 where a row's queries see a column's keys.
The layouts are DeepSpeed's, and random ones are drawn from Python's `random` in the same order.
"""

import operator
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mylib.errors import MylibError
from mylib.layers.checks import check_choice, check_count

_BOTH_WAYS, _BACKWARD_ONLY = "bidirectional", "unidirectional"


@dataclass(eq=False)
class SparsityConfig:
    """For a pattern of your own, subclass it and define `make_layout`."""

    num_heads: int
    block: int = 16
    different_layout_per_head: bool = False

    def __post_init__(self) -> None:
        self._check_counts("num_heads", "block")

    @property
    def num_layout_heads(self) -> int:
        return self.num_heads if self.different_layout_per_head else 1

    def make_layout(self, seq_len: int) -> Tensor:
        layout = self.setup_layout(seq_len)
        for head in range(self.num_layout_heads):
            self._fill(layout[head], head)
        return self.check_and_propagate_first_head_layout(layout)

    def setup_layout(self, seq_len: int) -> Tensor:
        """A layout that keeps nothing."""
        blocks = self.count_blocks(seq_len)
        # The device is named, as a model that is built on the meta device still needs the values.
        return torch.zeros(self.num_heads, blocks, blocks, dtype=torch.int64, device="cpu")

    def check_and_propagate_first_head_layout(self, layout: Tensor) -> Tensor:
        if not self.different_layout_per_head:
            layout[1:] = layout[0]
        return layout

    def count_blocks(self, seq_len: int) -> int:
        if seq_len < 1 or seq_len % self.block:
            raise MylibError(
                f"Sparse attention needs a length that is a multiple of its block, {self.block}, "
                f"and got {seq_len}. SparseAttentionUtils.pad_to_block_size pads a batch."
            )
        return seq_len // self.block

    def _fill(self, layout: Tensor, head: int) -> None:
        """Set the kept blocks in one head's [blocks, blocks]."""
        raise MylibError(
            f"{type(self).__name__} has no pattern. Use a subclass such as FixedSparsityConfig, "
            "or define make_layout."
        )

    def _check_counts(self, *names: str, least: int = 1) -> None:
        for name in names:
            check_count(type(self).__name__, name, getattr(self, name), least)

    def _check_direction(self, attention: str, has_global_rows: bool = False) -> None:
        name = type(self).__name__
        check_choice(name, "attention", attention, _BOTH_WAYS, _BACKWARD_ONLY)
        if has_global_rows and attention == _BACKWARD_ONLY:
            raise MylibError(
                f"{name}'s horizontal_global_attention needs attention={_BOTH_WAYS!r}."
            )


@dataclass(eq=False)
class DenseSparsityConfig(SparsityConfig):
    """Every block, for comparisons."""

    def _fill(self, layout: Tensor, head: int) -> None:
        layout.fill_(1)


@dataclass(eq=False)
class FixedSparsityConfig(SparsityConfig):
    """Sparse Transformers' pattern: windows side by side, each with blocks that all others see."""

    num_local_blocks: int = 4
    num_global_blocks: int = 1
    attention: str = _BOTH_WAYS
    horizontal_global_attention: bool = False
    num_different_global_patterns: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("num_local_blocks", "num_global_blocks", "num_different_global_patterns")
        self._check_direction(self.attention, self.horizontal_global_attention)
        places, rest = divmod(self.num_local_blocks, self.num_global_blocks)
        if rest:
            raise MylibError(
                f"FixedSparsityConfig needs num_local_blocks, {self.num_local_blocks}, to be a "
                f"multiple of num_global_blocks, {self.num_global_blocks}."
            )
        if self.num_different_global_patterns > (places if self.different_layout_per_head else 1):
            raise MylibError(
                f"FixedSparsityConfig can't have {self.num_different_global_patterns} as "
                "num_different_global_patterns. More than 1 needs different_layout_per_head=True, "
                f"and the most is num_local_blocks / num_global_blocks, which is {places}."
            )

    def _fill(self, layout: Tensor, head: int) -> None:
        window, width = self.num_local_blocks, self.num_global_blocks
        _add_windows(layout, [window], self.attention)
        # The first head's global blocks end each window, and the next head's come before those.
        offset = window - width * (1 + head % self.num_different_global_patterns)
        for window_start in range(0, len(layout), window):
            start = min(window_start + offset, len(layout) - width)
            span = slice(start, start + width)
            _add_global(layout, span, self.attention, self.horizontal_global_attention)


@dataclass(eq=False)
class VariableSparsityConfig(SparsityConfig):
    """Windows of the given sizes, of which the last repeats, with global and random blocks."""

    num_random_blocks: int = 0
    local_window_blocks: Sequence[int] = (4,)
    global_block_indices: Sequence[int] = (0,)
    global_block_end_indices: Sequence[int] | None = None
    attention: str = _BOTH_WAYS
    horizontal_global_attention: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("num_random_blocks", least=0)
        for size in self.local_window_blocks or [0]:
            check_count(type(self).__name__, "each of local_window_blocks", size)
        self._check_direction(self.attention, self.horizontal_global_attention)
        _spans(self.global_block_indices, self.global_block_end_indices)

    def _fill(self, layout: Tensor, head: int) -> None:
        _add_random(layout, self.num_random_blocks, _BOTH_WAYS)
        _add_windows(layout, self.local_window_blocks, self.attention)
        for span in _spans(self.global_block_indices, self.global_block_end_indices):
            _add_global(layout, span, self.attention, self.horizontal_global_attention)


@dataclass(eq=False)
class BigBirdSparsityConfig(SparsityConfig):
    """A sliding window, random blocks, and first blocks that see and are seen by all."""

    num_random_blocks: int = 1
    num_sliding_window_blocks: int = 3
    num_global_blocks: int = 1
    attention: str = _BOTH_WAYS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("num_sliding_window_blocks")
        self._check_counts("num_random_blocks", "num_global_blocks", least=0)
        self._check_direction(self.attention)

    def _fill(self, layout: Tensor, head: int) -> None:
        _add_random(layout, self.num_random_blocks, self.attention)
        _add_sliding_window(layout, self.num_sliding_window_blocks)
        _add_global(layout, slice(0, self.num_global_blocks), _BOTH_WAYS, sees_all=True)
        _limit_to(self.attention, layout)


@dataclass(eq=False)
class BSLongformerSparsityConfig(SparsityConfig):
    """Longformer in blocks: a sliding window, and chosen blocks that see and are seen by all."""

    num_sliding_window_blocks: int = 3
    global_block_indices: Sequence[int] = (0,)
    global_block_end_indices: Sequence[int] | None = None
    attention: str = _BOTH_WAYS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("num_sliding_window_blocks")
        self._check_direction(self.attention)
        _spans(self.global_block_indices, self.global_block_end_indices)

    def _fill(self, layout: Tensor, head: int) -> None:
        _add_sliding_window(layout, self.num_sliding_window_blocks)
        for span in _spans(self.global_block_indices, self.global_block_end_indices):
            _add_global(layout, span, _BOTH_WAYS, sees_all=True)
        _limit_to(self.attention, layout)


@dataclass(eq=False)
class LocalSlidingWindowSparsityConfig(SparsityConfig):
    """A sliding window alone."""

    different_layout_per_head: bool = field(default=False, init=False)
    num_sliding_window_blocks: int = 3
    attention: str = _BACKWARD_ONLY

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("num_sliding_window_blocks")
        self._check_direction(self.attention)

    def _fill(self, layout: Tensor, head: int) -> None:
        _add_sliding_window(layout, self.num_sliding_window_blocks)
        _limit_to(self.attention, layout)


def _limit_to(attention: str, layout: Tensor) -> Tensor:
    return layout.tril_() if attention == _BACKWARD_ONLY else layout


def _add_windows(layout: Tensor, sizes: Sequence[int], attention: str) -> None:
    start, remaining = 0, iter(sizes)
    while start < len(layout):
        end = start + next(remaining, sizes[-1])
        window = layout[start:end, start:end]
        window |= _limit_to(attention, torch.ones_like(window))
        start = end


def _add_sliding_window(layout: Tensor, size: int) -> None:
    for offset in range(-(size // 2), size // 2 + 1):
        layout.diagonal(offset).fill_(1)


def _add_global(layout: Tensor, span: slice, attention: str, sees_all: bool) -> None:
    first_row = span.start if attention == _BACKWARD_ONLY else 0
    layout[first_row:, span] = 1
    if sees_all:
        layout[span] = 1


def _add_random(layout: Tensor, count: int, attention: str) -> None:
    for row in range(len(layout)):
        choices = row + 1 if attention == _BACKWARD_ONLY else len(layout)
        for column in random.sample(range(choices), min(count, choices)):
            layout[row, column] = 1


def _spans(starts: Sequence[int], ends: Sequence[int] | None) -> list[slice]:
    if ends is None:  # `or None` lets -1 stand for the last block.
        return [slice(start, start + 1 or None) for start in starts]
    if len(starts) != len(ends) or any(map(operator.ge, starts, ends)):
        raise MylibError(
            f"global_block_end_indices, {list(ends)}, needs one larger number for each of "
            f"global_block_indices, {list(starts)}."
        )
    return list(map(slice, starts, ends))
