"""Three layers that keep less for backward and make fewer passes over memory, for the same result.

A norm or an MLP is replaced only if a trial shows that it computes the formula written here, so
nothing depends on a model's class names.
"""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

ADAPTER = "default"  # peft's name for a model's first one.
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def use_lean_layers(model: nn.Module) -> None:
    """Before the planner or an engine sees the model. It needs none of the weights' values."""
    for module in model.modules():
        if _is_rms_norm(module):
            module.forward = MethodType(_rms_norm, module)
        elif _is_swiglu(module):
            module.forward = MethodType(_swiglu, module)
        elif _is_plain_lora(module):
            module.forward = MethodType(_lora, module)


class _RmsNorm(torch.autograd.Function):
    """It keeps its input alone, where autograd would keep an fp32 copy and the normalized one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        scale = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return weight * (wide * scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        normalized, weight = x * scale, weight.float()
        product = (grad * normalized).flatten(0, -2)
        weight_grad = product.sum(0) if ctx.needs_input_grad[1] else None
        along_x = (product @ weight).view_as(scale) / -len(weight)
        x_grad = normalized.mul_(along_x).addcmul_(grad, weight).mul_(scale)
        return x_grad, weight_grad, None


class _SiluProduct(torch.autograd.Function):
    """`silu(gate) * up`, which doesn't keep the activation."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), functional.silu(gate).mul_(grad)


class _LoraLinear(torch.autograd.Function):
    """A frozen layer and its adapter, whose products add straight into the layer's own."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        low = functional.linear(x, a).mul_(scale)
        ctx.save_for_backward(x, low, weight, a, b)
        ctx.scale = scale
        return functional.linear(x, weight, bias).addmm_(low, b.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low, weight, a, b = ctx.saved_tensors
        low_grad = (grad @ b).mul_(ctx.scale)
        x_grad = (grad @ weight).addmm_(low_grad, a) if ctx.needs_input_grad[0] else None
        return x_grad, None, None, low_grad.T @ x, grad.T @ low, None


def _rms_norm(norm: Any, hidden_states: Tensor) -> Any:
    return _RmsNorm.apply(hidden_states, norm.weight, norm.variance_epsilon)  # type: ignore[no-untyped-call]


def _swiglu(mlp: Any, x: Tensor) -> Any:
    return mlp.down_proj(_SiluProduct.apply(mlp.gate_proj(x), mlp.up_proj(x)))  # type: ignore[no-untyped-call]


def _lora(layer: Any, x: Tensor) -> Any:
    base, a, b = layer.base_layer, layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
    rows = x.reshape(-1, x.shape[-1])
    rows = _LoraLinear.apply(rows, base.weight, base.bias, a, b, layer.scaling[ADAPTER])  # type: ignore[no-untyped-call]
    return rows.unflatten(0, x.shape[:-1])


def _is_rms_norm(module: Any) -> bool:
    if not hasattr(module, "variance_epsilon") or list(module._parameters) != ["weight"]:
        return False
    if module.weight is None or module.weight.dim() != 1:
        return False
    twin, width = copy.copy(module), module.weight.shape[0]
    twin._parameters = {"weight": torch.linspace(0.5, 2, width, device="cpu")}
    return _gives_the_same(twin, _rms_norm, width)


def _is_swiglu(module: Any) -> bool:
    if not set(_PROJECTIONS) <= module._modules.keys() or module._parameters:
        return False
    twin = copy.copy(module)
    stand_ins = (nn.Identity(), nn.LeakyReLU(-2.0), nn.LeakyReLU(0.5))
    twin._modules = module._modules | dict(zip(_PROJECTIONS, stand_ins, strict=True))
    others = (child for name, child in module.named_children() if name not in _PROJECTIONS)
    has_more = any(True for child in others for _ in child.parameters())
    return not has_more and _gives_the_same(twin, _swiglu, 64)


def _is_plain_lora(module: Any) -> bool:
    """`add_adapter` makes these with no dropout, bias or variant."""
    return hasattr(module, "lora_A") and type(module.base_layer) is nn.Linear


def _gives_the_same(twin: nn.Module, lean: Callable[[Any, Tensor], Tensor], width: int) -> bool:
    """In training, on inputs small enough to show an epsilon and large enough to show a clamp."""
    arguments = type(twin).forward.__code__
    if arguments.co_argcount != 2 or arguments.co_kwonlyargcount:
        return False
    twin.training = True
    with torch.random.fork_rng([]), torch.no_grad():
        sizes = torch.logspace(-4, 3, 8, device="cpu")[:, None]
        x = torch.randn(1, 8, width, generator=torch.Generator().manual_seed(0)) * sizes
        try:
            return torch.allclose(type(twin).forward(twin, x), lean(twin, x), rtol=1e-4, atol=0)
        except Exception:  # The model's own code can raise anything.
            return False
