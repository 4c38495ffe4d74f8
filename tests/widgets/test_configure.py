import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import yaml

import mylib
from mylib.config.memory import Machine
from mylib.config.optimizers import Optimizer, Scheduler
from mylib.widgets.draft import MICRO_BATCH, STAGE, Draft
from mylib.widgets.form import SECTIONS
from tests.widgets.support import HOSTILE, Page, html_in, text_in

OFFLOAD = "zero_optimization.offload_optimizer"
DEEPSPEED = {
    "_comment": "tuned in March",
    "train_batch_size": "auto",
    MICRO_BATCH: 4,
    "steps_per_print": 2000,
    "fp16": {"enabled": "auto", "loss_scale_window": 500},
    "optimizer": {"type": "adamw", "params": {"lr": 3e-5, "betas": [0.8, 0.9], "torch_adam": True}},
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 5e8, "overlap_comm": True},
}


def enter(console, values):
    for path, text in values.items():
        console.configure.form.fields[path].control.value = text


def complaint(console, path):
    return text_in(console.configure.form.fields[path].message)


def test_every_field_is_declared_by_the_schema():
    draft = Draft()
    for path in (path for fields in SECTIONS.values() for path in fields):
        assert draft.declaration(path).description, path
    assert draft.choices(STAGE) == (0, 1, 2, 3, "auto")
    assert draft.choices(f"{OFFLOAD}.device") == ("none", "cpu", "nvme")


@pytest.mark.parametrize(("block", "kind"), [("optimizer", Optimizer), ("scheduler", Scheduler)])
def test_each_type_brings_the_fields_that_it_requires(console, block, kind):
    panel = console({MICRO_BATCH: 1, "total_steps": 10})
    for name, params in kind.PARAMS.items():
        enter(panel, {f"{block}.type": name})
        required = [key for key, field in params.model_fields.items() if field.is_required()]
        for key in required:
            assert complaint(panel, f"{block}.params.{key}") == "Is required"
        enter(panel, {f"{block}.params.{key}": "0.1" for key in required})
        assert panel.draft.checked().value(f"{block}.type") == name


def test_choices_become_the_config(console):
    panel = console({})
    enter(panel, {STAGE: "3", "precision": "bf16", f"{OFFLOAD}.device": "nvme", MICRO_BATCH: "2"})
    enter(panel, {f"{OFFLOAD}.nvme_path": "7", "optimizer.type": "Lion", "nproc": "4"})
    enter(panel, {"optimizer.params.lr": "3e-4", "optimizer.params.betas": "0.9, .99"})
    enter(panel, {"gradient_clipping": "0", "mlflow.experiment": "/Shared/a, b"})
    assert panel.draft.checked().to_dict() == {
        MICRO_BATCH: 2,
        "gradient_clipping": 0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "Lion", "params": {"lr": 3e-4, "betas": [0.9, 0.99]}},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "nvme", "nvme_path": "7"},
        },
        "mlflow": {"experiment": "/Shared/a, b"},
    }
    assert panel.configure.form.fields["train_batch_size"].control.placeholder == "8"


def test_showing_a_config_changes_nothing_in_it(console):
    odd = DEEPSPEED | {"optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}}
    for config in (DEEPSPEED, odd, {"zero_optimization": {"stage": 7}, "optimizer": 5}):
        assert console(config).draft.document == config


@pytest.mark.parametrize(
    ("values", "path", "expected"),
    [
        ({MICRO_BATCH: "eight"}, MICRO_BATCH, "Should be a valid integer, not 'eight'"),
        ({"gradient_clipping": "nan"}, "gradient_clipping", "finite"),
        ({"optimizer.params.lr": "-1"}, "optimizer.params.lr", "greater than or equal to 0"),
        ({"nproc": "0"}, "nproc", "1 or more"),
        ({"nproc": "3", "train_batch_size": "16"}, "train_batch_size", "make it 24"),
        ({"checkpoint.every_steps": "5"}, "checkpoint.every_steps", "Needs checkpoint.dir"),
        ({f"{OFFLOAD}.device": "nvme"}, f"{OFFLOAD}.nvme_path", "needs a folder"),
    ],
)
def test_an_error_shows_beside_its_field_and_stops_the_run(console, values, path, expected):
    panel = console()
    enter(panel, values)
    assert expected in complaint(panel, path)
    panel.start.click()
    assert panel.run is None
    assert expected.lower() in text_in(panel.message)


def test_an_error_goes_when_it_is_corrected(console):
    panel = console()
    enter(panel, {"total_steps": "-1"})
    enter(panel, {"total_steps": ""})
    assert complaint(panel, "total_steps") == ""
    assert "total_steps" not in panel.draft.document


def test_errors_in_keys_without_a_field_show_above_the_form(console):
    panel = console({MICRO_BATCH: 1, "zero_optimisation": {"stage": 2}})
    assert "did you mean 'zero_optimization'" in text_in(panel.configure.form.other_problems)


def test_what_the_trainer_fills_is_noted_but_allowed(console):
    panel = console({MICRO_BATCH: "auto", "zero_optimization": {"stage": "auto"}})
    assert "Trainer" in complaint(panel, MICRO_BATCH)
    assert complaint(panel, STAGE) == ""
    assert panel.draft.checked().value(MICRO_BATCH) == "auto"


def test_another_optimizer_takes_the_arguments_it_can_and_loses_none(console):
    panel = console(DEEPSPEED)
    enter(panel, {"optimizer.type": "Adagrad"})
    assert panel.draft.get("optimizer.params") == {"lr": 3e-5}
    enter(panel, {"optimizer.params.lr": "0.5", "optimizer.type": "AdamW"})
    assert panel.draft.get("optimizer.params") == DEEPSPEED["optimizer"]["params"] | {"lr": 0.5}
    enter(panel, {"optimizer.type": "none"})
    assert "optimizer" not in panel.draft.document


@pytest.mark.parametrize(("name", "read"), [("b.json", json.loads), ("new/b.yaml", yaml.safe_load)])
def test_a_file_keeps_the_keys_that_the_form_lacks(console, name, read):
    Path("a.json").write_text(json.dumps(DEEPSPEED))
    panel = console()
    file = panel.configure.file
    file.path.value = "a.json"
    file.load.click()
    assert panel.configure.form.fields["optimizer.params.lr"].control.value == "3e-5"
    enter(panel, {STAGE: "3"})
    file.path.value = name
    file.save.click()
    zero = DEEPSPEED["zero_optimization"] | {"stage": 3}
    assert read(Path(name).read_text()) == DEEPSPEED | {"zero_optimization": zero}


def test_no_number_of_clicks_on_save_replaces_a_file(console):
    Path("config.json").write_text("precious")
    file = console().configure.file
    for _ in range(3):
        file.save.click()
    assert Path("config.json").read_text() == "precious"
    assert "config.json exists" in text_in(file.widget)
    file.replacing.confirm.click()
    assert mylib.Config.load("config.json").zero_optimization.stage == 2

    file.save.click()
    assert "exists" not in text_in(file.widget), "the file holds just what would be written"
    Path("config.json").write_text("edited since")
    file.save.click()
    file.path.value = "other.json"
    file.replacing.confirm.click()
    assert Path("config.json").read_text() == "edited since"


@pytest.mark.parametrize("path", ["missing.json", "broken.json", "."])
def test_a_file_that_cannot_be_loaded_leaves_the_form_alone(console, path):
    Path("broken.json").write_text('{"a": [')
    panel = console(DEEPSPEED)
    panel.configure.file.path.value = path
    panel.configure.file.load.click()
    assert Page(panel.configure.file.message.value).all("div")[0]["role"] == "alert"
    assert panel.draft.document == DEEPSPEED


def test_the_python_launches_what_the_form_holds(console):
    config = DEEPSPEED | {"mlflow": {"experiment": 'a "b" \\ é\n😀'}}
    panel = console(config, nproc=2)
    with patch("mylib.launcher.launch") as launch:
        exec(text_in(panel.configure.python), {"train": print})
    launch.assert_called_once_with(print, args=(config | {"overrides_trainer": True},), nproc=2)


def test_the_python_does_what_start_does_and_doesnt_resume(console):
    panel = console(DEEPSPEED | {"checkpoint": {"dir": "saves"}})
    with patch("mylib.launcher.launch") as launch, patch("mylib.launcher.start") as start:
        exec(text_in(panel.configure.python), {"train": print})
        panel.start.click()
    assert launch.call_args.kwargs["args"] == start.call_args.args[1]
    assert start.call_args.args[1][0]["checkpoint"]["resume"] is False


def test_a_config_with_no_optimizer_gets_a_hint(console):
    panel = console({MICRO_BATCH: 1})
    assert "Choose one, unless" in complaint(panel, "optimizer.type")
    enter(panel, {"optimizer.type": "Adam"})
    assert complaint(panel, "optimizer.type") == ""


def test_a_url_is_no_folder_to_resume_from(console):
    panel = console({MICRO_BATCH: 1, "checkpoint": {"dir": "s3://bucket/saves"}})
    assert "is a URL" in complaint(panel, "checkpoint.dir") and panel.resume.disabled


def test_precision_that_is_left_to_the_trainer_shows_as_auto(console):
    panel = console(DEEPSPEED)
    assert panel.configure.form.fields["precision"].control.value == "auto"
    for chosen, enabled in (("fp32", False), ("auto", "auto")):
        enter(panel, {"precision": chosen})
        assert panel.configure.form.fields["precision"].control.value == chosen
        assert panel.draft.get("bf16.enabled") == panel.draft.get("fp16.enabled") == enabled


def test_text_in_a_config_stays_text(console):
    panel = console({HOSTILE: 1, MICRO_BATCH: HOSTILE[:40], "checkpoint": {"dir": HOSTILE}})
    panel.configure.file.path.value = HOSTILE
    panel.configure.file.load.click()
    panel.start.click()
    page = Page(html_in(*panel.sections))
    assert page.is_inert
    assert HOSTILE in page.text


@pytest.fixture
def gpu_of_80_gib(monkeypatch):
    machine = Machine(device=80 << 30, host=200 << 30, disk=1 << 40)
    monkeypatch.setattr(Machine, "here", lambda *_: machine)


def test_the_memory_bar_follows_the_choices(console, gpu_of_80_gib):
    panel = console({MICRO_BATCH: 1}, model="7B", nproc=8)
    memory = panel.configure.memory
    # 7e9 elements of 4 bytes, and Adam's two moments.
    assert "weights 26.1 GiBgradients 26.1 GiBoptimizer 52.2 GiB" in text_in(memory.bars)
    assert "of 80.0 GiB GPU" in text_in(memory.bars)
    assert "Doesn't fit" in text_in(memory.verdict)
    assert "stage to 1" in text_in(memory.bars)
    enter(panel, {STAGE: "3", "precision": "bf16", f"{OFFLOAD}.device": "cpu"})
    assert "weights 1.6 GiB" in text_in(memory.bars)
    assert "of 200 GiB RAM" in text_in(memory.bars)
    assert "Fits" in text_in(memory.verdict)
    memory.size.value = "large"
    assert "such as 124M or 7B" in text_in(memory.bars)


def test_fewer_bits_are_offered_when_they_would_make_it_fit(console, gpu_of_80_gib):
    panel = console({MICRO_BATCH: 1, "bf16": {"enabled": True}}, model="5B", nproc=1)
    memory = panel.configure.memory
    assert "would fit if you set zero_optimization.optimizer_state_bits" in text_in(memory.bars)
    enter(panel, {"zero_optimization.optimizer_state_bits": "8"})
    enter(panel, {"zero_optimization.master_weight_bits": "24"})
    assert "optimizer 14.6 GiB" in text_in(memory.bars) and "Fits" in text_in(memory.verdict)


def test_the_activation_switches_are_offered(console):
    panel = console({MICRO_BATCH: 1})
    enter(panel, dict.fromkeys(SECTIONS["Long sequences"], "true"))
    enter(panel, {"activations.offload": "false", "sequence_parallel_size": "1"})
    on = dict.fromkeys(["chunked_loss", "recompute", "tiled_mlp"], True)
    assert panel.draft.checked().activations.to_dict() == on | {"offload": False}
    enter(panel, {"nproc": "2", "sequence_parallel_size": "2"})
    assert panel.draft.review().resolved.train_batch_size == 1


def test_a_full_disk_isnt_given_more(console, gpu_of_80_gib, monkeypatch, tmp_path):
    free = {tmp_path / "small": 1 << 30, tmp_path: 1 << 50}
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=free[path]))
    Path("small").mkdir()
    panel = console({MICRO_BATCH: 1}, model="7B", nproc=8)
    enter(panel, {f"{OFFLOAD}.device": "nvme", f"{OFFLOAD}.nvme_path": "small/swap"})
    advice = text_in(panel.configure.memory.bars)
    assert "The disk is too small" in advice and "Set " not in advice
    enter(panel, {f"{OFFLOAD}.nvme_path": "swap"})
    assert "too small" not in text_in(panel.configure.memory.bars)


def test_the_memory_bar_reads_a_model_on_the_meta_device(console, gpu_of_80_gib):
    model = torch.nn.Linear(2**15, 2**15, bias=False, device="meta")
    assert "weights 4.0 GiB" in text_in(console(model=model).configure.memory.bars)


def test_arguments_that_make_no_sense_are_named():
    with pytest.raises(mylib.MylibError, match="without calling train"):
        mylib.panel(None)
    with pytest.raises(mylib.ConfigError, match="neither a model nor its size"):
        mylib.panel(print, model="-7B")
    with pytest.raises(mylib.ConfigError, match=r"<class .* neither a model nor its size"):
        mylib.panel(print, model=type("Net", (), {"parameters": lambda self: []}))
