"""Which engines share a run when there is no launcher."""

import json
import subprocess
import sys

import pytest

from mylib import events, tracking
from mylib.tracking import job
from mylib.tracking.journal import homes
from mylib.tracking.tracker import Tracker
from tests.runner import jobs

CONFIG = {"mlflow": {"enabled": True}}


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(Tracker, "_start_sender", lambda *_: None)
    monkeypatch.setattr(job, "_job", job._Job())
    monkeypatch.setattr(events, "_readers", [])
    monkeypatch.setattr(sys, "exit", sys.exit)  # `attach` wraps it.


def build(config=CONFIG):
    tracking.attach(config, model := object(), rank=0)
    jobs.begin(config)
    return model


def endings():
    return sorted(json.loads(p.read_text())["status"] for p in homes()[0].glob("*/end.json"))


def test_engines_built_together_share_a_run_that_the_last_one_ends():
    teacher, first_id = build(), tracking.run_id()
    student = build()
    jobs.step(1)
    tracking.flush(teacher)
    assert (tracking.run_id(), endings()) == (first_id, [])
    tracking.flush(student)
    assert (tracking.run_id(), endings()) == (None, ["FINISHED"])


def test_a_cell_that_is_run_again_gets_a_new_run():
    old, first_id = build(), tracking.run_id()
    jobs.step(1)
    new = build()
    tracking.flush(old)
    assert tracking.run_id() not in (None, first_id)
    with pytest.raises(ZeroDivisionError):
        try:
            jobs.step(0)
        finally:
            tracking.flush(new)
    assert endings() == ["FAILED", "FINISHED"]


def test_a_script_that_sigterm_stops_is_killed_and_not_finished(monkeypatch):
    monkeypatch.delattr("sys.last_value", raising=False)
    build()
    jobs.step(1)
    monkeypatch.setattr(events, "has_stopped", True)
    job._at_exit()
    assert endings() == ["KILLED"]


def test_nothing_is_tracked_unless_something_asks():
    tracking.flush(build({}))
    assert tracking.run_id() is None
    assert not homes()[0].exists()


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", "FAILED"),
        ("try: sys.exit('no data')\nfinally: print()", "FAILED"),
        ("sys.exit(0)", "FINISHED"),
        ("try: sys.exit(2)\nexcept SystemExit: pass", "FINISHED"),
    ],
)
def test_a_scripts_exit_code_decides_its_status(ending, status):
    script = f"""
import sys
from mylib import events, tracking
tracking.tracker.Tracker._start_sender = lambda *_: None
tracking.attach({CONFIG}, object(), rank=0)
events.emit(events.Started(0, 1, {CONFIG}, 10, "cpu", "none", "torch", None))
{ending}
"""
    done = subprocess.run([sys.executable, "-c", script])
    assert (done.returncode != 0, endings()) == (status == "FAILED", [status])
