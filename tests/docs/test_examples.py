"""Runs the example that each page opens with, as it is written, and checks what the page says.

A new interpreter costs seconds, so only examples that are about starting one get their own. The
others run on the ranks that all tests share.
"""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DistributedSampler, default_collate

import mylib
from tests import devices
from tests.docs.pages import PAGES, blocks
from tests.ranks import free_port, pretend_machines
from tests.storage import test_version_1 as sample

_WITHOUT_EXAMPLE = {
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/README.md",
    "docs/architecture.md",
    "docs/gpu.md",
    "docs/performance.md",
}
_tested = set()


def example_of(page):
    """Gives the test the page's name as `page`."""
    _tested.add(page)
    return pytest.mark.parametrize("page", [page])


@pytest.fixture(autouse=True)
def _in_a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYLIB_TRACKING", "off")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def on_ranks(ranks, tmp_path):
    """Runs the example on each rank, and returns what `look` makes of its variables there."""

    def run(page, look, size=2):
        code = blocks(page)[0]

        def rank():
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(tmp_path)
                names = run_here(code)
                seen = look(names)
                if "engine" in names:
                    names["engine"].destroy()
                return seen

        return ranks(size, rank)

    return run


def run_here(code):
    names = {"__name__": "__main__"}
    exec(code, names)
    return names


def run_script(page, commands=("python train.py",), then="", block=0, **variables):
    """Saves the example as train.py, runs the commands side by side, and returns their output."""
    Path("train.py").write_text(blocks(page)[block] + then)
    environment = os.environ | devices.variables_for(2) | variables
    options = {"env": environment, "text": True, "stdout": subprocess.PIPE, "shell": True}
    processes = [subprocess.Popen(f"exec {command}", **options) for command in commands]
    try:
        outputs = [process.communicate()[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(commands), outputs
    return outputs


def plain_torch(model, data, loss_of, **options):
    """One epoch in one process, on the samples that two ranks take eight at a time."""
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for indices in torch.tensor(list(DistributedSampler(data, 1, 0))).split(16):
        loss_of(default_collate([data[i] for i in indices])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_every_page_has_its_example_run():
    assert _tested == set(PAGES) - _WITHOUT_EXAMPLE


@example_of("README.md")
def test_a_launch_gives_plain_torchs_weights(page):
    run_script(page, block=1, then="torch.save((model, data, weights), 'result.pt')")
    model, data, weights = torch.load("result.pt", weights_only=False)
    expected = plain_torch(
        model, data, lambda batch: nn.functional.mse_loss(model(batch), batch), weight_decay=0
    )
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)


@example_of("docs/machines.md")
def test_two_machines_send_each_other_one_models_gradients(page, ranks):
    code = blocks(page)[0]

    def run():
        pretend_machines(1, 1)
        names = run_here(code)
        names["engine"].destroy()
        return names["sent"]

    assert ranks(2, run) == [4 * 4 * (64 * 64 + 64)] * 2


@example_of("README.md")
def test_finetune_saves_a_model_and_loads_no_torch_in_the_caller(page):
    from tests.finetuning.jobs import save_model, write_chats

    write_chats(Path("chats.jsonl"))
    save_model(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))  # A folder comes before the hub.
    checks = "assert run.status == 'finished' and 'torch' not in sys.modules"
    [output] = run_script(page, then=f"import sys; {checks}")
    assert "<|im_end|>]]" in output and "Method: full fine-tuning, as it fits." in output
    saved = {path.name for path in Path("tuned").iterdir()}
    assert {"model.safetensors", "tokenizer.json"} < saved and "unfinished" not in saved


@pytest.mark.thorough
@example_of("docs/finetuning.md")
def test_three_rows_are_enough_to_lower_the_held_out_loss(page):
    from tests.finetuning.jobs import save_model

    save_model(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    run_script(page, then="assert tuned.loss_after < tuned.loss_before")


@example_of("docs/profiles.md")
def test_bootstrap_keeps_the_torch_that_works(page, capsys):
    run_here(blocks(page)[0])
    assert f"Ready: torch {torch.__version__} on " in capsys.readouterr().out


@example_of("docs/troubleshooting.md")
def test_the_report_opens_with_its_verdict(page, capsys):
    run_here(blocks(page)[0])
    assert capsys.readouterr().out.startswith(f"Ready: torch {torch.__version__} on ")


@example_of("docs/notebooks.md")
def test_start_in_the_panel_trains(page):
    panel = run_here(blocks(page)[0])["console"]
    panel._controller.start.click()
    try:
        assert list(panel.run.result(timeout=200)) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    finally:
        panel.run.kill()
    assert [step for step, _ in panel.run.metrics["train/loss"]] == list(range(1, 51))


@example_of("docs/training.md")
def test_the_sharded_loop_gives_plain_torchs_weights(page, on_ranks):
    seen = on_ranks(page, lambda names: (names["engine"].device.type, names["engine"].kernels))
    for device, kernels in seen:
        assert device == devices.DEVICE
        assert kernels.startswith(("cuda", "rocm")) == devices.ON_GPU
    names = run_here(blocks(page)[0].partition("engine, optimizer")[0])
    model = names["model"]
    expected = plain_torch(
        model, names["data"], lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1])
    )
    torch.testing.assert_close(torch.load("weights.pt"), expected, atol=1e-5, rtol=0)


@example_of("docs/loops.md")
def test_the_plain_loop_gives_plain_torchs_weights(page, on_ranks):
    weights = on_ranks(page, lambda names: names["engine"].full_state_dict())[0]
    names = run_here(blocks(page)[0].partition("engine, _")[0])
    model = names["model"]
    expected = plain_torch(model, names["data"], lambda x: nn.functional.mse_loss(model(x), x))
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)


@example_of("docs/optimizers.md")
def test_muon_takes_the_matrices_and_lowers_the_loss(page, on_ranks):
    def look(names):
        return [list(names["optimizer"].state[each]) for each in names["model"][0].parameters()]

    for keys, losses in on_ranks(page, lambda names: (look(names), names["losses"])):
        assert keys == [["step", "momentum_buffer"], ["step", "exp_avg", "exp_avg_sq"]]
        assert losses[-1] < losses[0] / 2


@example_of("docs/models.md")
def test_an_edit_of_the_gathered_weights_is_kept(page, on_ranks):
    weights = on_ranks(page, lambda names: names["engine"].full_state_dict())[0]
    largest = [each.abs().max().item() for each in weights.values()]
    assert largest == pytest.approx([0.1] * 6)


@example_of("docs/launch.md")
def test_mylib_run_shares_the_data_out(page):
    (output,) = run_script(page, blocks(page, "sh")[0].splitlines())
    assert "Rank 0 of 2 took 4 steps." in output and "Rank 1 of 2 took 4 steps." in output


@pytest.mark.cpu  # On one machine, both commands would take the same GPUs.
@example_of("docs/clusters.md")
def test_a_command_on_each_machine_makes_one_job(page):
    commands = blocks(page, "sh")[0].splitlines()
    outputs = run_script(page, commands, ADDRESS="127.0.0.1", PORT=str(free_port()))
    assert len(outputs) == 2
    for rank, output in enumerate(outputs):
        assert f"Rank {rank} of 2 took 4 steps." in output


@example_of("docs/finetuning-data.md")
def test_finetuning_data(page):
    rows = run_here(blocks(page)[0])["rows"]
    assert [(row.place, row.messages[1]["content"]) for row in rows] == [
        ("faq.csv, line 3", "007"),
        ("faq.csv, line 5", "NA"),
    ]
    assert len(rows.notes) == 2


@example_of("docs/planner.md")
def test_the_plan_fits_and_gives_a_config(page):
    names = run_here(blocks(page)[0])
    best = names["plan"].best
    assert best.memory.total("device") < 24e9
    assert mylib.Config.load(names["config"]).zero_optimization.stage == best.strategy.stage


@example_of("docs/long-sequences.md")
def test_a_long_sequence_is_learned(page, on_ranks):
    ((first, second, third),) = on_ranks(page, lambda names: names["losses"], size=1)
    assert first > second > third


@example_of("docs/offload.md")
def test_a_model_on_disk_learns(page, on_ranks):
    def look(names):
        with torch.no_grad():
            after = names["engine"](torch.ones(4, 64)).square().mean()
        return names["engine"].global_steps, (after < names["loss"]).item()

    assert on_ranks(page, look) == [(5, True)] * 2


@example_of("docs/checkpoints.md")
def test_the_script_saves_exports_and_resumes_on_other_ranks(page, on_ranks):
    def look(names):
        return names["engine"].full_state_dict(), "train/loss" in names["engine"].last_metrics

    weights, has_stepped = on_ranks(page, look)[0]
    assert has_stepped
    assert [save.tag for save in mylib.checkpoint.saves("saves")] == [
        "global_step30",
        "global_step20",
    ]
    torch.testing.assert_close(load_file("model/model.safetensors"), weights, atol=0, rtol=0)

    resumed, has_stepped = on_ranks(page, look, size=1)[0]
    assert not has_stepped
    torch.testing.assert_close(resumed, weights, atol=0, rtol=0)


@example_of("docs/checkpoints.md")
def test_a_save_by_hand_keeps_the_client_state(page, on_ranks):
    by_hand = blocks(page)[1]

    def look(names):
        exec(by_hand, names)
        return names["client_state"]

    assert on_ranks(page, look) == [{"epoch": 3}] * 2


@example_of("docs/checkpoint-format.md")
def test_the_reader_reads_the_stored_sample(page):
    read = run_here(blocks(page)[0])["read"]
    found = read(mylib.checkpoint.newest(sample.SAMPLE).path, "weight", "first.weight")
    torch.testing.assert_close(found, sample.reference(2)["first.weight"])


@example_of("docs/tracking.md")
def test_the_job_is_one_finished_run(page, monkeypatch):
    monkeypatch.delenv("MYLIB_TRACKING")
    run_script(page)
    # Importing MLflow to ask it would take seconds.
    with closing(sqlite3.connect("mlflow.db")) as store:
        runs = "SELECT e.name, r.name, status FROM runs r JOIN experiments e USING (experiment_id)"
        assert store.execute(runs).fetchall() == [("fine-tuning", "first-try", "FINISHED")]
        counts = dict(store.execute("SELECT key, COUNT(*) FROM metrics GROUP BY key"))
        assert (counts["train/loss"], counts["eval/loss"]) == (5, 1)
        assert dict(store.execute("SELECT key, value FROM tags"))["data"] == "v2"


@example_of("docs/transformers.md")
def test_the_trainer_trains_in_bf16_and_saves(page, on_ranks):
    def look(names):
        weight = names["model"].lm_head.weight
        steps = names["trainer"].engine.global_steps
        return weight.device.type, weight.dtype, weight.ne(0).all().item(), steps

    assert on_ranks(page, look) == [(devices.DEVICE, torch.bfloat16, True, 2)] * 2
    saved = load_file("out/checkpoint-2/model.safetensors")
    torch.testing.assert_close(load_file("tuned/model.safetensors"), saved, atol=0, rtol=0)
    assert json.loads(Path("tuned/config.json").read_text())["model_type"] == "llama"


@example_of("docs/drop-in.md")
def test_the_stock_trainer_runs_on_mylib_with_no_launcher(page):
    then = "print(type(trainer.model_wrapped).__module__, trainer.model_wrapped.global_steps)"
    [output] = run_script(page, then=then, CUDA_VISIBLE_DEVICES="0" * devices.ON_GPU)
    assert output.splitlines()[-1] == "mylib.compat.stand_in.engine 4"
    assert len(load_file("tuned/model.safetensors")["lm_head.weight"]) == 100


@example_of("docs/migration.md")
def test_deepspeeds_script_accumulates_and_warms_up(page, on_ranks):
    seen = on_ranks(page, lambda names: (names["engine"].global_steps, names["engine"].get_lr()))
    assert seen == [(5, [pytest.approx(1e-2)])] * 2


@example_of("docs/kernels.md")
def test_a_fused_optimizer_steps_without_the_engine(page, on_ranks):
    def look(names):
        weight = names["model"].weight
        before = weight.detach().clone()
        names["optimizer"].step()
        # With the same gradient in both steps, AdamW moves each weight by the whole rate.
        expected = before * (1 - 1e-3 * 0.01) - 1e-3 * weight.grad.sign()
        return weight.device.type, weight.detach(), expected

    ((device, weight, expected),) = on_ranks(page, look, size=1)
    assert device == devices.DEVICE
    torch.testing.assert_close(weight, expected)


@example_of("docs/memory.md")
def test_fewer_bits_keep_a_byte_for_each_moment(page, on_ranks):
    def look(names):
        engine = mylib.initialize(model=nn.Linear(2, 2), config=names["config"])[0]
        return engine.state.binding.state.bytes_per_element

    assert on_ranks(page, look) == [2.125] * 2


@example_of("docs/quantized.md")
def test_a_frozen_body_is_stored_in_blocks(page, on_ranks):
    def look(names):
        return names["body"][0][0].weight.ds_tensor.nbytes, names["engine"].global_steps

    assert on_ranks(page, look) == [(128 * 128 // 2 // 32 * 34, 3)] * 2


@example_of("docs/ops.md")
def test_sparse_attention_and_the_bert_layer_learn(page, on_ranks):
    for losses in on_ranks(page, lambda names: names["losses"]):
        assert len(losses) == 5 and losses[-1] < losses[0] / 2


@example_of("docs/config.md")
def test_a_loaded_config_is_copied_and_starts_an_engine(page, on_ranks):
    def look(names):
        engine = mylib.initialize(model=nn.Linear(2, 2), config=names["config"])[0]
        stages = engine.zero_optimization_stage(), names["changed"].zero_optimization.stage
        return stages, engine.bfloat16_enabled(), names["config"].to_dict() == names["settings"]

    assert on_ranks(page, look) == [((2, 3), True, True)] * 2


@example_of("docs/inference.md")
def test_a_folder_generates_what_its_model_does_alone_and_in_a_batch(page):
    names = run_here("".join(blocks(page)[::2]))
    expected = names["model"].generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8).tolist()
    assert names["tokens"].tolist() == expected and names["answers"][0] == expected[0][3:]
    assert names["logits"].shape == (2, 100)
