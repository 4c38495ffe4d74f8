"""Where every parameter lies, as data that is computed before anything is allocated.

Parameters are packed into flat buckets. A bucket is cut into one equal slice for each rank, and a
segment is the part of one parameter that falls into some range of a bucket.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch

# Matrix kernels take their fast paths only on aligned weights.
PARAMETER_ALIGNMENT = 32


class Form(Enum):
    """How a parameter's values are stored."""

    PLAIN = auto()
    PACKED = auto()  # bitsandbytes' codes, which are bits and not numbers, whatever their dtype.
    ENCODED = auto()  # The shards are 8-bit blocks, until one of the bucket's members is trained.


@dataclass(frozen=True)
class ParameterSpec:
    name: str
    shape: torch.Size
    dtype: torch.dtype  # What the model computes in.
    unit: int
    trained: bool  # At start-up, by the engine's optimizer. It only chooses the bucket.
    form: Form = Form.PLAIN
    use_muon: bool = False  # Muon's matrices have buckets of their own, without Adam's moments.


@dataclass(frozen=True)
class Segment:
    parameter: int
    start: int  # In the flattened parameter.
    offset: int  # In the range that the segment was cut from.
    length: int

    def of(self, run: torch.Tensor) -> torch.Tensor:
        return run[self.offset : self.offset + self.length]


@dataclass(frozen=True)
class BucketLayout:
    unit: int
    dtype: torch.dtype
    numel: int
    members: tuple[Segment, ...]  # One for each parameter, whole.
    form: Form = Form.PLAIN

    def segments(self, start: int, stop: int) -> tuple[Segment, ...]:
        overlaps = (
            (member, max(start, member.offset), min(stop, member.offset + member.length))
            for member in self.members
        )
        return tuple(
            Segment(member.parameter, low - member.offset, low - start, high - low)
            for member, low, high in overlaps
            if low < high
        )

    def padding(self) -> Iterator[slice]:
        followers = [member.offset for member in self.members[1:]] + [self.numel]
        for member, follower in zip(self.members, followers, strict=True):
            if member.offset + member.length < follower:
                yield slice(member.offset + member.length, follower)


def lay_out(
    specs: Sequence[ParameterSpec],
    ranks: int,
    bucket_numel: int,
    slice_alignment: int,
    start: int = 0,
) -> tuple[BucketLayout, ...]:
    """Pack the parameters from `start` on, by unit, dtype, trainability and form. None is split."""
    packs: list[list[Segment]] = []
    filling: dict[tuple[int, torch.dtype, bool, Form, bool], list[Segment]] = {}
    for index, spec in enumerate(specs[start:], start):
        kind = (spec.unit, spec.dtype, spec.trained, spec.form, spec.use_muon)
        pack = filling.get(kind)
        offset = _round_up(_end(pack), PARAMETER_ALIGNMENT) if pack else 0
        # A bias may overfill its weight's bucket, rather than cost a collective of its own.
        overfills = offset + spec.shape.numel() > bucket_numel
        if pack is None or (overfills and spec.shape.numel() > offset // 256):
            pack, offset = [], 0
            filling[kind] = pack
            packs.append(pack)
        pack.append(Segment(index, 0, offset, spec.shape.numel()))
    return tuple(
        BucketLayout(
            unit=(first := specs[pack[0].parameter]).unit,
            dtype=first.dtype,
            numel=_round_up(max(_end(pack), 1), ranks * slice_alignment),
            members=tuple(pack),
            form=first.form,
        )
        for pack in packs
    )


def _end(pack: list[Segment]) -> int:
    return pack[-1].offset + pack[-1].length


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
