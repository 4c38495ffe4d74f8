"""A data loader that deals a dataset out to the ranks and can resume in the middle of an epoch."""

import random
from collections.abc import Callable, Iterator, Mapping
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from mylib.errors import CheckpointError, MylibError
from mylib.zero.markers import map_tensors

Collate = Callable[[list[Any]], Any]


class ShardedLoader:
    """Yields this rank's micro-batches, one epoch for each loop over it.

    An epoch is one order of the samples, which all ranks share: that of torch's
    `DistributedSampler`, or a stream's own. Ranks take its samples in turn, and a few are repeated
    at the end so that all get as many. A position counts samples along that order, so it means the
    same to any number of ranks and any batch size.

    A new loop starts the present epoch again, from where `load_state_dict` put it if it did.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        collate_fn: Collate | None = None,
        drop_last: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        num_workers: int = 0,
        pin_memory: bool = False,
    ) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.rank = rank
        self.world_size = world_size
        self.collate_fn: Collate = collate_fn or default_collate
        self.drop_last = drop_last
        self.shuffle = shuffle
        self.seed = seed
        self.num_workers = num_workers
        self.pin_memory = pin_memory
        self.epoch = 0
        self._start = self._position = 0
        self._streams = _is_stream(dataset)
        if not self._streams and len(self) == 0:
            raise MylibError(
                f"The dataset's {len(dataset)} samples don't make one batch of {batch_size} on "
                f"each of {world_size} rank(s). Give more data, or turn off dataloader_drop_last."
            )

    def __len__(self) -> int:
        """Micro-batches in a whole epoch. A TypeError for a stream of unknown length."""
        whole, rest = divmod(-(-len(self.dataset) // self.world_size), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        epoch, position = self.epoch, self._start
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        batches = self._streamed(position) if self._streams else self._indexed(position)
        for batch, is_last in batches:
            # Moved before the batch is used, as that is when a checkpoint is taken.
            position += self.batch_size * self.world_size
            self._position = position
            if is_last:
                self.set_epoch(epoch + 1)
            yield batch
        self.set_epoch(epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order. Epochs advance by themselves; naming the present one does nothing."""
        if epoch != self.epoch:
            self.epoch, self._start, self._position = epoch, 0, 0

    @property
    def sampler(self) -> "ShardedLoader":
        """For scripts that call `loader.sampler.set_epoch`."""
        return self

    data_sampler = sampler

    def state_dict(self) -> dict[str, int | None]:
        """The same on every rank."""
        return {
            "epoch": self.epoch,
            "position": self._position,
            "seed": self.seed,
            "samples": None if self._streams else len(self.dataset),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A position in a dataset of another length means nothing, so that starts a new epoch."""
        try:
            epoch, position, seed = (int(state[name]) for name in ("epoch", "position", "seed"))
        except (KeyError, TypeError, ValueError):
            raise CheckpointError(f"{state!r} isn't the state of a mylib data loader.") from None
        if position and state.get("samples") != self.state_dict()["samples"]:
            epoch, position = epoch + 1, 0
        self.epoch, self.seed = epoch, seed
        self._start = self._position = position

    def _indexed(self, start: int) -> Iterator[tuple[Any, bool]]:
        # Neither the order nor DataLoader's seed may be drawn from torch's global generator.
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        size = len(self.dataset)
        turns = torch.arange(-(-(size - start) // self.world_size), device="cpu")
        mine = (start + self.rank + turns * self.world_size) % size
        if self.shuffle:
            mine = torch.randperm(size, generator=generator, device="cpu")[mine]
        count = (len(mine) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size
        loader = DataLoader(
            _Batches(self, mine, count),
            batch_size=None,
            collate_fn=_unchanged,
            generator=generator,
            num_workers=self.num_workers,
            pin_memory=self.pin_memory and self.num_workers > 0,
        )
        with torch.device("cpu"):  # It draws its seed on the default device.
            batches = iter(loader)
        for number, batch in enumerate(batches, 1):
            yield map_tensors(batch, _pinned) if self.pin_memory else batch, number == count

    def _streamed(self, start: int) -> Iterator[tuple[Any, bool]]:
        """Every rank reads the whole stream and keeps its turns."""
        samples = islice(self.dataset, start, None)
        full = self.batch_size * self.world_size
        while dealt := list(islice(samples, full)):
            padded = list(islice(cycle(dealt), len(dealt) + -len(dealt) % self.world_size))
            if len(padded) == full or not self.drop_last:
                yield self.collate_fn(padded[self.rank :: self.world_size]), len(dealt) < full


class _Batches(Dataset[Any]):
    """One rank's batches for the rest of an epoch."""

    def __init__(self, loader: ShardedLoader, indices: torch.Tensor, count: int) -> None:
        self._dataset = loader.dataset
        self._collate = loader.collate_fn
        self._size = loader.batch_size
        self._seed = (loader.seed, loader.epoch)
        self._indices = indices
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Any:
        indices = self._indices[number * self._size : (number + 1) * self._size].tolist()
        if torch.utils.data.get_worker_info() is not None:
            # No checkpoint holds a worker's generators, so they follow from the batch alone.
            seed = hash((*self._seed, indices[0])) % 2**32
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
        if fetch_many := getattr(self._dataset, "__getitems__", None):
            return self._collate(fetch_many(indices))
        return self._collate([self._dataset[index] for index in indices])


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """DataLoader's own would refuse a dataset that is on the GPU."""
    return tensor.pin_memory() if tensor.is_cpu and tensor.layout is torch.strided else tensor


def _unchanged(batch: Any) -> Any:
    return batch


def _is_stream(dataset: Any) -> bool:
    if isinstance(dataset, IterableDataset):
        return True
    if isinstance(dataset, DataLoader):
        raise MylibError(
            "training_data is a DataLoader. Pass its dataset, or leave training_data out and loop "
            "over your own loader, with a DistributedSampler."
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise MylibError(
            f"training_data is a mapping with the keys {list(dataset)[:5]}. Pass one dataset, "
            "such as a single split."
        )
    if isinstance(dataset, str) or not all(hasattr(dataset, n) for n in ("__getitem__", "__len__")):
        raise MylibError(
            f"training_data is a {type(dataset).__name__}. Pass a torch Dataset or "
            "IterableDataset, or anything with a length and numbered items."
        )
    return False
