import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from multiprocessing import AuthenticationError

import psutil
import pytest

import mylib
from mylib import events
from mylib.launcher import attempt, backends, start, wire
from tests.cases import first_are_quick
from tests.runner import jobs
from tests.runner.jobs import eventually, is_gone


def pids(run):
    return [rank.pid for rank in run.snapshot().ranks]


def failure_of(fn, *args, **options):
    with pytest.raises(mylib.RunFailed) as caught:
        mylib.launch(fn, args, **options)
    return caught.value


def test_ranks_get_torchruns_variables_and_rank_0_gives_the_result(monkeypatch, capsys):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def introduce(greeting):
        print(greeting, os.environ["RANK"], os.environ["LOCAL_RANK"], end="")
        jobs.count_to(3)
        return dict(os.environ)

    run = mylib.launch(introduce, ("hello",), nproc=2)

    seen = run.result()
    assert (seen["RANK"], seen["WORLD_SIZE"], seen["LOCAL_WORLD_SIZE"]) == ("0", "2", "2")
    assert seen["MASTER_ADDR"] == "127.0.0.1"
    assert int(seen["OMP_NUM_THREADS"]) == max(backends.usable_cores() // 2, 1)
    assert wire.CONTACT_VARIABLE not in seen
    assert run.metrics["train/loss"] == [(1, 1.0), (2, 0.5), (3, 1 / 3)]
    assert [(r.state, r.step, r.peak_bytes) for r in run.snapshot().ranks] == [
        ("finished", 3, 1000),
        ("finished", 3, 1001),
    ]
    assert (run.status, run.exit_code, run.mlflow_run_id) == ("finished", 0, None)
    shown = capsys.readouterr()
    assert sorted(shown.out.splitlines()) == ["[rank 1] hello 1 1", "hello 0 0"]
    assert "step 3/3, loss 0.3333" in shown.err


def test_a_function_may_set_torchs_module_level_options():
    import torch
    import torch._dynamo

    def configure():
        torch.backends.cudnn.benchmark = True
        torch._dynamo.config.verbose = True
        return torch.backends.cudnn.benchmark, torch._dynamo.config.verbose

    assert mylib.launch(configure, nproc=1).result() == (True, True)


def test_files_in_the_working_folder_dont_hide_the_standard_library(tmp_path):
    for name in ("queue", "select", "tarfile"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('hidden')")
    assert mylib.launch(jobs.count_to, (2,)).result() == 2


def test_tensors_travel_with_their_shared_storage_kept():
    import torch

    whole = torch.arange(3_000_000, dtype=torch.float32)  # Several chunks.
    run = mylib.launch(lambda a, b: {"a": a.add_(1), "b": b}, (whole[:-1], whole[1:]))
    result = run.result()
    assert torch.equal(result["a"], whole[1:])
    assert result["b"].data_ptr() == result["a"].data_ptr() + 4


@pytest.mark.slow
@pytest.mark.parametrize("size", first_are_quick(2, [3 * wire.CHUNK + 5, 2**32 + 5], in_ci=1))
def test_a_large_result_comes_back(size):
    def make():
        import torch

        big = torch.zeros(size, dtype=torch.uint8)
        big[-1] = 7
        return {"weights": big}

    result = mylib.launch(make).result()["weights"]
    assert (len(result), result[-2:].tolist()) == (size, [0, 7])


def test_a_failure_names_the_first_cause_and_leaves_no_process(tmp_path):
    def fail_on_rank_1():
        if jobs.rank() == 0:
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            (tmp_path / "pids").write_text(f"{os.getpid()} {child.pid}")
            (tmp_path / "ready").touch()
            time.sleep(600)
        eventually((tmp_path / "ready").exists)
        raise ValueError("bad batch")

    failure = failure_of(fail_on_rank_1, nproc=2)

    assert (failure.rank, failure.error) == (1, None)
    assert str(failure).startswith("Rank 1 failed: ValueError: bad batch")
    assert 'raise ValueError("bad batch")' in failure.traceback
    assert "worker.py" not in failure.traceback
    for pid in (tmp_path / "pids").read_text().split():
        eventually(functools.partial(is_gone, int(pid)))


def test_mylibs_own_error_comes_back_with_the_ranks_secrets_masked():
    def refuse():
        class BadRow(mylib.errors.DataError):
            pass

        os.environ["HF_TOKEN"] = "-".join(["only", "on", "this", "rank"])
        raise BadRow(f"Row 3: it holds {os.environ['HF_TOKEN']}")

    error = failure_of(refuse, nproc=1).error
    assert type(error) is mylib.errors.DataError
    assert str(error).startswith("Row 3: it holds ") and "this-rank" not in str(error)


def test_an_effect_that_is_reported_first_isnt_taken_for_the_cause(monkeypatch):
    monkeypatch.setattr(attempt, "_SEARCH_SECONDS", 200)

    def fail_in_turn():
        if jobs.rank() == 0:
            raise mylib.errors.PeerError("Lost contact with rank 1.")
        eventually(lambda: os.path.exists("go"))  # noqa: PTH110
        raise KeyError("labels")

    run = start(fail_in_turn, nproc=2)
    eventually(lambda: run.snapshot().ranks[0].state == "failed")
    open("go", "w").close()  # noqa: PTH123
    with pytest.raises(mylib.RunFailed, match="Rank 1 failed: KeyError: 'labels'"):
        run.result()
    assert [rank.state for rank in run.snapshot().ranks] == ["interrupted", "failed"]


@pytest.mark.parametrize(
    ("die", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["lack of memory", "last words"]),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), ["Segmentation fault", "in speak_and_die"]),
        (lambda: os._exit(0), ["exited with code 0 before"]),
        (lambda: sys.exit("no data"), ["SystemExit: no data"]),
    ],
)
def test_a_rank_that_dies_is_explained(die, words):
    def speak_and_die():
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print("last words")
        die()

    failure = failure_of(speak_and_die)
    assert failure.rank == 0
    assert all(word in str(failure) for word in words), failure


def test_a_stall_shows_stacks_until_the_run_moves_again(monkeypatch, tmp_path):
    monkeypatch.setattr(attempt, "SHOW_STALL_SECONDS", 0.5)

    def dawdle():
        jobs.begin()
        eventually((tmp_path / "go").exists)
        jobs.until_stopped()

    run = start(dawdle)
    eventually(lambda: "in dawdle" in run.snapshot().ranks[0].stack)
    assert run.snapshot().ranks[0].state == "stalled"
    (tmp_path / "go").touch()
    eventually(lambda: run.snapshot().ranks[0].state == "training")
    run.kill()
    assert run.wait(120)


def test_a_stall_past_the_timeout_fails_with_the_stack_of_a_rank_that_holds_the_gil():
    def spin():
        jobs.begin()
        return sum(range(10**15))

    failure = failure_of(spin, stall_timeout=3)
    assert failure.rank == 0
    assert "stalled" in str(failure)
    assert "return sum(range(10**15))" in failure.traceback


def test_save_goes_on_and_stop_ends_at_a_step():
    run = start(jobs.until_stopped)
    run.save()  # Before there is a worker to hear it.
    first = eventually(lambda: run.snapshot().saved)
    eventually(lambda: run.snapshot().step > first.step)
    with pytest.raises(TimeoutError):
        run.result(timeout=0)
    run.stop()
    with pytest.raises(mylib.RunFailed, match=r"stopped at step (\d+).*saves/\1\."):
        run.result()
    assert run.status == "stopped"


def test_a_stop_that_is_caught_is_still_a_stop_and_has_a_result():
    def train():
        try:
            jobs.until_stopped()
        except mylib.events.Stopped:
            return "weights"

    run = start(train)
    run.stop()
    assert (run.result(), run.result()) == ("weights", "weights")
    assert (run.status, run.exit_code) == ("stopped", 130)


def test_kill_ends_ranks_that_never_reach_a_step():
    run = start(time.sleep, (600,), nproc=2)
    eventually(lambda: all(pids(run)))
    run.stop()
    eventually(lambda: run.status == "stopping")
    run.kill()
    assert run.wait(120)
    assert [rank.state for rank in run.snapshot().ranks] == ["killed", "killed"]
    assert run.status == "stopped"
    assert all(map(is_gone, pids(run)))


def test_workers_end_when_their_supervisor_is_killed():
    run = start(jobs.until_stopped)
    eventually(lambda: run.snapshot().step and all(pids(run)))
    psutil.Process(pids(run)[0]).parent().kill()
    with pytest.raises(mylib.RunFailed, match="supervisor"):
        run.result()
    eventually(lambda: is_gone(pids(run)[0]))


def test_a_failed_run_restarts_from_its_save_as_often_as_allowed(tmp_path):
    def crash_twice(allowed, notes):
        jobs.begin({"checkpoint": {"max_restarts": allowed}})
        with notes.open("a") as file:
            print(os.environ.get("MYLIB_RESUME"), file=file)
        tries = notes.read_text().split()
        if len(tries) == 2:
            events.emit(events.Saved(0, 5, "saves/5"))
        if len(tries) < 3:
            raise OSError(f"try {len(tries)}")
        return tries

    run = mylib.launch(crash_twice, (2, tmp_path / "enough"))
    assert run.result() == ["None", "None", "1"]
    assert run.snapshot().restarts == 2
    assert "from the last checkpoint. Rank 0 failed: OSError: try 2" in run.snapshot().notices[-1]
    assert "try 2" in str(failure_of(crash_twice, 1, tmp_path / "too few"))


def test_a_rank_with_another_torch_is_named(tmp_path, monkeypatch):
    (other := tmp_path / "other" / "torch").mkdir(parents=True)
    (other / "__init__.py").write_text("__version__ = '2.2.2+cu121'")
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if os.environ.get('RANK') == '1':\n"
        f"    sys.path.insert(0, {str(other.parent)!r})\n"
        "    import torch\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    failure = failure_of(jobs.count_to, 1, nproc=2)
    assert failure.rank == 1
    assert "rank 1 on" in str(failure)
    assert "2.2.2+cu121" in str(failure)


class Holder:
    def __init__(self):
        self.parts = {"fine": 1, "handle": threading.Lock()}
        self.itself = self


def test_what_cant_be_pickled_is_named_before_any_worker_starts(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    rows = (row for row in range(3))

    def train():
        return next(rows)

    with pytest.raises(mylib.MylibError, match=r"train, which uses rows \(a generator\)"):
        start(train, nproc=1)
    with pytest.raises(mylib.MylibError, match=r"args\[1\].parts\['handle'\] \(a _thread.lock\)"):
        start(print, (0, Holder()), nproc=1)


def test_a_result_that_cant_be_pickled_is_named():
    failure = failure_of(lambda: {"padding": bytes(10_000_000), "lock": threading.Lock()})
    assert "result['lock'] (a _thread.lock) can't be sent back" in str(failure)


def test_a_module_that_launches_when_imported_doesnt_multiply(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text("import mylib\ndef f(): pass\nmylib.launch(f)\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "eager", module := type(sys)("eager"))
    exec("def f(): pass", vars(module))
    assert '`if __name__ == "__main__":`' in str(failure_of(module.f))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"fn": None}, "needs a function"),
        ({"args": {"lr": 1}}, r"args=\(x,\)"),
        ({"nproc": 0}, "nproc is 0"),
        ({"nproc": "2"}, "nproc is '2'"),
        ({"backend": "ray"}, '"local" or "spark"'),
        ({"stall_timeout": 0}, "above 0"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(mylib.MylibError, match=words):
        mylib.launch(**{"fn": print} | arguments)


def test_a_caller_without_the_key_is_turned_away(monkeypatch):
    contacts = []
    supervisors = backends.Local.supervisors
    monkeypatch.setattr(
        backends.Local, "supervisors", lambda s, c, r: contacts.append(c) or supervisors(s, c, r)
    )
    run = start(jobs.until_stopped)
    [contact] = eventually(lambda: contacts)
    assert contact.host == "127.0.0.1"
    with socket.create_connection((contact.host, contact.port)):  # One that says nothing.
        with pytest.raises(AuthenticationError):
            wire.Link.connect(wire.Contact(contact.host, contact.port, b"wrong"))
        run.stop()
        assert run.wait(120)
    assert run.status == "stopped"


def test_a_broken_display_doesnt_end_the_run(caplog):
    class Broken:
        def open(self, run):
            pass

        def update(self, snapshot):
            raise RuntimeError("no canvas")

    assert start(jobs.count_to, (2,), display=Broken()).result() == 2
    assert "no canvas" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_a_run_ends_as_its_last_unawaited_save_does(tmp_path, fails):
    from tests.runner import training
    from tests.storage import disks

    def save_and_return():
        if fails:
            disks.disturb("rank-1", disks.full)
        disks.disturb("rank-1", lambda _: time.sleep(0.5))
        engine, *_ = mylib.initialize(model=training.network(), config=training.CONFIG)
        engine.save_checkpoint(tmp_path, wait=False)

    if fails:
        failure = failure_of(save_and_return, nproc=2)
        assert failure.rank == 1
        assert "No space left on device" in str(failure)
    else:
        mylib.launch(save_and_return, nproc=2)
    assert (mylib.checkpoint.newest(tmp_path) is None) == fails


def test_all_background_work_is_awaited_though_each_part_fails(tmp_path):
    def fail(name):
        (tmp_path / name).touch()
        raise mylib.CheckpointError(name)

    def leave_two_and_raise():
        mylib.events.background_work.update([lambda: fail("a"), lambda: fail("b")])
        raise ValueError("a bug")

    assert "a bug" in str(failure_of(leave_two_and_raise, nproc=1))
    assert (tmp_path / "a").exists() and (tmp_path / "b").exists()


@pytest.mark.slow
@pytest.mark.parametrize("slow_rank", [0, 1])
def test_an_exception_does_not_cost_the_save_in_flight(tmp_path, slow_rank):
    from tests.runner import training
    from tests.storage import disks

    def save_and_raise():
        disks.disturb(f"rank-{slow_rank}", lambda _: time.sleep(5))
        engine, *_ = mylib.initialize(model=training.network(), config=training.CONFIG)
        engine.save_checkpoint(tmp_path, wait=False)
        if engine.group.rank != slow_rank:
            raise ValueError("a bug in evaluation")
        engine.full_state_dict()

    assert "a bug in evaluation" in str(failure_of(save_and_raise, nproc=2))
    assert mylib.checkpoint.verify(tmp_path).status == "complete"
