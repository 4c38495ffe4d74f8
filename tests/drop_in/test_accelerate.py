"""accelerate's own Accelerator with a DeepSpeedPlugin, against itself without ZeRO."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from mylib import comm
from tests.drop_in.scripts import CONFIGS, config_for
from tests.hf.scripts import assert_close, assert_equal, is_sharded, whole_weights

pytestmark = pytest.mark.slow

ADAM = {"lr": 1e-2, "weight_decay": 0.1}


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8)
    )


def batches():
    return DataLoader(torch.randn(24, 8, generator=torch.Generator().manual_seed(0)), batch_size=2)


def accelerator_for(config, teacher=None):
    from accelerate import Accelerator, DeepSpeedPlugin

    comm.join()
    if config is None:
        return Accelerator(cpu=True, gradient_accumulation_steps=2)
    plugins = {
        name: DeepSpeedPlugin(hf_ds_config=copy.deepcopy(each))
        for name, each in {"student": config, "teacher": teacher}.items()
        if each
    }
    return Accelerator(deepspeed_plugins=plugins, gradient_accumulation_steps=2)


def epoch(accelerator, model, optimizer, loader, scheduler, target=torch.sin):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(10 * (model(batch) - target(batch)).square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


def prepared(accelerator):
    model = network(0)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return accelerator.prepare(model, optimizer, batches(), scheduler)


def train(config, folder, resumes=False):
    accelerator = accelerator_for(config)
    parts = prepared(accelerator)
    if resumes:
        accelerator.load_state(folder)
    else:
        epoch(accelerator, *parts)
        accelerator.save_state(folder)
    epoch(accelerator, *parts)
    whole = accelerator.get_state_dict(parts[0])
    return whole and {name: value.cpu() for name, value in whole.items()}


def test_a_loop_trains_saves_and_resumes(stock_ranks, tmp_path):
    expected = stock_ranks(train, None, tmp_path / "plain")
    for name, config in CONFIGS.items():
        weights = stock_ranks(train, config, tmp_path / name)
        assert_close(weights, expected)
        assert_equal(stock_ranks(train, config, tmp_path / name, resumes=True), weights)


def test_the_dummy_optimizer(stock_ranks):
    def script(config):
        from accelerate.utils import DummyOptim, DummyScheduler

        accelerator, model = accelerator_for(config), network(0)
        if config:
            optimizer = DummyOptim(model.parameters(), **ADAM)
            scheduler = DummyScheduler(optimizer, lr_scheduler_callable=constant)
        else:
            optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
            scheduler = constant(optimizer)
        epoch(accelerator, *accelerator.prepare(model, optimizer, batches(), scheduler))
        return whole_weights(model)

    def constant(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)

    block = {"type": "AdamW", "params": dict.fromkeys(ADAM, "auto")}
    assert_close(stock_ranks(script, config_for(3, optimizer=block)), stock_ranks(script, None))


def test_a_student_and_its_sharded_teacher(stock_ranks):
    def script(config):
        sharded = config_for(3) | {"train_micro_batch_size_per_gpu": 2}
        accelerator, teacher = accelerator_for(config, sharded), network(1)
        parts = prepared(accelerator)
        if config:
            accelerator.state.select_deepspeed_plugin("teacher")
            teacher = accelerator.prepare(teacher)
            accelerator.state.select_deepspeed_plugin("student")
        else:
            teacher.to(accelerator.device)
        epoch(accelerator, *parts, target=torch.no_grad()(teacher))
        assert not config or is_sharded(teacher)
        return whole_weights(accelerator.unwrap_model(parts[0]))

    expected = stock_ranks(script, None)
    for stage in (2, 3):
        assert_close(stock_ranks(script, config_for(stage)), expected)
