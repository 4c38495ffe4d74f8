"""mylib's fused optimizers under DeepSpeed's names, with its order of arguments.

Each serves CPU and GPU tensors alike. Arguments that only picked an implementation do nothing.
A config's optimizer is one of these, since scripts check its class.
"""

import sys
from typing import Any

from mylib.errors import Unsupported
from mylib.optim import fused, muon
from mylib.optim.fused_base import Group, Params

Betas = tuple[float, float]


class _KeepsTheScripts:
    """Declines to replace the script's optimizer.

    With offload, accelerate swaps that for one of these, and makes SGD into Adam without a word.
    mylib offloads the script's own, so that is what the swap gets back.
    """

    def __new__(cls, *args: Any, **options: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "map_pytorch_optim_to_deepspeed":
            return caller.f_locals["optimizer"]
        return super().__new__(cls)


class FusedAdam(fused.FusedAdam):
    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        *,
        maximize: bool = False,
    ) -> None:
        modes = {"adam_w_mode": adam_w_mode, "bias_correction": bias_correction}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, **modes)


class DeepSpeedCPUAdam(_KeepsTheScripts, fused.FusedAdam):
    def __init__(
        self,
        model_params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
        *,
        maximize: bool = False,
    ) -> None:
        modes = {"adam_w_mode": adamw_mode, "bias_correction": bias_correction}
        super().__init__(
            model_params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, **modes
        )


FusedLion = fused.FusedLion


class DeepSpeedCPULion(_KeepsTheScripts, fused.FusedLion):
    def __init__(
        self,
        model_params: Params,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        fp32_optimizer_states: bool = True,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(model_params, lr, betas, weight_decay, maximize=maximize)


class DeepSpeedCPUAdagrad(_KeepsTheScripts, fused.FusedAdagrad):
    def __init__(
        self,
        model_params: Params,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        maximize: bool = False,
    ) -> None:
        options = lr, lr_decay, weight_decay, initial_accumulator_value, eps
        super().__init__(model_params, *options, maximize=maximize)


class FusedLamb(fused.FusedLamb):
    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        if eps_inside_sqrt or max_grad_norm or amsgrad:
            raise Unsupported.feature(
                "FusedLamb with eps_inside_sqrt, max_grad_norm or amsgrad",
                "such variant of Lamb. To clip, set gradient_clipping in the config.",
            )
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            bias_correction=bias_correction,
            max_coeff=max_coeff,
            min_coeff=min_coeff,
            maximize=maximize,
        )


class MuonWithAuxAdam(muon.Muon):
    def __init__(
        self,
        param_groups: list[Group],
        adam_optimizer: Any = None,
        adam_optimizer_kwargs: Any = None,
        adam_w_mode: bool = True,
        fallback_to_inline: bool = False,
    ) -> None:
        if not all(isinstance(group, dict) and "use_muon" in group for group in param_groups):
            raise ValueError(
                f"{type(self).__name__} takes groups that each have use_muon, which is True for "
                "Muon and False for Adam"
            )
        for group in param_groups:
            if group["use_muon"]:  # DeepSpeed's order, by which its state dicts are numbered.
                group["params"] = sorted(group["params"], key=lambda each: each.shape, reverse=True)
        super().__init__(param_groups, adam_w_mode=adam_w_mode)


class SingleDeviceMuonWithAuxAdam(muon.Muon):
    def __init__(self, param_groups: list[Group]) -> None:
        super().__init__(param_groups)


Muon = SingleDeviceMuon = muon.Muon
