"""The user's optimizer and scheduler, and what happens to them in the engine."""

from functools import partial

import pytest
import torch
from torch import optim

import mylib
from mylib.comm import local_device
from tests.engine.harness import STAGES, Job, Stack, assert_same, check_parity, error_of

pytestmark = [pytest.mark.usefixtures("transport"), pytest.mark.alternating]


def in_groups(make):
    def build(model):
        matrices = [each for each in model.parameters() if each.ndim > 1]
        vectors = [each for each in model.parameters() if each.ndim == 1]
        return make([{"params": matrices}, {"params": vectors, "lr": 3e-3, "weight_decay": 0.0}])

    return build


OPTIMIZERS = {
    "Adam": partial(optim.Adam, eps=1e-4),
    "amsgrad": partial(optim.AdamW, eps=1e-4, amsgrad=True),
    "Adagrad": partial(optim.Adagrad, eps=1e-4, lr_decay=0.1, initial_accumulator_value=0.2),
    "SGD": partial(optim.SGD, momentum=0.9, dampening=0.5),
    "RMSprop": partial(optim.RMSprop, eps=1e-3, centered=True),
    "NAdam": partial(optim.NAdam, eps=1e-4),
    "ASGD": optim.ASGD,
    "FusedLion": lambda *args, **kwargs: mylib.optim.FusedLion(*args, **kwargs),
    "FusedLamb": lambda *args, **kwargs: mylib.optim.FusedLamb(*args, eps=1e-4, **kwargs),
}


def job_with(name):
    return Job(Stack, optimizer=in_groups(partial(OPTIMIZERS[name], lr=1e-2, weight_decay=0.1)))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_groups(ranks, name):
    check_parity(ranks, job_with(name), size=3)


def test_a_scheduler_that_changes_rate_and_momentum(ranks):
    scheduler = partial(optim.lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=8)
    check_parity(ranks, Job(Stack, scheduler=scheduler, steps=5, accumulation=2))


def test_parameters_outside_the_optimizer_stay_as_they_are(ranks):
    job = Job(Stack, optimizer=lambda m: optim.SGD(m.blocks[1].parameters(), lr=0.1), clipping=0)
    check_parity(ranks, job)


class RowWise(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each.data -= group["lr"] * each.grad / each.grad.norm(dim=-1, keepdim=True)


class Counting(optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        optim.SGD.step(self)


class ClipsEachTensor(RowWise):
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data -= 0.1 * each.grad * (10 / each.grad.norm()).clamp(max=1)


def test_an_optimizer_with_one_counter_for_all_parameters_is_refused(ranks):
    job = Job(Stack, optimizer=lambda model: Counting(model.parameters(), lr=0.1))
    [error] = ranks(1, error_of, partial(job.start, 1))
    assert error.startswith("ConfigError: Counting") and "keeps 'count'" in error


def test_an_optimizer_that_cannot_step_at_all_is_not_said_to_need_whole_parameters(ranks):
    job = Job(Stack, optimizer=lambda model: optim.LBFGS(model.parameters()))
    [error] = ranks(1, error_of, partial(job.start, 1))
    assert error.startswith("ConfigError: LBFGS fails on a small matrix") and "closure" in error


class Wrapper(optim.Optimizer):
    def __init__(self, params):
        self.inner = optim.SGD(params, lr=0.1)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


class ReadsAFactor(RowWise):
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each.data -= group["lr"] * getattr(each, "factor", 1) * each.grad


def test_a_wrapper_is_refused(ranks):
    job = Job(Stack, optimizer=lambda model: Wrapper(model.parameters()))
    assert "its own SGD" in ranks(1, error_of, partial(job.start, 1))[0]


def test_an_optimizer_finds_the_attributes_of_its_parameters(ranks):
    def labelled():
        model = Stack()
        model.head.weight.factor = 3
        return model

    job = Job(labelled, optimizer=lambda model: ReadsAFactor(model.parameters()))
    check_parity(ranks, job, stages=[1, 3])


def test_the_optimizers_zero_grad_drops_a_bad_batch(ranks):
    def run(stage):
        engine = job.start(stage)
        engine.backward(job.loss(engine, 0, 99))
        engine.optimizer.zero_grad()
        return job.advance(engine).full_state_dict()

    job = Job(Stack)
    for stage in STAGES:
        assert_same(ranks(2, run, stage)[0], job.reference(2))


def test_a_rate_that_differs_by_rank_is_refused(ranks):
    def run():
        engine = Job(Stack).start(1)
        engine.optimizer.param_groups[0]["lr"] = 0.5 + engine.group.rank
        return error_of(lambda: Job(Stack).advance(engine))

    assert all("0.5 on rank 0, and 1.5 on rank 1" in error for error in ranks(2, run))


@pytest.mark.parametrize("name", ["Adam", "NAdam"])
def test_state_from_before_initialize_is_kept(ranks, name):
    job = job_with(name).but(clipping=0, loss=lambda m, rank, i: Job.loss(m, 0, i))

    def run(stage):
        model = job.build().to(local_device())
        optimizer = job.optimizer(model)
        job.loss(model, 0, 0).backward()
        optimizer.step()
        optimizer.zero_grad()
        engine = job.but(optimizer=lambda _: optimizer).start(stage, model)
        return job.advance(engine, steps=2, first=1).full_state_dict()

    for stage in STAGES:
        assert_same(ranks(2, run, stage)[0], job.reference(2))


def test_the_optimizer_stays_the_users(ranks):
    def run():
        job = Job(Stack)
        model = job.build()
        optimizer = job.optimizer(model)
        engine = job.advance(job.but(optimizer=lambda _: optimizer).start(2, model), steps=1)
        assert engine.optimizer is optimizer and type(optimizer) is optim.AdamW
        assert list(map(id, optimizer.param_groups[0]["params"])) == list(
            map(id, model.parameters())
        )
        before = engine.full_state_dict()
        optimizer.param_groups[0]["lr"] = 0.0
        after = job.advance(engine, steps=1).full_state_dict()
        assert before is None or all(map(torch.equal, before.values(), after.values()))
        state = optimizer.state_dict()["state"].values()
        assert all(entry["step"] == 2 for entry in state)
        assert [entry["exp_avg"].shape for entry in state] == [p.shape for p in model.parameters()]
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
        return error_of(lambda: job.advance(engine))

    assert all("Group 1 of the optimizer has a tensor of shape (1,)" in e for e in ranks(2, run))
