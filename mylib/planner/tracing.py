"""The memory of a forward and backward pass, found by running it on tensors that have no values.

Only the weights are fake, and whatever is computed from them. The batch and the masks made from it
stay real, so a model may still branch on those.
"""

import copy
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mylib.activations.offload import HostLink
from mylib.activations.switches import Switches
from mylib.activations.tiling import first_tiles_only
from mylib.comm import Group, Pending, Work
from mylib.config import Config
from mylib.nested import map_tensors, tensors_in
from mylib.sequence.parallelism import SequenceParallelism
from mylib.torch_versions import (
    AutogradCall,
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    storage_id,
    tree_leaves,
    writes_to_arguments,
)
from mylib.zero import packed
from mylib.zero.cpu.tied_embeddings import adding_rows_in_place, find_tied
from mylib.zero.storage.copier import Copier

_LARGEST_REAL = 1 << 27  # In bytes.


@dataclass(frozen=True)
class Peaks:
    """Bytes at the worst moment of a pass, if each gradient is freed as soon as it is made."""

    plain: int
    keeping_root: int
    """If those of the root unit stay until the pass ends, as they do in stage 3."""
    on_host: int = 0


class _MemoryCounter(TorchDispatchMode):
    """Counts the bytes of the storages that operators allocate, until each is freed.

    One serves one traced pass, and `peaks` holds the result. `kept` is added by the caller: the
    bytes of root gradients that were dropped here, and that stage 3 would still hold.
    """

    def __init__(self, fake: FakeTensorMode) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peaks = Peaks(0, 0)
        self.kept = 0
        self._fake = fake
        self._live = {"device": 0, "host": 0}
        self._place = "device"
        self._counted: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run(func, args, kwargs or {})
        if made := _storages(result):
            for key in made.keys() - self._counted - _storages((args, kwargs)).keys():
                nbytes = made[key].nbytes()
                if self._place == "host":  # torch rounds pinned blocks up to a power of two.
                    nbytes = 1 << (nbytes - 1).bit_length()
                self._counted.add(key)
                self._live[self._place] += nbytes
                weakref.finalize(made[key], self._forget, key, self._place, nbytes)
            self.peaks = Peaks(
                max(self.peaks.plain, self._live["device"]),
                max(self.peaks.keeping_root, self._live["device"] + self.kept),
                max(self.peaks.on_host, self._live["host"]),
            )
        return result

    def pinned_like(self, tensor: Tensor) -> Tensor:
        self._place = "host"
        try:
            return torch.empty_like(tensor)
        finally:
            self._place = "device"

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A long sequence's mask might not fit in this machine, so a large result is fake too."""
        is_real = not any(isinstance(each, FakeTensor) for each in tree_leaves((args, kwargs)))
        if is_real and not writes_to_arguments(func):
            with suppress(Exception), self._fake:  # Its result may depend on the values.
                result = func(*args, **kwargs)
                if any(each.nbytes() > _LARGEST_REAL for each in _storages(result).values()):
                    return result
        return func(*args, **kwargs)

    def _forget(self, key: int, place: str, nbytes: int) -> None:
        self._counted.discard(key)
        self._live[place] -= nbytes


class _NoCopies:
    """Stands for the link to the host, as there are no values to copy."""

    def start_download(self, *_: Tensor, host_waits: bool) -> Work:
        return Pending(lambda: None)

    start_upload = start_download


class _NoPeers:
    """Stands for a sequence group, as its first rank sees it."""

    rank = 0

    def __init__(self, size: int) -> None:
        self.size, self.ranks = size, range(size)

    def exchange(self, label: str, payload: bytes = b"") -> list[bytes]:
        return [payload] * self.size

    def start_all_to_all(self, *_: Any) -> Work:
        return Pending(lambda: None)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    dense = (each for each in tensors if each.layout is torch.strided and not each.is_meta)
    return {storage_id(storage): storage for storage in map(Tensor.untyped_storage, dense)}


class _GpuDropout(TorchFunctionMode):
    """A GPU keeps a byte for each dropped element, and nothing for dropout inside attention."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        if func is functional.dropout and kwargs.get("training") and kwargs.get("p"):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)


def trace(
    model: nn.Module,
    batch: Any,
    config: Config,
    *,
    dtype: torch.dtype | None,
    gpu: bool,
    in_blocks: Collection[int],
    prepare: Callable[[nn.Module], None],
) -> Peaks:
    """`in_blocks` has the ids of the parameters outside the root. `prepare` may change the copy."""
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    counter = _MemoryCounter(fake)

    def dtype_of(tensor: Tensor) -> torch.dtype:
        return dtype if dtype and tensor.is_floating_point() else tensor.dtype

    def without_values(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        shape, requires_grad = tensor.shape, tensor.requires_grad
        with fake:
            return torch.empty(shape, dtype=dtype, device="cpu", requires_grad=requires_grad)

    def drop_gradient(parameter: Tensor) -> None:
        parameter.grad = None

    def count_and_drop_gradient(parameter: Tensor) -> None:
        counter.kept += parameter.numel() * parameter.element_size()
        drop_gradient(parameter)

    fakes: dict[int, Any] = {}
    for parameter in model.parameters():
        stand_in = nn.Parameter(
            without_values(parameter, dtype_of(parameter)), parameter.requires_grad
        )
        if stand_in.requires_grad:
            stand_in.register_post_accumulate_grad_hook(
                drop_gradient if id(parameter) in in_blocks else count_and_drop_gradient
            )
        fakes[id(parameter)] = stand_in
    for buffer in model.buffers():
        is_real = not buffer.is_meta and not buffer.is_floating_point()
        fakes[id(buffer)] = (
            buffer.cpu().clone() if is_real else without_values(buffer, buffer.dtype)
        )
    # bitsandbytes' product needs values, and keeps no more for backward than a frozen Linear does.
    four_bit = [layer for _, layer in packed.layers_of(model) if layer.weight.quant_state]
    for layer in four_bit:
        state = layer.weight.quant_state
        matrix = torch.empty(state.shape, dtype=state.dtype, device="meta")
        fakes[id(layer.weight)] = nn.Parameter(without_values(matrix, dtype_of(matrix)), False)
        fakes[id(state)] = None
    fake_model = copy.deepcopy(model, fakes).train()
    for layer in four_bit:
        fakes[id(layer)].__class__ = nn.Linear
    prepare(fake_model)
    link = HostLink(torch.device("cpu"), cast(Copier, _NoCopies()), counter.pinned_like)
    offloads = gpu and config.activations.offload
    Switches(fake_model, config).wrap(link if offloads else None, has_values=False)
    group = cast(Group, _NoPeers(config.sequence_parallel_size))
    SequenceParallelism(fake_model, config).apply(group, has_values=False)
    inputs = map_tensors(
        dict(batch) if isinstance(batch, Mapping) else batch,
        lambda tensor: tensor.detach().to("cpu", dtype_of(tensor), copy=True),
    )
    with torch.random.fork_rng([]), torch.enable_grad(), _GpuDropout() if gpu else nullcontext():  # noqa: SIM117
        with counter, first_tiles_only():
            loss = _loss_of(_call(fake_model, inputs))
            with adding_rows_in_place([loss], () if gpu else find_tied(fake_model)):
                # `loss.backward()` would leave the dropout mode, which a recomputation needs too.
                AutogradCall((loss,), (torch.ones_like(loss),), False, False, (), True, True).run()
    return counter.peaks


def _call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _loss_of(output: Any) -> Tensor:
    """The model's own loss, or else something that depends on its first trainable output."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor):
        return loss.sum()
    for tensor in tensors_in(output):
        if tensor.requires_grad:
            return tensor.square().sum()
    raise ValueError("no output of the model depends on a trainable parameter")
