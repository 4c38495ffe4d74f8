"""What a run found, as tables, as a verdict on each target, and as a plot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.step.workloads import HEADLINE

# Of how far the loss fell. The peers round differently in bf16; a wrong step misses by far more.
_LOSS_TOLERANCE = 0.05


@dataclass(frozen=True)
class Result:
    name: str
    family: str
    stage: int | None
    offload: bool
    seconds: float
    floor_seconds: float  # In the same turns.
    bytes_per_parameter: float
    first_loss: float
    loss: float

    @property
    def ratio(self) -> float:
        return self.seconds / self.floor_seconds


def rows(results: Sequence[Result]) -> list[str]:
    return [
        f"| {each.name} | {each.seconds:.3f} | {each.ratio:.2f} "
        f"| {each.bytes_per_parameter:.1f} | {each.loss:.3f} |"
        for each in results
    ]


def table(results: Sequence[Result]) -> str:
    head = "| | seconds a step | times the floor | bytes a parameter | loss |"
    return "\n".join([head, "|---|---:|---:|---:|---:|", *rows(results)])


def stray_losses(results: Sequence[Result]) -> list[str]:
    """Those that didn't train as the middle one did."""
    trained = sorted((each for each in results if each.stage is not None), key=lambda r: r.loss)
    middle = trained[len(trained) // 2]
    allowed = _LOSS_TOLERANCE * abs(middle.first_loss - middle.loss)
    return [each.name for each in trained if not abs(each.loss - middle.loss) <= allowed]


def verdicts(workload: str, results: Sequence[Result]) -> Iterator[str]:
    """Speeds are compared through the floor, as contenders may have run in separate heats."""
    headline = workload == str(HEADLINE)
    for ours in (each for each in results if each.family == "mylib"):
        if not (peers := _peers_of(ours, results)):
            continue
        fastest = min(peers, key=lambda each: each.ratio)
        leanest = min(peers, key=lambda each: each.bytes_per_parameter)
        gloo, sharded = "gloo" in ours.name, headline and ours.stage in (2, 3)
        default = next((each for each in peers if each.name == f"DeepSpeed {ours.stage}"), None)
        if headline and default and not gloo and not ours.offload:
            speed, slack = (2.5, 1.6) if ours.stage == 3 else (3.0, 1.35)
            yield _at_least(ours, f"speed of {default.name}", default.ratio / ours.ratio, speed)
            yield _at_most(ours, "time of the floor", ours.ratio, slack)
        if headline and default and "fewer bits" in ours.name:
            share = ours.bytes_per_parameter / default.bytes_per_parameter
            yield _at_most(ours, f"memory of {default.name}", share, 0.55)
        wanted = 1.3 if headline and gloo and ours.stage else 1.0
        yield _at_least(ours, f"speed of {fastest.name}", fastest.ratio / ours.ratio, wanted)
        share = ours.bytes_per_parameter / leanest.bytes_per_parameter
        yield _at_most(ours, f"memory of {leanest.name}", share, 0.8 if sharded else 1.0)


def gpu_verdicts(results: Sequence[Result]) -> Iterator[str]:
    for ours in (each for each in results if each.family == "mylib"):
        if not ours.offload:
            yield _at_most(ours, "time of the floor", ours.ratio, 1.05)
        for peer in _peers_of(ours, results):
            wanted = 2.0 if ours.offload and peer.family == "FSDP2" else 1.0
            yield _at_least(ours, f"speed of {peer.name}", peer.ratio / ours.ratio, wanted)


def _peers_of(ours: Result, results: Sequence[Result]) -> list[Result]:
    alike = (each for each in results if (each.stage, each.offload) == (ours.stage, ours.offload))
    return [each for each in alike if each.family != "mylib"]


def _at_least(ours: Result, what: str, found: float, target: float) -> str:
    mark = "met " if found >= target else "MISS"
    return f"{mark} {ours.name}: {found:.2f} times the {what} (at least {target})"


def _at_most(ours: Result, what: str, found: float, target: float) -> str:
    mark = "met " if found <= target else "MISS"
    return f"{mark} {ours.name}: {found:.2f} times the {what} (at most {target})"


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.9 + 0.27 * len(results)), layout="constrained")
    names = [each.name for each in results]
    colours = {"mylib": "#1769aa", "floor": "#3d3d3d"}
    columns = {
        "seconds a step": ([each.seconds for each in results], "%.2f"),
        "peak bytes a parameter, for each rank": ([r.bytes_per_parameter for r in results], "%.1f"),
    }
    for axes, (label, (values, form)) in zip(
        figure.subplots(1, 2, sharey=True), columns.items(), strict=True
    ):
        bars = axes.barh(names, values, color=[colours.get(r.family, "#b5bcc4") for r in results])
        axes.bar_label(bars, fmt=form, padding=3, fontsize=8)
        axes.set(xlabel=label, xlim=(0, 1.1 * max(values)), ylim=(len(names) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
