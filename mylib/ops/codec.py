"""The block codec, and master weights of 24 or 16 bits. csrc/codec.h has the same arithmetic.

A block is 32 elements in 34 bytes: a code of one byte for each, and then a bfloat16 scale that the
largest of them decides. A block of zero bytes holds zeros. One with a NaN or an infinity decodes
to NaNs, so that an overflow stays visible. Gradients cross between machines in blocks with codes of
4 bits, which take 18 bytes and are made by torch's operators.

A master weight of 24 bits is the bfloat16 weight that the model computes with, and a *correction*:
the signed byte that follows its last bit.

An update rounds all of these stochastically, since a step that is smaller than the distance between
two codes would otherwise be lost every time. The noise is a hash of the element's place in its
parameter and of the step count, so it is the same on any number of ranks, and after a resume.
"""

from enum import IntEnum

import torch
from torch import Tensor

BLOCK = 32
BLOCK_BYTES = BLOCK + 2
_HALF_BLOCK = BLOCK // 2

_INFINITY, _NAN, _SMALLEST_NORMAL = 0x7F80_0000, 0x7FC0_0000, 1 << 23
_WORD = 0xFFFF_FFFF


class Curve(IntEnum):
    """A code stands for `(code * scale) ** curve`, with the code's sign.

    Adam divides one moment by the root of the other, so a block's small elements count as much as
    its large ones. A higher power gives them more of the codes.
    """

    LINEAR = 1  # For weights and gradients.
    FIRST_MOMENT = 2
    # Its codes have no sign. Only zero becomes zero, and an infinity becomes the largest number.
    SECOND_MOMENT = 4


# For a rule's `state_keys`, in order.
STATE_CURVES = (Curve.FIRST_MOMENT, Curve.SECOND_MOMENT)


def encoded_bytes(numel: int) -> int:
    return -(-numel // BLOCK) * BLOCK_BYTES


def padded(numel: int) -> int:
    """Rounded up to whole blocks."""
    return numel + -numel % BLOCK


def encoded(values: Tensor, curve: Curve, noise: Tensor | None = None) -> Tensor:
    """To the nearest codes, or stochastically by the low 16 bits of `noise`."""
    values = values.float().view(-1, BLOCK)
    levels = 255 if curve is Curve.SECOND_MOMENT else 127
    roots = values.abs()
    for _ in range(curve // 2):
        roots = roots.sqrt()
    scales = _scales(roots.view(torch.int32).amax(1, keepdim=True), curve, levels)
    exact = roots * scales.float().reciprocal()
    low = torch.where(exact < levels - 1, exact, levels - 1).floor()
    below, above = _raised(low, curve), _raised(low + 1, curve)
    threshold = 0.5 if noise is None else (noise & 0xFFFF).float().view_as(values) * 2**-16
    level = low + (_raised(exact, curve) > below + (above - below) * threshold)
    if curve is Curve.SECOND_MOMENT:
        codes = torch.where((low == 0) & (exact > 0), 1, level).to(torch.uint8)
    else:
        codes = torch.where(values < 0, -level, level).to(torch.int8).view(torch.uint8)
    return torch.cat([codes, scales.view(torch.uint8)], 1).view(-1)


def decoded(blocks: Tensor, curve: Curve) -> Tensor:
    codes, scales = blocks.view(-1, BLOCK_BYTES).split(BLOCK, 1)
    signed = codes if curve is Curve.SECOND_MOMENT else codes.view(torch.int8)
    scaled = signed.float() * scales.view(torch.bfloat16).float()
    values = scaled * scaled.abs() if curve is Curve.FIRST_MOMENT else _raised(scaled, curve)
    return values.view(-1)


def encoded_in_4_bits(values: Tensor) -> Tensor:
    """Float32 values, to the nearest of 15 levels. A byte has elements i and i + 16 of a block."""
    values = values.view(-1, BLOCK)
    scales = _scales(values.abs().view(torch.int32).amax(1, keepdim=True), Curve.LINEAR, 7)
    levels = (values / scales.float()).nan_to_num_().round_().clamp_(-7, 7)
    low, high = levels.add_(8).split(_HALF_BLOCK, 1)
    codes = low.add(high, alpha=16).to(torch.uint8)
    return torch.cat([codes, scales.view(torch.uint8)], 1).view(-1)


def decoded_from_4_bits(blocks: Tensor) -> Tensor:
    codes, scales = blocks.view(-1, _HALF_BLOCK + 2).split(_HALF_BLOCK, 1)
    levels = torch.cat([codes & 15, codes >> 4], 1).float().sub_(8)
    return levels.mul_(scales.view(torch.bfloat16).float()).view(-1)


def corrected(weights: Tensor, corrections: Tensor) -> Tensor:
    """The master weights, in float32. They round back to `weights` exactly."""
    wide = weights.float()
    offsets = (corrections.int() << 8).clamp_(min=-0x7FFF)
    masters = (wide.view(torch.int32) + offsets).view(torch.float32)
    return torch.where((wide != 0) & wide.isfinite(), masters, wide)


def corrections_of(masters: Tensor) -> Tensor:
    """What takes the nearest bfloat16 values closest to these float32 ones."""
    offsets = masters.view(torch.int32) - masters.bfloat16().float().view(torch.int32)
    return ((offsets + 0x80) >> 8).clamp_(-128, 127).to(torch.int8)


def round_stochastically(
    masters: Tensor, noise: Tensor, weights: Tensor, corrections: Tensor | None
) -> None:
    """Into bfloat16 weights and, if there are any, their corrections."""
    dropped = 0xFFFF if corrections is None else 0xFF
    bits = torch.where(masters.isnan(), _NAN, masters.view(torch.int32) + (noise & dropped).int())
    if corrections is not None:
        corrections.copy_((bits << 16) >> 24)
        bits += 0x8000
    weights.view(torch.int16).copy_(bits >> 16)


def origin_of(parameter: int, start: int) -> int:
    """Where a parameter's elements from `start` on are in the stream of noise."""
    return (parameter * 0x9E37_79B9 + start) & _WORD


def seed_of(step: int) -> int:
    return (step * 0x9E37_79B9_7F4A_7C15 >> 17) * (2 * step + 1) & _WORD


def noise_for(values: Tensor, origin: int, step: int) -> Tensor:
    """32 bits for each value, from MurmurHash3's finalizer."""
    bits = (torch.arange(len(values), device=values.device) + (origin + seed_of(step))) & _WORD
    bits = ((bits ^ (bits >> 16)) * 0x85EB_CA6B) & _WORD
    bits = ((bits ^ (bits >> 13)) * 0xC2B2_AE35) & _WORD
    return bits ^ (bits >> 16)


def _scales(largest: Tensor, curve: Curve, levels: int) -> Tensor:
    is_second_moment = curve is Curve.SECOND_MOMENT
    capped = largest.clamp(max=(127 + 127 // curve) << 23).view(torch.float32)
    dropped = 0x7FFFF if is_second_moment else 0xFFFF
    added = dropped // 2 if curve is Curve.LINEAR else dropped  # To the nearest, or up.
    rounded = ((capped * (1 / levels)).view(torch.int32) + added) & ~dropped
    is_number = largest <= _INFINITY if is_second_moment else largest < _INFINITY
    bits = torch.where(is_number, rounded.clamp_(min=_SMALLEST_NORMAL), _NAN)
    return (bits >> 16).to(torch.int16).view(torch.bfloat16)


def _raised(values: Tensor, curve: Curve) -> Tensor:
    for _ in range(curve // 2):
        values = values * values
    return values
