"""`make check-gpu`: the selftest, the benchmarks and the engine's tests, in one report.

It is for a machine with a GPU and no network, so it installs nothing and needs only the standard
library. The report is written as the parts run, and so is there however this ends.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGES = CHECKOUT / "build/gpu-packages" / "{}.{}".format(*sys.version_info)
TREE = CHECKOUT / "build/check-gpu"

_GRACE_SECONDS = 4
_DESCRIBE = """
import sys, torch
print("Python", sys.version.split()[0], "with torch", torch.__version__)
if not torch.cuda.is_available():
    sys.exit("This torch sees no GPU. PYTHON=... chooses another; ARGS=--simulated rehearses.")
for index in range(torch.cuda.device_count()):
    card = torch.cuda.get_device_properties(index)
    print(f"GPU {index}: {card.name}, {card.total_memory / 2**30:.0f} GiB")
"""


@dataclass(frozen=True)
class Part:
    title: str
    words: list  # For Python.
    share: float  # Of the whole time, at most. What a part leaves goes to the last.
    variables: dict = field(default_factory=dict)


def parts_for(gpus, options):
    selftest = ["-m", "mylib", "selftest"]
    bandwidth, step = ["-m", "benchmarks.bandwidth"], ["-m", "benchmarks.step"]
    if options.simulated:
        bandwidth += ["--parameters", "1e5"]
        step += ["small-llama,128,bf16,1"]
    # Stages 2 and 3, and stage 2 with offload.
    step += ["--turns", "3", "--stages", "2", "3"]
    step += ["--only", r"^(mylib|FSDP2)(?!.*(3|resharded), offload)"]
    yield Part("The selftest, over NCCL", selftest, 0.25)
    # It would add half to a rehearsal, and tests/gpu has ranks that share the simulated GPU.
    if gpus == 1 and not options.simulated:
        sharing = {"MYLIB_TRANSPORT": "gloo"}
        yield Part("The selftest, two ranks over gloo", [*selftest, "--nproc", "2"], 0.25, sharing)
    yield Part("AdamW's bandwidth", bandwidth, 0.1)
    yield Part("A training step", step, 0.35)
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "pytest_timeout", "--tb=short"]
    isolated = {"MYLIB_TEST_DEVICE": "gpu", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    yield Part("The engine's tests", [*pytest, "--timeout=90", *options.tests], 1, isolated)


class Report:
    def __init__(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("w", buffering=1)

    def say(self, text):
        print(text, file=self._file)
        print(text, flush=True)


def run(part, python, seconds, report):
    """The verdict and the output. With its time up, or an interrupt, all that it started ends."""
    report.say(f"\n## {part.title}\n")
    path = [TREE, PACKAGES, *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | part.variables
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "PYTHONUNBUFFERED": "1"}
    variables |= {"HF_HUB_OFFLINE": "1", "MYLIB_TRACKING": "off"}
    process = subprocess.Popen(
        [*python, *part.words],
        cwd=TREE,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    lines = []

    def relay():
        for line in process.stdout:
            lines.append(line)
            report.say(f"    {line.rstrip()}")

    def send(number):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    relaying = threading.Thread(target=relay, daemon=True)
    relaying.start()
    try:
        verdict = "FAILED" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "CUT SHORT"
    finally:
        send(signal.SIGINT)  # pytest then lists the failures so far.
        relaying.join(_GRACE_SECONDS)
        send(signal.SIGKILL)
    return verdict, lines


def lay_out_tree():
    """A copy of the checkout with mylib as its wheel has it, as nothing can be installed."""
    inside = {name: f"mylib/{name}" for name in ("op_builder", "csrc", "profiles")}
    for name in ("mylib", "tests", "benchmarks", *inside):
        target = TREE / inside.get(name, name)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(CHECKOUT / name, target)
    shutil.copy(CHECKOUT / "pyproject.toml", TREE)


def main():
    parser = argparse.ArgumentParser(prog="make check-gpu ARGS=...", description=__doc__)
    parser.add_argument("--report", type=Path, default=CHECKOUT / "build/check-gpu.md")
    parser.add_argument("--minutes", type=float, default=9, help="for all of it (default: 9)")
    parser.add_argument("--simulated", action="store_true", help="rehearse on one simulated GPU")
    folders = ["tests/gpu", "tests/engine", "tests/activations", "tests/sequence"]
    parser.add_argument("--tests", nargs="+", default=folders, metavar="PATH")
    options = parser.parse_args()
    if not PACKAGES.is_dir():
        sys.exit(f"{PACKAGES} is missing. Run `make gpu-packages` with a network, and bring it.")
    total = 60 * options.minutes
    deadline = time.monotonic() + total - 2 * _GRACE_SECONDS
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    python = [sys.executable]
    if options.simulated:
        python += ["-m", "tests.simulated_gpu"]
        os.environ.setdefault("SIMULATED_GPUS", "1")
    report, verdicts = Report(options.report), {}
    report.say(f"# mylib on {'a simulated' if options.simulated else 'a'} GPU, {time.ctime()}")
    if options.simulated:
        report.say("\nThis is a rehearsal, so its speeds mean nothing.")

    def attempt(part):
        began = time.monotonic()
        verdicts[part.title] = "CUT SHORT"
        verdict, lines = run(part, python, min(part.share * total, deadline - began), report)
        verdicts[part.title] = f"{verdict} ({time.monotonic() - began:.0f} s)"
        return lines if verdict == "passed" else []

    with suppress(KeyboardInterrupt):
        lay_out_tree()
        described = attempt(Part("The machine", ["-c", _DESCRIBE], 0.2))
        gpus = sum(line.startswith("GPU ") for line in described)
        parts = list(parts_for(gpus, options)) if gpus else []
        verdicts |= {part.title: "NOT RUN" for part in parts}
        for part in parts:
            if time.monotonic() < deadline:
                attempt(part)
    report.say("\n## Summary\n")
    for title, verdict in verdicts.items():
        report.say(f"- {title}: {verdict}")
    print(f"\nThe report is {options.report}.")
    return not verdicts or not all(each.startswith("passed") for each in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
