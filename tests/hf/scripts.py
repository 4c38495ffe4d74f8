"""The parts of a small Trainer script. Only ranks import transformers, and only once each."""

import functools
import sys
from contextlib import contextmanager

import torch

VOCABULARY = 61


@contextmanager
def deepspeed_missing():
    """DeepSpeed may be installed for the benchmarks. This makes any import of it fail."""
    present = sys.modules.get("deepspeed")
    sys.modules["deepspeed"] = None
    try:
        yield
    finally:
        del sys.modules["deepspeed"]
        if present:
            sys.modules["deepspeed"] = present


def on_ranks(ranks, size, script, *args, **kwargs):
    """Rank 0's result."""

    def run():
        with deepspeed_missing():
            return script(*args, **kwargs)

    return ranks(size, run)[0]


def llama(dropout=0.0, **changes):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2} | changes
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        num_attention_heads=2,
        tie_word_embeddings=True,
        attention_dropout=dropout,
        pad_token_id=0,
        **sizes,
    )
    return transformers.LlamaForCausalLM(config)


def t5():
    import transformers

    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=2,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config)


def letters():
    """A tokenizer for the words a to h."""
    import tokenizers
    import transformers

    words = {word: index for index, word in enumerate(["<pad>", "<eos>", *"abcdefgh"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    )


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    options = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **options))


def samples(count, seed=0):
    """Each has its own number of labels, so a mean of means would be wrong."""
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for _ in range(count):
        tokens = torch.randint(3, VOCABULARY, (12,), generator=generator)
        labels = tokens.clone()
        labels[: int(torch.randint(1, 10, (), generator=generator))] = -100
        rows.append({"input_ids": tokens, "labels": labels})
    return rows


def zero(stage, **keys):
    return {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0}, **keys}


def settings(folder, **changes):
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-4,
        "warmup_steps": 1,
        "max_grad_norm": 0.5,
        "average_tokens_across_devices": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | changes


def trainer_for(config, model, folder, *, kind="", extras=None, **changes):
    """The same script on mylib or, with no config, on stock transformers and DDP."""
    import transformers

    from mylib import comm, hf

    if config is None:
        comm.join()
        library, changes = transformers, changes | {"use_cpu": True}
    else:
        library, changes = hf, changes | {"deepspeed": config}
    arguments = getattr(library, f"{kind}TrainingArguments")(**settings(folder, **changes))
    parts = {"train_dataset": samples(24), "eval_dataset": samples(7, seed=1)} | (extras or {})
    return getattr(library, f"{kind}Trainer")(model=model, args=arguments, **parts)


def weights_of(trainer):
    engine = getattr(trainer, "engine", None)
    return dict(trainer.model.state_dict()) if engine is None else engine.full_state_dict()


def whole_weights(model):
    """On rank 0, which also checks that an engine has them if transformers takes it for stage 3."""
    from transformers.integrations import is_deepspeed_zero3_enabled

    from mylib.zero import registry
    from mylib.zero.export import gather_state_dict
    from mylib.zero.storage.shard import MASTER

    state = registry.owner_of(next(model.parameters()))
    if state is None:
        assert not is_deepspeed_zero3_enabled()
        return {name: value.detach().cpu() for name, value in model.state_dict().items()}
    weights = gather_state_dict(state, MASTER, "the test's weights")
    return weights and dict(weights)


def is_sharded(model):
    statuses = (getattr(each, "ds_status", None) for each in model.parameters())
    return all(status and status.name == "NOT_AVAILABLE" for status in statuses)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


assert_close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=0)
assert_equal = functools.partial(torch.testing.assert_close, atol=0, rtol=0)
