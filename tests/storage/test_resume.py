"""A run that is saved and loaded goes on as one that wasn't."""

import argparse
import random

import numpy as np
import pytest
import torch
from torch import nn

import mylib
from mylib import checkpoint
from mylib.zero import access
from tests.cases import first_are_quick
from tests.engine.harness import STAGES, Job, Stack, assert_same, error_of, inputs, next_token_loss
from tests.storage.jobs import JOB, Remembering, Sampler, everything, placed, scrambled
from tests.storage.samples import flip_bit


def resumed(job, stage, folder, **options):
    engine = job.start(stage, scrambled(job.build()))
    engine.load_checkpoint(folder, **options)
    return engine


def over_six_micro_batches(job, size):
    """The same global batch on 1, 2 or 3 ranks."""

    def loss(model, rank, micro):
        step, turn = divmod(micro, 6 // size)
        return next_token_loss(model, turn * size + rank, step)

    return job.but(loss=loss, accumulation=6 // size)


def test_any_save_loads_on_any_ranks_stage_and_placement(ranks, transport, tmp_path):
    def layouts(size):
        job = over_six_micro_batches(JOB, size)
        offloaded = [(3, placed(job, place, tmp_path)) for place in ("cpu", "nvme")]
        return [(stage, job) for stage in STAGES] + offloaded

    def save():
        for index, (stage, job) in enumerate(layouts(2)):
            job.advance(job.start(stage), 2).save_checkpoint(tmp_path, tag=index)

    def load(size):
        return [
            job.advance(
                resumed(job, stage, tmp_path, tag=(index + shift) % 6), 1, first=2
            ).full_state_dict()
            for index, (stage, job) in enumerate(layouts(size))
            for shift in ([1, 3] if size == 1 else [size + 1])
        ]

    ranks(2, save)
    expected = over_six_micro_batches(JOB.but(steps=3), 1).reference(1)
    for size in (1, 2, 3):
        expected["calls"] = torch.tensor(257.0 + 2 * 3 + 6 // size)
        for weights in ranks(size, load, size)[0]:
            assert_same(weights, expected, 5e-6, f"{size} ranks")


def noisy_run(stage, precision, steps, folder, load=False):
    """Dropout, three generators, a schedule, accumulation, a shuffled loader and BatchNorm."""
    seed = int(load) * 100 + mylib.comm.get_rank()
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), Stack())
    data = torch.randn(40, 8, generator=torch.Generator().manual_seed(0))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-2}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}},
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": precision == torch.bfloat16},
        "fp16": {"enabled": precision == torch.float16, "initial_scale_power": 19, "hysteresis": 1},
    }
    engine, _, loader, _ = mylib.initialize(model=model, training_data=data, config=config)
    if load:
        engine.load_checkpoint(folder)
    while engine.global_steps < steps:
        for batch in loader:
            noise = random.random() + np.random.rand()
            engine.backward(engine(batch.to(precision) * noise).float().square().mean())
            engine.step()
            if engine.global_steps == steps:
                break
    engine.save_checkpoint(folder)
    counters = engine.global_samples, engine.micro_steps, engine.skipped_steps
    return engine.full_state_dict(), counters, engine.scaler.scale, engine.get_lr()


@pytest.mark.parametrize(
    ("stage", "precision"),
    [(0, torch.float32), (1, torch.float16), (2, torch.bfloat16), (3, torch.bfloat16)],
)
@pytest.mark.alternating
def test_six_steps_are_three_a_resume_and_three_bit_for_bit(
    ranks, transport, tmp_path, stage, precision
):
    def run():
        mylib.init_distributed()
        straight = noisy_run(stage, precision, 6, tmp_path / "straight")
        noisy_run(stage, precision, 3, tmp_path / "halves")
        return straight, noisy_run(stage, precision, 6, tmp_path / "halves", load=True)

    straight, halves = ranks(2, run)[0]
    assert_same(halves[0], straight[0], tolerance=0)
    assert halves[1:] == straight[1:]
    assert (0 < straight[1][2] < 6) == (precision == torch.float16)


OPTIMIZERS = {
    "adamw": JOB.optimizer,
    "lamb": lambda model: mylib.optim.FusedLamb(model.parameters(), lr=1e-2),
    "lion": lambda model: mylib.optim.FusedLion(model.parameters(), lr=1e-3),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), lr=1e-2, lr_decay=0.1),
    "nadam": lambda model: torch.optim.NAdam(model.parameters(), lr=1e-2),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9),
}
SCHEDULES = {
    "adamw": JOB.scheduler,
    "lamb": lambda each: torch.optim.lr_scheduler.LambdaLR(each, lambda step: 1 / (step + 1)),
    "lion": lambda each: torch.optim.lr_scheduler.MultiStepLR(each, [1, 3]),
    "adagrad": lambda each: torch.optim.lr_scheduler.SequentialLR(
        each,
        [torch.optim.lr_scheduler.LinearLR(each), torch.optim.lr_scheduler.StepLR(each, 1)],
        [3],
    ),
    "nadam": lambda each: torch.optim.lr_scheduler.CosineAnnealingLR(each, 5),
    "sgd": lambda each: torch.optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=8),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_other_optimizers_and_torchs_schedules_resume_twice(ranks, tmp_path, name):
    job = JOB.but(optimizer=OPTIMIZERS[name], scheduler=SCHEDULES[name])

    def run():
        engine = job.start(2)
        for step in (0, 2):
            job.advance(engine, 2, first=step).save_checkpoint(tmp_path)
            engine = resumed(job, 2, tmp_path)
        return job.advance(engine, 1, first=4).full_state_dict(), job.but(steps=5).train(2)

    assert_same(*ranks(2, run)[0], tolerance=0)


def test_going_back_in_a_running_engine_drops_its_gradients_and_later_state(ranks, tmp_path):
    job = JOB.but(accumulation=2)

    def run(stage):
        engine = job.start(stage)
        engine.save_checkpoint(tmp_path, tag=stage)
        first = job.advance(engine).full_state_dict()
        engine.backward(next_token_loss(engine, 0, 99))
        with pytest.warns(UserWarning, match="holds no gradients") as told:
            engine.save_checkpoint(tmp_path, tag="midway")
        assert told[0].filename == run.__code__.co_filename
        engine.step()
        engine.load_checkpoint(tmp_path, tag=stage)
        return first, job.advance(engine).full_state_dict()

    for stage in (1, 3):
        assert_same(*ranks(2, run, stage)[0], tolerance=0)


class Branching(Stack):
    """`early` has a gradient only in a step's first micro-batch, and `unused` never."""

    def __init__(self):
        super().__init__()
        self.early, self.unused = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, is_first):
        return self.early(super().forward(x)) if is_first else super().forward(x)


@pytest.mark.parametrize("place", first_are_quick(1, ["none", "cpu", "nvme"]))
@pytest.mark.alternating
def test_a_save_between_the_micro_batches_of_a_step_loses_none(ranks, transport, tmp_path, place):
    def loss(model, rank, micro):
        return model(inputs(rank, micro), micro % 3 == 0).square().mean()

    job = Job(Branching, loss, accumulation=3, steps=2)

    def feed(engine, micros):
        for micro in micros:
            engine.backward(loss(engine, engine.group.rank, micro))
            engine.step()
        return engine

    def run(stage, other_stage):
        first = feed(placed(job, place, tmp_path).start(stage), range(4))
        first.save_checkpoint(tmp_path / "saves")
        second = resumed(placed(job, place, tmp_path), other_stage, tmp_path / "saves")
        engines = [feed(engine, range(engine.micro_steps, 6)) for engine in (first, second)]
        return [(each.full_state_dict(), each.last_metrics["train/loss"]) for each in engines]

    expected = job.reference(2)
    for stages in [(0, 3), (1, 0), (2, 1), (3, 2)]:
        (first, first_loss), (second, second_loss) = ranks(2, run, *stages)[0]
        assert_same(first, expected), assert_same(second, expected)
        assert second_loss == pytest.approx(first_loss)


def test_damage_is_an_error_on_every_rank_and_changes_nothing(ranks, transport, tmp_path):
    def save():
        engine = JOB.start(2)
        return [JOB.advance(engine, 1).save_checkpoint(tmp_path) for _ in range(2)][-1]

    def load():
        engine = JOB.advance(JOB.start(3), 1)
        before = everything(engine)
        message = error_of(lambda: engine.load_checkpoint(tmp_path))
        assert everything(engine) == before
        engine.load_checkpoint(tmp_path, "global_step1")
        return message

    victim = ranks(2, save)[0] / "rank-1-0000.safetensors"
    flip_bit(victim, victim.stat().st_size * 8 - 1)
    for message in ranks(2, load):
        assert message.startswith("CheckpointError")
        assert str(victim) in message
        assert "global_step1" in message


def test_a_model_that_differs_is_refused_by_name_and_shape(ranks, tmp_path):
    def grown():
        model = Sampler()
        model.extra = nn.Parameter(torch.zeros(2))
        del model.unused
        return model

    def reshaped():
        model = Sampler()
        model.unused = nn.Parameter(torch.zeros(3, 1))
        return model

    def run():
        source = JOB.advance(JOB.start(1))
        source.save_checkpoint(tmp_path)
        engine, other = JOB.start(3, grown()), JOB.start(3, reshaped())
        before = everything(engine)
        messages = [
            error_of(lambda: engine.load_checkpoint(tmp_path)),
            error_of(lambda: other.load_checkpoint(tmp_path, load_module_strict=False)),
        ]
        assert everything(engine) == before
        engine.load_checkpoint(tmp_path, load_module_strict=False)
        return messages, engine.full_state_dict(), source.full_state_dict()

    (names, shapes), loose, saved = ranks(2, run)[0]
    assert "not in the checkpoint: extra [2]" in names
    assert "not in the model: unused [3]" in names
    assert "unused is [3] in the checkpoint and [3, 1] in the model" in shapes
    assert loose.pop("extra").tolist() == [0, 0]
    del saved["unused"]
    assert_same(loose, saved, tolerance=0)


def test_parts_can_be_left_out_of_a_load(ranks, tmp_path):
    def run():
        source = JOB.advance(JOB.start(2))
        source.save_checkpoint(tmp_path)
        lion = JOB.but(optimizer=OPTIMIZERS["lion"], scheduler=SCHEDULES["lion"])
        assert "load_optimizer_states=False" in error_of(lambda: resumed(lion, 2, tmp_path))
        assert "saved with ExponentialLR, not MultiStepLR" in error_of(
            lambda: resumed(lion, 2, tmp_path, load_optimizer_states=False)
        )
        partly = resumed(
            lion, 2, tmp_path, load_optimizer_states=False, load_lr_scheduler_states=False
        )
        weights_only = resumed(JOB, 3, tmp_path, load_module_only=True)
        assert (partly.global_steps, partly.get_lr()) == (3, [1e-3])
        assert (weights_only.global_steps, weights_only.get_lr()) == (0, [1e-2])
        assert not any(
            piece.tensor.any() for piece in access.pieces_to_read(weights_only.state, ["exp_avg"])
        )
        return [each.full_state_dict() for each in (source, partly, weights_only)]

    saved, *loaded = ranks(2, run)[0]
    for weights in loaded:
        assert_same(weights, saved, tolerance=0)


def test_frozen_weights_can_be_left_out_of_a_save(ranks, tmp_path):
    def run():
        source = JOB.advance(JOB.start(3))
        source.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
        engine = JOB.start(1)
        engine.load_checkpoint(tmp_path)
        return engine.full_state_dict(), source.full_state_dict()

    loaded, saved = ranks(2, run)[0]
    assert_same(loaded, saved, tolerance=0)
    absent = saved.keys() - checkpoint.read_state_dict(tmp_path).keys()
    assert absent == {"blocks.1.up.weight", "blocks.1.up.bias", "codes"}


def test_client_state_and_extra_state(ranks, tmp_path):
    def run():
        job = Job(Remembering)
        engine = job.start(3)
        assert engine.load_checkpoint(tmp_path, missing_ok=True) == (None, None)
        assert "no checkpoint to load" in error_of(lambda: engine.load_checkpoint(tmp_path))
        bad = {"log": print} if engine.group.rank == 1 else {}
        refusal = error_of(lambda: engine.save_checkpoint(tmp_path, client_state=bad))
        assert "client_state['log']" in refusal
        assert "rank 1" in refusal
        assert not list(tmp_path.iterdir())

        engine.module.notes = {"seen": (1, 2)}
        state = {"rank": engine.group.rank, "args": argparse.Namespace(lr=0.1)}
        path = engine.save_checkpoint(tmp_path, client_state=state)
        other = job.start(3)
        assert other.load_checkpoint(tmp_path) == (str(path), state | {"rank": 0})
        assert other.module.notes == {"seen": (1, 2)}

    ranks(2, run)


def test_a_save_on_rank_0_alone_names_the_rank_that_is_missing(ranks, transport, tmp_path):
    def run():
        engine = JOB.advance(JOB.start(2), 1)
        if engine.group.rank == 0:
            return error_of(lambda: engine.save_checkpoint(tmp_path))
        return error_of(lambda: JOB.advance(engine, 1))

    for message in ranks(2, run, fresh=True, timeout=100):
        assert "save_checkpoint" in message
        assert "rank 1" in message.lower()
    assert not list(tmp_path.iterdir())
