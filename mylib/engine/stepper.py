"""The two ways into an update: `engine.step()`, with DeepSpeed's meaning, and torch's own step."""

import logging
import math
from typing import Any

from torch.optim import Optimizer

from mylib import events
from mylib.engine import routing, step
from mylib.engine.checkpointing.checkpointer import Checkpointer
from mylib.engine.schedule_habit import ScheduleHabit
from mylib.engine.totals import Totals, check_rates
from mylib.engine.train_state import TrainState
from mylib.events import Request
from mylib.zero.init.assembly import follow_model, overlap_all_gathers
from mylib.zero.storage.offloader import Kind
from mylib.zero.update.binding import OptimizerBinding

_log = logging.getLogger("mylib")


class Stepper:
    """It takes the phases from reduce to all-gather, for as long as its engine lasts.

    Either way the update runs inside the optimizer's own `step`, between its hooks.
    """

    def __init__(self, train: TrainState, checkpointer: Checkpointer) -> None:
        self.schedule_habit = ScheduleHabit()
        self._train = train
        self._checkpointer = checkpointer
        # What `engine.step()` steps, even while another optimizer stands in reports and saves.
        self._given: tuple[Optimizer | None, Any] = train.optimizer, train.lr_scheduler
        # While the engine calls the optimizer: the totals if they still hold, and the clipping.
        self._prepared: tuple[Totals | None, float] | None = None

    def step_for_engine(self, max_norm: float) -> Totals:
        """Clip, step the optimizer and clear its gradients. After an overflow, only clear them."""
        zero = self._train.zero
        zero.weights.finish_overlap()
        follow_model(zero)
        self._return_to_given_optimizer()
        assert zero.binding is not None
        totals = self._reduce(zero.binding, "engine.step()", self._requests())
        if math.isfinite(totals.grad_norm):
            factor = step.clip(totals.grad_norm, max_norm)
            self._prepared = totals, factor
            try:
                if routing.runs_code_before_update(zero.binding.optimizer):
                    # That code must find the gradients clipped, and may change them or the weights.
                    zero.grad_attributes.show()
                    zero.grad_attributes.scale(zero.binding.members, factor)
                    self._prepared = None, 1.0
                zero.binding.optimizer.step()
            finally:
                self._prepared = None
        zero.buffers.sync(totals.buffer_flags)
        zero.grad_attributes.clear(zero.optimized())
        self._train.summed_loss = None
        return totals

    def continue_engines_step(self, binding: OptimizerBinding) -> bool:
        """Update, if it was `step_for_engine` that called this optimizer. Says whether it was."""
        if self._prepared is None or binding is not self._train.zero.binding:
            return False
        totals, factor = self._prepared
        if totals is None:
            self._train.adopt_gradients()
            totals = self._reduce(binding, "the optimizer's step", Request.NONE)
        self._update(binding, totals, factor)
        return True

    def step_for_script(self, binding: OptimizerBinding, max_norm: float) -> Totals | None:
        """It leaves the gradients in place. Only a step of the engine's optimizer gives totals."""
        train, zero = self._train, self._train.zero
        train.check_can_train(needs_optimizer=False)
        self._choose_engines_optimizer(binding)
        requests = Request.NONE
        if is_engines := binding is zero.binding:
            self._checkpointer.before_step()
            if self.schedule_habit.observe(train.lr_scheduler):
                requests = self._requests()
        totals = self._reduce(binding, "optimizer.step()", requests)
        self._update(binding, totals, step.clip(totals.grad_norm, max_norm))
        zero.buffers.sync(totals.buffer_flags)
        zero.grad_attributes.show()
        if is_engines:
            train.count_scripts_step()
            return totals
        if not math.isfinite(totals.grad_norm):
            self.log_skip(f"A step of {type(binding.optimizer).__name__}")
            self.update_loss_scale(overflow=True)
        return None

    def update_loss_scale(self, *, overflow: bool) -> None:
        zero = self._train.zero
        before = zero.scaler.scale
        zero.scaler.update(overflow)
        zero.grad_attributes.change_loss_scale(zero.scaler.scale / before)

    def log_skip(self, what: str) -> None:
        if self._train.world.rank == 0:
            # A dynamic loss scale finds its level by overflowing.
            level = logging.INFO if self._train.zero.scaler.dynamic else logging.WARNING
            _log.log(level, "%s was skipped: a gradient is NaN or infinite.", what)

    def _requests(self) -> Request:
        return events.take_requests() | self._checkpointer.due()

    def _reduce(self, binding: OptimizerBinding, label: str, requests: Request) -> Totals:
        # Now, while a lack of room for the state can't leave the weights half updated.
        self._train.zero.offloader.reload(*Kind)
        binding.refresh()
        # transformers' Adafactor has None, as it works out a rate for each parameter.
        rate = float(binding.optimizer.param_groups[0].get("lr") or 0)
        loss = self._train.summed_loss
        totals = step.reduce(self._train.zero, binding.members, label, loss, requests, rate)
        check_rates(totals.rates)
        return totals

    def _update(self, binding: OptimizerBinding, totals: Totals, factor: float) -> None:
        """If any gradient isn't finite, every rank skips it."""
        if math.isfinite(totals.grad_norm):
            with self._train.updating():
                updated = step.update(self._train.zero, binding, totals, factor)
                step.all_gather(self._train.zero, totals, updated)

    def _choose_engines_optimizer(self, binding: OptimizerBinding) -> None:
        """One that has all the parameters of the engine's replaces it, in reports and in saves."""
        zero = self._train.zero
        binding.follow_groups()
        has_all = zero.binding is None or not (zero.optimized() & ~binding.members).any()
        if binding is not zero.binding and (has_all or binding.optimizer is self._given[0]):
            self._switch_to(binding)

    def _return_to_given_optimizer(self) -> None:
        train = self._train
        current = train.zero.binding and train.zero.binding.optimizer
        if train.optimizer is not current or self._given[0] is None:  # It is the script's choice.
            self._given = train.optimizer, train.lr_scheduler
        if (given := self._given[0]) is not current and given is not None:
            self._switch_to(routing.binding_of(given, train.zero))

    def _switch_to(self, binding: OptimizerBinding) -> None:
        optimizer, scheduler = self._given
        is_given = binding.optimizer is optimizer
        self._checkpointer.follow_optimizer(binding.optimizer, scheduler if is_given else None)
        self._train.zero.binding = binding
        overlap_all_gathers(self._train.zero)
