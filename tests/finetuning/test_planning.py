"""What a run decides before it loads any weights, and what it refuses."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from mylib import ConfigError, MylibError
from mylib.cli import main
from mylib.config.memory import Machine
from mylib.finetuning import Recipe
from mylib.finetuning.data import read
from mylib.finetuning.output import Output
from mylib.finetuning.preparing import prepare
from mylib.finetuning.saving import drop_invalid_generation_settings
from mylib.planner.options import Cluster
from tests.finetuning.jobs import model_config, write_chats
from tests.finetuning.tiny import CHATML, tiny_tokenizer

pytestmark = pytest.mark.cpu

# 270M parameters in two blocks, which are quick to trace.
LARGE = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32}
MB = 10**6


@pytest.fixture
def plan(tmp_path):
    def plan(
        megabytes=80_000, ranks=1, config=(), described=None, folder="base", gpu=True, **options
    ):
        """For a model that has no weights at all."""
        (described or model_config("llama", **LARGE)).save_pretrained(tmp_path / folder)
        tiny_tokenizer().save_pretrained(tmp_path / folder)
        config = {"bf16": {"enabled": True}} | dict(config)
        recipe = Recipe.of(model=tmp_path / folder, config=config, **options)
        rows = read(write_chats(tmp_path / "chats.jsonl", 40), folder=tmp_path)
        cluster = Cluster(ranks, Machine(megabytes * MB, host=10**12, disk=10**12, gpu=gpu))
        return prepare(recipe, rows, Output(tmp_path / "tuned", recipe), tmp_path, cluster)

    return plan


def test_the_defaults_and_the_preview(plan):
    job = plan()
    assert (job.method, job.batch_size, job.held_out, job.steps) == ("full", 16, 2, 9)
    assert job.config.activations.to_dict() == {"chunked_loss": True}
    assert job.config.mlflow.tags["finetune.data_digest"] == job.settings["data_digest"]
    trained = [text for text, is_trained in job.preview.spans if is_trained]
    assert trained and all(t.endswith("<|im_end|>") and "<|im_start|>" not in t for t in trained)
    assert f"assistant\n    [[{trained[0]}]]" in str(job.preview)


@pytest.mark.parametrize(
    ("megabytes", "ranks", "options", "method", "words"),
    [
        (4_500, 4, {}, "full", "ZeRO stage 1 on 4 ranks"),
        (1_500, 1, {}, "lora", "LoRA, as full fine-tuning wouldn't fit"),
        (400, 1, {}, "qlora", "QLoRA, as full fine-tuning and LoRA wouldn't fit"),
        (2_200, 1, {"method": "full"}, "full", "optimizer on host"),
        (80_000, 1, {"lora_rank": 8}, "lora", "LoRA, as you"),
    ],
)
def test_it_chooses_what_fits_and_says_why(plan, megabytes, ranks, options, method, words):
    job = plan(megabytes, ranks, **options)
    assert job.method == method
    assert words in " ".join(job.preview.fit)


@pytest.mark.thorough
def test_smaller_passes_come_before_recomputation(plan):
    deep = model_config("llama", num_hidden_layers=6, hidden_size=256, intermediate_size=1024)
    found = [plan(mb, described=deep, method="lora", batch_size=38) for mb in (900, 130, 60)]
    roomy, tight, tightest = found
    assert [job.config.activations.recompute for job in found] == [False, False, True]
    assert roomy.tokens > tight.tokens
    assert "Activations: recompute" in " ".join(tightest.preview.fit)


def test_the_config_has_the_last_word(plan):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 3,
        "optimizer": {"type": "Lion", "params": {"lr": "auto", "weight_decay": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
        "activations": {"chunked_loss": False, "recompute": True},
    }
    job = plan(ranks=2, config=config, learning_rate=3e-4)
    zero = job.config.zero_optimization
    assert (job.batch_size, zero.stage, zero.offload_optimizer.device) == (12, 3, "cpu")
    assert job.config.activations.to_dict() == config["activations"]
    assert job.config.optimizer.to_dict() == {"type": "Lion", "params": {"lr": 3e-4}}
    assert job.config.scheduler.params["warmup_max_lr"] == 3e-4


@pytest.mark.parametrize(
    ("gpu", "zero", "stage"),
    [
        (False, {"offload_optimizer": {"device": "cpu"}}, 1),
        (True, {"offload_param": {"device": "cpu"}}, 3),
        (True, {"stage": 1, "offload_optimizer": {"device": "nvme", "nvme_path": "."}}, 1),
    ],
)
def test_any_offload_in_the_config_is_kept(plan, gpu, zero, stage):
    job = plan(config={"zero_optimization": zero}, gpu=gpu)
    assert (job.method, job.config.value("zero_optimization")) == ("full", zero | {"stage": stage})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"megabytes": 100, "method": "full"}, 'doesn\'t fit .* Use method="lora", more ranks'),
        ({"max_length": 513}, "takes at most 512 tokens"),
        ({"max_length": 40}, r"chats.jsonl, line \d+"),
        ({"held_out": 40}, "leaves none of the 40 examples"),
        ({"lora_targets": ["q_proj", "vproj"]}, "has 'vproj', but the layers are named .*v_proj"),
        ({"described": transformers.T5Config()}, "only causal language models"),
        ({"described": transformers.BertConfig(architectures=["BertForMaskedLM"])}, "only causal"),
        ({"described": transformers.BertConfig(architectures=["BertModel"])}, "only causal"),
        ({"described": model_config("llama", vocab_size=300)}, "has embeddings for only 300"),
        (
            {"described": model_config("llama", quantization_config={"quant_method": "gptq"})},
            "quantized as gptq, which finetune can't train",
        ),
        ({"chat_template": "chat.jinja"}, r"'chat.jinja': give a Jinja .* file \(No such file"),
        ({"learning_rat": 1}, "no option learning_rat. Did you mean learning_rate?"),
        ({"method": "LoRa"}, "method is 'LoRa': it should be 'full', 'lora', 'qlora' or"),
        ({"steps": 0}, "steps is 0: it should be greater than 0"),
        ({"steps": 5, "epochs": 1}, "Both epochs and steps"),
        ({"batch_size": 4, "config": {"train_batch_size": 8}}, "train_batch_size is 8. Give one"),
        ({"config": {"checkpoint": {"dir": "x"}}}, "keeps its checkpoints inside `output`"),
        ({"method": "full", "lora_rank": 4}, "lora_rank is for an adapter"),
    ],
)
def test_mistakes_are_named(plan, options, words):
    with pytest.raises(MylibError, match=words):
        plan(**options)


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_an_output_is_replaced_only_on_request_and_only_its_model(tmp_path):
    mine = dict.fromkeys(["notes.txt", "chat_template.py", "model.safetensors.backup"], "mine")
    old = {"adapter_config.json": "old", "adapter_model.safetensors": "old", **mine}
    for name, text in old.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(MylibError, match=r"already has .* overwrite=True"):
        Output(tmp_path, Recipe.of(model="name"))
    with pytest.raises(MylibError, match="the model's own folder"):
        Output(tmp_path, Recipe.of(model=tmp_path, overwrite=True))

    output = Output(tmp_path, Recipe.of(model="name", overwrite=True))
    output.remove_scratch(output.make_scratch())  # A run that fails leaves all as it was.
    assert files_in(tmp_path) == old and not (tmp_path / "unfinished").exists()
    output.make_scratch()
    (output.new_draft() / "config.json").write_text("new")
    output.publish({})
    output.finish()
    assert files_in(tmp_path) == {"config.json": "new", "finetune.json": "{}\n", **mine}


@pytest.mark.parametrize(
    ("name", "model", "words"),
    [
        ("config.json", "base", "isn't a model's config"),
        ("unfinished/data-2024.csv", "base", "would delete data-2024.csv"),
        ("unfinished/model/config.json", "unfinished/model", "which this run would delete"),
    ],
)
def test_not_even_overwrite_deletes_the_users_own_files(tmp_path, name, model, words):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"gradient_clipping": 1}')
    with pytest.raises(MylibError, match=words):
        Output(tmp_path, Recipe.of(model=tmp_path / model, overwrite=True))


def test_only_the_same_call_keeps_an_unfinished_runs_choices(plan, monkeypatch):
    first = plan(1_500, overwrite=True)
    record = {"call_digest": first.call_digest, "settings": first.settings}
    monkeypatch.setattr(Output, "earlier", lambda _: record)
    assert plan(overwrite=True).method == first.method == "lora"
    assert plan(overwrite=True, seed=1).method == "full"


def test_a_secret_in_the_models_path_is_not_recorded(plan):
    secret = "hf_" + "aB3dE5fG7hJ9kL1mN2pQ4rS6tU8vW0xYzA"
    assert secret not in json.dumps(plan(folder=secret).settings)


def test_a_chat_template_may_be_a_file(tmp_path):
    (path := tmp_path / "chat.jinja").write_text(CHATML, encoding="utf-8-sig")
    for given in (path, str(path), CHATML):
        assert Recipe.of(model="name", chat_template=given).chat_template == CHATML


def test_generation_settings_that_transformers_wont_save_are_dropped(tmp_path):
    settings = transformers.GenerationConfig(eos_token_id=[1, 3], num_beams=2, length_penalty=0.5)
    settings.temperature, settings.pad_token_id = 0.6, -1
    model = SimpleNamespace(generation_config=settings)
    assert sorted(drop_invalid_generation_settings(model)) == ["pad_token_id", "temperature"]
    model.generation_config.save_pretrained(tmp_path)
    saved = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert (saved.eos_token_id, saved.num_beams, saved.length_penalty) == ([1, 3], 2, 0.5)


def test_what_appears_in_the_output_during_a_run_is_kept(tmp_path):
    output = Output(tmp_path, Recipe.of(model="name"))
    scratch = output.make_scratch()
    (output.new_draft() / "config.json").write_text("ours")
    (tmp_path / "config.json").write_text("theirs")
    with pytest.raises(MylibError, match=r"The tuned model is in .*unfinished/model"):
        output.publish({})
    output.remove_scratch(scratch)
    assert files_in(tmp_path) == {"config.json": "theirs", "unfinished/model/config.json": "ours"}


def test_a_bad_row_is_named_before_the_model_is_looked_for(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bad.jsonl").write_text(json.dumps({"Q": "a", "A": "b"}) + "\n{\n")
    words = ["finetune", "no/such-model", "bad.jsonl", "--output", "tuned"]
    assert main([*words, "--columns", "prompt=Q", "completion=A"]) == 1
    assert "bad.jsonl, line 2" in capsys.readouterr().err
    assert not Path("tuned").exists()


def test_a_model_object_is_refused():
    with pytest.raises(ConfigError, match="model is a list: give a name on Hugging Face"):
        Recipe.of(model=[])


def test_the_manual_has_every_option():
    manual = (Path(__file__).parents[2] / "docs" / "finetuning.md").read_text()
    assert [name for name in Recipe.model_fields if f"`{name}`" not in manual] == []
