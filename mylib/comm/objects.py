"""An all-gather of Python objects that hold tensors, with no wait for the device."""

import io
import pickle
import struct
from typing import Any, TypeVar

import torch
from torch import Tensor

from mylib.comm.group import Group

_NBYTES = struct.Struct("q")
_ALIGNMENT = 16  # A tensor's bytes can be viewed in its dtype only if they are aligned for it.

T = TypeVar("T")


def all_gather_objects(group: Group, label: str, value: T) -> list[T]:
    """A copy of every rank's value.

    The hosts exchange the pickles, and the device's tensors follow in one all-gather.
    """
    if group.size == 1:
        return [value]
    pickler = _Pickler(file := io.BytesIO(), group.device)
    pickler.dump(value)
    answers = group.exchange(label, _NBYTES.pack(pickler.nbytes) + file.getvalue())
    nbytes = max(_NBYTES.unpack_from(answer)[0] for answer in answers)
    words = torch.empty(group.size, nbytes // 4, dtype=torch.float32, device=group.device)
    rows = words.view(torch.uint8) if nbytes else words.to(torch.uint8)
    for start, tensor in pickler.tensors.items():
        _tensor_in(rows[group.rank], start, tensor.dtype, tensor.shape).copy_(tensor)
    if nbytes:
        group.start_all_gather(words.view(-1), words[group.rank]).wait()
    return [
        _Unpickler(io.BytesIO(answer[_NBYTES.size :]), row).load()
        for answer, row in zip(answers, rows, strict=True)
    ]


class _Pickler(pickle.Pickler):
    """In the place of each of the device's tensors, it writes where that will lie in a buffer."""

    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self.tensors: dict[int, Tensor] = {}
        self.nbytes = 0
        self._device = device

    def persistent_id(self, item: Any) -> Any:
        is_dense = type(item) is Tensor and item.layout is torch.strided
        if not is_dense or item.device.type != self._device.type or not item.numel():
            return None
        start = self.nbytes
        self.tensors[start] = item.detach()
        self.nbytes += -(-item.nbytes // _ALIGNMENT) * _ALIGNMENT
        return start, item.dtype, item.shape


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, buffer: Tensor) -> None:
        super().__init__(file)
        self._buffer = buffer

    def persistent_load(self, place: Any) -> Tensor:
        return _tensor_in(self._buffer, *place).clone()  # A view would keep the buffer alive.


def _tensor_in(buffer: Tensor, start: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return buffer[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
