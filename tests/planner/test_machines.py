"""The planner on several machines: its bytes against the counted ones, and what it chooses."""

from unittest import mock

import pytest
from torch import nn

import mylib
from mylib.comm import bytes_to_other_machines
from mylib.config import Config
from mylib.config.memory import Machine, ModelShape, Strategy
from mylib.config.traffic import predict
from tests.engine.harness import Job, assert_same
from tests.ranks import pretend_machines

HPZ = {"zero_hpz_partition_size": 2}
QUANTIZED = {"zero_quantized_weights": True, "zero_quantized_gradients": True}


class Unpadded(nn.Module):
    """Every bucket divides between the ranks, as the planner counts no padding."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 32, bias=False)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32, bias=False)) for _ in range(3))

    def forward(self, x):
        return nn.Sequential.forward(self.blocks, self.stem(x))


SHAPE = ModelShape(3 * 1024 + 256, 3 * 1024 + 256, block=1024, root=256, largest=1024)


def test_the_predicted_bytes_between_machines_are_the_counted_ones(ranks):
    cases = [(0, {}), (2, {}), (1, {"shard_ranks": 1}), (3, {"shard_ranks": "machine"}), (3, {})]
    cases += [(3, HPZ), (3, QUANTIZED), (3, HPZ | QUANTIZED)]

    def run():
        pretend_machines(2, 2)
        for number, (stage, zero) in enumerate(cases):
            bf16 = {"bf16": {"enabled": True}}
            job = Job(Unpadded, zero=zero, config=bf16, accumulation=1 + number % 2)
            engine = job.advance(job.start(stage), steps=1)
            before = bytes_to_other_machines()
            job.advance(engine, steps=1)
            counted, gpu = bytes_to_other_machines() - before, engine.device.type == "cuda"
            strategy = Strategy.of(engine.config, 4, gpu=gpu, machine_ranks=2)
            assert counted == predict(SHAPE, strategy, 4).to_other_machines > 0, (stage, zero)

    ranks(4, run)


@pytest.mark.parametrize(
    ("model", "config", "best"),
    [
        ("7B", {}, "stage 1, in groups of 8"),
        ("15B", {"gradient_accumulation_steps": 4}, "stage 3, in groups of 8"),
        ("70B", {}, "stage 3, hpZ 8"),
        ("120B", {}, "stage 3"),
        ("7B", {"zero_optimization": {"shard_ranks": 16}}, "stage 3, in groups of 16, hpZ 8"),
    ],
)
def test_the_plan_sends_least_among_what_fits(model, config, best):
    config = {"bf16": {"enabled": True}} | config
    plan = mylib.plan(model, config, machines=8, memory="80GB", link_speed="100Gbit/s")
    assert (plan.ranks, plan.best.label) == (64, best)
    assert Strategy.of(Config.load(plan.config).resolve(64)) == plan.best.strategy
    assert "at 100 Gbit/s" in repr(plan)


def test_the_time_follows_the_links_speed():
    slow, fast = (
        mylib.plan("1B", machines=2, ranks=2, memory="80GB", link_speed=speed).best.traffic
        for speed in ("10Gbps", "2.5GB/s")
    )
    # Half of the fp32 gradients go one way, and half of the 16-bit weights come back.
    assert slow.over_link == 3 * 10**9
    assert (slow.seconds, fast.seconds) == pytest.approx((2.4, 1.2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"link_speed": 100}, "give a speed with its unit"),
        ({"link_speed": "0GB/s"}, "give a speed with its unit"),
        ({"machines": 3, "ranks": 8}, "3 machines with equally many ranks each don't make 8"),
        (
            {"machines": 3, "config": {"zero_optimization": {"shard_ranks": 12}}},
            "is 12, but a machine has 8 ranks",
        ),
    ],
)
def test_a_cluster_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(mylib.ConfigError, match=message):
        mylib.plan("1B", memory="80GB", **arguments)


def test_auto_chooses_the_groups_by_the_smallest_machine(ranks):
    job = Job(Unpadded, steps=1)

    def run():
        found = []
        for machines, is_short in (((2, 2), False), ((2, 2), True), ((3, 1), False)):
            pretend_machines(*machines)

            def sized(shape, strategy, ranks, is_short=is_short):
                """Rank 3's memory is too small for a machine to hold a copy of the state."""
                has_room = (strategy.stage, strategy.shard_ranks) == (3, None) or not is_short
                return mock.Mock(fits=lambda machine: has_room or machine.device > 10**9)

            here = Machine(10**9 if mylib.comm.get_rank() == 3 else 10**10, 10**10, 0)
            with (
                mock.patch("mylib.config.fitting.estimate", sized),
                mock.patch.object(Machine, "here", return_value=here),
            ):
                engine = job.advance(job.start("auto"))
            zero = engine.config.zero_optimization
            layout = zero.stage, engine.topology.shard.size, zero.zero_hpz_partition_size
            found.append((layout, engine.full_state_dict()))
        return found

    first, *_, last = ranks(4, run)
    for found in (first, last):
        assert [layout for layout, _ in found] == [(1, 2, 1), (3, 4, 2), (1, 4, 1)]
    for _, weights in first:
        assert_same(weights, job.reference(4))
