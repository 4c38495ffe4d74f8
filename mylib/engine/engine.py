"""The engine: a model with its optimizer, schedule and sharded state, driven by three calls."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mylib import events, tracking
from mylib.config import Config
from mylib.config.memory import next_step
from mylib.engine import inputs, startup, totals
from mylib.engine.loader import ShardedLoader
from mylib.engine.meter import Meter, describe_breakdown
from mylib.engine.saving import Saver
from mylib.errors import CheckpointError, ConfigError, MylibError
from mylib.events import Request
from mylib.optim.scaler import LossScaler
from mylib.torch_versions import is_compiling
from mylib.zero.state import ZeroState

_log = logging.getLogger("mylib")


class Engine(nn.Module):
    """Call it as you would the model, then `backward(loss)` and `step()`, for each micro-batch."""

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        loader: ShardedLoader | None = None,
    ) -> None:
        super().__init__()
        self.module = model
        self.optimizer, self.lr_scheduler, self.loader = optimizer, scheduler, loader
        self.group = startup.open_group()
        self.device = self.group.device
        self.config = config.resolve(self.group.size)
        self.max_grad_norm = self.config.gradient_clipping
        self.scaler = LossScaler.of(self.config, self.device.type)
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self.skipped_in_a_row = 0
        self.last_metrics: dict[str, float] = {}
        self._boundary: bool | None = None
        self.summed_loss: Tensor | None = None
        self.awaiting_step = False
        self._interrupted: str | None = None
        self._destroyed = False
        self._meter = Meter(self.device, breakdown=self.config.wall_clock_breakdown)
        self.kernels = startup.prepare_kernels(self.config, self.device)
        tracking.attach(self.config, model, self.group.rank, weights=self.full_state_dict)
        with self._advising():
            self.state = ZeroState(model, self.config, optimizer, self.group)
        if optimizer is not None:
            # Its groups no longer lead to the gradients. The end of its lease undoes this.
            vars(optimizer)["zero_grad"] = self.zero_grad
        events.emit(self._started())
        self.saver = Saver(self)
        self.saver.start()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device.type != "cpu":
            args, kwargs = inputs.to_device((args, kwargs), self.device)
        if is_compiling():
            with self._autocast():
                return self.module(*args, **kwargs)
        self.saver.before_call()
        with self._meter.phase("forward"), self._advising(), self._autocast():
            return self.module(*args, **kwargs)

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Add this micro-batch's gradients. `scale_wrt_gas` averages over the micro-batches."""
        self._check_trainable()
        _check_loss(loss)
        share = 1 / self.config.gradient_accumulation_steps if scale_wrt_gas else 1.0
        with self._meter.phase("backward"), self._advising(), self._all_or_nothing("backward"):
            scaled = loss.float().reshape(()) * (share * self.scaler.scale)
            last = self.is_gradient_accumulation_boundary()
            self.state.backward(scaled, last=last, retain_graph=retain_graph)
        weighted = loss.detach().float().reshape(()) * share
        self.summed_loss = weighted if self.summed_loss is None else self.summed_loss + weighted
        self.awaiting_step = True
        return loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Call after every micro-batch. It updates the weights after the last of each step."""
        self._check_trainable()
        self.saver.before_step()
        if not self.awaiting_step and self.state.has_loose_gradients():
            raise MylibError("Call engine.backward(loss) in place of loss.backward().")
        boundary = self.is_gradient_accumulation_boundary()
        self.micro_steps += 1
        self.awaiting_step = False
        if not boundary:
            return
        with self._meter.phase("update"), self._advising(), self._all_or_nothing("step"):
            requests = events.take_requests() | self.saver.due()
            assert self.optimizer is not None
            rate = float(self.optimizer.param_groups[0]["lr"])
            summed = totals.add_up(self.state, "engine.step()", self.summed_loss, requests, rate)
            totals.check_rates(summed.rates)
            metrics = self._update(summed)
        self._conclude(metrics, lr_kwargs or {})
        if summed.requests:
            self._obey(summed.requests)

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        if self._boundary is not None:
            return self._boundary
        return (self.micro_steps + 1) % self.config.gradient_accumulation_steps == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Decide that yourself from now on, instead of having the micro-batches counted."""
        self._boundary = is_boundary

    def grad_norm(self) -> float:
        """The global norm of the gradients so far, before clipping. Every rank calls it."""
        summed = totals.add_up(self.state, "engine.grad_norm()", None, Request.NONE)
        return summed.scaled_norm / self.scaler.scale

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Between `backward` and `step`, or after `backward` failed, drop the step's gradients.

        Anywhere else it spares those of earlier micro-batches, as scripts call it after each one.
        """
        if self._interrupted == "backward":
            self.group.exchange("engine.zero_grad() after an error")
            self._interrupted, self.awaiting_step = None, True
        if self.awaiting_step:
            self.discard_gradients()
        self.state.drop_loose_gradients()

    @property
    def is_intact(self) -> bool:
        """Whether its state is fit to be saved."""
        return not (self._interrupted or self.state.retired or self.saver.is_half_loaded)

    def discard_gradients(self) -> None:
        self.state.discard_gradients()
        self.summed_loss, self.awaiting_step = None, False

    def full_state_dict(self) -> dict[str, Any] | None:
        """Every rank calls it. Rank 0 gets master weights and buffers on the CPU, the rest None."""
        self._check_loaded()
        return self.state.access.full_state_dict()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Every rank enters it, and inside holds the whole model, to use as it likes."""
        self._check_loaded()
        with self.state.gathered():
            yield

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add your own numbers to the dashboard and to MLflow, at the current step."""
        numbers = {}
        for name, value in metrics.items():
            try:
                numbers[str(name)] = float(value.detach() if isinstance(value, Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                raise MylibError(
                    f"engine.log takes single numbers; {name!r} is {value!r}."
                ) from None
        events.emit(events.Logged(self.group.rank, self.global_steps, numbers))

    def save_checkpoint(
        self,
        save_dir: str | Path | None = None,
        tag: str | None = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        wait: bool | str = True,
    ) -> Path:
        """Every rank calls it. It loads on any number of ranks, stage and placement.

        It returns once the save is on the disk. With `wait=False` it returns once the state is
        copied, and the next `step`, save, load or `destroy` raises if the writing fails.
        """
        self._check_whole()
        return self.saver.save(
            save_dir, tag, client_state, save_latest, exclude_frozen_parameters, wait=wait
        )

    def load_checkpoint(
        self,
        load_dir: str | Path | None = None,
        tag: str | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        *,
        missing_ok: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Every rank calls it. Returns the path and the client state."""
        self._check_current()
        return self.saver.load(
            load_dir,
            tag,
            load_module_strict,
            load_optimizer_states,
            load_lr_scheduler_states,
            load_module_only,
            missing_ok=missing_ok,
        )

    def save_16bit_model(
        self,
        save_dir: str | Path,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> Path:
        """Every rank calls it. Writes the weights alone, in the model's compute dtype."""
        self._check_loaded()
        return self.saver.save_16bit_model(save_dir, save_filename, exclude_frozen_parameters)

    def destroy(self) -> None:
        """End the run and free the training state. The weights can still be used and read."""
        if not self._destroyed:
            self._destroyed = True
            try:
                self.saver.close()
            finally:
                # While a save's error is being raised, this ends the MLflow run as failed.
                tracking.flush(self.module)
                self.state.drop_training_state()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def __getstate__(self) -> NoReturn:
        raise MylibError(
            "An engine can't be copied or pickled. Copy engine.module inside `with "
            "engine.gathered():`, or use engine.full_state_dict() or engine.save_checkpoint()."
        )

    def _update(self, summed: totals.Totals) -> dict[str, float]:
        scale = self.scaler.scale
        norm = summed.scaled_norm / scale
        if math.isfinite(norm):
            self.state.update(summed.used, totals.clip_factor(norm, self.max_grad_norm) / scale)
        self.state.buffers.sync(summed.buffer_flags)
        self.state.gradients.clear()
        self.summed_loss = None
        return {
            "train/loss": summed.loss,
            "train/lr": summed.rates[0],
            "train/grad_norm": norm,
            "train/loss_scale": scale,
        }

    def _conclude(self, metrics: dict[str, float], lr_kwargs: Mapping[str, Any]) -> None:
        skipped = not math.isfinite(metrics["train/grad_norm"])
        self.global_steps += 1
        self.global_samples += self.config.train_batch_size
        self.skipped_steps += skipped
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if not skipped and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        self.last_metrics = metrics | self._meter.end_step(self.config.train_batch_size)
        events.emit(events.Stepped(self.group.rank, self.global_steps, self.last_metrics, skipped))
        if self.group.rank == 0:
            self._narrate(skipped)
        self.scaler.update(skipped)
        if self.skipped_in_a_row >= self.config.max_skipped_steps:
            raise MylibError(
                f"The last {self.skipped_in_a_row} steps all had NaN or infinite gradients, and "
                "were skipped. Check the data and the loss, or lower the learning rate; "
                "max_skipped_steps sets this limit."
            )

    def _narrate(self, skipped: bool) -> None:
        if skipped:
            # A dynamic loss scale finds its level by overflowing.
            level = logging.INFO if self.scaler.dynamic else logging.WARNING
            _log.log(
                level, "Step %d was skipped: a gradient is NaN or infinite.", self.global_steps
            )
        every = 1 if self.config.steps_per_print is None else self.config.steps_per_print
        if self.config.wall_clock_breakdown and every and self.global_steps % every == 0:
            print(describe_breakdown(self.global_steps, self.last_metrics), flush=True)

    def _obey(self, requests: Request) -> None:
        self.saver.after_step(requests)
        if Request.STOP in requests:
            raise events.Stopped(f"Stopped on request after step {self.global_steps}.")

    def _started(self) -> events.Started:
        return events.Started(
            rank=self.group.rank,
            world_size=self.group.size,
            config=self.config.to_dict(),
            parameters=sum(spec.shape.numel() for spec in self.state.specs),
            device=str(self.device),
            transport=self.group.transport.name,
            kernels=self.kernels,
            total_steps=self.config.total_steps,
        )

    def _autocast(self) -> AbstractContextManager[Any]:
        block = self.config.torch_autocast
        if not block.enabled:
            return nullcontext()
        return torch.autocast(
            self.device.type, getattr(torch, block.dtype) if block.dtype else None
        )

    @contextmanager
    def _advising(self) -> Iterator[None]:
        """Add the next thing to try to an out-of-memory error, which keeps its type."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            text = str(error)
            if (
                isinstance(error, MemoryError)
                or "out of memory" in text
                or "can't allocate" in text
            ):
                advice = next_step(self.config, self.group.size, gpu=self.device.type != "cpu")
                error.args = (f"{text}\n{advice}",)
            raise

    @contextmanager
    def _all_or_nothing(self, call: str) -> Iterator[None]:
        self._interrupted = call
        yield
        self._interrupted = None

    def _check_current(self) -> None:
        if self.state.retired:
            raise MylibError("A later initialize took this engine's model. Use the new engine.")

    def _check_loaded(self) -> None:
        self._check_current()
        if self.saver.is_half_loaded:
            raise CheckpointError(
                "An error interrupted engine.load_checkpoint(), so the engine holds parts of two "
                "states. Load a checkpoint again before going on."
            )

    def _check_whole(self) -> None:
        self._check_loaded()
        if self._destroyed:
            raise MylibError("This engine was destroyed. Call initialize again to train on.")
        if self._interrupted == "step":
            raise MylibError(
                "An error interrupted engine.step(), so the weights may be half updated. Call "
                "initialize again and load the last checkpoint."
            )

    def _check_trainable(self) -> None:
        self._check_whole()
        if self.optimizer is None:
            raise ConfigError(
                "This engine has no optimizer. Give initialize one, or name one in the config."
            )
        if self._interrupted == "backward":
            raise MylibError(
                "An error interrupted engine.backward(), so its gradients are incomplete. The "
                "weights are intact: if it failed on every rank, call engine.zero_grad() on every "
                "rank to drop this step's gradients and go on."
            )


def _check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise MylibError(f"engine.backward takes a tensor with one element, and was given {found}.")
    if not loss.requires_grad:
        raise MylibError(
            "The loss doesn't depend on a trainable parameter. Compute it outside torch.no_grad(), "
            "and without .detach() or .item()."
        )
