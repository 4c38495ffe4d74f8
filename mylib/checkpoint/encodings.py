"""Pieces that hold compact state as it is in memory, in blocks of 32 elements."""

import torch
from torch import Tensor

from mylib import ops
from mylib.checkpoint.manifest import CORRECTED, ENCODINGS
from mylib.ops import codec


def name_of(curve: ops.Curve) -> str:
    return curve.name.lower()


def join_corrections(weights: Tensor, corrections: Tensor) -> Tensor:
    """A CORRECTED block is its bfloat16 weights, and then their corrections."""
    planes = (each.view(-1, codec.BLOCK).view(torch.uint8) for each in (weights, corrections))
    return torch.cat(list(planes), 1).view(-1)


def decoded(blocks: Tensor, encoding: str, dtype: torch.dtype) -> Tensor:
    """With the padding of the last block."""
    rows = blocks.view(-1, ENCODINGS[encoding])
    if encoding == CORRECTED:
        weights, corrections = rows.split(2 * codec.BLOCK, 1)
        return codec.corrected(weights.view(torch.bfloat16), corrections.view(torch.int8)).view(-1)
    values = torch.empty(len(rows) * codec.BLOCK, dtype=dtype, device=blocks.device)
    ops.decode(blocks, values, ops.Curve[encoding.upper()])
    return values
