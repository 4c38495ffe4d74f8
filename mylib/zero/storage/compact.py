"""A tile's compact arrays as ordinary numbers, for all that isn't the fused update."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from mylib import ops
from mylib.ops import codec
from mylib.zero.storage.shard import COMPUTE, CORRECTION, MASTER, Shard


def with_corrections(keys: Sequence[str]) -> Sequence[str]:
    return (*keys, CORRECTION) if MASTER in keys else keys


def is_decoded(shard: Shard, keys: Sequence[str], encoded: bool) -> bool:
    """Whether a tile with these keys has anything to decode."""
    has_blocks = not encoded and any(key in shard.curves for key in keys)
    return has_blocks or _joins_corrections(shard, keys)


def dtype_of(shard: Shard, key: str) -> torch.dtype:
    """Of an array's values, once they are decoded."""
    if key in shard.curves:
        return shard.layout.dtype if key in (MASTER, COMPUTE) else torch.float32
    return torch.float32 if _joins_corrections(shard, [key]) else shard.arrays[key].dtype


@contextmanager
def decoding(
    shard: Shard,
    tensors: dict[str, Tensor],
    read: Sequence[str],
    write: Sequence[str],
    encoded: bool,
) -> Iterator[None]:
    """Puts values in the place of what is stored, and afterwards stores those that are written."""
    stored = dict(tensors)
    # By identity, since the master and the compute weights may be one array.
    keys = {id(stored[key]): key for key in stored if key in shard.curves and not encoded}
    were_read, are_written = ({id(stored.get(key)) for key in each} for each in (read, write))
    values = {
        blocks: _decode(stored[key], shard, key, is_read=blocks in were_read)
        for blocks, key in keys.items()
    }
    tensors |= {key: values[id(blocks)] for key, blocks in stored.items() if id(blocks) in values}
    if joins := _joins_corrections(shard, [*read, *write]):
        tensors[MASTER] = codec.corrected(stored[MASTER], stored[CORRECTION])
    yield
    for blocks, key in keys.items():
        if blocks in are_written:
            _encode(values[blocks], stored[key], shard.curves[key], was_read=blocks in were_read)
    if joins and MASTER in write:
        stored[MASTER].copy_(tensors[MASTER])
        stored[CORRECTION].copy_(codec.corrections_of(tensors[MASTER]))
    tensors |= stored


def _joins_corrections(shard: Shard, keys: Sequence[str]) -> bool:
    return CORRECTION in shard.arrays and MASTER in keys and CORRECTION not in keys


def _decode(blocks: Tensor, shard: Shard, key: str, *, is_read: bool) -> Tensor:
    numel = len(blocks) // codec.BLOCK_BYTES * codec.BLOCK
    values = torch.empty(numel, dtype=dtype_of(shard, key), device=blocks.device)
    if not is_read:
        return values.zero_()  # Garbage in the padding would decide a block's scale.
    ops.decode(blocks, values, shard.curves[key])
    return values


def _encode(values: Tensor, blocks: Tensor, curve: ops.Curve, *, was_read: bool) -> None:
    """A second rounding may move a block's values, so those that are unchanged keep their codes."""
    if not was_read:
        ops.encode(values, blocks, curve)
        return
    before, fresh = torch.empty_like(values), torch.empty_like(blocks)
    ops.decode(blocks, before, curve)
    ops.encode(values, fresh, curve)
    is_unchanged = (before == values).view(-1, codec.BLOCK).all(1, keepdim=True)
    rows = blocks.view(-1, codec.BLOCK_BYTES)
    rows.copy_(torch.where(is_unchanged, rows, fresh.view_as(rows)))
