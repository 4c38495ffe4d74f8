"""`get_accelerator()`: torch.cuda where there is a GPU, and the same calls for the CPU."""

from functools import cache
from importlib import import_module
from typing import Any

import psutil
import torch


class Accelerator:
    """The calls that torch's device modules lack. Any other is passed on to that module."""

    name: str
    backend: str

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(torch, self.name), name)

    def is_available(self) -> bool:
        return True

    def communication_backend_name(self) -> str:
        return self.backend

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.name

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16] + [torch.bfloat16] * self.is_bf16_supported()

    def get_op_builder(self, class_name: str) -> Any:
        return getattr(import_module("mylib.ops.op_builder"), class_name)

    def create_op_builder(self, class_name: str) -> Any:
        return self.get_op_builder(class_name)()

    def random(self) -> Any:
        return torch.random

    def range_push(self, msg: str) -> None:
        """Marks nothing: use torch.profiler's `record_function`."""

    def range_pop(self) -> None:
        """The pair of `range_push`."""


class Gpu(Accelerator):
    name, backend = "cuda", "nccl"

    def device_name(self, device_index: int | None = None) -> str:
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device())

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1]

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0]

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory()


class Cpu(Accelerator):
    name, backend = "cpu", "gloo"

    def __init__(self) -> None:
        self._peak = 0

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    current_device_name = device_name

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device("cpu")

    def current_device(self) -> str:
        """Scripts hand this to `.to`, where a number would mean a GPU."""
        return "cpu"

    def is_bf16_supported(self) -> bool:
        return True

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        torch.set_rng_state(new_state)

    def empty_cache(self) -> None:
        """torch keeps no cache of host memory."""

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def memory_allocated(self, device_index: int | None = None) -> int:
        resident = int(psutil.Process().memory_info().rss)
        self._peak = max(self._peak, resident)
        return resident

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        """The most that any of these calls has seen since the last reset."""
        self.memory_allocated()
        return self._peak

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        self._peak = 0

    memory_reserved = memory_cached = memory_allocated
    max_memory_reserved = max_memory_cached = max_memory_allocated
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

    def total_memory(self, device_index: int | None = None) -> int:
        return int(psutil.virtual_memory().total)

    def available_memory(self, device_index: int | None = None) -> int:
        return int(psutil.virtual_memory().available)


@cache
def get_accelerator() -> Accelerator:
    return Gpu() if torch.cuda.is_available() else Cpu()
