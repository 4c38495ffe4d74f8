"""transformers' Trainer on mylib's engine.

The training loop stays transformers' own. It is handed an engine where it would wrap the model, and
an accelerator whose `backward`, clipping and optimizer lead to that engine.
"""

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.integrations import MLflowCallback

from mylib import tracking
from mylib.config import ResolvedConfig
from mylib.engine.initialize import resolve_config
from mylib.events import Request
from mylib.hf.accelerator import Accelerator, EngineOptimizer, skip_within_the_epoch
from mylib.hf.arguments import ArgumentsMixin, set_up_for_these_ranks, training_config
from mylib.hf.auto_values import Setting, fill, model_settings, run_settings, trainer_settings
from mylib.hf.by_name import loading_in_shards
from mylib.hf.engine import HfEngine
from mylib.hf.full_weights import generate_in_shards
from mylib.hf.precision import widen_outputs
from mylib.hf.trainer_saving import TrainerSaving
from mylib.optim.factory import build_optimizer, build_scheduler
from mylib.zero import registry

_ONLY_EVALUATED = {
    **dict.fromkeys(["optimizer", "activations", "checkpoint"]),
    **dict.fromkeys(["sequence_parallel_size", "train_batch_size"]),
    "mlflow": {"enabled": False},  # The trained model's engine is the one that describes the run.
}


class TrainerMixin(TrainerSaving):
    """List it before any subclass of Trainer: `class Mine(TrainerMixin, SFTTrainer)`.

    `engine` is the mylib engine, which the first `train` or `evaluate` starts. Later calls keep it
    unless the model or the optimizer has been replaced.
    """

    trains_with_mylib = True
    optimizer: Any
    lr_scheduler: Any
    _resolved: ResolvedConfig | None = None
    # An evaluation before any training makes the optimizer. These are the arguments and trainable
    # parameters of that moment, so that `train` can tell whether it needs a new one.
    _assumed: object = None
    _early_move: RemovableHandle | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(
                f"In the bases of {cls.__name__}, TrainerMixin must come before Trainer."
            )

    def __init__(self, *args: Any, **options: Any) -> None:
        given = [each for each in (*args, *options.values()) if isinstance(each, ArgumentsMixin)]
        is_sharded = any(training_config(each).zero_optimization.stage == 3 for each in given)
        with loading_in_shards() if is_sharded else nullcontext():
            super().__init__(*args, **options)
        widen_outputs(self.model)
        self._allow_mixed_dtypes()

    def create_accelerator_and_postprocess(self) -> None:
        set_up_for_these_ranks(self.args)
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator
        self.accelerator.leave_precision_to_the_engine()
        self.accelerator.split_sequences(training_config(self.args).sequence_size())
        self.accelerator.shard_frozen = self._shard_frozen
        # This early because newer TRL computes reference log-probabilities in its constructor.
        if isinstance(model := getattr(self, "model", None), nn.Module):
            widen_outputs(model)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        resumed = self._prepare_checkpoints(resume_from_checkpoint)
        with self._keeping_the_global_batch(resumed):
            if self._assumed is not None and self._assumed != self._assumptions():
                self.optimizer = None
            self._assumed = None
            return super().train(resumed, *args, **options)

    def _inner_training_loop(self, batch_size: int | None = None, **options: Any) -> Any:
        if not self.args.auto_find_batch_size:
            # On a resume, older releases take the saved size over one that the user has changed.
            batch_size = self._train_batch_size = self.args.train_batch_size
        module: Any = sys.modules[transformers.Trainer.__module__]
        stock, module.skip_first_batches = module.skip_first_batches, skip_within_the_epoch
        try:
            return super()._inner_training_loop(batch_size, **options)
        finally:
            module.skip_first_batches = stock

    def set_initial_training_values(self, *args: Any, **options: Any) -> Any:
        values = super().set_initial_training_values(*args, **options)
        self._resolved = self._resolve_config(steps=values[-1])
        return values

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args) // self._sequence_size())

    def floating_point_ops(self, inputs: Any) -> int:
        return int(super().floating_point_ops(inputs) // self._sequence_size())

    def create_optimizer(self, *args: Any, **options: Any) -> Any:
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            trainable = [each for each in self.model.parameters() if each.requires_grad]
            self.optimizer = build_optimizer(self._config(), trainable, self.model)
        return super().create_optimizer(*args, **options)

    @classmethod
    def get_optimizer_cls_and_kwargs(cls, *args: Any, **options: Any) -> Any:
        kind, keywords = super().get_optimizer_cls_and_kwargs(*args, **options)
        # The engine has its own fused update, and older torch refuses this until weights are moved.
        if kind is torch.optim.AdamW:
            keywords.pop("fused", None)
        return kind, keywords

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None:
            self.lr_scheduler = build_scheduler(self._config(), optimizer or self.optimizer)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def autocast_smart_context_manager(self, *_: Any, **__: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The engine does that, a shard at a time, unless the model is called before it starts."""
        if device.type != "cpu" and self.engine is None:
            self._early_move = model.register_forward_pre_hook(
                _move_to_inputs_device, with_kwargs=True
            )

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        engine = self.engine
        is_current = engine is not None and engine.module is self.model and not engine.state.retired
        has_optimizer = getattr(self.optimizer, "engine", None) is engine
        if not is_current or (training and not has_optimizer):
            self._start_engine()
        if training and self._restart is not None and self.engine is not None:
            self._restart.finish(self.engine.config)
            self._restart = None
        self.model_wrapped = self.deepspeed = self.engine
        return self.engine

    def _prepare_inputs(self, inputs: Any) -> Any:
        return self._round_inputs(super()._prepare_inputs(inputs), {"labels", *self.label_names})

    def _shard_frozen(self, model: nn.Module) -> bool:
        """In stage 3, give an engine to a model that is only evaluated, such as TRL's reference."""
        widen_outputs(model)
        if registry.owners_of(model.parameters()):
            return True
        if not {*model.parameters()}.isdisjoint(self.model.parameters()):
            return False  # A parameter has one engine, and these will be the trained model's.
        config = self._resolve_config(steps=None, trained=False)
        if is_sharded := config.zero_optimization.stage == 3:
            # The model keeps its engine alive. TRL may call it before any batch has been rounded.
            HfEngine(model, config, None).cast_at_layers()
        return is_sharded

    def _start_engine(self) -> None:
        if self._early_move is not None:
            self._early_move.remove()
        if self.engine is not None and self.engine.module is not self.model:
            self.engine.destroy()
        widen_outputs(self.model)
        # Training may follow, and a second engine would have to gather the first one's shards.
        is_trainable = any(parameter.requires_grad for parameter in self.model.parameters())
        if self.optimizer is None and self.train_dataset is not None and is_trainable:
            self.create_optimizer()
            self._assumed = self._assumptions()
        optimizer = self.optimizer
        if isinstance(optimizer, EngineOptimizer):
            optimizer = optimizer.optimizer
        if optimizer is None:
            self.engine = self.accelerator.engine_for(self.model, self._config(), None)
        else:
            self.optimizer = self.accelerator.start_engine(self.model, self._config(), optimizer)
            self.engine = self.optimizer.engine
        self.engine.postponed = Request.NONE
        if not getattr(self.args, "ds3_gather_for_generation", True):  # An argument of TRL's.
            generate_in_shards(self.model)
        # transformers' MLflow callback would start a second run beside mylib's.
        for callback in list(self.callback_handler.callbacks):
            if isinstance(callback, MLflowCallback):
                self.remove_callback(callback)

    def _sequence_size(self) -> int:
        return int(self.accelerator.sequence_parallel_size)

    def _assumptions(self) -> object:
        return [each.requires_grad for each in self.model.parameters()], self.args.to_dict()

    def _config(self) -> ResolvedConfig:
        if self._resolved is None:
            self._resolved = self._resolve_config(self._count_steps())
        return self._resolved

    def _count_steps(self) -> int | None:
        if self.train_dataset is None:
            return None
        count = super().set_initial_training_values
        # transformers 4 also takes the total batch size, which the number of steps doesn't use.
        total = [1] * ("total_train_batch_size" in inspect.signature(count).parameters)
        return int(count(self.args, self.get_train_dataloader(), *total)[-1])

    def _resolve_config(self, steps: int | None, trained: bool = True) -> ResolvedConfig:
        config = training_config(self.args).updated(self._kept_batch)
        if not steps:
            config = config.updated({"scheduler": None})
        if config.checkpoint.dir:
            config = config.updated({"checkpoint.resume": False})  # `train` does the resuming.
        settings = [*trainer_settings(config, self.args, steps), *model_settings(self.model)]
        if not trained:
            return resolve_config(self.model, fill(config, settings).updated(_ONLY_EVALUATED))
        if "mlflow" in self.args.report_to:
            config = fill(config, [Setting("mlflow.enabled", True, always=True)])
        # Any key in the mlflow block turns tracking on, so tags are added only if it is on.
        if tracking.is_on(config):
            settings += run_settings(self.args, self.model)
        return resolve_config(self.model, fill(config, settings))


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' Trainer, with the same arguments and methods."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """transformers' Seq2SeqTrainer, with the same arguments and methods."""


def _move_to_inputs_device(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """TRL precomputes reference log-probabilities with the model, from batches on the GPU."""
    inputs = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    device = next((each.device for each in inputs if each.device.type != "cpu"), None)
    if device is not None and any(each.device.type == "cpu" for each in model.parameters()):
        with torch.inference_mode(False):  # The weights are yet to be trained.
            model.to(device)
