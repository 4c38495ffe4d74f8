"""Reads any run of any tensor from a save, however the ranks that wrote it had cut it."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mylib.checkpoint import files, values
from mylib.checkpoint.folder import MANIFEST, Save, blaming, check_sizes, manifest_of
from mylib.checkpoint.manifest import VALUE, Damaged, Extent, Piece, StoredTensor
from mylib.checkpoint.writer import memory_of


class Reader:
    """Every byte that it hands over has passed its checksum. It holds one piece for each key."""

    def __init__(self, save: Save) -> None:
        self.save = save
        self.manifest = manifest_of(save)
        self.tensors = self.manifest.contents.tensors
        self._source = files.Source(save.path)
        self._held: dict[str, tuple[Piece, Tensor]] = {}
        # Before anything is allocated on the manifest's word.
        check_sizes(save)

    def close(self) -> None:
        self._source.close()
        self._held.clear()

    def fill(self, key: str, name: str, start: int, run: Tensor) -> None:
        """Fills a flat tensor, of any dtype and on any device, from element `start` on."""
        stored = self.tensors[key][name]
        in_place = run.is_cpu and run.stride(0) == 1 and run.dtype == self.dtype_of(stored)
        reached, end = start, start + len(run)
        index = bisect_right(stored.pieces, start, key=lambda piece: piece.start) - 1
        while reached < end:
            piece = stored.pieces[index]
            stop = min(end, piece.start + piece.length)
            part = run[reached - start : stop - start]
            if in_place and len(part) == piece.length:
                self._read(piece, part)
            else:
                whole = self._hold(key, stored, piece)
                part.copy_(whole[reached - piece.start : stop - piece.start])
            reached, index = stop, index + 1

    def tensor(self, key: str, name: str) -> Tensor:
        stored = self.tensors[key][name]
        flat = torch.empty(stored.numel, dtype=self.dtype_of(stored), device="cpu")
        self.fill(key, name, 0, flat)
        return flat.view(stored.shape)

    def runs(self, key: str, name: str) -> Iterator[Tensor]:
        """A tensor's elements in order, a few megabytes at a time."""
        stored = self.tensors[key][name]
        return (self._hold(key, stored, piece) for piece in stored.pieces)

    def has_value(self, name: str) -> bool:
        return f"{name}.0" in self.tensors.get(VALUE, ())

    def value(self, name: str) -> Any:
        with blaming(self.save, MANIFEST):
            return values.decode(lambda index: self.tensor(VALUE, f"{name}.{index}"))

    def dtype_of(self, stored: StoredTensor) -> torch.dtype:
        with blaming(self.save, MANIFEST):
            if not hasattr(torch, stored.dtype):
                raise Damaged(f"lists a tensor of {stored.dtype}, which this torch doesn't have")
        dtype: torch.dtype = getattr(torch, stored.dtype)
        return dtype

    def _hold(self, key: str, stored: StoredTensor, piece: Piece) -> Tensor:
        if key not in self._held or self._held[key][0] is not piece:
            whole = torch.empty(piece.length, dtype=self.dtype_of(stored), device="cpu")
            self._read(piece, whole)
            self._held[key] = piece, whole
        return self._held[key][1]

    def _read(self, piece: Piece, into: Tensor) -> None:
        extent = Extent(piece.file, piece.offset, into.nbytes, piece.checksum)
        with blaming(self.save, piece.file):
            self._source.read(extent, memory_of(into))
