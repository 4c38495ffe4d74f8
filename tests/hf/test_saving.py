"""What Trainer saves loads in stock transformers and peft, and resumes where it left off."""

import pytest
import torch

from tests.cases import first_are_quick
from tests.hf.scripts import (
    assert_close,
    assert_equal,
    letters,
    llama,
    logged,
    on_ranks,
    samples,
    trainer_for,
    weights_of,
    with_lora,
    zero,
)
from tests.storage import disks
from tests.storage.jobs import with_warnings

STAGES = [0, 1, 2, 3]


def resumable(stage, folder, resume=None, *, lora=False, dropout=0.0, **changes):
    model = with_lora(llama(dropout)) if lora else llama(dropout)
    trainer = trainer_for(
        zero(stage), model, folder, save_strategy="steps", save_steps=2, **changes
    )
    trainer.train(
        resume_from_checkpoint=str(folder / resume) if isinstance(resume, str) else resume
    )
    return weights_of(trainer), logged(trainer, "learning_rate")


@pytest.mark.parametrize(
    ("stage", "lora"), first_are_quick(1, [(3, True), *((stage, False) for stage in STAGES)])
)
def test_resuming_gives_the_uninterrupted_weights(ranks, stage, lora, tmp_path):
    options = {"lora": lora, "dropout": 0.2}
    whole = on_ranks(ranks, 2, resumable, stage, tmp_path, **options)
    for checkpoint in ("checkpoint-4", "checkpoint-2"):
        assert_equal(on_ranks(ranks, 2, resumable, stage, tmp_path, checkpoint, **options), whole)


@pytest.mark.thorough
def test_a_power_cut_at_any_moment_leaves_a_folder_that_resumes(ranks, tmp_path):
    def script():
        from mylib import checkpoint
        from mylib.hf.run_folders import newest_in

        with disks.VolatileDisk(root).watching() as disk:
            whole = resumable(2, root, save_total_limit=1, max_steps=4)
            assert disk.outcomes()[0]["checkpoint-4"] == disks.contents(root / "checkpoint-4")
        found = []
        for number, moment in enumerate(disk.moments):
            # Here every change of a name has reached the disk, Trainer's deletions among them.
            top = disks.after_power_cut(moment[1], tmp_path / str(number))
            found.append(checkpoint.verify(newest).step if (newest := newest_in(top)) else 0)
        assert (found, set(found)) == (sorted(found), {0, 2, 4})
        assert_equal(resumable(2, tmp_path / str(found.index(4) - 1), True, max_steps=4), whole)

    (root := tmp_path / "disk").mkdir()
    on_ranks(ranks, 1, script)


@pytest.mark.parametrize("limit", first_are_quick(1, [None, 1]))
def test_a_saved_model_and_a_checkpoint_are_on_the_disk(ranks, tmp_path, limit):
    def script():
        options = {"max_steps": 1, "save_strategy": "epoch", "save_total_limit": limit}
        with disks.VolatileDisk(tmp_path).watching() as disk:
            trainer = trainer_for(zero(2), llama(), tmp_path / "run", **options)
            trainer.train()
            trainer.save_model(tmp_path / "models" / "last")
            assert disk.outcomes() == [disks.contents(tmp_path)] * 3

    on_ranks(ranks, 1, script)


def test_a_resume_follows_the_run_that_started_over(ranks, tmp_path):
    def script():
        from mylib.hf.run_folders import newest_in

        resumable(2, tmp_path, max_steps=4)
        resumable(2, tmp_path, max_steps=2)
        return newest_in(tmp_path)

    assert on_ranks(ranks, 1, script) == str(tmp_path / "checkpoint-2")


def test_a_resume_takes_the_arguments_that_were_changed(ranks, tmp_path):
    def script():
        def train(folder, **changes):
            config = zero(2, checkpoint={"dir": str(folder)})
            trainer = trainer_for(config, llama(), folder, save_strategy="steps", **changes)
            _, said = with_warnings(trainer.train)
            return logged(trainer, "learning_rate"), said

        changes = {"learning_rate": 0.05, "max_steps": 5, "save_steps": 3}
        train(tmp_path / "run", max_steps=2, save_steps=2)
        return train(tmp_path / "run", **changes), train(tmp_path / "fresh", **changes)

    (rates, said), (expected, _) = on_ranks(ranks, 1, script)
    assert rates[2:] == expected[2:]
    assert f"Resumed from step 2, saved in {tmp_path}/run/checkpoint-2." in said
    assert "lr is 0.05, not 0.01" in said
    assert "max_steps is 5, not 2" in said
    assert {path.name[-1] for path in tmp_path.glob("run/checkpoint-*")} == {"2", "3", "5"}


def test_a_first_run_notes_how_it_began_and_makes_only_trainers_saves(ranks, tmp_path):
    def script():
        options = {"max_steps": 1, "save_strategy": "epoch", "warmup_steps": 0}
        trainer = trainer_for(zero(2), llama(), tmp_path, **options)
        trainer.train()
        _, saved = trainer.engine.load_checkpoint(tmp_path / "checkpoint-1")
        return saved["initial"]["groups"][0]["lr"], trainer.engine.checkpointer.saves_at_end

    assert on_ranks(ranks, 1, script) == (0.01, False)


def test_a_run_that_starts_over_leaves_the_earlier_runs_checkpoints_alone(ranks, tmp_path):
    def script():
        def train(block, **changes):
            config = zero(2, checkpoint={"dir": str(tmp_path), **block})
            options = {"save_strategy": "steps", "save_steps": 1, **changes}
            return with_warnings(trainer_for(config, llama(), tmp_path, **options).train)[1]

        train({}, max_steps=3)
        earlier = {path: disks.contents(path) for path in tmp_path.glob("checkpoint-*")}
        said = train({"resume": False, "keep": 1}, max_steps=2)
        resumed = train({"keep": 1}, max_steps=4, per_device_train_batch_size=1)
        assert len(earlier) == 3
        assert all(disks.contents(path) == held for path, held in earlier.items())
        return said, resumed

    said, resumed = on_ranks(ranks, 1, script)
    assert said.count("holds an earlier run's saves, which stay") == 1
    assert resumed.startswith(f"Resumed from step 2, saved in {tmp_path}/run-2/checkpoint-2.")
    assert "per_device_train_batch_size is 1, not" in resumed
    assert [path.name for path in tmp_path.glob("run-*/*")] == ["checkpoint-4"]


def test_no_token_reaches_a_checkpoint_or_a_saved_model(ranks, tmp_path):
    def script():
        import tokenizers

        config = zero(2, mlflow={"enabled": False, "tracking_uri": "https://ann:hunter2@localhost"})
        options = {"max_steps": 1, "save_strategy": "epoch", "hub_token": "hunter2-hub"}
        model = llama()
        model.config.api_key = model.generation_config.api_key = "hunter2-key"
        tokenizer = letters()
        beside_an_object = {"password": "hunter2", "marker": tokenizers.AddedToken("<a>")}
        tokenizer.init_kwargs |= {"api_key": "hunter2", "hub": beside_an_object}
        trainer = trainer_for(
            config, model, tmp_path, extras={"processing_class": tokenizer}, **options
        )
        trainer.train()
        trainer.save_model()
        assert tokenizer.init_kwargs["api_key"] == "hunter2"
        assert type(tokenizer).from_pretrained(tmp_path)("a b") == tokenizer("a b")
        assert model.config.api_key == model.generation_config.api_key == "hunter2-key"
        saved = torch.load(tmp_path / "training_args.bin", weights_only=False)
        return trainer.args.hub_token, saved.learning_rate, saved.deepspeed["zero_optimization"]

    assert on_ranks(ranks, 1, script) == ("hunter2-hub", 0.01, zero(2)["zero_optimization"])
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


def test_resuming_on_another_number_of_ranks_and_another_stage(ranks, tmp_path):
    whole = on_ranks(ranks, 2, resumable, 2, tmp_path)
    alone = on_ranks(
        ranks, 1, resumable, 3, tmp_path, "checkpoint-2", gradient_accumulation_steps=4
    )
    assert_close(alone, whole)
    assert_close(on_ranks(ranks, 2, resumable, 1, tmp_path, "checkpoint-4"), whole)


def test_a_restart_on_other_ranks_keeps_the_global_batch(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    whole = on_ranks(ranks, 2, resumable, 2, tmp_path)
    assert_close(on_ranks(ranks, 1, resumable, 2, tmp_path, "checkpoint-2"), whole)
    assert_close(on_ranks(ranks, 2, resumable, 2, tmp_path, "checkpoint-4"), whole)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("stage", first_are_quick(1, STAGES[::-1]))
def test_a_saved_model_loads_in_stock_libraries(ranks, stage, lora, tmp_path):
    def script():
        import peft
        import transformers

        model = with_lora(llama(), modules_to_save=["norm"]) if lora else llama()
        trainer = trainer_for(zero(stage), model, tmp_path, max_steps=2, warmup_steps=0)
        trainer.train()
        trainer.save_model()
        trainer.accelerator.wait_for_everyone()  # As with the stock Trainer, rank 0 writes.
        if lora:
            loaded = peft.PeftModel.from_pretrained(llama(), tmp_path)
        else:
            loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        tokens = samples(1)[0]["input_ids"][None]
        with torch.no_grad():
            return [each.eval()(input_ids=tokens).logits for each in (loaded, model, llama())]

    loaded, trained, untrained = on_ranks(ranks, 2, script)
    assert_close(loaded, trained)
    assert not torch.allclose(loaded, untrained, atol=1e-3)


@pytest.mark.parametrize(
    ("stage", "lora", "only_model"),
    [*((stage, False, False) for stage in STAGES), (3, True, False), (3, False, True)],
)
def test_the_best_model_is_loaded_at_the_end(ranks, stage, lora, only_model, tmp_path):
    def script():
        scores = iter([1, 3, 2, 0])
        trainer = trainer_for(
            zero(stage),
            with_lora(llama()) if lora else llama(),
            tmp_path,
            extras={"compute_metrics": lambda _: {"score": next(scores)}},
            eval_strategy="steps",
            save_strategy="steps",
            eval_steps=2,
            save_steps=2,
            save_total_limit=1,
            save_only_model=only_model,
            load_best_model_at_end=True,
            metric_for_best_model="score",
        )
        trainer.train()
        trainer.evaluate()
        return logged(trainer, "eval_loss")

    _, best, last, after_loading = on_ranks(ranks, 2, script)
    assert after_loading == best != last
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-4"]


@pytest.mark.parametrize("use_config", [False, True])
def test_a_stop_request_saves_a_checkpoint_that_resumes(ranks, use_config, tmp_path):
    def script(stop_at, resume):
        import transformers

        from mylib import events

        class Interrupter(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step + 1 == stop_at and args.process_index == 1:
                    events.request(events.Request.STOP)

        config = zero(3)
        if use_config:
            config["checkpoint"] = {"dir": str(tmp_path / "saves"), "resume": resume}
        trainer = trainer_for(config, llama(0.2), tmp_path, extras={"callbacks": [Interrupter()]})
        try:
            trainer.train(resume_from_checkpoint=None if use_config else resume)
        except events.Stopped:
            return trainer.state.global_step
        return weights_of(trainer), len(logged(trainer, "train_loss"))

    whole = on_ranks(ranks, 2, script, None, False)
    assert on_ranks(ranks, 2, script, 2, False) == 2
    # Stopping at step 1 would show that the run began again.
    assert_equal(on_ranks(ranks, 2, script, 1, True), whole)


def test_a_checkpoint_of_another_engine_is_refused(ranks, tmp_path):
    def script():
        from mylib import CheckpointError

        stock = trainer_for(None, llama(), tmp_path, max_steps=1, save_strategy="epoch")
        stock.train()
        stock.accelerator.wait_for_everyone()
        with pytest.raises(CheckpointError, match="from_pretrained"):
            trainer_for(zero(2), llama(), tmp_path).train(resume_from_checkpoint=True)

    on_ranks(ranks, 2, script)
