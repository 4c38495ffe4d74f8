"""The vendors' real compilers and headers, which .ci/suites/kernels.sh installs. No GPU needed."""

import ctypes
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from mylib import op_builder
from mylib.op_builder import GpuTarget, cache, catalog, cxx, gpu_compilers, lifecycle
from mylib.ops.driver import SIGNATURES
from mylib.ops.gpu import KERNELS
from tests.op_builder.tools import script

pytestmark = pytest.mark.slow

TOOLCHAINS = Path(__file__).parents[2] / "build" / "toolchains"
CUDA_11, CUDA_13, ROCM = (TOOLCHAINS / name for name in ("nvrtc-11.8", "cuda-13.0", "rocm-6.3"))
# From the ELF headers that NVIDIA's and LLVM's tools write.
EM_CUDA, EM_AMDGPU = 190, 224
AMD_MACHINES = {0x3F: "gfx90a", 0x4C: "gfx942"}


@pytest.fixture(autouse=True)
def nothing_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(lifecycle, "CPU_OPS", {})
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "no toolkit"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "no toolkit"))


def arch_in(image):
    """Read from the code itself, and not from its name."""
    if b"\n.target sm_" in image and not image.startswith(b"\x7fELF"):
        return "compute_" + image.partition(b"\n.target sm_")[2].split()[0].decode()
    elf = image[image.index(b"\x7fELF") :]  # hipcc wraps it in a bundle
    (machine,), (flags,) = struct.unpack_from("H", elf, 18), struct.unpack_from("I", elf, 48)
    if machine == EM_AMDGPU:
        return AMD_MACHINES[flags & 0xFF]
    assert machine == EM_CUDA
    abi_version = elf[8]
    return f"sm_{(flags >> 8 if abi_version >= 8 else flags) & 0xFF}"


def build(target, compiler, archs):
    (state,) = op_builder.build_all(target)
    assert state.status == "ready", state.reason
    assert f"with {compiler}" in state.reason
    images = {}
    for arch in archs.split():
        (entry,) = cache.find(gpu_compilers.identity_of(catalog.GPU_KERNELS, arch))
        images[arch] = entry.path.read_bytes()
        assert arch_in(images[arch]) == arch
        assert all(f"mylib_{kernel}".encode() in images[arch] for kernel in KERNELS)
    return state, images


def check_ptx(ptx):
    assert b"ld.global.v4" in ptx or b"ld.v4" in ptx  # vectorized loads
    assert b"shfl.sync.down" in ptx
    assert b"fma.rn.f32" not in ptx
    assert b".approx" not in ptx
    assert b".local" not in ptx  # nothing spills, or is indexed in memory


def test_nvrtc_11_8_from_its_wheel(monkeypatch):
    monkeypatch.syspath_prepend(CUDA_11)
    target = GpuTarget("cuda", ("3.7 5.0 7.0+PTX 8.0 9.0",), "11.8")
    _, images = build(target, "nvrtc 11.8", "sm_37 sm_50 sm_70 compute_70 sm_80 sm_90")
    check_ptx(images["compute_70"])


def test_a_current_nvrtc_names_the_archs_it_has_dropped(monkeypatch):
    monkeypatch.syspath_prepend(CUDA_13)
    target = GpuTarget("cuda", ("3.7 5.0 7.0+PTX 8.0 9.0 12.0+PTX",), "13.0")
    state, images = build(target, "nvrtc 13.0", "sm_80 sm_90 sm_120 compute_120")
    assert "left out sm_37, sm_50, sm_70, compute_70" in state.reason
    check_ptx(images["compute_120"])


def test_nvcc_of_another_major_than_torch_with_a_gcc_too_new_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(CUDA_13 / "nvidia" / "cu13"))
    monkeypatch.setenv("MYLIB_GPU_COMPILER", "nvcc")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0+PTX")
    # CUDA's own check of the version, with a limit that any gcc is beyond.
    check = (CUDA_13 / "nvidia/cu13/include/crt/host_config.h").read_text()
    assert "#if __GNUC__ > 15" in check
    (tmp_path / "check.h").write_text(check.replace("#if __GNUC__ > 15", "#if __GNUC__ > 5"))
    included = f'case "$*" in *kernels.cu*) set -- -include {tmp_path}/check.h "$@";; esac'
    too_new = script(tmp_path / "g++", f'{included}\nexec g++ "$@"')
    monkeypatch.setenv("CXX", str(too_new))
    _, images = build(GpuTarget("cuda", ("7.0",), "11.8"), "nvcc 13.0", "sm_80 sm_90 compute_90")
    check_ptx(images["compute_90"])


def test_hiprtc(monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(ROCM))
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx90a;gfx942")
    build(GpuTarget("rocm", ("gfx1100",), "6.3"), "hiprtc", "gfx90a gfx942")


def test_hiprtc_names_an_arch_that_it_does_not_know(monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(ROCM))
    (state,) = op_builder.build_all(GpuTarget("rocm", ("gfx999",), "6.3"))
    assert state.status == "failed"
    assert "gfx999" in state.reason
    assert "arch list" in state.reason.partition("Likely cure:")[2]


def test_the_command_prebuilds_a_profile_with_no_gpu_and_no_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CUDA_11))
    command = [sys.executable, "-m", "mylib", "build", "--profile", "databricks-14.3-cu118"]
    subprocess.run([*command, "--output", tmp_path / "out"], check=True)
    monkeypatch.setenv("MYLIB_CACHE", str((tmp_path / "out").rename(tmp_path / "image")))
    for device, arch in {"sm_70": "sm_70", "sm_89": "sm_86", "sm_90": "sm_90"}.items():
        assert op_builder.load_gpu(GpuTarget("cuda", (device,), "11.8"), arch_in) == arch


PRINT_SIGNATURES = """
#include <cstdio>
#include <type_traits>
template <class T> const char* kind() {
  static_assert(std::is_pointer_v<T> || sizeof(T) == sizeof(int));
  return std::is_pointer_v<T> ? " pointer" : std::is_unsigned_v<T> ? " unsigned" : " int";
}
template <class Status, class... Arguments> void show(const char* name, Status (*)(Arguments...)) {
  static_assert(sizeof(Status) == sizeof(int));
  printf("%s", name), (printf("%s", kind<Arguments>()), ...), puts("");
}
#define SHOW(name) show(#name, decltype(&name){});
"""


@pytest.mark.parametrize(
    ("prefix", "header", "folder"),
    [
        ("cu", "cuda.h", CUDA_11 / "nvidia" / "cuda_runtime" / "include"),
        ("cu", "cuda.h", CUDA_13 / "nvidia" / "cu13" / "include"),
        ("hip", "hip/hip_runtime_api.h", TOOLCHAINS / "hip-headers" / "usr" / "include"),
    ],
    ids=["cuda-11.8", "cuda-13.0", "hip"],
)
def test_driver_calls_match_the_vendors_headers(tmp_path, prefix, header, folder):
    names = [name for name in SIGNATURES if name.startswith(prefix)]
    calls = " ".join(f"SHOW({name})" for name in names)
    source = f"#include <{header}>\n{PRINT_SIGNATURES}\nint main() {{ {calls} }}\n"
    flags = ["-std=c++17", "-D__HIP_PLATFORM_AMD__", f"-I{folder}", "-xc++", "-"]
    command = [*cxx.compiler_command(), *flags, "-o", tmp_path / "show"]
    subprocess.run(command, input=source, text=True, check=True)

    kinds = {ctypes.c_int: "int", ctypes.c_uint: "unsigned"}
    ours = [[name, *(kinds.get(kind, "pointer") for kind in SIGNATURES[name])] for name in names]
    theirs = subprocess.check_output([tmp_path / "show"], text=True).splitlines()
    assert [line.split() for line in theirs] == ours
