"""When an engine is saved and loaded: on request, on a schedule, on SIGTERM and at its start."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import psutil
from torch.optim import Optimizer

from mylib import events
from mylib.checkpoint import distributed, folder, lifecycle
from mylib.checkpoint.exporting import write_state_dict
from mylib.checkpoint.folder import Folder, Save
from mylib.checkpoint.reader import DeepSpeedReader
from mylib.config.memory import Machine
from mylib.engine.checkpointing import exit_status, from_deepspeed, snapshot
from mylib.engine.checkpointing.hyperparameters import Hyperparameters
from mylib.engine.checkpointing.ownership import Ownership, check_unowned
from mylib.engine.checkpointing.preemption import watch
from mylib.engine.checkpointing.restoring import Restoration, Wanted
from mylib.engine.train_state import TrainState
from mylib.errors import CheckpointError, ConfigError
from mylib.events import Request
from mylib.tracking import databricks
from mylib.zero.init.assembly import follow_model

_log = logging.getLogger("mylib")

# The background save of each group of ranks. Any engine raises its failure, as the one that began
# it may have been dropped.
_pending: dict[distributed.Peers, distributed.PendingSave] = {}
os.register_at_fork(after_in_child=_pending.clear)


class Checkpointer:
    """From `start` to `close`, it owns the claim on `checkpoint.dir` and watches for SIGTERM.

    Every rank calls each method at the same point, except `close`.
    """

    def __init__(self, train: TrainState) -> None:
        self._train = train
        self._config = train.config.checkpoint
        self._ownership: Ownership | None = None
        self._saved_at = self._stepped_at = time.monotonic()
        self._began = datetime.now(timezone.utc)
        self._own_saves: set[datetime] = set()  # When those that it made or loaded were made.
        self._initial = Hyperparameters.of(train.optimizer, train.lr_scheduler)
        self._initials: WeakKeyDictionary[Optimizer, Hyperparameters] = WeakKeyDictionary()
        if train.optimizer is not None:
            self._initials[train.optimizer] = self._initial
        self._spared = 0  # The saves in checkpoint.dir up to this number are an earlier run's.
        self.saves_at_end = True
        self._has_unsaved_steps = False
        self._has_warned = False

    def start(self) -> None:
        exit_status.check_at_exit()
        if self._config.dir is None:
            return
        train, group, trains = self._train, self._train.world, self._train.optimizer is not None
        # `launch` sets the variable when it restarts a run that has saved.
        resumes = self._config.resume or (trains and os.environ.get("MYLIB_RESUME") == "1")
        self._warn_of(self._config.dir)
        distributed.check_writable(group, self._config.dir)
        top = folder.as_path(self._config.dir)

        def take_folder() -> int:
            if trains or resumes:
                self._ownership = Ownership(train, top, resumes)
            return lifecycle.last_number(top) if group.rank == 0 else 0

        try:
            self._spared = distributed.gather_results(
                group, "the claim on checkpoint.dir", take_folder
            )[0]
            if resumes and self.load(missing_ok=True, by_itself=True)[0] and self._ownership:
                self._ownership.note_resume()
        except BaseException:
            self._release_folder()  # A notebook keeps this engine alive, in the traceback.
            raise
        self._saved_at = self._stepped_at = time.monotonic()
        if trains:
            watch.add(self)
            if self._spared and not resumes and group.rank == 0:
                announce_new_run(top)

    def follow_optimizer(self, optimizer: Optimizer, scheduler: Any) -> None:
        """The script has replaced the engine's optimizer, or has brought the first."""
        train = self._train
        if train.optimizer is None and self._config.dir is not None:
            raise ConfigError(
                "The config has a checkpoint.dir, but initialize had no optimizer to resume. Give "
                "it this one, as in initialize(model=model, optimizer=optimizer, ...)."
            )
        train.optimizer, train.lr_scheduler = optimizer, scheduler
        if optimizer not in self._initials:
            self._initials[optimizer] = Hyperparameters.of(optimizer, scheduler)
        self._initial = self._initials[optimizer]

    def before_call(self) -> None:
        if self._ownership is not None:
            self._ownership.check_call()
            watch.keep_handler()

    def before_step(self) -> None:
        if self._ownership is not None:
            self._ownership.check_step()
            watch.keep_handler()
        self._has_unsaved_steps = True

    def save_at_end(self) -> None:
        """After a SIGTERM that no step has followed, when the engine or the program ends."""
        train, top = self._train, self._config.dir
        is_owner = self._ownership is not None and not self._ownership.is_replaced
        if top is None or not (is_owner and self.saves_at_end and self._has_unsaved_steps):
            return
        self._has_unsaved_steps = False  # One attempt, as the other ranks make no second.
        if not train.is_intact:
            _log.error("An error left the engine's state incomplete, so SIGTERM saves nothing.")
            return
        lost = self._wait_before_last_save()
        path = self._save_by_itself(top, background=False)
        if train.world.rank == 0:
            _log.warning("SIGTERM came after the last step, which is saved in %s.", path)
        if lost is not None:
            raise lost

    def due(self) -> Request:
        """What this rank wants at the end of the step that is about to be taken."""
        config = self._config
        # The next save starts by waiting for the last one, which tells every rank of its failure.
        failed = (saving := _pending.get(self._train.world)) is not None and saving.failed
        if config.dir is None:
            return Request.SAVE if failed else Request.NONE
        now = time.monotonic()
        watch.step_seconds, self._stepped_at = now - self._stepped_at, now
        by_steps = config.every_steps and (self._train.global_steps + 1) % config.every_steps == 0
        by_time = config.every_minutes and now - self._saved_at >= 60 * config.every_minutes
        return watch.request(self) | (Request.SAVE if failed or by_steps or by_time else 0)

    def after_step(self, requests: Request, save: Callable[[], None] | None = None) -> None:
        """`requests` are those of all ranks. A stop saves too, where there is a folder for it.

        A trainer that keeps checkpoints of its own gives the function that makes one.
        """
        stops = Request.STOP in requests
        lost = self._wait_before_last_save() if stops and (save or self._config.dir) else None
        if save is not None:
            with watch.holding_back():
                self.wait()
                save()
            self._saved_at = time.monotonic()
        elif self._config.dir is not None:
            self._save_by_itself(self._config.dir, background=self._config.background and not stops)
        else:
            self.wait()
            if not stops and self._train.world.rank == 0:
                _log.warning("Nothing was saved, as the config has no checkpoint.dir.")
        if lost is not None:
            raise lost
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
        wait: bool = True,
    ) -> Path:
        top = self._folder(save_dir, "save_checkpoint")
        return self._save(
            top, tag, client_state, save_latest, exclude_frozen_parameters, background=not wait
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
        by_itself: bool = False,
        quietly: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Nothing changes until every rank has found that the save is whole and fits.

        A trainer that applies the user's changes itself, and says so, loads `quietly`.
        """
        train, group = self._train, self._train.world
        top = self._folder(load_dir, "load_checkpoint")
        self.wait()
        if train.zero.is_training:
            follow_model(train.zero, is_early=True)
        with_optimizer = load_optimizer_states and not load_module_only
        reader = distributed.open_verified(group, top, tag, missing_ok, with_optimizer)
        if reader is None:
            return None, None
        is_deepspeeds = isinstance(reader, DeepSpeedReader)
        wanted = Wanted(
            strict=load_module_strict,
            optimizer=with_optimizer,
            schedule=load_lr_scheduler_states and not load_module_only,
            progress=not load_module_only,
            # DeepSpeed doesn't save what a run began with, so a change can't be told from a decay.
            changes=not is_deepspeeds and (by_itself or (not quietly and self._follows_config())),
        )

        def match() -> Restoration:
            if isinstance(reader, DeepSpeedReader):
                from_deepspeed.translate(train, reader, wanted)
            return Restoration(train, reader, wanted, self._initial)

        with closing(reader):
            restoration = distributed.on_every_rank(group, "the matching of a checkpoint", match)
            train.is_half_loaded = True
            restoration.apply()
            train.is_half_loaded = False
        path = str(reader.save.path)
        self._has_unsaved_steps = False
        self._own_saves.add(reader.manifest.summary.created)
        goes_on = wanted.progress and not is_deepspeeds
        if goes_on and self._is_configured_folder(folder.top_of(reader.save)):
            self._spared = restoration.spared
        if wanted.progress:
            run_id = reader.manifest.summary.mlflow_run_id
            unsent = restoration.unsent_metrics if group.rank == 0 else ""
            events.emit(events.Resumed(group.rank, train.global_steps, path, run_id, unsent))
        if group.rank == 0 and not quietly:
            step, changes = reader.save.step, restoration.changes
            if is_deepspeeds:
                from_deepspeed.announce(step, path, changes)
            elif by_itself or (changes and wanted.changes):
                announce_resume(step, path, changes)
            else:
                _announce_load(step, path, changes)
        return path, restoration.client_state

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> Path:
        train = self._train
        self.wait()
        path = distributed.on_every_rank(
            train.world, "save_16bit_model", lambda: folder.as_path(save_dir) / save_filename
        )
        weights = snapshot.compute_weights(train.zero, exclude_frozen_parameters)
        distributed.on_every_rank(
            train.world,
            "the end of save_16bit_model",
            lambda: None if weights is None else write_state_dict(path, weights),
        )
        return path

    def wait(self) -> None:
        """Waits for the background save, if there is one, and raises its error on every rank."""
        if saving := _pending.pop(self._train.world, None):
            saving.wait()

    def close(self) -> None:
        try:
            if watch.is_preempted:
                self.save_at_end()
            if saving := _pending.pop(self._train.world, None):
                saving.wait_alone()
        finally:
            self._release_folder()
            watch.remove(self)

    def _warn_of(self, top: Folder) -> None:
        is_heard = self._train.world.rank == 0 and not self._has_warned
        if is_heard and (warning := databricks.folder_warning(top)):
            self._has_warned = True
            _log.warning("%s", warning)

    def _release_folder(self) -> None:
        if self._ownership is not None:
            self._ownership.release()

    def _follows_config(self) -> bool:
        """Whether the config decides the optimizer's options, and no scheduler of the script's."""
        train = self._train
        if train.optimizer is None or train.config.optimizer is None:
            return False
        is_scheduled = "initial_lr" in train.optimizer.param_groups[0]
        return train.lr_scheduler is not None or not is_scheduled

    def _check_follows(self, last: Save) -> None:
        """A save that appeared while this engine was running is that of one running beside it."""
        made = folder.manifest_of(last).summary.created
        if made not in self._own_saves and self._began <= made <= datetime.now(timezone.utc):
            raise lifecycle.in_use(last.path.parents[1], f"saved {last.path} while this one ran")

    def _wait_before_last_save(self) -> CheckpointError | None:
        """A failed background save must not cost a run that is stopping its last save too.

        Returns the error to raise afterwards, unless that save makes up for the failed one.
        """
        if (saving := _pending.get(self._train.world)) is None:
            return None
        try:
            with watch.holding_back():
                self.wait()
        except CheckpointError as error:
            top = saving.save.path.parents[1]
            is_made_up = folder.is_step_tag(saving.save.tag) and self._is_own_folder(top)
            return None if is_made_up else error
        return None

    def _is_configured_folder(self, top: Folder) -> bool:
        return self._config.dir is not None and _same_folder(top, self._config.dir)

    def _is_own_folder(self, top: Folder) -> bool:
        """Whether the rest of the config's `checkpoint` block applies there."""
        return self._config.dir is None or self._is_configured_folder(top)

    def _save_by_itself(self, top: Folder, *, background: bool) -> Path:
        exclude_frozen = self._config.exclude_frozen_parameters
        return self._save(top, exclude_frozen=exclude_frozen, background=background)

    def _save(
        self,
        top: Folder,
        tag: str | int | None = None,
        client_state: Any = None,
        latest: bool = True,
        exclude_frozen: bool = False,
        *,
        background: bool,
    ) -> Path:
        train, step = self._train, self._train.global_steps

        def announce(save: Save) -> None:
            events.emit(events.Saved(0, step, str(save.path)))

        self._warn_of(top)
        if self._ownership is not None and self._is_configured_folder(top):
            self._ownership.check_save()
        elif latest:
            check_unowned(folder.as_path(top))
        with watch.holding_back():
            self.wait()
            taken = snapshot.take(
                train,
                client_state,
                latest,
                exclude_frozen,
                initial=self._initial,
                spared=self._spared,
            )
            self._own_saves.add(taken.summary.created)
            saving = distributed.PendingSave(
                train.world,
                top,
                folder.step_tag(step) if tag is None else tag,
                keep=self._config.keep if self._is_own_folder(top) else None,
                spared=self._spared if self._is_configured_folder(top) else 0,
                background=background,
                check=self._check_follows,
                on_commit=announce,
            )
            memory = self._spare_memory() if background else 0
            saving.write(taken.fill, taken.summary, taken.file_bytes, memory)
            if background:
                _pending[train.world] = saving
            else:
                saving.wait()
        if latest and self._is_own_folder(top):
            self._saved_at = time.monotonic()
            self._has_unsaved_steps = False
        return saving.save.path

    def _folder(self, given: Folder | None, call: str) -> Folder:
        if (chosen := self._config.dir if given is None else given) is None:
            raise CheckpointError(f"Give {call} a folder, or set checkpoint.dir in the config.")
        return chosen

    def _spare_memory(self) -> int:
        """How far a background save may run ahead of the disk. Beyond that, training waits."""
        zero = self._train.config.zero_optimization
        if "nvme" in (zero.offload_optimizer.device, zero.offload_param.device):
            return 0
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or self._train.world.size)
        # psutil sees the machine's free memory, but not a container's limit.
        within_limit = Machine.here(neighbours).host - psutil.Process().memory_info().rss
        return int(max(0, min(psutil.virtual_memory().available // neighbours, within_limit)) // 2)


def announce_resume(step: int, path: str, changes: list[str]) -> None:
    """At a level that Python shows by default, as the user may have meant to start afresh."""
    changed = f" Changed since then, and in effect: {'; '.join(changes)}." if changes else ""
    _log.warning("Resumed from step %d, saved in %s.%s", step, path, changed)


def announce_new_run(top: Path, own: Path | None = None) -> None:
    _log.warning(
        "A new run starts%s. %s holds an earlier run's saves, which stay whatever checkpoint.keep "
        "is: delete them once you don't need them.",
        f", and saves in {own}" if own else "",
        top,
    )


def _announce_load(step: int, path: str, overridden: list[str]) -> None:
    loaded = f"Loaded step {step} from {path}."
    if overridden:
        ours = "; ".join(overridden)
        _log.warning("%s As in torch, its options replace this program's, where %s.", loaded, ours)
    else:
        _log.info("%s", loaded)


def _same_folder(one: Folder, other: Folder) -> bool:
    return os.path.realpath(folder.as_path(one)) == os.path.realpath(folder.as_path(other))
