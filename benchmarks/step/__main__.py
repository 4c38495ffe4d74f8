"""Times a training step in mylib, DeepSpeed, FSDP2 and DDP, and forward and backward alone.

As many contenders as fit in memory stay alive together and take turns, a step each, so that all
meet the same noise. The floor takes part in every such heat. On GPUs each has a heat to itself.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks.step import arguments, results
from benchmarks.step.arguments import STAGES
from benchmarks.step.contenders import FLOOR, Contender, line_up
from benchmarks.step.results import Result
from benchmarks.step.team import ContenderFailed, Team
from benchmarks.step.workloads import EVERY, GPU_HEADLINE, HEADLINE, OTHERS, Workload

_WARM_UP_STEPS = 2  # The peers allocate their optimizer's state in the first update.
_MOST_BYTES_PER_TRAINED_PARAMETER = 24
_SPARE_BYTES = 3 << 30  # For imports, and DeepSpeed's buckets, whose size isn't the model's.


def measure(
    workload: Workload, contenders: Sequence[Contender], ranks: int, turns: int
) -> list[Result]:
    floor, found = _warm(FLOOR, workload, ranks), []
    assert floor is not None
    for heat in _heats(floor, workload, contenders, ranks):
        for _ in range(turns):
            for team in (floor, *heat):
                team.step()
        finished = [_finish(team, floor, turns) for team in heat]
        # A workload can take half an hour, and may be cut short.
        print(f"{workload}, so far:", *results.rows(finished), sep="\n", file=sys.stderr)
        found += finished
    return [_finish(floor, floor, len(floor.steps) - _WARM_UP_STEPS), *found]


def _heats(
    floor: Team, workload: Workload, contenders: Sequence[Contender], ranks: int
) -> Iterator[list[Team]]:
    """A heat has one stage. It is run and closed before the next begins."""
    state_bytes = _MOST_BYTES_PER_TRAINED_PARAMETER * floor.steps[0].trained_parameters
    needed = ranks * (floor.peak_bytes + state_bytes)
    heat: list[Team] = []
    for contender in contenders:
        room = 0 if torch.cuda.is_available() else psutil.virtual_memory().available
        crowded = room < needed + _SPARE_BYTES
        if heat and (crowded or contender.stage != heat[0].contender.stage):
            yield heat
            heat = []
        if team := _warm(contender, workload, ranks):
            heat.append(team)
    if heat:
        yield heat


def _warm(contender: Contender, workload: Workload, ranks: int) -> Team | None:
    team = Team(contender, workload, ranks)
    try:
        for _ in range(_WARM_UP_STEPS):
            team.step(sample_memory=True)
    except ContenderFailed as error:
        team.close()
        too_large = "out of memory" in str(error)
        if contender.family == "floor" or (contender.family == "mylib" and not too_large):
            raise
        print(f"{contender.name} failed, and is left out:\n{error}", file=sys.stderr)
        return None
    return team


def _finish(team: Team, floor: Team, turns: int) -> Result:
    seconds, floor_seconds = (
        median(step.seconds for step in each.steps[-turns:]) for each in (team, floor)
    )
    team.step(sample_memory=True)  # A heap goes on growing for some steps after warm-up.
    team.close()
    contender, last = team.contender, team.steps[-1]
    return Result(
        name=contender.name,
        family=contender.family,
        stage=contender.stage,
        offload=contender.offload,
        seconds=seconds,
        floor_seconds=floor_seconds,
        bytes_per_parameter=team.peak_bytes / last.parameters,
        first_loss=team.steps[0].loss,
        loss=last.loss,
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        type=arguments.workload,
        metavar="MODEL,TOKENS,PRECISION,ACCUMULATION",
        help=f"as in {HEADLINE}; by default that and six others, or on GPUs {GPU_HEADLINE}",
    )
    parser.add_argument("--all", action="store_true", help="all 24 workloads")
    parser.add_argument("--stages", type=int, nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument(
        "--only",
        type=arguments.pattern,
        default="",
        help="a regular expression for contenders' names",
    )
    parser.add_argument("--ranks", type=arguments.count, default=torch.cuda.device_count() or 2)
    parser.add_argument(
        "--turns", type=arguments.count, default=5, help="timed steps for each contender"
    )
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()

    everyone = line_up(args.stages)
    contenders = [each for each in everyone if args.only.search(each.name)]
    if not contenders:
        parser.error(f"--only matches none of: {'; '.join(each.name for each in everyone)}")
    on_gpu = torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if on_gpu else "CPU"
    args.output.mkdir(parents=True, exist_ok=True)
    strays = []
    usual = [GPU_HEADLINE] if on_gpu else [HEADLINE, *OTHERS]
    for workload in args.workloads or (EVERY if args.all else usual):
        found = measure(workload, contenders, args.ranks, args.turns)
        title = f"{workload}: {args.ranks} ranks, {hardware}, torch {torch.__version__}"
        title += ", products through fp32" * workload.widens_products
        verdicts = results.gpu_verdicts(found) if on_gpu else results.verdicts(str(workload), found)
        lines = [title, "", results.table(found), "", *verdicts, ""]
        print("\n".join(lines), flush=True)
        (args.output / f"{workload}.json").write_text(json.dumps([asdict(r) for r in found]))
        if find_spec("matplotlib"):
            results.plot(found, title, args.output / f"{workload}.png")
        strays += [f"{name} on {workload}" for name in results.stray_losses(found)]
    if strays:
        print(f"These didn't reach the others' loss: {'; '.join(strays)}.", file=sys.stderr)
    return bool(strays)


if __name__ == "__main__":
    sys.exit(main())
