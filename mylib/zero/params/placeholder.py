"""Parameters whose values are elsewhere. They keep their shape, and a use brings them back."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from mylib.torch_versions import grad_of, ignoring_subclasses, set_grad
from mylib.zero.params.ds_attributes import ZeroParamStatus

_VALUE_ATTRIBUTES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_METADATA_CALLS = frozenset(
    """
    __dir__ __hash__ __len__ _has_compatible_shallow_copy_type backward dim element_size empty_like
    full_like get_device grad has_names is_complex is_floating_point ndimension nelement new_empty
    new_full new_ones new_zeros numel ones_like rand_like randn_like register_hook
    register_post_accumulate_grad_hook requires_grad_ size zeros_like
    """.split()  # noqa: SIM905
)
_CONVERSIONS = frozenset({"to", "type_as", "cpu", "cuda", "float", "half", "bfloat16"})


class Placeholder:
    """Mixed into a parameter's class for as long as its `data` is a NaN of the true shape.

    Each reason for the values to be elsewhere has a subclass, which says what a use of them does.
    """

    @property
    def ds_status(self) -> ZeroParamStatus:
        """A property outranks the attribute of that name, which the parameter has throughout."""
        return ZeroParamStatus.NOT_AVAILABLE

    @property
    def grad(self: Any) -> Tensor | None:
        """A plain loop asks six times a step, and `__torch_function__` takes four times as long."""
        with ignoring_subclasses():
            return grad_of(self)

    @grad.setter
    def grad(self: Any, value: Tensor | None) -> None:
        with ignoring_subclasses():
            set_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @classmethod
    def on_use(cls, operands: list[nn.Parameter]) -> None:
        """Bring back the values of all of an operation's parameters, or raise."""
        raise NotImplementedError

    @classmethod
    @cache
    def mixed_into(cls, original: type[nn.Parameter]) -> type[nn.Parameter]:
        """The class that a parameter has for as long as it is such a placeholder."""

        def use_first(method: str) -> Callable[..., Any]:
            def call(parameter: nn.Parameter, *args: Any) -> Any:
                cls.on_use([parameter])
                return getattr(parameter, method)(*args)

            return call

        def to(parameter: nn.Parameter, *args: Any, **kwargs: Any) -> Any:
            """A subclass's own `to` may use the values even if it has nothing to change."""
            with ignoring_subclasses():
                if Tensor.to(parameter, *args, **kwargs) is parameter:
                    return parameter
            cls.on_use([parameter])
            return parameter.to(*args, **kwargs)

        members = {name: use_first(name) for name in ("__deepcopy__", "__reduce_ex__")}
        if original.to is not Tensor.to:
            members["to"] = to
        # peft knows bitsandbytes' parameters by the name of their class.
        name = "ShardedParameter" if original is nn.Parameter else original.__name__
        return type(name, (cls, original), members)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with ignoring_subclasses():
            if _needs_values(func, args, kwargs):
                operands = _parameters_in([*args, *kwargs.values()])
                for operand in operands:
                    if isinstance(operand, Placeholder):
                        operand.on_use(operands)
            return func(*args, **kwargs)

    def __repr__(self: Any) -> str:
        return f"Parameter(sharded across ranks, shape={tuple(self.shape)}, dtype={self.dtype})"


def _needs_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        # A `model.to` that moves nothing still does `parameter.data = parameter`.
        is_no_op = name == "__set__" and args[0] is args[1]
        return getattr(func.__self__, "__name__", "") in _VALUE_ATTRIBUTES and not is_no_op
    if name == "new_tensor":
        return any(isinstance(each, Placeholder) for each in (*args[1:], *kwargs.values()))
    if name in _CONVERSIONS:
        return isinstance(args[0], Placeholder) and func(*args, **kwargs) is not args[0]
    return name not in _METADATA_CALLS


def _parameters_in(values: list[Any] | tuple[Any, ...]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, nn.Parameter):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _parameters_in(value)
    return found


def ordinary_class(parameter: nn.Parameter) -> type[nn.Parameter]:
    kind = type(parameter)
    return kind.__bases__[1] if isinstance(parameter, Placeholder) else kind


def nan_like(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One NaN, repeated. An empty tensor would hide the shape, and freed memory would crash."""
    value = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
    return torch.full((), value, dtype=dtype, device=device).expand(shape)
