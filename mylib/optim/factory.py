"""Builds the optimizer and the scheduler that a config names."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from mylib.config import InvalidConfig, Problem, ResolvedConfig
from mylib.config.optimizers import (
    AdagradParams,
    AdamParams,
    LambParams,
    LionParams,
    MuonParams,
    Typed,
)
from mylib.config.problems import did_you_mean
from mylib.optim import deepspeed, schedules
from mylib.optim.fused import FusedAdagrad
from mylib.optim.muon_groups import muon_groups

Params = Iterable[torch.Tensor] | Iterable[dict[str, Any]]

_COMMON = {"lr", "weight_decay", "maximize"}


def build_optimizer(config: ResolvedConfig, params: Params, model: nn.Module) -> Optimizer | None:
    """The config's optimizer over these of the model's parameters or groups, if it names one."""
    if (block := config.optimizer) is None:
        return None
    make: Callable[..., Optimizer]
    if name := block.canonical(block.type):
        given = block.PARAMS[name].model_validate(block.params)
        offloaded = config.zero_optimization.offload_optimizer.device != "none"
        if isinstance(given, MuonParams):
            params = muon_groups(model, params, given)
        make, arguments = _own_optimizer(name, given, offloaded)
    else:
        make, arguments = _torch_class("optimizer", block, torch.optim), block.params
    optimizer: Optimizer = _construct("optimizer", make, params, arguments)
    return optimizer


def build_scheduler(config: ResolvedConfig, optimizer: Optimizer | None) -> Any:
    """The config's scheduler for this optimizer, or None if either is missing."""
    if (block := config.scheduler) is None or optimizer is None:
        return None
    if name := block.canonical(block.type):
        make = getattr(schedules, name)
    else:
        make = _torch_class("scheduler", block, lr_scheduler)
    return _construct("scheduler", make, optimizer, block.params)


def _own_optimizer(
    name: str, given: Any, offloaded: bool
) -> tuple[Callable[..., Optimizer], dict[str, Any]]:
    """With offload, DeepSpeed gives its CPU classes. Here those differ only in name."""

    def arguments(*names: str) -> dict[str, Any]:
        return {key: given[key] for key in (*_COMMON, *names)}

    if isinstance(given, MuonParams):  # Its other options are in its groups.
        return deepspeed.MuonWithAuxAdam, {"adam_w_mode": given.adam_w_mode}
    if isinstance(given, LambParams):
        names = "betas", "eps", "bias_correction", "max_coeff", "min_coeff"
        return deepspeed.FusedLamb, arguments(*names)
    if isinstance(given, LionParams):
        return deepspeed.DeepSpeedCPULion if offloaded else deepspeed.FusedLion, arguments("betas")
    if isinstance(given, AdagradParams):
        adagrad = deepspeed.DeepSpeedCPUAdagrad if offloaded else FusedAdagrad
        return adagrad, arguments("eps", "lr_decay", "initial_accumulator_value")
    assert isinstance(given, AdamParams)
    decoupled = name == "AdamW" or given.adam_w_mode
    if not (given.torch_adam or given.amsgrad):
        options = arguments("betas", "eps", "bias_correction")
        if offloaded:
            return deepspeed.DeepSpeedCPUAdam, options | {"adamw_mode": decoupled}
        return deepspeed.FusedAdam, options | {"adam_w_mode": decoupled}
    if not given.bias_correction:
        message = "is false, but torch's Adam always corrects; remove it, or torch_adam and amsgrad"
        raise InvalidConfig([Problem("optimizer.params.bias_correction", message)])
    torch_arguments = arguments("betas", "eps", "amsgrad")
    if "weight_decay" not in given:
        del torch_arguments["weight_decay"]  # torch's AdamW has a default of its own.
    return (torch.optim.AdamW if decoupled else torch.optim.Adam), torch_arguments


def _torch_class(path: str, block: Typed, module: object) -> Any:
    for name, value in vars(module).items():
        if isinstance(value, type) and name.lower() == block.type.lower():
            return value
    message = f"torch {torch.__version__} has no {block.type}; choose another, or a newer torch"
    raise InvalidConfig([Problem(f"{path}.type", message)])


def _construct(path: str, make: Callable[..., Any], first: Any, given: Mapping[str, Any]) -> Any:
    _, *accepted = inspect.signature(make).parameters.values()
    names = [parameter.name for parameter in accepted]
    problems = [
        Problem(f"{path}.params.{name}", f"unknown to {make.__name__}{did_you_mean(name, names)}")
        for name in given
        if name not in names
    ]
    problems += [
        Problem(f"{path}.params.{parameter.name}", f"is required by {make.__name__}")
        for parameter in accepted
        if parameter.default is parameter.empty and parameter.name not in given
    ]
    if problems:
        raise InvalidConfig(problems)
    try:
        return make(first, **given)
    except (TypeError, ValueError) as error:
        problem = Problem(path, f"{make.__name__} can't be built: {error}")
        raise InvalidConfig([problem]) from error
