"""The checks in front of the kernels, and what happens when there are no kernels."""

import threading
import warnings

import pytest
import torch

from mylib import op_builder, ops
from mylib.errors import BuildError
from mylib.ops import cpu, selftest
from mylib.ops.native import Native

pytestmark = pytest.mark.usefixtures("fresh_dispatch")


def span(**changes):
    plain = ops.Span(torch.ones(8), torch.ones(8), (torch.zeros(8), torch.zeros(8)))
    return plain._replace(**changes)


def released():
    tensor = torch.ones(10)[2:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"grad": torch.ones(7)}, "grad has 7 elements; expected 8"),
        (lambda: {"grad": torch.ones(16)[::2]}, "grad is not dense and contiguous"),
        (lambda: {"grad": torch.ones(8).to_sparse()}, "grad is not dense and contiguous"),
        (lambda: {"grad": torch.ones(8, device="meta")}, "grad is on meta; expected cpu"),
        (lambda: {"weights": torch.ones(8).long()}, "weights is torch.int64"),
        (lambda: {"weights": released()}, "weights has no memory behind it"),
        (lambda: {"state": (torch.ones(8).half(),) * 2}, "state is torch.float16"),
        (lambda: {"state": (torch.ones(8),)}, "a span has 1 state tensors and the first has 2"),
    ],
)
def test_a_batch_refuses_what_a_kernel_would_misread(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.Batch([span(), span(**changes())])


def test_calls_refuse_bad_arguments_and_change_nothing():
    batch, flat, double = ops.Batch([span()]), torch.ones(9), torch.zeros(1, dtype=torch.float64)
    refusals = {
        "steps count from 1": lambda: ops.update(ops.Adam(), batch, step=0),
        "Lion expects exp_avg": lambda: ops.update(ops.Lion(), batch, step=1),
        "ratios has 9 elements": lambda: ops.lamb_apply(ops.Lamb(), batch, step=1, ratios=flat),
        "no sources": lambda: ops.reduce([], flat),
        "overlaps part of a source": lambda: ops.reduce([flat[:8]], flat[1:]),
        "a source is torch.float16": lambda: ops.reduce([flat, flat.half()], flat),
        "squares is torch.float32": lambda: ops.reduce([flat], flat, squares=torch.ones(1)),
        "a tensor is torch.float64": lambda: ops.sum_of_squares([flat.double()], double),
        "expected 1 or more": lambda: ops.set_threads(0),
        "expected one of auto, strict, torch": lambda: ops.prepare("cpu", "fast"),
    }
    for message, call in refusals.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert flat.tolist() == [1] * 9
    assert batch.spans[0].master.tolist() == [1] * 8


def test_an_empty_batch_does_nothing():
    ops.update(ops.Lamb(), ops.Batch([]), step=1)
    assert ops.lamb_moments(ops.Lamb(), ops.Batch([]), step=1).shape == (0, 2)


def test_prepare_names_what_runs_and_leaves_the_users_settings_alone(monkeypatch):
    before = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        assert ops.prepare("cpu", "strict") == cpu.variants()[0]
    assert ops.prepare("cpu", "torch") == "torch"
    assert torch.equal(torch.get_rng_state(), before)


def test_a_variant_can_be_forced_but_not_one_that_the_cpu_lacks(monkeypatch):
    monkeypatch.setenv("MYLIB_CPU_VARIANT", "scalar")
    assert ops.prepare("cpu") == "scalar"
    monkeypatch.setenv("MYLIB_CPU_VARIANT", "neon" if "avx2" in cpu.variants() else "avx2")
    with pytest.raises(BuildError, match=r"this CPU runs .*scalar"):
        cpu.CpuLauncher()


@pytest.fixture
def failing_build(monkeypatch):
    def load(name):
        raise BuildError("First error: no such header")

    monkeypatch.setattr(op_builder, "load", load)


def test_without_kernels_updates_go_on_with_one_warning(failing_build):
    ours, theirs = span(), torch.ones(8, requires_grad=True)
    theirs.grad, optimizer = torch.ones(8), torch.optim.Adam([theirs])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in (1, 2):
            assert ops.prepare("cpu") == "torch"
            ops.update(ops.Adam(), ops.Batch([ours]), step=step)
            optimizer.step()
    assert len(caught) == 1
    assert "no such header" in str(caught[0].message)
    torch.testing.assert_close(ours.master, theirs.detach())


def test_strict_stops_with_the_cause(failing_build):
    with pytest.raises(BuildError, match=r"strict.*no such header"):
        ops.prepare("cpu", "strict")
    assert [check.problem for check in selftest.check("cpu")] == ["First error: no such header"]


def test_a_kernel_that_is_wrong_is_never_used(monkeypatch):
    right = Native.update
    monkeypatch.setattr(
        Native, "update", lambda self, rule, batch, step, _: right(self, rule, batch, step, 1.0)
    )
    with pytest.warns(RuntimeWarning, match="build of adamw is wrong: element"):
        assert ops.prepare("cpu") == "torch"
    wrong = {check.name for check in selftest.check("cpu") if check.problem}
    assert {"scalar adamw", "scalar lion"} <= wrong
    assert "scalar reduce" not in wrong


def test_threads_may_call_at_once():
    source = torch.arange(200_000.0)
    outs = [torch.zeros_like(source) for _ in range(4)]

    def add_up(out):
        for _ in range(8):
            ops.reduce([source], out, accumulate=True)

    threads = [threading.Thread(target=add_up, args=(out,)) for out in outs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(out, 8 * source) for out in outs)


def test_selftest_checks_every_variant_and_times_both_sides():
    for device in selftest.devices():
        checks = selftest.check(device)
        assert len(checks) == 14 * (len(cpu.variants()) if device.type == "cpu" else 1)
        assert [check for check in checks if check.problem] == []
        ours, theirs = selftest.time_adamw(device, parameters=1 << 16)
        assert ours.name == f"mylib {ops.prepare(device)}"
        assert "AdamW" in theirs.name
        assert ours.parameters == theirs.parameters == 1 << 16
