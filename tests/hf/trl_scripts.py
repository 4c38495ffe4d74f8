"""TRL's trainers, with mylib.hf's mixins or on the drop-in. With no config they use no ZeRO."""

import math

import pytest
import torch

from mylib import comm
from tests.hf.scripts import is_sharded, letters, llama, logged, settings, whole_weights

TEXTS = [" ".join("abcdefgh"[: 2 + index % 7]) for index in range(16)]
COLUMNS = {
    "SFT": {"text": TEXTS},
    "DPO": {"prompt": TEXTS, "chosen": [" a b"] * 16, "rejected": [" h g f"] * 16},
    "GRPO": {"prompt": TEXTS},
}
GRPO = {"num_generations": 4, "max_completion_length": 6, "beta": 0.1}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}


def save_source(folder):
    model = llama()
    model.config.eos_token_id = model.generation_config.eos_token_id = 1
    model.resize_token_embeddings(len(letters()))
    model.save_pretrained(folder)
    return str(folder)


def count_a(completions, **_):
    return [float(text.count("a") + 0.1 * len(text)) for text in completions]


def trainer_for(config, kind, folder, parts, *, mixins, **changes):
    import datasets
    import trl

    from mylib import hf

    comm.join()
    arguments, trainer = getattr(trl, f"{kind}Config"), getattr(trl, f"{kind}Trainer")
    if mixins and config:
        arguments = type("Arguments", (hf.ArgumentsMixin, arguments), {})
        trainer = type("Trainer", (hf.TrainerMixin, trainer), {})
    options = {"deepspeed": config} if config else {"use_cpu": True}
    args = arguments(**settings(folder, **{"bf16": False, "max_steps": 3} | options | changes))
    parts = {"train_dataset": datasets.Dataset.from_dict(COLUMNS[kind])} | parts
    parts = ({"reward_funcs": count_a} if kind == "GRPO" else {}) | parts
    torch.manual_seed(1)
    return trainer(args=args, processing_class=letters(), **parts)


def train(config, kind, source, folder, lora=False, **changes):
    """The weights of the policy, which is given by name, and of its reference."""
    import peft

    adapter = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]) if lora else None
    parts = {"model": source, "peft_config": adapter}
    trainer = trainer_for(config, kind, folder, parts, **changes)
    trainer.train()
    trainer.save_model()
    assert trainer.state.log_history[1]["grad_norm"] > 0
    if (reference := getattr(trainer, "ref_model", None)) is None:
        return whole_weights(trainer.model)
    reference = trainer.accelerator.unwrap_model(reference)
    if config and config["zero_optimization"]["stage"] == 3:
        # The layer that a sync has used last stays gathered until the next call.
        assert is_sharded(reference.model.layers[: -1 if "sync_ref_model" in changes else None])
    return whole_weights(trainer.model), whole_weights(reference)


def check_dpo_in_bf16(config, folder, precompute, dtype=torch.float32, *, mixins):
    """While the policy equals its reference, the loss is ln 2."""
    import datasets

    # So long that a log-probability is near -800, where bf16 has only multiples of 4.
    pairs = [
        {"prompt": "a b", "chosen": " c d" * (100 + n), "rejected": " e f g" * (70 + n)}
        for n in range(4)
    ]
    comm.join()
    if comm.get_rank() == 0:
        datasets.Dataset.from_list(pairs).save_to_disk(folder / "pairs")
    comm.barrier()
    parts = {"model": llama().to(dtype), "ref_model": None if precompute else llama().to(dtype)}
    parts["train_dataset"] = datasets.load_from_disk(folder / "pairs")
    options = {"bf16": True, "learning_rate": 0.0, "max_steps": 2, "max_length": 512}
    options |= {"precompute_ref_log_probs": precompute, "gradient_accumulation_steps": 1}
    trainer = trainer_for(config, "DPO", folder, parts, mixins=mixins, **options)
    trainer.train()
    assert logged(trainer, "loss") == pytest.approx([math.log(2)] * 2, abs=5e-3)
    assert logged(trainer, "rewards/chosen") == pytest.approx([0, 0], abs=1e-2)
