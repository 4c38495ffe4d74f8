"""A model's training state, sharded as the stage says. The stage changes sizes, not the steps."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from mylib.comm import Topology
from mylib.optim.scaler import LossScaler
from mylib.zero.grads.gradients import Gradients
from mylib.zero.grads.reducer import Reducer
from mylib.zero.params.bucket import Bucket
from mylib.zero.params.buffers import Buffers
from mylib.zero.params.weights import Weights
from mylib.zero.plan.inventory import Inventory
from mylib.zero.plan.layout import ParameterSpec
from mylib.zero.plan.settings import Settings
from mylib.zero.plan.zeropp import ZeroPlusPlus
from mylib.zero.storage.offloader import Offloader
from mylib.zero.storage.shard import GRAD, MASTER, Shard
from mylib.zero.storage.tiles import Tiler
from mylib.zero.update.binding import OptimizerBinding
from mylib.zero.views.grad_attributes import GradAttributes
from mylib.zero.views.source import ShardDirectory


@dataclass(eq=False)
class ZeroState:
    """It owns a model's weights, gradients and optimizer state, through the parts below.

    `init.assembly.build_state` makes it. `end_training` leaves only the weights, and `retire` lets
    go of the model too, when a later `initialize` takes it.
    """

    model: nn.Module
    topology: Topology
    settings: Settings
    zeropp: ZeroPlusPlus
    inventory: Inventory
    bucket_of: dict[int, Bucket]  # By each parameter's index.
    directory: ShardDirectory
    tiler: Tiler  # For the side where the update runs.
    offloader: Offloader
    weights: Weights
    buffers: Buffers
    gradients: Gradients
    reducer: Reducer
    grad_attributes: GradAttributes
    scaler: LossScaler  # Its scale is a factor in the gradients.
    buckets: list[Bucket] = field(default_factory=list)
    tied_embeddings: set[int] = field(default_factory=set)
    binding: OptimizerBinding | None = None  # That of the engine's own optimizer.
    # It and those of the script's other optimizers, which last as long as the optimizers do.
    bindings: WeakSet[OptimizerBinding] = field(default_factory=WeakSet)
    registrations_seen: int = 0  # See `init.assembly.follow_model`.
    first_node_after_offload: int = 0  # See `offloading.reload_for_backward`.
    updates: int = 0  # See `replicas.compare_after_update`.
    is_training: bool = True
    retired: bool = False

    @property
    def parameters(self) -> list[nn.Parameter]:
        return self.inventory.parameters

    @property
    def specs(self) -> list[ParameterSpec]:
        return self.inventory.specs

    @property
    def indices(self) -> dict[int, int]:
        return self.inventory.indices

    @property
    def saved_keys(self) -> tuple[str, ...]:
        """The arrays that a checkpoint holds for a trained parameter."""
        return (MASTER, *(self.binding.state.keys if self.binding else ()))

    def optimized(self) -> NDArray[np.bool_]:
        """The parameters that are in the engine's optimizer, or all of them if it has none."""
        if self.binding is None:
            return np.ones(len(self.specs), dtype=bool)
        return np.pad(self.binding.members, (0, len(self.specs) - len(self.binding.members)))

    def trained(self) -> NDArray[np.bool_]:
        """The parameters that the engine's optimizer trains now, or has trained."""
        if self.binding is None:
            return np.array([spec.trained for spec in self.specs], dtype=bool)
        return self.binding.trained()

    def refresh_binding(self) -> NDArray[np.bool_]:
        """Before a save or a load. Gives `trained`, which then have the optimizer's arrays."""
        if self.binding is None:
            return np.zeros(len(self.specs), dtype=bool)
        self.binding.refresh()
        trained = self.binding.trained()
        self.binding.reserve(self.bucket_of[index] for index in np.flatnonzero(trained).tolist())
        return trained

    def shard_of(self, bucket: Bucket) -> Shard:
        """With the arrays of the engine's optimizer, if that has any for the bucket."""
        return (
            self.binding.state.shards.get(bucket.shard, bucket.shard)
            if self.binding
            else bucket.shard
        )

    def buckets_of(self, parameters: Iterable[Tensor]) -> list[Bucket]:
        """In the same order on every rank, and skipping parameters that aren't this state's."""
        indices = sorted(self.indices.get(id(parameter), -1) for parameter in parameters)
        return list(dict.fromkeys(self.bucket_of[index] for index in indices if index >= 0))

    def bind(self, optimizer: Optimizer) -> OptimizerBinding:
        parts = self.inventory, self.bucket_of, self.directory, self.tiler, self.settings
        binding = OptimizerBinding(optimizer, *parts)
        self.bindings.add(binding)
        return binding

    def gathered(
        self, parameters: Iterable[Tensor] | None = None, source: int | None = None
    ) -> AbstractContextManager[None]:
        """See `Weights.gathered`."""
        buckets = None if parameters is None else self.buckets_of(parameters)
        return self.weights.gathered(buckets, source)

    def await_device(self) -> None:
        """Call before the host touches offloaded arrays, whose copies may still be queued."""
        self.topology.shard.read(torch.zeros(1, device=self.topology.device))

    def end_training(self) -> None:
        """Keep only the weights, so that the model can still be run and saved."""
        if not self.is_training:
            return
        self.is_training = False
        self.reducer.close()
        self.weights.end_overlap()
        self.grad_attributes.close()
        for binding in self.bindings:
            binding.end()
        self.binding = None
        self.gradients.free()
        self.offloader.end_training()
        for bucket in self.buckets:
            bucket.shard.arrays.pop(GRAD, None)

    def retire(self) -> None:
        """Let go of the model, whose parameters are whole again."""
        self.end_training()
        self.weights.close()
        self.retired = True
