"""The compiled kernels. A CPU and a GPU take the same arguments, and differ only in how to launch.

Each format string below lays out the struct of arguments that csrc/kernels.h gives that kernel.
"""

import struct
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from mylib.ops.batch import DTYPE_CODES, Batch, count_chunks, table_of_gradients
from mylib.ops.codec import Curve, seed_of
from mylib.ops.rules import Elementwise, Lamb, Rule


class Launcher(Protocol):
    name: str
    device: torch.device

    def upload(self, data: bytes) -> Tensor:
        """A copy of the bytes where the next kernel can read them."""

    def launch(self, kernel: str, arguments: bytes, chunks: int) -> None: ...

    def current_stream(self) -> int: ...


class Native:
    """Packs each call's arguments for a launcher. It keeps nothing between calls."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.name = launcher.name

    def update(self, rule: Elementwise, batch: Batch, step: int, grad_scale: float) -> None:
        kernel = f"compact_{rule.kernel}" if batch.is_compact else rule.kernel
        seeds = [seed_of(step)] if batch.is_compact else []
        arguments = self._table(batch) + _pack_rule(rule, step, grad_scale, *seeds)
        self.launcher.launch(kernel, arguments, batch.table.chunks)

    def encode(self, values: Tensor, blocks: Tensor, curve: Curve) -> None:
        self._convert("encode", values, blocks, curve)

    def decode(self, blocks: Tensor, values: Tensor, curve: Curve) -> None:
        self._convert("decode", values, blocks, curve)

    def lamb_moments(
        self, rule: Lamb, batch: Batch, step: int, grad_scale: float, squares: Tensor
    ) -> None:
        partials = self._doubles(2 * batch.table.chunks)
        shared = self._table(batch) + _pack_address(partials)
        arguments = shared + _pack_rule(rule, step, grad_scale)
        self.launcher.launch("lamb_moments", arguments, batch.table.chunks)
        self.launcher.launch("lamb_totals", shared + _pack_address(squares), len(batch))

    def lamb_apply(self, rule: Lamb, batch: Batch, step: int, ratios: Tensor) -> None:
        arguments = self._table(batch) + _pack_address(ratios) + _pack_rule(rule, step, 1.0)
        self.launcher.launch("lamb_apply", arguments, batch.table.chunks)

    def reduce(
        self,
        sources: Sequence[Tensor],
        out: Tensor,
        scale: float,
        accumulate: bool,
        squares: Tensor | None,
    ) -> None:
        chunks = count_chunks(out.numel())
        first, *others = map(Tensor.data_ptr, sources)
        table = self.launcher.upload(struct.pack(f"{len(others)}Q", *others)) if others else None
        partials = None if squares is None else self._doubles(chunks)
        arguments = struct.pack(
            "QQqQqQiiif",
            first,
            0 if table is None else table.data_ptr(),
            len(others),
            out.data_ptr(),
            out.numel(),
            0 if partials is None else partials.data_ptr(),
            DTYPE_CODES[sources[0].dtype],
            DTYPE_CODES[out.dtype],
            accumulate,
            scale,
        )
        self.launcher.launch("reduce", arguments, chunks)
        if partials is not None and squares is not None:
            self._total(partials, squares)

    def sum_of_squares(self, tensors: Sequence[Tensor], out: Tensor) -> None:
        if len(tensors) == 0:
            out.zero_()
            return
        self._total(self._partial_squares(tensors)[1], out)

    def squares_of_each(self, tensors: Sequence[Tensor], out: Tensor) -> None:
        rows, partials = self._partial_squares(tensors)
        arguments = rows.data_ptr(), len(tensors), partials.data_ptr(), out.data_ptr()
        self.launcher.launch("span_totals", struct.pack("QqQQ", *arguments), len(tensors))

    def _convert(self, kernel: str, values: Tensor, blocks: Tensor, curve: Curve) -> None:
        length, dtype = values.numel(), DTYPE_CODES[values.dtype]
        arguments = struct.pack("QQqii", values.data_ptr(), blocks.data_ptr(), length, dtype, curve)
        self.launcher.launch(kernel, arguments, count_chunks(length))

    def _partial_squares(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The tensors' table, and the sum of each of its chunks."""
        table = table_of_gradients(tensors)
        rows, partials = self.launcher.upload(table.rows), self._doubles(table.chunks)
        arguments = struct.pack("QqQ", rows.data_ptr(), len(tensors), partials.data_ptr())
        self.launcher.launch("sum_of_squares", arguments, table.chunks)
        return rows, partials

    def _total(self, partials: Tensor, out: Tensor) -> None:
        arguments = struct.pack("QqQ", partials.data_ptr(), partials.numel(), out.data_ptr())
        self.launcher.launch("total", arguments, 1)

    def _table(self, batch: Batch) -> bytes:
        # One copy for each stream, as no other stream waits for the upload.
        stream = self.launcher.current_stream()
        if stream not in batch.uploads:
            batch.uploads[stream] = self.launcher.upload(batch.table.rows)
        return struct.pack("Qq", batch.uploads[stream].data_ptr(), len(batch))

    def _doubles(self, count: int) -> Tensor:
        # Safe to drop while a kernel uses it: torch reuses a stream's memory only on that stream.
        return torch.empty(count, dtype=torch.float64, device=self.launcher.device)


def _pack_rule(rule: Rule, step: int, grad_scale: float, *seeds: int) -> bytes:
    coefficients = rule.coefficients(step, grad_scale)
    # "0Q" pads the end, as C does for a struct that holds a pointer.
    return struct.pack(f"{len(seeds)}I{len(coefficients)}f0Q", *seeds, *coefficients)


def _pack_address(tensor: Tensor) -> bytes:
    return struct.pack("Q", tensor.data_ptr())
