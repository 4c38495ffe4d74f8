"""Tiny models and chats on disk, a run on a pool's ranks, and the same run in plain torch."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mylib import events
from mylib.finetuning import Recipe, batching, fitting, job, models
from mylib.finetuning.data import read, tokenize
from mylib.finetuning.output import Output
from tests.finetuning.tiny import VOCABULARY_SIZE, tiny_tokenizer

_SIZES = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_LLAMA = {"num_key_value_heads": 2, "intermediate_size": 64, "max_position_embeddings": 512}
ARCHITECTURES = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "qwen3": _LLAMA | {"head_dim": 8},
    "mistral": _LLAMA | {"sliding_window": 24},
    "gemma2": _LLAMA | {"head_dim": 8, "sliding_window": 24, "attn_logit_softcapping": None},
    "mixtral": _LLAMA | {"num_local_experts": 2},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "bloom": {},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
}
# A large epsilon, or Adam would turn the rounding of a gradient near 0 into a whole step.
RATE, EPSILON = 0.01, 1e-3
FP32 = {
    "bf16": {"enabled": False},
    "optimizer": {"type": "AdamW", "params": {"eps": EPSILON, "weight_decay": 0.0}},
}


def model_config(kind, **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {kind}.")
    return transformers.AutoConfig.for_model(kind, **_SIZES | ARCHITECTURES[kind] | changes)


def build_model(kind, **changes):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(model_config(kind, **changes))


def save_model(folder, kind="llama", tokenizer=None, **changes):
    build_model(kind, **changes).save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return folder


def write_chats(path, count=14):
    """Of mixed lengths, with one or two exchanges after the same system prompt."""
    generator, words = random.Random(0), ["capital", "France", "Paris", "is", "the", "yes", "how"]

    def chat():
        roles = ["user", "assistant"] * generator.randint(1, 2)
        turns = [(r, " ".join(generator.choices(words, k=generator.randint(1, 12)))) for r in roles]
        return [{"role": r, "content": text} for r, text in [("system", "Hello there"), *turns]]

    path.write_text("".join(json.dumps({"messages": chat()}) + "\n" for _ in range(count)))
    return path


def recipe_for(model, config=(), **options):
    usual = {"steps": 4, "batch_size": 5, "held_out": 3, "learning_rate": RATE, "samples": 0}
    return Recipe.of(model=model, config=FP32 | dict(config), **usual | options)


def tune(ranks, size, recipe, data, folder, *, tokens=150, before=None):
    """What `finetune` has its ranks do. With passes of so few `tokens`, a step takes several."""
    output = Output(folder, recipe)
    scratch = output.make_scratch()
    try:
        rows = read(data, folder=scratch)
        return ranks(size, _run, tokens, before, recipe, rows, output, scratch)[0]
    finally:
        output.remove_scratch(scratch)


def _run(tokens, before, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "_ENOUGH_TOKENS", {"cpu": tokens, "gpu": tokens})
        patch.setenv("MYLIB_TRACKING", "off")
        patch.setattr(events, "_readers", [])
        patch.setattr(events, "has_stopped", False)
        if before:
            before(patch)
        try:
            return job.run(*arguments)
        except events.Stopped:
            return None


def plain_run(recipe, data, scratch):
    """One example at a time. Returns the model, and the held-out loss before and after."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model)
    examples = tokenize(read(data, folder=scratch), tokenizer, max_length=512, folder=scratch)
    training, held_out = batching.split(examples.groups, int(recipe.held_out), recipe.seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(recipe.model)
    if recipe.method == "lora":
        model = _with_the_same_adapter(model, recipe)

    def mean_loss(chosen):
        losses = []
        for index in chosen:
            tokens, trained = map(torch.tensor, examples[index])
            logits = model(input_ids=tokens[None].long()).logits[0, :-1]
            each = torch.nn.functional.cross_entropy(logits, tokens[1:].long(), reduction="none")
            losses.append(each[trained[1:]])
        return torch.cat(losses).mean()

    before = mean_loss(held_out).item()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=EPSILON, weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, recipe.steps)
    steps = batching.batches(training, recipe.batch_size, recipe.seed)
    for _ in range(recipe.steps):
        mean_loss(next(steps)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model, (before, mean_loss(held_out).item())


def _with_the_same_adapter(model, recipe):
    torch.manual_seed(recipe.seed)
    return models.add_adapter(model, recipe)


def weights_in(folder):
    [path] = folder.glob("*.safetensors")
    return load_file(path)
