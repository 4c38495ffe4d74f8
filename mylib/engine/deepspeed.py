"""The engine under the method and attribute names that DeepSpeed's scripts use."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from mylib.comm import Topology, get_local_rank
from mylib.config import ResolvedConfig
from mylib.engine import routing
from mylib.engine.engine import Engine
from mylib.engine.loader import Collate, ShardedLoader
from mylib.errors import MylibError
from mylib.zero import offloading
from mylib.zero.export import gather_state_dict
from mylib.zero.storage.offloader import Kind
from mylib.zero.storage.shard import COMPUTE


def shard_dataset(
    dataset: Any,
    config: ResolvedConfig,
    topology: Topology,
    collate_fn: Collate | None,
    **options: Any,
) -> ShardedLoader:
    group = topology.batch
    defaults: dict[str, Any] = {
        "batch_size": config.train_micro_batch_size_per_gpu,
        "drop_last": config.dataloader_drop_last,
        "pin_memory": group.device.type == "cuda",
        "exchange": topology.world.exchange,
    }
    return ShardedLoader(
        dataset, rank=group.rank, world_size=group.size, collate_fn=collate_fn, **defaults | options
    )


class DeepSpeedEngine(Engine):
    """What `initialize` returns: an `Engine` with DeepSpeed's methods and attributes.

    Libraries recognize an engine by this class's name.
    """

    def __init__(
        self,
        model: nn.Module,
        config: ResolvedConfig,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        loader: ShardedLoader | None = None,
    ) -> None:
        super().__init__(model, config, optimizer, scheduler, loader)
        self.local_rank = get_local_rank()
        self.global_rank = self.group.rank
        self.world_size, self.dp_world_size = self.group.size, self.topology.batch.size
        self.data_parallel_group = dist.group.WORLD
        self.training_dataloader = loader
        self.collate_fn: Collate | None = None
        self._step_applied = self._unsynced = self._stepping = False
        self._tell_optimizer()

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        if self._unsynced:
            raise MylibError(
                "Call engine.step() after the block of engine.no_sync() or "
                "engine.coalesce_grad_reduction(), not inside it."
            )
        applied_before = self.global_steps - self.skipped_steps
        self._stepping = True
        try:
            super().step(lr_kwargs)
        finally:
            self._stepping = False
            self._step_applied = self.global_steps - self.skipped_steps > applied_before
            self._tell_optimizer()

    def is_gradient_accumulation_boundary(self) -> bool:
        if not self.config.managed_gradient_accumulation:
            return self._stepping
        return not self._unsynced and super().is_gradient_accumulation_boundary()

    def expects_update(self) -> bool:
        is_possible = self.config.managed_gradient_accumulation and not self._unsynced
        return is_possible and super().expects_update()

    def after_optimizer_step(self) -> None:
        applied_before, was_counted = self.global_steps - self.skipped_steps, self.global_steps
        try:
            super().after_optimizer_step()
        finally:
            if self.global_steps != was_counted:
                self._step_applied = self.global_steps - self.skipped_steps > applied_before
                self._tell_optimizer()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of `backward` calls in here are summed on this rank, to be reduced later.

        In stages 2 and 3 no rank has room for whole gradients, so they are reduced all the same.
        """
        before, self._unsynced = self._unsynced, True
        try:
            yield
        finally:
            self._unsynced = before

    def coalesce_grad_reduction(self) -> AbstractContextManager[None]:
        """As `no_sync`: what is summed in here is reduced once, when it is first read or used."""
        return self.no_sync()

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """Finish any reduction that is due. `step` does so too, so no script has to call this."""
        self.train_state.check_can_train(needs_optimizer=False)
        if self.zero_optimization_partition_gradients() or self.is_gradient_accumulation_boundary():
            self.train_state.average_assigned_gradients("engine.allreduce_gradients()")

    def managed_gradient_accumulation(self) -> bool:
        return self.config.managed_gradient_accumulation

    @property
    def basic_optimizer(self) -> Optimizer | None:
        """In DeepSpeed, the optimizer inside the wrapper. Here there is no wrapper."""
        return self.optimizer

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> float | None:
        """That of the last update, before clipping."""
        return self.last_metrics.get("train/grad_norm")

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self._groups()]

    def get_mom(self) -> list[Any]:
        return [group.get("betas", group.get("momentum", 0.0)) for group in self._groups()]

    def train_batch_size(self) -> int:
        return self.config.train_batch_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self.config.train_micro_batch_size_per_gpu

    def gradient_accumulation_steps(self) -> int:
        return self.config.gradient_accumulation_steps

    def get_batch_info(self) -> tuple[int, int, int]:
        micro = self.train_micro_batch_size_per_gpu()
        return self.train_batch_size(), micro, self.gradient_accumulation_steps()

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the number of micro-batches in a step."""
        self._rebatch(train_batch_size=train_batch_size, gradient_accumulation_steps=None)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._rebatch(train_micro_batch_size_per_gpu=micro_batch_size, train_batch_size=None)

    def gradient_clipping(self) -> float:
        return self.max_grad_norm

    def steps_per_print(self) -> int | None:
        return self.config.steps_per_print

    def wall_clock_breakdown(self) -> bool:
        return self.config.wall_clock_breakdown

    def random_ltd_enabled(self) -> bool:
        return self.config.data_efficiency.active_random_ltd() is not None

    def fp16_enabled(self) -> bool:
        return self.config.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self.config.bf16.enabled

    def torch_autocast_enabled(self) -> bool:
        return self.config.torch_autocast.enabled

    def loss_scale(self) -> float:
        """The config's value, which is 0 for a dynamic scale. See `optimizer.cur_scale`."""
        return self.config.fp16.loss_scale

    def dynamic_loss_scale(self) -> bool:
        return self.scaler.dynamic

    def zero_optimization_stage(self) -> int:
        return self.config.zero_optimization.stage

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() >= 1

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() >= 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def _zero3_consolidated_16bit_state_dict(self) -> dict[str, Any] | None:
        """Private in name only: it is how scripts get whole weights out of stage 3."""
        self.train_state.check_can_read()
        return gather_state_dict(self.state, COMPUTE, "the consolidating of the state dict")

    def module_state_dict(self) -> dict[str, Any]:
        return self.module.state_dict()

    def save_fp16_model(self, save_dir: str, save_filename: str = "pytorch_model.bin") -> Any:
        return self.save_16bit_model(save_dir, save_filename)

    def empty_partition_cache(self) -> None:
        """Release what stage 3 keeps gathered between calls, and empty torch's GPU cache."""
        self.train_state.check_can_load()
        self.state.weights.release_idle()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Collate | None = None,
        num_local_io_workers: int | None = None,
    ) -> Any:
        """Another sharded loader, shuffled if `route` is "train". Checkpoints don't hold it."""
        options: dict[str, Any] = {
            "batch_size": batch_size or self.train_micro_batch_size_per_gpu(),
            "collate_fn": collate_fn or self.collate_fn,
            "drop_last": self.config.dataloader_drop_last,
            "num_workers": num_local_io_workers or 0,
            "pin_memory": pin_memory and self.device.type == "cuda",
        }
        if data_sampler is not None:
            return torch.utils.data.DataLoader(dataset, sampler=data_sampler, **options)
        return shard_dataset(
            dataset, self.config, self.topology, shuffle=route == "train", **options
        )

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> None:
        self.module.compile(backend=backend, **(compile_kwargs or {}), **more)

    def offload_states(
        self,
        include: Iterable[str] | None = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Move these kinds of state, or all, from the GPU to the host. Every rank calls it.

        A kind comes back with `reload_states`, or when anything next uses it. Both calls return
        once the copies are done, whatever `non_blocking` says.
        """
        self.train_state.check_can_load()
        kinds = _kinds_of_state(include)
        if device not in ("cpu", "none"):
            raise MylibError(
                f"offload_states moves state only to device='cpu', and was given {device!r}. For "
                "a disk, set zero_optimization.offload_optimizer in the config."
            )
        if device == "cpu":
            offloading.offload(self.state, kinds, pin=pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        self.train_state.check_can_load()
        with self._explain_out_of_memory(self.config):
            self.state.offloader.reload(*Kind)

    def _groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer else []

    def _rebatch(self, **sizes: int | None) -> None:
        config, train = (
            self.config.updated(sizes).resolve(self.group.size),
            self.train_state,
        )
        if config.gradient_accumulation_steps != self.config.gradient_accumulation_steps:
            train.adopt_gradients()
            if train.is_between_micro_batches and self._boundary is None:
                raise MylibError(
                    f"The batch size was changed after {train.micro_batches} of a step's "
                    f"{self.config.gradient_accumulation_steps} micro-batches, whose gradients are "
                    "weighted for the old one. Change it after a step that has updated the weights."
                )
            train.first_micro_step = train.micro_steps
        self.config = config

    def _tell_optimizer(self) -> None:
        """Scripts find these on DeepSpeed's wrapper of the optimizer."""
        if self.optimizer is not None:
            scale, overflow = self.scaler.scale, self.train_state.skipped_in_a_row > 0
            vars(self.optimizer).update(cur_scale=scale, loss_scale=scale, overflow=overflow)
            for name in ("offload_states", "reload_states", "empty_partition_cache"):
                if not hasattr(self.optimizer, name):
                    setattr(self.optimizer, name, partial(_call_engines, self.optimizer, name))


def _call_engines(optimizer: Optimizer, method: str, *args: Any, **kwargs: Any) -> None:
    """An optimizer may train several models, and must not keep a destroyed engine alive."""
    if not (engines := routing.drivers_of(optimizer)):
        raise MylibError(
            f"optimizer.{method}() was called after its engine was destroyed. Call initialize "
            "again first."
        )
    for engine in engines:
        getattr(engine, method)(*args, **kwargs)


def _kinds_of_state(include: Iterable[str] | None) -> set[Kind]:
    names = [include] if isinstance(include, str) else list(Kind if include is None else include)
    if unknown := [name for name in names if name not in list(Kind)]:
        known = ", ".join(kind.value for kind in Kind)
        raise MylibError(f"offload_states can't include {unknown[0]!r}. The kinds are: {known}.")
    return set(map(Kind, names))
