"""Each optimizer's hyperparameters, and the coefficients that its kernel takes at a given step.

`coefficients` lists the fields of the struct of the same name in csrc/rules/, in order. They are
worked out here in double precision: in float, `1 - 0.999` is already wrong in its fifth digit.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Adam:
    """torch's AdamW, or with `decoupled=False` its Adam, which adds the decay to the gradient."""

    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: bool = True
    bias_correction: bool = True
    maximize: bool = False

    kernel: ClassVar[str] = "adam"
    state_keys: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")
    initial_value: ClassVar[float] = 0.0

    def coefficients(self, step: int, grad_scale: float) -> tuple[float, ...]:
        first, second = bias_corrections(self, step)
        return (
            -grad_scale if self.maximize else grad_scale,
            *_averaging(self.beta1),
            *_averaging(self.beta2),
            0.0 if self.decoupled else self.weight_decay,
            1 - self.lr * self.weight_decay if self.decoupled else 1.0,
            self.lr / first,
            1 / math.sqrt(second),
            self.eps,
        )


@dataclass(frozen=True)
class Lion:
    """Steps by the sign of a blend of gradient and momentum (Chen et al., 2023)."""

    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 0.0
    maximize: bool = False

    kernel: ClassVar[str] = "lion"
    state_keys: ClassVar[tuple[str, ...]] = ("exp_avg",)
    initial_value: ClassVar[float] = 0.0

    def coefficients(self, step: int, grad_scale: float) -> tuple[float, ...]:
        return (
            -grad_scale if self.maximize else grad_scale,
            *_averaging(self.beta1),
            *_averaging(self.beta2),
            1 - self.lr * self.weight_decay,
            self.lr,
        )


@dataclass(frozen=True)
class Adagrad:
    """torch's Adagrad. `initial_value` is its `initial_accumulator_value`."""

    lr: float = 1e-2
    lr_decay: float = 0.0
    eps: float = 1e-10
    weight_decay: float = 0.0
    initial_value: float = 0.0
    maximize: bool = False

    kernel: ClassVar[str] = "adagrad"
    state_keys: ClassVar[tuple[str, ...]] = ("sum",)

    def step_size(self, step: int) -> float:
        return self.lr / (1 + (step - 1) * self.lr_decay)

    def coefficients(self, step: int, grad_scale: float) -> tuple[float, ...]:
        return (
            -grad_scale if self.maximize else grad_scale,
            self.weight_decay,
            self.step_size(step),
            self.eps,
        )


@dataclass(frozen=True)
class Lamb:
    """Adam's direction, rescaled for each parameter by a trust ratio (You et al., 2020).

    As in DeepSpeed, whose configs were tuned for it, bias correction scales the step and not the
    moments, and the ratio is clamped to `min_coeff..max_coeff`.
    """

    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    bias_correction: bool = True
    max_coeff: float = 10.0
    min_coeff: float = 0.01
    maximize: bool = False

    state_keys: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")
    initial_value: ClassVar[float] = 0.0

    def step_size(self, step: int) -> float:
        first, second = bias_corrections(self, step)
        return self.lr * math.sqrt(second) / first

    def coefficients(self, step: int, grad_scale: float) -> tuple[float, ...]:
        return (
            -grad_scale if self.maximize else grad_scale,
            *_averaging(self.beta1),
            *_averaging(self.beta2),
            self.weight_decay,
            self.step_size(step),
            self.eps,
        )

    def trust_ratios(self, squares: Tensor) -> Tensor:
        """One float32 ratio for each row of `lamb_moments`, once summed over a whole parameter."""
        weight_norm, update_norm = squares.sqrt().unbind(-1)
        ratios = (weight_norm / update_norm).clamp(self.min_coeff, self.max_coeff)
        return torch.where((weight_norm == 0) | (update_norm == 0), 1.0, ratios).float()


@dataclass(frozen=True)
class MuonMomentum:
    """Muon's first pass. A span's `master` receives the direction that is to be orthogonalized."""

    momentum: float = 0.95
    nesterov: bool = True
    maximize: bool = False

    kernel: ClassVar[str] = "muon"
    state_keys: ClassVar[tuple[str, ...]] = ("momentum_buffer",)
    initial_value: ClassVar[float] = 0.0

    def coefficients(self, step: int, grad_scale: float) -> tuple[float, ...]:
        return (
            -grad_scale if self.maximize else grad_scale,
            *_averaging(self.momentum),
            *_averaging(self.momentum if self.nesterov else 1.0),
        )


@dataclass(frozen=True)
class Descent:
    """A plain step with decoupled decay: Muon's last pass, whose `grad` is the finished update."""

    lr: float = 1e-3
    weight_decay: float = 0.0
    maximize: bool = False

    kernel: ClassVar[str] = "descent"
    state_keys: ClassVar[tuple[str, ...]] = ()
    initial_value: ClassVar[float] = 0.0

    def coefficients(self, step: int, grad_scale: float) -> tuple[float, ...]:
        return (
            -grad_scale if self.maximize else grad_scale,
            1 - self.lr * self.weight_decay,
            self.lr,
        )


# The rules that have a kernel for 8-bit state and compact master weights.
Compactable = Adam | Lion | MuonMomentum | Descent
# The rules under which an element's update depends on no other element.
Elementwise = Compactable | Adagrad
Rule = Elementwise | Lamb


def bias_corrections(rule: Adam | Lamb, step: int) -> tuple[float, float]:
    if not rule.bias_correction:
        return 1.0, 1.0
    return 1 - rule.beta1**step, 1 - rule.beta2**step


def _averaging(beta: float) -> tuple[float, float]:
    return beta, 1 - beta
