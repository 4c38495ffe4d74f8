"""The switches give plain torch's weights."""

from unittest import mock

import pytest
import torch
from torch import nn

from mylib.zero.cpu import tied_embeddings
from tests.activations.models import SWITCHES, batch, build, job_for, on_ranks
from tests.devices import ON_GPU
from tests.engine.harness import STAGES, Block, Job, Stack, assert_same

# On a CPU, offload does nothing.
ALONE = [(each,) for each in SWITCHES if ON_GPU or each != "offload"]


def check(ranks, job, switches, stages=STAGES, train=Job.train, tolerance=2e-6):
    """The ranks compute the reference too, so that only they import transformers."""

    def run():
        expected = job.reference(2)
        config = job.config | {"activations": dict.fromkeys(switches, True)}
        for stage in stages:
            if (weights := train(job.but(config=config), stage)) is not None:
                assert_same(weights, expected, tolerance, f"stage {stage}")

    on_ranks(ranks, run)


@pytest.mark.pairwise
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("switches", [*ALONE, SWITCHES], ids="+".join)
@pytest.mark.parametrize("name", ["Llama", "GPT2", "Gemma2", "Cohere", "Phi", "LoRA"])
def test_each_switch_alone_and_all_together(ranks, name, switches, stage):
    check(ranks, job_for(name), switches, [stage])


# The simulated GPU lacks an operator of Mixtral's.
@pytest.mark.parametrize("name", [pytest.param("Mixtral", marks=pytest.mark.cpu), "Bart"])
def test_models_with_losses_of_their_own(ranks, name):
    check(ranks, job_for(name), SWITCHES[:3], stages=(1, 3))


def test_a_plain_loop_with_accumulation(ranks):
    def train(job, stage):
        engine = job.start(stage)
        for micro in range(4):
            (job.loss(engine.module, engine.group.rank, micro) / 2).backward()
            if micro % 2:
                engine.optimizer.step()
                engine.optimizer.zero_grad()
        return engine.full_state_dict()

    check(ranks, job_for("Gemma2").but(accumulation=2), SWITCHES, train=train)


@pytest.mark.cpu
def test_a_tied_embedding_adds_its_rows_to_the_chunked_gradient(ranks):
    def train(job, stage):
        shared = tied_embeddings._SharedGradient
        with (
            mock.patch.object(tied_embeddings, "_SMALLEST_BYTES", 0),
            mock.patch.object(shared, "begin", autospec=True, side_effect=shared.begin) as begin,
        ):
            weights = job.train(stage)
        assert begin.call_count == job.steps
        return weights

    check(ranks, job_for("GPT2"), ["chunked_loss"], stages=(2, 3), train=train)


def test_dropout(ranks):
    def loss(model, rank, micro):
        torch.manual_seed(10 * micro + rank)
        return model(**batch(rank, micro)).loss

    dropping = {"attn_pdrop": 0.2, "embd_pdrop": 0.2}
    check(ranks, job_for("GPT2", **dropping).but(loss=loss), SWITCHES, stages=(0, 3))
    # Inside an MLP, tiles draw other masks than the whole does.
    job = job_for("GPT2", **dropping, resid_pdrop=0.2).but(loss=loss)
    check(ranks, job, SWITCHES[:3], stages=(0, 3))


@pytest.mark.parametrize("switch", ["recompute", "tiled_mlp"])
def test_a_call_in_eval_mode_whose_backward_is_in_training_mode(ranks, switch):
    def loss(model, rank, micro):
        output = model.eval()(**batch(rank, micro))
        model.train()
        return output.loss

    check(ranks, job_for("GPT2", resid_pdrop=0.2).but(loss=loss, steps=1), [switch], stages=[3])


@pytest.mark.parametrize("name", ["Llama", "LoRA"])
def test_shift_labels_and_a_rank_with_no_label(ranks, name):
    def loss(model, rank, micro):
        inputs = batch(rank, micro)
        shifted = inputs["labels"].flip(1) if rank != micro else inputs["labels"] * 0 - 100
        return model(**inputs, shift_labels=shifted, num_items_in_batch=9).loss

    check(ranks, job_for(name).but(loss=loss), SWITCHES)


@pytest.mark.parametrize("reentrant", [False, True])
def test_beside_the_models_own_checkpointing(ranks, reentrant):
    def model():
        llama = build("Llama")
        llama.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return llama

    check(ranks, job_for("Llama").but(model=model), SWITCHES, stages=(2, 3))


def test_autocast(ranks):
    def loss(model, rank, micro):
        inputs = batch(rank, micro)
        with torch.autocast(inputs["labels"].device.type, torch.bfloat16):
            return model(**inputs).loss

    job = job_for("Gemma2").but(loss=loss, steps=1)
    check(ranks, job, SWITCHES, stages=(3,), tolerance=1e-3)


@pytest.mark.parametrize(("key", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_16_bits(ranks, key, dtype):
    def run():
        precision = {key: {"enabled": True, "loss_scale": 256}}
        plain, job = (job_for("Llama", *on).but(steps=1) for on in ((), SWITCHES))
        return [each.but(config=each.config | precision).train(3) for each in (job, plain)]

    assert_same(*on_ranks(ranks, run), tolerance=torch.finfo(dtype).eps / 8)


def test_recompute_moves_running_statistics_once(ranks):
    def block():
        layers = Block()
        layers.norm = nn.BatchNorm1d(8)
        nn.utils.parametrizations.spectral_norm(layers.up)
        return layers

    job = job_for(None).but(model=lambda: Stack(block), loss=Job(None).loss)

    def run():
        on = job.but(config={"activations": {"recompute": True, "offload": True}})
        return on.train(3), job.train(3)

    assert_same(*on_ranks(ranks, run))


@pytest.mark.cpu
@pytest.mark.thorough
def test_compiled(ranks):
    def train(job, stage):
        engine = job.start(stage)
        engine.module.compile(backend="eager")
        return job.advance(engine).full_state_dict()

    check(ranks, job_for("Gemma2"), SWITCHES, stages=(3,), train=train)
