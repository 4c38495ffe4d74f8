"""TRL's trainers with mylib.hf's mixins, against themselves without ZeRO."""

from unittest import mock

import pytest
import torch

from tests.cases import first_are_quick
from tests.hf.scripts import (
    assert_close,
    assert_equal,
    is_sharded,
    letters,
    logged,
    on_ranks,
    whole_weights,
    zero,
)
from tests.hf.trl_scripts import GRPO, SYNCED, check_dpo_in_bf16, save_source, train, trainer_for


@pytest.fixture(scope="module")
def source(ranks, tmp_path_factory):
    return on_ranks(ranks, 1, save_source, tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize(
    ("kind", "stages", "changes"),
    first_are_quick(
        2,
        [
            ("DPO", [2, 3], SYNCED),
            ("SFT", [1, 3], {}),
            ("DPO", [3], {"lora": True}),
            ("GRPO", [3], GRPO | SYNCED),
        ],
    ),
)
def test_a_trainer_gives_the_unsharded_weights(ranks, source, tmp_path, kind, stages, changes):
    def run(config):
        return on_ranks(ranks, 2, train, config, kind, source, tmp_path, mixins=True, **changes)

    expected = run(None)
    for stage in stages:
        assert_close(run(zero(stage)), expected)


def test_grpo_may_generate_without_gathering(ranks, source, tmp_path):
    def script(config):
        import transformers

        def generate(model, *args, **options):
            were_sharded.add(is_sharded(model.model.layers) if config else None)
            # Ranks that wait for one another go on drawing random numbers, so none may end early.
            return stock(model, *args, **options, min_new_tokens=6)

        were_sharded, stock = set(), transformers.LlamaForCausalLM.generate
        generate.__wrapped__ = stock
        changes = GRPO | {"ds3_gather_for_generation": False}
        with mock.patch.object(transformers.LlamaForCausalLM, "generate", generate):
            return train(config, "GRPO", source, tmp_path, mixins=True, **changes), were_sharded

    weights, were_sharded = on_ranks(ranks, 2, script, zero(3))
    assert were_sharded == {True}
    assert_close(weights, on_ranks(ranks, 2, script, None)[0])


@pytest.mark.thorough
def test_grpos_reward_model_is_sharded_too(ranks, source, tmp_path):
    def script(config):
        import transformers

        torch.manual_seed(0)
        reward = transformers.LlamaForSequenceClassification.from_pretrained(source, num_labels=1)
        parts = {"model": source, "reward_funcs": reward, "reward_processing_classes": letters()}
        trainer = trainer_for(config, "GRPO", tmp_path, parts, mixins=True, **GRPO)
        trainer.train()
        assert is_sharded(reward.model.layers) == bool(config)
        return whole_weights(trainer.model), logged(trainer, "reward")

    assert_close(on_ranks(ranks, 2, script, zero(3)), on_ranks(ranks, 2, script, None))


def test_a_policy_given_by_name_stays_in_its_files_until_it_is_sharded(ranks, source, tmp_path):
    def script():
        import transformers

        stock = transformers.AutoModelForCausalLM.from_pretrained(source)
        stock.config.save_pretrained(pickled := tmp_path / "pickled")
        torch.save(stock.state_dict(), pickled / "pytorch_model.bin")
        for name, is_lazy in ((source, True), (str(pickled), False)):
            model = trainer_for(zero(3), "SFT", tmp_path, {"model": name}, mixins=True).model
            assert is_sharded(model) == is_lazy
            assert_equal({k: v.cpu() for k, v in model.state_dict().items()}, stock.state_dict())
        assert not is_sharded(transformers.AutoModelForCausalLM.from_pretrained(source))

    on_ranks(ranks, 1, script)


@pytest.mark.parametrize(
    ("precompute", "dtype"),
    first_are_quick(1, [(True, torch.float32), (True, torch.bfloat16), (False, torch.float32)]),
)
def test_dpo_in_bf16_starts_at_the_loss_of_equal_models(ranks, tmp_path, precompute, dtype):
    on_ranks(ranks, 2, check_dpo_in_bf16, zero(3), tmp_path, precompute, dtype, mixins=True)
