"""Split sequences give plain torch's weights."""

import pytest
import torch

from tests.activations.models import SWITCHES
from tests.engine.harness import STAGES, assert_same
from tests.sequence.jobs import batch, build, check, job_for, on_ranks, split


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("GPT2", 0),
        ("Mistral", 1),
        ("Gemma2", 2),
        ("GptOss", 3),
        ("Phi3", 1),
        ("Mixtral", 2),
        ("Qwen2Moe", 3),
    ],
)
def test_architectures(ranks, name, stage):
    check(ranks, job_for(name), [stage])


@pytest.mark.parametrize(("name", "stage"), [("Mistral", 3), ("GPT2", 2), ("LoRA", 3)])
def test_with_every_switch(ranks, name, stage):
    check(ranks, job_for(name, *SWITCHES), [stage])


@pytest.mark.usefixtures("transport")
def test_every_stage(ranks):
    check(ranks, job_for("Llama", *SWITCHES), STAGES)


@pytest.mark.thorough
@pytest.mark.parametrize(("size", "shard_ranks"), [(2, 2), (4, 2)])
def test_within_and_across_replicas(ranks, size, shard_ranks):
    job = job_for("Llama").but(zero={"shard_ranks": shard_ranks}, steps=1)
    check(ranks, job, [3], world=4, size=size)


def test_a_model_whose_positions_skip_the_padding(ranks):
    def loss(model, replica, micro):
        return model(**batch(replica, 2 * micro + 1)).loss

    check(ranks, job_for("OPT").but(loss=loss, steps=1), [1])


def test_several_calls_before_one_backward_pass(ranks):
    """Each is recomputed as it ran: split in its own way, or not at all."""

    def model():
        llama = build("Llama")
        llama.gradient_checkpointing_enable({"use_reentrant": True})
        return llama

    def loss(model, replica, micro):
        first, second, third = (batch(replica, micro + each) for each in range(3))
        counted = model(**first, num_items_in_batch=50, output_hidden_states=True)
        del second["labels"], third["labels"]
        terms = counted.logits[2], counted.hidden_states[1][2], model(**second).logits[2]
        last = model(**third, logits_to_keep=1).logits
        return counted.loss + sum(each.square().mean() for each in (*terms, last))

    check(ranks, job_for("Llama").but(model=model, loss=loss, steps=1), [2])


def test_logits_that_a_metric_reads_first_keep_their_graph(ranks):
    def loss(model, replica, micro):
        logits = model(**batch(replica, 0)).logits
        with torch.inference_mode():
            logits.argmax(-1)
        return logits.square().mean()

    check(ranks, job_for("Llama", "chunked_loss").but(loss=loss, steps=1), [3])


def test_another_ignore_index(ranks):
    def loss(model, replica, micro):
        inputs = batch(replica, micro)
        return model(**inputs | {"labels": inputs["labels"].clamp(min=0)}, ignore_index=0).loss

    check(ranks, job_for("Llama").but(loss=loss, steps=1), [1])


def test_summed_gradients(ranks):
    job = job_for("Llama").but(steps=1, config={"gradient_allreduce_op": "sum"})
    check(ranks, job, [2])


def test_dropout_is_replayed(ranks):
    """Parts draw other masks than the whole does, so the reference is split too."""

    def run():
        dropping = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.2)
        jobs = job_for("GPT2", *SWITCHES[:3], **dropping), job_for("GPT2", **dropping)
        return [split(job, 2).train(3) for job in (*jobs, job_for("GPT2"))]

    recomputed, kept, undropped = on_ranks(ranks, run)[0]
    assert_same(recomputed, kept, 1e-5)
    assert not torch.allclose(kept["lm_head.weight"], undropped["lm_head.weight"], atol=1e-3)


@pytest.mark.parametrize(
    "precision",
    [{"bf16": {"enabled": True}}, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}],
    ids=["bf16", "autocast"],
)
def test_16_bits(ranks, precision):
    def run():
        job = job_for("Mistral", *SWITCHES).but(steps=1)
        job = job.but(config=job.config | precision)
        whole = job.but(loss=lambda model, _, micro: job.loss(model, 0, micro))
        return split(job, 2).train(3), whole.train(3)

    assert_same(*on_ranks(ranks, run)[0], tolerance=4e-3)
