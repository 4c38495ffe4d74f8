"""What the GPU path assumes of the installed torch, as far as it shows without a GPU."""

import mmap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mylib import torch_versions

LIBRARY = Path(torch.__file__).parent / "lib/libtorch_cuda.so"

cuda_build = pytest.mark.skipif(not LIBRARY.exists(), reason="needs a CUDA build of torch")


@cuda_build
def test_nccl_can_be_aborted():
    name = "abort" if torch.__version__ >= "2.6" else "_shutdown"
    assert hasattr(dist.ProcessGroupNCCL, name)


def test_an_alias_shares_memory_and_its_views_are_counted_apart():
    whole = torch.zeros(8)
    alias = torch_versions.alias_of(whole[4:])
    before, views = torch_versions.storage_users(whole), [alias[:2].fill_(1)]
    assert whole.sum() == 2 and torch_versions.storage_users(whole) == before
    views.append(whole.data)
    assert torch_versions.storage_users(whole) == before + 1


@pytest.mark.thorough
def test_the_compiler_runs_a_marked_function_once_and_keeps_its_graph_whole():
    calls = []
    marked = torch_versions.run_when_traced(lambda: calls.append(0) or True)

    def hook(*_):
        if torch_versions.is_compiling():
            marked()

    layer = torch.nn.Linear(2, 2)
    torch_versions.SharedPreHook(hook).prepend_to(layer)
    compiled = torch.compile(torch.nn.Sequential(layer), backend="eager", fullgraph=True)
    compiled(torch.ones(2)), compiled(torch.ones(2))
    assert calls == [0]


@cuda_build
def test_nccl_reads_the_variables_that_are_set_for_it():
    with LIBRARY.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        assert all(code.find(name.encode()) > 0 for name in torch_versions.NCCL_VARIABLES)
