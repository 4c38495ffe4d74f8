"""The planner against what two real ranks take, as the operating system counts it."""

import ctypes
import gc
from pathlib import Path

import pytest
import torch
from torch import nn

import mylib
from benchmarks import bf16
from tests.hf.scripts import deepspeed_missing

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

M_MMAP_THRESHOLD = -3


def decoder(scale):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=64 * scale,
        intermediate_size=176 * scale,
        num_hidden_layers=8,
        num_attention_heads=scale,
    )
    tokens = torch.randint(8000, (2, 16 * scale))
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def encoder_decoder(scale):
    import transformers

    config = transformers.T5Config(
        vocab_size=16000,
        d_model=64 * scale,
        d_ff=256 * scale,
        num_layers=3,
        num_heads=scale,
        decoder_start_token_id=0,
    )
    tokens = torch.randint(16000, (2, 8 * scale))
    return transformers.T5ForConditionalGeneration(config), {"input_ids": tokens, "labels": tokens}


class Convolutional(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 8, stride=8)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
            for _ in range(16)
        )
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        x = self.stem(images)
        for block in self.blocks:
            x = x + block(x)
        return {"loss": self.head(x.mean((2, 3))).square().mean()}


def convolutional(scale):
    return Convolutional(48 * scale), {"images": torch.randn(4, 3, 64, 64)}


def kilobytes(file, name):
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def own(counter):
    """Resident bytes, where a page that ranks share counts for each by its part."""
    shared = kilobytes("status", "RssShmem") - kilobytes("smaps_rollup", "Pss_Shmem")
    return 1024 * (kilobytes("status", counter) - shared)


def train(build, scale, config):
    model, batch = build(scale)
    engine, *_ = mylib.initialize(model=model, config=config)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak again.
    for _ in range(2 * engine.config.gradient_accumulation_steps):
        engine.backward(engine(**batch)["loss"])
        engine.step()
    peak = own("VmHWM")
    engine.destroy()
    return peak


def measure(build, settings, stage):
    config = settings | {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": stage},
    }
    libc = ctypes.CDLL(None)
    # Makes glibc give freed tensors back at once, so that its own hoarding isn't counted.
    libc.mallopt(M_MMAP_THRESHOLD, 16 * 1024)
    with deepspeed_missing():
        train(build, 1, config)  # Brings in the code.
        gc.collect()
        libc.malloc_trim(0)
        before = own("VmRSS")
        peak = train(build, 8, config) - before
        with torch.device("meta"):
            skeleton, _ = build(8)
        plan = mylib.plan(skeleton, config, ranks=2, batch=build(8)[1])
    option = next(each for each in plan.options if each.label == f"stage {stage}")
    return peak, option.memory.total("device")


BF16 = {"bf16": {"enabled": True}, "gradient_accumulation_steps": 2}
MORE = pytest.mark.exhaustive
each_model = pytest.mark.parametrize(
    ("build", "settings", "stages"),
    [
        pytest.param(decoder, BF16, (2, 3), id="llama-bf16"),
        pytest.param(encoder_decoder, {}, (1,), id="t5"),
        pytest.param(convolutional, {}, (0, 3), id="convolutional"),
        pytest.param(decoder, BF16, (0, 1), id="llama-bf16-more", marks=MORE),
        pytest.param(encoder_decoder, {}, (0, 2, 3), id="t5-more", marks=MORE),
        pytest.param(convolutional, {}, (1, 2), id="convolutional-more", marks=MORE),
    ],
)


@each_model
def test_the_predicted_peak_is_within_a_tenth(ranks, build, settings, stages):
    def run():
        if "bf16" in settings and bf16.is_slow():
            bf16.speed_up()
        return [measure(build, settings, stage) for stage in stages]

    # In a heap that earlier tests have left full of holes, freed tensors aren't given back.
    by_stage = zip(*ranks(2, run, fresh=True, timeout=800), strict=True)
    measured, predicted = zip(*map(max, by_stage), strict=True)
    print(f"measured {measured}, predicted {predicted}")
    assert predicted == pytest.approx(measured, rel=0.1)
