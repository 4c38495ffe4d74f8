"""A bucket of stage 3 under ZeRO++, which sends fewer bytes of weights between machines.

Only a gather for a unit's own call takes the two short cuts:

- With `zero_quantized_weights` it moves 8-bit blocks, so the whole weights are *rounded*. They are
  never written back, and the script is never handed them.
- With `zero_hpz_partition_size` each rank keeps its column of what it gathered, as the *secondary
  copy*. Until the shards change, later gathers need only the rank's neighbours.

Every other gather reads the shards themselves, and drops the secondary copy, as the script may be
about to edit the weights. Whether a gather takes a short cut is the same on every rank.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.comm import Group, Work
from mylib.comm.hierarchical import column_of, gather_columns_after, start_gathering_columns
from mylib.comm.transport import followed_by
from mylib.errors import MylibError
from mylib.zero.params.fingerprint import differ, fingerprint
from mylib.zero.params.sharded_bucket import ShardedBucket
from mylib.zero.plan.inventory import TRAINABLE_DTYPES
from mylib.zero.plan.layout import Form
from mylib.zero.plan.settings import Place, Settings
from mylib.zero.plan.units import ROOT
from mylib.zero.plan.zeropp import ZeroPlusPlus
from mylib.zero.storage.shard import COMPUTE

_EDIT_OUTSIDE = "Edit it between calls of the model, inside mylib.zero.GatheredParameters"


class ZeroPlusPlusBucket(ShardedBucket):
    """It owns the secondary copy. With no grid, a gather is one hop over all the ranks."""

    def __init__(self, *bucket: Any, zeropp: ZeroPlusPlus, **parts: Any) -> None:
        super().__init__(*bucket, **parts)
        layout = self.layout
        has_numbers = layout.dtype in TRAINABLE_DTYPES and layout.form is not Form.PACKED
        # The root unit is the script's to read and edit from its first use until the update.
        self.may_quantize = zeropp.quantizes_weights and has_numbers and layout.unit != ROOT
        self._keeps_copy = zeropp.keeps_secondary_copy and layout.unit != ROOT
        self._grid = zeropp.weights_grid
        self._secondary: Tensor | None = None  # In 8-bit blocks, if those are what is gathered.
        self._is_secondary_current = False
        self._as_rounded: Tensor | None = None  # A fingerprint, while `whole` has rounded values.

    def start_all_gather(self) -> Work:
        self.drop_secondary_copy()
        self.is_quantized, self._as_rounded = False, None
        return super().start_all_gather()

    def drop_secondary_copy(self, *, free: bool = False) -> None:
        self._is_secondary_current = False
        if free:
            self._secondary = None

    def write_back(self) -> None:
        if self.is_written_back or not self._is_whole():
            return
        if self._as_rounded is None:
            super().write_back()
            self._carry_edits_to_secondary_copy()
            return
        self._take_replacements()
        self._lose_edit(differ(self._as_rounded, fingerprint(self._ours())))

    def was_edited(self) -> Tensor | None:
        if self._as_rounded is not None and self._as_gathered is not None:
            self.write_back()
            return None
        return super().was_edited()

    def stop_encoding(self, settings: Settings) -> None:
        if self.shard.has_encoded_weights:
            self.drop_secondary_copy(free=True)
        super().stop_encoding(settings)

    def explain_lost_edit(self) -> str:
        if self._quantizes:
            return (
                "while it was rounded for zero_quantized_weights, so the change can't be kept. "
                f"{_EDIT_OUTSIDE}, or turn that key off."
            )
        if self._keeps_copy and self.shard.has_encoded_weights:
            return (
                "while zero_hpz_partition_size had a second copy of its 8-bit blocks, which can't "
                f"follow the change. {_EDIT_OUTSIDE}, or remove that key."
            )
        return super().explain_lost_edit()

    @property
    def _quantizes(self) -> bool:
        """Weights that are stored in 8 bits travel as they are, and lose nothing."""
        return self.may_quantize and not self.shard.has_encoded_weights

    def _start_all_gather_for_call(self) -> Work:
        assert self.whole is not None
        start = partial(self._start_gather_into, uses_copy=self._keeps_copy, encode=self._quantizes)
        self.is_quantized = self._quantizes
        if self._quantizes:
            return self._start_rounded_gather(start)
        self._as_rounded = None
        return self._start_decoding(start) if self.shard.has_encoded_weights else start(self.whole)

    def _start_rounded_gather(self, start: Callable[[Tensor], Work]) -> Work:
        if self.lingers and self._as_rounded is None:
            # The script has a view of the exact weights, so this rank computes with those. The
            # other ranks may have none, and still need its blocks.
            return self._start_decoding(start, discard=True)

        def note_values() -> None:
            self._as_rounded = fingerprint(self._ours())

        return followed_by(self._start_decoding(start), note_values)

    def _start_gather_into(
        self, whole: Tensor, *, uses_copy: bool = False, encode: bool = False
    ) -> Work:
        start = self._start_encoding_and_gather if encode else self._start_gather_among
        if (grid := self._grid) is None:
            return start(self._group, whole)
        numel = len(whole) // grid.within.size
        if uses_copy and self._secondary is None:
            with torch.inference_mode(False):  # Or it couldn't be written during training.
                self._secondary = grid.within.transport.allocate(numel, whole.dtype)
        column = self._secondary if uses_copy else whole.new_empty(numel)
        assert column is not None
        if uses_copy and self._is_secondary_current:
            self._check_lent_shard(column.view(grid.across.size, -1)[grid.across.rank])
            return start_gathering_columns(grid, whole, column)
        self._is_secondary_current = uses_copy
        return gather_columns_after(start(grid.across, column), grid, whole, column)

    def _start_encoding_and_gather(self, group: Group, blocks: Tensor) -> Work:
        if (values := self.shard.arrays[COMPUTE].view(Place.DEVICE)) is None:
            values = self._ours()
            self._start_fetch(values).wait()  # A shard is small, and the gather still overlaps.
        ours = blocks.view(group.size, -1)[group.rank]
        ops.encode(values, ours)
        return group.start_all_gather(blocks, ours)

    def _carry_edits_to_secondary_copy(self) -> None:
        """A unit may edit its weights as it runs, and the script through a view that it has."""
        if not self._is_secondary_current or self.shard.has_encoded_weights:
            return
        assert self._grid is not None and self.whole is not None and self._secondary is not None
        column = column_of(self._grid, self.whole)
        if self._quantizes:
            ops.encode(column.reshape(-1), self._secondary)
        else:
            self._secondary.view_as(column).copy_(column)

    def _write_through_tiles(self) -> None:
        super()._write_through_tiles()
        if self._is_secondary_current and self.shard.has_encoded_weights:
            # Encoding the decoded weights again wouldn't give the blocks that the others store.
            self._lose_edit(torch.ones((), dtype=torch.bool, device=self._group.device))

    def _check_lent_shard(self, copied: Tensor) -> None:
        """An edit through `ds_tensor` reaches one rank's shard, and no other rank hears of it."""
        if not self.is_shard_lent:
            return
        array = self.shard.arrays[COMPUTE]
        ours = array.view(Place.DEVICE if not self.is_offloaded else Place.HOST)
        assert ours is not None
        ours = ours.to(copied.device)
        if self._quantizes:
            values, ours = ours, torch.empty_like(copied)
            ops.encode(values, ours)
        if not torch.equal(ours.view(torch.uint8), copied.view(torch.uint8)):
            raise MylibError(
                f"A parameter in {self.label} was edited through ds_tensor, which the second copy "
                f"of zero_hpz_partition_size can't follow. {_EDIT_OUTSIDE}."
            )
