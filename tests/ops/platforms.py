"""Every place that the kernels can run in a test: the host, a stand-in GPU, qemu or a real GPU."""

import ctypes
import mmap
import struct
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from mylib import op_builder
from mylib.op_builder import catalog, sources
from mylib.ops import cpu, driver, gpu
from mylib.ops.native import Native

HERE = Path(__file__).parent
CPU = torch.device("cpu")
STREAM = 0x7F00_0000_1234  # wider than an int, as real handles are


@dataclass
class Platform:
    kernels: object
    device: torch.device = CPU

    def empty(self, length, dtype):
        return torch.empty(length, dtype=dtype, device=self.device)


def fake_gpu(monkeypatch, vendor, library, image=b"host"):
    """The real launcher and driver wrapper, with CPU tensors for the memory of GPU number 1."""
    properties = SimpleNamespace(
        major=8, minor=9, gcnArchName="gfx90a:sramecc+:xnack-", multi_processor_count=1
    )
    monkeypatch.setattr(torch.version, "hip", "6.0.32830" if vendor == "rocm" else None)
    monkeypatch.setattr(torch.version, "cuda", "11.8" if vendor == "cuda" else None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=STREAM))
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(gpu, "CudaDriver", partial(driver.CudaDriver, library=str(library)))
    monkeypatch.setattr(gpu, "HipDriver", partial(driver.HipDriver, library=str(library)))
    monkeypatch.setattr(gpu, "_BLOCKS_PER_MULTIPROCESSOR", 3)  # so that blocks must stride
    monkeypatch.setattr(op_builder, "load_gpu", lambda target, open_image: open_image(image))
    return gpu.GpuLauncher(torch.device("cpu", 1))


class Emulated:
    """Both a platform and a launcher: the aarch64 build, under qemu, on a shared arena."""

    name = "neon"
    device = CPU
    _SIZE = 1 << 28

    def __init__(self, folder):
        program, arena = folder / "remote", folder / "arena"
        files = [s.path for s in catalog.CPU_KERNELS.sources_for("aarch64")]
        files.remove("cpu/bindings.cpp")
        command = ["aarch64-linux-gnu-g++", *catalog.CPU_FLAGS, "-O2", "-static", "-I.", *files]
        source = HERE / "remote_kernels.cpp"
        subprocess.run([*command, source, "-o", program], cwd=sources.ROOT, check=True)

        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        with arena.open("w+b") as file:
            file.truncate(self._SIZE)
            access = mmap.PROT_READ | mmap.PROT_WRITE
            address = libc.mmap(1 << 45, self._SIZE, access, mmap.MAP_SHARED, file.fileno(), 0)
        self._arena = (ctypes.c_char * self._SIZE).from_address(address)
        self._used = 0
        self.kernels = _InArena(self)
        self.process = subprocess.Popen(
            ["qemu-aarch64", program, arena, str(address)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        assert self.process.stdout.readline() == b"neon\n"

    def empty(self, length, dtype):
        # A ring: no test keeps nearly as much alive as it holds.
        size = -(-(length + 1) * dtype.itemsize // 64) * 64
        start = self._used if self._used + size <= self._SIZE else 0
        self._used = start + size
        return torch.frombuffer(self._arena, dtype=dtype, count=length + 1, offset=start)[:length]

    def upload(self, data):
        return self.copy_of(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def copy_of(self, tensor):
        return self.empty(tensor.numel(), tensor.dtype).view_as(tensor).copy_(tensor)

    def launch(self, kernel, arguments, chunks):
        fields = b"neon", kernel.encode(), chunks, cpu._threads or 2, len(arguments), arguments
        self.process.stdin.write(struct.pack("16s16s3q128s", *fields))
        assert self.process.stdout.readline() == b"done\n"

    def current_stream(self):
        return 0


class _InArena(Native):
    """Moves into the arena what the calls allocate for themselves."""

    def _doubles(self, count):
        return self.launcher.empty(count, torch.float64)

    def lamb_moments(self, rule, batch, step, grad_scale, squares):
        shared = self.launcher.copy_of(squares)
        super().lamb_moments(rule, batch, step, grad_scale, shared)
        squares.copy_(shared)

    def lamb_apply(self, rule, batch, step, ratios):
        super().lamb_apply(rule, batch, step, self.launcher.copy_of(ratios))
