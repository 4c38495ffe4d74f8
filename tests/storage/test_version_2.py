"""Every release must open `version_2/`, which `write_the_sample` made on two ranks.

Never make it again, and change nothing here that it depends on. It has each encoding.
"""

import json
import struct
from pathlib import Path

import pytest
import torch
from torch import nn

import mylib
from mylib import checkpoint
from mylib.checkpoint.manifest import Damaged, Manifest

SAMPLE = Path(__file__).parent / "version_2"
COMPACT = {
    "optimizer_state_bits": 8,
    "master_weight_bits": 24,
    "zero_quantized_nontrainable_weights": True,
}


def start(**zero):
    model = nn.Sequential(nn.Linear(64, 70, bias=False).requires_grad_(False), nn.Linear(70, 1))
    for parameter in model.parameters():
        parameter.data.view(-1).copy_(torch.arange(parameter.numel()).sin() / 8)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW"},
        "bf16": {"enabled": True},
        "zero_optimization": zero,
    }
    return mylib.initialize(model=model, config=config)[0]


def write_the_sample(folder):
    engine = start(stage=3, **COMPACT)
    for step in range(3):
        engine.backward(engine((torch.arange(64.0) * step).cos().bfloat16()).sum())
        engine.step()
    engine.save_checkpoint(folder)


def decode_block(block, encoding):
    """As docs/checkpoint-format.md says, and with none of mylib's code."""

    def as_float(bits):
        return struct.unpack("<f", struct.pack("<I", bits))[0]

    if encoding == "corrected":
        pairs = zip(
            struct.unpack("<32H", block[:64]), struct.unpack("32b", block[64:]), strict=True
        )
        return [as_float((high << 16) + max(low << 8, -32767) * bool(high)) for high, low in pairs]
    power = {"linear": 1, "first_moment": 2, "second_moment": 4}[encoding]
    *codes, scale = struct.unpack("<32BH" if power == 4 else "<32bH", block)
    return [abs(c * as_float(scale << 16)) ** power * (-1 if c < 0 else 1) for c in codes]


def read_by_hand(key, name):
    save = checkpoint.newest(SAMPLE).path
    stored = json.loads((save / "manifest.json").read_text())["contents"]["tensors"][key][name]
    size, values = 96 if stored["encoding"] == "corrected" else 34, []
    for _, length, file, offset, _ in stored["pieces"]:
        data = (save / file).read_bytes()[offset:]
        blocks = (data[place * size :][:size] for place in range(-(-length // 32)))
        values += [v for block in blocks for v in decode_block(block, stored["encoding"])][:length]
    return torch.tensor(values).to(getattr(torch, stored["dtype"])).view(stored["shape"])


WEIGHTS = ("0.weight", "1.weight", "1.bias")


def test_its_weights_are_whole():
    assert checkpoint.verify(SAMPLE).step == 3
    expected = {name: read_by_hand("weight", name) for name in WEIGHTS}
    torch.testing.assert_close(checkpoint.read_state_dict(SAMPLE), expected, rtol=0, atol=0)
    assert 0 < (expected["1.weight"] - torch.arange(70).sin() / 8).abs().max() < 4e-3


@pytest.mark.parametrize(("size", "zero"), [(1, {"stage": 0}), (3, {"stage": 3, **COMPACT})])
def test_an_engine_takes_all_of_it(ranks, size, zero):
    def run():
        engine = start(**zero)
        engine.load_checkpoint(SAMPLE)
        return engine.full_state_dict(), engine.optimizer.state_dict()["state"][1]

    weights, state = ranks(size, run)[0]
    for name in WEIGHTS:
        assert torch.equal(weights[name], read_by_hand("weight", name))
    for key in ("exp_avg", "exp_avg_sq"):
        expected = read_by_hand(f"optimizer.{key}", "1.weight")
        torch.testing.assert_close(state[key], expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("change", [{"encoding": "nf4"}, {"dtype": "int8"}, {"encoding": None}])
def test_an_impossible_encoding_is_damage(change):
    manifest = Manifest.decode((checkpoint.newest(SAMPLE).path / "manifest.json").read_bytes())
    named = manifest.contents.tensors["weight"]
    named["1.weight"] = named["1.weight"].model_copy(update=change)
    with pytest.raises(Damaged):
        manifest.check()
