"""TRL's own trainers, with `deepspeed=`, against themselves without ZeRO."""

import pytest

from tests.activations.models import SWITCHES
from tests.devices import ON_GPU
from tests.drop_in.scripts import CONFIGS, SOME_CONFIGS, config_for
from tests.hf.scripts import assert_close
from tests.hf.trl_scripts import GRPO, SYNCED, check_dpo_in_bf16, save_source, train

pytestmark = pytest.mark.slow

NAMED = CONFIGS | {"activation switches": config_for(3, activations=dict.fromkeys(SWITCHES, True))}
# Ranks that wait for one another go on drawing random numbers, so none may end early.
NOT_GATHERED = {"ds3_gather_for_generation": False, "generation_kwargs": {"min_new_tokens": 6}}


@pytest.mark.parametrize(
    ("kind", "configs", "changes"),
    [
        pytest.param("SFT", CONFIGS, {}, id="sft"),
        pytest.param("SFT", ["stage 3"], {"lora": True}, id="sft-lora"),
        pytest.param("SFT", ["activation switches"], {}, id="sft-activations"),
        pytest.param("DPO", SOME_CONFIGS, {}, id="dpo"),
        pytest.param("DPO", ["stage 3"], {"lora": True}, id="dpo-lora"),
        pytest.param("DPO", ["stage 3"], SYNCED, id="dpo-synced"),
        pytest.param("GRPO", SOME_CONFIGS, GRPO, id="grpo"),
        pytest.param("GRPO", ["stage 3"], GRPO | NOT_GATHERED, id="grpo-not-gathered"),
    ],
)
def test_a_trainer_gives_the_unsharded_weights(stock_ranks, tmp_path, kind, configs, changes):
    def run(config):
        return stock_ranks(train, config, kind, source, tmp_path, mixins=False, **changes)

    source = save_source(tmp_path / "source")
    # GRPO draws its completions with the device's own generator.
    expected = run(config_for(0) if ON_GPU and kind == "GRPO" else None)
    for name in configs:
        assert_close(run(NAMED[name]), expected)


@pytest.mark.gpu  # Without use_cpu, which would turn DeepSpeed off, transformers refuses bf16.
@pytest.mark.parametrize("stage", [2, 3])
def test_precomputed_log_probabilities_are_not_rounded(stock_ranks, tmp_path, stage):
    config = config_for(stage, bf16={"enabled": "auto"})
    stock_ranks(check_dpo_in_bf16, config, tmp_path, precompute=True, mixins=False)
