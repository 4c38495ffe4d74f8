"""Ordinary torch optimizers that take their step in one kernel call, on CPU and GPU tensors."""

import inspect
from typing import Any

import torch

from mylib import ops
from mylib.optim import low_bit
from mylib.optim.fused_base import FusedOptimizer, Group, Params

__all__ = ["FusedAdagrad", "FusedAdam", "FusedLamb", "FusedLion", "rule_of"]


class FusedAdam(FusedOptimizer):
    """AdamW, or Adam with `adam_w_mode=False`. Its state dict exchanges with torch's.

    As in DeepSpeed's class of this name, there is no weight decay unless you ask for it.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        adam_w_mode: bool = True,
        bias_correction: bool = True,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "decoupled_weight_decay": adam_w_mode,
            "bias_correction": bias_correction,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def rule(self, group: Group) -> ops.Adam:
        return _adam(group, group["decoupled_weight_decay"], group["bias_correction"])


class FusedLion(FusedOptimizer):
    """Lion, with DeepSpeed's defaults. It keeps half the state that Adam does."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults)

    def rule(self, group: Group) -> ops.Lion:
        return ops.Lion(**_shared(group), **_betas(group))


class FusedAdagrad(FusedOptimizer):
    """torch.optim.Adagrad for dense gradients. Its state dict exchanges with torch's."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def rule(self, group: Group) -> ops.Adagrad:
        return _adagrad(group)

    def state_dict(self) -> dict[str, Any]:
        # torch's Adagrad expects state even for a parameter that has had no gradient yet.
        for group in self.param_groups:
            for param in group["params"]:
                if param.requires_grad:
                    self._state_of(param, self.rule(group))
        return super().state_dict()


class FusedLamb(FusedOptimizer):
    """LAMB as DeepSpeed defines it, with each trust ratio clamped to `min_coeff..max_coeff`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        bias_correction: bool = True,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "bias_correction": bias_correction,
            "max_coeff": max_coeff,
            "min_coeff": min_coeff,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def rule(self, group: Group) -> ops.Lamb:
        return ops.Lamb(
            **_shared(group),
            **_betas(group),
            eps=group["eps"],
            bias_correction=group["bias_correction"],
            max_coeff=group["max_coeff"],
            min_coeff=group["min_coeff"],
        )


def rule_of(optimizer: torch.optim.Optimizer, group: Group) -> ops.Rule | None:
    """The rule that does just what `optimizer.step()` would do to this group, if there is one."""
    kind = type(optimizer)
    if isinstance(optimizer, FusedOptimizer):
        # torch wraps each class's step in a profiling hook.
        overridden = inspect.unwrap(kind.step) is not inspect.unwrap(FusedOptimizer.step)
        return None if overridden else optimizer.rule(group)
    if low_bit.library_of(optimizer):
        return low_bit.rule_of(optimizer, group)
    if group.get("amsgrad") or group.get("differentiable"):
        return None
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        decoupled = kind is torch.optim.AdamW or group.get("decoupled_weight_decay", False)
        return _adam(group, decoupled, bias_correction=True)
    if kind is torch.optim.Adagrad:
        return _adagrad(group)
    if kind is getattr(torch.optim, "Muon", None):
        return ops.MuonMomentum(float(group["momentum"]), group["nesterov"])
    return None


def _adam(group: Group, decoupled: bool, bias_correction: bool) -> ops.Adam:
    return ops.Adam(
        **_shared(group),
        **_betas(group),
        eps=group["eps"],
        decoupled=decoupled,
        bias_correction=bias_correction,
    )


def _adagrad(group: Group) -> ops.Adagrad:
    return ops.Adagrad(
        **_shared(group),
        lr_decay=group["lr_decay"],
        eps=group["eps"],
        initial_value=group["initial_accumulator_value"],
    )


def _shared(group: Group) -> dict[str, Any]:
    # torch lets the learning rate and the betas be tensors.
    return {
        "lr": float(group["lr"]),
        "weight_decay": group["weight_decay"],
        "maximize": group["maximize"],
    }


def _betas(group: Group) -> dict[str, Any]:
    beta1, beta2 = group["betas"]
    return {"beta1": float(beta1), "beta2": float(beta2)}
