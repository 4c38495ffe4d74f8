"""The whole weights of a model, kept equal to the ranks' shards in whichever stage."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mylib.comm import Group
from mylib.errors import MylibError
from mylib.torch_versions import AutogradCall
from mylib.zero.agreement import first_that_differs
from mylib.zero.params.bucket import Bucket, Status
from mylib.zero.params.overlap import GatherOverlap
from mylib.zero.params.schedule import OnUnitDone, UnitSchedule
from mylib.zero.params.sharded_bucket import ShardedBucket
from mylib.zero.plan.inventory import check_no_overlap

Flags = NDArray[np.bool_]


class Weights:
    """The owner of every all-gather of weights, from start-up until `close`.

    In stage 3 its `schedule` gathers each unit as the model needs it. In stages 1 and 2 all buckets
    are gathered after each update, on GPUs through its `overlap`. Stage 0 gathers no weights.
    """

    def __init__(self, group: Group) -> None:
        self.schedule: UnitSchedule | None = None
        self.overlap: GatherOverlap | None = None
        self._buckets: list[Bucket] = []
        self._group = group
        self._lent: set[Bucket] = set()

    def add(self, buckets: Sequence[Bucket]) -> None:
        self._buckets += buckets
        for bucket in buckets:
            bucket.on_replacement = partial(_check_untied, self._buckets)
        if self.schedule is not None:
            self.schedule.add(_sharded(buckets))

    def backward(
        self, call: AutogradCall, on_unit_done: OnUnitDone | None, *, is_own: bool
    ) -> AbstractContextManager[None]:
        """Around any backward pass, as one model's loss may come through another model."""
        if self.schedule is None:
            return nullcontext()
        return self.schedule.backward(call, on_unit_done, is_own=is_own)

    def flags(self) -> Flags:
        """For each bucket, whether the script can reach its memory behind the engine's back."""
        if self.overlap is not None:
            return self.overlap.held_among(self._buckets)
        viewed = [bucket.is_viewed() for bucket in _sharded(self._buckets)]
        return np.array(viewed, dtype=bool)

    def edit_flags(self) -> dict[tuple[Bucket, bool], Tensor]:
        """Flags on the device for edits that the update can't see, and whether each is lost."""
        self.finish_overlap()
        flags = {(bucket, False): bucket.was_edited() for bucket in self._buckets}
        flags |= {(bucket, True): bucket.lost_edit for bucket in _sharded(self._buckets)}
        return {key: flag for key, flag in flags.items() if flag is not None}

    def take_edits(self, edited: Sequence[tuple[Bucket, bool]]) -> list[Bucket]:
        """Given the `edit_flags` that were set. Returns the buckets whose edits are lost."""
        for each in _sharded(self._buckets):
            each.lost_edit = None
        for bucket, is_lost in edited:
            if not is_lost:
                bucket.adopt_edits()
        return [bucket for bucket, is_lost in edited if is_lost]

    def written_flags(self) -> Flags:
        """Below stage 3, the buckets that the script has written to since the last call."""
        is_shared = self.schedule is None and self._group.size > 1
        return np.array([is_shared and each.was_written() for each in self._buckets], dtype=bool)

    def take_samples(self) -> dict[Bucket, Tensor]:
        """An edit through `.data`, or one in stage 3, sets no `written_flags`."""
        buckets = self._buckets if self._group.size > 1 else ()
        samples = {bucket: bucket.take_sample() for bucket in buckets}
        return {bucket: sample for bucket, sample in samples.items() if sample is not None}

    def take_lent(self) -> list[Bucket]:
        """The buckets that were gathered for the script since the last call, perhaps to edit."""
        lent, self._lent = self._lent, set()
        return [bucket for bucket in self._buckets if bucket in lent] if lent else []

    def check_edited_alike(self, flags: Flags, samples: Mapping[Bucket, Tensor]) -> None:
        """Given the `written_flags` of any rank, and this rank's samples if their sums differ.

        A collective, if there are any of either.
        """
        values: list[tuple[Bucket, Sequence[Tensor]]]
        values = [(each, each.parameters) for each in compress(self._buckets, flags)]
        values += [(bucket, list(sample)) for bucket, sample in samples.items()]
        tensors = [tensor for _, some in values for tensor in some]
        label = "the check of edited weights"
        if tensors and (place := first_that_differs(self._group, label, tensors)) is not None:
            name = [spec.name for bucket, _ in values for spec in bucket.specs][place]
            raise MylibError(
                f"Parameter '{name}' was edited, and now differs between the ranks. Make the same "
                "edit on every rank, with the same seed, or make it on rank 0 inside "
                "mylib.zero.GatheredParameters(parameters, modifier_rank=0)."
            )

    def check_fit(self) -> None:
        for bucket in self._buckets:
            bucket.check_fit()

    def adopt_edits(self, buckets: Sequence[Bucket] | None = None) -> None:
        """Carry the script's changes into the master weights, before those are read."""
        self.finish_overlap()
        for bucket in self._buckets if buckets is None else buckets:
            bucket.adopt_edits()

    def reshard(self, buckets: Sequence[Bucket], flags: Flags) -> None:
        """Make the shards the only truth, before `buckets` are updated.

        It follows `edit_flags` and `take_edits` at once. `flags` are those of any rank.
        """
        if self.schedule is None:
            return
        sharded = _sharded(self._buckets)
        for bucket in sharded:
            bucket.is_written_back = True
        try:
            self._keep_gathered(flags)
            self.schedule.release_all()
            for bucket in _sharded(buckets):
                bucket.stop_lingering()
                bucket.drop_secondary_copy()
        finally:
            for bucket in sharded:
                bucket.is_written_back = False

    def start_all_gather(self, buckets: Sequence[Bucket], flags: Flags) -> None:
        """After `reshard` and the update. It may overlap the next forward pass."""
        if self.overlap is None:
            self.all_gather(buckets)
        else:
            self.overlap.start_all_gathers(buckets, set(compress(self._buckets, flags)))

    @contextmanager
    def rewriting(self, label: str, buckets: Sequence[Bucket] | None = None) -> Iterator[None]:
        """Around writes to the shards' weights, other than the update. A collective."""
        chosen = self._buckets if buckets is None else buckets
        self.adopt_edits(chosen)
        flags = self._group.any(label, self.flags())
        if self.schedule is not None:
            self.schedule.end_open_calls()
            self._keep_gathered(flags)
        for each in _sharded(chosen):
            each.stop_lingering()
            each.drop_secondary_copy()
        yield
        for bucket in chosen:
            bucket.note_values()
        self.all_gather(chosen)

    def release_idle(self) -> None:
        """Free the gathered weights that are only being kept for later. Every rank calls it."""
        self.finish_overlap()
        if self.schedule is not None:
            self.schedule.release_idle()
        for bucket in _sharded(self._buckets):
            bucket.drop_secondary_copy(free=True)

    def end_prefetch(self) -> None:
        if self.schedule is not None:
            self.schedule.end_open_calls()

    def all_gather(self, buckets: Sequence[Bucket]) -> None:
        """Bring the gathered weights up to date with every rank's shards. A collective."""
        gathered = [each for each in buckets if each.status is Status.GATHERED]
        for work in [each.start_all_gather() for each in gathered if not each.shard.is_replicated]:
            work.wait()
        for bucket in _sharded(gathered):
            bucket.note_gathered()

    def gather_for_use(self, label: str, buckets: Sequence[Bucket]) -> None:
        assert self.schedule is not None
        self._lent.update(buckets)
        self.schedule.gather_for_use(label, _sharded(buckets))

    @contextmanager
    def gathered(self, buckets: Sequence[Bucket] | None, source: int | None) -> Iterator[None]:
        """Hold some buckets for the script, or with None, all of them. A collective.

        Edits are kept: `source`'s, or else each rank's to the part that it owns.
        """
        self.finish_overlap()
        label = "engine.gathered()" if buckets is None else f"the gathering of {buckets[0].label}"
        chosen = self._buckets if buckets is None else buckets
        self._lent.update(chosen)
        with self.schedule.gathered(label, _sharded(chosen)) if self.schedule else nullcontext():
            yield
            if source is not None:
                self._group.exchange(f"the end of rank {source}'s edits to {chosen[0].label}")
                for bucket in chosen:
                    bucket.write_back()
                    assert bucket.whole is not None
                    self._group.broadcast(bucket.whole, source)

    def finish_overlap(self) -> None:
        if self.overlap is not None:
            self.overlap.finish()

    def end_overlap(self) -> None:
        if self.overlap is not None:
            self.overlap.close()
        self.overlap = None

    def close(self) -> None:
        if self.schedule is not None:
            self.schedule.close()

    def _keep_gathered(self, flags: Flags) -> None:
        assert self.schedule is not None
        kept = _sharded(list(compress(self._buckets, flags)))
        uploads = any(each.status is not Status.GATHERED and each.is_offloaded for each in kept)
        self.schedule.keep_gathered(kept)
        if uploads:  # The host is about to write the shards that the GPU is still reading.
            self._group.read(torch.zeros(1, device=self._group.device))


def _check_untied(buckets: Sequence[Bucket]) -> None:
    """`a.data = b.data` ties two parameters in torch, and here would only copy."""
    pairs = (zip(each.specs, each.places(), strict=True) for each in buckets)
    check_no_overlap({spec.name: parameter for each in pairs for spec, parameter in each})


def lost_edit_error(bucket: Bucket) -> MylibError:
    names = ", ".join(f"'{spec.name}'" for spec in bucket.specs)
    assert isinstance(bucket, ShardedBucket)
    return MylibError(
        f"A forward or backward pass changed one of {names} {bucket.explain_lost_edit()}"
    )


def _sharded(buckets: Sequence[Any]) -> list[ShardedBucket]:
    return [bucket for bucket in buckets if isinstance(bucket, ShardedBucket)]
