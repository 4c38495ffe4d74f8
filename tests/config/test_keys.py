import json
import pickle
from pathlib import Path

import jsonschema
import pytest

from mylib import Config, ConfigError
from mylib.config import reference
from mylib.config.checking import declared
from mylib.config.fields import block_of, leaves

BATCH = {"train_micro_batch_size_per_gpu": 2}
AUTO_ADAM = {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps"], "auto")}
AUTO_DECAY = {
    "type": "WarmupDecayLR",
    "params": dict.fromkeys(
        ["total_num_steps", "warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto"
    ),
}
FOR_TRAINER = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "optimizer": AUTO_ADAM,
    "scheduler": AUTO_DECAY,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
}
OLD = {
    "bfloat16": {"enabled": True},
    "aio": {"thread_count": 4},
    "zero_optimization": {
        "stage": 3,
        "cpu_offload": True,
        "cpu_offload_param": False,
        "cpu_offload_use_pin_memory": False,
        "prefetch_bucket_size": 7,
        "stage3_gather_fp16_weights_on_model_save": True,
    },
}


def problems(action):
    with pytest.raises(ConfigError) as caught:
        action()
    return {problem.path: problem.message for problem in caught.value.problems}


def test_all_mistakes_come_together_with_their_paths():
    mistakes = {
        "zero_optimisation": {},
        "stage": 2,
        "train_batch_size": 1.5,
        "gradient_clipping": True,
        "fp16": True,
        "optimizer": {"type": "adam", "parms": {}, "params": {"beta": 1, "lr": -1}},
        "scheduler": {"type": "WarmupDecay"},
        "zero_optimization": {"stage": 4, "offload_param": {"devise": 1, "device": "gpu"}},
        "tensorboard": {"enable": True},
    }
    assert problems(lambda: Config.load(mistakes)) == {
        "zero_optimisation": "unknown key; did you mean 'zero_optimization'?",
        "stage": "unknown key; did you mean zero_optimization.stage?",
        "train_batch_size": "should be a valid integer, not 1.5",
        "gradient_clipping": "should be a number, not True",
        "fp16": "should be a block of keys, not True",
        "optimizer.parms": "unknown key; did you mean 'params'?",
        "optimizer.params.beta": "unknown key; did you mean 'betas'?",
        "optimizer.params.lr": "should be greater than or equal to 0, not -1",
        "scheduler.type": "should be a known class, such as 'WarmupDecayLR', not 'WarmupDecay'",
        "zero_optimization.stage": "should be less than or equal to 3, not 4",
        "zero_optimization.offload_param.devise": "unknown key; did you mean 'device'?",
        "zero_optimization.offload_param.device": "should be 'none', 'cpu' or 'nvme', not 'gpu'",
        "tensorboard.enable": "unknown key; did you mean 'enabled'?",
    }


def test_a_key_in_the_wrong_block_is_told_where_it_goes():
    mistakes = {
        "lr": 0.1,
        "loss_scale": 0,
        "optimizer": {"type": "SGD", "weight_decay": 0.1, "dampening": 0.9},
        "scheduler": {"type": "WarmupLR", "warmup_num_steps": 5},
    }
    assert problems(lambda: Config.load(mistakes)) == {
        "lr": "unknown key; did you mean optimizer.params.lr?",
        "loss_scale": "unknown key; did you mean fp16.loss_scale?",
        "optimizer.weight_decay": "unknown key; did you mean optimizer.params.weight_decay?",
        "optimizer.dampening": "unknown key; the arguments of the class go inside optimizer.params",
        "scheduler.warmup_num_steps": (
            "unknown key; did you mean scheduler.params.warmup_num_steps?"
        ),
    }


def test_configs_and_their_errors_survive_pickling():
    config = Config.load(FOR_TRAINER)
    assert pickle.loads(pickle.dumps(config)) == config
    with pytest.raises(ConfigError) as caught:
        config.resolve(1)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_old_spellings():
    assert Config.load(OLD).to_dict() == {
        "bf16": {"enabled": True},
        "aio": {"intra_op_parallelism": 4},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "cpu", "pin_memory": False},
            "stage3_prefetch_bucket_size": 7,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }
    assert Config.load({"zero_optimization": True}).zero_optimization.stage == 1
    assert "disagree" in problems(lambda: Config.load(OLD | {"bf16": {}}))["bfloat16"]


def test_values_as_people_and_other_libraries_write_them():
    config = Config.load(
        {
            "steps_per_print": float("inf"),
            "torch_autocast": {"enabled": "true", "dtype": "torch.bfloat16"},
            "zero_optimization": {"offload_param": {"device": "CPU", "nvme_path": None}},
            "scheduler": {"type": "warmuplr ", "params": {"warmup_num_steps": 1e3}},
            "optimizer": {},
        }
    )
    assert config.torch_autocast.enabled is True
    assert config.torch_autocast.dtype == "bfloat16"
    assert config["zero_optimization"]["offload_param"].get("device") == "cpu"
    assert type(config.scheduler.params["warmup_num_steps"]) is int
    assert config.optimizer is None


@pytest.mark.parametrize(
    ("given", "filled"),
    [
        ((24, None, None), (24, 12, 1)),
        ((None, 3, None), (6, 3, 1)),
        ((24, 3, "auto"), (24, 3, 4)),
        ((24, "auto", 4), (24, 3, 4)),
        (("auto", 3, 4), (24, 3, 4)),
        ((24, 3, 4), (24, 3, 4)),
        ((25, 3, None), "train_batch_size"),
        ((1, None, None), "train_batch_size"),
        ((24, 3, 3), "train_batch_size"),
        ((None, None, 4), "train_micro_batch_size_per_gpu"),
    ],
)
def test_batch_sizes_on_two_ranks(given, filled):
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = Config.load(dict(zip(names, given, strict=True)))
    if isinstance(filled, str):
        assert list(problems(lambda: config.resolve(2))) == [filled]
    else:
        assert tuple(config.resolve(2)[name] for name in names) == filled


def test_auto_stays_open_until_something_fills_it():
    config = Config.load(FOR_TRAINER)
    assert config.to_dict() == FOR_TRAINER
    assert config.bf16.enabled == "auto"
    assert set(config.autos()) == {path for path, value in leaves(FOR_TRAINER) if value == "auto"}

    unfilled = problems(lambda: config.resolve(2))
    assert all("give" in message for message in unfilled.values())
    assert len(unfilled) == 4
    resolved = config.updated(dict.fromkeys(unfilled, 5)).resolve(2)
    assert resolved.autos() == []
    assert (resolved.train_batch_size, resolved.gradient_clipping) == (10, 1.0)
    assert resolved.bf16.enabled is False


@pytest.mark.parametrize(
    "value", ["auto", None, True, -1, 0.5, "x", [], [1], {}, {"a": 1}], ids=str
)
def test_any_value_for_any_key_resolves_or_is_a_config_error(value):
    base = Config.load(BATCH | {"optimizer": {"type": "Adam"}, "scheduler": {"type": "WarmupLR"}})
    for path, _ in declared(Config):
        try:
            config = base.updated({path: value})
            config.notes()
            assert config.resolve(2).autos() == []
        except ConfigError as error:
            assert error.problems


@pytest.mark.parametrize(
    ("path", "on", "off"),
    [
        ("amp", {"enabled": True, "opt_level": "O2"}, {"enabled": False, "opt_level": "O2"}),
        ("tensor_parallel", {"autotp_size": 2}, {"autotp_size": 1}),
        ("pipeline", {"stages": 2}, {"seed_layers": True}),
        ("zero_optimization.zenflow", {}, None),
        ("optimizer.params.max_grad_norm", 1.0, 0),
        ("optimizer.type", "OneBitAdam", "Adam"),
        (
            "compression_training",
            {"row_pruning": {"shared_parameters": {"enabled": True}}},
            {"row_pruning": {"shared_parameters": {"enabled": False}}},
        ),
    ],
)
def test_missing_features_load_and_are_refused_only_when_in_use(path, on, off):
    base = Config.load(BATCH | {"optimizer": {"type": "Adam"}})
    config = base.updated({path: on})
    assert list(problems(lambda: config.resolve(1))) == [path]
    assert base.updated({path: off}).resolve(1).train_batch_size == 2


def test_harmless_keys_are_noted_and_honoured_ones_are_not():
    zero = {"stage": 3, "zero_quantized_weights": True, "overlap_comm": True}
    config = Config.load(BATCH | {"zero_optimization": zero, "amp": {"enabled": False}})
    noted = [note.split(":")[0] for note in config.resolve(1).notes()]
    assert noted == ["zero_optimization.overlap_comm", "amp"]


def test_conflicts():
    config = Config.load(
        BATCH
        | {
            "fp16": {"enabled": True},
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}},
            "checkpoint": {"every_steps": 5},
        }
    )
    assert set(problems(lambda: config.resolve(1))) == {
        "fp16.enabled",
        "zero_optimization.offload_optimizer.nvme_path",
        "checkpoint.every_steps",
    }


def test_what_gets_logged_holds_no_api_key():
    resolved = Config.load(BATCH | {"comet": {"api_key": "hunter2"}}).resolve(1)
    assert "hunter2" not in json.dumps(resolved.to_dict())


def test_a_full_dump_means_the_same():
    resolved = Config.load(OLD | BATCH).resolve(2)
    assert Config.load(resolved.model_dump()).resolve(2).model_dump() == resolved.model_dump()


def test_every_key_is_documented():
    assert [path for path, field in declared(Config) if not field.description] == []


def test_the_json_schema_agrees_with_the_loader():
    schema = Config.json_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for document in (FOR_TRAINER, OLD, Config.load(OLD).model_dump(mode="json")):
        validator.validate(document)
    for document in (
        {"zero_optimisation": {}},
        {"zero_optimization": {"stage": 4}},
        {"optimizer": {"type": "Lion", "params": {"eps": 1e-8}}},
        {"tensorboard": {"enable": True}},
    ):
        assert not validator.is_valid(document)
    top_level = {name for name, field in Config.model_fields.items() if not block_of(field)}
    assert top_level < set(schema["properties"])


@pytest.mark.parametrize("name", ["config.md", "config.schema.json"])
def test_the_generated_files_are_current(name):
    written = (Path(__file__).parents[2] / "docs" / name).read_text(encoding="utf-8")
    assert written == reference.files()[name], "run: python -m mylib.config.reference docs"


def test_a_thousand_unknown_keys_are_refused_with_little_searching(monkeypatch):
    from mylib.config import checking

    searches = []
    nearest = checking.nearest
    monkeypatch.setattr(checking, "nearest", lambda *a, **k: searches.append(a) or nearest(*a, **k))
    strangers = {f"setting_{number}": number for number in range(500)}
    with pytest.raises(ConfigError) as caught:
        Config.load({"x" * 100_000: 0, "fp61": {}, **strangers, "zero_optimization": strangers})

    assert len(caught.value.problems) == 1002
    assert len(searches) <= 100
    assert max(len(name) for name, *_ in searches) < 20
    lines = str(caught.value).splitlines()
    assert (len(lines), lines[-1].strip()) == (52, "and 952 more")
    assert "fp61: unknown key; the nearest is 'fp16'" in lines[2]
