"""bf16 matrix products through fp32, for CPUs on which torch has no fast ones.

Without bf16 instructions, torch multiplies bf16 up to 70 times as slowly as fp32, which would hide
every difference between contenders. This widens the operands in blocks, for all of them alike.
"""

import warnings
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_BLOCK = 1024  # Keeps the fp32 copies out of the memory figures.


def is_slow() -> bool:
    """torch's own answer counts oneDNN's emulation on plain AVX-512 as support."""
    has_instructions = "bf16" in Path("/proc/cpuinfo").read_text()
    is_fast = has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return not (is_fast or torch.cuda.is_available())


def _mm(left: Tensor, right: Tensor) -> Tensor:
    out = left.new_empty(len(left), right.shape[1])
    if left.dtype != torch.bfloat16:
        return torch.mm(left, right, out=out)
    rows, columns, inner = (
        [slice(start, start + _BLOCK) for start in range(0, size, _BLOCK)]
        for size in (*out.shape, len(right))
    )
    for row, column in product(rows, columns):
        total = torch.empty(out[row, column].shape)
        for index, part in enumerate(inner):
            total.addmm_(left[row, part].float(), right[part, column].float(), beta=min(index, 1))
        out[row, column] = total
    return out


def _addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return _mm(left, right).add_(bias)


@cache
def speed_up() -> torch.library.Library:
    """For the rest of this process."""
    stock_attention = functional.scaled_dot_product_attention

    def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            wide = stock_attention(query.float(), key.float(), value.float(), **options)
        return wide.to(query.dtype)

    functional.scaled_dot_product_attention = attention
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of replacing torch's own kernels.
        library.impl("mm", _mm, "CPU")
        library.impl("addmm", _addmm, "CPU")
    return library
