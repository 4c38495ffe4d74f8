"""mylib against DeepSpeed itself. Run by .ci/suites/deepspeed.sh, which names its interpreter."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mylib import Config
from tests.compat import facts
from tests.compat.peer import run_on_two_ranks

pytestmark = pytest.mark.slow

PEER = os.environ.get("DEEPSPEED_PYTHON", sys.executable)
# DeepSpeed would spend a minute compiling its optional shared-memory collectives.
WITHOUT_BUILD = (
    "import deepspeed, runpy\n"
    "deepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False\n"
    "runpy.run_path('script.py', run_name='__main__')"
)
ADAM = {"lr": 0.02, "eps": 1e-4, "weight_decay": 0.1, "torch_adam": True}
WARMUP = {"warmup_num_steps": 4, "warmup_max_lr": 0.02}
CYCLE = {"cycle_min_lr": 0.001, "cycle_max_lr": 0.02, "cycle_first_step_size": 3}


def case(stage, schedule, params, **more):
    return {
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.2,
        "optimizer": {"type": "Adam", "params": ADAM},
        "scheduler": {"type": schedule, "params": params},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        **more,
    }


CASES = {
    "stage0": case(0, "WarmupLR", WARMUP),
    "stage1": case(1, "WarmupDecayLR", WARMUP | {"total_num_steps": 9}),
    "stage2": case(2, "OneCycle", CYCLE),
    "stage3": case(3, "WarmupCosineLR", {"warmup_num_steps": 3, "total_num_steps": 9}),
    "summed": case(2, "WarmupLR", WARMUP, gradient_allreduce_op="sum", gradient_clipping=0),
    "unmanaged": case(1, "WarmupLR", WARMUP, managed_gradient_accumulation=False),
    "bf16": case(2, "LRRangeTest", {"lr_range_test_step_size": 2}, bf16={"enabled": True}),
}


def run_ranks(program, output, configs):
    command = [*program, "--output", output, "--deepspeed_config", configs[0]]
    command += ["--variants", *configs[1:]]
    log = output.with_suffix(".log")
    codes = run_on_two_ranks(command, log, 280, cwd=output.parent)
    assert output.exists(), log.read_text()
    return json.loads(output.read_text()), codes


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    configs = [folder / f"{name}.json" for name in CASES]
    for path in configs:
        path.write_text(json.dumps(CASES[path.stem]))
    ours = Path(__file__).with_name("script.py")
    theirs = folder / "script.py"
    text = ours.read_text().replace("import mylib as deepspeed", "import deepspeed")
    theirs.write_text(re.sub(r"(?m)^from mylib\.", "from deepspeed.", text))
    assert "mylib" not in theirs.read_text()
    mine, codes = run_ranks([sys.executable, ours], folder / "mylib.json", configs)
    assert codes == [0, 0]
    # DeepSpeed's ranks sometimes abort as they exit, after their work is done.
    return mine, run_ranks([PEER, "-c", WITHOUT_BUILD], folder / "deepspeed.json", configs)[0]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", CASES)
def test_one_script_gives_the_same_losses_and_rates_under_both(logs, name):
    ours, theirs = (log[name] for log in logs)
    tolerance = 2e-2 if name == "bf16" else 1e-5
    assert len(set(ours["losses"])) == (10 if name == "unmanaged" else 20)
    assert ours["rates"] == pytest.approx(theirs["rates"], rel=1e-12)
    assert ours.keys() == theirs.keys()
    for key in ours.keys() & {"losses", "returned", "head", "bias"}:
        assert ours[key] == pytest.approx(theirs[key], rel=tolerance, abs=tolerance / 10)
    assert (ours["applied"], ours["counts"]) == (theirs["applied"], theirs["counts"])


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    output = tmp_path_factory.mktemp("facts") / "facts.json"
    environment = os.environ | {"DS_ACCELERATOR": "cpu"}
    subprocess.run([PEER, facts.__file__, output], check=True, env=environment, timeout=280)
    return json.loads(output.read_text())


def test_random_schedules_agree_step_for_step(known):
    from mylib.optim import schedules

    for ours, theirs in zip(facts.curves(schedules), known["curves"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-9, abs=1e-15)


def test_constants_and_the_names_of_ops_are_deepspeeds(known):
    from mylib import ops
    from mylib.runtime import lr_schedules
    from mylib.runtime.zero import offload_config

    assert list(facts.constants(lr_schedules, offload_config)) == known["constants"]
    assert len(known["ops"]) > 5
    for builder, name in known["ops"]:
        if name != "deepspeed_not_implemented":  # What a GPU's op is called on a CPU.
            assert name == getattr(ops.op_builder, builder).NAME
        assert name in ops.__compatible_ops__


def test_random_overflows_move_the_loss_scale_alike(known):
    from mylib.optim.scaler import LossScaler

    for (settings, overflows), theirs in zip(facts.overflows(), known["scales"], strict=True):
        scaler = LossScaler(Config.load({"fp16": {"enabled": True, **settings}}).fp16)
        assert [scaler.update(overflow) or scaler.scale for overflow in overflows] == theirs


def test_every_key_of_deepspeeds_typed_blocks_is_known(known):
    def declares(schema, path):
        name, _, rest = path.partition(".")
        keys = schema.get("properties") or schema["anyOf"][0]["properties"]
        return name in keys and (not rest or declares(keys[name], rest))

    schema = Config.json_schema()
    assert len(known["keys"]) > 100
    assert [path for path in known["keys"] if not declares(schema, path)] == []
