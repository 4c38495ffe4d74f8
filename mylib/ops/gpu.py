"""Launches the GPU kernels, on torch's current stream."""

import torch
from torch import Tensor

from mylib import op_builder
from mylib.errors import BuildError
from mylib.op_builder import GpuTarget
from mylib.ops.driver import CudaDriver, Driver, HipDriver

# These two mirror MYLIB_KERNELS in csrc/kernels.h and kThreads in csrc/gpu/kernels.cu.
KERNELS = (
    "adam",
    "lion",
    "adagrad",
    "muon",
    "descent",
    "compact_adam",
    "compact_lion",
    "compact_muon",
    "compact_descent",
    "encode",
    "decode",
    "lamb_moments",
    "lamb_totals",
    "lamb_apply",
    "reduce",
    "sum_of_squares",
    "span_totals",
    "total",
)
_THREADS = 256
# Several times what a multiprocessor holds at once, so that none idles while the last ones finish.
_BLOCKS_PER_MULTIPROCESSOR = 64


def target_of(device: torch.device) -> GpuTarget:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return GpuTarget("rocm", (properties.gcnArchName.partition(":")[0],), torch.version.hip)
    return GpuTarget("cuda", (f"sm_{properties.major}{properties.minor}",), torch.version.cuda)


class GpuLauncher:
    """Owns one GPU's driver and kernels. It loads them once, building them if need be."""

    def __init__(self, device: torch.device) -> None:
        target = target_of(device)
        self.device = device
        self.name = f"{target.vendor} {target.archs[0]}"
        try:
            self._driver: Driver = (HipDriver if target.vendor == "rocm" else CudaDriver)(
                device.index
            )
        except (OSError, AttributeError) as error:
            raise BuildError(f"the GPU's driver can't be used: {error}") from error
        names = [f"mylib_{kernel}" for kernel in KERNELS]
        self._functions = op_builder.load_gpu(target, lambda image: self._driver.load(image, names))
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        self._most_blocks = multiprocessors * _BLOCKS_PER_MULTIPROCESSOR

    def upload(self, data: bytes) -> Tensor:
        # From pinned memory the copy doesn't wait, and torch keeps that memory until it is done.
        pinned = torch.frombuffer(bytearray(data), dtype=torch.uint8).pin_memory()
        return pinned.to(self.device, non_blocking=True)

    def launch(self, kernel: str, arguments: bytes, chunks: int) -> None:
        if chunks:
            function, blocks = self._functions[f"mylib_{kernel}"], min(chunks, self._most_blocks)
            self._driver.launch(
                function, blocks, _THREADS, self.current_stream(), arguments, chunks
            )

    def current_stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream)
