"""Flat arrays that live on the device, on the host or on disk, behind one way to read and write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from mylib.comm import Work
from mylib.ops.swap import ALIGNMENT, SwapFile
from mylib.zero.cpu import host_memory
from mylib.zero.plan.settings import Place, Placement
from mylib.zero.storage import copier as copiers
from mylib.zero.storage.copier import Copier


class Array(Protocol):
    """`side` is where the other tensor is: the device or the host."""

    @property
    def dtype(self) -> torch.dtype: ...

    def view(self, side: Place) -> Tensor | None:
        """The array itself, if it is in that side's memory."""

    def start_read(self, start: int, target: Tensor, side: Place) -> Work: ...

    def start_write(self, start: int, source: Tensor, side: Place) -> Work: ...


@dataclass(eq=False)
class MemoryArray:
    tensor: Tensor
    place: Place
    copier: Copier | None
    # Set while `offload_states` has it on the host. Any use first brings it back to its place.
    reload: Callable[[], None] | None = field(default=None, init=False)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def view(self, side: Place) -> Tensor | None:
        return self.in_place() if self.copier is None or side is self.place else None

    def start_read(self, start: int, target: Tensor, side: Place) -> Work:
        assert self.copier is not None
        run = self.in_place()[start : start + len(target)]
        if side is Place.HOST:
            return self.copier.start_download(target, run, host_waits=True)
        # Whatever writes this array on the host waits for the device first.
        return self.copier.start_upload(target, run, host_waits=False)

    def start_write(self, start: int, source: Tensor, side: Place) -> Work:
        assert self.copier is not None
        run = self.in_place()[start : start + len(source)]
        if side is Place.HOST:
            return self.copier.start_upload(run, source, host_waits=True)
        # Whatever reads this array on the host waits for the device first.
        return self.copier.start_download(run, source, host_waits=False)

    def in_place(self) -> Tensor:
        if self.reload is not None:
            self.reload()
        return self.tensor


@dataclass(frozen=True, eq=False)
class DiskArray:
    file: SwapFile
    offset: int
    dtype: torch.dtype
    copier: Copier | None

    def view(self, side: Place) -> None:
        return None

    def start_read(self, start: int, target: Tensor, side: Place) -> Work:
        position, copier = self.offset + start * self.dtype.itemsize, self.copier
        if copier is None or side is Place.HOST:
            return self.file.start_read(target, position)
        [bounce] = copier.pinned([(len(target), self.dtype)])
        return TwoHopTransfer(
            self.file.start_read(bounce, position),
            lambda: copier.start_upload(target, bounce, host_waits=True),
        )

    def start_write(self, start: int, source: Tensor, side: Place) -> Work:
        position = self.offset + start * self.dtype.itemsize
        if self.copier is None or side is Place.HOST:
            return self.file.start_write(source, position)
        [bounce] = self.copier.pinned([(len(source), self.dtype)])
        return TwoHopTransfer(
            self.copier.start_download(bounce, source, host_waits=True),
            lambda: self.file.start_write(bounce, position),
        )


class TwoHopTransfer:
    """A transfer between a GPU and the disk, in two hops through a pinned buffer."""

    def __init__(self, first: Work, start_second: Callable[[], Work]) -> None:
        self._first, self._start_second = first, start_second
        self._second: Work | None = None

    def start_second_hop(self) -> Work:
        """Starts the second hop, if that hasn't been done, without waiting for its end."""
        if self._second is None:
            self._first.wait()  # The second hop sends what the first brings.
            self._second = self._start_second()
        return self._second

    def wait(self) -> None:
        self.start_second_hop().wait()


class Allocator:
    """Makes zeroed arrays for one device. On a GPU it owns the streams that copy them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copier = copiers.copier_for(device)

    def on_device(self, tensor: Tensor) -> MemoryArray:
        return MemoryArray(tensor, Place.DEVICE, self.copier)

    def is_on_device(self, placement: Placement) -> bool:
        return placement.place is Place.DEVICE or (
            placement.place is Place.HOST and not self.copier
        )

    def arrays(
        self, shapes: Sequence[tuple[int, torch.dtype]], placement: Placement, *, copied: bool
    ) -> list[Array]:
        """`copied` says that they cross to or from the device on each step."""
        if not shapes:
            return []
        if placement.place is Place.DISK:
            assert placement.folder is not None
            pages = (-(-numel * dtype.itemsize // ALIGNMENT) for numel, dtype in shapes)
            offsets = [ALIGNMENT * page for page in accumulate(pages, initial=0)]
            file = SwapFile(
                placement.folder,
                offsets.pop(),
                threads=placement.threads,
                block_bytes=placement.block_bytes,
            )
            return [
                DiskArray(file, offset, dtype, self.copier)
                for offset, (_, dtype) in zip(offsets, shapes, strict=True)
            ]
        tensors = self._zeros(shapes, placement.place, pin=copied and placement.pin)
        return [MemoryArray(tensor, placement.place, self.copier) for tensor in tensors]

    def on_host(self, shapes: Sequence[tuple[int, torch.dtype]], *, pin: bool) -> list[Tensor]:
        return self._zeros(shapes, Place.HOST, pin=pin)

    def buffer(self, nbytes: int, side: Place) -> Tensor:
        return self._zeros([(nbytes, torch.uint8)], side, pin=True)[0]

    def _zeros(
        self, shapes: Sequence[tuple[int, torch.dtype]], place: Place, *, pin: bool
    ) -> list[Tensor]:
        if self.copier is not None and place is Place.DEVICE:
            return [torch.zeros(numel, dtype=dtype, device=self.device) for numel, dtype in shapes]
        if self.copier is not None and pin:
            return self.copier.pinned(shapes)
        return host_memory.zeros(shapes)
