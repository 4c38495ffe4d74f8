"""What only a GPU's engine meets: where tensors are, its memory, and what gradients travel in."""

import gc
from collections import UserDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import mylib
from mylib.comm import join, local_device
from mylib.zero.storage.copier import StreamCopier
from tests.engine.harness import STAGES, WIDTH, Job, Stack, assert_same, error_of, inputs
from tests.engine.test_placement import offloaded
from tests.simulated_gpu.counting import profiled

pytestmark = pytest.mark.gpu

JOB = Job(Stack)
BF16 = {"bf16": {"enabled": True}}


class Echo(nn.Linear):
    def forward(self, *args, **kwargs):
        return args, kwargs


def test_a_batch_on_the_host_moves_to_the_gpu_and_one_that_was_placed_does_not(ranks):
    def run():
        engine, x = Job(lambda: Echo(2, 2)).start(0), torch.ones(2)
        (nested, packed), named = engine([UserDict(x=x)], pack_sequence([x]), y=x, text="kept")
        assert nested[0]["x"].device == packed.data.device == named["y"].device == engine.device
        assert nested[0]["x"] is named["y"]
        assert packed.batch_sizes.is_cpu and named["text"] == "kept"
        (_, lengths), _ = engine(x.to(engine.device), x)
        assert lengths is x
        engine(x.requires_grad_())[0][0].sum().backward()
        return x.grad

    assert all(grad.eq(1).all() for grad in ranks(2, run))


def test_a_pinned_batch_may_be_refilled_as_soon_as_the_call_returns(ranks):
    def run():
        engine, batch = Job(lambda: Echo(2, 2)).start(0), torch.ones(99).pin_memory()
        (moved,), _ = engine(batch)
        batch.zero_()
        return moved

    assert ranks(1, run)[0].eq(1).all()


@pytest.mark.parametrize("optimizer", ["AdamW", "NAdam"])
def test_under_a_default_device(ranks, tmp_path, optimizer):
    def run():
        join()
        data = [inputs(0, index)[0] for index in range(8)]
        config = {"train_micro_batch_size_per_gpu": 2}
        found = []
        for places in [("none", "none"), ("cpu", "cpu"), ("nvme", "nvme")]:
            model = job.build()
            with torch.device("cuda"):
                engine = offloaded(job, tmp_path, *places).start(3, model)
                job.advance(engine, steps=1).save_checkpoint(tmp_path / places[0])
                engine.load_checkpoint(tmp_path / places[0])
                found.append(job.advance(engine, steps=2, first=1).full_state_dict())
                loader = mylib.initialize(model=Stack(), training_data=data, config=config)[2]
                assert [batch.shape for batch in loader] == [(2, WIDTH)] * 2
        return found

    def loss(model, rank, micro):
        with torch.device("cpu"):
            x = inputs(rank, micro)
        return model(x).square().mean()

    make = getattr(torch.optim, optimizer)
    job = JOB.but(loss=loss, optimizer=lambda model: make(model.parameters(), 1e-2, eps=1e-4))
    for weights in ranks(2, run)[0]:
        assert_same(weights, job.reference(2))


class ForGpusOnly(torch.optim.SGD):
    def step(self):
        assert all(each.is_cuda for each in self.param_groups[0]["params"]), "expected CUDA"
        for each in self.param_groups[0]["params"]:
            if each.grad is not None:
                each.data -= 0.1 * each.grad


def test_an_optimizer_for_gpus_only_trains_with_and_without_offload(ranks, tmp_path):
    job = JOB.but(optimizer=lambda model: ForGpusOnly(model.parameters(), lr=0.1))
    assert_same(ranks(2, job.train, 2)[0], job.reference(2))
    # It fails its trial on the host, so its steps are taken on the owners' GPUs.
    assert_same(ranks(2, offloaded(job, tmp_path, "cpu", "none").train, 2)[0], job.reference(2))


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(("name", "tolerance"), [("bf16", 2e-2), ("fp16", 3e-3)])
def test_gradients_may_travel_in_16_bits(ranks, name, tolerance, accumulation):
    def run():
        engines = [job.start(stage) for stage in STAGES]
        return [job.advance(each).last_metrics["train/grad_norm"] for each in engines]

    job = JOB.but(steps=1, accumulation=accumulation)
    exact = ranks(2, run)[0][0]
    job = job.but(config={"communication_data_type": name})
    for norm in ranks(2, run)[0]:
        assert norm != exact and norm == pytest.approx(exact, rel=tolerance)


def test_a_sum_in_fp16_does_not_overflow_where_the_mean_would_not(ranks):
    def run():
        job = Job(lambda: nn.Linear(1, 1, bias=False), config={"communication_data_type": "fp16"})
        engine = job.start(2)
        engine.backward(engine(torch.tensor([40000.0])))
        return engine.grad_norm()

    assert ranks(2, run) == [40000.0] * 2


@pytest.mark.simulated
def test_an_optimizer_with_scalars_on_the_gpu_adds_no_wait(ranks):
    def run():
        job = JOB.but(optimizer=lambda model: torch.optim.ASGD(model.parameters(), capturable=True))
        engine, x = job.advance(job.start(2)), inputs(0, 0)
        with profiled() as profile:
            engine.backward(engine(x).sum())
            engine.step()
        return profile.host_waits.total()

    assert ranks(2, run) == [1, 1]


def test_a_load_does_not_overtake_the_uploads_of_an_evaluation(ranks, tmp_path):
    def run():
        engine, x = offloaded(JOB, tmp_path, "cpu", "cpu").start(3), inputs(0, 0)
        engine.save_checkpoint(tmp_path / "saves")
        JOB.advance(engine)
        with torch.no_grad():
            expected, found = engine(x).cpu(), engine(x)
        engine.load_checkpoint(tmp_path / "saves")
        return torch.equal(found.cpu(), expected)

    assert all(ranks(2, run))


def layers():
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))


def peak_of(action):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    result = action()
    return torch.cuda.max_memory_allocated(), result


@pytest.mark.parametrize("stage", [1, 3])
def test_a_model_that_is_on_the_gpu_makes_room_for_its_state(ranks, stage):
    def run():
        job = Job(layers, config=BF16, zero={"reduce_bucket_size": 10**5})
        job.start(stage)  # For the kernels' first use.
        model = job.build().to(local_device())
        peak, _engine = peak_of(lambda: job.start(stage, model))
        return (peak - torch.cuda.memory_allocated()) / sum(p.numel() for p in model.parameters())

    assert max(ranks(2, run)) < 1  # Of the 4 bytes a parameter that the model came with.


@pytest.mark.simulated
@pytest.mark.parametrize("built_on", ["cpu", "cuda"])
def test_running_out_of_memory_at_the_start_gives_advice_and_spares_the_model(ranks, built_on):
    def run():
        from tests.simulated_gpu import native

        job = Job(layers)
        job.start(1)
        model = job.build().to(built_on)
        gc.collect()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(native.capacity, "value", torch.cuda.memory_allocated() + (2 << 20))
            error = error_of(lambda: job.start(1, model))
        return error, model.state_dict()

    error, weights = ranks(2, run)[0]
    assert error.startswith("OutOfMemoryError") and "Set zero_optimization.stage to 2" in error
    assert_same(weights, Job(layers).build().state_dict(), tolerance=0)


@pytest.mark.simulated
def test_pinned_memory_is_hardly_more_than_was_asked_for():
    llama = [32, 32, 43, 43, 43] * 32  # The proportions of a 7B model's buckets.
    shapes = [(2048 * size, torch.bfloat16) for size in llama]
    with profiled() as profile:
        arrays = StreamCopier(torch.device("cuda")).pinned(shapes)
    assert [(len(each), each.dtype) for each in arrays] == shapes
    assert all(each.is_pinned() for each in arrays)
    assert profile.pinned <= 1.03 * sum(each.nbytes for each in arrays)
    for index, each in enumerate(arrays):
        each.fill_(index)
    assert all(each.eq(index).all() for index, each in enumerate(arrays))


@pytest.mark.simulated
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("under_init", [False, True])
def test_start_up_sends_a_bf16_model_once_and_in_bf16(ranks, stage, under_init):
    def run():
        job = Job(layers, config=BF16)
        job.start(stage)
        with profiled() as profile:
            torch.manual_seed(0)
            with mylib.zero.Init(enabled=under_init):
                torch.set_default_dtype(torch.bfloat16)
                model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
                torch.set_default_dtype(torch.float32)
            job.start(stage, model)
        return sum(call.nbytes for call in profile.collectives), profile.downloaded

    assert ranks(2, run) == [(4 * 256 * 256 * 2, 0)] * 2


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)])
def test_init_fills_on_the_gpu_under_a_default_device(ranks, seeds):
    def run():
        join()
        torch.manual_seed(seeds[dist.get_rank()])
        with torch.device("cuda"), mylib.zero.Init():
            model = Stack()
        return JOB.start(3, model).full_state_dict()

    with torch.device("cuda"):
        expected = JOB.build().cpu().state_dict()
    assert_same(ranks(2, run)[0], expected, tolerance=0)


@pytest.mark.simulated
@pytest.mark.parametrize(("choice", "calls_nccl"), [("shared", False), ("torch", True)])
def test_one_rank_calls_nccl_only_when_asked_to(ranks, monkeypatch, choice, calls_nccl):
    def run():
        with profiled() as profile:
            return JOB.train(3), profile.collectives

    monkeypatch.setenv("MYLIB_TRANSPORT", choice)
    [(weights, calls)] = ranks(1, run)
    assert_same(weights, JOB.reference(1))
    assert {call.backend for call in calls} == ({"nccl"} if calls_nccl else set())


def test_ranks_share_one_gpu_over_gloo(ranks, monkeypatch, tmp_path):
    def run():
        jobs = [(JOB, stage) for stage in STAGES] + [(offloaded(JOB, tmp_path, "cpu", "cpu"), 3)]
        return [job.train(stage) for job, stage in jobs], local_device().index

    monkeypatch.setenv("MYLIB_TRANSPORT", "gloo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (found, first), (_, second) = ranks(2, run, fresh=True)
    assert first == second == 0
    for weights in found:
        assert_same(weights, JOB.reference(2))
