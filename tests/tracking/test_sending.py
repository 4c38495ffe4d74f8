"""Events to journal to a real store, with the sender in this process. Needs no torch."""

import json
import math
import shutil
from pathlib import Path

import pytest

from mylib import events
from mylib.tracking.__main__ import main as send_waiting
from mylib.tracking.destination import MlflowContext
from mylib.tracking.journal import Journal, homes
from mylib.tracking.sender import Sender, follow
from mylib.tracking.thinning import Thinning
from mylib.tracking.tracker import Tracker


@pytest.fixture(autouse=True)
def no_sender_process(monkeypatch):
    monkeypatch.setattr(Tracker, "_start_sender", lambda *_: None)


def record(config, steps, *, resume=None, active_run=None, metrics=None, outcome="FINISHED"):
    """A whole job, left on disk. Returns what its checkpoints would have kept."""
    uri = active_run and config["mlflow"]["tracking_uri"]
    tracker = Tracker(MlflowContext(Path.cwd(), uri, active_run=active_run))
    tracker(events.Started(0, 2, config, 10, "cpu", "shared", "avx2", None))
    if resume:
        tracker(events.Resumed(0, steps[0] - 1, "saves/x", resume))
    for step in steps:
        for rank in (0, 1):
            tracker(events.Stepped(rank, step, metrics or {"train/loss": step + rank / 2}))
    tracker.end(outcome, "ValueError: bad batch" if outcome == "FAILED" else "")
    return tracker.reference


def waiting():
    return [Journal(header.parent) for header in homes()[0].glob("*/job.json")]


def history(client, run, name="train/loss"):
    return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))


def test_a_job_is_one_run_with_its_config_metrics_and_status(client, block, runs, tmp_path):
    named = block | {"run_name": "first", "tags": {"team": "a"}}
    config = {"mlflow": named, "zero_optimization": {"stage": 2, "units": ["Block"]}, "unset": None}
    record(config, range(1, 1201), outcome="FAILED")

    assert send_waiting([]) == 0

    [run] = runs()
    assert (run.info.run_name, run.info.status) == ("first", "FAILED")
    assert run.info.start_time <= run.info.end_time, "it was sent after it had ended"
    assert run.data.params == {
        "zero_optimization.stage": "2",
        "zero_optimization.units": '["Block"]',
    }
    assert history(client, run) == [(step, step) for step in range(1, 1201)]
    expected = {"team": "a", "mylib.kernels": "avx2", "mylib.failure": "ValueError: bad batch"}
    assert expected.items() <= run.data.tags.items()
    [saved] = (tmp_path / "artifacts").rglob("config.json")
    assert json.loads(saved.read_text()) == config
    assert not waiting()


def test_awkward_names_and_sizes_fit_mlflows_limits(block, runs):
    config = {f"key{i}": i for i in range(250)} | {"long": "x" * 9000, "n" * 400: 1, "a:b=c": 2}
    names = [
        "acc@1",
        "/rooted",
        "a//b",
        "../up",
        "..",
        "",
        "trailing/",
        "x" * 100 + "/" + "y" * 200,
    ]
    metrics = dict.fromkeys(names, 1.0) | {"nan": math.nan, "inf": math.inf}
    record(config | {"mlflow": block}, [1], metrics=metrics)

    assert send_waiting([]) == 0

    [run] = runs()
    assert len(run.data.params) == 253
    assert run.data.params["long"] == "x" * 497 + "..."
    assert {"acc_1", "_/rooted", "a/_/b", "_/up"} < run.data.metrics.keys()
    assert math.isnan(run.data.metrics["nan"])


def test_no_secret_reaches_the_disk_or_the_store(block, runs, tmp_path):
    secrets = {"comet": {"api_key": "hunter2"}, "checkpoint": {"dir": "s3://ann:hunter2@bucket"}}
    record(secrets | {"mlflow": block | {"tags": {"password": "hunter2"}}}, [1])

    def files_with_it():
        return [p for p in tmp_path.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]

    assert waiting()
    assert not files_with_it()
    assert send_waiting([]) == 0
    assert not files_with_it()
    assert "hunter2" not in str(runs()[0].data)


def test_an_address_whose_password_wasnt_kept_must_be_given_again(block, runs, uri, capsys):
    record({"mlflow": block | {"tracking_uri": "http://ann:hunter2@127.0.0.1:1"}}, [1])
    assert send_waiting([]) == 1
    assert "--tracking-uri" in capsys.readouterr().err
    assert send_waiting(["--tracking-uri", uri]) == 0
    assert len(runs()) == 1


@pytest.mark.parametrize("server_answered_before_the_save", [True, False])
def test_a_resumed_job_goes_on_in_the_same_run(
    client, block, runs, server_answered_before_the_save
):
    reference = record({"mlflow": block, "lr": 1}, [1, 2], outcome="KILLED")
    send_waiting([])
    if server_answered_before_the_save:
        reference = runs()[0].info.run_id
    record({"mlflow": block, "lr": 2}, [3, 4], resume=reference)

    assert send_waiting([]) == 0

    [run] = runs()
    assert history(client, run) == [(1, 1), (2, 2), (3, 3), (4, 4)]
    assert (run.data.params["lr"], run.data.tags["mylib.changed.lr"]) == ("1", "2")
    assert run.info.status == "FINISHED"


def test_a_resume_clears_the_failure_of_the_job_before(block, runs):
    reference = record({"mlflow": block}, [1], outcome="FAILED")
    send_waiting([])
    assert "mylib.failure" in runs()[0].data.tags
    record({"mlflow": block}, [2], resume=reference)
    send_waiting([])
    assert "mylib.failure" not in runs()[0].data.tags


def test_jobs_that_never_reached_the_store_are_sent_oldest_first(block, runs):
    reference = record({"mlflow": block}, [1], outcome="KILLED")
    for step in range(2, 6):
        record({"mlflow": block}, [step], resume=reference, outcome="KILLED")
    record({"mlflow": block}, [6], resume=reference)
    assert send_waiting([]) == 0
    assert [run.info.status for run in runs()] == ["FINISHED"]


def test_a_checkpoint_whose_run_is_gone_starts_a_new_one(block, runs):
    record({"mlflow": block}, [3], resume="0" * 32)
    assert send_waiting([]) == 0
    assert len(runs()) == 1


def test_the_users_open_run_gets_the_metrics_and_stays_open(client, block, runs):
    opened = client.create_run(client.get_experiment_by_name(block["experiment"]).experiment_id)
    record({"mlflow": block}, [2], resume="0" * 32, active_run=opened.info.run_id)
    assert send_waiting([]) == 0
    [run] = runs()
    assert history(client, run) == [(2, 2)]
    assert (run.info.status, run.data.tags["mylib.status"]) == ("RUNNING", "FINISHED")


@pytest.mark.parametrize("call", ["create_run", "log_batch", "log_artifacts", "set_terminated"])
def test_a_request_whose_answer_is_lost_does_no_harm(client, block, runs, monkeypatch, call):
    real = getattr(type(client), call)

    def lose_the_answer(*args, **kwargs):
        real(*args, **kwargs)
        raise ConnectionError("timed out")

    record({"mlflow": block, "lr": 1}, [1, 2])
    with monkeypatch.context() as flaky:
        flaky.setattr(type(client), call, lose_the_answer)
        assert send_waiting([]) == 1
    assert send_waiting([]) == 0

    [run] = runs()
    assert (history(client, run), run.info.status) == ([(1, 1), (2, 2)], "FINISHED")


def test_a_journal_cut_short_by_a_crash_is_sent_as_killed(client, block, runs):
    record({"mlflow": block}, [1, 2])
    [journal] = waiting()
    (journal.folder / "end.json").unlink()
    with (journal.folder / "records.jsonl").open("a") as file:
        file.write('{"time": 17')
    assert send_waiting([]) == 0
    assert (history(client, runs()[0]), runs()[0].info.status) == ([(1, 1), (2, 2)], "KILLED")


def test_format_1_can_be_sent_and_a_later_one_is_left_alone(client, block, runs, tmp_path, capsys):
    (folder := tmp_path / "old" / "job").joinpath("artifacts").mkdir(parents=True)
    to = {"uri": block["tracking_uri"], "experiment_name": block["experiment"]}
    (folder / "records.jsonl").write_text('{"time": 1, "step": 4, "metrics": {"train/loss": 2}}\n')
    (folder / "end.json").write_text('{"status": "FINISHED", "reason": "", "time": 2}')
    (folder / "job.json").write_text(json.dumps({"format": 2}))
    assert send_waiting([str(folder)]) == 1
    assert "its format is 2" in capsys.readouterr().err
    (folder / "job.json").write_text(json.dumps({"format": 1, "job": "abc", "to": to}))
    assert send_waiting([str(folder)]) == 0
    assert history(client, runs()[0]) == [(4, 2)]


def test_with_no_usable_store_the_message_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr("mylib.tracking.store.find_spec", lambda name: None)
    record({}, [1])
    assert send_waiting([]) == 1
    assert "pip install mlflow" in capsys.readouterr().err
    assert waiting()


def test_a_disk_that_refuses_the_journal_is_reported_and_nothing_raises(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr("mylib.tracking.journal.homes", lambda: [tmp_path / "file" / "unsent"])
    tracker = Tracker(MlflowContext(tmp_path))
    tracker(events.Started(0, 1, {}, 10, "cpu", "shared", "avx2", None))
    tracker(events.Stepped(0, 1, {"train/loss": 1.0}))
    tracker.end("FINISHED")
    assert "isn't tracked: can't write to disk" in tracker.notice


def test_a_plain_folder_serves_as_a_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "")  # So that it is restored.
    monkeypatch.delenv("MLFLOW_ALLOW_FILE_STORE")
    record({"mlflow": {"tracking_uri": "runs"}}, [1])
    assert send_waiting([]) == 0
    assert len(list(tmp_path.glob("runs/0/*/metrics/train/loss"))) == 1


def test_the_status_goes_before_the_artifacts(client, block, runs, monkeypatch):
    seen = []
    monkeypatch.setattr(
        type(client), "log_artifacts", lambda *_: seen.append(runs()[0].info.status)
    )
    record({"mlflow": block}, [1])
    assert send_waiting([]) == 0
    assert seen == ["FINISHED"]


@pytest.mark.parametrize("is_final", [True, False])
def test_a_refused_metric_costs_nothing_else(client, block, runs, monkeypatch, tmp_path, is_final):
    from mlflow.exceptions import MlflowException
    from mlflow.protos.databricks_pb2 import BAD_REQUEST, RESOURCE_EXHAUSTED

    real = type(client).log_batch

    def picky(self, run_id, metrics=(), **others):
        if any(metric.key == "odd" for metric in metrics):
            raise MlflowException("no", BAD_REQUEST if is_final else RESOURCE_EXHAUSTED)
        real(self, run_id, metrics, **others)

    monkeypatch.setattr(type(client), "log_batch", picky)
    record({"mlflow": block}, [1, 2], metrics={"odd": 5.0, "train/loss": 1.0})

    assert (send_waiting([]) == 0) == is_final

    [run] = runs()
    assert run.info.status == "FINISHED" and any(tmp_path.glob("artifacts/*/*/config.json"))
    if is_final:
        assert history(client, run) == [(1, 1), (2, 1)]
        [whole] = tmp_path.glob("artifacts/*/*/metrics/*.jsonl")
        assert whole.read_text().count('"odd": 5.0') == 2
    else:
        assert waiting(), "the server may take it later"


def test_thinning_keeps_early_steps_rare_metrics_and_a_bound(monkeypatch):
    monkeypatch.setattr("mylib.tracking.thinning.DENSE_POINTS", 700)
    thinning, sent = Thinning(), []
    for start in range(1, 30_000, 500):
        steps = range(start, start + 500)
        records = [{"step": step, "metrics": dict.fromkeys("abcdef", 1.0)} for step in steps]
        kept, thinning = thinning.apply([*records, {"step": steps[-1], "metrics": {"eval": 1.0}}])
        sent += [(name, record["step"]) for record in kept for name in record["metrics"]]
    assert [step for name, step in sent if name == "a"][:100] == list(range(1, 101))
    assert [step for name, step in sent if name == "eval"] == list(range(500, 30_001, 500))
    assert len(sent) < 700 * (1 + math.log(30_000 / 100))
    assert thinning.held["a"]["step"] == 30_000


def start_of_a_job(block, *first_events, steps):
    tracker = Tracker(MlflowContext(Path.cwd(), None))
    tracker(events.Started(0, 2, {"mlflow": block}, 10, "cpu", "shared", "avx2", None))
    for event in (
        *first_events,
        *(events.Stepped(0, step, {"train/loss": step}) for step in steps),
    ):
        tracker(event)
    return tracker


def test_a_restart_sends_what_a_lost_machine_had_not(client, block, runs):
    lost = start_of_a_job(block, steps=[1, 2])
    lost.unsent_metrics()
    [journal] = waiting()
    Sender(journal).send_records()
    for step in (3, 4):
        lost(events.Stepped(0, step, {"train/loss": step}))
    resumed = events.Resumed(0, 4, "saves/x", lost.reference, lost.unsent_metrics())
    assert [record["step"] for record in json.loads(resumed.unsent_metrics)] == [3, 4]
    lost.end("KILLED")
    shutil.rmtree(journal.folder)

    start_of_a_job(block, resumed, events.Restarted(0), steps=[5]).end("FINISHED")
    assert send_waiting([]) == 0
    [run] = runs()
    assert history(client, run) == [(step, step) for step in range(1, 6)]


def test_a_restart_before_any_save_finishes_the_first_start_and_doubles_no_point(
    client, block, runs
):
    first = start_of_a_job(block, steps=[1, 2])
    first.end("FAILED", "PeerError")
    [earlier] = waiting()
    start_of_a_job(block, events.Restarted(0, first.reference), steps=[1, 2, 3]).end("FINISHED")
    [journal] = [each for each in waiting() if each.folder != earlier.folder]

    follow(journal, block["tracking_uri"], lambda: False, lambda _: None)

    [run] = runs()
    assert (run.info.status, waiting()) == ("FINISHED", [])
    assert history(client, run) == [(1, 1), (2, 2), (3, 3)]
