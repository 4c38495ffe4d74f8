"""The simulated GPU refuses what a real one would get wrong."""

import pytest
import torch
import torch.distributed as dist

from mylib import comm
from tests.simulated_gpu.counting import profiled

pytestmark = pytest.mark.simulated


def pinned(value):
    return torch.full((100,), value, pin_memory=True)


def upload_aside(target, source, *, ordered=True):
    side = torch.cuda.Stream()
    if ordered:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        target.copy_(source, non_blocking=True)
    return side


def test_devices_do_not_mix():
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="on the same device"):
            torch.ones(2, device="cuda") + torch.ones(2, device=other)


def test_a_copy_on_another_stream_ends_only_when_it_is_waited_for():
    target = torch.zeros(100, device="cuda")
    side = upload_aside(target, pinned(3.0))
    assert target.isnan().all()
    torch.cuda.current_stream().wait_stream(side)
    assert target.eq(3).all()


def test_a_download_reaches_the_host_only_when_the_host_waits():
    target = pinned(0.0).copy_(torch.ones(100, device="cuda"), non_blocking=True)
    assert target.isnan().all()
    torch.cuda.synchronize()
    assert target.eq(1).all()


def test_races_are_errors():
    target, source = torch.zeros(100, device="cuda"), pinned(3.0)
    with pytest.raises(RuntimeError, match="doesn't wait for the default stream"):
        upload_aside(target, source, ordered=False)

    torch.cuda.current_stream().wait_stream(upload_aside(target, source))
    source.zero_()  # The stream has waited, but the host hasn't.
    with pytest.raises(RuntimeError, match="input of an upload changed"):
        torch.cuda.synchronize()

    side = upload_aside(target, source)
    target.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed before it was waited for"):
        torch.cuda.current_stream().wait_stream(side)


def test_waits_are_counted():
    values = torch.ones(4, device="cuda")
    with profiled() as silent:
        (values * 2).sum().to("cpu", non_blocking=True)
        values.copy_(torch.ones(4), non_blocking=True)
    with profiled() as waiting:
        values.sum().item(), values.tolist(), values[values > 0], torch.ones(4).cuda()
    assert (silent.host_waits.total(), waiting.host_waits.total()) == (0, 4)


def test_memory_has_a_peak_and_a_limit(monkeypatch):
    from tests.simulated_gpu import native

    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    total = (torch.ones(1024, device="cuda") * 2).sum()
    assert torch.cuda.memory_allocated() - before == 512
    assert torch.cuda.max_memory_allocated() - before == 2 * 4096
    monkeypatch.setattr(native.capacity, "value", before + 4096)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        total.repeat(1024)


def test_pinned_blocks_are_rounded_up_to_a_power_of_two():
    with profiled() as profile:
        block = torch.empty(5000, dtype=torch.uint8, pin_memory=True)
    assert block.is_pinned() and not block.clone().is_pinned()
    assert profile.pinned == 8192


def test_the_gpu_has_random_numbers_of_its_own():
    torch.manual_seed(0)
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = torch.nn.functional.dropout(torch.ones(99, device="cuda"))
    torch.cuda.set_rng_state(state)
    assert torch.equal(first, torch.nn.functional.dropout(torch.ones(99, device="cuda")))
    assert torch.equal(host, torch.get_rng_state())


def test_operators_that_resize_or_widen_their_output():
    x = torch.randn(3, 3).bfloat16()
    torch.testing.assert_close(x.cuda().logsumexp(1).cpu(), x.logsumexp(1))
    wide = torch.mm(x.cuda(), x.cuda(), out_dtype=torch.float32)
    torch.testing.assert_close(wide.cpu(), x.float() @ x.float())


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_cells_give_the_cpus_result(kind):
    layer, x = kind(3, 4), torch.randn(5, 2, 3)
    expected = layer(x)[0]
    torch.testing.assert_close(layer.cuda()(x.cuda())[0].cpu(), expected)


def test_nccl_is_late_and_refuses_the_hosts_tensors(ranks):
    def run():
        comm.join()
        whole = torch.zeros(4, device="cuda")
        work = dist.all_gather_single(whole, torch.ones(2, device="cuda"), async_op=True)
        early = whole.clone()
        work.wait()
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1))
        return early, whole

    for early, late in ranks(2, run):
        assert early.isnan().all() and late.eq(1).all()
