"""A run's snapshot as HTML. The live dashboard and the saved summary share these parts."""

import time
from collections.abc import Sequence

from mylib.display import markup, units
from mylib.display.charts import Curve, chart
from mylib.display.markup import Markup, Tone, join, notice, pill, tag
from mylib.display.snapshot import Snapshot, describe_mlflow_run

_MAIN_CHARTS = {
    "train/loss": "Loss",
    "train/lr": "Learning rate",
    "train/grad_norm": "Gradient norm",
    "perf/samples_per_second": "Samples per second",
}
_SHOWN_ELSEWHERE = {"perf/step_seconds", "memory/peak_bytes", "train/loss_scale"}
_MAX_CHARTS = 12
_MAX_NOTICES = 5
_MAX_STACKS = 8
# Characters, shared by all ranks. Databricks cuts a cell's output at 50,000.
_SAVED_LOG = 8_000
_DETAIL = 6_000

_TONES: dict[str, Tone] = {
    "starting": "busy",
    "running": "busy",
    "training": "busy",
    "stopping": "warning",
    "stalled": "warning",
    "finished": "good",
    "stopped": "neutral",
    "failed": "bad",
    "interrupted": "neutral",
    "killed": "neutral",
}


def status(state: str) -> Markup:
    return pill(state.capitalize(), _TONES[state])


def headline(snapshot: Snapshot) -> str:
    """The run in one line of plain text."""
    parts = [f"{snapshot.status.capitalize()} at step {snapshot.step:,}"]
    if "train/loss" in snapshot.latest:
        parts.append(f"loss {units.number(snapshot.latest['train/loss'])}")
    parts.append(units.duration(snapshot.seconds))
    return " · ".join(parts)


def overview(snapshot: Snapshot) -> Markup:
    """Progress and the figures that go with it."""
    total, left, saved = snapshot.total_steps, snapshot.seconds_left, snapshot.saved
    tiles = {
        "Step": join([f"{snapshot.step:,}", tag("small", f" / {total:,}") if total else None]),
        "Elapsed": units.duration(snapshot.seconds),
    }
    if not snapshot.ended:
        tiles["Time left"] = tag("small", "unknown") if left is None else units.duration(left)
    tiles["Last checkpoint"] = (
        tag("span", f"step {saved.step:,}", title=saved.path) if saved else tag("small", "none")
    )
    if snapshot.skipped_steps:
        tiles["Skipped steps"] = f"{snapshot.skipped_steps:,}"
    if snapshot.restarts:
        tiles["Restarts"] = f"{snapshot.restarts:,}"
    cells = (tag("div", tag("dt", name), tag("dd", value)) for name, value in tiles.items())
    bar = _meter(snapshot.step / total, _TONES[snapshot.status]) if total else None
    return tag("div.stack", tag("dl.tiles", *cells), bar)


def facts(snapshot: Snapshot) -> Markup:
    """What runs, and where it is tracked."""
    parts = []
    if started := snapshot.started:
        parts = [
            f"ZeRO stage {started.config.get('zero_optimization', {}).get('stage', 0)}",
            f"{units.count(started.parameters)} parameters",
            f"{started.world_size} rank{'s' * (started.world_size > 1)}",
            f"{started.kernels} kernels",
        ]
    return tag("div.line", tag("span.muted", " · ".join(parts)), _mlflow(snapshot))


def alerts(snapshot: Snapshot) -> Markup:
    found = []
    if failure := snapshot.failure:
        cause = str(failure).replace(failure.traceback.strip(), "").strip()
        found.append(notice("bad", cause[:_DETAIL], failure.traceback[-_DETAIL:]))
    stalled = [rank for rank in snapshot.ranks if rank.stack][:_MAX_STACKS]
    found += [
        notice("warning", f"Rank {rank.rank} is waiting here:", rank.stack[-_DETAIL:])
        for rank in stalled
    ]
    if snapshot.straggling:
        found.append(notice("warning", snapshot.straggling.message))
    found += [notice("warning", text[:_DETAIL]) for text in snapshot.notices[-_MAX_NOTICES:]]
    return tag("div.stack", *found) if found else Markup()


def charts(snapshot: Snapshot, compared: Sequence[Curve] = ()) -> Markup:
    """The four main charts, then the user's own metrics. `compared` are other runs' losses."""
    own = [name for name in snapshot.series if name not in {*_MAIN_CHARTS, *_SHOWN_ELSEWHERE}]
    names = [*_MAIN_CHARTS, *own]
    drawn = (
        chart(
            _MAIN_CHARTS.get(name, name),
            snapshot.series.get(name, ()),
            snapshot.latest.get(name),
            colour=min(index, len(_MAIN_CHARTS)),
            others=compared if name == "train/loss" else (),
        )
        for index, name in enumerate(names[:_MAX_CHARTS])
    )
    hidden = len(names) - _MAX_CHARTS
    more = tag("p.muted", f"{hidden:,} more in run.metrics and in MLflow.") if hidden > 0 else None
    return tag("div.stack", tag("div.charts", *drawn), more)


def ranks(snapshot: Snapshot) -> Markup:
    slow = set(snapshot.straggling.slow if snapshot.straggling else ())
    rows = (
        (
            str(rank.rank),
            join([status(rank.state), pill("Slow", "warning") if rank.rank in slow else None]),
            rank.device,
            f"{rank.step:,}",
            units.size(rank.peak_bytes) if rank.peak_bytes else "",
        )
        for rank in snapshot.ranks
    )
    headings = ("Rank", "State", "Device", "Step", "Peak memory")
    return markup.table(headings, rows)


def telling_rank(snapshot: Snapshot) -> int:
    """The rank whose log to open: the one that failed, or else the first."""
    return (snapshot.failure and snapshot.failure.rank) or 0


def summary(snapshot: Snapshot, *, began: float | None = None) -> dict[str, str]:
    """A MIME bundle that needs no kernel, so it is still there when the notebook is reopened.

    With the time at which the run `began`, it is folded into one line, to go under a panel.
    """
    trained = bool(snapshot.series)
    body = tag(
        "div.stack",
        tag("div.line", status(snapshot.status), tag("div.grow", facts(snapshot))),
        alerts(snapshot),
        overview(snapshot) if trained else None,
        charts(snapshot) if trained else None,
        tag("details", tag("summary.muted", "Ranks"), tag("div.scroll", ranks(snapshot))),
        *_saved_logs(snapshot),
    )
    lines = [headline(snapshot)]
    if began is not None:
        title = f"Last run: {lines[0]} · started {units.moment(began)}"
        body = tag("details", tag("summary", title), body)
    if not snapshot.ended:
        lines.append(
            f"That was at {units.moment(time.time())}. Run the panel's cell to see how it went on."
        )
        body = join([body, tag("p.muted", lines[-1])])
    if snapshot.saved:
        lines.append(f"Checkpoint: {snapshot.saved.path}")
    if directions := describe_mlflow_run(snapshot):
        lines.append(directions)
    page = markup.page(body) if snapshot.ended else markup.page(body, "interim")
    return {"text/html": page, "text/plain": "\n".join(lines)}


def _saved_logs(snapshot: Snapshot) -> list[Markup]:
    with_output = [rank for rank in snapshot.ranks if rank.log]
    return [
        tag(
            "details",
            tag("summary.muted", f"Output of rank {rank.rank}"),
            markup.log(rank.log, _SAVED_LOG // len(with_output)),
            open="" if rank.rank == telling_rank(snapshot) else None,
        )
        for rank in with_output
    ]


def _mlflow(snapshot: Snapshot) -> Markup | None:
    url, command = snapshot.mlflow_url, snapshot.mlflow_hint
    if url and not command:
        return tag("span.end", markup.link("MLflow run ↗", url))
    if not snapshot.mlflow_run_id:
        return None
    steps = [tag("div.code", tag("pre", command or snapshot.mlflow_run_id))]
    if url:
        start = tag("p", "Start MLflow's viewer in a terminal on the notebook's machine:")
        steps = [start, *steps, tag("p", "Then ", markup.link("open this run ↗", url))]
    name = tag("summary.muted", f"MLflow run {snapshot.mlflow_run_id[:8]}")
    return tag("details.end", name, tag("div.stack", *steps))


def _meter(share: float, tone: Tone) -> Markup:
    return tag(
        f"div.meter.{tone}",
        tag("i", style=f"width:{min(share, 1):.1%}"),
        role="progressbar",
        aria_valuenow=round(min(share, 1) * 100),
    )
