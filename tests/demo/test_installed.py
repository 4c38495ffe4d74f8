"""The demo outside the checkout, in a new environment that has no torch."""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from uv import find_uv_bin

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]
UV = find_uv_bin()


def run(*command, cwd, status=0, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that nothing is built inside the checkout."""
    copy = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Copy"]):
        run("git", *author, *words, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def home(repository, tmp_path_factory):
    """An environment in which the wheel has been installed, with its demo extra."""
    folder = tmp_path_factory.mktemp("installed")
    home = folder / "my environment"
    run(UV, "build", "--wheel", "--out-dir", folder / "dist", repository, cwd=folder)
    [wheel] = (folder / "dist").glob("*.whl")
    run(UV, "venv", "--python", sys.executable, home, cwd=folder)
    run(UV, "pip", "install", "--python", home, f"mylib[demo] @ {wheel.as_uri()}", cwd=folder)
    assert not list(home.glob("lib/*/site-packages/torch"))
    return home


def installed_files(site):
    """Each one's path, and its hash and size."""
    [record] = site.glob("mylib-*.dist-info/RECORD")
    files = dict(line.split(",", 1) for line in record.read_text().splitlines())
    top = {path.partition("/")[0] for path in files}
    assert top == {"mylib", record.parent.name, ".."}  # The last is the command.
    chosen = ("/METADATA", "/entry_points.txt")
    return {k: v for k, v in files.items() if k.startswith("mylib/") or k.endswith(chosen)}


def test_a_git_url_installs_the_same_files_as_the_wheel(repository, home, tmp_path):
    other, address = tmp_path / "other", f"mylib @ git+{repository.as_uri()}"
    run(UV, "venv", "--python", sys.executable, other, cwd=tmp_path)
    run(UV, "pip", "install", "--python", other, "--no-deps", address, cwd=tmp_path)
    [ours], [theirs] = (each.glob("lib/*/site-packages") for each in (home, other))
    assert "mylib/__init__.py" in installed_files(ours)
    assert installed_files(theirs) == installed_files(ours)


@pytest.mark.parametrize("text", ["default", pytest.param("own", marks=pytest.mark.exhaustive)])
def test_the_demo_sets_itself_up_and_learns(home, tmp_path, text):
    """Whichever case runs first has to install torch and build the kernels."""
    (tmp_path / "book.txt").write_text("The cat sat on the mat.\n" * 60, encoding="utf-16")
    flags = ["--stage", "3", "--text", "book.txt"] if text == "own" else []
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("MYLIB_", "PYTHON"))}
    variables["MYLIB_CACHE"] = str(home.with_name("cache"))
    variables["XDG_STATE_HOME"] = str(tmp_path / "state")
    demo = (home / "bin" / "mylib", "demo", "--steps", "3")
    done = run(*demo, *flags, cwd=tmp_path, env=variables)

    before, after = re.search(r"Held-out loss: (\S+) before, (\S+) after", done.stdout).groups()
    assert float(after) < float(before)
    assert re.search(r"step 3/3, loss \S+, \S+ tokens/s", done.stderr)
    assert re.search(r"Kernels: +(avx512|avx2|neon|scalar|cuda|rocm)", done.stdout)
    assert re.search(r"Transport: +\w+.*\nSample: +\S+", done.stdout)
    assert (
        f"{home}/bin/mlflow' ui --backend-store-uri sqlite:///{tmp_path}/mlflow.db" in done.stdout
    )
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        [(run_id, status)] = store.execute("select run_uuid, status from runs")
    assert (run_id in done.stdout, status) == (True, "FINISHED")

    if text == "own":
        (tmp_path / "book.txt").write_text("Too short.")
        refused = run(*demo, *flags, cwd=tmp_path, env=variables, status=1)
        assert refused.stderr.endswith("the demo needs at least 160. Give a longer text.\n")
        assert "Traceback" not in refused.stderr
