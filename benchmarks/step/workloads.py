"""What is trained: the models, and the sizes and precisions to train them at."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from benchmarks import bf16

_CPU_MODELS = ("gpt2", "deep", "lora")
# Layers, width, attention heads, key heads, the MLP's width and the vocabulary.
_LLAMAS = {"llama": (22, 2048, 32, 4, 5632, 32000), "small-llama": (4, 64, 4, 2, 176, 2048)}
MODELS = (*_CPU_MODELS, *_LLAMAS)
PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}
SEQUENCE = 128


@dataclass(frozen=True)
class Workload:
    model: str
    tokens: int  # A rank, in one micro-batch.
    precision: str
    accumulation: int

    def __str__(self) -> str:
        return f"{self.model},{self.tokens},{self.precision},{self.accumulation}"

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    @property
    def widens_products(self) -> bool:
        return self.precision == "bf16" and bf16.is_slow()

    def build(self) -> nn.Module:
        """In fp32, but for LoRA's frozen base, which people load in the dtype they train in."""
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        if self.model in _LLAMAS:
            return _llama(*_LLAMAS[self.model])
        small = {"n_layer": 96, "n_embd": 128, "n_head": 4, "vocab_size": 2048, "n_positions": 128}
        no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        shape = small if self.model == "deep" else {}
        model = GPT2LMHeadModel(GPT2Config(**shape, **no_dropout, use_cache=False))
        if self.model != "lora":
            return model
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(r=8, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
        return get_peft_model(model.to(self.dtype), adapters)

    def batch(self, rank: int, micro: int) -> Tensor:
        """Every step sees the same text, so the loss falls fast enough to tell a wrong step."""
        generator = torch.Generator().manual_seed(1000 * micro + rank)
        length = self.tokens if self.model in _LLAMAS else SEQUENCE
        return torch.randint(2048, (self.tokens // length, length), generator=generator)


def _llama(layers: int, width: int, heads: int, keys: int, hidden: int, words: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        num_key_value_heads=keys,
        intermediate_size=hidden,
        vocab_size=words,
        use_cache=False,
    )
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return LlamaForCausalLM(config)


HEADLINE = Workload("gpt2", 128, "bf16", 1)
# 1.1B parameters. On a GPU the others would time only the launching of kernels.
GPU_HEADLINE = Workload("llama", 4096, "bf16", 1)
# With the headline, each model meets each size, each precision, and accumulation or none.
OTHERS = [
    Workload("gpt2", 128, "fp32", 2),
    Workload("gpt2", 1024, "fp32", 1),
    Workload("deep", 128, "bf16", 2),
    Workload("deep", 1024, "fp32", 1),
    Workload("lora", 128, "bf16", 2),
    Workload("lora", 1024, "fp32", 1),
]
EVERY = [Workload(*each) for each in product(_CPU_MODELS, (128, 1024), PRECISIONS, (1, 2))]
