"""`finetune` and `preview`, in the caller's process, which reads the data and never loads torch."""

import gc
import os
import tempfile
from pathlib import Path
from typing import Any

from mylib import launcher
from mylib.collector import collector_paused
from mylib.errors import RunFailed
from mylib.finetuning.data import Rows, read
from mylib.finetuning.output import Output
from mylib.finetuning.recipe import Recipe
from mylib.finetuning.results import Preview, Tuned
from mylib.hf.versions import require
from mylib.launcher import Run
from mylib.launcher.starting import Count


def finetune(
    model: str | os.PathLike[str],
    data: Any,
    *,
    output: str | os.PathLike[str],
    method: str = "auto",
    epochs: float | None = None,
    steps: int | None = None,
    config: Any = None,
    nproc: Count = "auto",
    backend: str = "local",
    wait: bool = True,
    **options: Any,
) -> Run:
    """Tune a causal language model on `data`, and save it in the folder `output`.

    `data` is a file or a table of chats, prompts with completions, instructions or plain text.
    `method` is "full", "lora" or "qlora". `options` are the other fields of `Recipe`, such as
    `learning_rate`, `batch_size`, `columns` and `merge`. The same call resumes an unfinished run.
    The run's `result()` has the held-out loss before and after, and some sample answers.
    """
    recipe = Recipe.of(
        model=model, method=method, epochs=epochs, steps=steps, config=config, **options
    )
    notices = [] if wait else launcher.background_notices(backend, "run")
    display = launcher.choose_display()
    run = start(
        recipe, data, output, nproc=nproc, backend=backend, display=display, notices=notices
    )
    if wait:
        launcher.wait_in_foreground(run)
        if run.status != "stopped":
            print(result_of(run))
    return run


def start(recipe: Recipe, data: Any, output: str | os.PathLike[str], **launch_options: Any) -> Run:
    """Checks every row, and returns as the ranks start. It takes `launcher.start`'s options."""
    require("finetune", "transformers")
    destination = Output(output, recipe)
    scratch = destination.make_scratch()
    try:
        arguments = recipe, _read(recipe, data, scratch), destination, scratch
        return launcher.start(
            _train, arguments, on_end=lambda: destination.remove_scratch(scratch), **launch_options
        )
    except BaseException:
        destination.remove_scratch(scratch)
        raise


def preview(
    model: str | os.PathLike[str],
    data: Any,
    nproc: Count = "auto",
    output: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Preview:
    """What `finetune` would do on this machine with these arguments. It downloads no weights."""
    recipe, ranks = Recipe.of(model=model, **options), launcher.count_ranks(nproc)
    require("finetune", "transformers")
    with tempfile.TemporaryDirectory(prefix="mylib-preview-") as folder:
        scratch = Path(folder)
        destination = Output(output or scratch / "output", recipe)
        arguments = recipe, _read(recipe, data, scratch), destination, scratch, ranks
        run = launcher.start(_preview, arguments, nproc=1)
        launcher.wait_in_foreground(run, on_interrupt=run.kill)
        found: Preview = result_of(run)
        return found


def result_of(run: Run) -> Any:
    """mylib's own errors name their cause and fix, so a rank's traceback would only be noise."""
    try:
        return run.result()
    except RunFailed as failure:
        if (error := failure.error) is None:
            raise
        raise RunFailed(str(error), failure.rank, failure.traceback, error) from None


def _read(recipe: Recipe, data: Any, scratch: Path) -> Rows:
    return read(data, columns=recipe.columns, encoding=recipe.encoding, folder=scratch)


def _train(*arguments: Any) -> Tuned | None:
    with collector_paused():
        from mylib.finetuning.job import run  # Only the ranks import torch.

        gc.freeze()  # The process is ours alone, and would walk its imports again as it exits.
    return run(*arguments)


def _preview(*arguments: Any) -> Preview:
    from mylib.finetuning.job import preview

    return preview(*arguments)
