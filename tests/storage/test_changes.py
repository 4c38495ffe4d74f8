"""A run that resumes says so, and a setting that the user changed takes effect or is refused."""

import shutil
from unittest import mock

import pytest
import torch
from torch.optim import lr_scheduler

import mylib
from mylib.optim.schedules import WarmupCosineLR
from tests.engine.harness import Job, Stack, assert_same, error_of, squared_output
from tests.storage import test_version_1 as version_1
from tests.storage.jobs import with_warnings

BEFORE, AFTER = 3, 2


def adamw(**options):
    options = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1} | options
    return lambda model: torch.optim.AdamW(model.parameters(), **options)


def scheduled(kind, *args, lr=1e-2):
    return {"optimizer": adamw(lr=lr), "scheduler": lambda optimizer: kind(optimizer, *args)}


def warm_up_then_decay(optimizer, milestone, gamma=0.8):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, gamma)]
    return lr_scheduler.SequentialLR(optimizer, parts, [milestone])


def chained(optimizer, factor):
    part = lr_scheduler.MultiplicativeLR(optimizer, lambda _: factor)
    return lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(optimizer, 0.8), part])


CHANGES = {
    "lr is 0.03, not 0.01": ({}, {"optimizer": adamw(lr=0.03)}),
    "weight_decay is 0.5": ({}, {"optimizer": adamw(weight_decay=0.5)}),
    "betas is [0.5, 0.9]": ({}, {"optimizer": adamw(betas=(0.5, 0.9))}),
    "lr is 0.05": tuple(scheduled(lr_scheduler.ExponentialLR, 0.8, lr=lr) for lr in (0.01, 0.05)),
    "gamma is 0.5": tuple(scheduled(lr_scheduler.ExponentialLR, each) for each in (0.8, 0.5)),
    "T_max is 9": tuple(scheduled(lr_scheduler.CosineAnnealingLR, each) for each in (4, 9)),
    "max_lr is 0.2": tuple(scheduled(lr_scheduler.OneCycleLR, each, 9) for each in (0.1, 0.2)),
    "_milestones is [4]": tuple(scheduled(warm_up_then_decay, each) for each in (2, 4)),
    "another function": tuple(
        scheduled(lr_scheduler.LambdaLR, lambda step, n=n: 1 - step / n) for n in (6, 20)
    ),
    "has another function": tuple(
        scheduled(lr_scheduler.MultiplicativeLR, lambda _, f=f: f) for f in (0.9, 0.5)
    ),
    "scheduler has another function": tuple(scheduled(chained, each) for each in (0.9, 0.5)),
    "effect: the scheduler's _schedulers[1].gamma is 0.5, not 0.8.": tuple(
        scheduled(warm_up_then_decay, 2, each) for each in (0.8, 0.5)
    ),
    "no schedule now": (scheduled(lr_scheduler.ExponentialLR, 0.8), {}),
    "Resumed from step 3": tuple(
        scheduled(WarmupCosineLR, 9, 0.1, 2, lr=lr) for lr in (0.01, 0.05)
    ),
}


def in_plain_torch(old, new):
    """The new settings, with their schedule at this step, take over the weights and the moments."""
    model, state = old.build(), {}
    for job, steps in [(old, range(BEFORE)), (new, range(BEFORE, BEFORE + AFTER))]:
        optimizer = job.optimizer(model)
        scheduler = job.scheduler and job.scheduler(optimizer)
        for step in range(steps.stop):
            model.zero_grad()
            if step in steps:
                optimizer.state.update(state)
                squared_output(model, 0, step).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
        state = optimizer.state
    return model.state_dict()


@pytest.mark.parametrize("words", CHANGES)
def test_a_changed_setting_takes_effect_and_is_named(ranks, tmp_path, words):
    block = {"checkpoint": {"dir": str(tmp_path), "every_steps": 1}}
    old, new = (Job(Stack, clipping=0, config=block, **each) for each in CHANGES[words])

    def run():
        old.advance(old.start(2), BEFORE).destroy()
        engine, said = with_warnings(lambda: new.start(2))
        new.advance(engine, 1, first=BEFORE).destroy()
        engine, said_next = with_warnings(lambda: new.start(2))
        new.advance(engine, AFTER - 1, first=BEFORE + 1).destroy()
        return engine.full_state_dict(), said, said_next

    ((weights, said, said_next),) = ranks(1, run)
    assert_same(weights, in_plain_torch(old, new))
    assert said.startswith(f"Resumed from step 3, saved in {tmp_path}/global_step3/save-000003.")
    assert words in said
    assert said_next == f"Resumed from step 4, saved in {tmp_path}/global_step4/save-000004."


def test_a_rate_that_the_script_moved_is_no_change(ranks, tmp_path):
    job = Job(Stack, config={"checkpoint": {"dir": str(tmp_path)}})

    def run():
        engine = job.start(0)
        engine.optimizer.param_groups[0]["lr"] /= 4
        engine.save_checkpoint(), engine.destroy()
        (engine := job.but(optimizer=adamw(weight_decay=0.0)).start(0)).destroy()
        return engine.get_lr(), engine.optimizer.param_groups[0]["weight_decay"]

    assert ranks(1, run) == [([0.0025], 0.0)]


def test_a_load_by_hand_follows_the_config_and_treats_an_own_optimizer_as_torch_does(
    ranks, tmp_path
):
    def from_config(lr):
        config = {"train_batch_size": 4, "optimizer": {"type": "AdamW", "params": {"lr": lr}}}
        return mylib.initialize(model=Stack(), config=config)[0]

    def rate_after_load(engine):
        _, said = with_warnings(lambda: engine.load_checkpoint(tmp_path))
        return engine.get_lr(), "lr is 0.5, not 0.01" in said

    def run():
        from_config(0.01).save_checkpoint(tmp_path)
        own = Job(Stack, optimizer=adamw(lr=0.5)).start(0)
        return rate_after_load(from_config(0.5)), rate_after_load(own)

    assert ranks(1, run) == [(([0.5], True), ([0.01], True))]


class Halving:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        self.optimizer.param_groups[0]["lr"] /= 2

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (scheduled(Halving), scheduled(Halving, lr=0.5), "lr is 0.5, not 0.01"),
        (*(scheduled(lr_scheduler.OneCycleLR, 0.1, n) for n in (9, 2)), "total_steps is 2, not 9"),
    ],
)
def test_a_change_that_a_scheduler_can_not_follow_is_refused(ranks, tmp_path, old, new, words):
    block = {"checkpoint": {"dir": str(tmp_path), "every_steps": 4}}
    old, new = (Job(Stack, config=block, **each) for each in (old, new))

    def run():
        old.advance(old.start(0), 4).destroy()
        message = error_of(lambda: new.start(0))
        (engine := old.start(0)).destroy()
        return message, engine.global_steps

    for message, steps in ranks(2, run):
        assert message.startswith("CheckpointError: The run can't resume with these changes")
        assert (words in message, steps) == (True, 4)


@pytest.mark.parametrize(("lr", "gamma"), [(0.05, 0.8), (0.1, 0.8), (0.05, 0.5)])
def test_so_does_a_save_that_does_not_say_how_its_run_began(ranks, tmp_path, lr, gamma):
    block = {"checkpoint": {"dir": str(shutil.copytree(version_1.SAMPLE, tmp_path / "saves"))}}
    job = Job(version_1.Model, config=block, **scheduled(lr_scheduler.ExponentialLR, gamma, lr=lr))

    def run():
        (engine := job.start(0)).destroy()
        return engine.get_lr()

    assert ranks(1, run) == [[pytest.approx(lr * gamma**2)]]


def test_an_engine_that_a_failure_left_half_loaded_refuses_to_go_on(ranks, tmp_path):
    job = Job(Stack)

    def run():
        engine = job.advance(job.start(2), 1)
        engine.save_checkpoint(tmp_path)
        with mock.patch("mylib.engine.random_state.restore", side_effect=OSError("lost")):
            assert "lost" in error_of(lambda: engine.load_checkpoint(tmp_path))
        calls = [job.advance, type(engine).full_state_dict, lambda e: e.save_checkpoint(tmp_path)]
        for call in calls:
            assert "holds parts of two states" in error_of(lambda: call(engine))  # noqa: B023
        engine.load_checkpoint(tmp_path)
        return job.advance(engine, 2, first=1).full_state_dict()

    assert_same(ranks(2, run)[0], job.reference(2))
