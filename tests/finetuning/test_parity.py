"""A run gives the model that plain torch reaches on one unpadded example at a time."""

import json
from datetime import datetime, timedelta

import peft
import pytest
import torch
import transformers

from mylib import events
from tests.finetuning.jobs import (
    build_model,
    plain_run,
    recipe_for,
    save_model,
    tune,
    weights_in,
    write_chats,
)
from tests.finetuning.tiny import CHATML
from tests.ranks import RankFailure

LOAD = transformers.AutoModelForCausalLM.from_pretrained
thorough = pytest.mark.thorough


@pytest.fixture
def chats(tmp_path):
    return write_chats(tmp_path / "chats.jsonl")


def stage(number):
    return {"zero_optimization": {"stage": number}}


def assert_same_model(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "size", "config"),
    [
        ("llama", 2, stage(1)),
        pytest.param("gpt2", 2, stage(3), marks=thorough),
        ("bloom", 2, stage(2)),  # It has ALiBi, so its examples are padded.
        ("mistral", 2, stage(3) | {"activations": {"recompute": True, "tiled_mlp": True}}),
        pytest.param("qwen3", 1, {}, marks=thorough),
        pytest.param("gemma2", 2, stage(0), marks=thorough),
        pytest.param("mixtral", 2, stage(2), marks=thorough),
        pytest.param("lfm2", 2, stage(3), marks=thorough),  # Only a trial shows its convolutions.
        pytest.param("llama", 2, {"sequence_parallel_size": 2}, marks=thorough),
    ],
)
def test_full(ranks, tmp_path, chats, kind, size, config):
    recipe = recipe_for(save_model(tmp_path / "base", kind), config)
    tuned = tune(ranks, size, recipe, chats, tmp_path / "tuned")

    expected, losses = plain_run(recipe, chats, tmp_path)
    assert (tuned.method, tuned.is_adapter) == ("full", False)
    assert (tuned.loss_before, tuned.loss_after) == pytest.approx(losses, abs=1e-4)
    assert tuned.loss_after < tuned.loss_before - 0.1
    assert_same_model(LOAD(tuned.output), expected)


@pytest.mark.parametrize(
    ("kind", "config", "merge"),
    [
        ("llama", stage(3), False),
        ("llama", {}, True),
        pytest.param("gpt2", {}, False, marks=thorough),
    ],
)
def test_lora(ranks, tmp_path, chats, kind, config, merge):
    base = save_model(tmp_path / "base", kind)
    recipe = recipe_for(base, config, method="lora", lora_rank=4, merge=merge, samples=1)
    tuned = tune(ranks, 2, recipe, chats, tmp_path / "tuned", before=seed_the_adapter)

    expected, losses = plain_run(recipe, chats, tmp_path)
    assert (tuned.loss_before, tuned.loss_after) == pytest.approx(losses, abs=1e-4)
    assert tuned.is_adapter == (tuned.output / "adapter_config.json").exists() == (not merge)
    if merge:
        assert_same_model(LOAD(tuned.output), expected.merge_and_unload())
    else:
        assert_same_model(peft.AutoPeftModelForCausalLM.from_pretrained(tuned.output), expected)
    [sample] = tuned.samples
    assert sample.prompt.startswith("system\nHello there") and sample.prompt.endswith("assistant\n")


def seed_the_adapter(patch):
    from mylib.finetuning import models

    def add_adapter(model, recipe, add=models.add_adapter):
        torch.manual_seed(recipe.seed)
        return add(model, recipe)

    patch.setattr(models, "add_adapter", add_adapter)


@thorough
@pytest.mark.cpu
def test_qlora_learns_and_its_adapter_loads_on_the_plain_model(ranks, tmp_path, chats):
    base = save_model(tmp_path / "base", hidden_size=64)
    recipe = recipe_for(base, {"bf16": {"enabled": True}}, method="qlora", lora_rank=4)
    tuned = tune(ranks, 2, recipe, chats, tmp_path / "tuned")

    _, losses = plain_run(recipe_for(base, method="lora", lora_rank=4), chats, tmp_path)
    assert (tuned.loss_before, tuned.loss_after) == pytest.approx(losses, rel=0.03)
    assert tuned.loss_after < tuned.loss_before - 0.1
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tuned.output)
    assert all(p.any() for name, p in loaded.named_parameters() if "lora_B" in name)


@pytest.mark.gpu
@pytest.mark.parametrize(("capability", "dtype"), [(8, torch.bfloat16), (7, torch.float16)])
def test_each_generation_of_gpu_gets_its_16_bits(ranks, tmp_path, chats, capability, dtype):
    def pretend(patch):
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: (capability, 0))

    exact = recipe_for(save_model(tmp_path / "base"), samples=1)
    recipe = exact.model_copy(update={"config": exact.config.updated({"bf16": None})})
    tuned = tune(ranks, 2, recipe, chats, tmp_path / "tuned", before=pretend)

    _, losses = plain_run(exact, chats, tmp_path)
    assert (tuned.loss_before, tuned.loss_after) == pytest.approx(losses, rel=0.01)
    assert {weight.dtype for weight in weights_in(tuned.output).values()} == {dtype}


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["full", "lora"])
def test_offload(ranks, tmp_path, chats, method):
    places = {f"offload_{what}": {"device": "cpu"} for what in ("optimizer", "param")}
    config = {"zero_optimization": {"stage": 3, **places}, "activations": {"offload": True}}
    recipe = recipe_for(save_model(tmp_path / "base"), config, method=method, samples=1)
    tuned = tune(ranks, 2, recipe, chats, tmp_path / "tuned", before=seed_the_adapter)

    expected, losses = plain_run(recipe, chats, tmp_path)
    assert (tuned.loss_before, tuned.loss_after) == pytest.approx(losses, abs=1e-4)
    load = LOAD if method == "full" else peft.AutoPeftModelForCausalLM.from_pretrained
    assert_same_model(load(tuned.output), expected)


@thorough
def test_ranks_with_no_example_in_a_step(ranks, tmp_path, chats):
    recipe = recipe_for(save_model(tmp_path / "base"), stage(3), batch_size=1, held_out=1)
    tuned = tune(ranks, 2, recipe, chats, tmp_path / "tuned")
    assert_same_model(LOAD(tuned.output), plain_run(recipe, chats, tmp_path)[0])


@thorough
@pytest.mark.parametrize(("held_out", "words"), [(3, "loss is nan"), (0, "Every step was skipped")])
def test_a_model_that_overflows_replaces_nothing(ranks, tmp_path, chats, held_out, words):
    old, base = save_model(tmp_path / "tuned"), save_model(tmp_path / "base")
    broken = LOAD(base)
    broken.model.norm.weight.data.fill_(torch.inf)
    broken.save_pretrained(base)
    with pytest.raises(RankFailure, match=f"{words}.* no model is saved"):
        tune(ranks, 1, recipe_for(base, held_out=held_out, overwrite=True), chats, old)
    assert_same_model(LOAD(old), build_model("llama"))


def stop_after_two_steps(_patch):
    def listen(event):
        if isinstance(event, events.Stepped) and event.step == 1:
            events.request(events.Request.STOP)

    events.subscribe(listen)


@pytest.mark.parametrize("method", [pytest.param("full", marks=thorough), "lora"])
def test_the_same_call_resumes_bit_for_bit(ranks, tmp_path, chats, method):
    base, folder = save_model(tmp_path / "base", attention_dropout=0.2), tmp_path / "tuned"
    with_the_year = "{{ strftime_now('%Y') }}" + CHATML
    options = {"method": method, "chat_template": with_the_year}
    recipe = recipe_for(base, {"bf16": {"enabled": True}}, **options)
    whole = tune(ranks, 2, recipe, chats, tmp_path / "whole")

    assert tune(ranks, 2, recipe, chats, folder, before=stop_after_two_steps) is None
    assert [path.name for path in folder.iterdir()] == ["unfinished"]
    resumed = tune(ranks, 2, recipe, chats, folder, before=expect_to_start_at_step_2)
    assert (resumed.loss_before, resumed.loss_after) == (whole.loss_before, whole.loss_after)
    torch.testing.assert_close(weights_in(folder), weights_in(whole.output), atol=0, rtol=0)
    assert not (folder / "unfinished").exists()


def expect_to_start_at_step_2(patch):
    class NextYear(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(days=366)

    patch.setattr("mylib.finetuning.preparing.datetime", NextYear)
    patch.setattr("transformers.utils.chat_template_utils.datetime", NextYear)

    def listen(event):
        assert not isinstance(event, events.Stepped) or event.step > 2

    events.subscribe(listen)


@thorough
def test_a_run_resumes_on_fewer_ranks_but_not_with_other_data_clipping_or_weights(
    ranks, tmp_path, chats
):
    recipe, folder = recipe_for(save_model(tmp_path / "base")), tmp_path / "tuned"
    tune(ranks, 2, recipe, chats, folder, before=stop_after_two_steps)

    with pytest.raises(RankFailure, match=r"unfinished run whose data_digest was.*overwrite=True"):
        tune(ranks, 1, recipe, write_chats(tmp_path / "more.jsonl", 15), folder)
    with pytest.raises(RankFailure, match="gradient_clipping was not set, and now it is 2"):
        tune(ranks, 1, recipe_for(recipe.model, {"gradient_clipping": 2}), chats, folder)
    save_model(tmp_path / "base", initializer_range=0.2)
    with pytest.raises(RankFailure, match="The weights in the model's folder have changed"):
        tune(ranks, 1, recipe, chats, folder)
    save_model(tmp_path / "base")
    tune(ranks, 1, recipe, chats, folder, before=expect_to_start_at_step_2)
    assert_same_model(LOAD(folder), plain_run(recipe, chats, tmp_path)[0])
    assert json.loads((folder / "finetune.json").read_text())["settings"]["steps"] == 4
