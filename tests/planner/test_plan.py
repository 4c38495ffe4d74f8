import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mylib
from mylib.cli import main
from mylib.config import Config, memory
from mylib.config.fitting import STAGE, choose, next_step
from mylib.config.memory import Machine, ModelShape, Strategy, estimate
from mylib.zero.grads import staging
from mylib.zero.plan import settings
from mylib.zero.storage import tiles
from tests.hf.scripts import llama, on_ranks

GB = 10**9


def by_label(plan):
    return {option.label: option for option in plan.options}


def part(option, name):
    return sum(each.bytes for each in option.memory.parts if each.name == name)


def test_model_state_is_the_zero_papers():
    plan = mylib.plan("7.5B", ranks=64, memory="32GB")
    options = [by_label(plan)[f"stage {stage}"] for stage in range(4)]
    assert [round(each.memory.model_state / GB, 1) for each in options] == [120, 31.4, 16.6, 1.9]
    for option in options:
        extras = sum(each.bytes for each in option.memory.parts if each.extra)
        assert 0 < extras == option.memory.total("device") - option.memory.model_state


def test_traffic_is_the_zero_papers():
    """Twice the model in stages 0 to 2, and three times in stage 3, less the root's second trip."""

    def models_sent(**config):
        plan = mylib.plan(10**11, {"bf16": {"enabled": True}} | config, ranks=4096, memory="80GB")
        return [by_label(plan)[f"stage {stage}"].bytes_sent / (2 * 10**11) for stage in range(4)]

    assert models_sent(communication_data_type="bf16") == pytest.approx([2, 2, 2, 3], rel=0.005)
    assert models_sent() == pytest.approx([3, 3, 3, 4], rel=0.005)  # Gradients travel in fp32.
    assert {option.bytes_sent for option in mylib.plan("1B", ranks=1).options} == {0}


def test_offload_moves_state_and_loses_none():
    options = by_label(mylib.plan("7B", ranks=8, memory="24GB"))
    plain, host, disk = (options[f"stage 3{at}"] for at in ("", ", all on host", ", all on disk"))
    assert plain.memory.model_state == host.memory.total("host") == disk.memory.total("disk")
    [leaving] = [part.bytes for part in host.memory.parts if part.name == "download buffers"]
    spared = plain.memory.total("device") - host.memory.total("device")
    assert spared == plain.memory.model_state - leaving


@pytest.mark.parametrize(
    ("model", "hardware", "best"),
    [
        ("1B", {}, "stage 1"),
        ("3.4B", {}, "stage 2"),
        ("5B", {}, "stage 3"),
        ("13B", {}, "stage 3, optimizer on host"),
        ("13B", {"host_memory": "32GB"}, "stage 3, optimizer on disk"),
        ("70B", {"disk": "2TB"}, "stage 3, all on disk"),
        ("175B", {"ranks": 4096, "memory": "80GB"}, "stage 3"),
    ],
)
def test_the_fastest_option_that_fits_becomes_a_config(model, hardware, best):
    plan = mylib.plan(model, **{"ranks": 8, "memory": "24GB"} | hardware)
    assert plan.best.label == best
    assert Strategy.of(Config.load(plan.config).resolve(plan.ranks)) == plan.best.strategy


def test_when_nothing_fits_it_says_how_many_ranks_would():
    plan = mylib.plan("70B", ranks=2, memory="24GB", disk=0)
    with pytest.raises(mylib.ConfigError, match="32 such ranks would"):
        _ = plan.config
    assert mylib.plan("70B", ranks=32, memory="24GB", disk=0).best


def test_fewer_bits_are_counted_and_offered_but_never_chosen():
    plan = mylib.plan("7B", memory="96GB", ranks=1)
    offer = "fit in stage 1 if you set zero_optimization.optimizer_state_bits to 8 and"
    assert plan.best.label.endswith("optimizer on host") and offer in repr(plan)
    assert "bits" not in str(plan.config)

    bits = {"optimizer_state_bits": 8, "master_weight_bits": 24}
    config = {"bf16": {"enabled": True}, "zero_optimization": bits}
    compact = mylib.plan("7B", config, memory="96GB", ranks=1)
    assert compact.best.memory.model_state == 7e9 * (5.125 + 2)
    assert compact.config["zero_optimization"] == {"stage": 1, **bits}
    lamb = mylib.plan("7B", {"optimizer": {"type": "Lamb"}}, memory="96GB", ranks=1)
    assert "lossy" not in repr(compact) + repr(lamb) + repr(mylib.plan("1B", memory="96GB"))


def test_the_users_config_is_counted_and_kept():
    config = {
        "train_batch_size": 64,
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "Lion", "params": {"lr": "auto"}},
        "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}},
    }
    plan = mylib.plan(GB, config, ranks=8, memory="80GB")
    assert part(plan.best, "optimizer") == GB * 8 // 8
    assert part(plan.best, "fp32 accumulation") == GB * 2
    assert plan.config == config | {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}}


class Stack(nn.Module):
    def __init__(self, width, recompute=False):
        super().__init__()
        self.recompute = recompute
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width, bias=False), nn.Tanh()) for _ in range(16)
        )

    def forward(self, x):
        for block in self.blocks:
            if self.recompute:
                x = checkpoint(lambda x, block=block: block(block(x)), x, use_reentrant=False)
            else:
                x = block(block(x))
        return x


def test_activations_are_traced_without_weights():
    with torch.device("meta"):
        huge = Stack(2**17)
    plan = mylib.plan(huge, ranks=1024, memory="80GB", batch=torch.zeros(1, 2**17))
    assert (plan.shape.parameters, plan.shape.block, plan.shape.root) == (2**38, 2**34, 0)
    assert plan.shape.activations > 2 * 2**34, "one block's gradient"

    batch = torch.zeros(4096, 8)
    plain, recomputed = (
        mylib.plan(Stack(8, recompute), {}, batch=batch).shape.activations / batch.nbytes
        for recompute in (False, True)
    )
    # Each tanh's output, or else each block's, and a few temporaries.
    assert 32 <= plain <= 37
    assert 16 <= recomputed <= 22


def test_planning_leaves_the_model_and_the_random_state_alone():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).eval()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    random_state = torch.get_rng_state()
    plan = mylib.plan(model, batch=torch.ones(4, 8))
    assert plan.shape.activations
    assert plan.config["train_micro_batch_size_per_gpu"] == 4
    torch.testing.assert_close(dict(model.state_dict()), before)
    assert not model.training
    assert model[0].weight.grad is None
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_model_that_branches_on_values_is_planned_without_activations():
    class Branching(nn.Linear):
        def forward(self, x):
            return x if super().forward(x).sum() > 0 else -x

    plan = mylib.plan(Branching(4, 4), batch=torch.ones(1, 4))
    assert plan.best
    assert "Activations are left out, as the model can't run" in str(plan)


def test_frozen_parameters_have_no_gradients_or_optimizer_state():
    model = Stack(8).requires_grad_(False)
    model.blocks[0].requires_grad_(True)
    option = by_label(mylib.plan(model, {}))["stage 0"]
    sizes = [part(option, name) for name in ("weights", "gradients", "optimizer")]
    assert sizes == [16 * 64 * 4, 64 * 4, 64 * 8]


@pytest.mark.thorough
@pytest.mark.parametrize("storage", [torch.uint8, torch.float32])
def test_4_bit_weights_count_half_a_byte_and_are_traced(storage):
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def best(layer):
        body = nn.Sequential(*(layer(256, 256, bias=False) for _ in range(4))).to("cpu")
        model = nn.Sequential(nn.Linear(8, 256), body.requires_grad_(False))
        option = mylib.plan(model, memory="1GB", batch=torch.ones(64, 8)).best
        return {part.name: part.bytes for part in option.memory.parts}

    plain, packed = (
        best(nn.Linear),
        best(partial(bitsandbytes.nn.Linear4bit, quant_storage=storage)),
    )
    assert plain["weights"] - packed["weights"] == 4 * 256 * 256 * (2 - 0.5)
    assert packed["4-bit scales"] == 4 * 256 * 256 / 64
    assert packed["activations"] == plain["activations"]


def test_a_hugging_face_model_needs_only_its_config(ranks, tmp_path):
    def script():
        model = llama(num_hidden_layers=6)
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(tmp_path)
        shapes = [
            mylib.plan(tmp_path, sequence_length=256, activation_checkpointing=recompute).shape
            for recompute in (False, True)
        ]
        return model.num_parameters(), *shapes

    parameters, plain, recomputed = on_ranks(ranks, 1, script)
    assert plain.parameters == parameters
    assert recomputed.activations < plain.activations / 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (-5, {}, "Give a count"),
        ("7", {}, "Give a count"),
        (float("nan"), {}, "Give a count"),
        ([], {}, "Can't plan for a list"),
        (nn.ReLU(), {}, "no parameters"),
        ("1B", {"ranks": 0}, "ranks is 0"),
        ("1B", {"memory": 24}, "such as '24GB'"),
        ("1B", {"memory": "lots"}, "such as '24GB'"),
        ("1B", {"batch": torch.ones(1)}, "sequence_length"),
        ("1B", {"config": {"train_batch_size": 7}, "ranks": 2}, "train_batch_size"),
        (nn.Linear(1, 1), {"sequence_length": 8}, "Give a batch"),
        (nn.Linear(1, 1), {"activation_checkpointing": True}, "torch.utils.checkpoint"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(mylib.ConfigError, match=message):
        mylib.plan(model, **options)


def test_the_picture_has_a_bar_for_each_option_and_place():
    plan = replace(mylib.plan("7.5B", ranks=64, memory="32GB"), name="<script>")
    page = ElementTree.fromstring(plan._repr_html_().replace("<br>", " "))
    assert len(page.findall(".//svg")) == 3 * len(plan.options)
    assert not page.findall(".//script")
    weights = page.find(".//svg")[2]
    assert float(weights.get("width")) == pytest.approx(100 * 15 / 32, abs=0.1)


def test_the_command_prints_a_plan_without_importing_torch():
    code = "import sys, mylib.cli; mylib.cli.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    words = ["plan", "7.5B", "--ranks", "64", "--memory", "32GB"]
    text = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
    states = [line.split()[2] for line in text.splitlines() if line.startswith("stage")]
    assert states[:4] == ["120.0", "31.4", "16.6", "1.9"]


def test_the_command_writes_the_config_but_never_over_a_file(tmp_path, capsys):
    path = tmp_path / "config.json"
    words = ["plan", "1B", "--ranks", "8", "--memory", "24GB", "--json", "--output", str(path)]
    assert main(words) == 0
    assert json.loads(capsys.readouterr().out)["config"] == json.loads(path.read_text())
    assert main(words) == 1
    assert "File exists" in capsys.readouterr().err
    assert main(["plan", "1T", "--memory", "1GB"]) == 1


@pytest.mark.parametrize(("device", "stage"), [(80, 1), (50, 2), (30, 3), (1, 3)])
def test_auto_picks_the_fastest_stage_that_fits(device, stage):
    machine, config = Machine(device * GB, GB, 0), {"bf16": {"enabled": True}}
    shape, strategy = ModelShape.of_count(7 * GB), Strategy.of(config, 8, gpu=machine.gpu)
    assert choose(shape, strategy, 8, machine, [STAGE]).stage == stage


@pytest.mark.parametrize("gpu", [True, False])
@pytest.mark.parametrize("ranks", [1, 8])
def test_following_the_advice_always_frees_device_memory(gpu, ranks):
    config, needs = Config.load({"bf16": {"enabled": True}}), []
    while (advice := next_step(config, ranks, gpu=gpu)).startswith("Set "):
        words = advice.replace(",", "").replace(". ", " ").replace('"', "").split()
        changes = {words[1]: int(words[3]) if words[3].isdigit() else words[3]}
        if words[4:7] == ["and", "its", "stage"]:
            changes["zero_optimization.stage"] = int(words[8])
        config = config.updated(changes)
        strategy = Strategy.of(config, gpu=gpu)
        needs.append(estimate(ModelShape.of_count(7 * GB), strategy, ranks).total("device"))
    assert needs == sorted(set(needs), reverse=True)
    assert len(needs) == 2 + 3 * (ranks > 1)
    assert "more ranks" in advice


def test_the_estimate_assumes_the_engines_limits():
    assert (memory.CPU_BUCKET, memory.GPU_BUCKET, memory._BUCKETS_IN_FLIGHT, memory._TILE) == (
        settings._CPU_BUCKET_NUMEL,
        settings._GPU_BUCKET_NUMEL,
        staging.BUCKETS_IN_FLIGHT,
        tiles.TILE_NUMEL,
    )


def test_the_panel_takes_a_models_name_too(tmp_path, monkeypatch):
    import transformers

    from tests.widgets.support import text_in

    monkeypatch.chdir(tmp_path)
    transformers.GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained("a/hub-name")
    memory = mylib.panel(print, model="a/hub-name")._controller.configure.memory
    assert "weights 475 MiB" in text_in(memory.bars)  # 124,439,808 elements of 4 bytes.
    memory.size.value = "a"
    assert "a has no config.json" in text_in(memory.bars)
