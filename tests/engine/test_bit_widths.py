"""8-bit state and compact master weights: the same in every layout, and close to 32 bits."""

import copy
import importlib.util

import pytest
import torch

import mylib
from mylib.checkpoint.folder import manifest_of, require
from mylib.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from tests.engine.harness import Job, Stack, adamw, assert_same, error_of, lamb, squared_output
from tests.engine.late import small_tiles
from tests.engine.test_placement import Wide, offloaded
from tests.storage.jobs import JOB, scrambled, with_warnings

BF16 = {"bf16": {"enabled": True}}
needs_bitsandbytes = pytest.mark.skipif(
    not importlib.util.find_spec("bitsandbytes"), reason="needs bitsandbytes"
)


def lion(model):
    return mylib.optim.FusedLion(model.parameters(), lr=1e-3, weight_decay=0.1)


def same_on_every_rank(model, rank, micro):
    """So that the mean gradient doesn't depend on the number of ranks, to the last bit."""
    return squared_output(model, 0, micro)


WIDE = Job(Wide, same_on_every_rank, clipping=0, config=BF16)


def with_bits(job, state, master):
    return job.but(zero={**job.zero, "optimizer_state_bits": state, "master_weight_bits": master})


def weights_and_moments(engine):
    """On every rank."""
    state = engine.optimizer.state_dict()["state"]
    moments = {f"{key} {place}": entry[key] for place, entry in state.items() for key in entry}
    masters = {
        name: safe_get_full_fp32_param(each).cpu()
        for name, each in engine.module.named_parameters()
        if each.requires_grad and each.numel()
    }
    return masters | dict(sorted(moments.items()))


def trained(job, stage):
    with small_tiles():
        return weights_and_moments(job.advance(job.start(stage)))


@pytest.mark.parametrize(
    ("optimizer", "state", "master"),
    [
        (adamw, 8, 24),
        (lion, 8, 16),
        pytest.param(adamw, 32, 16, marks=pytest.mark.thorough),
        pytest.param(adamw, 8, 32, marks=pytest.mark.thorough),
    ],
)
def test_every_layout_gives_the_same_bits(ranks, tmp_path, optimizer, state, master):
    layouts = {
        1: [(2, "none", "none")],
        2: [(2, "cpu", "none"), (3, "none", "nvme"), (3, "nvme", "cpu")],
        3: [(0, "none", "none"), (1, "nvme", "none"), (3, "none", "none")],
    }

    def run(stage, *places):
        job = offloaded(WIDE.but(optimizer=optimizer), tmp_path, *places)
        return trained(with_bits(job, state, master), stage)

    found = {
        size: ranks(size, lambda some=some: [run(*each) for each in some])[-1]
        for size, some in layouts.items()
    }
    for size, some in layouts.items():
        for layout, result in zip(some, found[size], strict=True):
            assert_same(result, found[1][0], 0, (size, *layout))


@pytest.mark.parametrize(("config", "master"), [({}, 32), (BF16, 24), (BF16, 16)])
def test_training_goes_where_32_bits_go(ranks, config, master):
    job = Job(Stack, steps=10, accumulation=2, config=config)
    exact, compact = (ranks(2, each.train, 2)[0] for each in (job, with_bits(job, 8, master)))
    start = job.build().state_dict()

    def distance(first, second):
        return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm()

    assert 0 < distance(compact, exact) < (0.1 if master == 16 else 0.03) * distance(exact, start)


def test_an_eps_of_zero_makes_no_nan_of_a_blocks_padding(ranks):
    def adam(model):
        return torch.optim.Adam(model.parameters(), eps=0, weight_decay=0.1)

    job = Job(Stack, optimizer=adam)
    exact, compact = (ranks(2, each.train, 2)[0] for each in (job, with_bits(job, 8, 32)))
    assert_same(compact, exact, 2e-4)


def test_adamw_takes_5_and_an_eighth_bytes_a_parameter(ranks):
    def run():
        job = with_bits(WIDE, 8, 24)
        state = job.advance(job.start(3)).state
        shards = [state.shard_of(bucket) for bucket in state.buckets if "stem" in bucket.label]
        kept = {a for shard in shards for key, a in shard.arrays.items() if key != "grad"}
        return sum(each.tensor.nbytes for each in kept) / sum(each.numel for each in shards)

    assert ranks(2, run) == [5.125, 5.125]


@pytest.mark.parametrize("stage", [2, 3])
def test_the_script_can_edit_compact_weights_and_state(ranks, stage):
    def run():
        job = with_bits(WIDE, 8, 24)
        engine = job.advance(job.start(stage))
        first, head = engine.module.stem[0].weight, engine.module.head.weight
        before = weights_and_moments(engine)
        engine.optimizer.state[head]["exp_avg"].mul_(-2)
        engine.optimizer.state[first]["exp_avg"].add_(0)
        with engine.gathered(), torch.no_grad():
            head.zero_()
        safe_set_full_fp32_param(first, torch.full_like(first, 1 + 2**-12, dtype=torch.float32))
        return before, weights_and_moments(engine)

    before, after = ranks(2, run)[0]
    place = [name for name, _ in Wide().named_parameters()].index("head.weight")
    scaled = before.pop(f"exp_avg {place}") * -2
    assert (after.pop(f"exp_avg {place}") - scaled).abs().max() < 0.02 * scaled.abs().max()
    before["head.weight"].zero_()
    before["stem.0.weight"].fill_(1 + 2**-12)
    assert_same(after, before, 0)


@pytest.mark.parametrize("master", [24, 16])
def test_a_save_resumes_exactly_in_another_layout(ranks, tmp_path, master):
    job = with_bits(WIDE, 8, master)

    def save():
        with small_tiles():
            engine = job.advance(job.start(2))
            engine.save_checkpoint(tmp_path / "saves")
        return weights_and_moments(job.advance(engine, first=3))

    def resume(job, stage):
        with small_tiles():
            engine = job.start(stage, scrambled(job.build()))
            engine.load_checkpoint(tmp_path / "saves")
            return weights_and_moments(job.advance(engine, first=3))

    expected = ranks(2, save)[0]
    on_disk = with_bits(offloaded(WIDE, tmp_path, "nvme", "nvme"), 8, master)
    for size, each, stage in [(3, job, 1), (1, on_disk, 3)]:
        assert_same(ranks(size, resume, each, stage)[0], expected, 0, stage)


def test_saves_are_compact_and_load_under_other_widths(ranks, tmp_path):
    """The sample has tied, frozen, unused and empty parameters."""
    exact = JOB.but(config=BF16)
    jobs = {"exact": exact, "compact": with_bits(exact, 8, 24)}

    def save(name):
        engine = jobs[name].advance(jobs[name].start(3))
        engine.save_checkpoint(tmp_path / name)
        return weights_and_moments(engine)

    def load(name, saved):
        engine = jobs[name].start(2, scrambled(exact.build()))
        engine.load_checkpoint(tmp_path / saved)
        return weights_and_moments(engine)

    saved = {name: ranks(2, save, name)[0] for name in jobs}
    assert_same(ranks(3, load, "exact", "compact")[0], saved["compact"], 0)
    for name, found in ranks(3, load, "compact", "exact")[0].items():
        share = 0.02 if name.startswith("exp_avg") else 2**-15
        assert (found - saved["exact"][name]).abs().max() <= share * found.abs().max()

    manifests = {name: manifest_of(require(tmp_path / name)) for name in jobs}
    assert (manifests["exact"].version, manifests["compact"].version) == (1, 2)
    stored = [
        named["embedding.weight"]
        for named in manifests["compact"].contents.tensors.values()
        if "embedding.weight" in named
    ]
    assert sum(each.nbytes_of(32) for each in stored) == 5.125 * 32


def amsgrad(model):
    return torch.optim.AdamW(model.parameters(), amsgrad=True)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (with_bits(Job(Stack), 32, 24), "master_weight_bits: is 24, which needs bf16.enabled"),
        (with_bits(Job(Stack), 4, 32), "optimizer_state_bits: should be 32 or 8, not 4"),
        (with_bits(Job(Stack, optimizer=lamb), 8, 32), "bits is 8, which works with Adam"),
        (with_bits(WIDE.but(optimizer=amsgrad), 32, 16), "optimizer is AdamW with amsgrad"),
    ],
)
def test_an_impossible_combination_is_refused_at_the_start(ranks, job, message):
    for error in ranks(2, lambda: error_of(lambda: job.start(2))):
        assert message in error


def from_bitsandbytes(name, **options):
    def make(model):
        import bitsandbytes

        return getattr(bitsandbytes.optim, name)(model.parameters(), **options)

    return make


@needs_bitsandbytes
@pytest.mark.thorough
def test_bitsandbytes_optimizers_map_to_ours_and_say_so(ranks):
    adam = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}
    cases = {
        "PagedAdamW8bit": (adam, adamw, 8),
        "Adam8bit": (adam, adamw, 8),
        "PagedAdamW32bit": (adam, adamw, 32),
        "Lion8bit": ({"lr": 1e-3, "betas": (0.9, 0.999), "weight_decay": 0.1}, lion, 8),
    }

    def run(name, options):
        job = WIDE.but(optimizer=from_bitsandbytes(name, **options))
        engine, said = with_warnings(lambda: job.advance(job.start(3)))
        engine.optimizer.load_state_dict(copy.deepcopy(engine.optimizer.state_dict()))
        return engine.full_state_dict(), engine.optimizer.state_dict()["state"][0], said

    for name, (options, ours, bits) in cases.items():
        weights, state, said = ranks(2, run, name, options)[0]
        expected = ranks(2, trained, with_bits(WIDE.but(optimizer=ours), bits, 32), 3)[0]
        assert_same(weights, {each: expected[each] for each in weights}, 0, name)
        assert (state["exp_avg"] - expected["exp_avg 0"]).abs().max() <= (
            0.02 * (bits == 8) * state["exp_avg"].abs().max()
        )
        assert f"bitsandbytes's {name}" in said and ("bits: 8" in said) == (bits == 8)


@needs_bitsandbytes
@pytest.mark.thorough
@pytest.mark.cpu
def test_what_cannot_be_mapped_from_bitsandbytes_is_refused(ranks):
    def already_stepped(model):
        optimizer = from_bitsandbytes("AdamW8bit")(model)
        model(torch.ones(1, 8)).sum().backward()
        optimizer.step()
        return optimizer

    def run():
        optimizers = from_bitsandbytes("RMSprop8bit"), already_stepped
        return [error_of(lambda o=each: Job(Stack, optimizer=o).start(2)) for each in optimizers]

    other, stepped = ranks(2, run)[0]
    assert "RMSprop8bit keeps state that can't be sharded" in other
    assert "state in bitsandbytes's own format" in stepped
