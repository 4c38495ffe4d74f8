"""Llama 2's shapes with every side shortened, as one rank of many on a fake process group."""

import contextlib
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn

import mylib
from mylib.comm.gloo import GlooTransport
from mylib.zero.grads import staging
from mylib.zero.plan import layout, settings
from tests.simulated_gpu.counting import profiled


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    keys: int
    hidden: int
    shrink: int  # Sides are this many times shorter, and the engine's sizes its square smaller.
    vocabulary: int = 32000


SHAPES = {"7B": Shape(32, 4096, 4096, 11008, 64), "70B": Shape(80, 8192, 1024, 28672, 128)}


class Layer(nn.Module):
    def __init__(self, shape, shrink):
        super().__init__()
        width, keys, hidden = (n // shrink for n in (shape.width, shape.keys, shape.hidden))
        sides = [(width, width), (width, keys), (width, keys), (width, width)]
        sides += [(width, hidden), (width, hidden), (hidden, width)]
        self.q, self.k, self.v, self.o, self.gate, self.up, self.down = (
            nn.Linear(*each, bias=False) for each in sides
        )
        self.norms = nn.ParameterList(torch.ones(max(width // shrink, 1)) for _ in range(2))

    def forward(self, x):
        y = x * self.norms[0].mean()
        x = x + self.o(self.q(y) * (self.k(y) * self.v(y)).mean())
        y = x * self.norms[1].mean()
        return x + self.down(self.gate(y) * self.up(y))


class Llama(nn.Module):
    def __init__(self, shape, shrink):
        super().__init__()
        vocabulary, width = shape.vocabulary // shrink, shape.width // shrink
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Layer(shape, shrink) for _ in range(shape.layers))
        self.norm = nn.Parameter(torch.ones(max(width // shrink, 1)))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens) / 100
        for layer in self.layers:
            x = layer(x)
        return self.head(x * self.norm.mean()).float().square().mean()


def as_if_all_sent_the_same(send):
    """The fake group would copy once for each rank, which is most of a test's time on 512."""

    def send_at_once(method, backend, args):
        if method not in ("all_gather_single", "reduce_scatter_single"):
            return send(method, backend, args)
        output, given, _ = args
        if method == "all_gather_single":
            output.view(backend.size(), -1).copy_(given.view(-1))
        else:
            output.copy_(given.view(backend.size(), -1)[0])
        return backend.barrier()

    return send_at_once


@contextlib.contextmanager
def among(ranks, shrink):
    """This process is rank 0, and every other rank agrees with it."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    from tests.simulated_gpu import collectives

    new_group = dist.new_group
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", "0")
        patch.setattr(dist, "new_group", lambda ranks, **_: new_group(ranks, backend="fake"))
        patch.setattr(collectives, "_send", as_if_all_sent_the_same(collectives._send))
        patch.setattr(GlooTransport, "exchange", lambda self, frame: [frame] * self._size)
        patch.setattr(settings, "_GPU_BUCKET_NUMEL", settings._GPU_BUCKET_NUMEL // shrink**2)
        for module in (layout, settings, staging):
            patch.setattr(module, "PARAMETER_ALIGNMENT", 1)
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
        yield
        dist.destroy_process_group()


def profile(shape, ranks, zero, plain=False, **config):
    """Of start-up and of a settled step, and the buckets' layouts."""
    zero = zero | {"stage3_prefetch_bucket_size": 50_000_000 // shape.shrink**2}
    config |= {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    config = {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}} | config
    tokens = torch.zeros(1, dtype=torch.long)

    def plain_step():
        engine(tokens).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        engine.optimizer.step()
        engine.optimizer.zero_grad()

    def engine_step():
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(tokens))
            engine.step()

    step = plain_step if plain else engine_step
    with among(ranks, shape.shrink):
        mylib.ops.prepare("cuda")
        model = Llama(shape, shape.shrink)
        with profiled() as start_up:
            engine = mylib.initialize(model=model, config=config)[0]
        step(), step()  # The first learns the buckets' order, and the second that of the checks.
        with profiled() as settled:
            step()
        engine(tokens)  # This waits for the last step's gathers.
        assert engine.skipped_steps == 0
        layouts = [bucket.layout for bucket in engine.state.buckets]
        engine.destroy()
    return start_up, settled, layouts
