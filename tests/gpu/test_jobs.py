"""Whole jobs on two GPUs: the README's and the manual's examples, the demo, the Trainer, a plan."""

import gc
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DistributedSampler

import mylib
from tests.hf import scripts
from tests.planner.test_measured import each_model

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif("torch.cuda.device_count() < 2", reason="NCCL needs a GPU for each rank"),
]

CHECKOUT = Path(__file__).parents[2]
CONFIG = {"train_micro_batch_size_per_gpu": 8, "optimizer": {"type": "AdamW"}}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))

    def forward(self, x, y):
        return SimpleNamespace(loss=(self.layers(x) - y).square().mean())


def samples():
    rows = torch.randn(48, 2, 8, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "y": y} for x, y in rows]


def plain_torch():
    model, data = Net(), samples()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for indices in torch.tensor(list(DistributedSampler(data, 1, 0))).split(16):
        model(**torch.utils.data.default_collate([data[i] for i in indices])).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def example(page):
    """A page's first block of Python, less what only IPython runs."""
    code = re.search(r"```python\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)[1]
    return re.sub(r"(?m)^%.*", "", code)


def run_python(*words, folder):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", ["README.md", "docs/launch.md"])
def test_the_examples_that_launch(tmp_path, monkeypatch, page):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    given = f"import sys; sys.path.append({str(CHECKOUT)!r})\n"
    given += "from tests.gpu.test_jobs import CONFIG as config, Net, mylib, samples, torch\n"
    given += "data = samples()\n"
    (tmp_path / "job.py").write_text(f"{given}{example(page)}torch.save(weights, 'weights.pt')")
    run_python("job.py", folder=tmp_path)
    torch.testing.assert_close(
        torch.load(tmp_path / "weights.pt"), plain_torch(), atol=1e-5, rtol=0
    )


def test_the_examples_that_run_on_a_rank(ranks, tmp_path):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            names = {"mylib": mylib, "model": Net(), "data": samples(), "config": CONFIG}
            for page in ("training", "checkpoints", "planner"):
                exec(example(f"docs/{page}.md"), names)
            engine = names["engine"]
            assert names["client_state"] == {"epoch": 3} and names["plan"].best
            exec(example("docs/config.md"), names)
            assert mylib.initialize(model=Net(), config=names["config"])[0].bfloat16_enabled()
            names["model"] = Net().to(engine.device)
            exec(example("docs/kernels.md"), names)
            names["model"](*torch.ones(2, 8, device=engine.device)).loss.backward()
            names["optimizer"].step()
            assert names["model"].layers[0][0].weight.cpu().ne(Net().layers[0][0].weight).all()
            return engine.kernels, engine.full_state_dict()

    kernels, weights = ranks(2, run)[0]
    assert kernels.startswith(("cuda", "rocm"))
    assert list(weights) == list(Net().state_dict())
    assert all(each.ne(Net().state_dict()[name]).all() for name, each in weights.items())


def test_the_trainers_example(ranks, tmp_path):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            names = {"model": scripts.llama(), "data": scripts.samples(32)}
            exec(example("docs/transformers.md"), names)
            weight = names["model"].lm_head.weight
            return weight.device.type, weight.dtype, weight.ne(0).all().item()

    (tmp_path / "ds_config.json").write_text(
        '{"zero_optimization": {"stage": 2}, "bf16": {"enabled": "auto"}}'
    )
    assert ranks(2, run) == [("cuda", torch.bfloat16, True)] * 2
    assert list(tmp_path.glob("out/checkpoint-*/model.safetensors"))


@pytest.mark.parametrize(("stage", "offload"), [(2, "none"), (3, "cpu")])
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
def test_the_planners_peak(ranks, build, settings):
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
        cases = {f"stage {stage}": {"stage": stage} for stage in range(4)}
        cases["stage 2, optimizer on host"] = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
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
