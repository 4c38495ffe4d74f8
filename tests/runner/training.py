"""A small real training job."""

import os

import torch

import mylib

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.0}},
    "gradient_clipping": 0.0,
    "kernels": "torch",
}


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def loss_of(model, step, rank):
    batch = torch.randn(4, 4, generator=torch.Generator().manual_seed(100 * step + rank))
    return (model(batch).cpu() - batch.sum(1, keepdim=True)).square().mean()


def train(steps, before_step=None, **extra):
    engine, *_ = mylib.initialize(model=network(), config=CONFIG | extra)
    while engine.global_steps < steps:
        if before_step:
            before_step(engine)
        engine.backward(loss_of(engine, engine.global_steps, int(os.environ.get("RANK", 0))))
        engine.step()
    return engine.full_state_dict()


def assert_matches_plain_torch(weights, steps, ranks):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), **CONFIG["optimizer"]["params"])
    for step in range(steps):
        (sum(loss_of(model, step, rank) for rank in range(ranks)) / ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(dict(weights), dict(model.state_dict()), atol=2e-6, rtol=0)
