"""A power cut loses all that wasn't synced. It never loses a save that has returned."""

import shutil

import pytest
import safetensors.torch
import torch

from mylib import checkpoint
from mylib.checkpoint import writer
from tests.cases import first_are_quick
from tests.engine.harness import error_of
from tests.storage.disks import VolatileDisk, after_power_cut, contents
from tests.storage.jobs import JOB
from tests.storage.samples import loaded_step, save, state_at


@pytest.fixture
def root(tmp_path):
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk"


def rebooted(trees, tmp_path):
    seen = []
    for tree in trees:
        if tree not in seen:
            seen.append(tree)
            yield after_power_cut(tree, tmp_path / "rebooted")
            shutil.rmtree(tmp_path / "rebooted")


@pytest.mark.parametrize(
    ("background", "tag", "unsynced_bytes"),
    first_are_quick(2, [(False, None, 1 << 30), (True, "same", 1), (False, "same", 20_000)]),
)
def test_a_power_cut_at_any_moment(root, tmp_path, monkeypatch, background, tag, unsynced_bytes):
    monkeypatch.setattr(writer, "_UNSYNCED_BYTES", unsynced_bytes)
    save(root, 1, tag=tag)
    with VolatileDisk(root).watching() as disk:
        save(root, 2, ranks=2, tag=tag, keep=1, background=background)
        returned = disk.outcomes()

    steps = set()
    for top in rebooted((tree for moment in disk.moments for tree in moment), tmp_path):
        steps.add(loaded_step(top))
        assert "damaged" not in [each.status for each in checkpoint.saves(top)]
    assert steps == {1, 2}
    for top in rebooted(returned, tmp_path):
        assert loaded_step(top) == 2
        assert (top / "latest").read_text() == (tag or "global_step2")


def test_whichever_call_ends_a_save_leaves_it_on_the_disk_with_its_new_folders(ranks, root):
    def run():
        engine = JOB.advance(JOB.start(2), 1)
        calls = [
            lambda top: engine.save_checkpoint(top),
            lambda top: engine.save_checkpoint(top, wait="disk"),
            lambda top: engine.save_checkpoint(top, wait="yes"),
            lambda top: engine.save_checkpoint(top, wait=1),
            lambda top: engine.save_16bit_model(top),
            lambda top: engine.save_16bit_model(top, "model.safetensors"),
            lambda top: (engine.save_checkpoint(top, wait=False), engine.destroy()),
        ]
        for number, call in enumerate(calls):
            with VolatileDisk(root).watching() as disk:
                call(root / str(number) / "a" / "b")
                assert disk.outcomes() == [contents(root)] * 3
        assert len(list(root.rglob("manifest.json"))) == 5
        assert not list(root.rglob("flush"))

    ranks(1, run)


def test_ranks_must_agree_on_whether_to_wait(ranks, tmp_path):
    def run():
        engine = JOB.start(0)
        engine.save_checkpoint(tmp_path, wait=[True, "disk"][engine.group.rank])
        return error_of(lambda: engine.save_checkpoint(tmp_path, wait=engine.group.rank))

    for message in ranks(2, run):
        assert "same `wait`, but rank 0 gave False and rank 1 gave True" in message


def test_an_export_over_another_never_mixes_their_shards(root, tmp_path, monkeypatch):
    def replace(path, draft):
        real_replace(path, draft)
        disk.moments.append(disk.outcomes())

    real_replace = checkpoint.files.replace
    old, new = (save(tmp_path / "run", step).path for step in (1, 2))
    index = checkpoint.export(old, root, max_shard_bytes=1000).name
    with VolatileDisk(root).watching() as disk:
        monkeypatch.setattr(checkpoint.files, "replace", replace)
        checkpoint.export(new, root, max_shard_bytes=1000)
        assert disk.outcomes() == [contents(root)] * 3

    steps = set()
    for top in rebooted((tree for moment in disk.moments for tree in moment), tmp_path):
        if (top / index).exists():
            shards = [safetensors.torch.load_file(path) for path in top.glob("*.safetensors")]
            weights = {name: tensor for shard in shards for name, tensor in shard.items()}
            steps.add(step := int(weights["count"]))
            assert torch.equal(weights["big"], state_at(step)["weight", "big"])
    assert steps == {1, 2}
