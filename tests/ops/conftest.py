import pytest
import torch

from mylib import ops
from mylib.op_builder import cxx
from mylib.ops import cpu, dispatch
from mylib.ops.native import Native
from tests.ops.platforms import Emulated, Platform, fake_gpu
from tests.simulated_gpu.build import build_driver

VECTOR_VARIANTS = {"x86_64": ("avx512", "avx2"), "aarch64": ("neon",)}


@pytest.fixture(scope="session")
def standin_library(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("standin") / "standin.so")


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    platform = Emulated(tmp_path_factory.mktemp("qemu"))
    with platform.process:
        yield platform


@pytest.fixture
def fresh_dispatch(monkeypatch):
    """As in a process that has prepared no device yet."""
    monkeypatch.setattr(dispatch, "_chosen", {})
    monkeypatch.setattr(dispatch, "_attempts", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    # On a busy machine, waking torch's threads takes longer than the references' small ops.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    ops.set_threads(None)


@pytest.fixture(
    params=[
        *(f"host-{name}" for name in VECTOR_VARIANTS.get(cxx.MACHINE, ())),
        "host-scalar",
        "standin-cuda",
        "standin-rocm",
        pytest.param("qemu-neon", marks=pytest.mark.slow),
        pytest.param("real-gpu", marks=pytest.mark.gpu),
    ]
)
def platform(request, monkeypatch, fresh_dispatch):
    """Puts one build of the kernels behind the public calls."""
    kind, _, name = request.param.partition("-")
    if kind == "host":
        if name not in cpu.variants():
            pytest.skip(f"this CPU has no {name}")
        chosen = Platform(Native(cpu.CpuLauncher(name)))
    elif kind == "standin":
        library = request.getfixturevalue("standin_library")
        chosen = Platform(Native(fake_gpu(monkeypatch, name, library)))
    elif kind == "qemu":
        chosen = request.getfixturevalue("emulated")
    else:
        device = torch.device("cuda", 0)
        chosen = Platform(dispatch.load_kernels(device), device)
    dispatch._chosen[chosen.device] = chosen.kernels
    return chosen
