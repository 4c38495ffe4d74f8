"""Parameters whose values are still in a file."""

import torch
from torch import nn

from mylib.zero.init.deferred import defer, undefer
from mylib.zero.params.placeholder import Placeholder, nan_like, ordinary_class
from mylib.zero.storage.filling import RangeReader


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
