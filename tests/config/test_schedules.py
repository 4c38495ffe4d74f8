"""The expected values are what DeepSpeed 0.20.3 gives; tests/compat compares with it live."""

import json

import pytest
import torch

from mylib import Config, ConfigError, MylibError
from mylib.ops.adagrad import DeepSpeedCPUAdagrad
from mylib.ops.adam import DeepSpeedCPUAdam, FusedAdam
from mylib.ops.lamb import FusedLamb
from mylib.ops.lion import DeepSpeedCPULion, FusedLion
from mylib.optim import FusedAdagrad, schedules
from mylib.optim.factory import build_optimizer, build_scheduler
from mylib.optim.scaler import LossScaler

WARMUP = {"warmup_num_steps": 4}
DECAY = WARMUP | {"total_num_steps": 8}
CYCLE = {"cycle_min_lr": 0.1, "cycle_max_lr": 1, "cycle_first_step_size": 3}
RANGE = {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2}
RATES = [
    ("WarmupLR", WARMUP, [0, 0, 0.5, 0.79248, 1, 1, 1]),
    ("WarmupLR", WARMUP | {"warmup_type": "linear"}, [0, 0, 0.25, 0.5, 0.75, 1, 1]),
    ("WarmupDecayLR", DECAY, [0, 0, 5e-4, 7.9248e-4, 1e-3, 1e-3, 7.5e-4, 5e-4, 2.5e-4, 0, 0]),
    ("WarmupDecayLR", DECAY | {"warmup_max_lr": "auto"}, [0, 0, 0.5, 0.79248, 1, 1, 0.75]),
    ("WarmupCosineLR", DECAY, [0, 0, 0.5, 0.79248, 1, 0.85357, 0.50005, 0.14653, 1e-4, 1e-4]),
    ("OneCycle", CYCLE, [0.1, 0.4, 0.7, 1, 0.7, 0.4, 0.1, 0.1, 0.1]),
    ("LRRangeTest", RANGE, [1, 1.5, 2, 2.5]),
    ("LRRangeTest", RANGE | {"lr_range_test_staircase": True}, [1, 1, 2, 2]),
    ("StepLR", {"step_size": 2, "gamma": 0.5}, [1, 1, 0.5, 0.5, 0.25]),
]


def resolved(**blocks):
    return Config.load({"train_batch_size": 1, **blocks}).resolve(1)


def optimizer_of(kind, **params):
    config = resolved(optimizer={"type": kind, "params": params})
    return build_optimizer(config, [torch.nn.Parameter(torch.ones(2))], torch.nn.Module())


def schedule_of(kind, params):
    config = resolved(scheduler={"type": kind, "params": params})
    return build_scheduler(config, optimizer_of("Adam", lr=1))


def rates(schedule, count):
    seen = []
    for _ in range(count):
        seen.append(schedule.optimizer.param_groups[0]["lr"])
        schedule.optimizer.step()
        schedule.step()
    return seen


@pytest.mark.parametrize(("kind", "params", "expected"), RATES)
def test_rates_step_for_step(kind, params, expected):
    assert rates(schedule_of(kind, params), len(expected)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("kind", "params"), [case[:2] for case in RATES[:-1]])
def test_a_loaded_schedule_sets_the_rate_at_once(kind, params):
    first, second = schedule_of(kind, params), schedule_of(kind, params)
    rates(first, 3)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.optimizer.param_groups[0]["betas"] == first.optimizer.param_groups[0]["betas"]
    assert rates(second, 5) == rates(first, 5)


def test_one_cycle_reports_the_highest_momentum_and_takes_its_first_step_at_the_lowest():
    schedule = schedule_of("OneCycle", CYCLE)
    assert schedule.get_mom() == [(0.9, 0.99)]
    assert schedule.optimizer.param_groups[0]["betas"] == (0.8, 0.99)


def test_the_cosine_schedules_ratio():
    schedule = schedule_of("WarmupCosineLR", DECAY)
    rates(schedule, 5)
    assert schedule.get_lr_ratio() == pytest.approx(0.85357, rel=1e-4)


@pytest.mark.parametrize("kind", ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"])
def test_a_negative_warm_up_is_refused(kind):
    total = [] if kind == "WarmupLR" else [8]
    with pytest.raises(ConfigError, match="warmup_num_steps is -1"):
        getattr(schedules, kind)(optimizer_of("Adam"), *total, warmup_num_steps=-1)


def test_total_steps_serves_a_schedule():
    config = resolved(total_steps=40, scheduler={"type": "WarmupCosineLR"})
    assert build_scheduler(config, optimizer_of("Adam")).total_num_steps == 40


def test_a_rate_for_each_group_needs_as_many_groups():
    with pytest.raises(ConfigError, match="warmup_max_lr has 2 values, but the optimizer has 1"):
        schedule_of("WarmupLR", {"warmup_max_lr": [1, 2]})


@pytest.mark.parametrize(
    ("kind", "params", "made", "defaults"),
    [
        ("Adam", {}, FusedAdam, {"decoupled_weight_decay": True, "weight_decay": 0}),
        ("adam", {"adam_w_mode": False}, FusedAdam, {"decoupled_weight_decay": False}),
        ("AdamW", {"adam_w_mode": False}, FusedAdam, {"decoupled_weight_decay": True}),
        ("Adam", {"torch_adam": True}, torch.optim.AdamW, {"weight_decay": 0.01}),
        ("AdamW", {"torch_adam": True}, torch.optim.AdamW, {"weight_decay": 0.01}),
        ("Adam", {"amsgrad": True, "adam_w_mode": False}, torch.optim.Adam, {"amsgrad": True}),
        ("Lamb", {"max_coeff": 0.3}, FusedLamb, {"max_coeff": 0.3}),
        ("Lion", {"betas": [0.9, 0.99]}, FusedLion, {"betas": (0.9, 0.99)}),
        ("Adagrad", {"eps": "auto"}, FusedAdagrad, {"lr": 0.01, "eps": 1e-10}),
        ("sgd", {"lr": "1e-2", "momentum": 0.9}, torch.optim.SGD, {"lr": 0.01, "momentum": 0.9}),
    ],
)
def test_config_optimizers(kind, params, made, defaults):
    optimizer = optimizer_of(kind, **params)
    assert type(optimizer) is made
    assert {name: optimizer.defaults[name] for name in defaults} == defaults


@pytest.mark.parametrize(
    ("kind", "params", "made"),
    [
        ("Adam", {"adam_w_mode": False, "eps": 0.5, "bias_correction": False}, DeepSpeedCPUAdam),
        ("Lion", {"betas": [0.1, 0.2]}, DeepSpeedCPULion),
        ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 3}, DeepSpeedCPUAdagrad),
        ("Lamb", {"min_coeff": 0.2}, FusedLamb),
    ],
)
def test_an_offloaded_optimizer_has_deepspeeds_class_and_the_same_options(kind, params, made):
    params = params | {"lr": 0.3, "weight_decay": 0.4, "maximize": True}
    config = resolved(
        optimizer={"type": kind, "params": params},
        zero_optimization={"stage": 1, "offload_optimizer": {"device": "cpu"}},
    )
    optimizer = build_optimizer(config, [torch.nn.Parameter(torch.ones(2))], torch.nn.Module())
    assert type(optimizer) is made
    assert optimizer.defaults == optimizer_of(kind, **params).defaults
    assert optimizer.defaults["maximize"]


def test_arguments_of_torchs_classes_are_checked():
    with pytest.raises(ConfigError, match=r"optimizer\.params\.momentun: .*'momentum'"):
        optimizer_of("SGD", lr=1, momentun=0.9)
    with pytest.raises(ConfigError, match=r"scheduler\.params\.step_size: is required"):
        schedule_of("StepLR", {})


def scales(overflows, **fp16):
    config = resolved(fp16={"enabled": True, "initial_scale_power": 4, **fp16}).fp16
    scaler, seen = LossScaler(config), []
    for overflow in overflows:
        scaler.update(overflow == "1")
        seen.append(scaler.scale)
        saved, scaler = json.dumps(scaler.state_dict()), LossScaler(config)
        scaler.load_state_dict(json.loads(saved))
    return seen


def test_the_loss_scale_step_for_step_across_saves():
    assert scales("101100000001", loss_scale_window=3) == [16, 16, 8, 4, 4, 4, 4, 8, 8, 8, 16, 16]
    assert scales("10101", consecutive_hysteresis=True) == [16] * 5
    assert scales("1110", loss_scale=128) == [128] * 4
    assert scales("1110", enabled=False) == [1] * 4


def test_an_overflow_at_the_smallest_scale_stops_the_run():
    assert scales("11", hysteresis=1, min_loss_scale=4) == [8, 4]
    with pytest.raises(MylibError, match="smallest loss scale, 4"):
        scales("111", hysteresis=1, min_loss_scale=4)
