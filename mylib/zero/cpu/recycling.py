"""Passing a released bucket's memory on to the next that is gathered.

A GPU's allocator does that by itself. glibc cuts small pieces out of each freed buffer and then
takes a new one for the next, so that a CPU rank's heap would grow to the size of the whole model.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from mylib.ops import encoded_bytes
from mylib.torch_versions import swap_memory
from mylib.zero.cpu import host_memory
from mylib.zero.plan.layout import BucketLayout, Form
from mylib.zero.plan.units import ROOT

_BYTES_BETWEEN_TRIMS = 64 << 20


class Recycler:
    """It owns spare memory, up to the size of the largest unit, for as long as the buckets live.

    It swaps memory in and out of a bucket's storage, as autograd's saved views point to that
    storage. With `frugal`, it also has glibc give back what the model's temporaries have left.
    """

    def __init__(self, layouts: Sequence[BucketLayout], device: torch.device, frugal: bool) -> None:
        self._frugal = frugal and device.type == "cpu"
        self._emptied = 0
        blocks: Counter[int] = Counter()
        for layout in layouts:
            in_transit = encoded_bytes(layout.numel) if layout.form is Form.ENCODED else 0
            nbytes = layout.numel * layout.dtype.itemsize + in_transit
            blocks[layout.unit] += (layout.unit != ROOT) * nbytes
        self._room = max(blocks.values(), default=0) if device.type == "cpu" else 0
        self._spares: list[UntypedStorage] = []

    def empty(self, whole: Tensor) -> bool:
        """Says whether it could. torch fixes the size of a storage that NumPy has once used."""
        storage = whole.untyped_storage()
        if swap_memory is not None and 0 < storage.nbytes() <= self._room:
            self._spares.append(UntypedStorage())
            swap_memory(storage, self._spares[-1])
            while sum(spare.nbytes() for spare in self._spares) > self._room:
                del self._spares[0]
        else:
            try:
                storage.resize_(0)
            except RuntimeError:
                return False
        self._emptied += whole.nbytes
        if self._frugal and self._emptied >= _BYTES_BETWEEN_TRIMS:
            self._emptied = 0
            host_memory.return_freed_memory()
        return True

    def refill(self, whole: Tensor) -> None:
        storage = whole.untyped_storage()
        for index, spare in enumerate(self._spares):
            if swap_memory is not None and spare.nbytes() == whole.nbytes:
                swap_memory(storage, self._spares.pop(index))
                return
        storage.resize_(whole.nbytes)
        host_memory.prefer_huge_pages(whole)
