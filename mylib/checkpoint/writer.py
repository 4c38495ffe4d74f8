"""One rank's files. Tensors are copied into buffers, and each full buffer becomes a file.

The copy lets a caller reuse a tensor at once, wherever it lives, while threads keep the disk busy.
A background save is the same thing with enough buffers that the caller never waits for one.
"""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mylib.checkpoint import files, parts, values
from mylib.checkpoint.folder import data_file
from mylib.checkpoint.manifest import (
    BLOCK,
    VALUE,
    Contents,
    Piece,
    Slicing,
    StoredFile,
    StoredTensor,
    checksum,
)
from mylib.errors import CheckpointError
from mylib.ops.swap import aligned_empty

PIECE_BYTES = 4 << 20
_THREADS = 2
_FILES_PER_RANK, _FEWEST_FILES_PER_RANK, _FILES_IN_ALL = 128, 8, 1 << 15
_SMALLEST_FILE, _LARGEST_FILE = 16 << 20, 512 << 20
# A sync holds up a disk's other writes, so files are synced in batches. The bound keeps few open,
# and little waiting on the local disk from which a cloud mount uploads.
_UNSYNCED_BYTES = 1 << 30


def file_bytes_for(rank_bytes: int, ranks: int = 1) -> int:
    """Few enough files for an object store, and buffers that are small beside the state."""
    count = max(min(_FILES_PER_RANK, _FILES_IN_ALL // ranks), _FEWEST_FILES_PER_RANK)
    return min(max(rank_bytes // count, _SMALLEST_FILE), _LARGEST_FILE)


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a flat, contiguous CPU tensor, with no copy."""
    return tensor.view(torch.uint8).numpy().data


class _Staged(NamedTuple):
    entry: files.Entry
    stored: StoredTensor
    piece: Piece


class Writer:
    """Uses three buffers of `file_bytes`, or as many as fit in `memory_bytes` if the disk lags."""

    def __init__(
        self,
        folder: Path,
        rank: int,
        file_bytes: int,
        memory_bytes: int = 0,
        *,
        has_index: bool = False,
    ) -> None:
        self._has_index = has_index
        self._index: bytes | None = None
        self._folder, self._rank, self._file_bytes = folder, rank, file_bytes
        self._most_buffers = max(_THREADS + 1, memory_bytes // file_bytes)
        self._files: dict[str, StoredFile] = {}
        self._tensors: dict[str, dict[str, StoredTensor]] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "mylib-save")
        self._writes: list[Future[FileIO]] = []
        self._syncs: list[Future[None]] = []  # Of the first writes, in the same order.
        self._lent: deque[tuple[Future[FileIO], Tensor]] = deque()
        self._buffer: Tensor | None = None
        self._used = 0
        # Where a piece lies in its file isn't known until the header that lists it is.
        self._staged: list[_Staged] = []

    def add(self, key: str, name: str, tensor: Tensor) -> None:
        if not values.is_storable(tensor):
            raise CheckpointError(
                f"The {key} {name!r} can't be saved: it is a {tensor.dtype} tensor with layout "
                f"{tensor.layout} on {tensor.device}, and a checkpoint holds dense numbers."
            )
        self.add_run(key, name, tuple(tensor.shape), 0, tensor.detach().reshape(-1))

    def add_value(self, name: str, encoded: list[Tensor]) -> None:
        for index, tensor in enumerate(encoded):
            self.add(VALUE, f"{name}.{index}", tensor)

    def add_run(
        self,
        key: str,
        name: str,
        shape: tuple[int, ...],
        start: int,
        run: Tensor,
        slicing: Slicing | None = None,
    ) -> None:
        """Adds the elements from `start` on of a flattened tensor. Other calls add the rest.

        `slicing` says on which ranks they do. Without it, an index takes this rank to have all.
        """
        stored = self._stored(key, name, shape, run.dtype, slicing)
        most = min(PIECE_BYTES, self._file_bytes) // stored.itemsize
        for skip in range(0, len(run), most):
            part = run[skip : skip + most]
            self._stage(f"{key}/{name}", stored, start + skip, len(part), part)

    def add_blocks(
        self,
        key: str,
        name: str,
        shape: tuple[int, ...],
        start: int,
        blocks: Tensor,
        encoding: str,
        dtype: torch.dtype,
        slicing: Slicing | None = None,
    ) -> None:
        """As `add_run`, for elements that are encoded, and that decode to `dtype`."""
        stored = self._stored(key, name, shape, dtype, slicing, encoding)
        rows = blocks.view(-1, stored.nbytes_of(BLOCK))
        for part in rows.split(min(PIECE_BYTES, self._file_bytes) // rows.shape[1]):
            length = min(len(part) * BLOCK, stored.numel - start)
            self._stage(f"{key}/{name}", stored, start, length, part.view(-1))
            start += length

    def finish(self) -> Contents | parts.Report:
        """Starts the last write. What rank 0 needs to know is final, but not yet on the disk."""
        self._start_write()
        self._start_syncs()
        contents = Contents(files=self._files, tensors=self._tensors)
        if not self._has_index:
            return contents
        self._index, report = parts.make_index(contents, self._rank)
        return report

    def wait(self) -> None:
        """Raises the first error of a write. No thread touches the folder afterwards."""
        try:
            for sync in self._syncs:
                sync.result()
            if self._index is not None:  # Last, so that whoever sees it can see the data too.
                files.write(self._folder / parts.index_file(self._rank), [self._index])
        finally:
            self.abandon()

    def abandon(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for write in self._writes:
            if not write.cancelled() and not write.exception():
                with suppress(OSError):
                    write.result().close()
        self._lent.clear()
        self._buffer = None

    def _stored(
        self,
        key: str,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        slicing: Slicing | None,
        encoding: str | None = None,
    ) -> StoredTensor:
        named = self._tensors.setdefault(key, {})
        if name not in named:
            length = max(math.prod(shape), 1)
            slicing = slicing or Slicing(self._rank * length, length)
            named[name] = StoredTensor(
                dtype=values.dtype_name(dtype),
                shape=shape,
                pieces=[],
                encoding=encoding,
                slicing=slicing if self._has_index else None,
            )
        return named[name]

    def _stage(
        self, label: str, stored: StoredTensor, start: int, length: int, run: Tensor
    ) -> None:
        if self._used + run.nbytes > self._file_bytes:
            self._start_write()
        memory = memory_of(self._copy(run))
        entry = files.Entry(
            f"{label}@{start}", values.dtype_name(run.dtype), (len(run),), run.nbytes
        )
        piece = Piece(start, length, "", self._used, checksum(memory))
        self._staged.append(_Staged(entry, stored, piece))
        self._used += run.nbytes

    def _copy(self, run: Tensor) -> Tensor:
        if self._buffer is None:
            self._buffer = self._free_buffer()
        place = self._buffer[self._used : self._used + run.nbytes]
        return place.copy_(dense(run).view(torch.uint8))

    def _free_buffer(self) -> Tensor:
        if self._lent and (len(self._lent) >= self._most_buffers or self._lent[0][0].done()):
            write, buffer = self._lent.popleft()
            write.result()
            return buffer
        return aligned_empty(self._file_bytes)

    def _start_write(self) -> None:
        if self._buffer is None:
            return
        name = data_file(self._rank, len(self._files))
        header = files.safetensors_header(each.entry for each in self._staged)
        for _, stored, piece in self._staged:
            stored.pieces.append(piece._replace(file=name, offset=len(header) + piece.offset))
        self._files[name] = StoredFile(
            nbytes=len(header) + self._used,
            header_bytes=len(header),
            header_checksum=checksum(header),
        )
        chunks = [files.on_a_page(header), memory_of(self._buffer[: self._used])]
        write = self._threads.submit(files.start, self._folder / name, chunks, direct=True)
        self._writes.append(write)
        self._lent.append((write, self._buffer))
        self._buffer, self._used, self._staged = None, 0, []
        if (len(self._writes) - len(self._syncs)) * self._file_bytes >= _UNSYNCED_BYTES:
            self._start_syncs()

    def _start_syncs(self) -> None:
        # The threads take work in order, so the write that a sync waits for has begun.
        self._syncs += [
            self._threads.submit(lambda write: files.finish(write.result()), write)
            for write in self._writes[len(self._syncs) :]
        ]


def dense(run: Tensor) -> Tensor:
    """With its values, and nothing else, in its bytes. `contiguous` lets one element be strided."""
    run = run.detach().resolve_conj().resolve_neg()
    return run if run.stride(0) == 1 else run.clone(memory_format=torch.contiguous_format)
