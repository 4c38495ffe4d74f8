"""What a config means for the ZeRO state on one kind of device."""

from dataclasses import dataclass
from enum import Enum

import torch

from mylib.config import ResolvedConfig
from mylib.config.zero import Offload
from mylib.ops.swap import ALIGNMENT
from mylib.zero.plan.layout import PARAMETER_ALIGNMENT

# The config's sizes are upper limits. A CPU bucket should still be in cache when it is reduced;
# a GPU bucket should fill the link, and still leave some backward pass to overlap with.
_CPU_BUCKET_NUMEL = 1 << 22
_GPU_BUCKET_NUMEL = 1 << 25
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Place(Enum):
    DEVICE = "none"
    HOST = "cpu"
    DISK = "nvme"


@dataclass(frozen=True)
class Placement:
    place: Place = Place.DEVICE
    folder: str | None = None
    pin: bool = True
    threads: int = 4
    block_bytes: int = 4 << 20


@dataclass(frozen=True)
class Settings:
    stage: int
    dtype: torch.dtype | None  # None leaves each parameter its own.
    reduction_dtype: torch.dtype  # For a transport that does the sum itself.
    bucket_numel: int
    piece_numel: int  # A bucket of twice this or more, for one large parameter, goes in pieces.
    prefetch_numel: int
    accumulating: bool
    sums_gradients: bool  # Over the ranks, in place of their mean.
    optimizer: Placement
    parameters: Placement
    state_bits: int
    master_bits: int
    encodes_frozen: bool
    hpz_ranks: int
    quantizes_weights: bool
    quantizes_gradients: bool

    @classmethod
    def of(cls, config: ResolvedConfig, device: torch.device) -> "Settings":
        zero, on_cpu = config.zero_optimization, device.type == "cpu"
        most = largest_bucket(device)
        prefetch = min(zero.stage3_prefetch_bucket_size, zero.stage3_max_live_parameters)

        def placement(block: Offload) -> Placement:
            threads = config.aio.queue_depth * config.aio.intra_op_parallelism
            place, block_bytes = Place(block.device), config.aio.block_size
            return Placement(
                place, block.nvme_path, block.pin_memory, min(threads, 32), block_bytes
            )

        return cls(
            stage=zero.stage,
            dtype=_compute_dtype(config),
            reduction_dtype=_DTYPES[config.communication_data_type or "fp32"],
            bucket_numel=min(zero.reduce_bucket_size, most),
            piece_numel=most,
            # On a CPU the same cores move the data, so more than one unit ahead only takes memory.
            prefetch_numel=min(prefetch, 1) if on_cpu else prefetch,
            accumulating=config.gradient_accumulation_steps > 1,
            sums_gradients=config.gradient_allreduce_op == "sum",
            optimizer=placement(zero.offload_optimizer),
            parameters=placement(zero.offload_param) if zero.stage == 3 else Placement(),
            state_bits=zero.optimizer_state_bits,
            master_bits=zero.master_weight_bits,
            encodes_frozen=zero.zero_quantized_nontrainable_weights,
            hpz_ranks=zero.zero_hpz_partition_size,
            quantizes_weights=zero.zero_quantized_weights,
            quantizes_gradients=zero.zero_quantized_gradients,
        )

    @property
    def slice_alignment(self) -> int:
        """In elements of two bytes or more. Direct I/O moves whole blocks."""
        on_disk = Place.DISK in (self.optimizer.place, self.parameters.place)
        return ALIGNMENT // 2 if on_disk else PARAMETER_ALIGNMENT


def largest_bucket(device: torch.device) -> int:
    return _CPU_BUCKET_NUMEL if device.type == "cpu" else _GPU_BUCKET_NUMEL


def _compute_dtype(config: ResolvedConfig) -> torch.dtype | None:
    if config.bf16.enabled:
        return torch.bfloat16
    return torch.float16 if config.fp16.enabled else None
