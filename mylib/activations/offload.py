"""`activations.offload`: what a block saves for backward waits in pinned host memory.

    forward     block n runs     while block n-1's tensors are downloaded, and then freed
    backward    block n runs     while block n-1's tensors are uploaded

So the last block's never leave the device. With `recompute`, a block saves only its input.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mylib.activations.wrapping import ForwardWrapper
from mylib.comm import Work
from mylib.errors import MylibError
from mylib.torch_versions import (
    FakeTensor,
    edit_count,
    has_storage,
    storage_id_of,
    tree_leaves,
    view_base,
)
from mylib.zero.storage.copier import Copier

# Below this, a copy's launch costs more than its memory is worth.
_SMALLEST_BYTES = 1 << 16

# Gives a tensor back when backward needs it.
_Unpack = Callable[[], Tensor]


def _pinned_like(flat: Tensor) -> Tensor:
    """torch caches these blocks, and doesn't reuse one before its copies have ended."""
    return torch.empty(flat.shape, dtype=flat.dtype, device="cpu", pin_memory=True)


@dataclass
class HostLink:
    """The way to the host, which all the blocks of a model share."""

    device: torch.device
    copier: Copier
    allocate: Callable[[Tensor], Tensor] = _pinned_like
    latest: "_Stash | None" = None


class Offloaded(ForwardWrapper):
    def __init__(self, block: nn.Module, link: HostLink) -> None:
        super().__init__(block)
        self._link = link

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        # After the first come masks and rotary tables, which other blocks keep on the device.
        shared = [each for each in tree_leaves((args, kwargs)) if _is_dense(each)][1:]
        stash = _Stash(self._link, self.module, [*shared, *self.module.buffers()])
        with stash.filling():
            return self.forward(*args, **kwargs)


class _Storage:
    """The memory behind some saved tensors. Autograd's graph owns it."""

    def __init__(self, tensor: Tensor, link: HostLink) -> None:
        self._link = link
        numel = tensor.untyped_storage().nbytes() // tensor.element_size()
        self._on_device: Tensor | None = tensor.detach().as_strided((numel,), (1,), 0)
        self._on_host: Tensor | None = None
        self._copying: Work | None = None
        self._edits, self._was_edited = edit_count(tensor), False

    def start_download(self) -> None:
        if self._on_device is not None and self._on_host is None:
            self._on_host = self._link.allocate(self._on_device)
            self._copying = self._link.copier.start_download(
                self._on_host, self._on_device, host_waits=False
            )

    def leave_device(self) -> None:
        self._wait()  # Or the allocator could hand the memory out while it is still being read.
        if self._on_device is not None:
            self._was_edited |= edit_count(self._on_device) != self._edits
        self._on_device = None

    def start_upload(self) -> Tensor:
        if self._on_device is None:
            assert self._on_host is not None
            self._on_device = torch.empty_like(self._on_host, device=self._link.device)
            self._copying = self._link.copier.start_upload(
                self._on_device, self._on_host, host_waits=False
            )
            self._edits = edit_count(self._on_device)
        return self._on_device

    def read(self) -> Tensor:
        flat = self.start_upload()
        self._wait()
        _check_unchanged(self._was_edited or edit_count(flat) != self._edits)
        return flat

    def _wait(self) -> None:
        copying, self._copying = self._copying, None
        if copying is not None:
            copying.wait()

    def __del__(self) -> None:
        self._wait()  # A backward pass may end without reading what was prefetched for it.


class _Stash:
    """What one call of a block has saved."""

    def __init__(self, link: HostLink, block: nn.Module, staying: list[Tensor]) -> None:
        self._link = link
        self._weights = {storage_id_of(p): p for p in block.parameters() if _is_dense(p)}
        self._staying = {storage_id_of(each) for each in staying if _is_dense(each)}
        self._storages: weakref.WeakValueDictionary[Any, _Storage] = weakref.WeakValueDictionary()
        self._previous: Callable[[], _Stash | None] = lambda: None
        self._is_in_backward = False

    @contextmanager
    def filling(self) -> Iterator[None]:
        previous, self._link.latest = self._link.latest, self
        leaving = []
        if previous is not None and not previous._is_in_backward:
            self._previous, leaving = weakref.ref(previous), list(previous._storages.values())
        for storage in leaving:
            storage.start_download()
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack()):
                yield
        finally:
            for storage in leaving:
                storage.leave_device()

    def _pack(self, tensor: Tensor) -> _Unpack:
        if not _is_dense(tensor) or tensor.device != self._link.device:
            return _kept(tensor)
        address, base = storage_id_of(tensor), view_base(tensor)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        owners = (each for each in (tensor, base) if isinstance(each, nn.Parameter))
        weight = next(owners, self._weights.get(address))
        if weight is not None and weight.dtype == tensor.dtype:
            # Stage 3 doesn't free weights of which Python has a view, so it is made again later.
            whole = _kept(weight)
            return lambda: whole().detach().as_strided(*layout)
        is_small = tensor.untyped_storage().nbytes() < _SMALLEST_BYTES
        if is_small or weight is not None or address in self._staying:
            return _kept(tensor)
        key = address, tensor.dtype, edit_count(tensor)
        storage = self._storages.setdefault(key, _Storage(tensor, self._link))
        return lambda: self._read(storage).as_strided(*layout)

    def _read(self, storage: _Storage) -> Tensor:
        if not self._is_in_backward:
            self._is_in_backward = True
            for stash in filter(None, (self, self._previous())):
                for each in reversed(list(stash._storages.values())):
                    each.start_upload()
        return storage.read()


def _is_dense(value: Any) -> bool:
    """Whether its storage and strides say all that there is to say about it."""
    is_plain = type(value) in (Tensor, FakeTensor) or isinstance(value, nn.Parameter)
    return (
        is_plain
        and has_storage(value)
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
    )


def _kept(tensor: Tensor) -> _Unpack:
    # An operation's own output would keep its node alive in a circle.
    kept, edits = tensor if tensor.is_leaf else tensor.detach(), edit_count(tensor)

    def unpack() -> Tensor:
        _check_unchanged(edit_count(kept) != edits)
        return kept

    return unpack


def _check_unchanged(was_edited: bool) -> None:
    """Autograd makes this check only for tensors that it keeps itself."""
    if was_edited:
        raise MylibError(
            "A tensor that backward needs was modified by an inplace operation after a block had "
            "saved it. Turn activations.offload off, and torch will say which."
        )
