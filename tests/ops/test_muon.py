"""Muon on one process: its iteration, its groups from a config, and its plan of owners."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mylib.config import Config, InvalidConfig
from mylib.optim import Muon
from mylib.optim.factory import build_optimizer
from mylib.optim.newton_schulz import NewtonSchulz
from mylib.zero.plan.layout import ParameterSpec, lay_out
from mylib.zero.storage.shard import Shard
from mylib.zero.update.owners import plan_rounds
from tests.devices import DEVICE


def by_singular_values(matrices):
    """What the iteration is, in float64: a polynomial of each singular value."""
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left @ values.diag_embed() @ right


@pytest.mark.parametrize("method", ["gram", "standard"])
@pytest.mark.parametrize(
    ("shape", "heads", "matrices"),
    [
        ((16, 16), None, (16, 16)),
        ((48, 16), None, (48, 16)),
        ((1, 9), None, (1, 9)),
        ((32, 24), 4, (4, 8, 24)),
        ((3, 40, 8), None, (3, 40, 8)),
        ((8, 4, 3, 3), None, (8, 36)),
    ],
)
def test_the_iteration_for_each_kind_of_shape(method, shape, heads, matrices):
    torch.manual_seed(0)
    direction = (torch.randn(shape) * 1e6).bfloat16()  # More than fp16 holds.
    orthogonalize = NewtonSchulz.of({"ns_method": method}, direction.shape, heads)
    expected = by_singular_values(direction.view(matrices)).view(shape)
    error = orthogonalize(direction.to(DEVICE)).cpu() - expected
    assert error.norm() < (0.015 if method == "gram" else 0.06) * expected.norm()
    assert orthogonalize.rate_factor == max(1, matrices[-2] / matrices[-1]) ** 0.5
    assert not orthogonalize(torch.zeros_like(direction, device=DEVICE)).any()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_it_is_torchs_muon_and_adamw_to_the_bit_and_to_rounding():
    def train(make):
        torch.manual_seed(0)
        tall, wide, bias = (torch.randn(n, device=DEVICE) for n in [(24, 8), (8, 24), (8,)])
        optimizers = make([tall, wide], [bias])
        for _ in range(3):
            for each in (tall, wide, bias):
                each.grad = torch.randn_like(each)
            for each in optimizers:
                each.step()
        return [tall, wide], bias

    def ours(matrices, rest):
        groups = [{"params": matrices}, {"params": rest, "use_muon": False}]
        return [Muon(groups, weight_decay=0.1, ns_method="standard")]

    def torchs(matrices, rest):
        adamw = torch.optim.AdamW(rest, 3e-4, (0.9, 0.95), 1e-10, 0.1)
        return [torch.optim.Muon(matrices, lr=0.02), adamw]

    found, expected = train(ours), train(torchs)
    assert all(map(torch.equal, found[0], expected[0]))
    torch.testing.assert_close(found[1], expected[1])


def test_bad_options_are_named():
    matrix = torch.zeros(4, 4)
    with pytest.raises(ValueError, match=r"shape \(4,\).*use_muon=False"):
        Muon([matrix, torch.zeros(4)])
    with pytest.raises(ValueError, match="ns_method is 'svd'"):
        Muon([matrix], ns_method="svd")
    matrix.muon_num_heads = 3
    with pytest.raises(ValueError, match="muon_num_heads is 3"):
        Muon([matrix])


def attention():
    widths = {"q_proj": 16, "k_proj": 8, "v_proj": 8, "o_proj": 16, "query_key_value": 48}
    model = nn.ModuleDict({name: nn.Linear(16, width) for name, width in widths.items()})
    model.update({"embed_tokens": nn.Embedding(5, 16), "lm_head": nn.Linear(16, 5, bias=False)})
    model.config = SimpleNamespace(num_attention_heads=4, num_key_value_heads=2, hidden_size=16)
    return model


def from_config(model, params=None, **options):
    block = {"type": "muon", "params": options}
    config = Config.load({"train_batch_size": 1, "optimizer": block}).resolve(1)
    return build_optimizer(config, params or model.parameters(), model).param_groups


def test_a_configs_groups_and_their_defaults():
    model = attention()
    model.o_proj.weight.use_muon = False
    model.v_proj.requires_grad_(False)
    muon, adam = from_config(model)
    assert set(muon["params"]) == {model[n].weight for n in ("q_proj", "k_proj", "query_key_value")}
    assert len(adam["params"]) == 7
    assert (muon["lr"], muon["momentum"], muon["ns_method"]) == (0.02, 0.95, "gram")
    assert (adam["lr"], adam["betas"], adam["eps"]) == (3e-4, (0.9, 0.95), 1e-10)
    assert [group["lr"] for group in from_config(model, lr=0.5, adam_lr=0.0)] == [0.5, 0.0]

    given = [{"params": model.q_proj.parameters(), "lr": 0.1}, {"params": model.k_proj.bias}]
    groups = from_config(model, given, muon_lr=0.5, weight_decay=0.3)
    assert [(each["name"], each["lr"], each["weight_decay"]) for each in groups] == [
        ("group0-muon-params", 0.1, 0.3),
        ("group0-adam-params", 0.1, 0.3),
        ("group1-adam-params", 3e-4, 0.3),
    ]


def test_heads_are_found_by_name_and_confirmed_by_shape():
    from_config(model := attention(), per_head_muon=True)
    heads = [getattr(each.weight, "muon_num_heads", None) for each in model.values()]
    assert heads == [4, 2, 2, None, None, None, None]
    with pytest.raises(InvalidConfig, match="per_head_muon"):
        from_config(nn.Linear(4, 4), per_head_muon=True)


@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_a_7b_models_rounds_are_balanced_and_small(ranks):
    layer = [(4096, 4096)] * 4 + [(11008, 4096), (11008, 4096), (4096, 11008)]
    shapes, bucket = [torch.Size(each) for each in layer * 32], 1 << 25
    specs = [ParameterSpec("", shape, torch.bfloat16, 0, True) for shape in shapes]
    costs = {n: NewtonSchulz(1, *shape, "gram").cost for n, shape in enumerate(shapes)}
    layouts = lay_out(specs, ranks, bucket, 32)

    def rounds_of(rank):
        shards = [Shard(each, SimpleNamespace(rank=rank, size=ranks), 2) for each in layouts]
        return plan_rounds(shards, costs, rank, ranks, bucket)

    rounds = list(zip(*map(rounds_of, range(ranks) if ranks < 64 else [0]), strict=True))
    assert all(each[0].counts.sum(0).max() < 4 * bucket for each in rounds)
    assert sum(each[0].counts.sum() for each in rounds) == sum(map(torch.Size.numel, shapes))
    if ranks < 64:
        assert sorted(n for each in rounds for ours in each for n in ours.owned) == [*costs]
        busiest = sum(max(sum(map(costs.get, ours.owned)) for ours in each) for each in rounds)
        assert busiest < 1.15 * sum(costs.values()) / ranks
