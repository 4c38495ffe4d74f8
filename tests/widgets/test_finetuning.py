"""The panel without a training function. One test makes real runs, and the rest stop short."""

import json
import shutil
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

import mylib
from mylib import events, finetuning
from mylib.errors import DataError, MylibError, RunFailed
from mylib.finetuning import Preview, prompting
from mylib.widgets.finetuning import files
from tests.widgets.support import (
    HOSTILE,
    SAVES,
    Page,
    html_in,
    text_in,
    wait_for,
    write_chats,
    write_tiny_llama,
)


@pytest.fixture
def tuning(console):
    """Opens a fine-tuning panel. `console` ends the runs that are left."""
    write_chats(Path("chats.jsonl"))
    defaults = {"model": "a/model", "data": "chats.jsonl"}
    yield (
        lambda config=None, **options: mylib.panel(config=config, **defaults | options)._controller
    )
    prompting.close_all()


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(finetuning, "start", Mock())
    return finetuning.start


def enter(panel, **texts):
    for name, text in texts.items():
        panel.form.fields[name].control.value = text


def problems(panel):
    found = {name: text_in(field.message) for name, field in panel.form.fields.items()}
    return {name: text for name, text in found.items() if text}


def click(panel, button):
    button.click()
    wait_for(lambda: not (panel.is_starting or panel.preview.is_busy or panel.result.is_busy), 600)


def test_an_empty_panel_suggests_models_and_files_and_asks_for_both(tuning, start):
    for name in ("ds_config.json", "requirements.txt", "notes.py", ".hidden.csv"):
        Path(name).touch()
    panel = tuning(model=None, data=None)
    assert problems(panel) == {}
    click(panel, panel.start)
    assert set(problems(panel)) == {"model", "data"} and not start.called

    [file] = panel.form.files.children
    file.click()
    panel.form.models.children[0].click()
    click(panel, panel.start)
    recipe, data, output = start.call_args.args
    assert recipe == finetuning.Recipe.of(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (data, output) == ("chats.jsonl", "tuned")


def test_the_code_does_what_start_does_and_the_edits_come_back(tuning, start, monkeypatch):
    table, config = [{"Q": "a", "A": "b"}], {"gradient_clipping": 0.5}
    panel = tuning(config, data=iter(table), seed=3)
    enter(panel, method="lora", learning_rate="1e-3", lora_targets="q_proj", merge="true")
    enter(panel, columns='{"prompt": "Q", "completion": "A"}', chat_template="{{ messages }}\n")
    enter(panel, backend="spark", nproc="2", output=f'"{HOSTILE}\\')
    click(panel, panel.start)
    assert Page(html_in(*panel.sections)).is_inert
    from_form = start.call_args
    assert from_form.args[0].lora_targets == ["q_proj"]
    assert from_form.args[0].chat_template.endswith("\n")

    monkeypatch.setattr("mylib.finetuning.starting.start", start)
    monkeypatch.setattr("mylib.launcher.wait_in_foreground", Mock())
    exec(text_in(panel.python), {"data": table})
    assert start.call_count == 2 and start.call_args.args == from_form.args
    for call in start.call_args_list:
        assert (call.kwargs["nproc"], call.kwargs["backend"]) == (2, "spark")
    assert tuning(config, data=table, seed=3).choices.values == panel.choices.values


@pytest.mark.parametrize(
    ("texts", "field", "expected"),
    [
        ({"epochs": "many"}, "epochs", "valid number"),
        ({"epochs": "1", "steps": "5"}, "epochs", "Give one"),
        ({"lora_rank": "0"}, "lora_rank", "greater than 0"),
        ({"columns": "Q, A"}, "columns", "dictionary"),
        ({"nproc": "-1"}, "nproc", "whole number"),
        ({"config": "none.json"}, "config", "none.json"),
        ({"data": HOSTILE}, "data", "no such file"),
        ({"output": "chats.jsonl"}, "output", "is a file"),
        ({"model": ".", "output": "."}, "output", "model's own folder"),
    ],
)
def test_a_mistake_is_named_beside_its_field(tuning, start, texts, field, expected):
    panel = tuning()
    enter(panel, **texts)
    click(panel, panel.start)
    assert list(problems(panel)) == [field] and expected in problems(panel)[field]
    assert panel.form.is_unfolded == (field not in ("epochs", "data", "output"))
    assert not start.called


def test_arguments_that_make_no_sense_are_refused_in_the_cell():
    with pytest.raises(mylib.ConfigError, match="Did you mean epochs"):
        mylib.panel(epoch=1)
    with pytest.raises(MylibError, match="no data beside a training function"):
        mylib.panel(print, data="chats.jsonl")
    with pytest.raises(MylibError, match=r"panel\(model=\.\.\., data"):
        mylib.panel("a/model")


def test_a_bad_row_is_named_beside_the_file_and_nothing_starts(tuning):
    Path("bad.csv").write_text("prompt,completion\na,b\nc,\n")
    panel = tuning(data="bad.csv")
    for button in (panel.start, panel.preview.button):
        click(panel, button)
        assert "bad.csv, line 3" in problems(panel)["data"]
    assert panel.run is None and not panel.start.disabled and not Path("tuned").exists()


def test_the_preview_holds_up_nothing_marks_tokens_and_knows_when_it_is_stale(tuning, monkeypatch):
    may_end = threading.Event()
    found = Preview(((HOSTILE, False), ("<b>yes", True)), ("Data: 3 rows.",), (HOSTILE,))
    monkeypatch.setattr(finetuning, "preview", lambda **_: may_end.wait(120) and found)
    panel = tuning(backend="spark")
    view = panel.preview
    view.button.click()
    assert view.button.disabled
    may_end.set()
    wait_for(lambda: not view.button.disabled)
    assert '<mark class="ml-trained">&lt;b&gt;yes</mark>' in view.body.value
    assert Page(view.body.value).is_inert and "notebook's machine" in text_in(view.body)
    enter(panel, output="elsewhere")
    assert "has changed" not in text_in(view.state)
    enter(panel, method="qlora")
    assert "has changed" in text_in(view.state)


@pytest.mark.parametrize(
    ("error", "field"),
    [
        (RunFailed("Can't load a/model. Give a name."), "model"),
        (RunFailed("max_length is 9,000, but a/model takes at most 2,048."), "max_length"),
        (RunFailed("It is too long.", error=DataError("It is too long.")), "data"),
        (DataError("encoding='x' is unknown."), "encoding"),
        (RunFailed("Rank 0 was killed."), None),
    ],
)
def test_an_error_of_the_preview_goes_to_the_field_that_it_is_about(
    tuning, monkeypatch, error, field
):
    monkeypatch.setattr(finetuning, "preview", Mock(side_effect=error))
    panel = tuning()
    click(panel, panel.preview.button)
    assert problems(panel) == ({field: str(error)} if field else {})
    assert text_in(panel.preview.message) == ("" if field else str(error))


def test_an_output_is_replaced_only_by_its_own_button_and_only_once(tuning, start):
    panel = tuning(overwrite=True)
    for folder in ("tuned", "other"):
        Path(folder).mkdir()
        Path(folder, "config.json").write_text('{"model_type": "llama"}')
    click(panel, panel.start)
    click(panel, panel.start)
    assert "tuned isn't empty" in text_in(panel.starting_over.widget)
    enter(panel, output="other")
    click(panel, panel.starting_over.confirm)
    assert not start.called

    click(panel, panel.start)
    click(panel, panel.starting_over.confirm)
    assert start.call_args.args[0].overwrite
    click(panel, panel.start)
    assert start.call_count == 1


def test_an_unfinished_run_is_resumed_or_discarded_as_the_user_says(tuning, start):
    shutil.copytree(SAVES, "tuned/unfinished/checkpoints")
    panel = tuning()
    click(panel, panel.start)
    assert "unfinished run" in text_in(panel.starting_over.widget) and not start.called
    click(panel, panel.starting_over.confirm)
    click(panel, panel.resume)
    recipes = [call.args[0] for call in start.call_args_list]
    assert [(r.overwrite, r.config.checkpoint.resume) for r in recipes] == [
        (True, False),
        (False, True),
    ]


def test_an_upload_of_either_ipywidgets_replaces_no_file():
    assert files.save_upload({"a.jsonl.gz": {"content": b"1"}}) == Path("uploads/a.jsonl.gz")
    for content, name in ((b"2", "a-2.jsonl.gz"), (b"1", "a.jsonl.gz")):
        saved = files.save_upload(({"name": "../a.jsonl.gz", "content": memoryview(content)},))
        assert (saved, saved.read_bytes()) == (Path("uploads", name), content)


def test_history_loads_the_options_of_a_run_that_only_mlflow_knows(tuning):
    panel = tuning(epochs=2)
    tags = {"finetune.model": "b/model", "finetune.steps": "7", "finetune.data": "the DataFrame"}
    launch = {"nproc": 2, "backend": "local"}
    panel._load_settings({"config": {"total_steps": 5}, **launch}, "first")
    assert "first wasn't a run of mylib.finetune" in text_in(panel.message)
    panel._load_settings({"config": {"mlflow": {"tags": tags}}, **launch}, "second")
    expected = {"model": "b/model", "steps": 7, "data": "chats.jsonl", "nproc": 2}
    assert panel.choices.values == expected


def test_in_a_job_it_starts_at_once(tuning, monkeypatch):
    monkeypatch.setattr("mylib.tracking.databricks.in_job", lambda: True)
    monkeypatch.setattr(finetuning, "finetune", finetune := Mock())
    assert tuning(steps=2).run is finetune.return_value
    finetune.assert_called_once_with(
        model="a/model", data="chats.jsonl", output="tuned", steps=2, overwrite=False
    )
    with pytest.raises(MylibError, match="give it data"):
        tuning(data=None)


@pytest.mark.thorough
def test_stop_resume_and_try_prompts_on_the_adapter(tuning):
    write_tiny_llama("llama")
    options = {"method": "lora", "steps": 150, "batch_size": 2, "learning_rate": 0.02}
    panel = tuning({"kernels": "torch"}, model="llama", **options)
    click(panel, panel.start)
    assert panel.tab == "Run" and panel.result.ask.disabled
    wait_for(lambda: panel.run.snapshot().step or panel.run.done, 600)
    panel.dashboard.stop.click()
    assert panel.run.wait(600) and panel.run.status == "stopped"
    stopped_at = panel.run.snapshot().step
    assert f"from step {stopped_at} in" in text_in(panel.guidance)
    assert "with the same settings" in text_in(panel.guidance)

    click(panel, panel.resume)
    tuned = panel.run.result(600)
    assert panel.run.metrics["train/loss"][0][0] == stopped_at + 1
    wait_for(lambda: panel.tab == "Result")
    assert "another config" not in text_in(panel.dashboard.body)
    result, [sample, _] = panel.result, tuned.samples
    assert sample.answer == "<i>Paris</i>."
    for expected in (f"{tuned.loss_before:.3f}", f"{tuned.loss_after:.3f}", sample.answer):
        assert expected in text_in(result.summary)

    result.prompt.value = "x" * 500
    click(panel, result.ask)
    assert "Shorten it" in text_in(result.message)
    process = result._prompter._process
    result.prompt.value = f"{HOSTILE} 1?"
    click(panel, result.ask)
    assert text_in(result.answers) == f"Prompt{HOSTILE} 1?Answer{sample.answer}"
    assert Page(html_in(*panel.sections)).is_inert
    assert process.poll() is None
    assert prompting.close_all in events.before_launch
    tuning()
    assert process.poll() is not None


def test_a_finished_output_is_shown_and_the_death_of_its_process_explained(tuning, monkeypatch):
    Path("tuned").mkdir()
    record = {"settings": {"method": "full"}, "loss_before": 2.5, "loss_after": None}
    Path("tuned/finetune.json").write_text(json.dumps(record))
    monkeypatch.setattr(prompting, "python_command", lambda _: ["sh", "-c", "kill -9 $$"])
    panel = tuning()
    assert "holds a tuned model" in text_in(panel.guidance)
    panel.tab = "Result"
    assert "2.500" in text_in(panel.result.summary)
    panel.result.prompt.value = "Hello"
    click(panel, panel.result.ask)
    assert "lack of memory" in text_in(panel.result.message)
