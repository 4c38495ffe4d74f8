import copy

import pytest
import torch
from torch import nn

import mylib
from mylib import ConfigError, MylibError
from mylib.ops.random_ltd import GatherTokens, ScatterTokens, bert_sample_tokens, gpt_sample_tokens
from mylib.runtime.data_pipeline.data_routing.basic_layer import RandomLayerTokenDrop
from mylib.runtime.data_pipeline.data_routing.helper import (
    convert_to_random_ltd,
    save_without_random_ltd,
)
from mylib.runtime.data_pipeline.data_routing.scheduler import RandomLTDScheduler
from tests.devices import DEVICE
from tests.engine.harness import WIDTH, Job, Stack, assert_same, error_of
from tests.layers.comparing import assert_same_both_ways, plain_attention, randn

LENGTH = 8
KEPT = [2, 2, 4, 6, 8]  # At each step of this schedule:
BLOCK = {
    "enabled": True,
    "random_ltd_layer_id": [1, 2],
    "model_mask_name": "mask",
    "hidden_state_order": "batch_seq_dim",
    "random_ltd_schedule": {
        "min_value": 2,
        "max_value": LENGTH,
        "schedule_config": {"require_steps": 4, "seq_per_step": 2},
    },
}


def config_with(**changes):
    routing = {"enabled": True, "random_ltd": BLOCK | changes}
    return {"data_efficiency": {"enabled": True, "data_routing": routing}}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, mask):
        return x + plain_attention(*self.project(x)[:, None].chunk(3, -1), mask)[:, 0]


def batch_for(rank, micro):
    """Also seeds the tokens that will be drawn."""
    torch.manual_seed(1000 * micro + rank)
    return torch.randn(2, LENGTH, WIDTH).to(DEVICE), torch.randn(2, 1, LENGTH, LENGTH).to(DEVICE)


def by_hand(model, rank, micro):
    x, mask = batch_for(rank, micro)
    x, kept = model.blocks[0](model.stem(x), mask), KEPT[micro // 2]
    for block in model.blocks[1:]:
        chosen = torch.rand(2, LENGTH, device=DEVICE).topk(kept).indices.sort().values
        x = x.clone()
        for sample, tokens in enumerate(chosen):
            between = mask[sample, :, tokens][..., tokens]
            x[sample, tokens] = block(x[None, sample, tokens], between[None])[0]
    return model.head(x).square().mean()


JOB = Job(
    lambda: Stack(Attention),
    lambda model, rank, micro: model(*batch_for(rank, micro)).square().mean(),
    steps=len(KEPT),
    accumulation=2,
    config=config_with(),
    zero={"stage3_param_persistence_threshold": 0},
)


def test_stage_3_follows_the_schedule_across_a_resume(ranks, tmp_path):
    job = JOB.but(config=JOB.config | {"activations": {"recompute": True}})

    def run():
        first = job.advance(convert_to_random_ltd(job.start(3), Attention), steps=2)
        first.save_checkpoint(tmp_path)
        first.destroy()
        assert not any("forward" in vars(each) for each in first.module.modules())
        second = convert_to_random_ltd(job.start(3), Attention)
        second.load_checkpoint(tmp_path)
        assert second.random_ltd_enabled() and second.random_ltd_scheduler.get_current_seq() == 4
        job.advance(second, steps=3, first=2)
        return second.full_state_dict(), second.random_ltd_scheduler.state["consumed_layer_tokens"]

    weights, tokens = ranks(2, run)[0]
    assert_same(weights, job.but(loss=by_hand).reference(2), 2e-5)
    assert tokens == 16 * (2 * sum(KEPT) + len(KEPT) * LENGTH)


def test_a_wrapped_layer_with_the_length_first_and_a_tuple_for_a_result():
    class Doubling(nn.Linear):
        def forward(self, hidden):
            return 2 * hidden, "more"

    model = nn.Sequential(RandomLayerTokenDrop(Doubling(1, 1)))
    scheduler = RandomLTDScheduler(BLOCK)
    model[0].init_config({"hidden_state_order": "seq_batch_dim"}, scheduler, 0)
    x = torch.ones(LENGTH, 3, 1, device=DEVICE)
    for step, kept in enumerate(KEPT):
        scheduler.update_seq(step)
        output, more = model(x)
        assert more == "more" and output.eq(2).sum(0).flatten().tolist() == [kept] * 3
    scheduler.update_seq(0)
    assert model.eval()(x)[0].eq(2).all()
    assert list(save_without_random_ltd(model)) == ["0.weight", "0.bias"]


@pytest.mark.parametrize("batch_first", [True, False])
def test_sampling_gathering_and_scattering(batch_first):
    mask = torch.randn(3, 1, LENGTH, LENGTH).to(DEVICE)
    indices, masks = bert_sample_tokens(4, LENGTH, 3, 2, DEVICE, mask)
    assert indices.shape == (2, 3, 4) and indices.dtype is torch.int32
    assert indices.diff().gt(0).all() and not indices[0].equal(indices[1])
    assert masks[1][2].equal(mask[2, :, indices[1, 2]][..., indices[1, 2]])
    assert gpt_sample_tokens(4, LENGTH, 3, 2, DEVICE, mask)[1].equal(mask[..., :4, :4])

    x = randn(3, LENGTH, 2)
    is_chosen = nn.functional.one_hot(indices[0].long(), LENGTH).sum(1).bool()[..., None]
    whole, part = GatherTokens.apply(
        x if batch_first else x.transpose(0, 1), indices[0], batch_first
    )
    found = ScatterTokens.apply(whole, part.sin(), indices[0], batch_first)
    expected = torch.where(is_chosen, x.sin(), x)
    assert_same_both_ways(found if batch_first else found.transpose(0, 1), expected, [x])
    with pytest.raises(MylibError, match=r"indices in torch\.int32 or torch\.int64"):
        GatherTokens.apply(whole, indices[0].float(), batch_first)
    with pytest.raises(MylibError, match=r"indices of the shape \[batch=3, kept\]"):
        GatherTokens.apply(whole, indices, batch_first)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (config_with(random_ltd_layer_id=[1, 1]), "list different layers"),
        (config_with(random_ltd_layer_num=3), "random_ltd_layer_num: should be 2"),
        (config_with(random_ltd_schedule={"min_value": 9, "max_value": 8}), "should be between"),
        (config_with(random_ltd_schedule={}), "require_steps: is missing"),
        (config_with(layer_token_lr_schedule={"enabled": True}), "mylib lacks it"),
        (config_with() | {"sequence_parallel_size": 2}, "needs whole sequences"),
        ({"data_efficiency": {"enabled": True, "data_sampling": {"enabled": True}}}, "curricula"),
    ],
)
def test_a_wrong_config_is_refused_only_when_it_is_enabled(config, said):
    loaded = mylib.Config.load(config | {"train_batch_size": 2})
    with pytest.raises(ConfigError, match=said):
        loaded.resolve(2)
    assert loaded.updated({"data_efficiency.enabled": False}).resolve(2).train_batch_size == 2


def test_a_config_that_does_not_fit_the_model_is_named(ranks):
    def convert(config, kind=Attention):
        return error_of(lambda: convert_to_random_ltd(JOB.but(config=config).start(0), kind))

    def run():
        assert "needs the config's data_efficiency" in convert({})
        assert "has 2, but the model has 0 layers" in convert(config_with(), nn.Conv1d)
        assert "Attention takes only x, mask" in convert(config_with(model_mask_name="bias"))
        return error_of(lambda: convert_to_random_ltd(JOB.build(), Attention))

    assert "Call it after initialize" in ranks(2, run)[0]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["GPT2", "Llama"])
def test_transformers_layers_keep_their_tokens_positions_and_padding(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    more = {"intermediate_size": 8} if kind == "Llama" else {}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=30, **sizes, **more, initializer_range=0.5
    )
    model = getattr(transformers, f"{kind}Model")(config).to(DEVICE).eval()
    plain, layer = copy.deepcopy(model), (model.layers if kind == "Llama" else model.h)[0]
    scheduler = RandomLTDScheduler(BLOCK)
    scheduler.update_seq(3)
    RandomLayerTokenDrop(layer).init_config(BLOCK | {"model_mask_name": None}, scheduler)
    layer.training = True  # But not its dropout.
    text = torch.randint(30, (2, LENGTH)).to(DEVICE)
    mask = torch.ones_like(text)
    mask[1, 3:6] = 0

    torch.manual_seed(1)
    found = model(text, attention_mask=mask).last_hidden_state
    torch.manual_seed(1)
    tokens = gpt_sample_tokens(KEPT[3], LENGTH, 2, device=DEVICE)[0][0].long()
    kept = {"attention_mask": mask.gather(1, tokens), "position_ids": tokens}
    expected = plain(text.gather(1, tokens), **kept).last_hidden_state
    torch.testing.assert_close(GatherTokens.apply(found, tokens, True)[1], expected)


def test_a_causal_mask_may_have_the_spare_key_of_transformers_4():
    causal = torch.ones(1, 1, LENGTH, LENGTH + 1, dtype=torch.bool).tril()
    _, [mask] = bert_sample_tokens(3, LENGTH, 1, attn_mask=causal)
    assert torch.equal(mask, causal[..., :3, :3])
