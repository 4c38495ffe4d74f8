"""`mylib demo`: fine-tunes a small language model on real text, and says how it went."""

import argparse
import statistics
import sys
import tempfile
from dataclasses import replace
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from mylib import environment, finetuning
from mylib.demo import text
from mylib.display import Snapshot
from mylib.display.snapshot import describe_mlflow_run
from mylib.display.terminal import TerminalDisplay
from mylib.errors import MylibError
from mylib.finetuning.results import as_table
from mylib.launcher import wait_in_foreground

_LONGEST_WINDOW, _SHORTEST_WINDOW = 128, 8
# For each token of a window. At about four characters a token, a short text gives five windows.
_CHARACTERS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=_positive, default=40, metavar="N", help="optimizer steps (default: 40)")
    add("--nproc", type=_positive, metavar="N", help="ranks (default: 2, or 1 with a single GPU)")
    add("--stage", type=int, choices=range(4), default=2, help="ZeRO stage (default: 2)")
    add("--model", default="distilbert/distilgpt2", metavar="NAME", help="default: %(default)s")
    add("--text", type=Path, metavar="FILE", help="default: Python's language reference")


def run(args: argparse.Namespace) -> int:
    corpus = text.read(args.text) if args.text else text.python_reference()
    for note in corpus.notes:
        print(note, file=sys.stderr)
    _prepare()
    nproc = args.nproc or (1 if environment.usable_gpus() == 1 else 2)
    recipe = _recipe(args, corpus, nproc)
    print(
        f"Fine-tuning {args.model} on {corpus.origin}: {args.steps} steps, ZeRO stage "
        f"{args.stage}, {nproc} rank{'s' * (nproc > 1)}.",
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="mylib-demo-") as output:
        data = [{"text": corpus.content}]
        job = finetuning.start(recipe, data, output, nproc=nproc, display=_Display())
        wait_in_foreground(job)
    if job.status == "stopped":
        return job.exit_code or 1
    print(_summary(finetuning.result_of(job), job.snapshot()))
    return 0


def _recipe(args: argparse.Namespace, corpus: text.Text, nproc: int) -> finetuning.Recipe:
    window = min(len(corpus.content) // _CHARACTERS, _LONGEST_WINDOW)
    if window < _SHORTEST_WINDOW:
        raise MylibError(
            f"{corpus.origin} has {len(corpus.content)} characters, and the demo needs at least "
            f"{_SHORTEST_WINDOW * _CHARACTERS}. Give a longer text."
        )
    return finetuning.Recipe.of(
        model=args.model,
        method="full",
        steps=args.steps,
        batch_size=2 * nproc,
        learning_rate=1e-4,
        max_length=window,
        held_out=0.02,
        samples=1,
        config={
            "zero_optimization": {"stage": args.stage},
            "mlflow": {"run_name": f"demo-{Path(args.model).name}"},
        },
    )


class _Display(TerminalDisplay):
    def close(self, snapshot: Snapshot) -> None:
        """Leaves out the MLflow line after a success, as the summary prints it."""
        summarised = snapshot.status == "finished"
        super().close(replace(snapshot, mlflow_run_id=None) if summarised else snapshot)


def _prepare() -> None:
    if find_spec("transformers") is None:
        raise MylibError(
            f"The demo needs transformers and MLflow. {environment.extra_advice('hf')} "
            f"Then run `{environment.pip_command('mlflow')}`."
        )
    if find_spec("torch") is None:
        print(
            "torch isn't installed, so mylib will install one that fits this machine.", flush=True
        )
        environment.bootstrap("auto", progress=lambda line: print(line, flush=True))
        invalidate_caches()


def _summary(tuned: finetuning.Tuned, snapshot: Snapshot) -> str:
    assert snapshot.started is not None
    rates = [rate for _, rate in snapshot.series["perf/tokens_per_second"]]
    [sample] = tuned.samples
    table = as_table(
        [
            ("Held-out loss", f"{tuned.loss_before:.3f} before, {tuned.loss_after:.3f} after"),
            ("Speed", f"{statistics.median(rates):,.0f} tokens/s on {snapshot.started.device}"),
            ("Kernels", snapshot.started.kernels),
            ("Transport", snapshot.started.transport),
            ("Sample", " ".join((sample.prompt + sample.answer).split())),
        ]
    )
    return f"\n{table}\n\n{describe_mlflow_run(snapshot) or 'There is no MLflow run.'}"


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word!r} isn't a whole number from 1")
    return int(word)
