"""Every release must open `version_1/`, which `write_the_sample` made on two ranks, and
`version_1_flush/`, from one rank of a release that left a file named `flush` in its saves.

Never make them again, and change nothing here that they depend on.
A new version gets its own.
"""

import argparse
import json
import shutil
import stat
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import mylib
from mylib import checkpoint

SAMPLE = Path(__file__).parent / "version_1"
DATA = torch.arange(48.0).cos().view(12, 4)
CLIENT_STATE = {
    "plain": [None, True, 1, -0.5, float("inf"), "é", 2**70, 1j, b"\0", bytearray(b"a")],
    "containers": [(1,), {2}, frozenset([3]), {4: 5}, OrderedDict(a=6), Counter("aa")],
    "more": [deque([7], 2), defaultdict(list, a=[8]), Path("a/b"), SimpleNamespace(a=9)],
    "args": argparse.Namespace(lr=0.1),
    "torch": [torch.arange(3).bfloat16(), torch.Size([2]), torch.float16, torch.device("cpu")],
    "numpy": [np.arange(4, dtype="<i2").reshape(2, 2), np.float32(0.5)],
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.tied = (nn.Linear(4, 4) for _ in range(3))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("scale", torch.tensor(0.75))
        for index, parameter in enumerate(self.parameters()):
            parameter.data.view(-1).copy_((torch.arange(parameter.numel()) + index).sin())

    def forward(self, x):
        return (self.tied(self.first(self.frozen(x)).tanh()) * self.scale).square().mean()


def optimizer_and_schedule(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-4)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def start(model, stage, **keys):
    optimizer, schedule = optimizer_and_schedule(model)
    config = {"train_batch_size": 12, "zero_optimization": {"stage": stage}, **keys}
    return mylib.initialize(
        model=model, optimizer=optimizer, lr_scheduler=schedule, training_data=DATA, config=config
    )[0]


def train(engine, steps):
    """A step takes all the data, so neither the shuffle nor the number of ranks matters."""
    while engine.global_steps < steps:
        for batch in engine.loader:
            engine.backward(engine(batch))
            engine.step()
    return engine


def write_the_sample(folder):
    return train(start(Model(), 2), 2).save_checkpoint(folder, client_state=CLIENT_STATE)


def reference(steps):
    model = Model()
    optimizer, schedule = optimizer_and_schedule(model)
    for _ in range(steps):
        optimizer.zero_grad()
        model(DATA).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # The config's default.
        optimizer.step(), schedule.step()
    return dict(model.state_dict())


def test_its_weights_are_whole():
    assert checkpoint.verify(SAMPLE).step == 2
    torch.testing.assert_close(checkpoint.read_state_dict(SAMPLE), reference(2))


@pytest.mark.parametrize(("size", "stage"), [(1, 0), (3, 3)])
def test_training_goes_on_from_it(ranks, size, stage):
    def run():
        model = Model()
        for tensor in model.state_dict().values():
            tensor.zero_()
        engine = start(model, stage)
        _, client_state = engine.load_checkpoint(SAMPLE)
        assert (engine.global_steps, engine.global_samples) == (2, 24)
        assert repr(client_state) == repr(CLIENT_STATE)
        return train(engine, 4).full_state_dict()

    torch.testing.assert_close(dict(ranks(size, run)[0]), reference(4))


@pytest.mark.parametrize("flush", ["finished", "unfinished", "removed"])
def test_a_save_opens_and_is_pruned_with_or_without_its_flush_file(ranks, tmp_path, flush):
    def run():
        engine = start(Model(), 3, checkpoint={"dir": str(top), "keep": 1})
        assert engine.global_steps == 2
        train(engine, 4).save_checkpoint()
        engine.destroy()

    top = shutil.copytree(SAMPLE.with_name("version_1_flush"), tmp_path / "saves")
    (file,) = top.rglob("flush")
    if flush == "unfinished":
        file.chmod(0o644 | stat.S_ISVTX)
    elif flush == "removed":
        file.unlink()
    ranks(2, run)
    torch.testing.assert_close(checkpoint.read_state_dict(top), reference(4))
    assert not (top / "global_step2").exists()


def test_what_is_written_as_version_1_has_the_samples_fields(ranks, tmp_path):
    """An earlier release refuses a field that it doesn't know, so a new one needs a new version."""

    def outline(save):
        manifest = json.loads((save / "manifest.json").read_text())
        files, tensors = manifest["contents"].values()
        return (
            [
                manifest["version"],
                list(manifest),
                list(manifest["summary"]),
                *map(list, files.values()),
            ],
            {(key, name, *tensors[key][name]) for key in tensors for name in tensors[key]},
        )

    written = ranks(2, write_the_sample, tmp_path)[0]
    assert outline(written) == outline(checkpoint.newest(SAMPLE).path)
