import json
import os
import random
import shutil
import tracemalloc
from contextlib import closing, suppress

import pytest
import xxhash

from mylib import CheckpointError, checkpoint
from mylib.checkpoint.distributed import open_verified
from mylib.checkpoint.manifest import VERSION
from mylib.checkpoint.reader import Reader
from tests.storage.samples import flip_bit, loaded_step, on_threads, save


@pytest.fixture
def newer(tmp_path):
    save(tmp_path, 1)
    return save(tmp_path, 2, ranks=2).path


def assert_refused_by_all(top, culprit):
    for outcome in on_threads(3, lambda peers: open_verified(peers, top, None, missing_ok=True)):
        with pytest.raises(CheckpointError, match=r"global_step1 \(step 1\)") as raised:
            outcome.result()
        assert str(culprit) in str(raised.value)


def test_any_flipped_bit_names_its_file_and_the_older_saves(tmp_path, newer):
    rng = random.Random(0)
    for path in sorted(newer.iterdir()):
        bits = path.stat().st_size * 8
        for position in (0, 70, bits - 1, *(rng.randrange(bits) for _ in range(12))):
            flip_bit(path, position)
            assert_refused_by_all(tmp_path, path)
            flip_bit(path, position)
    assert loaded_step(tmp_path) == 2


def test_so_does_a_file_that_is_cut_short_too_long_or_missing(tmp_path, newer):
    for path in sorted(newer.iterdir()):
        whole = path.read_bytes()
        for data in (whole[:-1], whole[:9], b"", whole + b" "):
            path.write_bytes(data)
            assert_refused_by_all(tmp_path, path)
        path.unlink()
        assert_refused_by_all(tmp_path, path)
        path.write_bytes(whole)
    assert loaded_step(tmp_path, "global_step1") == 1


def test_a_header_that_claims_an_exabyte_is_only_damage(tmp_path, newer):
    path = newer / "rank-0-0000.safetensors"
    path.write_bytes((1 << 60).to_bytes(8, "little") + path.read_bytes()[8:])
    assert_refused_by_all(tmp_path, path)


def test_a_manifest_of_a_terabyte_is_not_read(tmp_path, newer):
    os.truncate(newer / "manifest.json", 1 << 40)
    assert_refused_by_all(tmp_path, newer / "manifest.json")


def test_moving_a_damaged_save_away_makes_the_one_before_the_newest(tmp_path, newer):
    (newer / "manifest.json").write_text("{}")
    with pytest.raises(CheckpointError, match="Move save-000002 out of the folder"):
        checkpoint.newest(tmp_path)
    shutil.rmtree(newer)
    assert loaded_step(tmp_path) == 1


def seal(path, manifest):
    """Writes a manifest with a checksum that fits, as a faulty tool might."""
    fields = {key: value for key, value in manifest.items() if key != "checksum"}
    body = json.dumps(fields, separators=(",", ":"))[1:]
    path.write_text(f'{{"checksum":"{xxhash.xxh3_64_hexdigest(body.encode())}",{body}')


def test_a_later_version_asks_for_an_upgrade_and_is_never_swept(tmp_path, newer):
    seal(newer / "manifest.json", {"version": VERSION + 1, "anything": "else"})
    (newer / "incomplete").touch()
    with pytest.raises(CheckpointError, match=rf"format version {VERSION + 1}.*upgrade mylib"):
        checkpoint.newest(tmp_path)
    save(tmp_path, 3, keep=1)
    assert (newer / "manifest.json").exists()


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors"])
def test_a_manifest_can_not_point_outside_its_folder(newer, name):
    (newer / "rank-1-0000.safetensors").rename(newer.parent / "outside.safetensors")
    text = (newer / "manifest.json").read_text()
    text = text.replace("rank-1-0000.safetensors", name.format(newer.parent))
    seal(newer / "manifest.json", json.loads(text))
    with pytest.raises(CheckpointError, match=r"manifest\.json is invalid at"):
        checkpoint.verify(newer)


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


ODD = [None, True, -1, 0, 1, 3, 2**31, 2**40, 2**59, 2**64, 1e300, "", "float64", "../x", [], {}]
ODD += [
    [2**30, 2**20],
    [0, 2**59, 2**59],
    [1] * 100,
    [[0, 2**40, "rank-0-0000.safetensors", 0, ""]],
]


def mutate(manifest, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        every = list(places(manifest))
        node, key = rng.choice(every)
        action = rng.random()
        if action < 0.15:
            del node[key]
        elif action < 0.3 and type(node[key]) is int:
            node[key] += rng.choice([-1, 1, 4096])
        else:
            other, other_key = rng.choice(every)
            node[key] = json.loads(
                json.dumps(other[other_key] if action < 0.5 else rng.choice(ODD))
            )


def read_everything(path, output):
    with closing(Reader(checkpoint.newest(path))) as reader:
        for key, name, stored in reader.manifest.contents.each_tensor():
            assert stored.numel < 100_000, "about to allocate more than the files hold"
            reader.tensor(key, name)
        reader.value("client_state")
    checkpoint.verify(path)
    checkpoint.read_state_dict(path)
    checkpoint.export(path, output)


def test_fuzzed_manifests_load_or_raise_checkpoint_error(tmp_path, newer):
    original, rng, refused = (newer / "manifest.json").read_text(), random.Random(0), 0
    read_everything(newer, tmp_path / "export")
    tracemalloc.start()
    try:
        for _ in range(600):
            manifest = json.loads(original)
            mutate(manifest, rng)
            seal(newer / "manifest.json", manifest)
            refused += 1
            with suppress(CheckpointError):
                read_everything(newer, tmp_path / "export")
                refused -= 1
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert 450 < refused < 600


def test_a_size_that_adds_up_is_still_checked_against_the_disk(newer):
    manifest = json.loads((newer / "manifest.json").read_text())
    piece, count, name = 64 << 20, 20_000, "rank-0-0000.safetensors"
    pieces = [[i * piece, piece, name, 8 + i * piece, "0" * 16] for i in range(count)]
    manifest["contents"] = {
        "files": {
            name: {"nbytes": 8 + count * piece, "header_bytes": 8, "header_checksum": "0" * 16}
        },
        "tensors": {
            "weight": {"big": {"dtype": "uint8", "shape": [count * piece], "pieces": pieces}}
        },
    }
    seal(newer / "manifest.json", manifest)
    with pytest.raises(CheckpointError, match="bytes instead of 1,342,177,280,008"):
        checkpoint.read_state_dict(newer)
