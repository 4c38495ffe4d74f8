"""Tiny models whose greedy output depends on every weight, and what plain transformers gives."""

import pytest
import torch
import transformers

from mylib.environment.profiles.versions import numbers
from mylib.environment.reporting.torch_ops import TORCH_OPS
from tests.devices import DEVICE

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    # With the usual small weights, a random model repeats one token whatever its context is.
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
KINDS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "gemma2": {"sliding_window": 8, "head_dim": 16, "attn_implementation": "eager"},
    "gpt2": {"n_inner": 88},
}
GREEDY = {"max_new_tokens": 6, "do_sample": False}

_OLDEST = TORCH_OPS["ragged_device_ops"].needs["transformers"]
HAS_PAGED_CACHE = numbers(transformers.__version__) >= numbers(_OLDEST)
needs_paged_cache = pytest.mark.skipif(not HAS_PAGED_CACHE, reason=f"needs transformers {_OLDEST}")


def tiny(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model.eval()


def prompts_of(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(3, 96, (length,), generator=generator).tolist() for length in lengths]


TOKENS = torch.tensor(prompts_of(7, 7))


def greedy(model, tokens=TOKENS, **options):
    """Of a plain model or of an engine."""
    if isinstance(model, transformers.PreTrainedModel):
        model, tokens = model.to(DEVICE), tokens.to(DEVICE)
    mask = torch.ones_like(tokens)
    return model.generate(tokens, attention_mask=mask, **GREEDY | options).tolist()


def each_alone(model, prompts, **options):
    return [greedy(model, torch.tensor([each]), **options)[0][len(each) :] for each in prompts]


def bytes_of(model):
    storages = [each.untyped_storage() for each in (*model.parameters(), *model.buffers())]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())
