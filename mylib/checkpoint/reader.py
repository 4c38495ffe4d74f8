"""Reads any run of any tensor from a save, however the ranks that wrote it had cut it."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.checkpoint import encodings, files, values
from mylib.checkpoint.deepspeed.layout import ViewPiece
from mylib.checkpoint.deepspeed.objects import revive, tensor_of
from mylib.checkpoint.folder import MANIFEST, DeepSpeedSave, Save, blaming, layout_of, manifest_of
from mylib.checkpoint.manifest import (
    BLOCK,
    EXTRA_STATE,
    VALUE,
    Contents,
    Damaged,
    Extent,
    Piece,
    StoredTensor,
)
from mylib.checkpoint.verifying import check_sizes, part_of
from mylib.checkpoint.writer import memory_of
from mylib.errors import CheckpointError


class Reader:
    """Every byte that it hands over has passed its checksum. It holds one piece for each key."""

    def __init__(self, save: Save, rank: int = 0, ranks: int = 1) -> None:
        """Of several ranks that open a save together, each may check only its share of it."""
        self.save = save
        self.manifest = manifest_of(save)
        self.tensors = self.manifest.contents.tensors
        self._source = files.Source(save.path)
        self._held: dict[str, tuple[Piece, Tensor]] = {}
        self._parts: dict[int, Contents] = {}  # In version 3, the indexes that have been read.
        # Before anything is allocated on the manifest's word.
        check_sizes(save, rank, ranks)

    def close(self) -> None:
        self._source.close()
        self._held.clear()
        self._parts.clear()

    def fill(self, key: str, name: str, start: int, run: Tensor) -> None:
        """Fills a flat tensor, of any dtype and on any device, from element `start` on."""
        stored = self.tensors[key][name]
        in_place = run.is_cpu and run.stride(0) == 1 and run.dtype == self.dtype_of(stored)
        for piece, low, high in self._pieces_with(key, name, start, start + len(run)):
            part = run[low - start : high - start]
            if in_place and not stored.encoding and len(part) == piece.length:
                self._read(piece, part)
            else:
                part.copy_(self._hold(key, stored, piece)[low - piece.start : high - piece.start])

    def fill_blocks(
        self, key: str, name: str, start: int, blocks: Tensor, curve: ops.Curve
    ) -> None:
        """As `fill`, for blocks of the codec. Those that were saved as such come back exactly."""
        stored, size = self.tensors[key][name], ops.encoded_bytes
        numel = len(blocks) // size(BLOCK) * BLOCK
        stop = min(start + numel, stored.numel)
        if stored.encoding != encodings.name_of(curve):
            run = torch.zeros(numel, dtype=torch.float32, device=blocks.device)
            self.fill(key, name, start, run[: stop - start])
            ops.encode(run, blocks, curve)
            return
        for piece, low, high in self._pieces_with(key, name, start, stop):
            saved = self._blocks(stored, piece)[size(low - piece.start) : size(high - piece.start)]
            blocks[size(low - start) : size(high - start)] = saved

    def tensor(self, key: str, name: str) -> Tensor:
        stored = self.tensors[key][name]
        flat = torch.empty(stored.numel, dtype=self.dtype_of(stored), device="cpu")
        self.fill(key, name, 0, flat)
        return flat.view(stored.shape)

    def runs(self, key: str, name: str) -> Iterator[Tensor]:
        """A tensor's elements in order, a few megabytes at a time."""
        stored = self.tensors[key][name]
        pieces = self._pieces_with(key, name, 0, stored.numel)
        return (self._hold(key, stored, piece) for piece, _, _ in pieces)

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

    def _pieces_with(
        self, key: str, name: str, start: int, stop: int
    ) -> Iterator[tuple[Piece, int, int]]:
        stored = self.tensors[key][name]
        if stored.slicing is None:
            yield from _overlaps(stored, start, stop)
            return
        for rank in stored.slicing.ranks_with(start, stop):
            if rank not in self._parts:
                self._parts[rank] = part_of(self.save, rank)
            theirs, elements = self._parts[rank].tensors[key][name], stored.elements_on(rank)
            yield from _overlaps(theirs, max(start, elements.start), min(stop, elements.stop))

    def _hold(self, key: str, stored: StoredTensor, piece: Piece) -> Tensor:
        if key not in self._held or self._held[key][0] is not piece:
            dtype = self.dtype_of(stored)
            if stored.encoding:
                whole = encodings.decoded(self._blocks(stored, piece), stored.encoding, dtype)
            else:
                whole = torch.empty(piece.length, dtype=dtype, device="cpu")
                self._read(piece, whole)
            self._held[key] = piece, whole[: piece.length]
        return self._held[key][1]

    def _blocks(self, stored: StoredTensor, piece: Piece) -> Tensor:
        blocks = torch.empty(stored.nbytes_of(piece.length), dtype=torch.uint8, device="cpu")
        self._read(piece, blocks)
        return blocks

    def _read(self, piece: Piece, into: Tensor) -> None:
        extent = Extent(piece.file, piece.offset, into.nbytes, piece.checksum)
        with blaming(self.save, piece.file):
            self._source.read(extent, memory_of(into))


class DeepSpeedReader(Reader):
    """DeepSpeed's checksums cover whole buffers, so check those before reading from it.

    Its `values` are for the caller to fill in, as most depend on the engine that loads them.
    """

    def __init__(self, save: DeepSpeedSave) -> None:
        super().__init__(save)
        self.layout = layout_of(save)
        self.values: dict[str, Any] = {}
        self.unloaded: list[str] = []  # The place and class of each object that was left out.
        self.values[EXTRA_STATE] = self.revive(self.layout.extra_state, "the model's extra state")
        if self.unloaded:
            raise CheckpointError(
                f"{save.path} can't be loaded without running code that it names, for "
                f"{', '.join(self.unloaded)}. If you trust it, get its weights with DeepSpeed."
            )

    def revive(self, value: Any, label: str) -> Any:
        with blaming(self.save, ""):
            revived, unloaded = revive(value, label)
        self.unloaded += unloaded
        return revived

    def has_value(self, name: str) -> bool:
        return name in self.values

    def value(self, name: str) -> Any:
        return self.values[name]

    def _read(self, piece: Piece, into: Tensor) -> None:
        assert isinstance(piece, ViewPiece)
        view, start, length = piece.run
        with blaming(self.save, piece.file):
            if view.is_contiguous:
                self._source.read_into(memory_of(into), piece.file, piece.offset)
            else:
                into.copy_(tensor_of(view).reshape(-1)[start : start + length])


def reader_for(save: Save, rank: int, ranks: int) -> Reader:
    return DeepSpeedReader(save) if isinstance(save, DeepSpeedSave) else Reader(save, rank, ranks)


def _overlaps(stored: StoredTensor, start: int, stop: int) -> Iterator[tuple[Piece, int, int]]:
    """The pieces that have these elements, each with the range of them that it has."""
    index = bisect_right(stored.pieces, start, key=lambda piece: piece.start) - 1
    while start < stop:
        piece = stored.pieces[index]
        end = min(stop, piece.start + piece.length)
        yield piece, start, end
        start, index = end, index + 1
