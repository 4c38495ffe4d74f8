"""What mylib assumes of the installed torch's NCCL, which a CUDA build shows without a GPU."""

import mmap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mylib import torch_versions

LIBRARY = Path(torch.__file__).parent / "lib/libtorch_cuda.so"

pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="needs a CUDA build of torch")


def test_nccl_can_be_aborted():
    name = "abort" if torch.__version__ >= "2.6" else "_shutdown"
    assert hasattr(dist.ProcessGroupNCCL, name)


def test_nccl_reads_the_variables_that_are_set_for_it():
    with LIBRARY.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        assert all(code.find(name.encode()) > 0 for name in torch_versions.NCCL_VARIABLES)
