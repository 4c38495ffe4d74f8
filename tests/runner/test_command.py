"""`mylib run`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mylib.cli import main
from tests.runner.jobs import eventually, is_gone

ROOT = Path(__file__).parents[2]
INTRODUCE = """
import json, os, sys
import beside
facts = {"argv": sys.argv[1:], "name": __name__, **os.environ}
with open(f"rank{os.environ['RANK']}.json", "w") as file:
    json.dump(facts, file)
print("to output")
"""
WAIT = f"""
import os, pathlib, signal, sys
sys.path.append({str(ROOT)!r})
from tests.runner import jobs

def save(*_):
    pathlib.Path(f"saved{{jobs.rank()}}").touch()
    sys.exit(0)

signal.signal(signal.SIGTERM, save)
pathlib.Path(f"pid{{jobs.rank()}}-{{os.getpid()}}").touch()
jobs.until_stopped()
"""


@pytest.fixture
def script(tmp_path):
    (folder := tmp_path / "my project").mkdir()
    (folder / "beside.py").touch()
    (folder / "train.py").write_text(INTRODUCE)
    return folder / "train.py"


def seen_by(rank):
    return json.loads(Path(f"rank{rank}.json").read_text())


def test_a_script_runs_as_under_deepspeeds_launcher(script, capfd):
    flags = ["--num_gpus=2", "--master_port", "29777"]
    assert main(["run", *flags, str(script), "--nproc", "5", "--deepspeed", "a b"]) == 0
    seen = seen_by(1)
    assert seen["argv"] == ["--local_rank=1", "--nproc", "5", "--deepspeed", "a b"]
    assert (seen["name"], seen["WORLD_SIZE"], seen["MASTER_PORT"]) == ("__main__", "2", "29777")
    shown = capfd.readouterr()
    assert (shown.out.count("to output"), shown.err) == (2, "")


def test_a_module_runs_on_the_chosen_devices_of_one_machine_of_two(script, monkeypatch):
    monkeypatch.chdir(script.parent)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    place = ["--num-nodes", "2", "--node_rank", "1", "--master_addr", "127.0.0.1"]
    chosen = ["--include", "other:1@localhost:0,2", "--no_local_rank"]
    assert main(["run", *place, *chosen, "--module", "train"]) == 0
    names = ("argv", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "MASTER_PORT")
    assert [seen_by(3)[name] for name in names] == [[], "1", "4", "4,6", "29500"]


def test_the_command_exits_with_the_failed_ranks_code(script, capfd):
    script.write_text(
        "import os, sys, time\nsys.exit(7) if int(os.getenv('RANK')) else time.sleep(600)"
    )
    assert main(["run", "--nproc", "2", str(script)]) == 7
    assert "mylib: Rank 1 failed: SystemExit: 7" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--hostfile", "hosts"], "on each machine"),
        (["--num_nodes", "2"], "needs --node_rank and --master_addr"),
        (["--node_rank", "1"], "from 0 to 0"),
        (["--master_port", "70000"], "from 1 to 65535"),
        (["--include", "elsewhere.invalid:0"], "doesn't name this machine"),
        (["--include", "localhost:a"], "like localhost:0,1"),
        (["--include", "localhost:0", "--num_gpus", "2"], "2 ranks were asked for"),
        (["--exclude", "localhost"], "leaves 0 devices"),
        (["missing.py"], "no script at missing.py"),
    ],
)
def test_mistakes_are_explained(script, capsys, flags, words):
    assert main(["run", *flags, str(script)]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_launcher_reaches_every_rank(script, tmp_path, sent):
    script.write_text(WAIT)
    command = [sys.executable, "-m", "mylib", "run", "--nproc", "2", script]
    with subprocess.Popen(command) as launcher:
        try:
            eventually(lambda: len(list(tmp_path.glob("pid*"))) == 2)
        finally:
            os.kill(launcher.pid, sent)
    assert launcher.returncode == -sent
    assert len(list(tmp_path.glob("saved*"))) == (2 if sent == signal.SIGTERM else 0)
    eventually(lambda: all(is_gone(int(p.name.split("-")[1])) for p in tmp_path.glob("pid*")))


def test_a_script_that_leaves_its_run_going_saves_before_it_exits():
    script = f"""
import sys
sys.path.append({str(ROOT)!r})
import mylib
from tests.runner import jobs
run = mylib.launch(jobs.until_stopped, ({{"checkpoint": {{"dir": "saves"}}}},), nproc=1, wait=False)
jobs.eventually(lambda: run.snapshot().step)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0
    assert "Last checkpoint: saves/" in done.stderr
