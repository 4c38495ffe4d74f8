"""`shard_ranks`: groups that each hold a copy of the state, against plain torch."""

from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch import nn

import mylib
from mylib.comm import bytes_to_other_machines, get_rank
from mylib.config import Config, InvalidConfig
from mylib.zero.storage.shard import MASTER
from tests.engine.harness import LANGUAGE, Job, Stack, assert_same, error_of, inputs, lamb
from tests.ranks import pretend_machines

BY_MACHINE = {"shard_ranks": "machine"}
JOB = LANGUAGE.but(zero=BY_MACHINE, accumulation=2, steps=2)


def own_masters(engine):
    engine.state.await_device()
    tiles = engine.state.tiler.tiles([each.shard for each in engine.state.buckets], [MASTER])
    return torch.cat([tile.tensors[MASTER].to("cpu", torch.float32, copy=True) for tile in tiles])


def check(ranks, cases, machines=(2, 2), tolerance=2e-6):
    """Each case is a job, a stage and the expected weights."""
    runs = [case[:2] for case in cases]

    def run():
        pretend_machines(*machines)
        found = []
        for job, stage in runs:
            engine = job.advance(job.start(stage))
            found.append(
                (engine.full_state_dict(), own_masters(engine), engine.topology.shard.size)
            )
        return found

    results = ranks(sum(machines), run)
    for (job, stage, expected), *by_rank in zip(cases, *results, strict=True):
        weights, _, size = by_rank[0]
        assert size < sum(machines)
        assert_same(weights, expected, tolerance, f"stage {stage} with {job.zero}")
        for rank, (_, masters, _) in enumerate(by_rank):
            assert torch.equal(masters, by_rank[rank % size][1])


def test_every_stage_and_placement_gives_torchs_weights_on_every_replica(ranks, tmp_path):
    host, disk = {"device": "cpu"}, {"device": "nvme", "nvme_path": str(tmp_path)}
    jobs = [(JOB, stage) for stage in (1, 2, 3)]
    jobs += [
        (JOB.but(zero=BY_MACHINE | {"offload_optimizer": place, "offload_param": place}), stage)
        for place, stage in ((host, 1), (host, 3), (disk, 2), (disk, 3))
    ]
    expected = JOB.reference(4)
    check(ranks, [(job, stage, expected) for job, stage in jobs])


@pytest.mark.thorough
def test_three_replicas_of_one_rank_pad_what_they_divide(ranks):
    job = JOB.but(zero={"mics_shard_size": 1, "mics_hierarchical_params_gather": True})
    check(ranks, [(job, stage, job.reference(3)) for stage in (1, 3)], machines=(3,))


@pytest.mark.thorough
def test_every_way_of_updating_gives_torchs_weights(ranks):
    from tests.engine.test_whole_matrices import Preconditioned

    def rmsprop(model):
        return torch.optim.RMSprop(model.parameters(), lr=1e-3, eps=1e-4)

    jobs = [JOB.but(optimizer=each) for each in (lamb, rmsprop, Preconditioned)]
    check(ranks, [(job, 3, job.reference(4)) for job in jobs], tolerance=1e-5)


@pytest.mark.thorough
def test_two_groups_with_the_same_batches_give_the_bits_of_one(ranks, tmp_path):
    """For the lossy settings, which plain torch has no answer for."""
    from tests.engine import test_frozen_weights, test_whole_matrices
    from tests.engine.test_bit_widths import BF16, with_bits
    from tests.engine.test_placement import offloaded

    compact = with_bits(LANGUAGE.but(config=BF16), 8, 24)
    muon = with_bits(test_whole_matrices.job_with("Muon", config=BF16), 8, 16)
    jobs = compact, offloaded(muon, tmp_path, "cpu", "nvme"), test_frozen_weights.JOB

    def run():
        pretend_machines(2, 2)
        found = []
        for job in jobs:
            twice = job.but(
                loss=lambda model, rank, micro, job=job: job.loss(model, rank % 2, micro)
            )
            found.append(twice.but(zero=job.zero | BY_MACHINE).train(3))
        return found

    for weights, expected in zip(ranks(4, run)[0], ranks(2, run)[0], strict=True):
        assert_same(weights, expected, 0)


def test_an_overflow_on_one_replica_skips_the_step_on_all(ranks):
    def loss(model, rank, micro):
        return Job.loss(model, rank, micro) * (torch.inf if (rank, micro) == (3, 0) else 1)

    fp16 = {"fp16": {"enabled": True, "loss_scale": 64}, "communication_data_type": "fp16"}
    job = Job(Stack, loss, zero=BY_MACHINE, config=fp16, steps=2)
    later = job.but(steps=1, loss=lambda model, rank, _: Job.loss(model, rank, 1))
    expected = later.mixed_reference(4, torch.float16, 64)
    check(ranks, [(job, 2, expected)], tolerance=1e-3)


def plain_loop(model, optimizer, ranks_here):
    """It accumulates without saying so, and uses the gradients between passes and after them."""
    norms = []
    for step, passes in enumerate((2, 3, 1)):
        for micro in range(passes):
            for rank in ranks_here:
                (Job.loss(model, rank, 10 * step + micro) / len(ranks_here)).backward()
            if (step, micro) == (1, 0):
                for parameter in model.parameters():
                    parameter.grad.clamp_(-0.05, 0.05)
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
        optimizer.zero_grad()
    return norms


def test_a_plain_loop_sees_the_mean_over_all_replicas(ranks):
    job = Job(Stack, zero=BY_MACHINE, clipping=0)

    def run(stage):
        pretend_machines(2, 2)
        torch.manual_seed(get_rank())  # Rank 0's weights count, in the other replica too.
        with mylib.zero.Init(enabled=stage == 3):
            model = Stack()
        engine = job.start(stage, model)
        return plain_loop(engine, engine.optimizer, [get_rank()]), engine.full_state_dict()

    model = job.build().to(inputs(0, 0).device)
    norms = plain_loop(model, job.optimizer(model), range(4))
    for stage in (1, 3):
        results = ranks(4, run, stage)
        assert_same(results[0][1], model.cpu().state_dict())
        assert results[0][0] == results[3][0] == pytest.approx(norms, rel=1e-5)


@pytest.mark.parametrize("is_declared", [True, False])
def test_only_a_shards_gradients_cross_once_a_step_and_during_backward(ranks, is_declared):
    job = JOB.but(accumulation=3 if is_declared else 1)

    def run(stage):
        pretend_machines(2, 2)
        engine, counts = job.start(stage), []
        for _ in range(2):
            counts = [bytes_to_other_machines()]
            for micro in range(3):
                job.loss(engine, get_rank(), micro).backward()
                counts.append(bytes_to_other_machines())
            engine.optimizer.step()
            engine.optimizer.zero_grad()
        counts.append(bytes_to_other_machines())
        shard_bytes = 4 * sum(bucket.shard.numel for bucket in engine.state.buckets)
        is_shared = engine.topology.shard.transport.name == "shared memory"
        assert is_shared == (engine.device.type == "cpu")
        return [after - before for before, after in pairwise(counts)], shard_bytes

    for stage in (1, 3):
        for crossed, shard_bytes in ranks(4, run, stage):
            assert crossed == [0, 0, shard_bytes, 0]


def test_a_save_in_the_middle_of_a_step_moves_between_layouts(ranks, tmp_path):
    layouts = [(2, BY_MACHINE), (3, {}), (3, {"shard_ranks": 1}), (1, BY_MACHINE)]

    def run():
        pretend_machines(2, 2)
        for micro, (stage, zero) in enumerate(layouts):
            engine = JOB.but(zero=zero).start(stage)
            if micro:
                engine.load_checkpoint(tmp_path / str(micro - 1))
            engine.backward(JOB.loss(engine, get_rank(), micro))
            engine.step()
            engine.save_checkpoint(tmp_path / str(micro))
        return engine.full_state_dict()

    assert_same(ranks(4, run)[0], JOB.reference(4))


def test_replicas_that_drift_apart_are_an_error_on_every_rank(ranks):
    def run():
        pretend_machines(2, 2)
        job = Job(Stack, zero=BY_MACHINE)
        engine = job.advance(job.start(3), steps=2)  # The third update has no full comparison.
        weight = engine.module.blocks[1].up.weight
        with mylib.zero.GatheredParameters([weight]), torch.no_grad():
            weight[0, 0] = get_rank()
        return error_of(lambda: job.advance(engine, steps=1))

    for error in ranks(4, run):
        assert "ranks 0 and 2 hold copies of the bucket of 'blocks.1." in error


def test_groups_that_take_different_paths_are_out_of_step(ranks):
    class Branching(Stack):
        def forward(self, x):
            return self.head(self.blocks[get_rank() // 2](self.stem(x)))

    def run():
        pretend_machines(2, 2)
        return error_of(lambda: Job(Branching, zero=BY_MACHINE).train(3))

    for error in ranks(4, run):
        assert "OrderError: The ranks are out of step: ranks 0, 1 reached" in error
        assert "while ranks 2, 3 reached" in error


@pytest.mark.thorough
def test_the_watchdog_notices_a_group_that_leaves_the_known_order(ranks):
    """One group waits for the other's gradients, while that one waits for it somewhere else."""

    def run():
        pretend_machines(2, 2)
        job = Job(Stack, zero=BY_MACHINE)
        engine = job.advance(job.start(3))
        return error_of(engine.full_state_dict if get_rank() >= 2 else lambda: job.advance(engine))

    for error in ranks(4, run, fresh=True):
        assert "OrderError: The ranks are out of step" in error


def test_layouts_that_cannot_work_are_refused_by_name(ranks):
    def run():
        def error(machines, size):
            pretend_machines(*machines)
            return error_of(lambda: Job(Stack, zero={"shard_ranks": size}).start(2))

        errors = [error((2, 2), 3), error((2, 2), 1 + get_rank() // 3), error((3, 1), "machine")]
        with mock.patch("mylib.zero.replicas.kernels_for") as kernels_for:
            kernels_for.return_value.name = "torch" if get_rank() == 3 else "compiled"
            return [*errors, error((2, 2), 2)]

    for undivided, disagreed, uneven, unlike in ranks(4, run):
        assert "shard_ranks: is 3, which doesn't divide the 4 rank(s)" in undivided
        assert "is 1 on rank 0, and 2 on rank 3" in disagreed
        assert "machine 0 has ranks 0 to 2, and machine 1 has rank 3" in uneven
        assert "ranks 1 and 3 update copies of the same weights, but one would use mylib" in unlike


@pytest.mark.parametrize("value", [0, -2, True, 1.5, "node"])
def test_a_bad_size_is_refused(value):
    with pytest.raises(InvalidConfig, match='should be a number of ranks above 0, "machine"'):
        Config.load({"zero_optimization": {"shard_ranks": value}})


def test_deepspeeds_way_to_turn_groups_off_is_understood():
    zero = Config.load({"zero_optimization": {"mics_shard_size": -1}}).zero_optimization
    assert zero.shard_ranks is None
