"""transformers' own Trainer, with `deepspeed=`, against itself without ZeRO."""

from functools import partial
from unittest import mock

import pytest
import torch

from mylib import comm, events
from mylib.zero.init import partitioning
from tests.activations.models import SWITCHES, tiny_tiles
from tests.drop_in.scripts import (
    CONFIGS,
    SOME_CONFIGS,
    arguments,
    config_for,
    on_disk,
    prompt,
    saved,
)
from tests.engine.harness import error_of
from tests.hf.scripts import (
    assert_close,
    assert_equal,
    is_sharded,
    llama,
    logged,
    samples,
    whole_weights,
    with_lora,
)
from tests.hf.test_qlora import four_bits

pytestmark = pytest.mark.slow


@pytest.fixture
def source(tmp_path):
    return saved(llama(), tmp_path / "source")


def trainer_for(config, source, folder, adapt=None, trains=True, **changes):
    import transformers

    args = arguments(transformers.TrainingArguments, config, folder, **changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    return transformers.Trainer(
        model=adapt(model) if adapt else model,
        args=args,
        train_dataset=samples(22) if trains else None,  # The last step of an epoch is short.
        eval_dataset=samples(7, seed=1),
    )


def whole_job(config, source, folder, adapt=None):
    trainer = trainer_for(config, source, folder, adapt, save_strategy="steps", save_steps=2)
    trainer.train()
    found = {"losses": logged(trainer, "loss"), "norms": logged(trainer, "grad_norm")}
    found["evaluated"] = trainer.evaluate()["eval_loss"]
    tokens = prompt(trainer.args.device)
    # Each rank stops at another length.
    found["generated"] = trainer.model.generate(tokens, max_new_tokens=2 + 3 * comm.get_rank())
    trainer.save_model(folder / "final")
    trainer.accelerator.wait_for_everyone()
    assert (type(trainer.model_wrapped).__name__ == "DeepSpeedEngine") == bool(config)
    return found, whole_weights(trainer.model)


def resumed_job(config, source, folder, adapt=None):
    trainer = trainer_for(config, source, folder / "again", adapt)
    trainer.train(str(folder / "checkpoint-4"))
    return whole_weights(trainer.model)


def with_adapter(model):
    return with_lora(model, modules_to_save=["norm"])


@pytest.mark.parametrize("adapt", [None, with_adapter])
def test_training_evaluating_generating_saving_and_resuming(stock_ranks, source, tmp_path, adapt):
    file = "adapter_model.safetensors" if adapt else "model.safetensors"
    expected = stock_ranks(whole_job, None, source, tmp_path / "plain", adapt)
    for name in SOME_CONFIGS if adapt else CONFIGS:
        config, folder = CONFIGS[name], tmp_path / name
        found, weights = stock_ranks(whole_job, config, source, folder, adapt)
        assert_close((found, weights), expected)
        assert_close(on_disk(folder / "final", file), on_disk(tmp_path / "plain/final", file))
        assert_equal(stock_ranks(resumed_job, config, source, folder, adapt), weights)


@pytest.mark.cpu
def test_qlora(stock_ranks, source, tmp_path):
    def script(config, folder, resumes=False):
        import peft
        import transformers

        args = arguments(
            transformers.TrainingArguments, config, folder, save_strategy="steps", save_steps=4
        )
        bits = four_bits(use_double_quant=True, quant_storage="bfloat16")
        model = transformers.LlamaForCausalLM.from_pretrained(source, quantization_config=bits)
        model = with_lora(peft.prepare_model_for_kbit_training(model))
        trainer = transformers.Trainer(model=model, args=args, train_dataset=samples(22))
        trainer.train(str(folder / "checkpoint-4") if resumes else None)
        assert is_sharded(model) if config else not hasattr(next(model.parameters()), "ds_id")
        trainer.save_model(folder / "final")
        trainer.accelerator.wait_for_everyone()
        return on_disk(folder / "final", "adapter_model.safetensors")

    adapter = stock_ranks(script, CONFIGS["stage 3"], tmp_path / "ours")
    assert_close(adapter, stock_ranks(script, None, tmp_path / "plain"))
    assert_equal(stock_ranks(script, CONFIGS["stage 3"], tmp_path / "ours", True), adapter)


def test_the_configs_optimizer_and_schedule(stock_ranks, source, tmp_path):
    optimizer = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
    schedule = ["total_num_steps", "warmup_min_lr", "warmup_max_lr", "warmup_num_steps"]
    blocks = {"optimizer": {"type": "AdamW", "params": optimizer}}
    scheduler = {"type": "WarmupDecayLR", "params": dict.fromkeys(schedule, "auto")}

    def train(config):
        trainer = trainer_for(config, source, tmp_path, weight_decay=0.0)
        trainer.train()
        return whole_weights(trainer.model)

    assert_close(stock_ranks(train, config_for(3, **blocks)), stock_ranks(train, None))
    config = config_for(3, **blocks, scheduler=scheduler)
    _, weights = stock_ranks(whole_job, config, source, tmp_path)
    assert_equal(stock_ranks(resumed_job, config, source, tmp_path), weights)

    def evaluate(config):
        trainer = trainer_for(config, source, tmp_path, trains=False)
        return trainer.evaluate()["eval_loss"]

    assert_close(stock_ranks(evaluate, config), stock_ranks(evaluate, None))


def test_offload_keeps_the_scripts_kind_of_optimizer(stock_ranks, source, tmp_path):
    def train(config):
        trainer = trainer_for(config, source, tmp_path, optim="sgd")
        trainer.train()
        return whole_weights(trainer.model)

    assert_close(stock_ranks(train, config_for(2, offload=True)), stock_ranks(train, None))


def test_the_best_model_is_loaded_at_the_end(stock_ranks, source, tmp_path):
    def train(config, folder):
        every = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"}
        trainer = trainer_for(
            config, source, folder, **every, save_steps=2, load_best_model_at_end=True
        )
        trainer.train()
        assert not trainer.state.best_model_checkpoint.endswith("-6")
        return whole_weights(trainer.model)

    expected = stock_ranks(train, None, tmp_path / "plain")
    assert_close(stock_ranks(train, config_for(3), tmp_path / "zero"), expected)


def test_loading_in_stage_3_never_holds_the_whole_model(stock_ranks, source, tmp_path):
    def load():
        import transformers

        args = arguments(transformers.TrainingArguments, config_for(3), tmp_path)
        most, restore = 0, partitioning.Partitioner._restore

        def counting(partitioner, parameter):
            nonlocal most
            restore(partitioner, parameter)
            most = max(most, len(partitioner._whole))

        with (
            mock.patch.object(partitioning, "_WHOLE_BYTES", 0),
            mock.patch.object(partitioning.Partitioner, "_restore", counting),
        ):
            model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
            held = most
            model.resize_token_embeddings(70)
        del args
        return held, {name: each.detach().cpu().clone() for name, each in model.named_parameters()}

    held, weights = stock_ranks(load)
    assert held <= 2
    assert 0.01 < weights.pop("score.weight").std() < 0.03
    embeddings = weights["model.embed_tokens.weight"]
    assert len(embeddings) == 70
    weights["model.embed_tokens.weight"] = embeddings[:61]
    assert_equal(weights, on_disk(tmp_path / "source"))


def test_a_loaded_model_can_be_saved_before_it_is_trained(stock_ranks, source, tmp_path):
    def save():
        with mock.patch.object(partitioning, "_WHOLE_BYTES", 0):
            trainer_for(config_for(3), source, tmp_path).model.save_pretrained(tmp_path / "copy")

    stock_ranks(save)
    assert_equal(on_disk(tmp_path / "copy"), on_disk(tmp_path / "source"))


def test_one_rank_may_initialize_more_than_it_gathered(stock_ranks):
    def edit():
        import deepspeed

        with mock.patch.object(partitioning, "_WHOLE_BYTES", 0):
            with deepspeed.zero.Init():
                layers = [torch.nn.Linear(2, 2) for _ in range(3)]
            with deepspeed.zero.GatheredParameters(layers[0].weight, modifier_rank=1):
                layers[1].bias.data.fill_(1)
                if comm.get_rank() == 1:
                    for layer in layers:
                        layer.weight.data.fill_(2)
            return [layer(torch.ones(2, device="cpu")) - layer.bias for layer in layers]

    assert_close(stock_ranks(edit), [torch.full([2], 4.0)] * 3)


def test_a_learned_prompt_is_saved(stock_ranks, source, tmp_path):
    def with_prompt(model):
        import peft

        torch.manual_seed(1)
        options = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return peft.get_peft_model(model, options)

    def train(config, folder):
        trainer = trainer_for(config, source, folder, with_prompt, max_steps=2)
        trainer.add_callback(saving_at_step_1())
        trainer.train()
        trainer.model.save_pretrained(folder, is_main_process=comm.get_rank() == 0)

    def saving_at_step_1():
        import transformers

        class Saving(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_save = state.global_step == 1

        return Saving()

    stock_ranks(train, None, tmp_path / "plain")
    stock_ranks(train, config_for(3), tmp_path / "zero")
    for place in ("checkpoint-1", "."):
        found, expected = (
            on_disk(tmp_path / each / place, "adapter_model.safetensors")
            for each in ("zero", "plain")
        )
        assert_close(found, expected)


@pytest.mark.gpu
def test_peft_finds_the_model_on_the_gpu(stock_ranks, source, tmp_path):
    def train(config):
        adapt = partial(with_lora, trainable_token_indices=[4, 5])
        trainer = trainer_for(config, source, tmp_path, adapt, max_steps=2)
        trainer.train()
        return whole_weights(trainer.model)

    assert_close(stock_ranks(train, config_for(3)), stock_ranks(train, None))


def test_a_trainer_that_already_has_an_engine(stock_ranks, source, tmp_path):
    def train_twice(config):
        trainer = trainer_for(config, source, tmp_path, optim="sgd", max_steps=2)
        trainer.train()
        trainer.train()
        return whole_weights(trainer.model)

    assert_close(stock_ranks(train_twice, config_for(3)), stock_ranks(train_twice, None))


def test_a_trainer_that_has_evaluated_trains_with_the_configs_blocks(stock_ranks, source, tmp_path):
    def train(config, evaluates_first):
        trainer = trainer_for(config, source, tmp_path, max_steps=3)
        if evaluates_first:
            trainer.evaluate()
        trainer.train()
        return whole_weights(trainer.model), logged(trainer, "learning_rate")

    schedule = dict.fromkeys(["total_num_steps", "warmup_max_lr", "warmup_num_steps"], "auto")
    config = config_for(
        3,
        optimizer={"type": "Lion", "params": {"lr": "auto"}},
        scheduler={"type": "WarmupDecayLR", "params": schedule},
    )
    assert_equal(stock_ranks(train, config, True), stock_ranks(train, config, False))


def test_a_stop_request_saves_a_checkpoint_that_resumes(stock_ranks, source, tmp_path):
    def train(config, stop_at=None, resume=None):
        import transformers

        class Interrupter(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step + 1 == stop_at and args.process_index == 1:
                    events.request(events.Request.STOP)

        trainer = trainer_for(config, source, tmp_path, max_steps=3)
        trainer.add_callback(Interrupter())
        try:
            trainer.train(resume)
        except events.Stopped:
            return trainer.state.global_step
        return whole_weights(trainer.model)

    assert stock_ranks(train, config_for(2), stop_at=2) == 2
    # Stopping at step 1 would show that the run began again.
    resumed = stock_ranks(train, config_for(2), stop_at=1, resume=True)
    assert_equal(resumed, stock_ranks(train, config_for(2)))


@pytest.mark.gpu
def test_floats_have_16_bits_in_the_model_and_32_in_a_subclasss_loss(stock_ranks, tmp_path):
    def train(config):
        import transformers

        class Model(torch.nn.Linear):
            def forward(self, features, sides, labels):
                seen["model"] = {each.dtype for each in (features, *sides, labels)}
                return {"output": (super().forward(features) + sides[0] @ self.weight) * labels}

        class Weighted(transformers.Trainer):
            def compute_loss(self, model, inputs, **_):
                weights = inputs.pop("weights")
                seen["loss"] = weights.unique().item()
                return (model(**inputs)["output"] @ weights.T).mean()

        seen, ones = {}, torch.ones(4)
        rows = [{"features": ones, "sides": [ones], "labels": ones, "weights": 513 * ones}] * 8
        changes = {"bf16": True, "max_steps": 1, "remove_unused_columns": False}
        args = arguments(transformers.TrainingArguments, config, tmp_path, **changes)
        trainer = Weighted(Model(4, 4), args, torch.utils.data.default_collate, rows)
        trainer.train()
        assert isinstance(trainer, Weighted) and type(trainer).__name__ == "Weighted"
        return seen

    seen = stock_ranks(train, config_for(2, bf16={"enabled": "auto"}))
    assert seen == {"model": {torch.bfloat16}, "loss": 513.0}


def test_the_engines_own_resuming_is_refused(stock_ranks, source, tmp_path):
    def train():
        config = config_for(2, checkpoint={"dir": str(tmp_path / "saves")})
        return error_of(trainer_for(config, source, tmp_path).train)

    assert "accelerate wouldn't know that the engine had resumed" in stock_ranks(train)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits(stock_ranks, source, tmp_path, precision):
    def train(config):
        trainer = trainer_for(config, source, tmp_path, **{precision: bool(config)})
        trainer.train()
        trainer.save_model()
        return logged(trainer, "loss"), config and is_sharded(trainer.model.model.layers)

    block = {"enabled": "auto"} | ({"initial_scale_power": 8} if precision == "fp16" else {})
    losses, sharded = stock_ranks(train, config_for(3, **{precision: block}))
    assert sharded
    dtypes = {each.dtype for each in on_disk(tmp_path).values()}
    assert dtypes == {torch.bfloat16 if precision == "bf16" else torch.float16}
    torch.testing.assert_close(losses, stock_ranks(train, None)[0], rtol=2e-2, atol=0)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_activation_switches(stock_ranks, source, tmp_path, smoothing):
    def train(config):
        trainer = trainer_for(
            config, source, tmp_path, max_steps=2, label_smoothing_factor=smoothing
        )
        with tiny_tiles():
            trainer.train()
            logits = trainer.predict(samples(4)).predictions
        return whole_weights(trainer.model), torch.from_numpy(logits)

    config = config_for(3, activations=dict.fromkeys(SWITCHES, True))
    assert_close(stock_ranks(train, config), stock_ranks(train, None))
