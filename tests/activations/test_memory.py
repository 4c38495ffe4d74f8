"""What the switches save, and what offload copies, counted on the simulated GPU."""

import gc
from unittest import mock

import pytest
import torch

import mylib
from benchmarks import sequences
from mylib.activations import offload
from mylib.zero.params.placeholder import Placeholder
from tests.activations.models import SWITCHES, build, job_for, on_ranks
from tests.cases import first_are_quick
from tests.engine.harness import Block, Job, Stack, error_of
from tests.simulated_gpu.counting import profiled

pytestmark = pytest.mark.simulated

DEPTH, TOKENS, WIDTH = 6, 256, 32


def measure(*switches):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 8 * WIDTH, "num_hidden_layers": DEPTH}
    engine = job_for("Llama", *switches, vocab_size=2000, **sizes).start(3)
    text = torch.ones(1, TOKENS, dtype=torch.long, device="cuda")
    engine.backward(engine(input_ids=text, labels=text).loss)
    engine.step()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with profiled() as profile:
        # Without a cache, transformers itself waits to look for packed sequences.
        loss = engine(input_ids=text, labels=text, use_cache=False).loss
        assert all(
            isinstance(each, Placeholder) for each in engine.module.model.layers.parameters()
        )
        engine.backward(loss)
    return torch.cuda.max_memory_allocated() - before, profile


def test_each_switch_lowers_the_peak(ranks):
    def run():
        orders = [(), *((each,) for each in SWITCHES), SWITCHES[:3], SWITCHES]
        return [measure(*switches) for switches in orders]

    (plain, off), *alone, (untiled, _), (together, on) = on_ranks(ranks, run)
    assert all(peak < 0.8 * plain for peak, _ in alone)
    assert together < 0.7 * untiled and together < 0.2 * plain
    # Each block's input but the last one's goes out and comes back, and the host waits for neither.
    inputs = (DEPTH - 1) * TOKENS * WIDTH * 4
    assert on.downloaded - off.downloaded == pytest.approx(inputs, abs=64)
    assert on.uploaded - off.uploaded == inputs
    assert on.host_waits.total() <= off.host_waits.total() + 1  # To count the labels.
    assert [call.nbytes for call in on.collectives] == [call.nbytes for call in off.collectives]


OFFLOADED = Job(Stack, config={"activations": {"offload": True}})


def test_offload_needs_its_waits(ranks):
    def run():
        with mock.patch.object(offload._Storage, "_wait"):
            return error_of(lambda: OFFLOADED.train(0))

    assert "RaceError" in on_ranks(ranks, run, size=1, fresh=True)


def test_offload_with_graphs_that_are_dropped_kept_or_edited(ranks):
    class Editing(Block):
        def forward(self, x):
            return self.down(torch.tanh(self.up(x)).mul_(2))

    def run():
        model, x = OFFLOADED.start(0), torch.ones(4, 8, device="cuda", requires_grad=True)
        plain = OFFLOADED.build().cuda()
        model(x)
        for each in (
            model.module,
            plain,
        ):  # This pass prefetches for a block that it never reaches.
            torch.autograd.grad(each(x).sum(), each.blocks[1].down.weight)
        found, expected = (each(x).sum() + each(2 * x).square().sum() for each in (model, plain))
        wanted = torch.autograd.grad(expected, x)
        for _ in range(2):
            torch.testing.assert_close(torch.autograd.grad(found, x, retain_graph=True), wanted)
        del found
        torch.cuda.synchronize()
        return error_of(lambda: OFFLOADED.but(model=lambda: Stack(Editing)).train(0))

    assert "modified by an inplace operation" in on_ranks(ranks, run)


@pytest.mark.parametrize("switch", first_are_quick(3, ["all", *SWITCHES], in_ci=3))
def test_the_planners_peak(ranks, switch):
    switches = SWITCHES if switch == "all" else [switch]

    def ratio(stage, precision):
        sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4}
        model, text = build("Llama", vocab_size=1000, **sizes), torch.ones(3, 512, dtype=torch.long)
        config = {
            "train_micro_batch_size_per_gpu": len(text),
            "optimizer": {"type": "AdamW"},
            "bf16": {"enabled": precision == "bf16"},
            "zero_optimization": {"stage": stage},
            "activations": dict.fromkeys(switches, True),
        }
        plan = mylib.plan(model, config, ranks=2, memory="80GB", sequence_length=text.shape[1])
        gc.collect()
        before = torch.cuda.memory_allocated(mylib.comm.local_device())
        engine = mylib.initialize(model=model, config=config)[0]
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):
            engine.backward(engine(input_ids=text, labels=text).loss)
            engine.step()
        option = next(each for each in plan.options if each.label == f"stage {stage}")
        return option.memory.total("device") / (torch.cuda.max_memory_allocated() - before)

    ratios = ranks(2, lambda: [ratio(1, "fp32"), ratio(3, "bf16")])[0]
    print(ratios)
    assert ratios == pytest.approx([1, 1], abs=0.1)


@pytest.mark.thorough
@pytest.mark.parametrize("switches", [(), SWITCHES], ids=["off", "on"])
def test_the_benchmark_counts_the_same_peak_without_arithmetic(ranks, switches):
    def run():
        sizes = {"vocab_size": 1000, "num_hidden_layers": 3}
        with (
            mock.patch.dict(sequences.LLAMA, sizes),
            torch.autograd.set_multithreading_enabled(False),
        ):
            engine = sequences.start("mylib", switches, {})
            short = [sequences.peak_of_step(engine, 8) for _ in range(2)][1]
            real = sequences.peak_of_step(engine, 3100)
            counted = sequences.peak_of_step(engine, 3100, sequences.without_arithmetic())
        return (counted - short) / (real - short)

    (ratio,) = ranks(1, run)
    print(ratio)
    assert ratio == pytest.approx(1, abs=0.05)
