"""What a kernel works on: spans of tensors, checked once and described by a table of addresses."""

import struct
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mylib.ops.codec import BLOCK, encoded_bytes

# These three mirror csrc/span.h.
CHUNK = 16384
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_ROW = struct.Struct("6Q2q6iI4x")


class Span(NamedTuple):
    """Contiguous tensors of one length that are updated together.

    `master` is what the rule updates, `state` is float32 and follows the rule's `state_keys`, and
    `weights`, if given, receives a rounded copy of the new master. With `follows_weights`, any
    weight that is not the old master's rounding has been edited, and is updated in its place.

    A *compact* span is whole blocks of the codec. Its `state` may be encoded, in uint8. If it
    `is_stochastic`, its master is bfloat16, with or without an int8 `correction`, and is rounded
    stochastically. `origin` is its place in the stream of noise.
    """

    master: Tensor
    grad: Tensor
    state: tuple[Tensor, ...]
    weights: Tensor | None = None
    follows_weights: bool = False
    correction: Tensor | None = None
    is_stochastic: bool = False
    origin: int = 0

    @property
    def is_encoded(self) -> bool:
        return any(each.dtype == torch.uint8 for each in self.state)

    @property
    def is_compact(self) -> bool:
        return self.is_encoded or self.is_stochastic


class Table(NamedTuple):
    """An array of csrc/span.h's `Span`. Kernels share out its work by chunks."""

    rows: bytes
    chunks: int


class Batch:
    """Spans on one device for one kernel call.

    It owns the table of their addresses and that table's copies on the GPU, made on first use. So a
    batch may be reused only for as long as none of its tensors' memory moves.
    """

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = tuple(spans)
        first = self.spans[0] if self.spans else None
        self.device = first.master.device if first else torch.device("cpu")
        self.state_count = len(first.state) if first else 0
        self.is_compact = any(span.is_compact for span in self.spans)
        # No kernel takes float64; the references do.
        self.has_float64 = False
        # The table's copies on a GPU, by stream.
        self.uploads: dict[int, Tensor] = {}
        for span in self.spans:
            self._check(span)

    def __len__(self) -> int:
        return len(self.spans)

    @cached_property
    def table(self) -> Table:
        rows = []
        chunks = 0
        for span in self.spans:
            master, grad, state, weights, follows_weights, correction, *_ = span
            length = master.numel()
            rows.append(
                _ROW.pack(
                    master.data_ptr(),
                    grad.data_ptr(),
                    state[0].data_ptr() if state else 0,
                    state[-1].data_ptr() if state else 0,
                    0 if weights is None else weights.data_ptr(),
                    0 if correction is None else correction.data_ptr(),
                    length,
                    chunks,
                    DTYPE_CODES[master.dtype],
                    DTYPE_CODES[grad.dtype],
                    0 if weights is None else DTYPE_CODES[weights.dtype],
                    follows_weights and weights is not None,
                    span.is_encoded,
                    span.is_stochastic,
                    span.origin,
                )
            )
            chunks += count_chunks(length)
        return Table(b"".join(rows), chunks)

    def _check(self, span: Span) -> None:
        master, grad, state, weights, *_ = span
        if len(state) != self.state_count:
            raise ValueError(
                f"a span has {len(state)} state tensors and the first has {self.state_count}; "
                "give each span one for each of the rule's state_keys"
            )
        double = master.dtype == torch.float64
        self.has_float64 |= double
        stored, exact = (FLOAT64, FLOAT64) if double else (STORED, FLOAT32)
        length = master.numel()
        check_tensor("master", master, stored, self.device, length)
        check_tensor("grad", grad, stored, self.device, length)
        for tensor in state:
            if span.is_encoded:
                check_blocks("state", tensor, self.device, length)
            else:
                check_tensor("state", tensor, exact, self.device, length)
        if weights is not None:
            check_tensor("weights", weights, stored, self.device, length)
        if self.is_compact or span.correction is not None:
            self._check_compact(span)

    def _check_compact(self, span: Span) -> None:
        length = span.master.numel()
        _check_whole_blocks(length)
        masters = (torch.bfloat16,) if span.is_stochastic else STORED
        check_tensor("master", span.master, masters, self.device, length)
        if span.is_stochastic and span.weights is not None:
            raise ValueError("a stochastic span has weights; its master is the weights themselves")
        if span.correction is not None:
            if not span.is_stochastic:
                raise ValueError("a span has a correction; it must be stochastic too")
            check_tensor("correction", span.correction, (torch.int8,), self.device, length)
            _check_even_address("correction", span.correction)


STORED = tuple(DTYPE_CODES)
FLOAT32 = (torch.float32,)
FLOAT64 = (torch.float64,)


def check_tensor(
    role: str, tensor: Tensor, dtypes: Sequence[torch.dtype], device: torch.device, length: int
) -> None:
    """Kernels see only an address, so whatever they assume about it is checked here."""
    if tensor.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise TypeError(f"{role} is {tensor.dtype}; expected {expected}")
    if tensor.device != device:
        raise ValueError(f"{role} is on {tensor.device}; expected {device}, like the others")
    if tensor.numel() != length:
        raise ValueError(f"{role} has {tensor.numel()} elements; expected {length}")
    if tensor.layout != torch.strided or not tensor.is_contiguous():
        raise ValueError(f"{role} is not dense and contiguous; pass a flat tensor")
    if length and tensor.data_ptr() == tensor.storage_offset() * tensor.element_size():
        raise ValueError(
            f"{role} has no memory behind it: it is on the meta device, is released, or wraps "
            "another tensor as a DTensor does"
        )


def check_blocks(role: str, blocks: Tensor, device: torch.device, length: int) -> None:
    """`length` is the number of elements that they encode."""
    _check_whole_blocks(length)
    check_tensor(role, blocks, (torch.uint8,), device, encoded_bytes(length))
    _check_even_address(role, blocks)


def _check_whole_blocks(length: int) -> None:
    if length % BLOCK:
        raise ValueError(
            f"{length} elements aren't whole blocks; pad them to a multiple of {BLOCK}"
        )


def _check_even_address(role: str, tensor: Tensor) -> None:
    if tensor.data_ptr() % 2:
        raise ValueError(f"{role} starts at an odd address, and kernels read its bytes in pairs")


def count_chunks(length: int) -> int:
    return -(-length // CHUNK)


def table_of_gradients(tensors: Sequence[Tensor]) -> Table:
    rows = []
    chunks = 0
    for tensor in tensors:
        length, dtype = tensor.numel(), DTYPE_CODES[tensor.dtype]
        addresses = 0, tensor.data_ptr(), 0, 0, 0, 0
        rows.append(_ROW.pack(*addresses, length, chunks, 0, dtype, 0, 0, 0, 0, 0))
        chunks += count_chunks(length)
    return Table(b"".join(rows), chunks)
