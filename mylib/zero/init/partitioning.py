"""Building a model that no rank could hold: its parameters' values are somewhere else until used.

Under `Init` the constructors run as always, so the values are those that torch would give. Only
the newest few parameters stay whole. The rest are partitioned, a slice on each rank, and come back
when an operation touches them; as every rank runs the same code, that may be a collective.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ContextDecorator, ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mylib.comm import Group, current_topology
from mylib.config import Config
from mylib.errors import ConfigError
from mylib.ops.swap import ALIGNMENT, SwapFile
from mylib.torch_versions import alias_of, ignoring_subclasses, storage_is_shared
from mylib.zero.cpu import host_memory
from mylib.zero.params.ds_attributes import set_ds_attributes
from mylib.zero.params.placeholder import Placeholder, nan_like

_WHOLE_BYTES = 32 << 20
_SWAP_FILE_BYTES = 256 << 20

_partitioners: WeakIdKeyDictionary = WeakIdKeyDictionary()


def partitioner_of(parameter: nn.Parameter) -> "Partitioner | None":
    partitioner: Partitioner | None = _partitioners.get(parameter)
    return partitioner


def parameters_with(ds_ids: set[int]) -> list[nn.Parameter]:
    """Those that a partitioner has, in the same order on every rank."""
    found = [each for each in _partitioners if vars(each).get("ds_id") in ds_ids]
    return sorted(found, key=lambda each: each.ds_id)


def make_whole(parameters: list[nn.Parameter]) -> None:
    """A collective."""
    with ignoring_subclasses():
        for partitioner in dict.fromkeys(filter(None, map(partitioner_of, parameters))):
            partitioner.make_whole(parameters)


# The last of these serves a use. A block in which one rank works alone adds its own.
servers: list[Callable[[list[nn.Parameter]], object]] = [make_whole]


@dataclass
class _Slice:
    """Where this rank's slice of a partitioned parameter is. A place on disk is kept for reuse."""

    original: type[nn.Parameter]
    in_memory: Tensor | None = None
    on_disk: tuple[SwapFile, int, int] | None = None


@dataclass(eq=False)
class Partitioner:
    """It owns this rank's slices, in host memory or in swap files under `folder`.

    A parameter is its from `add` until `initialize` calls `remove`. In between it is whole
    while it is among the newest in use, and partitioned otherwise.
    """

    group: Group
    folder: str | None = None
    placeholder: type[Placeholder] = field(default_factory=lambda: Partitioned)
    _slices: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    _whole: list[tuple[weakref.ref[nn.Parameter], int]] = field(default_factory=list)  # With sizes.
    _file: SwapFile | None = None
    _file_used: int = 0

    def add(self, parameter: nn.Parameter) -> None:
        if (
            parameter not in _partitioners
            and type(parameter) is nn.Parameter
            and not parameter.is_meta
        ):
            _partitioners[parameter] = self
            self._slices[parameter] = _Slice(type(parameter))
            self._whole.append((weakref.ref(parameter), parameter.nbytes))
            self.partition_oldest(keep=[parameter])

    def make_whole(self, parameters: Sequence[nn.Parameter]) -> None:
        for parameter in parameters:
            if (
                parameter in self._slices
                and type(parameter) is not self._slices[parameter].original
            ):
                self.partition_oldest(
                    keep=parameters, incoming=parameter.numel() * parameter.element_size()
                )
                self._restore(parameter)

    def remove(self, parameter: nn.Parameter) -> Tensor | None:
        """If it is partitioned it stays empty, and its values are returned."""
        partitioned = type(parameter) is not self._slices[parameter].original
        values = self._gather(parameter) if partitioned else None
        del self._slices[parameter], _partitioners[parameter]
        self._whole = [entry for entry in self._whole if entry[0]() is not parameter]
        return values

    def partition_oldest(
        self, keep: Sequence[nn.Parameter] = (), incoming: int = 0, everything: bool = False
    ) -> None:
        room = 0 if everything else _WHOLE_BYTES - incoming
        if sum(nbytes for _, nbytes in self._whole) <= room:
            return
        whole = [reference() for reference, _ in self._whole]
        gone = [each is None for each in whole]
        busy = [each is not None and _must_stay(each, keep) for each in whole]
        # Both depend on when a rank collects its garbage, which must not decide a collective.
        flags = self.group.any("the partitioning of parameters", np.array(gone + busy, dtype=bool))
        left = [
            (each, stays)
            for each, is_gone, stays in zip(whole, *flags.reshape(2, -1), strict=True)
            if each is not None and not is_gone
        ]
        excess, self._whole = sum(each.nbytes for each, _ in left) - room, []
        for parameter, stays in left:
            if excess > 0 and not stays:
                excess -= parameter.nbytes
                self._partition(parameter)
            else:
                self._whole.append((weakref.ref(parameter), parameter.nbytes))
        host_memory.return_freed_memory()

    def _slice_bytes(self, parameter: Tensor) -> int:
        nbytes = parameter.numel() * parameter.element_size()
        return -(-nbytes // (self.group.size * ALIGNMENT)) * ALIGNMENT

    def _partition(self, parameter: nn.Parameter) -> None:
        kept, size = self._slices[parameter], self._slice_bytes(parameter)
        raw = parameter.detach().contiguous().view(-1).view(torch.uint8).cpu()
        label = f"the partitioning of a parameter of shape {tuple(parameter.shape)}"
        digest = xxhash.xxh3_128_digest(raw.numpy().data) if self.group.size > 1 else b""
        if len(set(self.group.exchange(label, digest))) > 1:  # The ranks' seeds differ.
            self.group.broadcast(raw)
        ours = raw[self.group.rank * size :][:size]
        if self.folder is None:
            kept.in_memory = host_memory.zeros([(size, torch.uint8)])[0][: len(ours)].copy_(ours)
        else:
            if kept.on_disk is None or kept.on_disk[2] < size:
                kept.on_disk = self._reserve(self.folder, size)
            kept.on_disk[0].start_write(ours, kept.on_disk[1]).wait()
        parameter.data = nan_like(parameter.shape, parameter.dtype, parameter.device)
        parameter.__class__ = self.placeholder.mixed_into(kept.original)

    def _restore(self, parameter: nn.Parameter) -> None:
        whole = self._gather(parameter).to(parameter.device)
        parameter.__class__ = self._slices[parameter].original
        # gloo's threads hold on to `whole` a while, which would pass for a view.
        parameter.data = alias_of(whole)
        self._whole.append((weakref.ref(parameter), parameter.nbytes))

    def _gather(self, parameter: nn.Parameter) -> Tensor:
        """A partitioned parameter's values, on the ranks' device unless there is only one rank."""
        kept, size, group = self._slices[parameter], self._slice_bytes(parameter), self.group
        nbytes = parameter.numel() * parameter.element_size()
        group.exchange(f"the use of a partitioned parameter of shape {tuple(parameter.shape)}")
        raw, kept.in_memory = kept.in_memory, None
        if raw is None:
            assert kept.on_disk is not None
            raw = host_memory.zeros([(size, torch.uint8)])[0][: max(nbytes - group.rank * size, 0)]
            kept.on_disk[0].start_read(raw, kept.on_disk[1]).wait()
        if group.size > 1:
            whole = host_memory.scratch(group.size * size, torch.uint8, group.device)
            ours = whole[group.rank * size :][:size]
            ours[: len(raw)].copy_(raw)
            group.start_all_gather(whole, ours).wait()
            raw = whole
        values: Tensor = raw[:nbytes].view(parameter.dtype)
        return values.view(parameter.shape)

    def _reserve(self, folder: str, size: int) -> tuple[SwapFile, int, int]:
        if self._file is None or self._file_used + size > self._file.nbytes:
            self._file, self._file_used = SwapFile(folder, max(size, _SWAP_FILE_BYTES)), 0
        self._file_used += size
        return self._file, self._file_used - size, size


def _must_stay(parameter: nn.Parameter, keep: Sequence[nn.Parameter]) -> bool:
    # Whoever holds a view, such as `.data`, may yet write through it.
    in_use = any(parameter is each for each in keep) or storage_is_shared(parameter)
    return in_use or not parameter.is_floating_point() or not parameter.numel()


class Partitioned(Placeholder):
    """Any use of its values gathers them."""

    @classmethod
    def on_use(cls, operands: list[nn.Parameter]) -> None:
        servers[-1](operands)


class Init(ContextDecorator):
    """`with mylib.zero.Init():` shards the parameters of modules as they are constructed.

    They wait in host memory, or on disk if the config offloads parameters to NVMe. `dtype` becomes
    torch's default inside the block. `module` shards a model that exists already.
    """

    placeholder: type[Placeholder] = Partitioned

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
    ) -> None:
        if mpu is not None or data_parallel_group not in (None, torch.distributed.group.WORLD):
            raise ConfigError(
                "zero.Init shards over all ranks. Leave out mpu and data_parallel_group."
            )
        offload = Config.load(config_dict_or_path or config or {}).zero_optimization.offload_param
        on_disk = "nvme" in (remote_device, offload.device)
        if on_disk and not offload.nvme_path:
            raise ConfigError("zero.Init on NVMe needs zero_optimization.offload_param.nvme_path.")
        self._folder = offload.nvme_path if on_disk else None
        self._enabled, self._dtype = enabled, dtype
        self._exits: list[ExitStack] = []
        if module is not None and enabled:
            partitioner = Partitioner(current_topology().world, self._folder, self.placeholder)
            for parameter in module.parameters():
                _take(partitioner, parameter)
            partitioner.partition_oldest(everything=True)

    def __enter__(self) -> None:
        self._exits.append(stack := ExitStack())
        if not self._enabled:
            return
        partitioner = Partitioner(current_topology().world, self._folder, self.placeholder)
        stack.push(
            lambda failure, *_: None if failure else partitioner.partition_oldest(everything=True)
        )
        stack.enter_context(
            nn.modules.module.register_module_parameter_registration_hook(
                lambda _module, _name, parameter: _take(partitioner, parameter)
            )
        )
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(self._dtype or torch.get_default_dtype())

    def __exit__(self, *failure: Any) -> None:
        self._exits.pop().__exit__(*failure)


def _take(partitioner: Partitioner, parameter: nn.Parameter) -> None:
    partitioner.add(parameter)
    set_ds_attributes(parameter)
