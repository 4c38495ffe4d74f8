import json

import pytest
import torch
from torch import nn

import mylib
from mylib import MylibError
from mylib.ops.transformer import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer
from tests.devices import DEVICE
from tests.engine.harness import WIDTH, Job, Stack, assert_same, inputs
from tests.layers.comparing import randn

# DeepSpeed's name for each of the parameters of torch's layer, with the layer norm last.
NAMES = {
    "attn_qkv": "self_attn.in_proj_",
    "attn_o": "self_attn.out_proj.",
    "attn_n": "norm1.",
    "inter_": "linear1.",
    "output_": "linear2.",
    "norm_": "norm2.",
}


def make_layer(**options):
    config = DeepSpeedTransformerConfig(hidden_size=WIDTH, heads=2, **options)
    return DeepSpeedTransformerLayer(config)


@pytest.mark.parametrize("pre_layer_norm", [True, False])
@pytest.mark.parametrize("mask_kind", [None, "added", "bool"])
def test_it_matches_torchs_encoder_layer(pre_layer_norm, mask_kind):
    gelu = nn.GELU("tanh")
    plain = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.0, gelu, 1e-3, True, pre_layer_norm)
    for parameter in plain.to(DEVICE).parameters():
        nn.init.normal_(parameter, std=0.5)
    names = NAMES | ({"attn_n": "norm2.", "norm_": "norm1."} if pre_layer_norm else {})
    theirs = {
        ours + kind[0]: plain.get_parameter(name + kind)
        for ours, name in names.items()
        for kind in ("weight", "bias")
    }
    layer = make_layer(pre_layer_norm=pre_layer_norm, layer_norm_eps=1e-3).to(DEVICE)
    layer.load_state_dict(theirs)
    assert list(layer.state_dict()) == list(theirs)

    x, is_padding = randn(2, 5, WIDTH), torch.arange(10, device=DEVICE).view(2, 5) > 7
    masks = {"added": -10000.0 * is_padding[:, None, None], "bool": ~is_padding[:, None, None]}
    found = layer(x, masks.get(mask_kind))
    expected = plain(x, src_key_padding_mask=is_padding if mask_kind else None)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found.sin().sum(), [x, *layer.parameters()]),
        torch.autograd.grad(expected.sin().sum(), [x, *theirs.values()]),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.thorough
def test_it_takes_the_place_of_transformers_bert_layer():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 12, "num_hidden_layers": 1}
    config = transformers.BertConfig(
        vocab_size=30, **sizes, num_attention_heads=2, hidden_act="gelu_new", initializer_range=0.5
    )
    model = transformers.BertModel(config).to(DEVICE).eval()
    text = torch.randint(30, (2, 5)).to(DEVICE)
    batch = {"input_ids": text, "attention_mask": torch.ones_like(text).tril(3)}
    expected = model(**batch).last_hidden_state

    parts = [each for each in model.encoder.layer[0].modules() if hasattr(each, "weight")]
    wants_tuple = isinstance(model.encoder.layer[0](expected), tuple)
    ours = DeepSpeedTransformerConfig(
        **sizes, heads=2, pre_layer_norm=False, return_tuple=wants_tuple
    )
    weights, biases = [each.weight for each in parts], [each.bias for each in parts]
    model.encoder.layer[0] = DeepSpeedTransformerLayer(ours, weights, biases).to(DEVICE)
    torch.testing.assert_close(model(**batch).last_hidden_state, expected)


@pytest.mark.parametrize("option", ["gelu_checkpoint", "attn_dropout_checkpoint"])
def test_recomputing_keeps_less_and_replays_dropout(option):
    def run(**options):
        torch.manual_seed(0)
        layer = make_layer(attn_dropout_ratio=0.3, hidden_dropout_ratio=0.3, **options).to(DEVICE)
        x, saved = randn(2, 32, WIDTH), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            output = layer(x)
        grads = torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])
        assert not output.equal(layer.eval()(x)) and layer(x).equal(layer(x))
        return grads, sum(each.nbytes for each in saved)

    (expected, more), (found, fewer) = run(), run(**{option: True})
    torch.testing.assert_close(found, expected)
    assert fewer < more


def test_initial_weights_and_a_config_from_a_file(tmp_path):
    given = {"hidden_size": 64, "heads": 2, "num_hidden_layers": 8, "initializer_range": 0.1}
    (tmp_path / "bert.json").write_text(json.dumps(given | {"vocab_size": 9}), encoding="utf-16")
    layer = mylib.DeepSpeedTransformerLayer(
        mylib.DeepSpeedTransformerConfig.from_json_file(tmp_path / "bert.json")
    )
    assert layer.inter_w.shape == (256, 64) and layer.norm_w.eq(1).all() and not layer.inter_b.any()
    assert layer.inter_w.std().item() == pytest.approx(0.1, rel=0.05)
    assert layer.output_w.std().item() == pytest.approx(0.1 / 4, rel=0.05)


def test_wrong_inputs_are_named():
    layer, x = make_layer().to(DEVICE), randn(2, 5, WIDTH)
    ones = torch.ones(2, 5, dtype=torch.long, device=DEVICE)
    for use, said in [
        (lambda: layer(x[..., 1:]), r"hidden_size=8\], and got \[2, 5, 7\]"),
        (lambda: layer(x.half()), "its weights in torch.float32 and hidden_states in"),
        (lambda: layer(x, ones), r"attention_mask of the shape \[batch=1 or 2, heads=1 or 2, "),
        (lambda: layer(x, ones[:, None, None]), "can't be torch.int64"),
        (lambda: layer(x, output_attentions=True), "can't follow output_attentions"),
        (lambda: DeepSpeedTransformerLayer(DeepSpeedTransformerConfig()), "config's hidden_size"),
        (lambda: make_layer(attn_dropout_ratio=10), "attn_dropout_ratio between 0 and 1"),
        (lambda: DeepSpeedTransformerLayer(layer.config, [x] * 8), r"initial_weights\[0\] of the"),
    ]:
        with pytest.raises(MylibError, match=said):
            use()


def test_stage_3_with_recomputing_and_from_zero_init(ranks):
    options = {"gelu_checkpoint": True, "attn_dropout_checkpoint": True, "initializer_range": 0.3}
    job = Job(
        lambda: Stack(lambda: make_layer(**options)),
        lambda model, rank, micro: model(inputs(rank, micro)[None]).square().mean(),
        zero={"stage3_param_persistence_threshold": 0},
    )

    def run():
        with mylib.zero.Init():
            model = job.build()
        return job.train(3), job.advance(job.start(3, model)).full_state_dict()

    expected = job.reference(2)
    for found in ranks(2, run)[0]:
        assert_same(found, expected, 1e-5)


def test_padded_queries_that_see_no_key_leave_the_gradients_finite():
    layer, x = make_layer().to(DEVICE), torch.randn(1, 7, WIDTH, device=DEVICE)
    is_real = torch.arange(7, device=DEVICE) < 4
    output = layer(x, (is_real[:, None] & is_real)[None, None])
    torch.testing.assert_close(output[:, :4], layer(x[:, :4]))
    output[:, :4].sum().backward()
    assert all(each.grad.isfinite().all() for each in layer.parameters())
