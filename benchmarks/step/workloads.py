"""What is trained: three models, and the sizes and precisions to train them at."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from benchmarks import bf16

MODELS = ("gpt2", "deep", "lora")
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
        return torch.randint(2048, (self.tokens // SEQUENCE, SEQUENCE), generator=generator)


HEADLINE = Workload("gpt2", 128, "bf16", 1)
# With the headline, each model meets each size, each precision, and accumulation or none.
OTHERS = [
    Workload("gpt2", 128, "fp32", 2),
    Workload("gpt2", 1024, "fp32", 1),
    Workload("deep", 128, "bf16", 2),
    Workload("deep", 1024, "fp32", 1),
    Workload("lora", 128, "bf16", 2),
    Workload("lora", 1024, "fp32", 1),
]
EVERY = [Workload(*each) for each in product(MODELS, (128, 1024), PRECISIONS, (1, 2))]
