"""DeepSpeed's folders, made by hand. tests/compat/test_peer_checkpoints.py reads real ones."""

import argparse
import collections
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mylib
from mylib import checkpoint
from mylib.checkpoint.deepspeed import archive
from mylib.checkpoint.deepspeed.objects import revive
from mylib.cli import checkpoint as command
from mylib.errors import CheckpointError

MODEL = "mp_rank_00_model_states.pt"
SHARD = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
ADAM = {"lr": 0.5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}


def write(top, step=3, tag=None, *, latest=True, options=ADAM, moments=None, **more):
    """A stage 2 save of `nn.Linear(3, 2)` from two ranks. Its weights count up from `step`."""
    home = top / (tag or f"global_step{step}")
    home.mkdir(parents=True, exist_ok=True)
    flat = torch.arange(8.0) + step
    module = {"weight": flat[:6].view(2, 3).half(), "bias": flat[6:].half()}
    model = {
        "module": module,
        "param_shapes": [{name: each.shape for name, each in module.items()}],
        "global_steps": step,
        "global_samples": 2 * step,
        "skipped_steps": 0,
        "dp_world_size": 2,
        "mp_world_size": 1,
        "ds_version": "0.20.3",
    }
    torch.save(model | more, home / MODEL)
    for rank, part in enumerate((flat + 2**-12).chunk(2)):
        keys = ("exp_avg", "exp_avg_sq") if moments is None else moments
        state = {0: {"step": step} | dict.fromkeys(keys, part * 2)} if step else {}
        optimizer = {
            "partition_count": [2],
            "single_partition_of_fp32_groups": [part.clone()],
            "base_optimizer_state": {"state": state, "param_groups": [options | {"params": [0]}]},
        }
        torch.save({"optimizer_state_dict": optimizer}, home / SHARD.format(rank))
    if latest:
        (top / "latest").write_text(home.name)
    return home


def start(optimizer="AdamW", **more):
    config = {"train_batch_size": 2, "optimizer": {"type": optimizer, "params": {"lr": 0.5}}}
    return mylib.initialize(model=nn.Linear(3, 2), config=config | more)[0]


def train(engine, steps):
    for _ in range(steps):
        engine.backward(engine(torch.ones(2, 3, device=engine.device)).sum())
        engine.step()


def bias_of(engine):
    return mylib.utils.safe_get_full_fp32_param(engine.module.bias).tolist()


def theirs_in(top):
    return {path: path.read_bytes() for path in top.rglob("*.pt")}


def messages(work):
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("mylib").addHandler(handler)
    try:
        return work(), "\n".join(records)
    finally:
        logging.getLogger("mylib").removeHandler(handler)


class Runs:
    """Unpickling it would make a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return exec, (f"open({str(self.path)!r}, 'w')",)


class Table(dict):
    pass


@pytest.mark.parametrize("is_zip", [True, False])
def test_values_come_back_as_torch_load_gives_them(tmp_path, is_zip):
    tagged = torch.ones(2)
    tagged.ds_id = 4
    tensors = {
        "strided": torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)[1:],
        "expanded": torch.ones(1, dtype=torch.bfloat16).expand(3),
        "parameter": nn.Parameter(torch.ones(2)),
        "with_attributes": tagged,
        "empty": torch.ones(0, 3),
        "number": torch.tensor(True),
        "array": np.arange(6, dtype=np.int16).reshape(2, 3).T,
    }
    plain = [
        *(b"\xff", b"", bytearray(b"a"), {1}, frozenset("a"), 1j, 2**70, Path("a/b")),
        *(torch.Size([2]), torch.float16, torch.device("cuda", 1), np.float64(0.1)),
        collections.OrderedDict(a=(1, None)),
        collections.Counter("aab"),
        collections.deque([1], 3),
        collections.defaultdict(int, a=1),
        argparse.Namespace(a=[1]),
    ]
    torch.save([tensors, plain], tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    found, unloaded = revive(archive.read(tmp_path / "file").value, "file")
    assert unloaded == []
    assert_close(found[0], tensors, rtol=0, atol=0)
    assert [(type(each), each) for each in found[1]] == [(type(each), each) for each in plain]


def test_tensors_from_a_gpu_are_read_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
    home = write(tmp_path)
    assert b"cuda:7" in (home / MODEL).read_bytes()
    assert checkpoint.read_state_dict(tmp_path)["bias"].tolist() == [9 + 2**-12, 10 + 2**-12]


def test_an_object_is_named_and_never_run(ranks, tmp_path):
    cycle = []
    cycle.append(cycle)
    write(tmp_path, epoch=2, hook=Runs(tmp_path / "ran"), nested=[Table(a=1), Table, cycle])

    def load():
        engine = start()
        (_, state), said = messages(lambda: engine.load_checkpoint(tmp_path))
        assert (state["epoch"], engine.global_steps) == (2, 3)
        assert "client_state['hook'] (builtins.exec), client_state['nested'][0] (tests." in said
        assert "client_state['nested'][2][0] (a value that contains itself)" in said
        for use in (bool, len, lambda each: each.a, lambda each: each["a"]):
            with pytest.raises(CheckpointError, match=r"\['nested'\]\[0\] .*Table.* wasn't loaded"):
                use(state["nested"][0])
        with pytest.raises(CheckpointError, match=r"client_state\['hook'\] is of type .*Unloaded"):
            engine.save_checkpoint(tmp_path / "ours", client_state=state)

    ranks(1, load)
    assert not (tmp_path / "ran").exists()


def test_an_object_in_the_model_is_refused(tmp_path):
    write(tmp_path, module={"_extra_state": Runs(tmp_path / "ran")})
    with pytest.raises(CheckpointError, match=r"extra state\['_extra_state'\] \(builtins.exec\)"):
        checkpoint.read_state_dict(tmp_path)
    assert not (tmp_path / "ran").exists()


def flip_a_weight(path):
    data, weight = path.read_bytes(), torch.tensor(10 + 2**-12).numpy().tobytes()
    path.write_bytes(data.replace(weight, bytes(4)))


def swap_in(step):
    return lambda path: shutil.copy(write(path.parents[2] / "other", step) / path.name, path)


DAMAGE = {
    "is missing": Path.unlink,
    "is cut short": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "doesn't match its checksum": flip_a_weight,
    "has no 'optimizer_state_dict'": lambda path: torch.save({}, path),
    "is from another step": swap_in(4),
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_damaged_shard_is_named_on_every_rank(ranks, tmp_path, problem):
    top = tmp_path / "saves"
    write(top, 2)
    DAMAGE[problem](write(top) / SHARD.format(1))
    pattern = rf"{SHARD.format(1)} {problem}.*by its tag: global_step2 \(step 2\)"
    for read in (checkpoint.verify, checkpoint.read_state_dict):
        with pytest.raises(CheckpointError, match=pattern):
            read(top)

    def load():
        engine = start()
        before = bias_of(engine)
        with pytest.raises(CheckpointError, match=pattern):
            engine.load_checkpoint(top)
        assert (bias_of(engine), engine.global_steps) == (before, 0)

    ranks(2, load)


def test_inference_takes_the_master_weights(ranks, tmp_path):
    def run():
        engine = mylib.init_inference(nn.Linear(3, 2, device="meta"), checkpoint=tmp_path)
        return engine(torch.zeros(3)).tolist()

    write(tmp_path)
    assert ranks(1, run) == [[9 + 2**-12, 10 + 2**-12]]


def test_the_weights_load_without_the_optimizers_shards(ranks, tmp_path):
    for path in write(tmp_path).glob("*optim*"):
        path.unlink()

    def load():
        engine = start()
        engine.load_checkpoint(tmp_path, load_module_only=True)
        return bias_of(engine)

    assert ranks(1, load) == [[9, 10]]


@pytest.mark.parametrize(
    ("name", "more", "kind"),
    [
        ("layer_01-model_states.pt", {}, "pipeline-parallel"),
        ("mp_rank_01_model_states.pt", {}, "tensor-parallel"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", {}, "expert-parallel"),
        ("offloaded_tensors", {}, "NVMe-offloaded"),
        ("zero", {}, "universal"),
        (MODEL, {"mp_world_size": 2}, "tensor-parallel"),
        (MODEL, {"module": None}, "pipeline-parallel"),
        (MODEL, {"num_experts": [4]}, "expert-parallel"),
    ],
)
def test_another_layout_is_refused_by_name(tmp_path, name, more, kind):
    (write(tmp_path, **more) / name).touch()
    assert checkpoint.saves(tmp_path)[0].status == "unsupported"
    with pytest.raises(CheckpointError, match=f"{name} belongs to DeepSpeed's {kind} .*\\. Load"):
        checkpoint.verify(tmp_path)


@pytest.mark.parametrize("name", ["zero_pp_rank_0_" + MODEL, "bf16_" + SHARD.format(0)])
def test_the_files_of_two_saves_in_one_tag_are_refused(tmp_path, name):
    (write(tmp_path) / name).touch()
    with pytest.raises(CheckpointError, match="two saves have been mixed"):
        checkpoint.verify(tmp_path)


def test_shards_of_another_model_are_refused(tmp_path):
    write(tmp_path, param_shapes=[{"weight": torch.Size([3, 3])}])
    with pytest.raises(CheckpointError, match="group 0 that don't add up"):
        checkpoint.verify(tmp_path)


def test_latest_chooses_the_save_as_in_deepspeed(tmp_path):
    write(tmp_path, 9, "early", latest=False)
    with pytest.raises(CheckpointError, match=r"no file named latest .*: early"):
        checkpoint.newest(tmp_path)
    write(tmp_path, 3)
    home = write(tmp_path, 4, latest=False)
    assert checkpoint.newest(tmp_path).step == 3
    assert checkpoint.newest(tmp_path, "early").step == 9
    assert checkpoint.newest(home).step == 4


def test_a_run_goes_on_in_deepspeeds_folder_and_leaves_its_saves(ranks, tmp_path):
    top = tmp_path / "saves"
    write(top, 4)
    write(top, 3)
    theirs = theirs_in(top)

    def run(folder, steps):
        engine = start(checkpoint={"dir": str(folder), "every_steps": 1, "keep": 1})
        first = engine.global_steps
        train(engine, steps)
        engine.destroy()
        return first

    assert ranks(2, run, top, 1) == [3, 3]
    assert ranks(2, run, top, 2) == [4, 4]
    assert [save.step for save in checkpoint.saves(top)] == [6, 4, 3]
    assert theirs_in(top) == theirs
    copy = shutil.copytree(top, tmp_path / "copy", copy_function=shutil.copy)
    assert ranks(2, run, copy, 0) == [6, 6]
    write(top, 5)
    assert ranks(2, run, top, 0) == [5, 5]


def test_under_one_tag_the_later_save_wins(ranks, tmp_path):
    def save(latest=True):
        engine = start()
        engine.load_checkpoint(tmp_path, "last")
        train(engine, 1)
        engine.save_checkpoint(tmp_path, "last", save_latest=latest)

    def steps():
        return [checkpoint.newest(tmp_path, tag).step for tag in (None, "last")]

    write(tmp_path, 3, "last")
    theirs = theirs_in(tmp_path)
    for step in (4, 5):
        ranks(1, save)
        (tmp_path / "last" / MODEL).touch()
        assert steps() == [step, step]
    assert theirs_in(tmp_path) == theirs
    write(tmp_path, 2, "last")
    assert steps() == [2, 2]
    shutil.rmtree(next((tmp_path / "last").glob("save-*")))
    ranks(1, save, latest=False)
    assert steps() == [2, 3]


@pytest.mark.parametrize(
    ("kind", "options", "saved", "key"),
    [
        ("Lion", {"betas": (0.9, 0.99)}, ["exp_avg", "exp_avg_sq"], "exp_avg"),
        ("Adagrad", {"eps": 1e-10, "amsgrad": False}, ["exp_avg_sq"], "sum"),
    ],
)
def test_the_state_of_deepspeeds_cpu_optimizers_is_renamed(
    ranks, tmp_path, kind, options, saved, key
):
    write(tmp_path, options=options | {"lr": 0.5, "weight_decay": 0.0}, moments=saved)

    def load():
        engine = start(kind)
        engine.load_checkpoint(tmp_path)
        return mylib.utils.safe_get_full_optimizer_state(engine.module.bias, key).tolist()

    assert ranks(1, load) == [[18 + 2**-11, 20 + 2**-11]]


def test_another_optimizer_or_schedule_is_refused_and_other_options_are_named(ranks, tmp_path):
    write(tmp_path, options=ADAM | {"lr": 0.25}, lr_scheduler={"last_epoch": 3, "gamma": 0.5})
    write(tmp_path / "sgd", moments=[])

    def load():
        with pytest.raises(CheckpointError, match=r"saved \['exp_avg', 'exp_avg_sq'\], and "):
            start("Lion").load_checkpoint(tmp_path)
        with pytest.raises(CheckpointError, match=r"keeps \['gamma', 'last_epoch'\], not WarmupLR"):
            start(scheduler={"type": "WarmupLR"}).load_checkpoint(tmp_path)
        with pytest.raises(CheckpointError, match=r"saved \[\], and "):
            start().load_checkpoint(tmp_path / "sgd")
        engine = start()
        (_, state), said = messages(lambda: engine.load_checkpoint(tmp_path))
        assert state == {"lr_scheduler": {"last_epoch": 3, "gamma": 0.5}}
        assert "Its options replace this program's, where lr is 0.5, not 0.25" in said
        assert engine.get_lr() == [0.25]

    ranks(1, load)


def test_quantized_moments_are_not_taken_for_numbers(ranks, tmp_path):
    for path in write(tmp_path).glob("*optim*"):
        saved = torch.load(path, weights_only=True)
        state = saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]
        state["exp_avg"] = state["exp_avg"].byte()
        torch.save(saved, path)

    def load():
        engine = start()
        with pytest.raises(CheckpointError, match="exp_avg in a form of its own"):
            engine.load_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path, load_optimizer_states=False)
        return bias_of(engine)

    assert ranks(1, load) == [[9 + 2**-12, 10 + 2**-12]]


def test_a_momentum_that_the_schedule_has_moved_is_no_change(ranks, tmp_path):
    write(
        tmp_path, options=ADAM | {"betas": (0.83, 0.99)}, lr_scheduler={"last_batch_iteration": 2}
    )
    cycle = {"type": "OneCycle", "params": {"cycle_min_lr": 0.1, "cycle_max_lr": 0.5}}

    def load():
        engine = start(scheduler=cycle)
        return messages(lambda: engine.load_checkpoint(tmp_path))[1]

    assert ranks(1, load) == [f"Loaded step 3, which DeepSpeed saved in {tmp_path}/global_step3."]


def test_a_save_from_before_the_first_step_resets_the_optimizer(ranks, tmp_path):
    write(tmp_path, 0)

    def resume(steps_before):
        engine = start()
        train(engine, steps_before)
        engine.load_checkpoint(tmp_path)
        train(engine, 2)
        return bias_of(engine)

    assert ranks(1, resume, 3) == ranks(1, resume, 0) == [pytest.approx([5, 6], abs=1e-3)]


def test_the_command_lists_and_verifies_without_torch(tmp_path):
    write(tmp_path, 3)
    script = (
        "import argparse, sys; sys.modules['torch'] = None\n"
        f"import {command.__name__} as command\n"
        "for action in ('list', 'verify'):\n"
        "    command.run(argparse.Namespace(action=action, folder=sys.argv[1], tag=None))"
    )
    out = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    _, row, verdict = out.splitlines()
    assert row.split()[:3] == ["global_step3", "3", "2"]
    assert row.endswith("complete, latest, by DeepSpeed 0.20.3")
    assert verdict == "global_step3: ok"
