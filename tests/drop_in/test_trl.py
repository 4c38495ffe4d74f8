"""TRL's own trainers, with `deepspeed=`, against themselves without ZeRO."""

import pytest
import torch

from tests.activations.models import SWITCHES
from tests.devices import ON_GPU
from tests.drop_in.scripts import CONFIGS, arguments, config_for, is_sharded, saved, weights_of
from tests.hf.scripts import assert_close, letters, llama

pytestmark = pytest.mark.slow

TEXTS = [" ".join("abcdefgh"[: 2 + index % 7]) for index in range(16)]


@pytest.fixture
def source(tmp_path):
    model = llama()
    model.config.eos_token_id = model.generation_config.eos_token_id = 1
    model.resize_token_embeddings(len(letters()))
    return saved(model, tmp_path / "source")


def train(config, kind, source, folder, columns, parts=None, lora=False, **changes):
    import datasets
    import peft
    import trl

    args = arguments(getattr(trl, f"{kind}Config"), config, folder, max_steps=3, **changes)
    adapter = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]) if lora else None
    torch.manual_seed(1)
    trainer = getattr(trl, f"{kind}Trainer")(
        model=source,
        args=args,
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=letters(),
        peft_config=adapter,
        **parts or {},
    )
    trainer.train()
    trainer.save_model()
    reference = getattr(trainer, "ref_model", None)
    if reference is not None and config and config["zero_optimization"]["stage"] == 3:
        assert is_sharded(reference.model.layers)
    assert trainer.state.log_history[1]["grad_norm"] > 0
    return weights_of(trainer.model)


def compare(stock_ranks, kind, configs, *args, **changes):
    # GRPO draws its completions with the device's own generator.
    plain = config_for(0) if ON_GPU and kind == "GRPO" else None
    expected = stock_ranks(train, plain, kind, *args, **changes)
    for config in configs:
        assert_close(stock_ranks(train, config, kind, *args, **changes), expected)


@pytest.mark.parametrize("lora", [False, True])
def test_sft(stock_ranks, source, tmp_path, lora):
    configs = [config_for(3)] if lora else CONFIGS.values()
    compare(stock_ranks, "SFT", configs, source, tmp_path, {"text": TEXTS}, lora=lora)


def test_sft_with_the_activation_switches(stock_ranks, source, tmp_path):
    config = config_for(3, activations=dict.fromkeys(SWITCHES, True))
    compare(stock_ranks, "SFT", [config], source, tmp_path, {"text": TEXTS})


@pytest.mark.parametrize(
    "changes",
    [{}, {"lora": True}, {"sync_ref_model": True, "ref_model_sync_steps": 1}],
    ids=lambda changes: next(iter(changes), "plain"),
)
def test_dpo(stock_ranks, source, tmp_path, changes):
    columns = {"prompt": TEXTS, "chosen": [" a b"] * 16, "rejected": [" h g f"] * 16}
    configs = [config_for(3)] if changes else CONFIGS.values()
    compare(stock_ranks, "DPO", configs, source, tmp_path, columns, **changes)


def count_a(completions, **_):
    return [float(text.count("a") + 0.1 * len(text)) for text in completions]


@pytest.mark.parametrize("gathers", [True, False])
def test_grpo(stock_ranks, source, tmp_path, gathers):
    changes = {"num_generations": 4, "max_completion_length": 6, "beta": 0.1}
    # Ranks that wait for one another go on drawing random numbers, so none may end early.
    changes |= {} if gathers else {"generation_kwargs": {"min_new_tokens": 6}}
    compare(
        stock_ranks,
        "GRPO",
        CONFIGS.values() if gathers else [config_for(3)],
        source,
        tmp_path,
        {"prompt": TEXTS},
        parts={"reward_funcs": count_a},
        ds3_gather_for_generation=gathers,
        **changes,
    )
