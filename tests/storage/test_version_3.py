"""Saves by many ranks, each of which has an index of its own. Here a few ranks stand for them.

Every release must open `version_3/`, which `write_the_sample` made on three ranks. Never make it
again.
"""

import json
import math
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from mylib import checkpoint
from mylib.checkpoint import parts
from mylib.checkpoint.manifest import Damaged, Manifest, Slicing
from mylib.errors import CheckpointError
from tests.engine.harness import LANGUAGE, assert_same, error_of
from tests.storage import test_version_2

SAMPLE = Path(__file__).parent / "version_3"


def with_indexes():
    return mock.patch.object(parts, "MOST_RANKS_IN_ONE_LIST", 1)


def write_the_sample(folder):
    with with_indexes():
        test_version_2.write_the_sample(folder)


def manifest_in(folder):
    return json.loads((checkpoint.newest(folder).path / "manifest.json").read_text())


def read_by_hand(name):
    """As docs/checkpoint-format.md says, and with none of mylib's code."""
    save, manifest = checkpoint.newest(SAMPLE).path, manifest_in(SAMPLE)
    stored = manifest["contents"]["tensors"]["weight"][name]
    (offset, each), encoding, values = stored["slicing"], stored["encoding"], []
    size = 96 if encoding == "corrected" else 34
    while len(values) < math.prod(stored["shape"]):
        lines = (save / f"rank-{(offset + len(values)) // each}.index").read_text().splitlines()
        for _, length, file, at, _ in json.loads(lines[1])["pieces"]["weight"][name]:
            data = (save / file).read_bytes()[at:]
            blocks = (data[place * size :][:size] for place in range(-(-length // 32)))
            values += [v for b in blocks for v in test_version_2.decode_block(b, encoding)][:length]
    return torch.tensor(values).to(getattr(torch, stored["dtype"])).view(stored["shape"])


def test_the_samples_weights_are_whole():
    assert manifest_in(SAMPLE)["version"] == 3 and checkpoint.verify(SAMPLE).step == 3
    expected = {name: read_by_hand(name) for name in test_version_2.WEIGHTS}
    torch.testing.assert_close(checkpoint.read_state_dict(SAMPLE), expected, rtol=0, atol=0)
    frozen = expected["0.weight"].flatten()
    assert (frozen - torch.arange(len(frozen)).sin() / 8).abs().max() < 1e-3


@pytest.mark.parametrize(("stage", "wait"), [(0, True), (3, False)])
def test_a_save_between_micro_batches_resumes_on_other_ranks(ranks, tmp_path, stage, wait):
    job = LANGUAGE.but(accumulation=2, loss=lambda model, _, micro: LANGUAGE.loss(model, 0, micro))

    def take(engine, micro):
        engine.backward(job.loss(engine, 0, micro))
        engine.step()

    def save():
        engine = job.advance(job.start(stage), 1)
        take(engine, 2)
        with with_indexes():
            engine.save_checkpoint(tmp_path, wait=wait)
        engine.destroy()

    def resume():
        engine = job.start(3)
        engine.load_checkpoint(tmp_path)
        take(engine, 3)
        return job.advance(engine, 1, first=2).full_state_dict()

    ranks(3, save)
    manifest = manifest_in(tmp_path)
    assert (manifest["version"], len(manifest["parts"])) == (3, 3)
    assert not any(each["pieces"] for each in manifest["contents"]["tensors"]["weight"].values())
    assert_same(ranks(2, resume)[0], job.reference(1))


def test_a_rank_that_resumes_reads_only_its_own_index_and_rank_0s(ranks):
    def run():
        engine = test_version_2.start(stage=3, **test_version_2.COMPACT)
        with mock.patch.object(parts, "read_index", wraps=parts.read_index) as read:
            engine.load_checkpoint(SAMPLE)
        return {call.args[2] for call in read.call_args_list}

    assert ranks(3, run) == [{0}, {0, 1}, {0, 2}]


def test_damage_to_any_file_is_named(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    for path in checkpoint.newest(tmp_path).path.glob("rank-*"):
        whole = path.read_bytes()
        for damaged in (whole[:-1], whole + b" ", whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]):
            path.write_bytes(damaged)
            with pytest.raises(CheckpointError, match=path.name):
                checkpoint.verify(tmp_path)
        path.unlink()
        with pytest.raises(CheckpointError, match=f"{path.name} is missing"):
            checkpoint.read_state_dict(tmp_path)
        path.write_bytes(whole)


@pytest.mark.parametrize("slicing", [None, Slicing(0, 0), Slicing(0, 32), Slicing(0, 1 << 20)])
def test_a_slicing_that_the_indexes_dont_bear_out_is_damage(slicing):
    folder = checkpoint.newest(SAMPLE).path
    manifest = Manifest.decode((folder / "manifest.json").read_bytes())
    named = manifest.contents.tensors["weight"]
    named["0.weight"] = named["0.weight"].model_copy(update={"slicing": slicing})
    with pytest.raises(Damaged, match=r"0\.weight"):
        manifest.check()
        parts.read_index(folder, manifest, 0)


def test_an_index_that_rank_0_cant_see_fails_the_save_on_every_rank(ranks, tmp_path):
    def run():
        engine, write = LANGUAGE.start(3), parts.files.write

        def write_unless_an_index(path, chunks):
            return None if path.name == parts.index_file(1) else write(path, chunks)

        with with_indexes(), mock.patch.object(parts.files, "write", write_unless_an_index):
            return error_of(lambda: engine.save_checkpoint(tmp_path))

    for error in ranks(2, run):
        assert "rank-1.index" in error and "every machine shares" in error
    assert checkpoint.newest(tmp_path) is None
