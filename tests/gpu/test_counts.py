"""What decides a step's speed on GPUs, counted at a 7B and a 70B model's proportions."""

import math
from dataclasses import replace

import pytest
import torch

from mylib.config import Config
from mylib.zero.plan import settings
from mylib.zero.plan.inventory import take_inventory
from mylib.zero.plan.layout import PARAMETER_ALIGNMENT, lay_out
from tests.gpu import scale

pytestmark = pytest.mark.simulated

RANKS = (8, 64, 512)
HOST = {"device": "cpu"}
FP32, BF16 = 4, 2
# Every layer counts alike. With fewer, the root's share grows, so that overlap is harder to show.
SIMULATED = scale.SHAPES | {"70B": replace(scale.SHAPES["70B"], layers=20)}


@pytest.fixture
def profile(ranks):
    def run(name, size, zero, **config):
        return ranks(1, scale.profile, SIMULATED[name], size, zero, fresh=True, **config)[0]

    return run


def check_step(step, layouts, stage, reduced=FP32, passes=1):
    """FSDP2 reduce-scatters every element once, and all-gathers it once or, resharding, twice."""
    numel = sum(each.numel for each in layouts)
    root = sum(each.numel for each in layouts if each.unit == 0)
    assert {call.method for call in step.collectives} == {
        "reduce_scatter_single",
        "all_gather_single",
    }
    assert step.bytes_of("reduce_scatter_single") == reduced * numel * (passes if stage > 1 else 1)
    assert step.bytes_of("all_gather_single") == BF16 * (root + 2 * passes * (numel - root))
    assert step.overlap >= 0.9
    assert step.host_waits["compute"] == 1


def check_start_up(start_up, layouts):
    model_bytes = FP32 * sum(member.length for each in layouts for member in each.members)
    assert sum(call.nbytes for call in start_up.collectives) == model_bytes
    return model_bytes


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", scale.SHAPES)
def test_on_8_64_and_512_ranks(profile, name, stage):
    launches = []
    for size in RANKS:
        start_up, step, layouts = profile(name, size, {"stage": stage})
        check_step(step, layouts, stage)
        assert step.host_waits.total() == 1
        assert (start_up.uploaded, start_up.downloaded) == (check_start_up(start_up, layouts), 0)
        launches.append(step.launches)
    # More ranks may give a bucket some padding to zero, and nothing else.
    assert max(launches) <= launches[0] + len(layouts)


@pytest.mark.parametrize(
    ("name", "zero"),
    [
        ("7B", {"stage": 0}),
        ("70B", {"stage": 1}),
        ("7B", {"stage": 1, "offload_optimizer": HOST}),
        ("7B", {"stage": 2, "offload_optimizer": HOST}),
        ("7B", {"stage": 3, "offload_param": HOST}),
        ("70B", {"stage": 3, "offload_optimizer": HOST, "offload_param": HOST}),
    ],
    ids=str,
)
def test_other_stages_and_offload(profile, name, zero):
    start_up, step, layouts = profile(name, 64, zero)
    check_step(step, layouts, zero["stage"])
    check_start_up(start_up, layouts)
    # An update on the host also waits for its own tiles, while the GPU has nothing to compute.
    streams_tiles = "offload_optimizer" in zero and "offload_param" not in zero
    assert step.host_waits["transfer"] <= 2 * len(layouts) * streams_tiles


@pytest.mark.parametrize("stage", [2, 3])
def test_a_plain_loop_with_torchs_clipping_adds_one_small_gather_and_no_wait(profile, stage):
    _, engines, layouts = profile("7B", 8, {"stage": stage})
    _, plain, _ = profile("7B", 8, {"stage": stage}, plain=True)
    a_norm_from_each_rank = 8 * 8 * sum(len(each.members) for each in layouts)
    assert len(plain.collectives) == len(engines.collectives) + 1
    assert plain.bytes_of("reduce_scatter_single") == engines.bytes_of("reduce_scatter_single")
    gathered = engines.bytes_of("all_gather_single") + a_norm_from_each_rank
    assert plain.bytes_of("all_gather_single") == gathered
    assert plain.overlap >= 0.9
    assert plain.host_waits.total() == 1


def test_muon_adds_two_all_to_alls_for_each_round_and_no_wait(profile):
    # Nothing arrives from the imaginary ranks, so a rate of 0 keeps the weights finite.
    muon = {"type": "Muon", "params": {"lr": 0.0}}
    _, step, layouts = profile("7B", 8, {"stage": 3}, optimizer=muon)
    methods = [call.method for call in step.collectives]
    assert 0 < methods.count("all_to_all_single") <= 2 * scale.SHAPES["7B"].layers
    assert step.bytes_of("all_to_all_single") < 2.5 * BF16 * sum(e.numel for e in layouts) / 8
    assert step.host_waits.total() == 1


def test_weights_on_disk_are_read_a_unit_before_they_are_prefetched(profile, tmp_path):
    disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    _, step, layouts = profile("7B", 8, {"stage": 3, "offload_param": disk})
    check_step(step, layouts, 3)


@pytest.mark.parametrize("stage", [1, 3])
def test_accumulation_and_a_16_bit_reduction(profile, stage):
    config = {"gradient_accumulation_steps": 2, "communication_data_type": "bf16"}
    _, step, layouts = profile("7B", 8, {"stage": stage}, **config)
    check_step(step, layouts, stage, reduced=BF16, passes=2)
    assert step.host_waits.total() == 1


@pytest.mark.parametrize("size", RANKS)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", scale.SHAPES)
def test_at_full_size_the_buckets_have_no_more_padding_than_fsdp2s(name, stage, size):
    with torch.device("meta"):
        model = scale.Llama(scale.SHAPES[name], shrink=1)
    zero = Config.load({"zero_optimization": {"stage": stage}}).zero_optimization
    specs = take_inventory(model, torch.optim.SGD(model.parameters()), zero, torch.bfloat16).specs
    layouts = lay_out(specs, size, settings._GPU_BUCKET_NUMEL, PARAMETER_ALIGNMENT)

    # It rounds each parameter's rows up to a multiple of the ranks.
    fsdp2 = sum(math.ceil(len(p) / size) * size * p[0].numel() for p in model.parameters())
    assert sum(each.numel for each in layouts) <= fsdp2
