"""What a job keeps when it is restarted, perhaps on other machines: its global batch and its run.

A job is elastic if torchrun or the Spark backend may restart it. Such a job leaves a note beside
its saves, since it may be restarted before the first of them. A new run in that folder replaces
or removes the note.
"""

import json
import logging
import os
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mylib import events, tracking
from mylib.checkpoint import distributed, files, folder
from mylib.comm import Group
from mylib.config import Config, ResolvedConfig
from mylib.config.batches import Batch, split_batch
from mylib.config.fields import is_auto
from mylib.config.resolving import BATCH_KEYS
from mylib.processes import restart_count

_NOTE = ".elastic-job.json"
_THIS_START = uuid.uuid4().hex

_log = logging.getLogger("mylib")


@dataclass(frozen=True)
class _Note:
    job: str  # The same for all starts of a job.
    start: str  # Tells a restart from a second engine of the same program.
    given: list[int | None]
    global_batch: int
    mlflow_run: str | None


class Restart:
    """One start of a job that saves in `top`. Making one is a collective.

    Ask it for the batch sizes before the engine is made, and call `finish` once it is there.
    `has_save` says whether this start resumes from a save, and is read on rank 0.
    """

    def __init__(
        self, world: Group, config: Config, top: Path, given: Batch, *, has_save: bool
    ) -> None:
        self._world, self._path, self._given = world, top / _NOTE, given
        self._sequence_size = config.sequence_size()
        ours = [_is_elastic(config), restart_count() > 0]
        answers = distributed.gather_results(
            world,
            "the search for an earlier start",
            lambda: [*ours, *([has_save, self._read_note()] if world.rank == 0 else [])],
        )
        # Each of torchrun's agents counts its own restarts.
        self._is_elastic, is_restart = (any(each[i] for each in answers) for i in range(2))
        self._has_save, note = answers[0][2:]
        # A job may fail before it has replaced the note of an earlier one.
        is_ours = note and is_restart and note["job"] == _job_id()
        self._earlier = _Note(**note) if note and (self._has_save or is_ours) else None

    @classmethod
    def of(cls, world: Group, config: Config) -> "Restart | None":
        """None for an engine that has no `checkpoint.dir`."""
        block = config.checkpoint
        resumes = block.resume or os.environ.get("MYLIB_RESUME") == "1"
        if not block.dir or is_auto(block.dir):
            return None
        top, has_save = folder.as_path(block.dir), False
        with suppress(Exception):  # The engine reports a bad folder, on every rank.
            has_save = bool(resumes) and world.rank == 0 and folder.newest(top) is not None
        return cls(world, config, top, given_batch(config), has_save=has_save)

    def batch_sizes(self) -> dict[str, Any]:
        """The config's keys that must change, for the global batch to stay on these ranks."""
        given, earlier, ranks = self._given, self._earlier, self._world.size
        total = given.total if self._is_elastic or self._has_save else None
        if earlier is not None and Batch(*earlier.given) == given:
            total = earlier.global_batch
        # Sizes that contradict one another on any number of ranks are for the config to refuse.
        if not total or total % ((given.micro or 1) * (given.accumulation or 1)):
            return {}
        kept = split_batch(total, given, ranks, self._sequence_size)
        if given.leads_to(kept):
            return {}
        if self._world.rank == 0:
            _log.warning(
                "The global batch stays %d on %d rank(s), with a micro-batch of %d and %d of them "
                "in a step. A loop with a loader of its own must take these sizes from the engine.",
                *(total, ranks, kept.micro, kept.accumulation),
            )
        return dict(zip(BATCH_KEYS, kept, strict=True))

    def finish(self, config: ResolvedConfig) -> None:
        """Tells the tracker of a restart, and leaves the note for the next."""
        if self._world.rank > 0:
            return
        if not (self._is_elastic or self._earlier):
            with suppress(OSError):  # An earlier run's note would set this one's batch on a resume.
                self._path.unlink()
            return
        if self._is_elastic and self._earlier is not None and self._earlier.start != _THIS_START:
            # A save names its run itself.
            events.emit(events.Restarted(0, None if self._has_save else self._earlier.mlflow_run))
        batch = list(self._given), config.train_batch_size
        note = _Note(_job_id(), _THIS_START, *batch, tracking.run_id())
        draft = self._path.with_suffix(".new")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.unlink(missing_ok=True)
            files.write(draft, [json.dumps(asdict(note)).encode()])
            files.replace(self._path, draft)
        except OSError as error:
            _log.warning("A restart on other ranks may change the global batch: %s", error)

    def _read_note(self) -> dict[str, Any] | None:
        with suppress(OSError, TypeError, ValueError):
            return asdict(_Note(**json.loads(self._path.read_bytes())))
        return None


def given_batch(config: Config) -> Batch:
    return Batch(*(None if is_auto(size) else size for size in map(config.value, BATCH_KEYS)))


def _job_id() -> str:
    """The Spark backend's, or else torchrun's `--rdzv-id`. All ranks have the same."""
    return os.environ.get("MYLIB_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID", "")


def _is_elastic(config: Config) -> bool:
    if "MYLIB_RESTART_COUNT" in os.environ:  # The Spark backend sets it.
        return config.checkpoint.max_restarts not in (0, "auto")
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS") or 0) > 0
