"""transformers' own Trainer: what it shares with mylib.hf's, and what it needs to train again."""

import inspect
import sys
from functools import cache
from typing import Any

from torch.optim import Optimizer

from mylib.config import Config
from mylib.errors import MylibError
from mylib.events import Request
from mylib.hf import versions
from mylib.hf.engine import HfEngine
from mylib.hf.trainer_base import TrainerBase


class _StockTrainer(TrainerBase):
    """Goes just above transformers' Trainer, so that a subclass's methods still come first."""

    is_deepspeed_enabled: bool

    def _prepare_inputs(self, inputs: Any) -> Any:
        # With this flag, transformers casts every float in the batch to the weights' type.
        self.is_deepspeed_enabled = self._dtype() is None
        try:
            inputs = super()._prepare_inputs(inputs)
        finally:
            self.is_deepspeed_enabled = True
        # A model that was written for DeepSpeed may need even its labels in 16 bits.
        return self._round_inputs(inputs, never=())


def adopt_trainer(engine: HfEngine) -> None:
    """If a Trainer is making this engine for its model, give it `TrainerBase`."""
    trainer = _calling_trainer()
    if trainer is None or trainer.model is not engine.module:
        return
    if not isinstance(trainer, _StockTrainer):
        if not versions.is_supported("transformers"):
            return  # Its private methods may differ.
        trainer.__class__ = _adopted(trainer.__class__)
        trainer._allow_mixed_dtypes()
    trainer._saved_step, engine.postponed = None, Request.NONE


@cache
def _adopted(kind: type) -> type:
    stock = sys.modules["transformers.trainer"].Trainer
    bases = (_StockTrainer, stock) if kind is stock else (kind, _adopted(stock))
    return type(kind.__name__, bases, {"__module__": kind.__module__})


def drop_empty_groups(optimizer: Optimizer) -> None:
    """DeepSpeed does, so a schedule that was saved under it has no rate for them.

    A group that a scheduler has counted already must stay.
    """
    groups = optimizer.param_groups
    groups[:] = [group for group in groups if group["params"] or "initial_lr" in group]


def release_from_trainer(engine: HfEngine) -> None:
    """`train()` destroys the engine, but makes a new one only for a model that has none."""
    trainer = _calling_trainer("_inner_training_loop")
    if trainer is None or trainer.model_wrapped is not engine:
        return
    if engine.optimizer is None:
        _restore_training_config(trainer)
    trainer.model_wrapped = trainer.model


def _restore_training_config(trainer: Any) -> None:
    """To evaluate, transformers removed the optimizer, and fitted the schedule to no steps."""
    if not trainer.args.deepspeed:
        raise MylibError(
            "This Trainer evaluated before it trained, for which transformers removed the "
            "optimizer from accelerate's DeepSpeed config. Give the config to the arguments as "
            "deepspeed=, or give them eval_on_start=True instead."
        )
    given = Config.load(trainer.args.deepspeed).to_dict()
    live = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    live.config.update({key: given[key] for key in ("optimizer", "scheduler") if given.get(key)})
    live.trainer_config_process(trainer.args)


def _calling_trainer(method: str | None = None) -> Any:
    """The Trainer that has led to this call, through `method` if one is named."""
    stock = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        is_candidate = code.co_varnames[:1] == ("self",) and method in (None, code.co_name)
        if is_candidate and isinstance(caller := frame.f_locals.get("self"), stock):
            return caller
    return None
