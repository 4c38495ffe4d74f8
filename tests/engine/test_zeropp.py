"""ZeRO++ on two machines of two ranks: what is exact stays so, and the rest is only rounded."""

import pytest
import torch
from torch import nn

import mylib
from mylib.comm import bytes_to_other_machines
from mylib.ops import codec
from mylib.utils import safe_get_full_grad, safe_set_full_fp32_param
from mylib.zero.plan import settings
from tests.devices import DEVICE
from tests.engine import test_frozen_weights as frozen
from tests.engine.harness import Block, Job, Stack, assert_same, error_of, inputs, squared_output
from tests.engine.test_frozen_weights import rounded
from tests.engine.test_placement import offloaded
from tests.ranks import pretend_machines

HPZ = {"zero_hpz_partition_size": 2}
WEIGHTS = {"zero_quantized_weights": True}
GRADIENTS = {"zero_quantized_gradients": True}
ALL = HPZ | WEIGHTS | GRADIENTS
BF16 = {"bf16": {"enabled": True}}
JOB = Job(Stack, steps=2)


@pytest.fixture
def machines(ranks):
    """Runs a function on four ranks, and gives rank 0's result."""

    def run(script, *args, sizes=(2, 2)):
        return ranks(4, lambda: pretend_machines(*sizes) or script(*args))[0]

    return run


def as_computed(weights, zero):
    """The weights that a unit's call sees. The root's are never rounded."""
    is_rounded = zero.get("zero_quantized_weights")
    return {n: rounded(w) if is_rounded and "blocks" in n else w for n, w in weights.items()}


def with_rounded_weights(model, rank, micro, *args):
    """For plain torch. The gradients at the rounded weights go to the exact ones."""
    exact = dict(model.named_parameters())
    seen = as_computed({name: each.detach() for name, each in exact.items()}, WEIGHTS)
    weights = {name: seen[name] + (each - each.detach()) for name, each in exact.items()}
    return torch.func.functional_call(model, weights, (inputs(rank, micro), *args)).square().mean()


@pytest.mark.parametrize("zero", [HPZ, WEIGHTS], ids=["hpz", "weights"])
def test_training_gives_plain_torchs_weights_wherever_the_shards_are(machines, tmp_path, zero):
    job = JOB.but(accumulation=2)
    jobs = [job, *(offloaded(job, tmp_path, place, place) for place in ("cpu", "nvme"))]
    loss = with_rounded_weights if "zero_quantized_weights" in zero else squared_output
    expected = job.but(loss=loss).reference(4)
    for found in machines(lambda: [each.but(zero=each.zero | zero).train(3) for each in jobs]):
        assert_same(found, expected)


@pytest.mark.thorough
def test_on_one_machine_weights_are_rounded_alike(machines):
    found = machines(JOB.but(zero=WEIGHTS).train, 3, sizes=(4,))
    assert_same(found, JOB.but(loss=with_rounded_weights).reference(4))


def disturbances(engine, folder):
    """Each yields once it has changed the weights, or might have."""
    model, rank = engine.module, engine.group.rank
    weight = model.blocks[1].up.weight
    JOB.advance(engine, 1)
    yield "an update"
    engine.save_checkpoint(folder)
    with torch.no_grad():
        weight.mul_(1.5)
    yield "an edit"
    weight.data.add_(0.1)
    yield "an edit through .data"
    with mylib.zero.GatheredParameters([weight], modifier_rank=3):
        if rank == 3:
            weight.data.neg_()
    yield "one rank's edit"
    with engine.gathered():
        weight.data.add_(0.1)
    yield "an edit inside engine.gathered()"
    view = weight.data
    yield "the taking of a view"
    view.mul_(0.5)
    yield "an edit through that view"
    view.add_(0.2)
    del view
    yield "an edit through a view that is gone"
    yield "a further call"
    safe_set_full_fp32_param(weight, torch.full(weight.shape, 0.3))
    yield "safe_set_full_fp32_param"
    model.load_state_dict(JOB.build().state_dict())
    yield "load_state_dict"
    engine.backward(JOB.loss(engine, rank, 0) * (torch.nan if rank == 2 else 1))
    engine.step()
    assert engine.skipped_steps == 1
    yield "a skipped step"
    model.blocks[0].requires_grad_(True)
    JOB.advance(engine, 1)
    yield "a thaw"
    engine.offload_states()
    yield "offload_states"
    JOB.advance(engine, 1)
    assert engine.skipped_steps == 1
    yield "an update after that"
    engine.load_checkpoint(folder, load_module_strict=False)
    yield "a load"


@pytest.mark.parametrize(("zero", "place"), [(HPZ, "none"), (ALL, "cpu")], ids=["hpz", "all-cpu"])
def test_the_model_never_computes_with_stale_weights(machines, tmp_path, zero, place):
    def run():
        model = JOB.build()
        model.blocks[0].requires_grad_(False)
        job = offloaded(JOB, tmp_path, place, place)
        engine = job.but(zero=job.zero | zero).start(3, model)
        plain, x = JOB.build().to(engine.device), inputs(0, 0)
        for event in disturbances(engine, tmp_path):
            with torch.no_grad():
                found = engine(x)
            if (weights := engine.full_state_dict()) is not None:
                seen = as_computed(weights, zero)
                if "view" in event:  # Its bucket stays whole, and so exact, until it is released.
                    seen |= {n: w for n, w in weights.items() if n in names_beside(engine)}
                plain.load_state_dict(seen)
                torch.testing.assert_close(found, plain(x), msg=f"stale after {event}")

    def names_beside(engine):
        [bucket] = engine.state.buckets_of([engine.module.blocks[1].up.weight])
        return [spec.name for spec in bucket.specs]

    machines(run)


def test_the_script_and_the_masters_get_only_exact_weights(machines, tmp_path):
    job = JOB.but(optimizer=lambda m: torch.optim.AdamW(m.parameters(), lr=0), config=BF16)

    def run():
        engine = job.advance(job.but(zero=ALL).start(3))
        model, dtype = engine.module, torch.bfloat16
        exact = {name: each.to(DEVICE, dtype) for name, each in job.build().state_dict().items()}

        def look_from_inside(block, *_):
            with mylib.zero.GatheredParameters([block.up.weight]):
                assert torch.equal(block.up.weight, exact["blocks.1.up.weight"])
            # The next block is on its way, in 8 bits.
            assert torch.equal(model.blocks[2].up.weight, exact["blocks.2.up.weight"])

        with model.blocks[1].up.register_forward_hook(lambda *_: look_from_inside(model.blocks[1])):
            job.advance(engine, 1)
        loss = job.loss(engine, 0, 0)
        assert_same({n: p.detach().clone() for n, p in model.named_parameters()}, exact, 0)
        engine.backward(loss)
        engine.step()
        with engine.gathered():
            kept = model.state_dict()
        job.loss(engine, 0, 0)
        assert_same(kept, exact, 0)
        engine.save_checkpoint(tmp_path)
        other = job.start(1)
        other.load_checkpoint(tmp_path)
        return engine.full_state_dict(), other.full_state_dict()

    for found in machines(run):
        assert_same(found, job.build().state_dict(), 0)


class Shrinking(Block):
    def forward(self, x):
        self.up.weight.data.mul_(0.9)
        return super().forward(x)


@pytest.mark.thorough
def test_a_units_edit_of_its_own_weights_is_kept_or_refused(machines):
    job = JOB.but(model=lambda: Stack(Shrinking))
    assert_same(machines(job.but(zero=HPZ).train, 3), machines(job.train, 3), 0)
    error = machines(lambda: error_of(lambda: job.but(zero=WEIGHTS).train(3)))
    assert "up.weight" in error and "rounded for zero_quantized_weights" in error


@pytest.mark.thorough
def test_an_edit_of_one_shard_is_refused_while_there_is_a_second_copy(machines):
    def run():
        engine = JOB.but(zero=HPZ | {"reduce_bucket_size": 10**6}).start(3)
        shards = [each.ds_tensor for each in engine.module.blocks[0].parameters()]
        JOB.advance(engine)  # Reading it is fine.
        engine(inputs(0, 0))
        for shard in shards:
            shard.data.add_(1)
        return error_of(lambda: engine(inputs(0, 0)))

    assert "through ds_tensor" in machines(run)


@pytest.mark.thorough
def test_a_weight_with_an_infinity_is_not_rounded(machines):
    class Masked(Block):
        def __init__(self):
            super().__init__()
            self.mask = nn.Parameter(torch.tensor([-torch.inf] + [0.0] * 7), requires_grad=False)

        def forward(self, x):
            return super().forward(x) * self.mask.exp()

    job = JOB.but(model=lambda: Stack(Masked), zero=ALL)
    assert machines(lambda: job.advance(job.start(3)).skipped_steps) == 0


@pytest.mark.thorough
def test_8_bit_frozen_weights_are_copied_as_they_are_stored_and_may_thaw(machines):
    def run(zero):
        job = Job(frozen.Model, frozen.loss, steps=2, zero={frozen.KEY: True} | zero)
        engine = job.advance(job.start(3))
        engine.module.blocks[0].up.weight.requires_grad_(True)
        return job.advance(engine, first=2).full_state_dict()

    assert_same(machines(run, HPZ), machines(run, {}), 0)


def test_4_bit_blocks_round_to_the_nearest_level_and_keep_an_overflow():
    values = torch.randn(6, codec.BLOCK) * torch.tensor([1e-30, 1, 1e30, 0, 1, 1]).view(-1, 1)
    values[4, 3], values[5, 20] = torch.inf, torch.nan
    blocks = codec.encoded_in_4_bits(values.to(DEVICE))
    found = codec.decoded_from_4_bits(blocks).view_as(values).cpu()
    assert len(blocks) == 6 * 18 and found[4:].isnan().all()
    half_a_level = values[:4].abs().amax(1, keepdim=True) / 14 * (1 + 2**-8)
    assert ((found - values)[:4].abs() <= half_a_level).all()


def gradient_errors(zero, config, factors):
    """With the weights held still: each step's error in one gradient, as a share of its norm."""
    job = JOB.but(
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0), config=config, clipping=0
    )

    def gradients(engine, factors):
        for factor in factors:
            engine.backward(job.loss(engine, engine.group.rank, 0) * factor)
            yield safe_get_full_grad(engine.module.blocks[0].up.weight).cpu()
            engine.step()

    [exact] = gradients(job.start(3), [1])
    return [
        (each - exact) / exact.norm() for each in gradients(job.but(zero=zero).start(3), factors)
    ]


GROWING_SCALE = {"fp16": {"enabled": True, "initial_scale_power": 2, "loss_scale_window": 1}}


@pytest.mark.parametrize(
    ("config", "sizes"),
    [(GROWING_SCALE, (2, 2)), pytest.param({}, (4,), marks=pytest.mark.thorough)],
    ids=["a loss scale that doubles", "one machine"],
)
def test_error_feedback_makes_up_for_the_rounding_in_later_steps(machines, config, sizes):
    errors = machines(gradient_errors, GRADIENTS, config, [1] * 10, sizes=sizes)
    first = errors[0].norm()
    assert 0.02 < first < 0.2
    # With no feedback the sum would be 10 times the first.
    assert sum(errors).norm() < 1.5 * first


def test_an_overflow_a_spike_and_a_zero_leave_little_in_the_feedback(machines):
    factors = [1, torch.inf, 1, torch.nan, 1, 1e4, 1, 1, 0]
    errors = machines(gradient_errors, GRADIENTS, {}, factors)
    assert not errors[1].isfinite().any() and not errors[3].isfinite().any()
    assert torch.equal(errors[2], errors[0]) and torch.equal(errors[4], errors[0])
    assert errors[6].norm() < 4 and errors[7].norm() < 0.4
    assert errors[8].norm() == pytest.approx(1)


@pytest.mark.parametrize("place", ["none", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_a_resume_is_exact_and_the_save_opens_on_another_layout(machines, ranks, tmp_path, place):
    job = JOB.but(accumulation=2, config=BF16)
    ours = offloaded(job, tmp_path, place, place)
    ours = ours.but(zero=ours.zero | ALL)

    def run():
        engine = job.advance(ours.start(3))
        engine.save_checkpoint(tmp_path)
        saved = engine.full_state_dict()
        first = job.advance(engine, first=2).full_state_dict()
        engine.load_checkpoint(tmp_path)
        job.advance(engine, 1, first=2).offload_states()
        return saved, first, job.advance(engine, 1, first=3).full_state_dict()

    def load_elsewhere():
        engine = job.start(2)
        engine.load_checkpoint(tmp_path)
        return engine.full_state_dict()

    saved, first, second = machines(run)
    assert_same(second, first, 0)
    assert_same(ranks(2, load_elsewhere)[0], saved, 0)


@pytest.mark.thorough
def test_a_bucket_that_goes_in_pieces_gets_the_same_gradients(machines):
    def run(numel):
        job = JOB.but(zero=ALL, model=lambda: Stack(lambda: nn.Sequential(*wide_layers())))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(settings, "largest_bucket", lambda _: numel)
            return job.train(3)

    def wide_layers():
        return nn.Linear(8, 100), nn.Linear(100, 8)

    assert_same(machines(run, 256), machines(run, 1 << 22), 1e-7)


def test_bytes_between_machines(ranks):
    def wide():
        return nn.Sequential(*(nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8)) for _ in range(2)))

    def run(zero, accumulation=1):
        pretend_machines(2, 2)
        zero = zero | {"reduce_bucket_size": 10**6}
        config = BF16 | {"communication_data_type": "bf16"}
        job = Job(wide, steps=1, accumulation=accumulation, config=config, zero=zero)
        engine = job.advance(job.start(3))
        before = bytes_to_other_machines()
        job.advance(engine)
        return (bytes_to_other_machines() - before) / sum(
            bucket.layout.numel for bucket in engine.state.buckets
        )

    def for_each_weight(*args):
        return sum(ranks(4, run, *args))

    # Each of two gathers and the reduction take two bytes to, or from, two ranks elsewhere.
    assert for_each_weight({}) == 4 + 4 + 4
    assert for_each_weight(HPZ) == 2 + 0 + 4
    assert for_each_weight(WEIGHTS) == 2 * 34 / 32 + 4
    assert for_each_weight(ALL) == (34 + 18) / 32
    assert for_each_weight(ALL, 3) == (34 + 3 * 18) / 32


def test_sizes_and_machines_that_dont_fit_are_refused_by_name(machines):
    def start(zero):
        return error_of(lambda: JOB.but(zero=zero).start(3))

    error = machines(start, {"zero_hpz_partition_size": 3})
    assert "zero_hpz_partition_size" in error and "doesn't divide the 4 ranks" in error
    error = machines(start, GRADIENTS, sizes=(3, 1))
    assert "zero_quantized_gradients" in error and "machine 1 has rank 3" in error
    # As in a config that was written for more ranks. The shards are then within one group.
    assert machines(start, ALL | {"zero_hpz_partition_size": 16}) == "no error"


@pytest.mark.thorough
def test_each_replica_rounds_within_its_own_ranks(machines):
    zero = {"shard_ranks": 2}
    found = machines(JOB.but(zero=zero | HPZ | WEIGHTS).train, 3, sizes=(1, 1, 1, 1))
    assert_same(found, JOB.but(loss=with_rounded_weights).reference(4))
    errors = machines(gradient_errors, zero | GRADIENTS, {}, [1] * 5, sizes=(1, 1, 1, 1))
    assert 0.02 < sum(errors).norm() < 0.2


@pytest.mark.thorough
def test_split_sequences_train_as_whole_ones_do(machines):
    jobs = pytest.importorskip("tests.sequence.jobs")
    job = jobs.job_for("Llama").but(steps=1, optimizer=lambda m: torch.optim.SGD(m.parameters(), 1))

    def update(job):
        before = job.build().state_dict()
        after = job.train(3) or before
        return torch.cat([(after[name] - before[name]).flatten() for name in before])

    exact, copied, lossy = (
        machines(update, jobs.split(job.but(zero=zero), 2)) for zero in ({}, HPZ, ALL)
    )
    assert torch.equal(copied, exact)
    assert 0 < (lossy - exact).norm() < 0.2 * exact.norm()
