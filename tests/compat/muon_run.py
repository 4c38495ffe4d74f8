"""A Muon run with every kind of matrix. As a script, it is DeepSpeed's, which saves on the way."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

SAVED_AT, LAST = 3, 5


def case(stage, method="gram", zero=None, **more):
    params = {"weight_decay": 0.1, "ns_method": method, "per_head_muon": True, "torch_adam": True}
    return {
        "train_micro_batch_size_per_gpu": 128,
        "gradient_clipping": 0,  # DeepSpeed would clip the orthogonalized update.
        "optimizer": {"type": "Muon", "params": params},
        "zero_optimization": {"stage": stage, **(zero or {})},
        **more,
    }


CASES = {
    "0": case(0),
    "1": case(1),
    "2-standard": case(2, "standard"),
    "2-round_robin": case(2, zero={"round_robin_gradients": True}),
    "3": case(3, zero={"reduce_scatter": False}),
}
FP16 = case(2, fp16={"enabled": True, "loss_scale": 128})


class Net(nn.Module):
    """It has heads, a tall matrix, a convolution and a stack of experts."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.config = SimpleNamespace(num_attention_heads=4, hidden_size=32)
        self.embed, self.q_proj, self.up = nn.Linear(96, 64), nn.Linear(64, 32), nn.Linear(32, 80)
        self.conv = nn.Conv2d(20, 48, 2)
        self.experts = nn.Parameter(torch.randn(3, 48, 10) / 4)

    def forward(self, x):
        x = self.up(self.q_proj(self.embed(x.to(self.experts.dtype))).tanh()).tanh()
        return self.conv(x.view(-1, 20, 2, 2)).flatten(1) @ self.experts


def start(library, config):
    model = Net()
    return library.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def train(library, engine, until):
    """Returns the weights."""
    while engine.global_steps < until:
        generator = torch.Generator().manual_seed(9 * engine.global_steps + engine.global_rank)
        x, targets = torch.randn(128, 106, generator=generator).split([96, 10], dim=1)
        engine.backward((engine(x) - targets).square().mean())
        engine.step()
    with library.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: each.detach().clone() for name, each in engine.module.named_parameters()}


def main(top):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to build.
    # This CPU may have no products in fp16, but torch emulates them.
    deepspeed.get_accelerator().is_fp16_supported = lambda: config is FP16
    config = None
    deepspeed.init_distributed("gloo")
    for name, config in (CASES | {"fp16": FP16}).items():
        train(deepspeed, engine := start(deepspeed, config), SAVED_AT)
        engine.save_checkpoint(top / name)
        weights = train(deepspeed, engine, LAST)
        if engine.global_rank == 0:
            torch.save(weights, top / f"{name}.pt")
    deepspeed.comm.barrier()
    os._exit(0)  # DeepSpeed sometimes aborts on its way out.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
