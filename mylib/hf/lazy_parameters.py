"""Parameters whose values are still in a file."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from mylib.zero.init.deferred import defer, undefer
from mylib.zero.params.placeholder import Placeholder, nan_like, ordinary_class
from mylib.zero.storage.filling import RangeReader

_COMPARED_AT_A_TIME = 1 << 20  # Elements.


def lazy_like(template: nn.Parameter, read: RangeReader) -> nn.Parameter:
    """An engine reads only its shard of it. Any other use of its values reads it whole.

    It is on the CPU, not the meta device, as peft puts new adapters wherever their base is.
    """
    parameter = nn.Parameter(nan_like(template.shape, template.dtype, torch.device("cpu")))
    make_lazy(parameter, read)
    return parameter


def make_lazy(parameter: nn.Parameter, read: RangeReader) -> None:
    defer(parameter, read)
    parameter.__class__ = _Lazy.mixed_into(type(parameter))


def replace_parameters(
    model: nn.Module,
    parameters: dict[str, nn.Parameter],
    make: Callable[[str, nn.Parameter], nn.Parameter],
) -> None:
    """Swap parameters for new ones, keeping their ties and whether they are trained."""
    new: dict[int, Any] = {
        id(old): make(key, old).requires_grad_(old.requires_grad) for key, old in parameters.items()
    }
    for module in model.modules():
        for attribute, old in module._parameters.items():
            module._parameters[attribute] = new.get(id(old), old)


def untie_where_stored_apart(model: nn.Module, stored: Mapping[str, RangeReader]) -> None:
    """Gives a tied name its own parameter if its stored values differ, as transformers 5 does.

    Flan-T5 depends on this, as its config ties an output layer that was trained apart.
    """
    first_names: dict[int, str] = {}
    for name, tied in list(model.named_parameters(remove_duplicate=False)):
        if name not in stored:
            continue
        first = first_names.setdefault(id(tied), name)
        if _have_same_values(stored[first], stored[name], tied.numel()):
            continue
        warnings.warn(f"{name} is no longer tied to {first}: they are stored apart.", stacklevel=2)
        owner, _, attribute = name.rpartition(".")
        own = nn.Parameter(torch.empty(tied.shape, dtype=tied.dtype, device="meta"))
        setattr(model.get_submodule(owner), attribute, own.requires_grad_(tied.requires_grad))
        getattr(model, "all_tied_weights_keys", {}).pop(name, None)


def _have_same_values(first: RangeReader, second: RangeReader, size: int) -> bool:
    step = _COMPARED_AT_A_TIME
    spans = ((start, min(start + step, size)) for start in range(0, size, step))
    return first is second or all(first(*span).eq(second(*span)).all() for span in spans)


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Unlike `torch.device("meta")` this leaves buffers real, as no file holds some of them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:
            return parameter
        return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    try:
        yield
    finally:
        hook.remove()


class _Lazy(Placeholder):
    @classmethod
    def on_use(cls, operands: list[nn.Parameter]) -> None:
        for parameter in operands:
            if read := undefer(parameter):
                try:
                    values = read(0, parameter.numel())
                except BaseException:
                    defer(parameter, read)
                    raise
                parameter.__class__ = ordinary_class(parameter)
                parameter.data = values.view(parameter.shape).to(parameter.dtype)
