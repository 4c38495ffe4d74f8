"""Mistakes on the command line get a message and a failing code, and never a traceback."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from mylib.cli import main

HUGE = "9" * 400
PROFILE_READERS = ("bootstrap --dry-run", "sync --profile", "profile show", "build --profile")
BAD_FILES = ("missing.yaml", "folder.yaml", "binary.yaml", "deep.yaml", "~nobody9/a", "x" * 5000)
COMMANDS = [
    *(f"{command} {file}" for command in PROFILE_READERS for file in BAD_FILES),
    *(f"plan 7B --config {file}" for file in BAD_FILES),
    *(f"checkpoint {action} ~nobody9/saves" for action in ("list", "verify")),
    *(f"plan 7B --{flag} {HUGE}" for flag in ("memory", "disk", "sequence-length")),
    "",
    "plan 0",
    "plan 7B --ranks 0",
    "plan 7B --memory lots",
    "plan 7B --memory 80GB --ranks 8 --output train.py/config.json",
    "profile lock deep.yaml",
    "report --profile deep.yaml",
    "sync --profile cpu --venv train.py/venv",
    "demo --text folder.yaml",
    "demo --steps 0",
    "selftest --nproc many",
    "checkpoint export folder.yaml out",
    f"run --nproc {HUGE} train.py",
    f"run --include localhost:{'9' * 5000} train.py",
    f"run {'x' * 5000}",
    "run --stall_timeout nan train.py",
    "run --nproc 1 --module no.such",
    "run --nproc 1 folder.yaml",
    pytest.param("plan model", marks=pytest.mark.thorough),
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[:50])
def test_a_bad_command_line_is_explained(command, capfd):
    Path("train.py").touch()
    Path("folder.yaml").mkdir()
    Path("binary.yaml").write_bytes(bytes(range(256)))
    Path("deep.yaml").write_text("- " * 2000)
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "llama", "hidden_size": "wide"}')
    try:
        code = main(shlex.split(command))
    except SystemExit as request:
        code = request.code
    said = capfd.readouterr().err
    assert code in (1, 2)
    assert "mylib" in said
    assert "Traceback" not in said


def test_a_reader_that_closes_the_pipe_gets_no_traceback():
    command = [sys.executable, "-m", "mylib", "profile", "list"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
