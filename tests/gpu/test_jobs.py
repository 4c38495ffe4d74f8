"""Whole jobs on two GPUs: the demo, the Trainer and a plan."""

import gc
import re
import subprocess
import sys

import pytest
import torch

import mylib
from tests.cases import first_are_quick
from tests.hf import scripts
from tests.planner.test_measured import each_model

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif("torch.cuda.device_count() < 2", reason="NCCL needs a GPU for each rank"),
]

CONFIG = {"train_micro_batch_size_per_gpu": 8, "optimizer": {"type": "AdamW"}}


def run_python(*words, folder):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("stage", "offload"), first_are_quick(2, [(3, "cpu"), (2, "none")], in_ci=1)
)
def test_the_trainer_trains_evaluates_and_resumes_as_the_stock_one(ranks, tmp_path, stage, offload):
    def stock():
        import transformers

        changes = {"per_device_train_batch_size": 4, "use_cpu": True}
        arguments = transformers.TrainingArguments(
            **scripts.settings(tmp_path / "stock", **changes)
        )
        trainer = transformers.Trainer(
            scripts.llama(), arguments, train_dataset=scripts.samples(24)
        )
        trainer.train()
        return scripts.weights_of(trainer)

    def ours(resume=None):
        config = scripts.zero(stage)
        config["zero_optimization"]["offload_optimizer"] = {"device": offload}
        saving = {"save_strategy": "steps", "save_steps": 2}
        trainer = scripts.trainer_for(config, scripts.llama(), tmp_path, **saving)
        trainer.train(resume)
        assert trainer.engine.device.type == "cuda" and trainer.evaluate()["eval_loss"] > 0
        return scripts.weights_of(trainer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        expected = ranks(1, stock, fresh=True)[0]
    weights = scripts.on_ranks(ranks, 2, ours)
    scripts.assert_close(dict(weights), expected)
    scripts.assert_equal(scripts.on_ranks(ranks, 2, ours, str(tmp_path / "checkpoint-4")), weights)


@each_model
def test_the_planners_peak(ranks, build, settings, stages):
    def measure(label, zero):
        zero |= {"reduce_bucket_size": 100_000, "stage3_prefetch_bucket_size": 150_000}
        config = CONFIG | settings | {"zero_optimization": zero}
        gc.collect()
        before = torch.cuda.memory_allocated(mylib.comm.local_device())
        model, batch = build(3)
        plan = mylib.plan(model, config, ranks=2, memory="80GB", batch=batch)
        engine = mylib.initialize(model=model, config=config)[0]
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2 * engine.config.gradient_accumulation_steps):
            engine.backward(engine(**batch)["loss"])
            engine.step()
        option = next(each for each in plan.options if each.label == label)
        return option.memory.total("device") / (torch.cuda.max_memory_allocated() - before)

    def run():
        cases = {f"stage {stage}": {"stage": stage} for stage in stages}
        if 2 in stages:
            offload = {"offload_optimizer": {"device": "cpu"}}
            cases["stage 2, optimizer on host"] = {"stage": 2, **offload}
        return {label: measure(label, zero) for label, zero in cases.items()}

    ratios = ranks(2, run)[0]
    print(ratios)
    assert list(ratios.values()) == pytest.approx([1] * len(ratios), abs=0.1)


def test_the_demo_fine_tunes_distilgpt2(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    (tmp_path / "book.txt").write_text("The cat sat on the mat.\n" * 60)
    words = ["demo", "--steps", "2", "--text", "book.txt"]
    output = run_python("-m", "mylib", *words, folder=tmp_path)
    before, after = re.search(r"Held-out loss: (\S+) before, (\S+) after", output).groups()
    assert float(after) < float(before)
    assert "2 ranks" in output and "(nccl)" in output and re.search("Kernels: +(cuda|rocm)", output)
