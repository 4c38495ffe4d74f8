"""The loader, resuming, the plain functions, and what is refused."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import mylib
from mylib import comm, sequence
from mylib.sequence import parallelism
from tests.activations.models import SWITCHES
from tests.devices import DEVICE
from tests.engine.harness import Job, Stack, adamw, assert_same, error_of
from tests.sequence.jobs import batch, build, job_for, on_ranks, split


class Attending(nn.Module):
    """Not from transformers. It has twelve query heads and three key heads."""

    def __init__(self):
        super().__init__()
        self.embedding, self.qkv = nn.Embedding(9, 6), nn.Linear(6, 36)
        self.head = nn.Linear(24, 9)

    def forward(self, tokens, attend):
        heads = self.qkv(self.embedding(tokens)).unflatten(2, (-1, 2)).transpose(1, 2)
        return self.head(attend(*heads.split([12, 3, 3], 1)).transpose(1, 2).flatten(2))


def whole_loss(model, tokens):
    def attend(q, k, v):
        k, v = (each.repeat_interleave(4, 1) for each in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    return functional.cross_entropy(model(tokens, attend).mT, tokens.flip(1))


def split_loss(engine, tokens):
    parts = sequence.split(engine, tokens)
    logits = engine(parts.take(tokens), lambda *qkv: sequence.attention(*qkv, parts))
    labels = parts.take(tokens.flip(1), fill=-100)
    return parts.sum(functional.cross_entropy(logits.mT, labels, reduction="sum")) / tokens.numel()


@pytest.mark.usefixtures("transport")
def test_the_loader_and_resuming_under_other_sizes_on_four_ranks(ranks, tmp_path):
    data = torch.randint(9, (12, 5), generator=torch.Generator().manual_seed(0))

    def run():
        for size, stage in ((2, 3), (4, 2), (1, 1)):
            torch.manual_seed(size)
            config = {"train_batch_size": 4, "sequence_parallel_size": size, "gradient_clipping": 0}
            config |= {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}}
            config |= {"zero_optimization": {"stage": stage}}
            engine, _, loader, _ = mylib.initialize(
                model=Attending(), training_data=data, config=config
            )
            engine.load_checkpoint(tmp_path, missing_ok=True)
            tokens = next(iter(loader)).to(DEVICE)
            assert len(tokens) == size and engine.dp_world_size == 4 // size
            engine.backward(split_loss(engine, tokens))
            engine.step()
            engine.save_checkpoint(tmp_path)
        return engine.full_state_dict(), engine.global_samples

    torch.manual_seed(2)
    model = Attending()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for indices in torch.randperm(12, generator=torch.Generator().manual_seed(0)).split(4):
        optimizer.zero_grad()
        whole_loss(model, data[indices]).backward()
        optimizer.step()
    weights, samples = ranks(4, run)[0]
    assert_same(weights, model.state_dict())
    assert samples == 12


def test_a_size_must_divide_the_ranks():
    config = mylib.Config.load({"train_batch_size": 6, "sequence_parallel_size": 2})
    assert config.resolve(6).train_micro_batch_size_per_gpu == 2
    with pytest.raises(mylib.ConfigError, match="is 2, which doesn't divide the 3 rank"):
        config.resolve(3)


def test_logits_losses_and_generation_are_the_whole_batchs(ranks):
    def run():
        job = job_for("Mistral", "chunked_loss")
        engine, plain = split(job, 2).start(3).eval(), job.build().to(DEVICE).eval()
        inputs = batch(micro=2) | {"use_cache": False}
        unlabelled = inputs | {"labels": torch.full_like(inputs["labels"], -100)}

        def results(model):
            with torch.no_grad():
                loss, logits = model(**inputs, return_dict=False)
                text = model.generate(inputs["input_ids"], max_new_tokens=3, do_sample=False)
                return loss, logits.clone(), text, model(**unlabelled).loss

        torch.testing.assert_close(results(engine), results(plain), equal_nan=True)
        engine.destroy()
        return [name for name, each in engine.module.named_modules() if "forward" in vars(each)]

    assert on_ranks(ranks, run) == [[], []]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        # The simulated GPU has no convolution.
        pytest.param(
            "Lfm2", {}, "Lfm2ShortConv mixes tokens outside attention", marks=pytest.mark.cpu
        ),
        ("Mamba", {}, "none of its layers uses transformers' attention interface"),
        ("Mixtral", {"output_router_logits": True}, "its router's balancing loss"),
        ("Llama", {"num_attention_heads": 1}, "doesn't divide the model's 1 attention heads"),
        ("Llama4Text", {}, "with attn_temperature_tuning"),
        ("Falcon", {}, "it computes with its attention mask"),
        ("Bart", {}, "doesn't fit BartForCausalLM"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(ranks, name, changes, message):
    job = split(job_for(name, **changes), 2)
    for error in on_ranks(ranks, lambda: error_of(lambda: job.train(3))):
        assert error.startswith("ConfigError") and message in error


def test_a_loss_with_a_small_term_that_parts_would_each_add_is_refused(ranks):
    def model():
        def with_z_loss(logits, **inputs):
            return own_loss(logits, **inputs) + 1e-4 * logits.logsumexp(-1).square().mean()

        llama = build("Llama")
        own_loss, llama.loss_function = llama.loss_function, with_z_loss
        return llama

    job = split(job_for("Llama").but(model=model), 2)
    for error in on_ranks(ranks, lambda: error_of(lambda: job.train(1))):
        assert error.startswith("ConfigError") and "a trial gave another loss" in error


def test_a_class_weighted_mean_needs_its_sum_of_weights(ranks):
    def run():
        def weighted(logits, labels, shift_labels=None, num_items_in_batch=None, **_):
            labels = shifted(labels) if shift_labels is None else shift_labels
            inputs = logits.flatten(0, 1), labels.flatten(), weights
            if num_items_in_batch is None:
                return functional.cross_entropy(*inputs)
            return functional.cross_entropy(*inputs, reduction="sum") / num_items_in_batch

        def shifted(labels):
            return functional.pad(labels[:, 1:], (0, 1), value=-100)

        job, inputs = job_for("Llama", "chunked_loss"), batch()
        engine, plain = split(job, 2).start(3), job.build().to(DEVICE)
        weights = torch.linspace(0.1, 9, plain.config.vocab_size, device=DEVICE)
        engine.module.loss_function = plain.loss_function = weighted
        count = weights[inputs["labels"][inputs["labels"] >= 0]].sum()
        found = engine(**inputs, num_items_in_batch=count).loss
        torch.testing.assert_close(found, plain(**inputs).loss)
        return error_of(lambda: engine(**inputs))

    assert all("can't split a class-weighted mean" in error for error in on_ranks(ranks, run))


def test_neftunes_noise_is_that_of_the_whole_length(ranks):
    def run():
        from transformers.integrations.neftune import neftune_post_forward_hook

        engine = split(job_for("Llama"), 2).start(1)
        embedding, text = engine.module.get_input_embeddings(), batch()["input_ids"][:, :9]
        embedding.neftune_noise_alpha = 12
        embedding.register_forward_hook(neftune_post_forward_hook)
        noisy = engine(input_ids=text, output_hidden_states=True).hidden_states[0]
        return (noisy - embedding.weight[text]).abs().max().item(), embedding.neftune_noise_alpha

    for largest, alpha in on_ranks(ranks, run):
        assert 0.9 < largest < 1.001 and alpha == 12  # The bound is alpha / sqrt(9 * 16).


def test_batches_that_cannot_be_split_are_refused(ranks):
    def run():
        engine, inputs = split(job_for("Llama"), 2).start(1), batch()
        calls = [
            batch(replica=comm.get_rank()),
            inputs | {"labels": inputs["labels"] * comm.get_rank()},
            inputs | {"attention_mask": torch.ones(3, 1, 11, 11)},
            inputs | {"pixel_values": torch.ones(3)},
        ]
        return [error_of(lambda each=each: engine(**each)) for each in calls]

    for lengths, labels, mask, image in on_ranks(ranks, run):
        assert "it differs between rank 0 and rank 1" in lengths and labels == lengths
        assert "needs attention_mask of shape (3, 11)" in mask
        assert "can't split `pixel_values`" in image


def test_a_model_that_never_splits_is_warned_of(ranks):
    def run():
        parallelism.groups_in_use.clear()
        with mock.patch.object(parallelism, "warn_once") as warn:
            split(Job(Stack), 2).train(1)
        return str(warn.call_args)

    assert "no batch has been split" in ranks(2, run)[0]


def test_a_rank_that_splits_alone_gets_an_error_and_does_not_hang(ranks):
    def run():
        engine = split(Job(Attending), 2).start(1)
        if comm.get_rank() == 0:
            error = error_of(lambda: sequence.split(engine, torch.ones(1, 4)))
            return error, engine.topology.world.close()
        return error_of(engine.full_state_dict), None

    (alone, _), (other, _) = ranks(2, run, fresh=True)
    assert "rank 0 reached the splitting of a batch, while rank 1 reached" in alone
    assert other != "no error"


@pytest.mark.simulated
@pytest.mark.parametrize("kind", ["plain", "packed", "padded", "window"])
def test_memory_falls_with_the_size_and_has_no_square_term(ranks, kind):
    def peak(size, length):
        changes = {"sliding_window": 64 if kind == "window" else None, "num_key_value_heads": 4}
        engine = split(job_for("Mistral", **changes, hidden_size=64), size).start(1)
        text, places = torch.ones(1, length, dtype=torch.long), torch.arange(length)[None]
        extras = {
            "packed": {"position_ids": places % 200},
            "padded": {"attention_mask": places > 9},
        }
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        engine.backward(engine(input_ids=text, labels=text, **extras.get(kind, {})).loss)
        found = torch.cuda.max_memory_allocated() - before
        engine.destroy()
        return found

    whole, halved, doubled = ranks(2, lambda: [peak(1, 1024), peak(2, 1024), peak(2, 2048)])[0]
    assert halved < 0.6 * whole and doubled < 2.1 * halved


@pytest.mark.simulated
@pytest.mark.parametrize("switches", [(), SWITCHES], ids=["alone", "with-switches"])
def test_the_planner_predicts_the_peak_within_a_tenth(ranks, switches):
    def run():
        job = split(job_for("Llama", *switches, hidden_size=64), 2).but(optimizer=adamw)
        before, text = torch.cuda.memory_allocated(), torch.ones(4, 767, dtype=torch.long)
        engine = job.start(3)
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            engine.backward(engine(input_ids=text, labels=text).loss)
            engine.step()
        peak = torch.cuda.max_memory_allocated() - before
        config = engine.config.to_dict()
        plan = mylib.plan(job.build(), config, ranks=2, memory="1GB", sequence_length=767)
        return peak, next(o for o in plan.options if o.label == "stage 3").memory.total("device")

    peak, predicted = ranks(2, run)[0]
    print(f"measured {peak}, predicted {predicted}")
    assert predicted == pytest.approx(peak, rel=0.1)
