"""A job for restarts: it takes its data from the loader, and can be told to wait at a step."""

import json
import os
import sys
import time
from pathlib import Path

import torch

import mylib
from tests.runner import training

GLOBAL_BATCH = 8


def data():
    return torch.randn(40, 4, generator=torch.Generator().manual_seed(1))


def loss_of(model, batch):
    return (model(batch).cpu() - batch.cpu().sum(1, keepdim=True)).square().mean()


def train(steps, config, after_step=lambda engine: None):
    engine, _, loader, _ = mylib.initialize(
        model=training.network(), training_data=data(), config=training.CONFIG | config
    )
    batches = mylib.utils.RepeatingLoader(loader)
    while (before := engine.global_steps) < steps:
        engine.backward(loss_of(engine, next(batches)))
        engine.step()
        if engine.global_steps > before:
            after_step(engine)
    weights = engine.full_state_dict()
    engine.destroy()
    return weights


def plain_torch(steps):
    """The weights, and each step's loss."""
    model, samples, losses = training.network(), data(), []
    optimizer = torch.optim.AdamW(model.parameters(), **training.CONFIG["optimizer"]["params"])
    orders = (torch.randperm(40, generator=torch.Generator().manual_seed(n)) for n in range(steps))
    for indices in torch.cat([*orders]).split(GLOBAL_BATCH)[:steps]:
        (loss := loss_of(model, samples[indices])).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return dict(model.state_dict()), losses


def assert_matches_plain_torch(weights, steps):
    torch.testing.assert_close(dict(weights), plain_torch(steps)[0], atol=2e-6, rtol=0)


def wait_if_told(folder, engine):
    """While the file hold-STEP-RANKS is there. Each rank says so in a file, with its process id."""
    hold = Path(folder, f"hold-{engine.global_steps}-{engine.world_size}")
    if hold.exists():
        Path(f"{hold}.rank-{engine.global_rank}-pid-{os.getpid()}").touch()
    while hold.exists():
        time.sleep(0.05)


if __name__ == "__main__":
    if weights := train(int(sys.argv[1]), json.loads(sys.argv[2]), lambda e: wait_if_told(".", e)):
        torch.save(dict(weights), "weights.pt")
