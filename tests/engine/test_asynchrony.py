"""The engine is right when work ends late, and needs each wait."""

import contextlib
import gc

import pytest
import torch

from mylib import ops
from mylib.errors import MylibError
from tests.engine.harness import Job, adamw, assert_same, inputs, lamb, sized_for_a_gpu
from tests.engine.late import ZERO, running_late
from tests.engine.test_frozen_weights import KEY, rounded
from tests.engine.test_placement import Wide, offloaded
from tests.engine.test_whole_matrices import Preconditioned
from tests.engine.test_zeropp import WEIGHTS, with_rounded_weights

pytestmark = pytest.mark.cpu

CASES = [
    (0, adamw, "none", "none"),
    (1, adamw, "cpu", "none"),
    (1, lamb, "cpu", "none"),
    CLIPS_ITSELF := (2, adamw, "none", "none"),
    (2, lamb, "none", "none"),
    (2, adamw, "cpu", "none"),
    (0, Preconditioned, "none", "none"),  # Muon goes to its owners by the same calls.
    (3, adamw, "none", "none"),
    (3, adamw, "cpu", "cpu"),
    (3, adamw, "none", "cpu"),
    (3, lamb, "none", "cpu"),
    (3, adamw, "nvme", "nvme"),
    ON_A_CPU := (3, adamw, "none", "nvme"),
    ENCODED := (3, adamw, "cpu", "nvme"),
    REPLICATED := (2, lamb, "cpu", "none"),
    ROUNDED := (3, adamw, "nvme", "cpu"),
]


class Shortening(Wide):
    """Drops its last block now and then, which leaves a prefetch unused."""

    def forward(self, x, micro):
        x = self.stem(x)
        for block in self.blocks[: 2 if micro == 3 else 3]:
            x = block(x)
        return self.head(x)


JOB = Job(
    Shortening,
    lambda model, rank, micro: model(inputs(rank, micro), micro).square().mean(),
    steps=2,
    accumulation=2,
)


@pytest.fixture(autouse=True)
def gpu_transport(monkeypatch):
    monkeypatch.setenv("MYLIB_TRANSPORT", "torch")


def with_frozen_stem(change=torch.clone):
    model = Shortening()
    model.stem[0].weight = torch.nn.Parameter(change(model.stem[0].weight), requires_grad=False)
    return model


def reference_for(case):
    job = JOB.but(model=lambda: with_frozen_stem(rounded)) if case == ENCODED else JOB
    if case == ROUNDED:
        job = job.but(
            loss=lambda model, rank, micro: with_rounded_weights(model, rank, micro, micro)
        )
    return job.but(optimizer=case[1]).reference(2)


def train_late(case, folder, removed=None):
    stage, optimizer, *places = case
    job = offloaded(JOB.but(optimizer=optimizer), folder, *places)
    job = job.but(zero=job.zero | {"reduce_bucket_size": 200})
    if case == ENCODED:
        job = job.but(model=with_frozen_stem, zero=job.zero | {KEY: True})
    if case == REPLICATED:
        job = job.but(zero=job.zero | {"shard_ranks": 1})
    if case == ROUNDED:
        job = job.but(zero=job.zero | WEIGHTS)
    with running_late(removed, as_a_gpu=case != ON_A_CPU) as lateness:
        engine = job.start(stage)
        for micro in range(job.steps * job.accumulation):
            loss = job.loss(engine, engine.group.rank, micro)
            lateness.catch_up()
            engine.backward(loss)
            if case == CLIPS_ITSELF and engine.is_gradient_accumulation_boundary():
                torch.nn.utils.clip_grad_norm_(engine.parameters(), job.clipping)
                engine.max_grad_norm = 0
            engine.step()
        weights = engine.full_state_dict()
        # A rank that doesn't own a parameter has a copy of this state, which no update reads.
        sides = [side for each in engine.optimizer.state.values() for side in each.get("sides", ())]
        assert all(side.isfinite().all() for side in sides)
        return weights, lateness.sites


@pytest.mark.parametrize("case", [case for case in CASES if case[0] == 3])
def test_late_work_gives_the_reference_with_several_units_prefetched(ranks, tmp_path, case):
    def run():
        with sized_for_a_gpu():
            return train_late(case, tmp_path)[0]

    assert_same(ranks(2, run)[0], reference_for(case))


def test_late_work_gives_the_reference_and_every_wait_is_needed(ranks, tmp_path):
    expected, cases_by_site = {case: reference_for(case) for case in CASES}, {}
    for case in CASES:
        weights, sites = ranks(2, train_late, case, tmp_path)[0]
        assert_same(weights, expected[case], context=case)
        for site in sites:
            cases_by_site.setdefault(site, []).append(case)

    def is_wrong_without(site, case, right):
        with contextlib.suppress(AssertionError, RuntimeError, MylibError):
            weights, _ = train_late(case, tmp_path, removed=site)
            if weights is not None:
                assert_same(weights, right)
            return False
        return True

    for site, cases in cases_by_site.items():
        if [name for name, _ in site] == ["params/sharded_bucket.py", "params/gatherer.py"]:
            continue  # A read ahead that is given up: the wait only keeps its buffer alive.
        wrong = (ranks(2, is_wrong_without, site, case, expected[case])[0] for case in cases)
        assert any(wrong), site

    # zero.Init's waits follow their starts. The overlap and the offloader run only on GPUs, and
    # their own files in tests/gpu remove their waits.
    written = {
        (str(path.relative_to(ZERO)), number)
        for path in ZERO.rglob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if ".wait()" in line
        and path.name not in ("partitioning.py", "overlap.py", "offloader.py")
        and "abandoned" not in line
    }
    assert {name.split("/")[0] for name, _ in written} >= {"params", "grads", "storage", "update"}
    assert written <= {line for site in cases_by_site for line in site}


def calls_in_a_step(job, stage):
    engine, calls = job.advance(job.start(stage), steps=2), []
    gc.collect()  # An earlier test's engine would also look at its own gradients in each pass.

    def count(patch, owner, name, size=lambda *args: 0):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *a, **k: calls.append((name, size(*a))) or real(*a, **k))

    with pytest.MonkeyPatch.context() as patch:
        for name in ("start_all_gather", "start_reduce_scatter"):
            count(patch, engine.group.transport, name, lambda whole, _: whole.numel())
        for name in ("update", "reduce"):
            count(patch, ops, name)
        for name in ("item", "tolist", "cpu", "__float__", "__bool__"):
            count(patch, torch.Tensor, name)
        job.advance(engine, steps=1)
    buckets = engine.state.buckets
    return calls, len(buckets), sum(each.layout.numel for each in buckets)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("accumulation", [1, 4])
def test_what_a_step_sends_and_how_often_it_waits_for_the_device(ranks, stage, accumulation):
    """These counts, unlike timings, carry over to GPUs."""
    job = Job(
        lambda: torch.nn.Sequential(
            *(torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Linear(64, 8)) for _ in range(6))
        ),
        accumulation=accumulation,
        zero={"reduce_bucket_size": 10**6},
    )

    calls, buckets, numel = ranks(2, calls_in_a_step, job, stage)[0]
    names = [name for name, _ in calls]
    reductions = accumulation if stage >= 2 else 1
    gathers = 2 * accumulation if stage == 3 else 1
    assert sum(size for _, size in calls) == (reductions + gathers) * numel
    assert names.count("start_reduce_scatter") == names.count("reduce") == reductions * buckets
    assert names.count("start_all_gather") == gathers * buckets
    assert names.count("update") == buckets
    assert [
        name
        for name in names
        if name not in ("start_all_gather", "start_reduce_scatter", "update", "reduce")
    ] == ["tolist"]
