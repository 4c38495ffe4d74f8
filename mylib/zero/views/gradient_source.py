"""The reduced gradients as a `Source`: the mean over ranks, with no loss scale in it.

Clipping is why this is more than a plain source. The first norm that is asked for measures every
gradient, in one pass and one collective. Scaling only records the factor, which the update
applies as it reads the gradients. Neither waits for the device.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mylib import ops
from mylib.errors import MylibError
from mylib.optim.scaler import LossScaler
from mylib.torch_versions import edit_count
from mylib.zero.grads.gradients import Contents, Gradients
from mylib.zero.grads.reducer import Reducer
from mylib.zero.params.bucket import Bucket
from mylib.zero.storage.shard import GRAD
from mylib.zero.views.source import Change, LocalPart, ShardDirectory, Source

Factor = Tensor | float


class _Product(NamedTuple):
    key: object
    factors: tuple[Factor, Factor]  # Kept alive, as their ids are in the key.
    value: Factor


class GradientSource(Source):
    """It owns the factors and zeroings that aren't in the arrays yet, until `flush` or `forget`."""

    def __init__(
        self,
        directory: ShardDirectory,
        bucket_of: Mapping[int, Bucket],
        gradients: Gradients,
        reducer: Reducer,
        scaler: LossScaler,
    ) -> None:
        super().__init__(GRAD, directory)
        self.factors: dict[int, Factor] = {}
        self.zeroed: set[int] = set()
        self.refusal: str | None = None  # Why the gradients can't be used now, if they can't.
        self.has_graph = False  # Whether the last backward pass had create_graph.
        self.on_fully_reduced: Callable[[], None] = lambda: None
        self.bucket_of = bucket_of
        self.gradients = gradients
        self.reducer = reducer
        self.scaler = scaler
        self._edited: dict[Bucket, None] = {}  # Their sums of squares are out of date.
        self._norms: dict[float, tuple[Tensor, set[Bucket]]] = {}  # As stored, by order.
        self._last_product: _Product | None = None

    def label(self, index: int) -> str:
        return f"the gradient of '{self._directory.specs[index].name}'"

    def like(self, index: int) -> tuple[torch.Size, torch.dtype]:
        return self._directory.specs[index].shape, self._directory.specs[index].dtype

    def local_part(self, index: int) -> LocalPart:
        self._prepare_to_read(index)
        return self.local_part_as_it_is(index)

    def local_part_as_it_is(self, index: int) -> LocalPart:
        """With no collective, and so without any gradient that some rank has yet to send."""
        self._make_real(index)
        local_part = super().local_part(index)
        local_part.values.mul_(self.factors.get(index, 1.0) / self.scaler.scale)
        return local_part

    def edit(self, index: int, change: Change) -> None:
        self._prepare(index)
        self._make_real(index)
        factor, scale = self.factors.pop(index, 1.0), self.scaler.scale
        # In torch a gradient that no rank has is None, and the script would have passed over it.
        for run, where in self._runs(index, write=True) if self.gradients.used[index] else ():
            values = run.float().mul_(factor / scale)
            change(values, where)
            run.copy_(values.mul_(scale))
        self._note_edit(index)

    def scale(self, index: int, factor: Factor) -> None:
        if index not in self.zeroed:
            self.factors[index] = self._product(self.factors.get(index, 1.0), factor)

    def zero(self, index: int) -> None:
        self.zeroed.add(index)

    def norms(self, indices: Sequence[int], order: float) -> list[Tensor]:
        self._prepare_to_read(indices[0])
        for index in self.zeroed.intersection(indices):
            self._make_real(index)
        stored = self._measure(order, {self.bucket_of[index] for index in indices})
        scale = self.scaler.scale
        if len(indices) == 1:
            norms = {indices[0]: (stored[indices[0]] / scale).float()}
        else:
            norms = dict(enumerate((stored / scale).float().unbind()))
        for index in self.factors.keys() & indices if self.factors else ():
            norms[index] = (norms[index] * self.factors[index]).abs().float()
        return [norms[index] for index in indices]

    def common_factor(self, indices: Sequence[int]) -> Factor:
        """What the update must multiply these by. Factors that differ are applied here."""
        factors = [self.factors.get(index, 1.0) for index in indices] if self.factors else []
        if len({id(each) if isinstance(each, Tensor) else each for each in factors}) > 1:
            self.edits.add(factors)
            self.flush()
            factors = []
        while self._edited:
            bucket, _ = self._edited.popitem()
            if self.gradients.contents[bucket] is Contents.REDUCED:
                self.gradients.recompute_norm(bucket)
        return factors[0] if factors else 1.0

    def flush(self) -> None:
        """Put the factors into the arrays."""
        for index in list(self.factors):
            self.edit(index, lambda _values, _where: None)

    def erase(self, index: int) -> None:
        """Set a gradient to zero, in a bucket that keeps others."""
        self.gradients.withdraw(self.bucket_of[index], index)
        self._prepare(index)
        self.zeroed.add(index)
        self._make_real(index)

    def forget(self, indices: Iterable[int]) -> None:
        """Call when these gradients are dropped, or with none, when any have been added to."""
        for index in indices if self.factors or self.zeroed else ():
            self.factors.pop(index, None)
            self.zeroed.discard(index)
        self._norms.clear()

    def _prepare(self, index: int) -> None:
        if self.refusal is not None:
            raise MylibError(f"The script used {self.label(index)}. {self.refusal}")
        if not self.reducer.is_fully_reduced:
            self.reducer.finish_across_ranks("the first use of .grad after a backward pass")
            self.on_fully_reduced()
        self.gradients.average_replicas()

    def _prepare_to_read(self, index: int) -> None:
        if self.has_graph and torch.is_grad_enabled():
            raise MylibError(
                f"After backward(create_graph=True), {self.label(index)} is sharded and has no "
                "graph. To differentiate it, take it from torch.autograd.grad(create_graph=True). "
                "To read it, do so under torch.no_grad()."
            )
        self._prepare(index)

    def _make_real(self, index: int) -> None:
        """Have the array hold this gradient, even if it is zero."""
        self.gradients.fill_if_empty(self.bucket_of[index])
        if index in self.zeroed:
            self.zeroed.remove(index)
            self.factors.pop(index, None)
            for run, _ in self._runs(index, write=True):
                run.zero_()
            self._note_edit(index)

    def _note_edit(self, index: int) -> None:
        self._edited[self.bucket_of[index]] = None
        for _, measured in self._norms.values():
            measured.discard(self.bucket_of[index])

    def _product(self, old: Factor, factor: Factor) -> Factor:
        """The very same object for each gradient of one clipping, which shows that they agree."""
        if not isinstance(factor, Tensor) and not isinstance(old, Tensor):
            return old * factor
        key = _identity(old), _identity(factor)
        if self._last_product is None or self._last_product.key != key:
            own = factor
            if isinstance(factor, Tensor):
                own = factor.detach().to(self.group.device, torch.float64, non_blocking=True)
            self._last_product = _Product(key, (old, factor), old * own)
        return self._last_product.value

    def _measure(self, order: float, needed: set[Bucket]) -> Tensor:
        """Each parameter's norm as it is stored, which is up to date for the `needed` buckets."""
        device, count = self.group.device, len(self._directory.specs)
        if order not in self._norms:
            self._norms[order] = torch.zeros(count, dtype=torch.float64, device=device), set()
        norms, measured = self._norms[order]
        if needed <= measured:
            return norms
        buckets = [each for each in self.gradients.buckets if each not in measured]
        rows = [index for bucket in buckets for index in bucket.indices]
        parts: list[Tensor] = []
        places: list[int] = []
        for bucket in buckets:
            if self.gradients.contents[bucket] is Contents.REDUCED:
                places += bucket.shard.segments
                for tile in self._directory.tiler.whole(bucket.shard, [GRAD], []):
                    runs = [each.of(tile.tensors[GRAD]) for each in bucket.shard.segments.values()]
                    parts.append(_norms_of(runs, order, device))
        found = torch.zeros_like(norms)
        if places:
            found.index_copy_(0, _on(device, places), torch.cat(parts))
        if not buckets[0].shard.is_whole:
            self.group.check("the norms of the gradients")
            everyones = found.new_empty(self.group.size, count)
            self.group.start_all_gather(everyones.view(-1), found).wait()
            found = torch.linalg.vector_norm(everyones, order, dim=0)
        chosen = _on(device, rows)
        measured.update(buckets)
        return norms.index_copy_(0, chosen, found.index_select(0, chosen))


def _norms_of(runs: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    if order == 2 or not runs:
        return ops.squares_of_each(runs, device).sqrt()
    return torch.stack([torch.linalg.vector_norm(run, order, dtype=torch.float64) for run in runs])


def _on(device: torch.device, indices: list[int]) -> Tensor:
    """A blocking copy would wait for a GPU."""
    return torch.tensor(indices, device="cpu").to(device, non_blocking=True)


def _identity(factor: Factor) -> object:
    """Equal for equal numbers, and for the same tensor until it is edited."""
    if not isinstance(factor, Tensor):
        return factor
    return id(factor), 0 if factor.is_inference() else edit_count(factor)
