"""Tiny language models, each with something that the switches could get wrong."""

from contextlib import contextmanager
from unittest import mock

import torch

from mylib.activations import cross_entropy, offload, tiled_mlp
from tests.devices import DEVICE
from tests.engine.harness import Job

VOCABULARY = 37
SWITCHES = ("recompute", "offload", "chunked_loss", "tiled_mlp")

_SMALL = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.3,
}
_GPT2 = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 64, "initializer_range": 0.3}
_BART = {"d_model": 8, "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 12}
_EXPERTS = {"num_local_experts": 3, "output_router_logits": True}
ARCHITECTURES = {
    "Llama": _SMALL,
    "GPT2": _GPT2 | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},  # Tied, with Conv1D.
    "Gemma2": _SMALL | {"head_dim": 4, "final_logit_softcapping": 1.5},
    "Cohere": _SMALL | {"logit_scale": 0.3},
    "Phi": _SMALL | {"partial_rotary_factor": 0.5},  # Its head has a bias.
    "Mixtral": _SMALL | _EXPERTS,
    "Bart": _BART | {"dropout": 0.0},  # It makes its own CrossEntropyLoss, and shifts nothing.
}


def build(name, **changes):
    import transformers

    if name == "LoRA":
        import peft

        targets = ["q_proj", "up_proj", "lm_head"]
        adapter = peft.LoraConfig(
            task_type="CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False
        )
        return peft.get_peft_model(build("Llama", **changes), adapter)
    tokens = {
        "vocab_size": VOCABULARY,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    kind = getattr(transformers, f"{name}Config")
    config = kind(**tokens | ARCHITECTURES[name] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def batch(rank=0, micro=0):
    """Ranks differ in their numbers of tiles and of chunks."""
    generator = torch.Generator().manual_seed(1000 * micro + rank)
    text = torch.randint(1, VOCABULARY, (2, 7 + 4 * rank), generator=generator)
    labels = text.masked_fill(torch.rand(text.shape, generator=generator) < 0.3, -100)
    return {"input_ids": text.to(DEVICE), "labels": labels.to(DEVICE)}


def text_loss(model, rank, micro):
    return model(**batch(rank, micro)).loss


def sgd(model):
    """Adam would hide a gradient that is wrong by a factor."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def job_for(name, *switches, **changes):
    return Job(
        lambda: build(name, **changes),
        text_loss,
        sgd,
        steps=2,
        clipping=0,
        config={"activations": dict.fromkeys(switches, True)},
        zero={"reduce_bucket_size": 2000},
    )


@contextmanager
def tiny_tiles():
    with (
        mock.patch.object(cross_entropy, "_SHORTEST_CHUNK", 4),
        mock.patch.object(tiled_mlp, "_SHORTEST_TILE", 1),
        mock.patch.object(offload, "_SMALLEST_BYTES", 1),
    ):
        yield


def on_ranks(ranks, script, size=2, **options):
    """Rank 0's result."""

    def run():
        with tiny_tiles():
            return script()

    return ranks(size, run, **options)[0]
