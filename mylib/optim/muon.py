"""Muon for the hidden matrices and Adam for the other parameters, as one ordinary optimizer."""

from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.optim.fused_base import FusedOptimizer, Group, Params
from mylib.optim.newton_schulz import METHODS, NewtonSchulz

ADAM_DEFAULTS = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10}


class Muon(FusedOptimizer):
    """Muon (Jordan et al., 2024), with DeepSpeed's defaults.

    A group with `use_muon=False` is AdamW's instead. It may have its own `lr`, `betas` and `eps`,
    which are otherwise 3e-4, (0.9, 0.95) and 1e-10. A matrix with the attribute `muon_num_heads` is
    orthogonalized in that many blocks of rows.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 0.02,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        ns_method: str = "gram",
        *,
        adam_w_mode: bool = True,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "ns_method": ns_method,
            "use_muon": True,
            "decoupled_weight_decay": adam_w_mode,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        for option, default in () if param_group.get("use_muon", True) else ADAM_DEFAULTS.items():
            param_group.setdefault(option, default)
        super().add_param_group(param_group)
        try:
            for param in param_group["params"] if param_group["use_muon"] else ():
                _check_matrix(param)
        except ValueError:
            self.param_groups.pop()
            raise

    def rule(self, group: Group) -> ops.MuonMomentum | ops.Adam:
        if group["use_muon"]:
            return ops.MuonMomentum(float(group["momentum"]), maximize=group["maximize"])
        beta1, beta2 = map(float, group["betas"])
        options = float(group["lr"]), beta1, beta2, group["eps"], group["weight_decay"]
        return ops.Adam(*options, group["decoupled_weight_decay"], maximize=group["maximize"])

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        name = type(self).__name__
        if group["ns_method"] not in METHODS:
            raise ValueError(
                f"{name}: ns_method is {group['ns_method']!r}; expected one of {METHODS}"
            )
        if not 0 <= group["momentum"] < 1:
            raise ValueError(
                f"{name}: momentum is {group['momentum']}; expected a number in [0, 1)"
            )

    def _calls(self, group: Group, copies: list[tuple[Tensor, Tensor]]) -> list[Any]:
        # For Muon's groups this only checks the parameters, and gives them their state.
        calls = super()._calls(group, [] if group["use_muon"] else copies)
        return [] if group["use_muon"] else calls

    def _update(self) -> None:
        super()._update()
        for group in self.param_groups:
            for param in group["params"] if group["use_muon"] else ():
                if param.grad is not None:
                    _step_matrix(param, self.state[param]["momentum_buffer"], group)


def newton_schulz_for(group: Group, param: Tensor, shape: torch.Size) -> NewtonSchulz:
    return NewtonSchulz.of(group, shape, getattr(param, "muon_num_heads", None))


def _step_matrix(param: Tensor, momentum: Tensor, group: Group) -> None:
    assert param.grad is not None
    grad = (-param.grad if group["maximize"] else param.grad).to(momentum.dtype)
    momentum.lerp_(grad, 1 - group["momentum"])
    orthogonalize, lr = newton_schulz_for(group, param, param.shape), float(group["lr"])
    update = orthogonalize(grad.lerp(momentum, group["momentum"]).bfloat16())
    # In the momentum's dtype, so that a 16-bit weight is rounded only once.
    decayed = param.to(momentum.dtype).mul_(1 - lr * group["weight_decay"])
    param.copy_(decayed.add_(update, alpha=-lr * orthogonalize.rate_factor))


def _check_matrix(param: Tensor) -> None:
    heads = getattr(param, "muon_num_heads", None)
    if param.ndim < 2 or param.is_complex():
        raise ValueError(
            f"Muon takes real matrices, and was given {param.dtype} of shape {tuple(param.shape)}; "
            "put that parameter in a group with use_muon=False, which Adam updates"
        )
    if heads and (param.ndim != 2 or param.shape[0] % heads):
        raise ValueError(
            f"muon_num_heads is {heads} for a parameter of shape {tuple(param.shape)}; expected a "
            "matrix whose rows it divides evenly"
        )
