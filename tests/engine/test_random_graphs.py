"""Random module graphs, rank counts, bucket sizes and stages against the reference."""

import random
from functools import partial

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cases import first_are_quick
from tests.engine.harness import WIDTH, Job, check_parity, inputs


class Node(nn.Module):
    """Runs a random few of its layers, which differ by rank and micro-batch."""

    def __init__(self, draw, earlier):
        super().__init__()
        self.seed = draw.random()
        self.layers = nn.ModuleDict()
        for index in range(draw.randint(1, 3)):
            hidden = draw.randint(1, 20)
            layer = nn.Sequential(
                nn.Linear(WIDTH, hidden),
                nn.Tanh(),
                nn.Linear(hidden, WIDTH, bias=draw.random() < 0.5),
            )
            layer[0].requires_grad_(draw.random() < 0.8)
            self.layers[str(index)] = (
                draw.choice(earlier) if earlier and draw.random() < 0.15 else layer
            )
            earlier.append(layer)

    def forward(self, x, rank, micro):
        draw = random.Random(f"{self.seed} {rank} {micro}")
        for layer in draw.choices(list(self.layers.values()), k=draw.randint(0, 3)):
            x = x + layer(x)
        return x


class Graph(nn.Module):
    """Calls nodes on the sums of earlier results, in an order that changes with the micro-batch."""

    def __init__(self, seed):
        super().__init__()
        draw, earlier = random.Random(seed), []
        self.seed = seed
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.nodes = nn.ModuleList(Node(draw, earlier) for _ in range(draw.randint(2, 5)))

    def forward(self, x, rank, micro):
        draw = random.Random(f"{self.seed} {micro // 2}")
        results = [self.stem(x)]
        for node in draw.choices(self.nodes, k=draw.randint(1, 7)):
            x = sum(draw.choices(results, k=2)) / 2
            call = draw.choice(
                [node, node, *(partial(checkpoint, node, use_reentrant=r) for r in (True, False))]
            )
            results.append(call(x, rank, micro) * 1)
        return results[-1] + draw.choice(results)


@pytest.mark.alternating
@pytest.mark.parametrize("seed", first_are_quick(6, range(40), in_ci=14))
def test_random_graph(ranks, transport, seed):
    draw = random.Random(seed)
    job = Job(
        partial(Graph, seed),
        lambda model, rank, micro: model(inputs(rank, micro), rank, micro).square().mean(),
        steps=4,
        accumulation=draw.randint(1, 3),
        zero={
            "reduce_bucket_size": draw.choice([1, 60, 400, 10**6]),
            "stage3_prefetch_bucket_size": draw.choice([0, 10**6]),
        },
    )
    check_parity(
        ranks, job, size=draw.randint(1, 3), stages=(draw.randint(0, 2), 3), tolerance=5e-6
    )
