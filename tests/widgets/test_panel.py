"""The panel's buttons, on real workers."""

import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import mylib
from mylib import environment
from mylib.environment import Host
from mylib.tracking.destination import MlflowContext
from tests.widgets.support import HOSTILE, SAVES, Page, html_in, text_in, wait_for


def train(config):
    """Trains until it is stopped or, once the file `enough` exists, for three more steps."""
    torch.manual_seed(0)
    engine, *_ = mylib.initialize(model=torch.nn.Linear(4, 1), config=config)
    first = engine.global_steps
    print(HOSTILE)
    while not (Path("enough").exists() and engine.global_steps == first + 3):
        engine.backward(engine(torch.ones(2, 4)).square().mean())
        engine.step()
    return first, engine.zero_optimization_stage()


def ended(panel):
    assert panel.run.wait(120)
    return panel.run.snapshot()


def test_start_save_stop_and_resume_at_another_stage(console):
    config = {"train_batch_size": 2, "optimizer": {"type": "Adam"}, "kernels": "torch"}
    panel = console(config, train)
    fields, board = panel.configure.form.fields, panel.dashboard
    fields["checkpoint.dir"].control.value = "saves"
    assert panel.resume.disabled and board.stop.disabled
    panel.start.click()
    first = panel.run
    panel.start.click()
    assert panel.run is first

    wait_for(lambda: not board.save.disabled or first.done)
    board.save.click()
    wait_for(lambda: first.snapshot().saved or first.done)
    assert not first.done
    assert "A run from an earlier panel" in text_in(*console(fn=print).sections)
    board.stop.click()
    stopped = ended(panel)
    assert (stopped.status, stopped.saved.step) == ("stopped", stopped.step)
    assert HOSTILE in text_in(board.logs)
    assert Page(html_in(*panel.sections)).is_inert
    assert panel.configure.memory.size.value == "5"

    for _ in range(3):
        panel.start.click()
    assert panel.run is first
    assert "saves holds checkpoints" in text_in(*panel.sections)

    Path("enough").touch()
    fields["zero_optimization.stage"].control.value = "3"
    panel.resume.click()
    assert panel.run.result(120) == (stopped.step, 3)
    assert text_in(board.status) == "Finished"


def test_starting_over_takes_its_own_button_and_an_edit_withdraws_it(console):
    for folder in ("saves", "other"):
        shutil.copytree(SAVES, folder)
    config = {"train_batch_size": 2, "checkpoint": {"dir": "saves", "keep": 1}}
    panel = console(config, lambda config: config["checkpoint"])
    panel.start.click()
    panel.configure.form.fields["checkpoint.dir"].control.value = "other"
    panel.starting_over.confirm.click()
    panel.start.click()
    panel.starting_over.cancel.click()
    panel.starting_over.confirm.click()
    assert panel.run is None

    panel.start.click()
    panel.starting_over.confirm.click()
    first = panel.run
    assert first.result(120) == {"dir": "other", "keep": 1, "resume": False}
    panel.starting_over.confirm.click()
    assert panel.run is first


def test_a_failure_shows_its_rank_and_traceback(console):
    def broken(config):
        raise ValueError("no <such> column")

    panel = console(fn=broken)
    panel.start.click()
    assert ended(panel).status == "failed"
    text = text_in(panel.dashboard.body)
    assert "rank 0" in text.lower()
    assert text.count('raise ValueError("no <such> column")') == 1
    assert not panel.start.disabled
    assert "fix the code and run its cell" in text_in(panel.guidance)


def test_a_function_that_cannot_be_sent_is_named(console):
    lock = threading.Lock()
    panel = console(fn=lambda config: lock)
    panel.start.click()
    assert "lock" in text_in(panel.message)
    assert panel.run is None and not panel.start.disabled


def test_the_panel_imports_no_torch():
    panels = "mylib.panel(print, model='7B'), mylib.panel(model='a/b', data='.')"
    code = f"import sys, mylib; {panels}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def choose(panel, profile):
    tab = panel.environment
    tab.profile.value = profile
    wait_for(lambda: text_in(tab.state) != "Checking")
    return tab


def test_a_profile_shows_its_plan_or_why_it_does_not_fit(console, monkeypatch):
    tab = choose(console(), "cpu")
    assert (text_in(tab.state), tab.bootstrap.disabled) == ("Fits", False)
    assert text_in(tab.plan)
    monkeypatch.setattr("mylib.widgets.frame.read_host", lambda: Host(python="3.13.0"))
    tab = choose(console(), "cu118")
    assert (text_in(tab.state), tab.bootstrap.disabled) == ("Doesn't fit", True)
    assert "this is 3.13.0" in text_in(tab.verdict)
    assert "doesn't fit" in tab.bootstrap.tooltip


@pytest.mark.parametrize("profile", ["rocm6-mi210", "databricks-15.4-cu121"])
def test_a_profile_for_another_machine_isnt_green_and_asks_first(console, monkeypatch, profile):
    calls = []

    def bootstrap(name, dry_run, **_):
        calls.append(dry_run)
        return environment.Report()

    monkeypatch.setattr(environment, "bootstrap", bootstrap)
    cpu = environment.Choice(environment.load_profile("cpu"), ())
    monkeypatch.setattr(environment, "choose", lambda host: cpu)
    monkeypatch.setattr("mylib.widgets.frame.read_host", lambda: Host(python="3.11.0"))
    tab = choose(console(), profile)
    assert text_in(tab.state) == "Not for this machine"
    assert "Choose cpu" in text_in(tab.verdict)
    tab.bootstrap.click()
    tab.bootstrap.click()
    assert calls == [True] and "isn't meant for this machine" in text_in(tab.replacing.widget)


def test_the_hf_box_reaches_the_plan_and_the_install_and_misfits_are_shown(console, monkeypatch):
    calls, misfit = [], "flash-attn was built for another torch"

    class Ready(environment.Report):
        verdict = "Ready"

        def __str__(self):
            return self.verdict

    def bootstrap(name, extras, dry_run, progress):
        calls.append((name, extras, dry_run))
        return Ready(cautions=(misfit,))

    monkeypatch.setattr(environment, "bootstrap", bootstrap)
    tab = choose(console(), "cpu")
    tab.hf.value = True
    wait_for(lambda: text_in(tab.state) == "Fits")
    assert misfit in text_in(tab.plan)
    tab.bootstrap.click()
    wait_for(lambda: text_in(tab.state) == "Ready")
    assert misfit in text_in(tab.outcome)
    assert calls == [("cpu", [], True), ("cpu", ["hf"], True), ("cpu", ["hf"], False)]


@pytest.mark.parametrize(
    ("error", "state"),
    [(mylib.RestartRequired("Restart <now>"), "Restart needed"), (OSError("<full>"), "Failed")],
)
def test_bootstrap_shows_its_progress_and_how_it_ended(console, monkeypatch, error, state):
    may_end = threading.Event()

    def bootstrap(profile, progress, **_):
        progress(f"Installing {profile}")
        may_end.wait(120)
        raise error

    monkeypatch.setattr(environment, "bootstrap", bootstrap)
    panel = console()
    tab = panel.environment
    tab.bootstrap.click()
    wait_for(lambda: text_in(tab.progress) == "Installing auto")
    panel.start.click()
    assert "Bootstrap is still at work" in text_in(panel.message)
    may_end.set()
    wait_for(lambda: text_in(tab.state) == state)
    assert text_in(tab.outcome) == str(error)


def test_on_colab_a_click_fetches_what_threads_could_not_send(console, monkeypatch):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    panel, sent = console(), []
    monkeypatch.setattr(panel.dashboard.status, "send_state", lambda: sent.append(True))
    refresh = panel.sections[1].children[-1]
    refresh.click()
    assert (refresh.description, sent) == ("Refresh", [True])


def test_on_databricks_the_idle_cluster_and_the_workspace_folder_are_named(
    console, monkeypatch, tmp_path
):
    monkeypatch.setattr("mylib.tracking.databricks.is_here", lambda: True)
    monkeypatch.setattr("mylib.tracking.databricks.WORKSPACE", tmp_path)
    monkeypatch.setattr(MlflowContext, "here", lambda: MlflowContext(tmp_path))
    panel = console({"train_batch_size": 2, "checkpoint": {"dir": "saves"}}, lambda config: None)
    folder = panel.configure.form.fields["checkpoint.dir"]
    assert "500 MB a file" in text_in(folder.message) and "/Volumes/" in text_in(folder.message)
    folder.control.value = "/Volumes/a/b/c"
    assert text_in(folder.message) == ""
    panel.start.click()
    ended(panel)
    assert "counts a cluster as idle" in text_in(panel.dashboard.body)
