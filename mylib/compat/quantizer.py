"""DeepSpeed's `quantizer` op, for any device.

A tensor is cut into `groups` equal runs. A value becomes a signed code of 4 or 8 bits, and stands
for `code * scale + offset`. Symmetric 8-bit groups of 32 are blocks of mylib's codec, and use its
kernels. Other groups are computed with torch's operators.
"""

import sys
from enum import IntEnum
from types import ModuleType

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.op_names import BUILDERS
from mylib.errors import MylibError
from mylib.ops.batch import STORED
from mylib.ops.codec import BLOCK, BLOCK_BYTES


class QuantizationType(IntEnum):
    Symmetric = 0
    Asymmetric = 1


Symmetric, Asymmetric = QuantizationType.Symmetric, QuantizationType.Asymmetric


class QuantizerBuilder:
    """There is nothing to build: the codec's kernels are among mylib's own, and optional."""

    NAME = BUILDERS["QuantizerBuilder"]
    BUILD_VAR = "DS_BUILD_QUANTIZER"

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME

    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def load(self, verbose: bool = False) -> ModuleType:
        return sys.modules[__name__]


def quantize(values: Tensor, groups: int, bits: int, kind: QuantizationType) -> list[Tensor]:
    """The int8 codes, two to a byte for 4 bits, and each group's float32 scale and any offset."""
    _check_format(bits, kind)
    rows = _grouped(values, groups)
    if bits == 4 and (values.ndim == 0 or values.shape[-1] % 2):
        raise MylibError(f"4 bits need an even last dimension, and the shape is {values.shape}.")
    if (bits, kind, rows.shape[1]) == (8, Symmetric, BLOCK) and values.dtype in STORED:
        blocks = rows.new_empty((groups, BLOCK_BYTES), dtype=torch.uint8)
        ops.encode(rows.contiguous().view(-1), blocks.view(-1))
        codes, scales = blocks.split(BLOCK, 1)
        return [_shaped(codes.view(torch.int8), values), scales.view(torch.bfloat16).float()]
    exact, params = _scaled(rows, bits, kind)
    codes = _shaped(_clamped(exact.round_(), bits).to(torch.int8), values)
    return [codes if bits == 8 else (codes[..., ::2] << 4) | (codes[..., 1::2] & 0xF), params]


def dequantize(
    codes: Tensor, params: Tensor, groups: int, bits: int, kind: QuantizationType
) -> Tensor:
    return dequantize_fp32(codes, params, groups, bits, kind).half()


def dequantize_fp32(
    codes: Tensor, params: Tensor, groups: int, bits: int, kind: QuantizationType
) -> Tensor:
    _check_format(bits, kind)
    if codes.dtype != torch.int8 or params.numel() != groups * (1 + kind):
        raise MylibError(
            f"Expected int8 codes and {groups * (1 + kind)} parameters, as quantize gives for "
            f"{groups} such groups, and got {codes.dtype} and {params.numel()}."
        )
    if bits == 4:
        codes = torch.stack([codes >> 4, (codes << 4) >> 4], -1).flatten(-2)
    return _shaped(_unscaled(_grouped(codes, groups), params.reshape(groups, -1)), codes)


def swizzle_quant(
    values: Tensor,
    groups: int,
    bits: int,
    kind: QuantizationType,
    pipeline_size: int,
    nodes: int,
    devices_per_node: int,
) -> list[Tensor]:
    """`quantize`, flat, with the ranks' parts in the order for an all-to-all inside each node."""
    parts = _grouped(_grouped(values, groups)[:, 0], nodes * devices_per_node * pipeline_size)
    order = values.reshape(nodes, devices_per_node, pipeline_size, parts.shape[1], -1)
    return quantize(order.transpose(0, 2).reshape(-1), groups, bits, kind)


def quantized_reduction(
    codes: Tensor,
    params: Tensor,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: QuantizationType,
    devices_per_node: int,
) -> list[Tensor]:
    """The sum of the tensors that lie one after another in `codes`, quantized again."""
    terms = _grouped(dequantize_fp32(codes, params, in_groups, bits, kind), devices_per_node)
    return quantize(terms.sum(0).view(*codes.shape[:-1], -1), out_groups, bits, kind)


def ds_quantizer(
    input: Tensor, groups: int = 1, bit_num: int = 8, sr: bool = False, asym: bool = False
) -> Tensor:
    """Rounds `input` in place to what `bit_num` bits can hold, with `sr` stochastically."""
    if not 2 <= bit_num <= 16:
        raise MylibError(f"bit_num is {bit_num}. Give a number from 2 to 16.")
    exact, params = _scaled(_grouped(input, groups), bit_num, QuantizationType(asym))
    codes = (exact + torch.rand_like(exact)).floor_() if sr else exact.round_()
    input.detach().copy_(_shaped(_unscaled(_clamped(codes, bit_num), params), input))
    return input


def _check_format(bits: int, kind: QuantizationType) -> None:
    if bits not in (4, 8) or kind not in (Symmetric, Asymmetric):
        raise MylibError(
            f"The quantizer takes 4 or 8 bits, and Symmetric or Asymmetric, not {bits} and {kind}."
        )


def _grouped(tensor: Tensor, groups: int) -> Tensor:
    if not 0 < groups <= tensor.numel() or tensor.numel() % groups:
        raise MylibError(
            f"{tensor.numel()} elements can't be cut into {groups} equal groups. Pad the tensor, "
            "or choose a number of groups that divides it."
        )
    return tensor.detach().reshape(groups, -1)


def _shaped(rows: Tensor, like: Tensor) -> Tensor:
    return rows.contiguous().view(like.shape)


def _scaled(rows: Tensor, bits: int, kind: QuantizationType) -> tuple[Tensor, Tensor]:
    """The codes before they are rounded, and the groups' parameters."""
    rows = rows.float()
    high = (rows.abs() if kind == Symmetric else rows).amax(1, keepdim=True)
    low = -high if kind == Symmetric else rows.amin(1, keepdim=True)
    scales, offsets = high / 2**bits - low / 2**bits, high / 2 + low / 2
    scales = torch.where(scales == 0, 1, scales)
    return (rows - offsets) / scales, torch.cat([scales, offsets][: 1 + kind], 1)


def _unscaled(codes: Tensor, params: Tensor) -> Tensor:
    scaled = codes * params[:, :1]
    return scaled if params.shape[1] == 1 else scaled + params[:, 1:]


def _clamped(codes: Tensor, bits: int) -> Tensor:
    """A group with a NaN or an infinity still decodes to NaN, through its scale."""
    return codes.nan_to_num_(0).clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
