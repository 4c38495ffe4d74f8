"""Trainer scripts as users start them: under each launcher, and on a pretrained model."""

import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

import mylib
from tests.hf.scripts import assert_close, llama, on_ranks, trainer_for, weights_of, zero
from tests.ranks import free_port
from tests.runner.jobs import eventually

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PRETRAINED = "distilbert/distilgpt2"
RUN = {"max_steps": 3, "learning_rate": 0.02, "per_device_train_batch_size": 3}


@pytest.fixture(autouse=True)
def own_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)


def train(config, arguments=RUN):
    trainer = trainer_for(config, llama(), "out", report_to="mlflow", weight_decay=0, **arguments)
    trainer.train()
    trainer.evaluate()
    weights = weights_of(trainer)
    if trainer.is_world_process_zero():
        torch.save(weights, "weights.pt")


def under_the_panel(config):
    """It starts the ranks with `launch`, and its form overrides the Trainer's arguments."""
    config |= {"optimizer": {"type": "AdamW", "params": {"eps": 1e-4}}}
    panel = mylib.panel(lambda config: train(config, {"max_steps": 5}), config, nproc=2)
    entered = {"optimizer.params.lr": "0.02", "train_micro_batch_size_per_gpu": "3"}
    for path, text in (entered | {"total_steps": "3"}).items():
        panel._controller.configure.form.fields[path].control.value = text
    panel._controller.start.click()
    panel.run.result()
    assert panel.run.metrics["train/lr"][:2] == [(1, 0.0), (2, 0.02)]  # After a step of warm-up.


def under_torchrun(config):
    Path("train.py").write_text(f"from {__name__} import train\ntrain({config!r})")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run([*torchrun, *address, "train.py"], check=True)


@pytest.mark.parametrize("start", [under_the_panel, under_torchrun])
def test_each_launcher_gives_the_stock_weights_and_one_run(ranks, start, tmp_path):
    from mlflow import MlflowClient

    def stock():
        trainer = trainer_for(None, llama(), tmp_path / "stock", weight_decay=0, **RUN)
        trainer.train()
        return weights_of(trainer)

    start(zero(3, train_batch_size="auto", train_micro_batch_size_per_gpu="auto"))

    assert_close(dict(torch.load("weights.pt")), on_ranks(ranks, 2, stock))
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    experiments = [each.experiment_id for each in client.search_experiments()]
    [run] = eventually(lambda: client.search_runs(experiments, "status = 'FINISHED'"))
    assert len(client.search_runs(experiments)) == 1
    assert [m.step for m in client.get_metric_history(run.info.run_id, "train/loss")] == [1, 2, 3]
    assert "eval/loss" in run.data.metrics
    assert run.data.tags["trainer_max_steps"] == "3"


def language_reference(name, length=64):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer("\n".join(topics.values())[:60_000], verbose=False).input_ids)
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return [{"input_ids": row, "labels": row} for row in rows[8:]], rows[:8]


def fine_tune(name, config, data, folder):
    from mylib import hf

    arguments = hf.TrainingArguments(
        str(folder),
        deepspeed=config,
        max_steps=8,
        warmup_steps=2,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        save_strategy="no",
        report_to="none",
    )
    model = hf.from_pretrained(name, arguments)
    trainer = hf.Trainer(model=model, args=arguments, train_dataset=data)
    trainer.train()
    trainer.save_model()


@torch.no_grad()
def losses_before_and_after(name, held_out, folder):
    import transformers

    models = map(transformers.AutoModelForCausalLM.from_pretrained, (name, folder))
    return [model.float()(held_out, labels=held_out).loss.item() for model in models]


@pytest.mark.exhaustive  # In CI, the demo tunes this model.
def test_a_pretrained_model_learns_and_loads_in_stock_transformers(ranks, tmp_path):
    def auto(names):
        return dict.fromkeys(names.split(), "auto")

    offload = {"device": "cpu", "pin_memory": True}
    schedule = auto("total_num_steps warmup_min_lr warmup_max_lr warmup_num_steps")
    config = {
        **auto("train_batch_size train_micro_batch_size_per_gpu"),
        **auto("gradient_accumulation_steps gradient_clipping"),
        "bf16": auto("enabled"),
        "optimizer": {"type": "AdamW", "params": auto("lr betas eps weight_decay")},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": offload,
            "offload_param": offload,
            **auto("reduce_bucket_size stage3_prefetch_bucket_size"),
            **auto("stage3_param_persistence_threshold"),
        },
    }
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    data, held_out = language_reference(PRETRAINED)

    on_ranks(ranks, 2, fine_tune, PRETRAINED, str(file), data, tmp_path / "tuned")

    before, after = losses_before_and_after(PRETRAINED, held_out, tmp_path / "tuned")
    assert after < before - 0.1
