"""mylib's Trainer against the stock one, running the same script on the same ranks."""

import pytest
import torch

from tests.hf.scripts import (
    assert_close,
    assert_equal,
    letters,
    llama,
    logged,
    on_ranks,
    samples,
    settings,
    t5,
    trainer_for,
    weights_of,
    with_lora,
    zero,
)
from tests.ranks import pretend_machines

STAGES = [0, 1, 2, 3]


def whole_script(config, folder):
    import transformers

    class Recorder(transformers.TrainerCallback):
        def __getattribute__(self, name):
            if name.startswith("on_"):
                calls.append(name)
            return super().__getattribute__(name)

    # Each rank has 5 batches an epoch, so the last step has one, and on one rank it is short.
    calls = []
    trainer = trainer_for(
        config,
        llama(),
        folder,
        extras={"train_dataset": samples(19), "callbacks": [Recorder()]},
        accelerator_config={"even_batches": False},
    )
    trainer.train()
    trainer.accelerator.even_batches = True
    trainer.evaluate()
    predictions = trainer.predict(samples(5, seed=2)).predictions
    logs = {
        key: logged(trainer, key) for key in ("loss", "grad_norm", "learning_rate", "eval_loss")
    }
    return {"weights": weights_of(trainer), "logs": logs, "logits": predictions, "calls": calls}


@pytest.fixture(scope="module")
def stock(ranks, tmp_path_factory):
    return on_ranks(ranks, 2, whole_script, None, tmp_path_factory.mktemp("stock"))


@pytest.mark.parametrize("stage", STAGES)
def test_a_script_gives_what_the_stock_trainer_gives(ranks, stock, stage, transport, tmp_path):
    ours = on_ranks(ranks, 2, whole_script, zero(stage), tmp_path)
    assert_close(ours["weights"], stock["weights"])
    assert_close(ours["logits"], stock["logits"])
    assert_close(ours["logs"], stock["logs"], atol=2e-4)  # Older releases round to four places.
    assert ours["calls"] == stock["calls"]
    assert min(stock["logs"]["grad_norm"]) > 0.5, "every step should have been clipped"


def checkpointed_script(config, folder, lora, reentrant):
    model = llama()
    model.enable_input_require_grads()
    trainer = trainer_for(
        config,
        with_lora(model) if lora else model,
        folder,
        gradient_checkpointing=config is not None,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        max_steps=3,
    )
    trainer.train()
    assert model.model.layers[0].training
    assert model.is_gradient_checkpointing == (config is not None)
    return weights_of(trainer)


@pytest.mark.parametrize("lora", [False, True])
def test_gradient_checkpointing_and_peft_change_nothing(ranks, lora, tmp_path):
    expected = on_ranks(ranks, 2, checkpointed_script, None, tmp_path, lora, False)
    for stage, reentrant in [(0, False), (1, True), (2, False), (3, False), (3, True)]:
        ours = on_ranks(ranks, 2, checkpointed_script, zero(stage), tmp_path, lora, reentrant)
        assert_close(ours, expected)


def translating_script(config, folder):
    trainer = trainer_for(
        config, t5(), folder, kind="Seq2Seq", max_steps=2, predict_with_generate=True
    )
    trainer.train()
    return weights_of(trainer), trainer.predict(samples(5, seed=2), max_length=6).predictions


def test_seq2seq_trains_and_generates(ranks, tmp_path):
    expected = on_ranks(ranks, 2, translating_script, None, tmp_path)
    for stage in STAGES:
        assert_close(on_ranks(ranks, 2, translating_script, zero(stage), tmp_path), expected)


def test_ranks_may_generate_different_lengths_in_a_callback(ranks, tmp_path):
    def script(config):
        import transformers

        class Sampler(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, model, **_):
                length = 5 - 3 * args.process_index
                prompt = torch.tensor([[5, 6, 7]])
                texts.append(model.generate(prompt, max_new_tokens=length, min_new_tokens=length))

        texts = []
        extras = {"callbacks": [Sampler()]}
        trainer = trainer_for(config, llama(), tmp_path, extras=extras, max_steps=2)
        trainer.train()
        return texts, weights_of(trainer)

    assert_close(on_ranks(ranks, 2, script, zero(3)), on_ranks(ranks, 2, script, None))


@pytest.mark.parametrize("stage", [1, 3])
def test_evaluating_first_and_training_twice(ranks, stage, tmp_path):
    def script(config):
        trainer = trainer_for(config, llama(), tmp_path, max_steps=2)
        # The stock Trainer, once it has evaluated, trains without DDP and so without averaging.
        first = trainer if config else trainer_for(None, llama(), tmp_path)
        losses = [first.evaluate()["eval_loss"]]
        trainer.model.model.norm.weight.requires_grad_(False)
        for _ in range(2):
            trainer.train()
            losses.append(trainer.evaluate()["eval_loss"])
            trainer.model_wrapped = trainer.model  # Or the stock Trainer wraps DDP in DDP.
        return losses, weights_of(trainer)

    assert_close(on_ranks(ranks, 2, script, zero(stage)), on_ranks(ranks, 2, script, None))


def test_a_trainer_with_nothing_to_train_on_evaluates(ranks, tmp_path):
    def script(config):
        trainer = trainer_for(config, llama(), tmp_path, extras={"train_dataset": None})
        return trainer.evaluate()["eval_loss"]

    assert_close(on_ranks(ranks, 2, script, zero(3)), on_ranks(ranks, 2, script, None))


def test_model_init_starts_each_run_afresh(ranks, tmp_path):
    def script():
        extras = {"model_init": lambda: llama()}
        trainer = trainer_for(zero(3), None, tmp_path, extras=extras, max_steps=2)
        return [trainer.train() and weights_of(trainer) for _ in range(2)]

    assert_equal(*on_ranks(ranks, 2, script))


def test_the_users_own_optimizer_and_schedule_are_used(ranks, tmp_path):
    def script(config):
        model = llama()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        extras = {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))}
        trainer = trainer_for(config, model, tmp_path, extras=extras, max_steps=3)
        trainer.train()
        return weights_of(trainer), logged(trainer, "learning_rate")

    assert_close(on_ranks(ranks, 2, script, zero(2)), on_ranks(ranks, 2, script, None))


def test_the_configs_optimizer_and_schedule_are_used(ranks, tmp_path):
    def script(config):
        from mylib.optim.schedules import WarmupDecayLR

        model, extras = llama(), {}
        if config is None:
            optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4, weight_decay=0.1)
            schedule = WarmupDecayLR(
                optimizer, total_num_steps=6, warmup_num_steps=2, warmup_max_lr=1e-2
            )
            extras = {"optimizers": (optimizer, schedule)}
        trainer = trainer_for(config, model, tmp_path, extras=extras, warmup_steps=2)
        trainer.train()
        return weights_of(trainer), logged(trainer, "learning_rate")

    optimizer = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
    schedule = dict.fromkeys(["total_num_steps", "warmup_max_lr", "warmup_num_steps"], "auto")
    config = zero(
        3,
        optimizer={"type": "AdamW", "params": optimizer},
        scheduler={"type": "WarmupDecayLR", "params": schedule},
    )
    ours = on_ranks(ranks, 2, script, config)
    assert_close(ours, on_ranks(ranks, 2, script, None))
    assert max(ours[1]) == pytest.approx(1e-2)


@pytest.mark.cpu
def test_the_name_of_an_8_bit_optimizer_gives_8_bit_state(ranks, tmp_path):
    def script(optim, bits):
        config = {"zero_optimization": {"stage": 3, "optimizer_state_bits": bits}}
        trainer = trainer_for(config, llama(), tmp_path, optim=optim, max_steps=3)
        trainer.train()
        return weights_of(trainer)

    expected = on_ranks(ranks, 2, script, "adamw_torch", 8)
    assert_equal(on_ranks(ranks, 2, script, "paged_adamw_8bit", 32), expected)


def test_bf16_casts_the_weights_and_floating_inputs_but_not_labels(ranks, tmp_path):
    def script():
        class Regression(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def forward(self, features, labels):
                dtypes.add((self.layer.weight.dtype, features.dtype, labels.dtype))
                return {"loss": (self.layer(features).float().squeeze(1) - labels).square().mean()}

        dtypes = set()
        rows = [{"features": torch.ones(4), "labels": torch.tensor(257.0)}] * 8
        extras = {"train_dataset": rows, "eval_dataset": rows}
        trainer = trainer_for({}, Regression(), tmp_path, extras=extras, bf16=True)
        trainer.train()
        trainer.evaluate()
        return dtypes

    assert on_ranks(ranks, 2, script) == {(torch.bfloat16, torch.bfloat16, torch.float32)}


@pytest.mark.parametrize("stage", [2, 3])
def test_bf16_rounds_a_float_only_on_its_way_into_the_model(ranks, tmp_path, stage):
    def script():
        from mylib import hf

        class Graph(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.nodes, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
                self.norm = torch.nn.LayerNorm(4)
                self.mixing = torch.nn.Parameter(torch.eye(4))

            def forward(self, features, edges, context, prices, weights):
                seen.update(prices=prices.unique().item(), given=weights.dtype)
                return edges @ self.nodes(features) + self.norm(context) @ self.mixing

        class Weighted(hf.Trainer):
            def compute_loss(self, model, inputs, **_):
                weights, extra = inputs["weights"], inputs.pop("extra")
                output = model(**inputs)
                seen.update(weights=weights.unique().item(), output=output.dtype)
                aside = model.module.head(extra).sum() if stage < 3 else 0
                return (output.mean((1, 2)) * weights).mean() + aside

        seen = {}
        row = dict.fromkeys(["features", "edges", "context", "extra"], torch.eye(4))
        row |= {"prices": torch.tensor(257.0), "weights": torch.tensor(513.0)}
        options = settings(tmp_path, bf16=True, max_steps=2, remove_unused_columns=False)
        arguments = hf.TrainingArguments(**options, label_names=["prices"], deepspeed=zero(stage))
        Weighted(Graph(), arguments, train_dataset=[row] * 8).train()
        return seen

    seen = on_ranks(ranks, 2, script)
    assert seen == {
        "prices": 257.0,
        "weights": 513.0,
        "given": torch.bfloat16,
        "output": torch.float32,
    }


@pytest.mark.parametrize("place", ["forward", "compute_loss", "training_step"])
def test_bf16_side_inputs_meet_weights_and_activations_in_any_operation(ranks, tmp_path, place):
    def script():
        from mylib import hf

        functional = torch.nn.functional

        def mix(hidden, side, weight):
            mask = torch.ones_like(hidden, dtype=torch.bool)
            written = hidden.clone()
            written[mask] = side.flatten()
            assert torch.equal(written.float(), side.float())
            parts = [
                written,
                hidden.masked_scatter(mask, side),
                torch.lerp(hidden, side, 0.5),
                functional.layer_norm(side, (4,), weight[0]),
                side @ weight,
                hidden @ weight,
            ]
            return functional.mse_loss(sum(parts).to(weight.dtype), side)

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.embedding = torch.nn.Embedding(8, 4)
                self.weight = torch.nn.Parameter(torch.eye(4))

            def forward(self, input_ids, side=None):
                hidden = self.embedding(input_ids)
                return hidden if side is None else {"loss": mix(hidden, side, self.weight)}

        def loss_of(model, inputs):
            assert inputs["side"].dtype == torch.float32
            ids, side, module = inputs["input_ids"], inputs["side"], model.module
            return sum(mix(h, side, module.weight) for h in (model(ids), module.embedding(ids)))

        class OwnLoss(hf.Trainer):
            def compute_loss(self, model, inputs, **_):
                return loss_of(model, inputs)

        class OwnStep(hf.Trainer):
            def training_step(self, model, inputs, *_):
                loss = loss_of(model, self._prepare_inputs(inputs))
                self.accelerator.backward(loss)
                return loss.detach()

        kind = {"forward": hf.Trainer, "compute_loss": OwnLoss, "training_step": OwnStep}[place]
        rows = [{"input_ids": torch.arange(4), "side": torch.eye(4)}] * 8
        options = settings(tmp_path, bf16=True, max_steps=3, deepspeed=zero(2))
        trainer = kind(Model(), hf.TrainingArguments(**options), train_dataset=rows)
        trainer.train()
        hidden = trainer.model(torch.arange(4, device=trainer.args.device))
        return logged(trainer, "loss"), hidden.dtype

    (first, _, last), dtype = on_ranks(ranks, 1, script)
    assert last < first and dtype == torch.bfloat16


@pytest.mark.gpu
def test_the_model_takes_a_batch_on_the_gpu_before_training(ranks, tmp_path):
    """As it must when TRL precomputes reference log-probabilities."""

    def script(is_called_early):
        trainer = trainer_for(zero(3), llama(), tmp_path, max_steps=2)
        if is_called_early:
            with torch.inference_mode():
                trainer.model(torch.ones(1, 3, dtype=torch.long, device=trainer.args.device))
        trainer.train()
        return weights_of(trainer)

    assert_close(on_ranks(ranks, 2, script, True), on_ranks(ranks, 2, script, False))


def test_a_stock_trainer_refuses_mylibs_arguments(ranks, tmp_path):
    def script():
        import transformers
        import trl

        from mylib import ConfigError, hf

        arguments = hf.TrainingArguments(**settings(tmp_path, deepspeed=zero(2)))
        hf.Trainer(llama(), arguments)  # Having served mylib's Trainer doesn't let them pass.
        for given in (arguments, hf.Seq2SeqTrainingArguments(str(tmp_path))):
            for stock in (transformers.Trainer, transformers.Seq2SeqTrainer, trl.SFTTrainer):
                with pytest.raises(ConfigError, match=f"plain DDP.*Mixin, {stock.__name__}"):
                    stock(model=llama(), args=given, processing_class=letters())
        with pytest.raises(TypeError, match="ArgumentsMixin must come before"):
            type("Backwards", (trl.SFTConfig, hf.ArgumentsMixin), {})

    on_ranks(ranks, 2, script)


def test_a_non_finite_step_moves_neither_weights_nor_schedule(ranks, tmp_path):
    def script():
        model = llama()
        before = {key: value.clone() for key, value in model.state_dict().items()}
        model.model.norm.weight.register_hook(lambda grad: grad * torch.inf)
        trainer = trainer_for(zero(2), model, tmp_path, max_steps=2, warmup_steps=0)
        trainer.train()
        return weights_of(trainer), before, logged(trainer, "learning_rate")

    after, before, rates = on_ranks(ranks, 2, script)
    assert_equal(after, before)
    assert rates == [1e-2, 1e-2]


def test_mistakes_get_errors_that_name_the_fix(ranks, tmp_path):
    def script():
        import transformers

        from mylib import ConfigError, hf

        conflicting = {
            "train_micro_batch_size_per_gpu": 3,
            "bf16": {"enabled": True},
            "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 99}},
        }
        with pytest.raises(ConfigError, match="3 problems") as caught:
            trainer_for(conflicting, llama(), tmp_path).train()
        assert "is 3, but per_device_train_batch_size is 2" in str(caught.value)
        assert "is 99, but the number of steps is 6" in str(caught.value)
        with pytest.raises(ConfigError, match="zero_optimization"):
            hf.TrainingArguments(str(tmp_path), deepspeed={"zero_optimisation": {}})
        with pytest.raises(ConfigError, match="auto_find_batch_size"):
            hf.TrainingArguments(str(tmp_path), auto_find_batch_size=True)
        assert hf.TrainingArguments(str(tmp_path), save_on_each_node=True).save_on_each_node
        stock = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
        stock.deepspeed = zero(2)  # As it would be where DeepSpeed is installed.
        with pytest.raises(ConfigError, match="ArgumentsMixin"):
            hf.Trainer(llama(), stock)
        with pytest.raises(TypeError, match="TrainerMixin must come before"):
            type("Backwards", (transformers.Trainer, hf.TrainerMixin), {})
        pretend_machines(1, 1)
        with pytest.raises(ConfigError, match=r"save_on_each_node.*several machines"):
            hf.TrainingArguments(str(tmp_path), save_on_each_node=True)

    on_ranks(ranks, 2, script)
