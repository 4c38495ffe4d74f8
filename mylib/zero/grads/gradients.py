"""How a bucket's gradients are reduced, and where their mean is kept.

Reduction is additive, so a bucket may be reduced early, late or twice and the sum is the same.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum, auto
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mylib import ops
from mylib.comm import Topology, Work
from mylib.torch_versions import grad_of, ignoring_subclasses, zero_each
from mylib.zero.grads.averaging import Averager, AveragingSchedule
from mylib.zero.grads.quantized import QuantizedReduction
from mylib.zero.grads.staging import Packing, staging_for
from mylib.zero.params.bucket import Bucket
from mylib.zero.plan.settings import Place, Settings
from mylib.zero.storage.offloader import Kind, Movable, Offloader
from mylib.zero.storage.placement import Allocator, MemoryArray
from mylib.zero.storage.shard import GRAD
from mylib.zero.storage.tiles import Tiler


class Contents(Enum):
    EMPTY = auto()  # Stale values, which the next gradients overwrite: nothing is ever zeroed.
    LOCAL = auto()  # This rank's own sum, whole. Only stages 0 and 1 have room for it.
    REDUCED = auto()


class Gradients:
    """It owns the gradient arrays, the staging buffers and the reductions in flight, until `free`.

    A bucket has an array from when it is added. That goes from EMPTY to REDUCED, perhaps by way
    of LOCAL, until `clear` makes it EMPTY again. Each reduction also leaves its sum of squares, for
    the global norm. What is stored has the loss scale in it.

    With replicas, a REDUCED array has only this replica's mean until `average_replicas`.
    """

    def __init__(
        self, topology: Topology, allocator: Allocator, offloader: Offloader, settings: Settings
    ) -> None:
        self.buckets: list[Bucket] = []
        self.used = np.zeros(0, dtype=bool)  # Which parameters had a gradient on this rank.
        self.contents: dict[Bucket, Contents] = {}
        # During a backward pass, what turns its gradients' loss scale into this model's.
        self.incoming_factor: float | None = None
        self.expects_update = False  # Whether the running pass, or the last, may end the step.
        self.quantized: QuantizedReduction | None = None  # With `zero_quantized_gradients`.
        self._group = topology.shard
        self._replicate = topology.replicate
        self._batches = topology.batch.size
        # Each rank of a sequence group has its part of the gradient times the group's size.
        divisor = topology.sequence.size * (1 if settings.sums_gradients else self._batches)
        self._divisor = divisor / self._replicate.size  # Their averaging divides by the rest.
        self._settings = settings
        self._stage = settings.stage
        self._allocator = allocator
        self._offloader = offloader
        self._placement = settings.optimizer
        self._set_aside: dict[Bucket, list[Tensor | None]] = {}
        self._all_gathers: list[Work] = []
        self._averaging = AveragingSchedule()
        self._being_averaged: set[Bucket] = set()
        self._wholes: dict[Bucket, Packing] = {}
        self._squares_of: dict[Bucket, Tensor] = {}
        self._arrange()

    def add_buckets(self, buckets: Sequence[Bucket], parameter_count: int) -> None:
        """Take on more buckets, between backward passes. It allocates none of their arrays."""
        self.used = np.pad(self.used, (0, parameter_count - len(self.used)))
        if buckets:
            self.finish_reductions()
            self.buckets += buckets
            self.contents |= dict.fromkeys(buckets, Contents.EMPTY)
            self._arrange()
            self.forget_rounding_errors()  # They are kept by piece, and the pieces may differ now.

    def allocate(self, *, accumulating: bool) -> None:
        """Make the arrays, or widen them: sums over micro-batches are kept in fp32."""
        self._offloader.reload(Kind.lp_grads)
        accumulating |= self._settings.accumulating
        dtypes = {
            bucket: torch.float32 if accumulating else bucket.layout.dtype
            for bucket in self.buckets
            if GRAD not in bucket.shard.arrays
            or (accumulating and bucket.shard.arrays[GRAD].dtype != torch.float32)
        }
        if self._stage >= 2:
            self._allocate_shards(dtypes)
            return
        for bucket, dtype in dtypes.items():
            whole, shard = self._group.transport.allocate(bucket.layout.numel, dtype), bucket.shard
            if self.contents[bucket] is not Contents.EMPTY:
                whole.copy_(self._wholes[bucket].flat)
            self._wholes[bucket] = Packing.over(whole, bucket)
            shard.arrays[GRAD] = self._allocator.on_device(shard.of(whole))

    def movable(self, bucket: Bucket, array: MemoryArray) -> Movable:
        """For `offload_states`. Whatever needs `_wholes` has called `allocate`, which reloads."""
        has_values = self.contents[bucket] is not Contents.EMPTY
        if self._stage >= 2:
            return Movable.of(array, has_values=has_values)

        def let_go() -> None:
            del self._wholes[bucket]

        def take_back(whole: Tensor) -> None:
            self._wholes[bucket], array.tensor = Packing.over(whole, bucket), bucket.shard.of(whole)

        return Movable(array, self._wholes[bucket].flat, let_go, take_back, has_values)

    def waiting_in(self, bucket: Bucket) -> bool:
        """Whether this rank has gradients for the bucket that no reduction has taken."""
        if bucket in self._set_aside or self.contents[bucket] is Contents.LOCAL:
            return True
        with ignoring_subclasses():
            in_pass = self.incoming_factor is not None
            return in_pass and any(grad is not None for grad in map(grad_of, bucket.parameters))

    def set_aside(self, bucket: Bucket) -> None:
        """Take the gradients out of `.grad`, to go with the bucket's next reduction."""
        self._set_aside[bucket] = self._take_gradients(bucket)

    def add(self, bucket: Bucket, index: int, grad: Tensor) -> None:
        """Set aside a gradient of this rank's that no backward pass has brought."""
        if self._settings.sums_gradients:
            # These are always averaged, or `p.grad = p.grad.clone()` would multiply the gradient.
            grad = grad.float() / self._batches
        grads = self._set_aside.setdefault(bucket, [None] * len(bucket.indices))
        position = bucket.indices.index(index)
        grads[position] = _sum_of(grads[position], grad)
        self.used[index] = True

    def withdraw(self, bucket: Bucket, index: int) -> None:
        """Forget whatever is set aside for a parameter."""
        if bucket in self._set_aside:
            self._set_aside[bucket][bucket.indices.index(index)] = None

    def accumulate_locally(self, bucket: Bucket) -> None:
        add = self.contents[bucket] is Contents.LOCAL
        self._wholes[bucket].fill(self._take_gradients(bucket), add=add)
        self.contents[bucket] = Contents.LOCAL

    def start_reduction(self, bucket: Bucket) -> None:
        """A collective. A parameter with no gradient on this rank contributes zeros."""
        if bucket in self._being_averaged:
            self.finish_reductions()  # The replicas' mean would overwrite what this one adds.
        self._group.note(f"the reduction of {bucket.label}")
        then = self._sequel_to_reduction(bucket)
        again = self.contents[bucket] is Contents.REDUCED
        pieces = self._staging.pieces[bucket]
        whole = self._wholes[bucket].flat if self._stage < 2 else None
        if whole is not None and not again and whole.dtype == self._staging.dtype_for(whole.dtype):
            self.accumulate_locally(bucket)
            pieces, flats = [range(pieces[-1].stop)], iter([whole])
        else:
            flats = self._pack(bucket)
        for number, (piece, flat) in enumerate(zip(pieces, flats, strict=True)):
            scale = 1 / self._divisor
            if flat.dtype is torch.float16 and self._group.transport.sums_in_transit:
                flat, scale = flat.mul_(scale), 1.0  # The sum could overflow where the mean won't.
            add_up = partial(self._add_up, bucket, number, piece, again, scale)
            if self.quantized is None:
                work = self._group.start_reduce_scatter(flat, add_up)
            else:
                work = self.quantized.start(bucket, piece, flat, add_up)
            self._staging.hold(work, flat, then if piece is pieces[-1] else None)
        self.contents[bucket] = Contents.REDUCED

    def finish_reductions(self) -> None:
        self._staging.finish()
        self._averager.finish()
        self._being_averaged.clear()
        while self._all_gathers:
            self._all_gathers.pop(0).wait()
        self.tiler.finish_writes()  # The update reads offloaded gradients through another tiler.

    def differs_by_replica(self, bucket: Bucket) -> bool:
        return bucket in self._averaging.apart

    def average_replicas(self) -> None:
        """Call between passes, before any use of the values. A collective, if any differ."""
        if apart := self._averaging.apart:
            self._offloader.reload(Kind.lp_grads)
            self._replicate.check(f"the averaging of {len(apart)} buckets across the replicas")
            for bucket in filter(apart.__contains__, self.buckets):
                self._start_averaging(bucket)
            apart.clear()
            self.finish_reductions()

    def fill_if_empty(self, bucket: Bucket) -> None:
        """Make a bucket that has had no gradients hold zeros."""
        if self.contents[bucket] is Contents.EMPTY:
            self.allocate(accumulating=False)
            for tile in self.tiler.tiles([bucket.shard], [], [GRAD]):
                tile.tensors[GRAD].zero_()
            self.contents[bucket] = Contents.REDUCED

    def sum_of_squares(self, among: NDArray[np.bool_]) -> Tensor:
        """This rank's part of some parameters' squared norm, still on the device."""
        if all(among[each.indices].all() for each in self.buckets):
            return self._squares.sum()
        parts = [self._squares.new_zeros(1)]
        for bucket, contents in self.contents.items():
            if contents is Contents.REDUCED and among[bucket.indices].any():
                if among[bucket.indices].all():
                    parts.append(self._squares_of[bucket])
                    continue
                for grad in self._own_slices(bucket):
                    ours = bucket.layout.segments(bucket.shard.own.start, bucket.shard.own.stop)
                    runs = [each.of(grad) for each in ours if among[each.parameter]]
                    parts.append(ops.squares_of_each(runs, grad.device))
        return torch.cat(parts).sum()

    def recompute_norm(self, bucket: Bucket) -> None:
        """Call after changing a bucket's reduced gradients."""
        for grad in self._own_slices(bucket):
            ops.sum_of_squares([grad], self._squares_of[bucket].zero_()[:1])

    def clear(self, buckets: Collection[Bucket] | None = None) -> None:
        if buckets is None or len(buckets) == len(self.buckets):
            buckets = self.buckets
            self._squares.zero_()
        elif buckets:
            zero_each([self._squares_of[bucket] for bucket in buckets])
        self._averaging.clear(buckets)
        for bucket in buckets:
            self.contents[bucket] = Contents.EMPTY
            self.used[bucket.indices] = False
            self._set_aside.pop(bucket, None)

    def forget_rounding_errors(self) -> None:
        """Start the error feedback of quantized gradients afresh."""
        if self.quantized is not None:
            self.quantized.forget_errors()

    def free(self) -> None:
        self.quantized = None
        self._wholes.clear()
        self._staging.free()

    def _allocate_shards(self, dtypes: dict[Bucket, torch.dtype]) -> None:
        shapes = [(bucket.shard.numel, dtype) for bucket, dtype in dtypes.items()]
        arrays = self._allocator.arrays(shapes, self._placement, copied=True)
        for bucket, array in zip(dtypes, arrays, strict=True):
            shard = bucket.shard
            if self.contents[bucket] is not Contents.EMPTY:
                shard.arrays["widened"] = array
                for tile in self.tiler.tiles([shard], [GRAD], ["widened"]):
                    tile.tensors["widened"].copy_(tile.tensors[GRAD])
                del shard.arrays["widened"]
            shard.arrays[GRAD] = array

    def _arrange(self) -> None:
        """Size the staging buffers and the sums of squares for the buckets that there are now."""
        self._staging = staging_for(self.buckets, self._group, self._settings)
        # In stage 3 a unit's buckets come at once, and a GPU shouldn't wait to download them.
        per_unit = Counter(bucket.layout.unit for bucket in self.buckets)
        is_bursty = self._allocator.copier is not None and self._stage == 3
        burst = max(per_unit.values(), default=0) if is_bursty else 0
        self.tiler = Tiler(self._allocator, Place.DEVICE, behind=burst)
        # Nor should a rank wait for the slow link before it has gone on to the next unit.
        window = max([2, *(per_unit.values() if self._stage == 3 else ())])
        self._averager = Averager(self._replicate, self._settings.reduction_dtype, window)
        counts = [len(self._staging.pieces[bucket]) for bucket in self.buckets]
        self._squares = torch.zeros(sum(counts), dtype=torch.float64, device=self._group.device)
        earlier = self._squares_of
        self._squares_of = dict(zip(self.buckets, self._squares.split(counts), strict=False))
        for bucket, squares in earlier.items():
            self._squares_of[bucket][0] = squares.sum()

    def _own_slices(self, bucket: Bucket) -> Iterator[Tensor]:
        """Just one, which is valid until the loop ends."""
        for tile in self.tiler.whole(bucket.shard, [GRAD], []):
            grad = tile.tensors[GRAD]
            yield bucket.shard.own_slice(grad) if self._stage == 0 else grad

    def _take_gradients(self, bucket: Bucket) -> list[Tensor | None]:
        grads: list[Tensor | None] = [None] * len(bucket.parameters)
        with ignoring_subclasses():
            # Between passes, `.grad` has what the script is shown.
            for position, parameter in enumerate(bucket.parameters):
                if self.incoming_factor is not None and (grad := parameter.grad) is not None:
                    parameter.grad = None
                    grad = grad.to_dense() if grad.is_sparse else grad
                    factor = self.incoming_factor
                    grads[position] = grad if factor == 1 else grad.detach().float() * factor
        self.used[bucket.indices] |= [grad is not None for grad in grads]
        earlier = self._set_aside.pop(bucket, None)
        return grads if earlier is None else list(map(_sum_of, earlier, grads))

    def _pack(self, bucket: Bucket) -> Iterator[Tensor]:
        """Each piece is packed when it is asked for, as there is room for only a few."""
        pieces = self._staging.pieces[bucket]
        grads: Sequence[Tensor | None]
        if self.contents[bucket] is Contents.LOCAL:
            self.accumulate_locally(bucket)
            grads = self._wholes[bucket].views
        else:
            grads = self._take_gradients(bucket)
        if len(pieces) > 1:
            grads = [None if grad is None else grad.contiguous() for grad in grads]
        for piece in pieces:
            flat = self._staging.pack(bucket, piece, grads)
            if piece is pieces[-1]:
                del grads  # Autograd's tensors go before the reduction allocates anything.
            yield flat

    def _add_up(
        self,
        bucket: Bucket,
        number: int,
        piece: range,
        again: bool,
        scale: float,
        sources: Sequence[Tensor],
    ) -> None:
        add_up = partial(
            ops.reduce,
            sources,
            scale=scale,
            accumulate=again,
            squares=self._squares_of[bucket][number : number + 1],
        )
        if self._stage < 2:
            add_up(bucket.shard.own_slice(self._wholes[bucket].flat)[piece.start : piece.stop])
            return
        for tile in self.tiler.whole(bucket.shard, [GRAD] if again else [], [GRAD], piece):
            add_up(tile.tensors[GRAD])

    def _sequel_to_reduction(self, bucket: Bucket) -> Callable[[], None] | None:
        """The collective to start once the reduction that is beginning has finished."""
        if self._stage == 0:
            return partial(self._start_all_gather, bucket)
        has_replicas = self._replicate.size > 1
        if has_replicas and self._averaging.note_reduction(bucket, may_be_last=self.expects_update):
            if self._group.device.type == "cpu":
                self._staging.finish()  # The earlier ones are done by now, and the link is idle.
            self._being_averaged.add(bucket)
            return partial(self._start_averaging, bucket)
        return None

    def _start_averaging(self, bucket: Bucket) -> None:
        for number, piece in enumerate(self._staging.pieces[bucket]):
            squares = self._squares_of[bucket][number : number + 1]
            for tile in self.tiler.whole(bucket.shard, [GRAD], [], piece):
                values = tile.tensors[GRAD]
                then = partial(ops.sum_of_squares, [values], squares)
                if tile.streamed or len(values) % self._replicate.size:
                    values = self._averager.padded_copy(values)
                    then = partial(self._store_mean, bucket, piece, values, squares)
            self._averager.start(bucket.label, values, then)

    def _store_mean(self, bucket: Bucket, piece: range, mean: Tensor, squares: Tensor) -> None:
        for tile in self.tiler.whole(bucket.shard, [], [GRAD], piece):
            ops.reduce([mean[: len(piece)]], tile.tensors[GRAD], squares=squares)

    def _start_all_gather(self, bucket: Bucket) -> None:
        """In stage 0 every rank updates everything, so it needs the others' slices too."""
        whole = self._wholes[bucket].flat
        self._all_gathers.append(self._group.start_all_gather(whole, bucket.shard.own_slice(whole)))


def _sum_of(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first.float() + second
