"""What scripts do with a model besides training it, and the models that are refused."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.activations.models import SWITCHES, batch, build, job_for, on_ranks
from tests.devices import DEVICE
from tests.engine.harness import Block, Job, Stack, error_of
from tests.hf import scripts
from tests.hf.scripts import assert_close


@pytest.mark.parametrize("name", ["Gemma2", "LoRA"])
def test_logits_that_are_read_are_right(ranks, name):
    def use(model):
        inputs = batch()
        output = model(**inputs)
        logits, labels = output.logits, inputs["labels"]
        shifted = logits[..., :-1, :].contiguous().view(-1, logits.size(-1))
        own = functional.cross_entropy(shifted, labels[:, 1:].flatten(), label_smoothing=0.1)
        loss = output.loss + own + logits.logsumexp(-1).mean() + logits[0, -1, 3]
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        return loss.detach(), norm, logits.argmax(-1), torch.cat([logits, logits]).detach()

    def run():
        job = job_for(name, *SWITCHES)
        return use(job.start(3)), use(job.build().to(DEVICE))

    assert_close(*on_ranks(ranks, run))


def test_logits_are_never_stale_or_cut_off_from_the_graph(ranks):
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, logits: logits.sum())
        backward = staticmethod(lambda ctx, grad: grad.expand(2, 7, 37))

    def run():
        for stage in (0, 1, 2, 3):
            engine = job_for("Llama", "chunked_loss").start(stage)
            output = engine(**batch())
            engine.backward(output.loss)
            engine.step()
            assert "has changed since this call" in error_of(output.logits.sum)
        logits = engine(**batch()).logits
        assert "`div_` can't work" in error_of(lambda: logits.div_(2))
        assert "custom autograd function" in error_of(Custom.apply(logits).backward)
        engine = job_for("LoRA", "chunked_loss").start(0)
        logits = engine(**batch()).logits
        with engine.disable_adapter():
            assert "has changed since this call" in error_of(logits.sum)

    on_ranks(ranks, run)


def test_evaluating_generating_and_copying(ranks):
    def use(model):
        inputs = batch(1)
        cached = model(inputs["input_ids"], use_cache=True).past_key_values.get_seq_length()
        model.eval()
        with torch.inference_mode():
            output = model(**inputs)
            found = output.loss, output.logits.clone(), model(**inputs, return_dict=False)[0]
        return *found, cached, model.generate(inputs["input_ids"], max_new_tokens=3)

    def run():
        job = job_for("Llama", *SWITCHES)
        engine, plain = job.start(3), job.build().to(DEVICE)
        model = engine.module
        assert inspect.signature(model.forward) == inspect.signature(plain.forward)
        assert_close(use(engine), use(plain))
        with engine.gathered():
            copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        for each in copies:
            assert all(module.forward.__self__ is module for module in each.modules())
        engine.destroy()
        assert not any("forward" in vars(module) for module in model.modules())

    on_ranks(ranks, run)


def test_tiling_beside_recompute_takes_no_third_pass(ranks):
    def run():
        engine, rows = job_for("Llama", "recompute", "tiled_mlp").start(0), []
        engine(**batch())  # With the trials.
        layer = engine.module.model.layers[0].mlp.up_proj
        layer.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[1]))
        engine.backward(engine(**batch()).loss)
        return rows

    assert on_ranks(ranks, run) == [8, 6, 8, 8, 6]


def test_a_hook_inside_an_mlp_sees_whole_tensors(ranks):
    def run():
        engine, seen = job_for("Llama", "tiled_mlp").start(0), []
        layer = engine.module.model.layers[0].mlp.up_proj
        layer.register_forward_hook(
            lambda *call: seen.append((call[2].shape, call[2].requires_grad))
        )
        engine(**batch())
        return seen

    assert on_ranks(ranks, run) == [((2, 7, 12), True)]


class Mixing(Block):
    """It starts as the identity, as some attention layers do."""

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.down.weight)

    def forward(self, x):
        return x + self.down(self.up(x).cumsum(0))


class Stashing(Block):
    def forward(self, x):
        self.penalty = x.square().mean()
        return super().forward(x)


class InPlace(Block):
    def forward(self, x):
        return super().forward(x.relu_())


def test_models_that_do_not_fit_are_refused_by_name(ranks):
    def z_loss():
        model = build("Llama")
        model.loss_function = lambda logits, **_: logits.logsumexp(-1).mean()
        return model

    text, layers = job_for("Llama"), Job(Stack)
    cases = [
        ("recompute", layers.but(model=Block), "finds no repeated blocks in Block"),
        ("recompute", layers.but(model=lambda: Stack(InPlace)), "can't run InPlace again"),
        ("chunked_loss", layers, "doesn't fit Stack: it has no transformers model"),
        ("chunked_loss", text.but(model=z_loss), "fit LlamaForCausalLM: its loss needs all"),
        ("chunked_loss", text.but(zero={"units": ["lm_head"]}), "calls lm_head once for each"),
        ("tiled_mlp", text.but(zero={"units": ["Linear"]}), "mlp.gate_proj once for each"),
        ("tiled_mlp", job_for("Mixtral"), "finds no MLP in the blocks of MixtralForCausalLM"),
        ("tiled_mlp", layers.but(model=lambda: Stack(Mixing)), "Stack: Mixing gives another"),
        ("tiled_mlp", layers.but(model=lambda: Stack(Stashing)), "Stashing keeps a tensor"),
    ]

    def run():
        for switch, job, message in cases:
            error = error_of(lambda: job.but(config={"activations": {switch: True}}).train(3))  # noqa: B023
            assert f"activations.{switch} " in error and message in error, error

    on_ranks(ranks, run)


def test_the_trainer_trains_and_evaluates(ranks, tmp_path):
    def train(switches):
        config = scripts.zero(3, activations=dict.fromkeys(switches, True))
        extras = {"compute_metrics": lambda found: {"mean": float(found.predictions.mean())}}
        trainer = scripts.trainer_for(config, scripts.llama(), tmp_path, extras=extras, max_steps=2)
        trainer.train()
        metrics = trainer.evaluate()
        return scripts.weights_of(trainer), metrics["eval_loss"], metrics["eval_mean"]

    assert_close(*on_ranks(ranks, lambda: (train(SWITCHES), train(()))))
