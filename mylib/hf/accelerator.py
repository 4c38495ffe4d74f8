"""accelerate's Accelerator, preparing a mylib engine where the stock one would prepare DDP."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import DynamoBackend
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from mylib import comm
from mylib.config import Config, ResolvedConfig, Source
from mylib.engine.initialize import resolve_config
from mylib.errors import ConfigError, MylibError
from mylib.hf import iterables
from mylib.hf.accelerator_saving import AcceleratorSaving
from mylib.hf.auto_values import DEFAULT_CONFIG, Setting, fill, model_settings
from mylib.hf.engine import HfEngine
from mylib.hf.full_weights import gather_to_generate, weights_of
from mylib.hf.sequence_groups import SequenceGroups
from mylib.optim.factory import build_optimizer, build_scheduler
from mylib.optim.schedules import Schedule


class EngineOptimizer(AcceleratedOptimizer):
    """The script's handle on the optimizer. It owns nothing, and its `step` is the engine's."""

    _is_accelerate_prepared = True

    def __init__(self, engine: HfEngine) -> None:
        super().__init__(engine.optimizer, device_placement=False)
        self.engine = engine

    def step(self, closure: Any = None) -> None:
        if closure is not None:
            raise MylibError(
                "optimizer.step can't take a closure. Call accelerator.backward first."
            )
        if self.gradient_state.sync_gradients:
            self.engine.set_gradient_accumulation_boundary(True)
            self.engine.step()
            self.engine.max_grad_norm = self.engine.config.gradient_clipping

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.engine.zero_grad()

    @property
    def step_was_skipped(self) -> bool:
        return self.engine.skipped_last_step


class Accelerator(AcceleratorSaving, SequenceGroups, accelerate.Accelerator):
    """Takes accelerate's arguments, and a mylib config as `config=` or in a `deepspeed_plugin=`.

    It has no engine until `prepare` is given a model with its optimizer. From then on `engine` is
    that model's, and `backward`, clipping and saving lead to it. A Trainer's accelerator has no
    config of its own: the Trainer resolves one, and calls `start_engine`.
    """

    gradient_accumulation_steps: int
    # Trainer makes its own accelerator and changes the class afterwards, so these need no __init__.
    engine: HfEngine | None = None
    shard_frozen: Callable[[nn.Module], bool] | None = None
    """A Trainer's. It is offered each model that is only evaluated, and says whether it took it."""
    _config: Config | None = None
    _fixed_clipping = False

    def __init__(self, *args: Any, config: Source | Config | None = None, **options: Any) -> None:
        if plugin := options.pop("deepspeed_plugin", None):
            config = config or plugin.deepspeed_config
        self._config = Config.load(config or DEFAULT_CONFIG)
        if self._config.sequence_size() > 1:
            raise ConfigError(
                "mylib.hf.Accelerator doesn't follow sequence_parallel_size. Use mylib.hf.Trainer "
                "or mylib.initialize, or remove the key."
            )
        self._fixed_clipping = isinstance(self._config.value("gradient_clipping"), float)
        refuse_other_engines()
        comm.join()
        # Without `cpu`, accelerate would let each CPU rank train on all the data.
        super().__init__(*args, **options | {"cpu": comm.local_device().type == "cpu"})
        steps = self._config.value("gradient_accumulation_steps")
        if isinstance(steps, int) and self.gradient_accumulation_steps == 1:
            self.gradient_accumulation_steps = steps
        self.leave_precision_to_the_engine()
        self.register_save_state_pre_hook(self._save_engine)
        self.register_load_state_pre_hook(self._load_engine)

    def leave_precision_to_the_engine(self) -> None:
        self.native_amp, self.scaler = False, None

    def prepare(self, *objects: Any, device_placement: Any = None) -> Any:
        """Give the trained model, its optimizer and its schedule in one call, in any order."""
        optimizers = [
            each
            for each in objects
            if isinstance(each, Optimizer | DummyOptim) and not isinstance(each, EngineOptimizer)
        ]
        models = [o for o in objects if isinstance(o, nn.Module) and not isinstance(o, HfEngine)]
        if len(optimizers) > min(1, len(models)):
            raise MylibError(
                "prepare takes one optimizer, in the same call as its model. For several trained "
                "models, put them in one nn.Module and give the optimizer a group for each."
            )
        prepared: dict[int, Any] = {}
        for optimizer in optimizers:
            model = _trained_by(optimizer, models)
            config = self._resolve_config(model, objects)
            wrapper = self.start_engine(model, config, _real_optimizer(optimizer, config, model))
            prepared = {id(model): wrapper.engine, id(optimizer): wrapper}
        for each, place in zip(objects, device_placement or [None] * len(objects), strict=True):
            if id(each) not in prepared:
                prepared[id(each)] = self._prepare_other(each, place, objects)
        results = tuple(prepared[id(each)] for each in objects)
        return results[0] if len(results) == 1 else results

    def start_engine(
        self, model: nn.Module, config: ResolvedConfig, optimizer: Optimizer
    ) -> EngineOptimizer:
        self.engine = self.engine_for(model, config, optimizer)
        return EngineOptimizer(self.engine)

    def engine_for(
        self, model: nn.Module, config: ResolvedConfig, optimizer: Optimizer | None
    ) -> HfEngine:
        engine = HfEngine(model, config, optimizer)
        if engine.zero_optimization_partition_weights():
            gather_to_generate(model)
        if self.state.dynamo_plugin.backend != DynamoBackend.NO:
            model.compile(**self.state.dynamo_plugin.to_kwargs())
        return engine

    def prepare_model(
        self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        if not evaluation_mode:
            return self.prepare(model)
        if self.shard_frozen is not None and self.shard_frozen(model):
            return model
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **options: Any) -> Any:
        prepared = super().prepare_data_loader(data_loader, *args, **options)
        # torchdata's stateful loader keeps the stream's position, so it needs the stream itself.
        is_new = prepared is not data_loader and not self.use_stateful_dataloader
        if is_new and iterables.is_stream(data_loader):
            salt, compare_ranks = len(self._dataloaders), self.dispatch_batches is not True
            iterables.guard(prepared, data_loader.dataset, salt, compare_ranks)
        return prepared

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return skip_within_the_epoch(dataloader, num_batches)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        return self.prepare(optimizer)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        engine = self._trained_engine()
        optimizer = EngineOptimizer(engine)
        if isinstance(scheduler, DummyScheduler):
            make = scheduler.lr_scheduler_callable
            scheduler = make(optimizer) if make else build_scheduler(engine.config, optimizer)
            if scheduler is None:
                raise ConfigError(
                    "A DummyScheduler was given, but the config has no scheduler block."
                )
            # accelerate would step it once for each rank, unless told that batches are split.
            counts_whole_steps = True
        else:
            counts_whole_steps = self.split_batches or isinstance(scheduler, Schedule)
        prepared = AcceleratedScheduler(
            scheduler, optimizer, self.step_scheduler_with_optimizer, counts_whole_steps
        )
        # accelerate adjusts this counter of torch's schedules between micro-batches.
        vars(scheduler).setdefault("_step_count", 0)
        self._schedulers.append(prepared)
        return prepared

    def backward(self, loss: Tensor, **options: Any) -> None:
        engine = self._trained_engine()
        engine.set_gradient_accumulation_boundary(self.sync_gradients)
        engine.backward(loss / self.gradient_accumulation_steps, scale_wrt_gas=False, **options)
        if not self.sync_gradients:
            engine.step()  # Only counts the micro-batch.

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        """The stage decides when gradients are reduced."""
        return nullcontext()

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """The clipping of all gradients by their 2-norm is part of the update that follows."""
        engine, chosen = self._trained_engine(), list(parameters)
        given = set(map(id, chosen))
        trained = set(map(id, compress(engine.state.parameters, engine.state.trained())))
        if norm_type != 2 or (given & trained and trained - given):
            return nn.utils.clip_grad_norm_(chosen, max_norm, norm_type)
        limit = engine.config.gradient_clipping
        if math.isfinite(max_norm):
            if self._fixed_clipping and not math.isclose(max_norm, limit):
                raise ConfigError(
                    f"clip_grad_norm_ was given {max_norm}, but the config's gradient_clipping is "
                    f'{limit}. Make that "auto".'
                )
            engine.max_grad_norm = max_norm
        return torch.tensor(engine.grad_norm())

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        nn.utils.clip_grad_value_(parameters, clip_value)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self.engine is not None and self.engine.skipped_last_step

    def unwrap_model(self, model: nn.Module, *args: Any, **options: Any) -> Any:
        if isinstance(model, HfEngine):
            return model.module
        return super().unwrap_model(model, *args, **options)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any] | None:
        """In stage 3 every rank calls it, and only the main process gets the weights."""
        if self.engine is not None and model is self.engine.module:
            model = self.engine
        return weights_of(model.state) if isinstance(model, HfEngine) else model.state_dict()

    def _trained_engine(self) -> HfEngine:
        if self.engine is None:
            raise MylibError(
                "Nothing is being trained. Call accelerator.prepare(model, optimizer)."
            )
        return self.engine

    def _prepare_other(self, thing: Any, placement: bool | None, beside: tuple[Any, ...]) -> Any:
        if isinstance(thing, DataLoader):
            return self.prepare_data_loader(thing, device_placement=placement)
        if isinstance(thing, LRScheduler | Schedule | DummyScheduler):
            return self.prepare_scheduler(thing)
        if isinstance(thing, nn.Module) and not isinstance(thing, HfEngine):
            if self._config is None:  # Under a Trainer, it is a frozen model such as a reference.
                return self.prepare_model(thing, placement, evaluation_mode=True)
            return self.engine_for(thing, self._resolve_config(thing, beside, trained=False), None)
        return thing

    def _resolve_config(
        self, model: nn.Module, objects: tuple[Any, ...], trained: bool = True
    ) -> ResolvedConfig:
        unused = ["checkpoint", "optimizer", "scheduler"] * (not trained)
        config = (self._config or Config.load(DEFAULT_CONFIG)).updated(dict.fromkeys(unused))
        return resolve_config(
            model, fill(config, [*self._settings(config, objects), *model_settings(model)])
        )

    def _settings(self, config: Config, objects: tuple[Any, ...]) -> Iterator[Setting]:
        steps, ranks = self.gradient_accumulation_steps, self.num_processes
        yield Setting("gradient_accumulation_steps", steps, "the accelerator's", always=True)
        sizes = [o.batch_size for o in objects if isinstance(o, DataLoader) and o.batch_size]
        if sizes or not isinstance(config.value("train_batch_size"), int):
            micro = max(1, min(sizes, default=1) // (ranks if self.split_batches else 1))
            yield Setting("train_micro_batch_size_per_gpu", micro, always=True)
        # As in accelerate, "auto" is 1.0. With no such key, only clip_grad_norm_ clips.
        is_given = "gradient_clipping" in config
        yield Setting("gradient_clipping", float(is_given), always=True)
        if self.mixed_precision == "fp8":
            raise ConfigError("mixed_precision is 'fp8', which mylib lacks. Use 'bf16'.")
        for name in ("fp16", "bf16"):
            source = None if self.mixed_precision == "no" else f"mixed_precision == {name!r}"
            yield Setting(f"{name}.enabled", self.mixed_precision == name, source, always=True)
        for each in objects:
            if isinstance(each, Optimizer | DummyOptim):
                values = each.defaults if isinstance(each, Optimizer) else vars(each) | each.kwargs
                for key in {"lr", "weight_decay", "betas", "eps"} & values.keys():
                    yield Setting(f"optimizer.params.{key}", values[key])
                yield Setting("scheduler.params.warmup_max_lr", values["lr"])
            elif isinstance(each, DummyScheduler):
                yield Setting("scheduler.params.warmup_num_steps", max(1, each.warmup_num_steps))
                if total := each.total_num_steps:
                    total = total if self.split_batches else math.ceil(total / ranks)
                    yield Setting("scheduler.params.total_num_steps", total)

    def _save_engine(self, _models: Any, _weights: Any, folder: str) -> None:
        self._trained_engine().save_checkpoint(folder)

    def _load_engine(self, _models: Any, folder: str) -> None:
        self._trained_engine().load_checkpoint(folder)


def skip_within_the_epoch(loader: Any, num_batches: int = 0) -> Any:
    """In older releases the shortened loader forgets its epoch, and shuffles as in the first."""
    rest = accelerate.skip_first_batches(loader, num_batches)
    if hasattr(loader, "iteration"):
        rest.iteration = loader.iteration
    return rest


def refuse_other_engines() -> None:
    for name in ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM"):
        if os.environ.get(name, "").lower() == "true":
            raise ConfigError(
                f"{name} is set, so accelerate would start another engine beside mylib's. Start "
                "the script with `mylib run` or torchrun, and give it the config itself."
            )


def _trained_by(optimizer: Optimizer | DummyOptim, models: list[nn.Module]) -> nn.Module:
    """The model that has the optimizer's parameters."""
    if isinstance(optimizer, DummyOptim):
        optimizer.params = list(optimizer.params)
    entries = optimizer.params if isinstance(optimizer, DummyOptim) else optimizer.param_groups
    groups = [entry["params"] if isinstance(entry, dict) else [entry] for entry in entries]
    trained = {id(parameter) for group in groups if isinstance(group, list) for parameter in group}
    shares = {model: trained.intersection(map(id, model.parameters())) for model in models}
    chosen = max(models, key=lambda model: len(shares[model]))
    if any(share - shares[chosen] for share in shares.values()):
        raise MylibError(
            "The optimizer has the parameters of several models, and an engine trains one. Put "
            "them in one nn.Module, or prepare each model with an optimizer of its own."
        )
    return chosen


def _real_optimizer(
    given: Optimizer | DummyOptim, config: ResolvedConfig, model: nn.Module
) -> Optimizer:
    if isinstance(given, Optimizer):
        return given
    if (optimizer := build_optimizer(config, given.params, model)) is None:
        raise ConfigError("A DummyOptim was given, but the config has no optimizer block.")
    return optimizer
