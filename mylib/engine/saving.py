"""When an engine is saved and loaded: on request, on a schedule, on SIGTERM and at its start."""

import logging
import os
import time
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import psutil

from mylib import events
from mylib.checkpoint import flushing, folder, together
from mylib.checkpoint.exporting import write_state_dict
from mylib.checkpoint.folder import Folder, Save
from mylib.checkpoint.together import Until
from mylib.config.memory import Machine
from mylib.engine import snapshot
from mylib.engine.preemption import watch
from mylib.engine.restoring import Restoration, Wanted
from mylib.errors import CheckpointError
from mylib.events import Request

if TYPE_CHECKING:
    from mylib.engine.engine import Engine

_log = logging.getLogger("mylib")


class Saver:
    """Every rank calls each method at the same point, except `close`."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._config = engine.config.checkpoint
        self._unsettled: together.Saving | None = None
        self._flushes: list[flushing.Flush] = []  # On rank 0.
        self._saved_at = self._stepped_at = time.monotonic()

    def start(self) -> None:
        if self._config.dir is None:
            return
        together.check_writable(self._engine.group, self._config.dir)
        # `launch` sets the variable when it restarts a run that has saved.
        if self._config.resume or os.environ.get("MYLIB_RESUME") == "1":
            self.load(missing_ok=True)
        elif self._engine.group.rank == 0 and folder.saves(self._config.dir):
            _log.warning(
                "%s holds saves of an earlier run, which this run's may replace. Set "
                "checkpoint.resume to go on from them, or checkpoint.dir to keep them.",
                self._config.dir,
            )
        self._saved_at = self._stepped_at = time.monotonic()
        watch.add(self)

    def due(self) -> Request:
        """What this rank wants at the end of the step that is about to be taken."""
        config = self._config
        # The next save starts by settling the last one, which tells every rank of its failure.
        failed = any(each is not None and each.failed for each in (self._unsettled, *self._flushes))
        if config.dir is None:
            return Request.SAVE if failed else Request.NONE
        now = time.monotonic()
        watch.step_seconds, self._stepped_at = now - self._stepped_at, now
        by_steps = config.every_steps and (self._engine.global_steps + 1) % config.every_steps == 0
        by_time = config.every_minutes and now - self._saved_at >= 60 * config.every_minutes
        return watch.request(self) | (Request.SAVE if failed or by_steps or by_time else 0)

    def after_step(self, requests: Request, save: Callable[[], None] | None = None) -> None:
        """`requests` are those of all ranks. A stop saves too, where there is a folder for it.

        A trainer that keeps checkpoints of its own gives the function that makes one.
        """
        stops = Request.STOP in requests
        if stops and (save is not None or self._config.dir is not None):
            # An earlier failure, which was logged, must not cost the run its last save.
            for earlier in (self.settle, self._check_flushes):
                with watch.holding_back(), suppress(CheckpointError):
                    earlier()
        if save is not None:
            with watch.holding_back():
                save()
                self._check_flushes(wait=stops)
            self._saved_at = time.monotonic()
        elif self._config.dir is not None:
            in_background = self._config.background and not stops
            self._save(self._config.dir, until=Until.COPIED if in_background else Until.ON_DISK)
        else:
            self.settle()
            self._check_flushes()
            if not stops and self._engine.group.rank == 0:
                _log.warning("Nothing was saved, as the config has no checkpoint.dir.")
        events.has_stopped |= stops
        if stops and watch.signalled:
            watch.terminate()

    def save(
        self,
        save_dir: Folder | None = None,
        tag: str | int | None = None,
        client_state: Any = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        wait: bool | Literal["disk"] = True,
    ) -> Path:
        top, until = self._folder(save_dir, "save_checkpoint"), _until(wait)
        if self._engine.state.gradients.used.any():
            warnings.warn(
                "A checkpoint holds no gradients, so a run resumed from this one misses the "
                "micro-batches since the last optimizer step. Save after the step() that updates.",
                stacklevel=3,
            )
        return self._save(
            top, tag, client_state, save_latest, exclude_frozen_parameters, until=until
        )

    def load(
        self,
        load_dir: Folder | None = None,
        tag: str | int | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        *,
        missing_ok: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Nothing changes until every rank has found that the save is whole and fits."""
        engine, group = self._engine, self._engine.group
        top = self._folder(load_dir, "load_checkpoint")
        self.settle()
        reader = together.open_verified(group, top, tag, missing_ok)
        if reader is None:
            return None, None
        wanted = Wanted(
            strict=load_module_strict,
            optimizer=load_optimizer_states and not load_module_only,
            schedule=load_lr_scheduler_states and not load_module_only,
            progress=not load_module_only,
        )
        with closing(reader):
            restoration = together.agree(
                group, "the matching of a checkpoint", lambda: Restoration(engine, reader, wanted)
            )
            restoration.apply()
        path = str(reader.save.path)
        if wanted.progress:
            run_id = reader.manifest.summary.mlflow_run_id
            events.emit(events.Resumed(group.rank, engine.global_steps, path, run_id))
        if group.rank == 0:
            _log.info("Loaded step %d from %s.", reader.save.step, path)
        return path, restoration.client_state

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> Path:
        engine = self._engine
        path = together.agree(
            engine.group, "save_16bit_model", lambda: folder.as_path(save_dir) / save_filename
        )
        weights = snapshot.compute_state_dict(engine.state, exclude_frozen_parameters)
        together.agree(
            engine.group,
            "the end of save_16bit_model",
            lambda: None if weights is None else write_state_dict(path, weights),
        )
        return path

    def settle(self) -> None:
        """Waits for the background save, if there is one, and raises its error on every rank."""
        saving, self._unsettled = self._unsettled, None
        if saving is not None:
            saving.settle()

    def close(self) -> None:
        saving, self._unsettled = self._unsettled, None
        try:
            if saving is not None:
                saving.settle_alone()
            self._end_flushes(wait=True)
        finally:
            watch.remove(self)

    def _save(
        self,
        top: Folder,
        tag: str | int | None = None,
        client_state: Any = None,
        latest: bool = True,
        exclude_frozen: bool = False,
        *,
        until: Until,
    ) -> Path:
        engine, step = self._engine, self._engine.global_steps
        is_ours = self._config.dir is not None and _same_folder(top, self._config.dir)

        def announce(save: Save) -> None:
            events.emit(events.Saved(0, step, str(save.path)))

        with watch.holding_back():
            self.settle()
            taken = snapshot.take(engine, client_state, latest, exclude_frozen)
            self._check_flushes()
            saving = together.Saving(
                engine.group,
                top,
                folder.step_tag(step) if tag is None else tag,
                keep=self._config.keep if is_ours or self._config.dir is None else None,
                until=until,
                on_commit=announce,
            )
            memory = self._spare_memory() if until is Until.COPIED else 0
            saving.write(taken.fill, taken.summary, taken.file_bytes, memory)
            if until is Until.COPIED:
                self._unsettled = saving
            else:
                saving.settle()
            if saving.flush is not None:
                self._flushes.append(saving.flush)
                events.loose_ends.add(saving.flush.wait)
        if is_ours and latest:
            self._saved_at = time.monotonic()
        return saving.save.path

    def _check_flushes(self, wait: bool = False) -> None:
        together.share(self._engine.group, "the flush of a save", lambda: self._end_flushes(wait))

    def _end_flushes(self, wait: bool) -> None:
        for flush in list(self._flushes):
            if wait or flush.ended or len(self._flushes) >= flushing.MOST_AT_ONCE:
                self._flushes.remove(flush)
                events.loose_ends.discard(flush.wait)
                flush.wait()

    def _folder(self, given: Folder | None, call: str) -> Folder:
        if (chosen := self._config.dir if given is None else given) is None:
            raise CheckpointError(f"Give {call} a folder, or set checkpoint.dir in the config.")
        return chosen

    def _spare_memory(self) -> int:
        """How far a background save may run ahead of the disk. Beyond that, training waits."""
        zero = self._engine.config.zero_optimization
        if "nvme" in (zero.offload_optimizer.device, zero.offload_param.device):
            return 0
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or self._engine.group.size)
        # psutil sees the machine's free memory, but not a container's limit.
        within_limit = Machine.here(neighbours).host - psutil.Process().memory_info().rss
        return int(max(0, min(psutil.virtual_memory().available // neighbours, within_limit)) // 2)


def _until(wait: bool | str) -> Until:
    if isinstance(wait, str) and wait != "disk":
        raise CheckpointError(f"wait must be True, False or 'disk', not {wait!r}.")
    return Until(wait if isinstance(wait, str) else bool(wait))


def _same_folder(one: Folder, other: Folder) -> bool:
    return os.path.realpath(folder.as_path(one)) == os.path.realpath(folder.as_path(other))
