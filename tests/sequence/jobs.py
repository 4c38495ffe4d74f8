"""Tiny language models and awkward batches, trained split and whole."""

from unittest import mock

import torch

from mylib.sequence import local_attention
from tests.activations import models
from tests.devices import DEVICE, ON_GPU
from tests.engine.harness import assert_same

_SMALL = models.ARCHITECTURES["Llama"] | {"hidden_size": 16, "num_attention_heads": 4}
_EAGER = {"attn_implementation": "eager", "head_dim": 4, "sliding_window": 3}
_FACTORS = {"short_factor": [1.0, 1.0], "long_factor": [3.0, 9.0]}
ARCHITECTURES = {
    "Llama": _SMALL,  # Its one key head is fewer than the ranks.
    "GPT2": models.ARCHITECTURES["GPT2"] | {"n_head": 4},
    "Mistral": _SMALL | {"num_key_value_heads": 2, "sliding_window": 4},
    "Gemma2": _SMALL | _EAGER | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 2},
    "GptOss": _SMALL | _EAGER | {"num_local_experts": 2, "num_experts_per_tok": 1},  # With sinks.
    "OPT": _SMALL | {"ffn_dim": 12, "word_embed_proj_dim": 16, "dropout": 0.0, "init_std": 0.3},
    # Only the last rank's positions are past the length at which its frequencies change.
    "Phi3": _SMALL
    | {"original_max_position_embeddings": 9, "rope_scaling": {"type": "longrope", **_FACTORS}},
    "Mixtral": _SMALL | {"num_local_experts": 3},
    # It also makes a mask for a window of 0, which no layer uses.
    "Qwen2Moe": _SMALL
    | {"num_experts": 2, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 4, "shared_expert_intermediate_size": 4},
    "Llama4Text": _SMALL
    | {"head_dim": 4, "intermediate_size_mlp": 4, "num_local_experts": 2}
    | {"attention_chunk_size": None},
    "Falcon": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "alibi": True},
    "Lfm2": _SMALL | {"layer_types": ["conv", "full_attention"]},
    "Mamba": {"hidden_size": 8, "num_hidden_layers": 1},
}
KINDS = ("plain", "padded", "packed", "holes")


def build(name, **changes):
    if ON_GPU:  # The simulated one lacks the kernels of transformers' grouped experts.
        changes["experts_implementation"] = "eager"
    with mock.patch.dict(models.ARCHITECTURES, ARCHITECTURES):
        return models.build(name, **changes)


def batch(replica=0, micro=0):
    """Each micro-batch is of the next kind. The first rank's part has no label in `plain`."""
    kind, length = KINDS[micro % len(KINDS)], 11 + 2 * replica + micro % 2
    generator = torch.Generator().manual_seed(1000 * micro + replica)
    text = torch.randint(1, models.VOCABULARY, (3, length), generator=generator)
    inputs = {"input_ids": text, "labels": text.clone()}
    if kind == "plain":
        inputs["labels"][:, : length // 2 + 2] = -100
    elif kind == "packed":
        sizes = [(3, 1, length - 4), (length,), (length - 2, 2)]
        rows = [torch.cat([torch.arange(size) for size in row]) for row in sizes]
        inputs["position_ids"] = torch.stack(rows)
    else:
        mask = inputs["attention_mask"] = torch.ones_like(text)
        mask[0, :7] = mask[1, -2:] = 0  # The padding on the right keeps its labels.
        mask[2, 4] = int(kind != "holes")
        inputs["labels"][0, :8] = -100
    return {name: each.to(DEVICE) for name, each in inputs.items()}


def loss_of(model, replica, micro):
    return model(**batch(replica, micro), use_cache=False).loss


def job_for(name, *switches, **changes):
    job = models.job_for(name, *switches)
    return job.but(model=lambda: build(name, **changes), loss=loss_of, accumulation=2)


def split(job, size):
    """The harness gives a loss the rank, and a group's ranks must take one batch."""
    return job.but(
        loss=lambda model, rank, micro: job.loss(model, rank // size, micro),
        config=job.config | {"sequence_parallel_size": size},
    )


def on_ranks(ranks, script, world=2, **options):
    def run():
        with models.tiny_tiles(), mock.patch.object(local_attention, "_BLOCK", 5):
            return script()

    return ranks(world, run, **options)


def check(ranks, job, stages, world=2, size=2, tolerance=1e-5):
    def run():
        expected = job.but(config={}).reference(world // size)
        for stage in stages:
            if (weights := split(job, size).train(stage)) is not None:
                assert_same(weights, expected, tolerance, f"stage {stage}")

    on_ranks(ranks, run, world)
