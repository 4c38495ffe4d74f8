"""Trainer's saving and resuming. Its folders stay as they are, with the engine's save inside."""

import copy
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mylib import checkpoint
from mylib.checkpoint import distributed, files
from mylib.checkpoint.folder import DeepSpeedSave
from mylib.comm import current_topology
from mylib.config.batches import Batch
from mylib.engine import random_state
from mylib.engine.checkpointing import from_deepspeed
from mylib.engine.checkpointing.checkpointer import announce_new_run, announce_resume
from mylib.engine.checkpointing.hyperparameters import (
    Changes,
    Hyperparameters,
    differences,
    sample_functions,
)
from mylib.engine.restarts import Restart, given_batch
from mylib.errors import CheckpointError
from mylib.hf import deepspeed_state, run_folders
from mylib.hf.arguments import training_config
from mylib.hf.engine import HfEngine
from mylib.hf.full_weights import has_adapter, weights_to_save
from mylib.hf.masking import masked_arguments, masking_settings
from mylib.hf.trainer_base import TrainerBase

_NAMED_ARGUMENTS = ("max_steps", "num_train_epochs", "gradient_accumulation_steps", "max_grad_norm")


class TrainerSaving(TrainerBase):
    """The half of `TrainerMixin` that saves and resumes.

    Each `train` call chooses the folder of its checkpoints, and notes the hyperparameters that it
    began with. Every checkpoint holds those, so that a resume can tell what the user has changed.
    """

    engine: HfEngine | None = None
    _run_folder: Path | None = None
    _keep: int | None = None  # `save_total_limit`, while it is withheld from transformers.
    _initial: Hyperparameters | None = None
    _restart: Restart | None = None
    _kept_batch: Mapping[str, int] = {}  # The config's batch sizes, where a restart changes them.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes whole weights, or an adapter. In stage 3, every rank must call it."""
        engine, folder = self.engine, output_dir or self.args.output_dir
        if engine is None or engine.module is not self.model or engine.state.retired:
            return super().save_model(output_dir, _internal_call)  # type: ignore[no-any-return]
        if self.args.should_save or engine.zero_optimization_partition_weights():
            with weights_to_save(engine.state) as weights:
                if self.args.should_save:
                    self._save(folder, state_dict=weights)
                    _sync_model(Path(folder))
        if self.args.push_to_hub and not _internal_call:
            revision = getattr(self.args, "hub_revision", None)
            self.push_to_hub("Model save", **{"revision": revision} if revision else {})
        return None

    def _save(self, *args: Any, **options: Any) -> None:
        given = self.args
        tokenizer = getattr(self.data_collator, "tokenizer", None)
        self.args = masked_arguments(_picklable(given))
        try:
            with masking_settings(self.model, self.processing_class, tokenizer):
                super()._save(*args, **options)
        finally:
            self.args = given

    def _get_output_dir(self, trial: Any) -> str:
        folder = training_config(self.args).checkpoint.dir if trial is None else None
        if trial is None and self._run_folder:
            return str(self._run_folder)
        return str(Path(folder).expanduser() if folder else super()._get_output_dir(trial))

    def _prepare_checkpoints(self, asked: Any) -> Any:
        """Applies the config's checkpoint block to a `train` call, and says where it resumes."""
        block = training_config(self.args).checkpoint
        self.args.save_total_limit = self.args.save_total_limit or self._keep or block.keep
        self._saved_step = self._run_folder = self._keep = None
        top = Path(self._get_output_dir(None))
        has_runs = block.dir or run_folders.last_of_deepspeeds(top) is not None
        resumed = os.fspath(asked) if asked and asked is not True else None
        is_restart = os.environ.get("MYLIB_RESUME") == "1"
        if asked is True or is_restart or (asked is None and block.dir and block.resume):
            searched = run_folders.runs_in(top).values() if has_runs else [top]
            newest = run_folders.newest_in(*searched)
            if newest is None and asked is True:
                raise CheckpointError(f"{top} holds no complete checkpoint to resume from.")
            resumed = newest or resumed
        if has_runs:
            self._run_folder = own = run_folders.folder_for(top, resumed)
            if own != top and self.args.process_index == 0 and not run_folders.newest_in(own):
                announce_new_run(top, own)
            if run_folders.last_of_deepspeeds(own) is not None:  # transformers would delete them.
                self._keep, self.args.save_total_limit = self.args.save_total_limit, None
        return resumed

    @contextmanager
    def _keeping_the_global_batch(self, resumed: str | None) -> Iterator[None]:
        """Trainer finds its place in the data by its step, so a step must take as many samples."""
        args, config = self.args, training_config(self.args)
        sizes = args.per_device_train_batch_size, args.gradient_accumulation_steps
        if not args.accelerator_config.split_batches:  # With that, the ranks play no part in it.
            world, top = current_topology().world, Path(self._get_output_dir(None))
            given = Batch(given_batch(config).total, *sizes)
            self._restart = Restart(world, config, top, given, has_save=resumed is not None)
            self._kept_batch = self._restart.batch_sizes()
        if self._kept_batch:
            kept = Batch(*self._kept_batch.values())
            args.per_device_train_batch_size = kept.micro
            args.gradient_accumulation_steps = kept.accumulation
        try:
            yield
        finally:
            if self._kept_batch:
                args.per_device_train_batch_size, args.gradient_accumulation_steps = sizes
            self._restart, self._kept_batch = None, {}

    def _save_checkpoint(self, *args: Any, **options: Any) -> None:
        own = self._run_folder
        if own and run_folders.last_of_deepspeeds(own) == self.state.global_step:
            return  # No step has followed the resume, and that folder must stay as it is.
        with _syncing_before_rotation(self.state):
            super()._save_checkpoint(*args, **options)
        if self._keep and self._run_folder and self.args.should_save:
            run_folders.rotate(self._run_folder, self._keep, self.state.best_model_checkpoint)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.model_wrapped.save_checkpoint(
            output_dir,
            client_state={
                "scheduler": self.lr_scheduler.state_dict(),
                "initial": self._initial and vars(self._initial),
                "functions": sample_functions(self.lr_scheduler),
                "arguments": self._named_arguments(),
            },
            exclude_frozen_parameters=has_adapter(self.model),
        )

    def _named_arguments(self) -> dict[str, Any]:
        """The arguments that shape a run, and that neither the optimizer nor the schedule shows."""
        named = {name: getattr(self.args, name) for name in _NAMED_ARGUMENTS}
        named["per_device_train_batch_size"] = self._train_batch_size
        return named | {"the global batch": self.model_wrapped.config.train_batch_size}

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Only checks: the weights come with the optimizer's state, once there is an engine."""
        if checkpoint.newest(resume_from_checkpoint) is None:
            raise CheckpointError(
                f"{resume_from_checkpoint} holds no training state of mylib's or DeepSpeed's: "
                "another engine wrote it, or save_only_model was set. To start from its weights, "
                "give the folder to from_pretrained and leave out resume_from_checkpoint."
            )

    def _prepare_for_training(self, *args: Any, **options: Any) -> Any:
        """transformers 4 calls `_load_optimizer_and_scheduler` always, but 5 only to resume."""
        self._initial = None
        prepared = super()._prepare_for_training(*args, **options)
        if self._initial is None:
            self._load_optimizer_and_scheduler(None)
        return prepared

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        engine, scheduler = self.model_wrapped, self.lr_scheduler
        optimizer = engine.optimizer
        # Trainer can't resume from the engine's save alone.
        engine.checkpointer.saves_at_end = False
        self._initial = initial = Hyperparameters.of(optimizer, scheduler)
        if folder is None:
            return
        if isinstance(checkpoint.newest(folder), DeepSpeedSave):
            self._resume_deepspeeds(folder, initial)
            return
        _, client_state = engine.checkpointer.load(folder, quietly=True)
        self._resumed_random_state = random_state.capture(engine.device)
        saved = Hyperparameters(
            Hyperparameters.of(optimizer, None).groups, client_state["scheduler"]
        )
        began, functions = client_state.get("initial"), client_state.get("functions")
        changes = Changes(optimizer, scheduler, initial, saved, began, functions)
        changes.resumed().apply(optimizer, scheduler)
        if engine.group.rank == 0:
            named = differences(client_state.get("arguments", {}), self._named_arguments())
            announce_resume(engine.global_steps, folder, [*named.values(), *changes.descriptions])

    def _resume_deepspeeds(self, folder: str, initial: Hyperparameters) -> None:
        """transformers keeps the random state beside DeepSpeed's save, and often the schedule."""
        engine, scheduler = self.model_wrapped, self.lr_scheduler
        _, client_state = engine.checkpointer.load(folder, quietly=True)

        def read() -> tuple[dict[str, Any], dict[str, Any] | None]:
            return (
                deepspeed_state.schedule(Path(folder), scheduler, client_state),
                deepspeed_state.generators(Path(folder), engine.group.rank, engine.device),
            )

        schedule, generators = distributed.on_every_rank(engine.group, "a Trainer's state", read)
        self._resumed_random_state = generators or random_state.capture(engine.device)
        saved = Hyperparameters(Hyperparameters.of(engine.optimizer, None).groups, schedule)
        changes = Changes(engine.optimizer, scheduler, initial, saved, None, None)
        saved.apply(engine.optimizer, scheduler)
        if engine.group.rank == 0:
            from_deepspeed.announce(engine.global_steps, folder, changes.descriptions)

    def _save_rng_state(self, output_dir: str) -> None:
        """The engine's save has it, and not as a pickle."""

    def _load_rng_state(self, folder: str | None) -> None:
        """Trainer asks for it after skipping the batches that were seen, which draws numbers."""
        if folder is not None:
            random_state.restore(self._resumed_random_state, self.model_wrapped.device)
            # The saved state has brought back its own intervals for logs, evaluations and saves.
            self.state.compute_steps(self.args, self.state.max_steps)

    def _load_best_model(self) -> None:
        engine = self.model_wrapped
        engine.group.exchange("the loading of the best model")  # Rank 0 may still be writing it.
        if self.args.save_only_model:
            with engine.gathered():
                super()._load_best_model()
        else:
            engine.load_checkpoint(self.state.best_model_checkpoint, load_module_only=True)


def _sync_model(folder: Path) -> None:
    """peft puts each adapter but the first in a folder of its own."""
    for each in {folder, *(config.parent for config in folder.glob("*/adapter_config.json"))}:
        files.sync_files(each)


@contextmanager
def _syncing_before_rotation(state: Any) -> Iterator[None]:
    """Trainer deletes earlier folders straight after writing its state, and syncs nothing."""
    write = state.save_to_json

    def write_and_sync(path: str) -> None:
        write(path)
        _sync_model(Path(path).parent)

    state.save_to_json = write_and_sync
    try:
        yield
    finally:
        del state.save_to_json


def _picklable(args: Any) -> Any:
    """Trainer pickles its arguments, which fails for a class from a cell or a function."""
    for kind in type(args).__mro__:
        try:
            pickle.dumps(kind)
        except (pickle.PicklingError, AttributeError):
            continue
        if hasattr(kind, "to_json_string"):
            twin = copy.copy(args)
            twin.__class__ = kind
            return twin
    return args
