"""Putting a checkpoint into an engine: first all that can refuse, then all that changes it."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch

from mylib.checkpoint import distributed
from mylib.checkpoint.manifest import EXTRA_STATE
from mylib.checkpoint.reader import Reader
from mylib.engine import random_state
from mylib.engine.checkpointing import accumulation
from mylib.engine.checkpointing.hyperparameters import Changes, Hyperparameters
from mylib.engine.checkpointing.snapshot import COUNTERS, ModelNames, stored_key
from mylib.engine.train_state import TrainState
from mylib.errors import CheckpointError
from mylib.torch_versions import ignoring_subclasses
from mylib.zero import access, packed
from mylib.zero.storage.shard import MASTER
from mylib.zero.update.binding import give_master_weights

_MOST_NAMES = 8


@dataclass(frozen=True)
class Wanted:
    strict: bool
    optimizer: bool  # With the loss scale.
    schedule: bool
    progress: bool  # Counters, the loader's position and the random state.
    changes: bool  # Whether a setting that the user has changed since the save takes effect.


class Restoration:
    """Making one changes nothing, and raises if the save doesn't fit. `apply` is a collective."""

    def __init__(
        self, train: TrainState, reader: Reader, wanted: Wanted, initial: Hyperparameters
    ) -> None:
        self._train, self._reader, self._wanted = train, reader, wanted
        self._names = ModelNames(train.zero)
        self._filed = reader.manifest.model_tensors()
        self._extra: dict[str, Any] = self._optional(EXTRA_STATE) or {}
        self._check_model()
        self._optimizer = self._progress = self._generators = None
        if wanted.optimizer and train.optimizer is not None:
            self._optimizer = self._optional("optimizer")
            self._check_optimizer(self._optimizer)
        if wanted.schedule and train.lr_scheduler is not None:
            self._check_scheduler(self._optional("scheduler"))
        self.changes: list[str] = []
        self._hyperparameters = self._choose_hyperparameters(initial)
        self.spared = 0
        if wanted.progress:
            self._progress = reader.value("progress")
            self.spared = self._progress.get("spared", 0)
            # A rank that the saved run didn't have keeps its own seed.
            self._generators = self._optional(f"random.{train.world.rank}")
        self.unsent_metrics: str = self._optional("unsent_metrics") or ""
        self.client_state: dict[str, Any] = reader.value("client_state")

    def apply(self) -> None:
        train = self._train
        train.discard_gradients()
        train.zero.gradients.forget_rounding_errors()
        self._make_room()
        with train.zero.weights.rewriting("the start of the loading of a checkpoint"):
            distributed.on_every_rank(train.world, "the loading of a checkpoint", self._fill)
        if train.zero.binding is not None:
            train.zero.binding.state.renew_loans()

    def _make_room(self) -> None:
        """The saved run may have trained layers that this one has yet to thaw, or to step."""
        state = self._train.zero
        state.refresh_binding()
        if self._optimizer is not None and state.binding is not None:
            state.binding.reserve(
                state.bucket_of[index] for index in self._with_state(self._optimizer)
            )
        with ignoring_subclasses():
            precise = [
                parameter
                for parameter, names in zip(state.parameters, self._names.sharded, strict=True)
                if parameter.requires_grad and self._source(names) and state.is_training
                if not packed.is_packed(parameter)
            ]
        if self._wanted.progress:
            give_master_weights(state.buckets_of(precise), state.settings, state.tiler)

    def _with_state(self, saved: dict[str, Any]) -> dict[int, str]:
        """The optimizer's parameters that the save has state for, with their names there."""
        optimized, sources = self._train.zero.optimized(), map(self._source, self._names.sharded)
        return {
            index: source[1]
            for index, source in enumerate(sources)
            if optimized[index] and source and source[1] in saved["scalars"]
        }

    def _optional(self, name: str) -> Any:
        return self._reader.value(name) if self._reader.has_value(name) else None

    def _source(self, names: list[str]) -> tuple[str, str] | None:
        """The key and name under which the save has a tensor that the model knows by `names`."""
        return next((self._filed[name] for name in names if name in self._filed), None)

    def _refusal(self, what: str, findings: list[str], cure: str) -> CheckpointError:
        lines = "".join(f"\n  {finding}" for finding in findings)
        return CheckpointError(f"{self._reader.save.path} doesn't fit this {what}:{lines}\n{cure}")

    def _check_model(self) -> None:
        names, specs = self._names, self._train.zero.specs
        tensors = [(each, spec.shape) for each, spec in zip(names.sharded, specs, strict=True)]
        tensors += [(each, names.entries[each[0]].shape) for each in names.whole]
        ours = {name: tuple(shape) for each, shape in tensors for name in each}
        theirs = {
            name: self._reader.tensors[key][stored].shape
            for name, (key, stored) in self._filed.items()
        }
        findings = _listed(
            "another shape",
            [
                f"{name} is {list(theirs[name])} in the checkpoint and {list(shape)} in the model"
                for name, shape in ours.items()
                if theirs.get(name, shape) != shape
            ],
        )
        cure = "Build the model as it was when it was saved."
        if self._wanted.strict:
            if not findings:
                cure += " With load_module_strict=False, the names that match are loaded."
            spared = {*theirs, *self._extra, *self._reader.manifest.summary.excluded}
            known = {*ours, *names.extra}
            findings += _listed(
                "not in the checkpoint",
                [_shaped(n, ours) for n in (*ours, *names.extra) if n not in spared],
            )
            findings += _listed(
                "not in the model",
                [_shaped(n, theirs) for n in (*theirs, *self._extra) if n not in known],
            )
            findings += _listed(
                "tied in the model only",
                [
                    " and ".join(each)
                    for each, _ in tensors
                    if len({self._filed[name] for name in each if name in self._filed}) > 1
                ],
            )
        if findings:
            raise self._refusal("model", findings, cure)

    def _check_optimizer(self, saved: dict[str, Any] | None) -> None:
        optimizer, state = self._train.optimizer, self._train.zero
        assert optimizer is not None
        keys = sorted(set(state.saved_keys) - {MASTER})
        if saved is None:
            findings = ["it was saved with no optimizer"]
        elif saved["keys"] != keys:
            ours = f"{type(optimizer).__name__} keeps {keys}"
            findings = [f"{saved['type']} saved {saved['keys']}, and {ours}"]
        elif len(saved["groups"]) != len(optimizer.param_groups):
            findings = [
                f"it has {len(saved['groups'])} parameter groups, not {len(optimizer.param_groups)}"
            ]
        else:
            sources = (
                self._source(names) for names in compress(self._names.sharded, state.trained())
            )
            thawed = [name for _, name in filter(None, sources) if name not in saved["scalars"]]
            findings = _listed(
                "not trained when it was saved", thawed if self._wanted.strict else []
            )
            findings += _listed("in another kind of group", self._without_their_arrays(saved))
        if findings:
            cure = "With load_optimizer_states=False, the rest is loaded."
            raise self._refusal("optimizer", findings, cure)

    def _without_their_arrays(self, saved: dict[str, Any]) -> list[str]:
        """Such as a matrix that was Muon's when it was saved, and is Adam's now."""
        binding = self._train.zero.binding
        needs = dict(enumerate(binding.state.keys_of if binding else ()))
        return [
            f"{name} has no {key}"
            for index, name in self._with_state(saved).items()
            for key in needs.get(index, ())
            if saved["scalars"][name]["step"] and self._train.zero.specs[index].shape.numel()
            if name not in self._reader.tensors.get(stored_key(key), ())
        ]

    def _check_scheduler(self, saved: dict[str, Any] | None) -> None:
        ours = type(self._train.lr_scheduler).__name__
        if saved is None or saved["type"] != ours:
            raise self._refusal(
                "schedule",
                [f"it was saved with {saved['type'] if saved else 'none'}, not {ours}"],
                "With load_lr_scheduler_states=False, the rest is loaded.",
            )

    def _choose_hyperparameters(self, initial: Hyperparameters) -> Hyperparameters:
        train, optimizer = self._train, self._optimizer
        scheduler = train.lr_scheduler if self._wanted.schedule else None
        schedule = self._optional("scheduler") if self._wanted.schedule else None
        state = schedule and schedule["state"]
        if optimizer is None or train.optimizer is None:
            return Hyperparameters([], state)
        saved = Hyperparameters(optimizer["groups"], state)
        changes = Changes(
            train.optimizer,
            scheduler,
            initial,
            saved,
            optimizer.get("initial"),
            schedule and schedule.get("functions"),
        )
        self.changes = changes.descriptions
        return changes.resumed() if self._wanted.changes else saved

    def _fill(self) -> None:
        self._fill_shards()
        self._fill_the_rest_of_the_model()
        train = self._train
        if self._optimizer is not None:
            self._restore_optimizer(self._optimizer)
        self._hyperparameters.apply(train.optimizer, train.lr_scheduler)
        if self._progress is not None:
            self._restore_progress(self._progress)
        if self._generators is not None:
            random_state.restore(self._generators, train.world.device)

    def _fill_shards(self) -> None:
        state, reader = self._train.zero, self._reader
        sources = {
            spec.name: self._source(names)
            for spec, names in zip(state.specs, self._names.sharded, strict=True)
        }
        keys = state.saved_keys if self._optimizer is not None else (MASTER,)
        for piece in access.pieces_to_write(state, keys):
            if source := sources[piece.name]:
                key, name = source if piece.key == MASTER else (stored_key(piece.key), source[1])
                if name not in reader.tensors.get(key, ()):
                    continue
                if piece.curve is None:
                    reader.fill(key, name, piece.start, piece.tensor)
                else:
                    reader.fill_blocks(key, name, piece.start, piece.tensor, piece.curve)

    def _fill_the_rest_of_the_model(self) -> None:
        names = self._names
        for each in names.whole:
            if source := self._source(each):
                target = names.entries[each[0]].data
                saved = self._reader.tensor(*source).to(target)
                # An expanded constant can't be written to, and has no need to be.
                if 0 not in target.stride() or not torch.equal(target, saved):
                    target.copy_(saved)
        packed.load_scales(self._train.zero.model, self._extra)
        if extra := {
            names.keys[name]: self._extra[name] for name in names.extra if name in self._extra
        }:
            self._train.zero.model.load_state_dict(extra, strict=False)

    def _restore_optimizer(self, saved: dict[str, Any]) -> None:
        train, extras = self._train, saved.get("extras", {})
        assert train.zero.binding is not None
        for index, name in self._with_state(saved).items():
            train.zero.binding.load(index, saved["scalars"][name], extras.get(name, {}))
        train.zero.scaler.load_state_dict(saved["loss_scaler"])

    def _restore_progress(self, saved: dict[str, Any]) -> None:
        train = self._train
        for name in COUNTERS:
            setattr(train, name, saved["counters"][name])
        train.first_micro_step = saved.get("first_micro_step", 0)
        per_step, step = train.config.gradient_accumulation_steps, self._optional("accumulation")
        if step and step["micro_batches"] == per_step and train.optimizer is not None:
            names = [each[1] if each else None for each in map(self._source, self._names.sharded)]
            accumulation.restore(train, self._reader, step, names)
        else:
            # With no gradients, the next optimizer step takes a full set of micro-batches.
            train.micro_steps -= train.micro_batches
        if train.loader is not None and saved["loader"] is not None:
            train.loader.load_state_dict(saved["loader"])


def _shaped(name: str, shapes: dict[str, tuple[int, ...]]) -> str:
    return f"{name} {list(shapes[name])}" if name in shapes else name


def _listed(heading: str, items: list[str]) -> list[str]:
    more = f"; and {len(items) - _MOST_NAMES} more" if len(items) > _MOST_NAMES else ""
    return [f"{heading}: {'; '.join(items[:_MOST_NAMES])}{more}"] if items else []
