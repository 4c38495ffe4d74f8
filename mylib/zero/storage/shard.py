"""A rank's part of a bucket, and the arrays that it keeps for that part."""

import copy
from collections import ChainMap
from collections.abc import MutableMapping

import torch
from torch import Tensor

from mylib.comm import Group
from mylib.ops import Curve, encoded_bytes
from mylib.zero.plan.layout import BucketLayout, Form
from mylib.zero.storage.placement import Array

# The keys of a shard's arrays, beside those of an optimizer's own state.
MASTER = "weight"
COMPUTE = "compute"  # The same array as MASTER, where dtype and placement allow.
GRAD = "grad"
CORRECTION = "correction"  # Of 24-bit master weights, whose first 16 bits are the compute weights.


class Shard:
    """The range of a bucket that this rank updates: its own slice or, in stage 0, all of it.

    It owns its arrays. Those for training are allocated when the bucket is first trained, which is
    usually at start-up, and only the weights outlast `destroy`.
    """

    def __init__(self, layout: BucketLayout, group: Group, stage: int) -> None:
        length = layout.numel // group.size
        self.layout = layout
        # In every stage, this is the slice that the rank reduces, sends to others and saves.
        self.own = range(group.rank * length, (group.rank + 1) * length)
        self.start, self.stop = (self.own.start, self.own.stop) if stage else (0, layout.numel)
        self.is_replicated = stage == 0
        self.numel = self.stop - self.start
        self.arrays: MutableMapping[str, Array] = {}
        self.curves: MutableMapping[str, Curve] = {}  # Of the arrays that are blocks of the codec.
        if layout.form is Form.ENCODED:
            self.curves = dict.fromkeys((MASTER, COMPUTE), Curve.LINEAR)
        self.is_stochastic = False  # Whether its master weights have fewer than 32 bits.
        # By parameter: where it is in the bucket, and its part of this shard if it has one.
        self.members = {member.parameter: member for member in layout.members}
        self.segments = {each.parameter: each for each in layout.segments(self.start, self.stop)}

    @property
    def is_whole(self) -> bool:
        return self.numel == self.layout.numel

    @property
    def has_encoded_weights(self) -> bool:
        return COMPUTE in self.curves

    @property
    def stored_weights(self) -> tuple[int, torch.dtype]:
        """The length and the dtype of the array of compute weights."""
        if self.has_encoded_weights:
            return encoded_bytes(self.numel), torch.uint8
        return self.numel, self.layout.dtype

    def of(self, whole: Tensor) -> Tensor:
        return whole[self.start : self.stop]

    def own_slice(self, whole: Tensor) -> Tensor:
        return whole[self.own.start : self.own.stop]

    def with_arrays(self, more: dict[str, Array], curves: dict[str, Curve]) -> "Shard":
        """The same range with an optimizer's arrays too, as each optimizer has its own."""
        both = copy.copy(self)
        both.arrays = ChainMap(more, self.arrays)
        both.curves = ChainMap(curves, self.curves)
        return both
