import io
import math
import sys
import tracemalloc

import pytest

from mylib import events
from mylib.display import RankView, Snapshot
from mylib.display.terminal import TerminalDisplay
from mylib.launcher import causes, progress
from mylib.launcher.progress import Log, Progress, Series


def test_a_series_over_a_million_steps_stays_small_and_true():
    series = Series()
    for step in range(1, 1_000_001):
        series.add(step, 2.0 * step)
    points = series.points()
    assert progress.POINTS / 2 <= len(points) <= progress.POINTS
    assert points[-1][0] == 1_000_000
    begin = 0
    for end, mean in points:
        assert mean == begin + 1 + end
        begin = end


def test_an_overflow_leaves_a_gap_only_where_no_value_was_finite():
    series = Series()
    for step in range(1, 8 * progress.POINTS + 1):
        series.add(step, math.inf if step % 5 == 0 or step <= 16 else 1.0)
    first, *others = (mean for _, mean in series.points())
    assert first == math.inf
    assert set(others) == {1.0}


def test_a_series_that_goes_back_forgets_what_came_after():
    series = Series()
    for step, value in [(1, 1.0), (2, 2.0), (3, 3.0), (2, 5.0)]:
        series.add(step, value)
    assert series.points() == ((1, 1.0), (2, 5.0))


@pytest.mark.thorough
def test_memory_is_flat_whatever_the_ranks_send():
    state = Progress(range(1))

    def feed(steps):
        for step in steps:
            state.record([events.Stepped(0, step, {"train/loss": math.nan, f"new/{step}": 1.0})])
            state.write(0, f"line {step}\n" if step % 2 else "\rno end of line")
            state.notify(f"notice {step}")
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = feed(range(1, 2048)), feed(range(2048, 8192))
    finally:
        tracemalloc.stop()
    assert late < early * 1.05


def test_a_log_reads_as_a_terminal_would_show_it():
    log = Log()
    for text in ["one\r", "\n\x1b[31mt", "wo\x1b[0m\n10%\r50%", "\r100%\n", "x" * 9000]:
        log.write(text)
    assert log.lines() == ("one", "two", "100%", "x" * 2000)


def test_time_left_follows_the_pace_since_the_resume(monkeypatch):
    state = Progress(range(2))
    state.record([events.Started(0, 2, {}, 1, "cpu", "shared", "avx2", 1000)])
    state.record([events.Resumed(0, 900, "saves/900", None)])
    for now, step in [(50.0, 901), (52.0, 905)]:
        monkeypatch.setattr(progress.time, "monotonic", lambda now=now: now)
        state.record([events.Stepped(0, step, {}, skipped=True)])
        state.record([events.Stepped(1, step, {}, skipped=True)])
    assert (state.snapshot().seconds_left, state.snapshot().skipped_steps) == (47.5, 2)


def test_a_stall_is_laid_on_the_rank_that_isnt_waiting_for_the_others():
    stacks = {0: 'File "/x/mylib/comm/shared.py"', 1: 'File "loader.py"'}
    assert causes.stalled(60, stacks).rank == 1


def test_a_failure_with_no_first_cause_shows_where_the_silent_ranks_are():
    effect = causes.Cause(0, "Rank 0 failed: timed out", "Traceback", is_secondary=True)
    message = str(causes.first([effect], {0: "exiting", 1: "in load_batch"}).error())
    assert message.endswith("Rank 1 is at:\nin load_batch")
    assert "exiting" not in message


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_a_bar_in_a_terminal_and_a_few_lines_in_a_log(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    display = TerminalDisplay()
    latest = {"train/loss": 2.5, "perf/tokens_per_second": 1234.5, "perf/samples_per_second": 1.0}
    display.update(Snapshot("running", 1, 100))  # Resumed, with no step of its own yet.
    assert not screen.getvalue()
    for step in range(1, 100):
        ranks = (RankView(0, stack="in load" if 50 < step < 60 else ""),)
        display.update(Snapshot("running", step, 100, 0, 0, step / 4, 3725, latest, ranks=ranks))
    display.close(Snapshot("finished", 100, 100, latest=latest, mlflow_run_id="ab", mlflow_url="u"))

    shown = screen.getvalue()
    assert "loss 2.5, 1,234 tokens/s, 1:02:05 left" in shown
    assert "step 100/100" in shown
    assert ("\r" in shown, shown.count("\n")) == ((True, 5) if is_terminal else (False, 8))
    assert shown.count("Rank 0 is at:\nin load") == 1
    assert shown.endswith("MLflow run ab: u\n")
