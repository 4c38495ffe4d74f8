"""What a Trainer gains on mylib's engine, be it mylib.hf's or transformers' own in the drop-in."""

from collections.abc import Collection, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import torch

from mylib import events
from mylib.events import Request
from mylib.hf import mixed_dtypes, precision
from mylib.hf.engine import HfEngine

if TYPE_CHECKING:
    from transformers import Trainer as Stock
else:
    Stock = object  # The user's class supplies the real base.

# The engine reports these itself, at every step.
_ENGINES_OWN = frozenset({"loss", "grad_norm", "learning_rate"})


class TrainerBase(Stock):
    """Keeps a loss's inputs exact, saves or stops on request, and reports the Trainer's logs."""

    args: Any
    compute_loss_func: Any
    deepspeed: HfEngine | None  # transformers' name for the engine.
    _saved_step: int | None = None

    def log(self, logs: dict[str, Any], *args: Any, **options: Any) -> None:
        super().log(logs, *args, **options)
        if self.deepspeed is not None:
            self.deepspeed.log(_as_metrics(logs))

    def _dtype(self) -> torch.dtype | None:
        """That of the weights, if the engine has cast them."""
        return None if self.deepspeed is None else self.deepspeed.state.settings.dtype

    def _allow_mixed_dtypes(self) -> None:
        for name in ("compute_loss", "training_step", "prediction_step"):
            method = getattr(self, name)
            # These libraries' own methods are written for floats in fp32.
            is_stock = getattr(method, "__module__", "").startswith(
                ("transformers.", "trl.", "mylib.")
            )
            if not is_stock or (name == "compute_loss" and self.compute_loss_func is not None):
                # On the instance, to be outside every subclass's method, whoever calls it.
                setattr(self, name, mixed_dtypes.allowed_in(method, self._dtype))

    def _round_inputs(self, inputs: Any, never: Collection[str]) -> Any:
        """Round what the first layers take now, and other floats only if the model is given them.

        The entries named in `never` keep their type even then.
        """
        if (engine := self.deepspeed) is None or (dtype := self._dtype()) is None:
            return inputs
        if not isinstance(inputs, MutableMapping):  # With no names, nothing tells floats apart.
            return precision.rounded(inputs, dtype)
        # `generate` hands its inputs to the model's parts, past the engine.
        generates = getattr(self.args, "predict_with_generate", False) and not self.model.training
        is_any_left = False
        for name, value in inputs.items():
            if name in never or not precision.has_wide(value, dtype):
                continue
            if generates or precision.is_layer_input(name, self.model):
                inputs[name] = precision.rounded(value, dtype)
            else:  # It may be for the loss, as DPO's reference log-probabilities are.
                is_any_left = True
        if is_any_left or engine.call_cast is not None:
            labels = [inputs[name] for name in never if name in inputs]
            engine.call_cast = precision.CallCast(dtype, never, labels)
            engine.cast_at_layers()
        return inputs

    def _maybe_log_save_evaluate(
        self, loss: Any, norm: Any, model: Any, trial: Any, *args: Any, **options: Any
    ) -> None:
        """Also handles requests to save or stop, now that the Trainer has counted the step."""
        super()._maybe_log_save_evaluate(loss, norm, model, trial, *args, **options)
        requests, model.postponed = model.postponed, Request.NONE

        def save() -> None:
            if self._saved_step != self.state.global_step:
                self._save_checkpoint(model, trial)
                self.control: Any = self.callback_handler.on_save(
                    self.args, self.state, self.control
                )
            model.group.exchange("the end of a requested save")  # Rank 0 may still be writing.

        if Request.STOP in requests:
            self.is_in_train = False
        if requests:
            model.checkpointer.after_step(requests, save)
        if Request.STOP in requests:
            raise events.Stopped(f"Stopped on request after step {self.state.global_step}.")

    def _save_checkpoint(self, *args: Any, **options: Any) -> None:
        super()._save_checkpoint(*args, **options)
        self._saved_step = self.state.global_step


def _as_metrics(logs: Mapping[str, Any]) -> dict[str, float]:
    """`eval_loss` becomes `eval/loss`. The mean over the whole run must not pass for a step's."""
    metrics = {}
    for name, value in logs.items():
        if name not in _ENGINES_OWN and isinstance(value, int | float):
            phase, _, rest = name.replace("train_loss", "train_mean_loss").partition("_")
            is_phased = rest and phase in ("train", "eval", "test")
            metrics[f"{phase}/{rest}" if is_phased else f"train/{name}"] = value
    return metrics
