"""Frozen weights in 8 bits: training is plain torch's, on weights that were rounded once."""

import pytest
import torch
from torch import nn

import mylib
from mylib.errors import ConfigError
from mylib.ops import codec
from mylib.zero import registry
from mylib.zero.storage.shard import COMPUTE
from tests.devices import DEVICE
from tests.engine.harness import Job, assert_same, tokens
from tests.engine.late import small_tiles
from tests.engine.test_placement import offloaded

KEY = "zero_quantized_nontrainable_weights"
MATRICES = ["embedding.weight", *(f"blocks.{i}.{n}.weight" for i in (0, 1) for n in ("up", "down"))]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(50), nn.Linear(50, 91), nn.Linear(91, 50)
        self.small = nn.Linear(50, 50)
        self.requires_grad_(False)
        self.adapter = nn.Linear(50, 91)

    def forward(self, x):
        normed = self.small(self.norm(x))
        return x + self.down(torch.tanh(self.up(normed) + self.adapter(normed)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(101, 50).requires_grad_(False)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(50, 101, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, text):
        return self.head(self.blocks(self.embedding(text))) / 10


def rounded(values):
    padded = nn.functional.pad(values.flatten(), (0, -values.numel() % codec.BLOCK))
    decoded = codec.decoded(codec.encoded(padded, codec.Curve.LINEAR), codec.Curve.LINEAR)
    return decoded[: values.numel()].view_as(values).to(values.dtype)


def rounded_model():
    model = Model()
    for name in MATRICES:
        model.get_parameter(name).data = rounded(model.get_parameter(name).data)
    return model


def loss(model, _rank, micro):
    """The same batch on every rank, so that their number doesn't count."""
    text = tokens(0, micro)
    return nn.functional.cross_entropy(model(text).float().flatten(0, 1), text.flip(1).flatten())


JOB = Job(Model, loss, zero={KEY: True, "reduce_bucket_size": 10**6})
EXACT = JOB.but(model=rounded_model, zero={})


def placed(folder, optimizer, parameters):
    job = offloaded(JOB, folder, optimizer, parameters)
    return job.but(zero=job.zero | {KEY: True})


def frozen(weights):
    return {name: each for name, each in weights.items() if "adapter" not in name}


def stored_bytes(engine):
    state = registry.owner_of(next(engine.parameters()))
    return sum(each.shard.arrays[COMPUTE].tensor.nbytes for each in state.buckets)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_any_ranks_and_places_train_as_torch_does_on_rounded_matrices(ranks, tmp_path, size):
    def run():
        places = [("none", "none"), ("cpu", "none"), ("cpu", "cpu"), ("none", "nvme")]
        with small_tiles():
            return [placed(tmp_path, *each).train(3) for each in places]

    expected = EXACT.reference(1)
    for weights in ranks(size, run)[0]:
        assert_same(weights, expected, 1e-5)
        assert_same(frozen(weights), frozen(expected), 0)
        assert weights["head.weight"] is weights["embedding.weight"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_stored_in_34_bytes_a_block(ranks, dtype):
    config = {"bf16" if dtype == torch.bfloat16 else "fp16": {"enabled": True}}
    job = JOB.but(config=config)

    def run():
        engine = job.advance(job.start(3))
        plain = job.but(zero=job.zero | {KEY: False}).start(3)
        return engine.full_state_dict(), stored_bytes(plain) - stored_bytes(engine)

    weights, saved = ranks(2, run)[0]
    first = JOB.build().to(dtype).state_dict()
    for name in MATRICES:
        assert torch.equal(weights[name].to(dtype), rounded(first[name]))
    numel = sum(first[name].numel() for name in MATRICES)
    assert saved == pytest.approx((2 - 34 / 32) * numel / 2, rel=0.05)


@pytest.mark.parametrize("place", ["none", "nvme"])
def test_a_matrix_that_thaws_trains_from_its_rounded_values_and_resumes(ranks, tmp_path, place):
    job = placed(tmp_path, place, place)

    def thaw(model):
        model.blocks[0].up.weight.requires_grad_(True)
        model.embedding.weight.requires_grad_(True)

    def run(job):
        engine = job.advance(job.start(3), 1)
        thaw(engine.module)
        job.advance(engine, 2, first=1).save_checkpoint(tmp_path / "save")
        resumed = job.start(3)
        resumed.load_checkpoint(tmp_path / "save")
        thaw(resumed.module)
        return [job.advance(each, 1, first=3).full_state_dict() for each in (engine, resumed)]

    weights, resumed = ranks(2, run, job)[0]
    assert_same(resumed, weights, 0)
    model = EXACT.build().to(DEVICE)
    optimizer = job.optimizer(model)
    for step in range(4):
        loss(model, 0, step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), job.clipping)
        optimizer.step()
        optimizer.zero_grad()
        thaw(model)
    assert_same(weights, model.cpu().state_dict(), 2e-5)


def test_an_edit_is_rounded_and_moves_nothing_else(ranks):
    job = JOB.but(config={"bf16": {"enabled": True}})
    new = torch.linspace(-1, 1, 91 * 50).view(91, 50).bfloat16()

    def run():
        engine = job.advance(job.start(3), 1)
        before = engine.full_state_dict()
        weights = [block.up.weight for block in engine.module.blocks]
        weights[0].data.copy_(new)
        with mylib.zero.GatheredParameters(weights[1:], modifier_rank=1):
            if engine.group.rank == 1:
                weights[1].data.copy_(new)
        return before, job.advance(engine, 1).full_state_dict()

    before, after = ranks(2, run)[0]
    edited = {
        f"blocks.{index}.up.weight": rounded(new).to(after["head.weight"]) for index in (0, 1)
    }
    assert_same(frozen(after), frozen(before) | edited, 0)


def test_saves_resume_exactly_and_load_with_the_key_on_or_off(ranks, tmp_path):
    def save(job, name):
        engine = job.advance(job.start(3), 1)
        engine.save_checkpoint(tmp_path / name)
        return engine.full_state_dict()

    def load(job, name, stage):
        torch.manual_seed(7)
        engine = job.start(stage, Model())
        engine.load_checkpoint(tmp_path / name)
        return engine.full_state_dict()

    bf16 = JOB.but(config={"bf16": {"enabled": True}})  # Where a second rounding would show.
    off = bf16.but(zero={})
    compact, plain = ranks(2, save, bf16, "on")[0], ranks(2, save, off, "off")[0]
    assert_same(ranks(3, load, bf16, "on", 3)[0], compact, 0)
    assert_same(ranks(1, load, off, "on", 2)[0], compact, 0)
    assert_same(frozen(ranks(1, load, bf16, "off", 3)[0]), frozen(compact), 0)
    assert not torch.equal(plain["head.weight"], compact["head.weight"])
    exported = mylib.checkpoint.read_state_dict(tmp_path / "on")
    assert_same({name: exported[name].to(each) for name, each in compact.items()}, compact, 0)


@pytest.mark.parametrize("way", ["zero.Init", "meta"])
def test_a_model_that_was_never_whole(ranks, way):
    def run(job):
        torch.manual_seed(0)
        with torch.device("meta") if way == "meta" else mylib.zero.Init():
            model = Model()
        return job.start(3, model).full_state_dict()

    plain = ranks(2, run, JOB.but(zero={}))[0]
    expected = plain | {name: rounded(plain[name]) for name in (*MATRICES, "head.weight")}
    assert_same(ranks(2, run, JOB)[0], expected, 0)


def test_a_mask_with_infinities_stays_exact(ranks):
    def masked():
        model = Model()
        mask = torch.zeros(70, 70)
        mask[-1, -1] = -torch.inf  # Only the last rank sees it.
        model.mask = nn.Parameter(mask, requires_grad=False)
        return model

    job = JOB.but(model=masked)
    weights = ranks(2, job.train, 3)[0]
    assert torch.equal(weights["mask"], masked().mask)


def test_other_stages_refuse_the_key_and_auto_takes_stage_3(ranks):
    config = {"train_batch_size": 1, "zero_optimization": {"stage": 2, KEY: True}}
    with pytest.raises(ConfigError, match=f"{KEY}.*stage 2 keeps every weight whole"):
        mylib.Config.load(config).resolve(1)
    assert ranks(1, lambda: JOB.start("auto").zero_optimization_stage()) == [3]
