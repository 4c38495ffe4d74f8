"""What of an engine goes into a checkpoint, and under which names."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from mylib import __version__, tracking
from mylib.checkpoint import distributed, encodings, values
from mylib.checkpoint.manifest import (
    ADAPTER,
    BUFFER,
    CORRECTED,
    EXTRA_STATE,
    GRADIENT,
    MODEL_CONFIG,
    OPTIMIZER,
    WEIGHT,
    Slicing,
    Summary,
)
from mylib.checkpoint.writer import Writer, file_bytes_for
from mylib.engine import random_state
from mylib.engine.checkpointing import accumulation, descriptions
from mylib.engine.checkpointing.hyperparameters import Hyperparameters, data_only, sample_functions
from mylib.engine.checkpointing.redaction import encode_without_secrets
from mylib.engine.train_state import TrainState
from mylib.errors import CheckpointError
from mylib.torch_versions import ignoring_subclasses
from mylib.zero import access, packed
from mylib.zero.export import gather_state_dict
from mylib.zero.init.assembly import follow_model
from mylib.zero.plan.layout import Form, ParameterSpec
from mylib.zero.state import ZeroState
from mylib.zero.storage.shard import COMPUTE, GRAD, MASTER

COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps", "skipped_in_a_row")


class ModelNames:
    """A model's state dict, sorted into what is sharded, what is whole, and what is neither.

    The names are the state dict's, less torch.compile's prefix. A tied tensor has several.
    """

    def __init__(self, state: ZeroState) -> None:
        model = state.model
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self.entries: dict[str, Any] = {}
        self.keys: dict[str, str] = {}
        self.extra: dict[str, Any] = {}  # From `get_extra_state` and state-dict hooks.
        self._names: dict[int, list[str]] = {}
        for key, value in model.state_dict(keep_vars=True).items():
            name = key.replace("_orig_mod.", "")
            self.entries[name], self.keys[name] = value, key
            if id(value) in own:
                self._names.setdefault(id(value), []).append(name)
            else:
                self.extra[name] = value
        # A hook may hide a parameter from the state dict, but training can't go on without it.
        # One that the script has taken out of the model has no names.
        self.sharded = [
            self._names.setdefault(id(parameter), [spec.name]) if id(parameter) in own else []
            for parameter, spec in zip(state.parameters, state.specs, strict=True)
        ]
        self.whole = [names for key, names in self._names.items() if key not in state.indices]
        self._state = state

    def frozen(self) -> list[str]:
        with ignoring_subclasses():
            frozen = [each for each in self._state.model.parameters() if not each.requires_grad]
        # A parameter that was frozen only after initialize has been trained.
        state = self._state
        stepped = {index for binding in state.bindings for index in binding.stepped}
        trained = state.trained() | [spec.trained for spec in state.specs]
        stepped.update(trained.nonzero()[0].tolist())
        never_trained = (each for each in frozen if state.indices.get(id(each)) not in stepped)
        names = [name for each in never_trained for name in self._names.get(id(each), ())]
        return names + [e for name in names for e in packed.scale_names(name) if e in self.extra]

    def trained(self) -> set[str]:
        return {name for names in self.sharded for name in names}.difference(self.frozen())


def stored_key(key: str) -> str:
    return WEIGHT if key == MASTER else OPTIMIZER + key


@dataclass(frozen=True)
class Snapshot:
    """The small things are encoded already. The large ones are read from the shards by `fill`."""

    state: ZeroState
    names: ModelNames
    summary: Summary
    encoded: dict[str, list[Tensor]]
    with_state: set[str]  # Parameters, by their specs' names.
    with_gradients: set[str]

    @property
    def file_bytes(self) -> int:
        trained = 4 * len(self.state.saved_keys)
        total = sum(
            spec.shape.numel() * (trained if spec.name in self.with_state else spec.dtype.itemsize)
            for spec in self.state.specs
        )
        ranks = self.state.topology.shard.size
        return file_bytes_for(total // ranks, ranks)

    def fill(self, writer: Writer) -> None:
        state, excluded = self.state, set(self.summary.excluded)
        for name, tensors in self.encoded.items():
            writer.add_value(name, tensors)
        places = {
            spec.name: (names[0], tuple(spec.shape))
            for spec, names in zip(state.specs, self.names.sharded, strict=True)
            if names and names[0] not in excluded
        }
        specs = {spec.name: spec for spec in state.specs}
        for piece in access.pieces_to_read(state, state.saved_keys):
            if piece.name in places and (piece.key == MASTER or piece.name in self.with_state):
                _add(writer, piece, *places[piece.name], specs[piece.name])
        for piece in access.pieces_to_read(state, [GRAD]) if self.with_gradients else ():
            if piece.name in self.with_gradients and piece.name in places:
                slicing = Slicing(*piece.slicing)
                writer.add_run(GRADIENT, *places[piece.name], piece.start, piece.tensor, slicing)
        if state.topology.world.rank == 0:
            for name, *_ in self.names.whole:
                if name not in excluded:
                    writer.add(BUFFER, name, self.names.entries[name])
            for name, shape in places.values():
                if 0 in shape:  # No rank has a piece of it.
                    writer.add(WEIGHT, name, torch.empty(shape))


def take(
    train: TrainState,
    client_state: Any,
    latest: bool,
    exclude_frozen: bool,
    *,
    initial: Hyperparameters,
    spared: int,
) -> Snapshot:
    """A collective. What can't be saved is refused here, before anything is written.

    `initial` is what the run began with, and `spared` numbers the last save of an earlier run.
    """
    state, group = train.zero, train.world
    follow_model(state, is_early=True)
    trained = state.refresh_binding()
    so_far = accumulation.reduce_so_far(train)
    # These errors are each rank's own, and no save has them. Without them here too, this run and
    # one that resumes from the save go on alike.
    state.gradients.forget_rounding_errors()
    used = state.gradients.used & trained if so_far else ()
    with_state, with_gradients = (
        {s.name for s in compress(state.specs, each)} for each in (trained, used)
    )
    state.buffers.sync_all()

    def prepare() -> Snapshot:
        if client_state is not None and not isinstance(client_state, Mapping):
            raise CheckpointError(
                f"client_state must be a dict, not {type(client_state).__name__}."
            )
        names = ModelNames(state)
        excluded = names.frozen() if exclude_frozen else []
        summary = Summary(
            step=train.global_steps,
            ranks=group.size,
            created=datetime.now(timezone.utc),
            written_by=f"mylib {__version__}",
            latest=latest,
            mlflow_run_id=tracking.run_id(),
            aliases={
                alias: name
                for name, *aliases in filter(None, (*names.sharded, *names.whole))
                for alias in aliases
                if name not in excluded
            },
            excluded=excluded,
        )
        for name in excluded:
            names.extra.pop(name, None)
        # Rank 0's is the one that is kept, but a mistake on any rank is worth an error.
        encoded = {"client_state": _encode("client_state", dict(client_state or {}))}
        if group.rank > 0:
            encoded.clear()
        else:
            encoded |= {
                name: _encode(name, value)
                for name, value in _shared_values(train, names, with_state, initial, spared).items()
            }
            if so_far is not None:
                step = accumulation.describe(train, so_far)
                encoded["accumulation"] = values.encode(step, "accumulation")
        generators = random_state.capture(train.world.device)
        encoded[f"random.{group.rank}"] = values.encode(generators, "the random state")
        return Snapshot(state, names, summary, encoded, with_state, with_gradients)

    return distributed.on_every_rank(group, "the preparing of a save", prepare)


def compute_weights(state: ZeroState, exclude_frozen: bool) -> dict[str, Any] | None:
    """The state dict as the model computes with it, under a checkpoint's names. A collective."""
    names = ModelNames(state)
    excluded = set(names.frozen() if exclude_frozen else ())
    kept = compress(state.parameters, (each and each[0] not in excluded for each in names.sharded))
    weights = gather_state_dict(state, COMPUTE, "the weights of save_16bit_model", list(kept))
    if weights is None:
        return None
    return {name: weights[key] for name, key in names.keys.items() if name not in excluded}


def _add(
    writer: Writer, piece: access.Piece, name: str, shape: tuple[int, ...], spec: ParameterSpec
) -> None:
    # Packed codes are filed as buffers, which an export never casts.
    place = BUFFER if spec.form is Form.PACKED else stored_key(piece.key), name, shape, piece.start
    slicing = Slicing(*piece.slicing)
    if piece.corrections is not None:
        blocks = encodings.join_corrections(piece.tensor, piece.corrections)
        writer.add_blocks(*place, blocks, CORRECTED, torch.float32, slicing)
    elif piece.curve is not None:
        decoded = spec.dtype if piece.key == MASTER else torch.float32
        writer.add_blocks(*place, piece.tensor, encodings.name_of(piece.curve), decoded, slicing)
    else:
        writer.add_run(*place, piece.tensor, slicing)


def _encode(name: str, value: Any) -> list[Tensor]:
    is_users = name in ("client_state", EXTRA_STATE, MODEL_CONFIG, ADAPTER)
    return (encode_without_secrets if is_users else values.encode)(value, name)


def _shared_values(
    train: TrainState,
    names: ModelNames,
    with_state: set[str],
    initial: Hyperparameters,
    spared: int,
) -> dict[str, Any]:
    shared: dict[str, Any] = {
        "progress": {
            "counters": {name: getattr(train, name) for name in COUNTERS},
            "loader": None if train.loader is None else train.loader.state_dict(),
            "spared": spared,
            "first_micro_step": train.first_micro_step,
        },
        EXTRA_STATE: names.extra,
    }
    if train.optimizer is not None and (binding := train.zero.binding) is not None:
        trained = {
            each[0]: index
            for index, each in enumerate(names.sharded)
            if each and train.zero.specs[index].name in with_state
        }
        extras = {name: binding.extras(index) for name, index in trained.items()}
        shared["optimizer"] = {
            "type": type(train.optimizer).__name__,
            "keys": sorted(set(train.zero.saved_keys) - {MASTER}),
            "groups": Hyperparameters.of(train.optimizer, None).groups,
            "initial": vars(initial),
            "scalars": {name: binding.scalars(index) for name, index in trained.items()},
            "extras": {name: entry for name, entry in extras.items() if entry},
            "loss_scaler": train.zero.scaler.state_dict(),
        }
    if train.lr_scheduler is not None:
        shared["scheduler"] = {
            "type": type(train.lr_scheduler).__name__,
            "state": data_only(train.lr_scheduler.state_dict()),
            "functions": sample_functions(train.lr_scheduler),
        }
    # Rank 0's machine may be lost with its journal, and no restart repeats the steps before a save.
    if train.world.machines.count > 1 and (unsent := tracking.unsent_metrics()):
        shared["unsent_metrics"] = unsent
    if config := descriptions.transformers_config(train.zero.model):
        shared[MODEL_CONFIG] = config
    if adapter := descriptions.lora_adapter(train.zero.model, names.entries, names.trained()):
        shared[ADAPTER] = adapter
    return shared
