"""The engine: a model with its optimizer, schedule and sharded state, driven by three calls."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mylib import events, tracking
from mylib.activations.switches import Switches
from mylib.config import ResolvedConfig
from mylib.config.fitting import next_step
from mylib.engine import generation, routing, startup, step
from mylib.engine.checkpointing.checkpointer import Checkpointer
from mylib.engine.loader import ShardedLoader
from mylib.engine.meter import Meter, describe_breakdown
from mylib.engine.stepper import Stepper
from mylib.engine.stragglers import Stragglers
from mylib.engine.totals import Totals
from mylib.engine.train_state import TrainState
from mylib.errors import MylibError
from mylib.events import Request
from mylib.sequence.parallelism import SequenceParallelism, warn_if_unused
from mylib.torch_versions import is_compiling
from mylib.wrapper import Wrapper
from mylib.zero.export import gather_state_dict
from mylib.zero.init.assembly import build_state, follow_model
from mylib.zero.storage.offloader import Kind
from mylib.zero.storage.shard import MASTER
from mylib.zero.update.binding import OptimizerBinding

_KEEP_ALIVE = "_mylib_engine"


class _KeepAlive:
    """An attribute of the model, which is None in any copy of it."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _of_train_state(name: str) -> Any:
    """An attribute that scripts read and set on the engine, and that checkpoints hold."""
    return property(
        lambda engine: getattr(engine.train_state, name),
        lambda engine, value: setattr(engine.train_state, name, value),
    )


class Engine(Wrapper):
    """Call it as you would the model, then `backward(loss)` and `step()`, for each micro-batch.

    It owns the training state and its checkpointer until `destroy`. It checks each call, counts,
    measures and reports, and leaves the work itself to `mylib.engine.step`.
    """

    config: ResolvedConfig = _of_train_state("config")
    optimizer: Optimizer | None = _of_train_state("optimizer")
    lr_scheduler: Any = _of_train_state("lr_scheduler")
    loader: ShardedLoader | None = _of_train_state("loader")
    global_steps: int = _of_train_state("global_steps")
    global_samples: int = _of_train_state("global_samples")
    micro_steps: int = _of_train_state("micro_steps")
    skipped_steps: int = _of_train_state("skipped_steps")

    def __init__(
        self,
        model: nn.Module,
        config: ResolvedConfig,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        loader: ShardedLoader | None = None,
    ) -> None:
        super().__init__()
        self.module = model
        self.topology = startup.open_topology(config)
        self.group, self.device = self.topology.world, self.topology.device
        self.max_grad_norm = config.gradient_clipping
        self.last_metrics: dict[str, float] = {}
        self._boundary: bool | None = None
        self._in_backward = False
        self._unfinished: Totals | None = None  # Of the script's `optimizer.step()`, until it ends.
        self._meter = Meter(self.device, breakdown=config.wall_clock_breakdown)
        self.switches = Switches(model, config)
        self._stragglers = Stragglers(self.group)
        self._sequence_parallelism = SequenceParallelism(model, config)
        self.kernels = startup.prepare_kernels(config, self.device)
        tracking.attach(config, model, self.group.rank, weights=self.full_state_dict)
        with self._explain_out_of_memory(config):
            self.state = build_state(model, config, optimizer, self.topology)
        self.switches.apply(self.device)
        self._sequence_parallelism.apply(self.topology.sequence)
        self.train_state = TrainState(config, self.state, optimizer, scheduler, loader)
        self.scaler = self.state.scaler
        if config.zero_optimization.stage == 3:
            generation.keep_ranks_in_step(model)
        vars(model).pop(_KEEP_ALIVE, None)
        if optimizer is None:
            # The script may train the model with an optimizer of its own, and drop the engine.
            vars(model)[_KEEP_ALIVE] = _KeepAlive(self)
        events.emit(self._started())
        self.checkpointer = Checkpointer(self.train_state)
        self._stepper = Stepper(self.train_state, self.checkpointer)
        self.checkpointer.start()
        routing.register(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return step.forward(self.module, self.config, self.device, args, kwargs)
        self.checkpointer.before_call()
        with self._meter.phase("forward"), self._explain_out_of_memory(self.config):
            self.state.offloader.reload(Kind.lp_params)
            if torch.is_grad_enabled() and self.state.is_training:
                follow_model(self.state, is_early=True)
            return step.forward(self.module, self.config, self.device, args, kwargs)

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Add this micro-batch's gradients. `scale_wrt_gas` averages over the micro-batches.

        It returns the loss that it has differentiated, which is divided by their number.
        """
        self.train_state.check_can_train(needs_optimizer=False)
        _check_loss(loss)
        micro_batches = self.config.gradient_accumulation_steps
        with self._meter.phase("backward"), self._explain_out_of_memory(self.config):
            self._in_backward = True
            try:
                share = loss.float() * (1 / micro_batches) if scale_wrt_gas else loss.float()
                routing.run_backward(self.state, share.reshape(()), retain_graph)
            finally:
                self._in_backward = False
        return loss / micro_batches if scale_wrt_gas and micro_batches > 1 else loss

    def scale(self, loss: Tensor) -> Tensor:
        """The loss's share of a step, so that `scale(loss).backward()` is `backward(loss)`.

        fp16's loss scale isn't in it, as every backward pass applies that by itself.
        """
        return loss.float() * (1 / self.config.gradient_accumulation_steps)

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Call after every micro-batch. It updates the weights after the last of each step.

        That is: it clips, steps the optimizer and the scheduler, and clears the gradients.
        """
        train = self.train_state
        train.check_can_train()
        self.checkpointer.before_step()
        boundary = self.is_gradient_accumulation_boundary()
        if boundary:  # Before counting, so that a call that finds no room can be repeated.
            self.state.offloader.reload(*Kind)
        train.count_micro_step(is_boundary=boundary)
        if not boundary:
            return
        with self._meter.phase("update"), self._explain_out_of_memory(self.config):
            totals = self._stepper.step_for_engine(self.max_grad_norm)
        if math.isfinite(totals.grad_norm) and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs or {})
        self._finish_step(totals)
        if totals.requests:
            self._handle_requests(totals.requests)

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        if self._boundary is not None:
            return self._boundary
        return self.train_state.micro_batches + 1 == self.config.gradient_accumulation_steps

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Decide that yourself from now on, instead of having the micro-batches counted."""
        self._boundary = is_boundary

    def grad_norm(self) -> float:
        """The global norm of the gradients so far, before clipping. Every rank calls it."""
        self.train_state.check_can_train(needs_optimizer=False)
        return step.reduce(self.state, self.state.optimized(), "engine.grad_norm()").grad_norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As the model's own, but it doesn't wait for weights that are still arriving."""
        self.state.grad_attributes.zero_grad(set_to_none)

    def expects_update(self) -> bool:
        """A script that steps its optimizer itself may still have told the config how often."""
        train, per_step = self.train_state, self.config.gradient_accumulation_steps
        if self._in_backward or self._boundary is not None:
            return self.is_gradient_accumulation_boundary()
        return train.micro_batches + train.passes + 1 >= per_step

    def plain_backward_weight(self) -> float:
        """`loss.backward()` is torch's, so it doesn't average over the micro-batches."""
        return 1.0

    def update_shards(self, binding: OptimizerBinding) -> None:
        """The inside of `optimizer.step()`, whether the script or `step` has called that."""
        if self._stepper.continue_engines_step(binding):
            return
        max_norm = self.max_grad_norm if "gradient_clipping" in self.config else 0.0
        with self._meter.phase("update"), self._explain_out_of_memory(self.config):
            self._unfinished = self._stepper.step_for_script(binding, max_norm)

    def after_optimizer_step(self) -> None:
        totals, self._unfinished = self._unfinished, None
        if totals is not None:
            self._finish_step(totals)
            if totals.requests:
                with self._stepper.schedule_habit.as_after_the_scripts_step(self.optimizer):
                    self._handle_requests(totals.requests)

    def full_state_dict(self) -> dict[str, Any] | None:
        """Every rank calls it. Rank 0 gets master weights and buffers on the CPU, the rest None."""
        self.train_state.check_can_read()
        return gather_state_dict(self.state, MASTER, "engine.full_state_dict()")

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Every rank enters it, and inside holds the whole model, to use as it likes."""
        self.train_state.check_can_read()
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
        wait: bool = True,
    ) -> Path:
        """Every rank calls it. It loads on any number of ranks, stage and placement.

        It returns once the save is on the disk. With `wait=False` it returns once the state is
        copied, and the next `step`, save, load or `destroy` raises if the writing fails.
        """
        self.train_state.check_can_save()
        return self.checkpointer.save(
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
        self.train_state.check_can_load()
        return self.checkpointer.load(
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
        self.train_state.check_can_read()
        return self.checkpointer.save_16bit_model(
            save_dir, save_filename, exclude_frozen_parameters
        )

    def destroy(self) -> None:
        """End the run and free the training state. The weights can still be used and read."""
        if not self.train_state.is_destroyed:
            self.train_state.is_destroyed = True
            try:
                self.checkpointer.close()
            finally:
                # While a save's error is being raised, this ends the MLflow run as failed.
                tracking.flush(self.module)
                self.state.end_training()
                self._sequence_parallelism.remove()
                self.switches.remove()
                vars(self.module).pop(_KEEP_ALIVE, None)

    def __getstate__(self) -> NoReturn:
        raise MylibError(
            "An engine can't be copied or pickled. Copy engine.module inside `with "
            "engine.gathered():`, or use engine.full_state_dict() or engine.save_checkpoint()."
        )

    def _finish_step(self, totals: Totals) -> None:
        """Count and report the step, and move the loss scale on."""
        train, skipped = self.train_state, not math.isfinite(totals.grad_norm)
        train.count_step(skipped=skipped)
        self.last_metrics = {
            "train/loss": totals.loss,
            "train/lr": totals.rates[0],
            "train/grad_norm": totals.grad_norm,
            "train/loss_scale": self.scaler.scale,
            **self._meter.end_step(train.samples_in_step),
        }
        events.emit(events.Stepped(self.group.rank, self.global_steps, self.last_metrics, skipped))
        if skipped:
            self._stepper.log_skip(f"Step {self.global_steps}")
        if self.group.rank == 0:
            self._print_breakdown()
            if self.group.size > 1:
                self._stragglers.observe(totals.waited, self.last_metrics["perf/step_seconds"])
            warn_if_unused(self.topology.sequence)
        self._stepper.update_loss_scale(overflow=skipped)
        if train.skipped_in_a_row >= self.config.max_skipped_steps:
            raise MylibError(
                f"The last {train.skipped_in_a_row} steps all had NaN or infinite gradients, and "
                "were skipped. Check the data and the loss, or lower the learning rate; "
                "max_skipped_steps sets this limit."
            )

    def _print_breakdown(self) -> None:
        every = 1 if self.config.steps_per_print is None else self.config.steps_per_print
        if self.config.wall_clock_breakdown and every and self.global_steps % every == 0:
            print(describe_breakdown(self.global_steps, self.last_metrics), flush=True)

    def _handle_requests(self, requests: Request) -> None:
        self.checkpointer.after_step(requests)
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

    @contextmanager
    def _explain_out_of_memory(self, config: ResolvedConfig) -> Iterator[None]:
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
                gpu, each = self.device.type != "cpu", self.topology.machines.ranks_each
                advice = next_step(config, self.group.size, gpu=gpu, machine_ranks=each)
                error.args = (f"{text}\n{advice}",)
            raise


def _check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise MylibError(f"engine.backward takes a tensor with one element, and was given {found}.")
    if not loss.requires_grad:
        raise MylibError(
            "The loss doesn't depend on a trainable parameter. Compute it outside torch.no_grad(), "
            "and without .detach() or .item()."
        )
