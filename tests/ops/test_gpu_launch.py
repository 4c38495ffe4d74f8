"""The launcher and the driver wrapper, against the stand-in driver."""

import ctypes
import re

import pytest
import torch

from mylib import ops
from mylib.errors import BuildError
from mylib.op_builder import sources
from mylib.ops import dispatch, gpu
from mylib.ops.agreement import disagreements
from mylib.ops.batch import CHUNK
from mylib.ops.native import Native
from tests.ops.platforms import CPU, STREAM, fake_gpu

vendors = pytest.mark.parametrize("vendor", ["cuda", "rocm"])


@pytest.mark.parametrize(("vendor", "name"), [("cuda", "cuda sm_89"), ("rocm", "rocm gfx90a")])
def test_launches_use_the_current_stream_and_restore_the_device(
    monkeypatch, standin_library, vendor, name
):
    kernels = Native(fake_gpu(monkeypatch, vendor, standin_library))
    source, out = torch.arange(10.0 * CHUNK), torch.zeros(10 * CHUNK)
    kernels.reduce([source], out, 2.0, False, None)

    seen = ctypes.CDLL(str(standin_library))
    assert kernels.name == name
    assert torch.equal(out, 2 * source)
    assert ctypes.c_uint.in_dll(seen, "standin_last_blocks").value == 3
    assert ctypes.c_void_p.in_dll(seen, "standin_last_stream").value == STREAM
    assert ctypes.c_int.in_dll(seen, "standin_current_device").value == 0


@vendors
def test_the_first_use_check_passes(monkeypatch, standin_library, vendor):
    kernels = Native(fake_gpu(monkeypatch, vendor, standin_library))
    assert [difference for _, difference in disagreements(kernels, CPU)] == [None] * 14


@vendors
def test_a_refused_image_is_reported_in_the_drivers_words(monkeypatch, standin_library, vendor):
    with pytest.raises(OSError, match="ModuleLoadData failed with error 2: invalid image"):
        fake_gpu(monkeypatch, vendor, standin_library, image=b"for another GPU")
    assert (
        ctypes.c_int.in_dll(ctypes.CDLL(str(standin_library)), "standin_current_device").value == 0
    )


@vendors
def test_a_missing_driver_is_a_build_error(monkeypatch, tmp_path, vendor):
    with pytest.raises(BuildError, match=r"driver can't be used.*missing\.so"):
        fake_gpu(monkeypatch, vendor, tmp_path / "missing.so")


def test_a_batch_uploads_its_table_once_for_each_stream(monkeypatch, standin_library):
    launcher = fake_gpu(monkeypatch, "cuda", standin_library)
    uploads, upload = [], launcher.upload
    monkeypatch.setattr(launcher, "upload", lambda data: uploads.append(data) or upload(data))
    batch = ops.Batch([ops.Span(torch.ones(5), torch.ones(5), (torch.ones(5),))])
    for stream in (1, 1, 2, 1):
        monkeypatch.setattr(launcher, "current_stream", lambda stream=stream: stream)
        Native(launcher).update(ops.Lion(), batch, 1, 1.0)
    assert len(uploads) == 2


def test_python_names_every_kernel_of_the_source():
    assert tuple(re.findall(r"^  X\((\w+),", (sources.ROOT / "kernels.h").read_text(), re.M)) == (
        gpu.KERNELS
    )


@pytest.mark.gpu
def test_a_real_gpu_is_never_waited_for(fresh_dispatch):
    assert ops.prepare("cuda", "strict") != dispatch.REFERENCE.name
    with torch.cuda.stream(torch.cuda.Stream()):
        master, grad, first, second = torch.ones(4, 1 << 22, device="cuda")
        squares = torch.zeros((), dtype=torch.float64, device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            ops.reduce([grad, grad], grad, squares=squares)
            ops.update(ops.Lamb(), ops.Batch([ops.Span(master, grad, (first, second))]), step=1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert squares.item() == 4 << 22
        assert bool((master < 1).all())
