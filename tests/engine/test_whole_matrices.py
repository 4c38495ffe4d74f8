"""Optimizers that need whole matrices give one process's result, wherever the state is."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

import mylib
from mylib.optim.newton_schulz import NewtonSchulz
from tests.devices import DEVICE
from tests.engine.harness import Job, Stack, assert_same, check_parity, error_of
from tests.engine.late import small_tiles
from tests.engine.test_optimizers import ClipsEachTensor, RowWise
from tests.engine.test_placement import offloaded

pytestmark = [pytest.mark.usefixtures("transport"), pytest.mark.alternating]

# Another order of summing may round an element of Muon's bf16 direction the other way, and the
# iteration spreads that. In one process, a loss that is larger by 1e-7 of itself changes these
# weights by up to 6e-5 under our Muon, and 9e-4 under torch's. Three steps move them by 5e-2.
TOLERANCES = {"Muon": 4e-4, "torch's Muon": 2e-3}


class Network(nn.Module):
    """Its gradients have full rank. In any other direction, Muon would magnify mere rounding."""

    def __init__(self, width=19):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(8, n), nn.Tanh(), nn.Linear(n, 8)) for n in (width, 21))
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Linear(8, 24)
        self.unused = nn.Linear(8, 8)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def loss_of(model, rank, micro):
    data = torch.randn(32, 32, generator=torch.Generator().manual_seed(1000 * micro + rank))
    x, targets = data.to(DEVICE).split([8, 24], dim=1)
    return (model(x.to(next(model.parameters()).dtype)) - targets).square().mean()


def same_loss(model, _rank, micro):
    """Every rank has the same batch, so the mean of two ranks' gradients is exact."""
    return loss_of(model, 0, micro)


def matrices_of(model):
    return [each for each in model.parameters() if each.ndim > 1]


def vectors_of(model):
    return [each for each in model.parameters() if each.ndim == 1]


def muon(model):
    adam = {"params": vectors_of(model), "use_muon": False, "lr": 1e-2, "eps": 1e-4}
    return mylib.optim.Muon([{"params": matrices_of(model)}, adam], weight_decay=0.5)


def torchs_muon(model):
    first, *rest = matrices_of(model)
    options = {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw", "lr": 3e-3}
    return optim.Muon([{"params": rest}, {"params": [first], **options}], lr=0.02, weight_decay=0.5)


class Preconditioned(optim.Optimizer):
    """It has what Shampoo and SOAP have: lists of matrices, a late array, None and a flag."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.05})
        for each in self.param_groups[0]["params"]:
            self.state[each]["is_matrix"] = each.ndim > 1

    def step(self):
        for each in self.param_groups[0]["params"]:
            if each.grad is not None:
                each.data -= self.param_groups[0]["lr"] * self.direction(
                    each.grad, self.state[each]
                )

    def direction(self, grad, state):
        if not state["is_matrix"]:
            return grad
        if "sides" not in state:
            state.update(sides=[torch.eye(n, device=grad.device) for n in grad.shape], spare=None)
            return grad
        assert state["spare"] is None
        left, right = state["sides"]
        left.lerp_(grad @ grad.T, 0.1), right.lerp_(grad.T @ grad, 0.1)
        state["average"] = state.get("average", grad).lerp(left @ grad @ right, 0.5)
        return state["average"] / (1 + state["average"].norm())


OPTIMIZERS = {
    "Muon": muon,
    "torch's Muon": torchs_muon,
    "torch's Adafactor": lambda model: optim.Adafactor(model.parameters(), weight_decay=0.1),
    "Preconditioned": Preconditioned,
    "ClipsEachTensor": lambda model: ClipsEachTensor(model.blocks.parameters()),
}
WITH_STATE = ["Muon", "torch's Muon", "torch's Adafactor", "Preconditioned"]


def job_with(name, **changes):
    if name.startswith("torch's") and not hasattr(optim, name.split()[1]):
        pytest.skip(f"this torch has no {name.split()[1]}")
    # These leave out some parameters, which the reference's clipping would count.
    clipping = 0 if name in ("torch's Muon", "ClipsEachTensor") else 0.05
    return Job(Network, loss_of, optimizer=OPTIMIZERS[name], clipping=clipping).but(**changes)


def tolerance_of(name):
    return TOLERANCES.get(name, 5e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_stage_gives_one_processs_result(ranks, name):
    check_parity(ranks, job_with(name, accumulation=2), size=3, tolerance=tolerance_of(name))


@pytest.mark.parametrize("name", WITH_STATE)
def test_ranks_stages_and_placements_change_no_bit(ranks, tmp_path, name):
    job = job_with(name, model=partial(Network, 300), clipping=0, loss=same_loss)

    def run():
        with small_tiles():
            places = [(0, "none", "none"), (2, "cpu", "none"), (3, "nvme", "nvme")]
            return [offloaded(job, tmp_path, *rest).train(stage) for stage, *rest in places]

    [expected] = ranks(1, job.train, 1)
    assert_same(expected, job.reference(1), tolerance_of(name))
    for found in ranks(2, run)[0]:
        assert_same(found, expected, tolerance=0)


@pytest.mark.parametrize("name", ["Muon", "Preconditioned"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_16_bits(ranks, tmp_path, name, precision):
    scale = {"loss_scale": 128} if precision == "fp16" else {}
    job = job_with(name, steps=2, config={precision: {"enabled": True, **scale}})
    dtype = torch.float16 if scale else torch.bfloat16
    expected = job.mixed_reference(1, dtype, scale.get("loss_scale", 1))
    job = job.but(loss=same_loss)
    for stage, each in [(1, job), (3, offloaded(job, tmp_path, "cpu", "cpu"))]:
        assert_same(ranks(2, each.train, stage)[0], expected, tolerance_of(name))


@pytest.mark.parametrize("master_bits", [24, 16])
def test_muon_with_8_bit_state_and_compact_masters(ranks, tmp_path, master_bits):
    exact = job_with("Muon", model=partial(Network, 300), clipping=0, loss=same_loss)
    exact = exact.but(config={"bf16": {"enabled": True}})
    bits = {"optimizer_state_bits": 8, "master_weight_bits": master_bits}

    def train(stage, *places):
        job = offloaded(exact, tmp_path, *places)
        with small_tiles():
            return job.but(zero=job.zero | bits).train(stage)

    [compact], [expected] = ranks(1, train, 1, "none", "none"), ranks(1, exact.train, 1)
    for placement in [(0, "none", "none"), (3, "nvme", "nvme")]:
        assert_same(ranks(2, train, *placement)[0], compact, tolerance=0)
    found, right, start = (
        each["blocks.1.0.weight"] for each in (compact, expected, exact.build().state_dict())
    )
    assert 0 < (found - right).norm() < 0.2 * (right - start).norm()


def test_clipping_comes_before_the_momentum_and_leaves_the_updates_size(ranks):
    def first_step(clipping):
        job = job_with("Muon", clipping=clipping, steps=1)
        engine = job.advance(job.start(2))
        momentum = engine.optimizer.state[engine.module.head.weight]["momentum_buffer"]
        return float(momentum.norm()), engine.full_state_dict()

    (free, weights), (clipped, clipped_weights) = (ranks(2, first_step, c)[0] for c in (0, 1e-3))
    assert clipped < free / 100
    torch.testing.assert_close(
        clipped_weights["head.weight"], weights["head.weight"], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("muon_is_first", [True, False])
def test_torchs_muon_beside_adamw(ranks, muon_is_first):
    job = job_with("torch's Muon", loss=same_loss)

    def train(stage):
        model = job.build().to(DEVICE)
        both = [torchs_muon(model), optim.AdamW(vectors_of(model), lr=1e-2, eps=1e-4)]
        if stage is not None:
            engine = job.but(optimizer=lambda _: both[not muon_is_first]).start(stage, model)
        for micro in range(3):
            job.loss(model, 0, micro).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            for each in both:
                each.step()
                each.zero_grad()
        state = both[0].state[model.head.weight]
        assert list(state) == ["momentum_buffer"]
        assert getattr(state["momentum_buffer"], "is_sharded", False) == (stage is not None)
        return model.state_dict() if stage is None else engine.full_state_dict()

    [expected] = ranks(1, train, None)
    for stage in (1, 3):
        assert_same(ranks(2, train, stage)[0], expected, TOLERANCES["torch's Muon"])


@pytest.mark.parametrize("name", WITH_STATE)
def test_the_state_and_its_dict_are_plain_torchs_on_every_rank(ranks, name):
    job = job_with(name, clipping=0, loss=same_loss)

    def run(stage):
        model = job.build().to(DEVICE)
        optimizer = job.optimizer(model)

        def step(micro):
            job.loss(model, 0, micro).backward()
            optimizer.step()
            optimizer.zero_grad()

        step(0)
        if stage is not None:
            job.but(optimizer=lambda _: optimizer).start(stage, model)
        step(1)
        saved = copy.deepcopy(optimizer.state_dict())
        step(2)
        optimizer.load_state_dict(saved)
        optimizer.state[model.blocks[0][0].weight] = {"is_matrix": True} if "Pre" in name else {}
        for value in optimizer.state[model.head.weight].values():
            if isinstance(value, torch.Tensor) and value.ndim:
                value.mul_(2)
        step(3)
        state = optimizer.state_dict()["state"].items()
        return {n: {k: v for k, v in entry.items() if v is not None} for n, entry in state}

    [expected] = ranks(1, run, None)
    for found in ranks(2, run, 2):
        torch.testing.assert_close(found, expected, atol=tolerance_of(name), rtol=0)


@pytest.mark.parametrize(("name", "steps"), [*((n, 2) for n in WITH_STATE), ("Preconditioned", 1)])
def test_a_save_resumes_exactly_on_other_ranks_and_stages(ranks, tmp_path, name, steps):
    job = job_with(name, model=partial(Network, 300), clipping=0, loss=same_loss)

    def save():
        engine = job.advance(job.start(2), steps)
        engine.save_checkpoint(tmp_path)
        return job.advance(engine, 2, first=steps).full_state_dict()

    def resume(stage, steps_before):
        engine = job.advance(job.start(stage), steps_before)
        engine.load_checkpoint(tmp_path)
        return job.advance(engine, 2, first=steps).full_state_dict()

    expected = ranks(2, save)[0]
    assert_same(ranks(1, resume, 0, 0)[0], expected, tolerance=0)
    assert_same(ranks(2, resume, 3, 3)[0], expected, tolerance=0)


def test_the_configs_muon_in_8_bits_resumes_unless_a_matrix_has_changed_sides(ranks, tmp_path):
    config = {"optimizer": {"type": "Muon"}, "bf16": {"enabled": True}}
    bits = {"optimizer_state_bits": 8, "master_weight_bits": 24}
    job = Job(Network, same_loss, lambda _: None, steps=2, clipping=0, config=config, zero=bits)

    def save():
        engine = job.advance(job.start(2))
        engine.save_checkpoint(tmp_path)
        return job.advance(engine, first=2).full_state_dict()

    def resume(use_muon):
        model = job.build()
        model.head.weight.use_muon = use_muon
        engine = job.start(3, model)
        engine.load_checkpoint(tmp_path)
        return job.advance(engine, first=2).full_state_dict()

    expected = ranks(2, save)[0]
    assert_same(ranks(1, resume, True)[0], expected, tolerance=0)
    assert "head.weight has no exp_avg" in ranks(1, error_of, partial(resume, False))[0]


def test_a_model_from_the_meta_device_keeps_its_heads(ranks):
    def run():
        with torch.device("meta"):
            model = Network()
        model.head.weight.muon_num_heads = 4
        job = job_with("Muon", optimizer=lambda _: None, config={"optimizer": {"type": "Muon"}})
        return job.advance(job.start(3, model), steps=1).module.head.weight.muon_num_heads

    assert ranks(1, run) == [4]


@pytest.mark.parametrize("name", ["Muon", "torch's Adafactor"])
def test_the_state_takes_only_the_room_that_it_needs(ranks, name):
    job = job_with(name, model=partial(Network, 3000), steps=1, zero={"reduce_bucket_size": 10**6})

    def elements(stage):
        state = job.advance(job.start(stage)).state.binding.state
        return sum(s.numel for s in state.shards.values() for k in state.keys if k in s.arrays)

    model = job.build()
    needed = sum(each.numel() * (3 - each.ndim) for each in model.parameters()) * (name == "Muon")
    for stage in (1, 3):
        assert needed <= sum(ranks(2, elements, stage)) <= 1.15 * needed


@pytest.mark.parametrize("stage", [0, 2])
def test_each_matrix_is_orthogonalized_once_with_two_collectives_for_all(ranks, stage):
    job = job_with("Muon", steps=1, zero={"reduce_bucket_size": 10**6})

    def run():
        engine, calls = job.start(stage), []
        with pytest.MonkeyPatch.context() as patch:
            for holder, name in [(NewtonSchulz, "__call__"), (engine.group, "start_all_to_all")]:
                real = getattr(holder, name)
                patch.setattr(holder, name, lambda *a, f=real: calls.append(a[0]) or f(*a))
            job.advance(engine)
        costs = [each.cost for each in calls if isinstance(each, NewtonSchulz)]
        return costs, len(calls) - len(costs)

    (first, collectives), (second, _) = ranks(2, run)
    assert len(first + second) == len(matrices_of(job.build())) - 1 and collectives == 2
    assert abs(sum(first) - sum(second)) <= max(first + second)


class Prodigal(RowWise):
    def step(self):
        parameters = self.param_groups[0]["params"]
        norm = sum(each.grad.square().sum() for each in parameters) ** 0.5
        for each in parameters:
            each.data -= 0.1 * each.grad * (1e4 / norm).clamp(max=1)


class CountsInItsState(RowWise):
    def step(self):
        self.state["k"] = self.state.get("k", 0) + 1
        RowWise.step(self)


class Distributed(RowWise):
    def step(self):
        RowWise.step(self)
        for each in self.param_groups[0]["params"]:
            torch.distributed.broadcast(each, 0)


class FailsForOneShape(RowWise):
    def step(self):
        for each in self.param_groups[0]["params"]:
            assert each.shape != (3, 8), "no such shape"
        RowWise.step(self)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (Prodigal, "updates one differently when the others change"),
        (CountsInItsState, "keeps 'k' for all of them together"),
        # The simulated GPU takes its collectives before they reach torch's dispatcher.
        pytest.param(Distributed, "calls torch.distributed", marks=pytest.mark.cpu),
    ],
)
def test_what_cannot_go_one_matrix_at_a_time_is_refused_at_the_start(ranks, kind, text):
    job = Job(Stack, optimizer=lambda model: kind(model.parameters()))
    for error in ranks(2, error_of, partial(job.start, 1)):
        assert error.startswith(f"ConfigError: {kind.__name__}") and text in error


def test_an_owners_error_reaches_every_rank(ranks):
    job = Job(Stack, optimizer=lambda model: FailsForOneShape(model.parameters()))
    owners, others = sorted(ranks(2, error_of, partial(job.train, 2)))
    assert owners.startswith("AssertionError: no such shape")
    assert "FailsForOneShape failed on rank" in others and "'head.weight'" in others
