"""The plain functions, and DeepSpeed's names for them, against torch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from mylib import MylibError
from mylib.activations import chunked_cross_entropy, tiled
from mylib.runtime.sequence_parallel import ulysses_sp
from tests.activations.models import tiny_tiles
from tests.devices import DEVICE


@pytest.fixture(autouse=True)
def _small_and_seeded():
    torch.manual_seed(0)
    with tiny_tiles():
        yield


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 9), nn.Tanh(), *middle, nn.Linear(9, 4)).to(DEVICE)


def hidden_states():
    return torch.randn(2, 11, 4).to(DEVICE).requires_grad_()


def assert_same_with_gradients(found, expected, *tensors):
    torch.testing.assert_close(found, expected, equal_nan=True)
    grad = torch.rand_like(expected)
    wanted = torch.autograd.grad(expected, tensors, grad)
    for _ in range(2):
        given = torch.autograd.grad(found, tensors, grad, retain_graph=True)
        torch.testing.assert_close(given, wanted)


@pytest.mark.parametrize("labelled", [0.0, 0.6])
@pytest.mark.parametrize("linear", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "sum"},
        {"reduction": "none"},
        {"label_smoothing": 0.1},
        {"weight": [0.2, 1.0, 5.0]},
        {"weight": [0.2, 1.0, 5.0], "label_smoothing": 0.1},
    ],
    ids=str,
)
def test_chunked_cross_entropy(options, linear, labelled):
    head, hidden = nn.Linear(4, 4).to(DEVICE) if linear else mlp(), hidden_states()
    labels = torch.randint(3, (2, 11)).masked_fill(torch.rand(2, 11) >= labelled, -1).to(DEVICE)

    def cap(logits):
        return 2 * torch.tanh(logits[..., :3] / 2)

    options = options | {"ignore_index": -1}
    if "weight" in options:
        options["weight"] = torch.tensor(options["weight"], device=DEVICE)
    found = chunked_cross_entropy(hidden, head, labels, transform=cap, **options)
    expected = functional.cross_entropy(cap(head(hidden)).mT, labels, **options)
    assert_same_with_gradients(found, expected, hidden, *head.parameters())


def test_backward_repeats_the_mode_of_its_forward():
    layers, hidden = mlp(nn.Dropout(0.5)).eval(), hidden_states()
    labels = torch.randint(4, (2, 11)).to(DEVICE)
    found = tiled(layers, hidden, tile_size=3).sum() + chunked_cross_entropy(hidden, layers, labels)
    expected = layers(hidden).sum() + functional.cross_entropy(layers(hidden).mT, labels)
    assert_same_with_gradients(found, expected, hidden, *layers.train().parameters())
    assert all(each.training for each in layers.modules())


def test_many_chunks_add_no_rounding_in_bf16():
    head = nn.Linear(4, 5, bias=False).to(DEVICE, torch.bfloat16)
    hidden = torch.ones(2000, 4, dtype=torch.bfloat16, device=DEVICE)
    labels = torch.zeros(2000, dtype=torch.long, device=DEVICE)
    for loss in (
        functional.cross_entropy(head(hidden).float(), labels),
        chunked_cross_entropy(hidden, head, labels),
        chunked_cross_entropy(hidden, nn.Sequential(head), labels),
    ):
        exact = head(hidden[0]).float().softmax(0) - functional.one_hot(labels[0], 5)
        (grad,) = torch.autograd.grad(loss, head.weight)
        torch.testing.assert_close(grad[:, 0].float(), exact, rtol=0.02, atol=0)


def test_tiles_replay_their_dropout_and_run_hooks_once():
    layers, hidden = mlp(nn.Dropout(0.5)), hidden_states()
    layers[0].weight.register_hook(lambda grad: 2 * grad)
    torch.manual_seed(1)
    expected = torch.cat([layers(tile) for tile in hidden.split(3, 1)], 1)
    torch.manual_seed(1)
    found = tiled(layers, hidden, tile_size=3)
    assert_same_with_gradients(found, expected, hidden, *layers.parameters())


def test_deepspeeds_names():
    layers, hidden = mlp(), hidden_states()
    tensors, labels = [hidden, *layers.parameters()], torch.randint(4, (2, 11)).to(DEVICE)
    found = ulysses_sp.TiledMLP.apply(nn.Sequential.forward, layers, hidden, 4, tensors[1:])
    assert_same_with_gradients(found, layers(hidden), *tensors)

    def loss(module, x, y):
        return functional.cross_entropy(module(x).flatten(0, -2), y.flatten(), reduction="sum")

    found = ulysses_sp.TiledFusedLogitsLoss.apply(loss, layers, hidden, labels, None, 2, [], "mean")
    assert_same_with_gradients(found, loss(layers, hidden, labels) / 2, *tensors)
    found = ulysses_sp.sequence_tiled_compute(
        loss, 11, 3, {"x": hidden, "y": labels}, {"module": layers}, "x", None, 0, "sum"
    )
    assert_same_with_gradients(found, loss(layers, hidden, labels), *tensors)


def test_bad_calls():
    layers, hidden = mlp(), hidden_states()
    labels = torch.zeros(2, 11, dtype=torch.long, device=DEVICE)
    late = iter([nn.Identity(), layers] * 2)
    for call, message in [
        (lambda: chunked_cross_entropy(hidden, layers, labels[:, 1:]), r"shape \(2, 11\)"),
        (lambda: chunked_cross_entropy(hidden, layers, labels, transform=torch.sort), "`sort`"),
        (lambda: tiled(torch.add, hidden, hidden[:, 1:], tile_size=3), "one length"),
        (lambda: tiled(lambda x: x[:, :1], hidden, tile_size=3), "as many positions"),
        (lambda: tiled(lambda x: next(late)(x), hidden, tile_size=6).sum().backward(), "later"),
    ]:
        with pytest.raises(MylibError, match=message):
            call()
    for loss in (
        tiled(layers, hidden, tile_size=3).sum(),
        chunked_cross_entropy(hidden, layers[0], labels),
    ):
        with pytest.raises(MylibError, match="create_graph"):
            torch.autograd.grad(loss, hidden, create_graph=True)
