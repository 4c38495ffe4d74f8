"""The block codec and the compact update: every build against the references, and their errors."""

import math

import pytest
import torch

from mylib import ops
from mylib.ops import codec
from mylib.ops.batch import CHUNK, STORED
from mylib.ops.codec import BLOCK, STATE_CURVES, Curve
from mylib.ops.reference import Reference
from tests.ops.test_kernels import Inputs, assert_same

LARGEST = torch.finfo(torch.float32).max
# Their arithmetic is exact in any order, so that every build must give the reference's bits.
EXACT_RULES = {
    "lion": ops.Lion(lr=2**-10, beta1=0.5, beta2=0.5),
    "descent": ops.Descent(lr=2**-10),
}


def awkward_blocks(inputs, dtype=torch.float32):
    """Ordinary blocks across a chunk's end, and then one of each special kind."""
    values = inputs.values(CHUNK + 11 * BLOCK).view(-1, BLOCK)
    values *= (3 * inputs.values(BLOCK)).exp()
    values[-1], values[-2], values[-3] = 0.0, 1e-42, values[-3] * 1e-30
    values[-4, 5], values[-5, 9], values[-6, 31] = math.nan, math.inf, -LARGEST
    return values.view(-1).to(dtype)


def round_trip(values, curve):
    blocks, back = torch.empty(ops.encoded_bytes(len(values)), dtype=torch.uint8), values.clone()
    ops.encode(values, blocks, curve)
    ops.decode(blocks, back, curve)
    return back


@pytest.mark.parametrize(("curve", "dtype"), [*zip(Curve, STORED[::-1], strict=True), (1, None)])
def test_every_build_encodes_and_decodes_as_the_reference_does(platform, curve, dtype):
    inputs, curve = Inputs(platform, 0), Curve(curve)
    values = awkward_blocks(inputs, dtype or torch.float32)
    expected = codec.decoded(codec.encoded(values, curve), curve).to(values.dtype)
    blocks = inputs.place(torch.zeros(ops.encoded_bytes(len(values)), dtype=torch.uint8), 2)
    back = inputs.place(torch.zeros_like(values))
    ops.encode(inputs.place(values), blocks, curve)
    ops.decode(blocks, back, curve)
    assert_same(back, expected)
    inputs.assert_guards_survived()


@pytest.mark.parametrize("rule", EXACT_RULES)
@pytest.mark.parametrize(("state_bits", "master_bits"), [(8, 32), (8, 24), (32, 24), (8, 16)])
def test_every_build_draws_the_references_noise(platform, rule, state_bits, master_bits):
    inputs, rule = Inputs(platform, 1), EXACT_RULES[rule]
    masters, grad = awkward_blocks(inputs), inputs.values(CHUNK + 11 * BLOCK, torch.bfloat16)
    masters[masters.abs() < 1e-30] = 0
    state = [inputs.values(len(grad)) for _ in rule.state_keys]
    expected = ops.Span(
        masters if master_bits == 32 else masters.bfloat16(),
        grad,
        tuple(map(codec.encoded, state, STATE_CURVES) if state_bits == 8 else state),
        correction=codec.corrections_of(masters) if master_bits == 24 else None,
        is_stochastic=master_bits < 32,
        origin=2**32 - 1000,
    )
    found = expected._replace(
        master=inputs.place(expected.master),
        grad=inputs.place(grad),
        state=tuple(inputs.place(each, 2) for each in expected.state),
        correction=inputs.place(expected.correction, 2) if master_bits == 24 else None,
    )
    ops.update(rule, ops.Batch([found]), step=7)
    Reference().update(rule, ops.Batch([expected]), 7, 1.0)
    assert_same(found.master, expected.master)
    for ours, theirs in zip(found.state, expected.state, strict=True):
        assert_same(ours, theirs)
    if master_bits == 24:
        assert_same(
            codec.corrected(found.master, found.correction),
            codec.corrected(expected.master, expected.correction),
        )
    inputs.assert_guards_survived()


@pytest.mark.parametrize("curve", Curve)
def test_special_blocks_stay_what_they_are_and_spare_their_neighbours(curve):
    values = torch.rand(6, BLOCK, generator=torch.Generator().manual_seed(0)) + 1
    values[0], values[1] = 0, values[1] * 1e-35
    values[2, 3], values[3, 3], values[4, 3] = math.nan, math.inf, LARGEST
    zero, tiny, nan, infinite, huge, ordinary = round_trip(values.view(-1), curve).view(6, -1)
    assert not zero.any() and nan.isnan().all() and huge.isfinite().all() and huge[3] > 1e37
    assert (infinite.isfinite() if curve is Curve.SECOND_MOMENT else infinite.isnan()).all()
    torch.testing.assert_close(tiny, values[1], rtol=0.02, atol=0)
    torch.testing.assert_close(ordinary, values[5], rtol=0.02, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_that_are_rounded_again_stay_as_they_are(dtype):
    """As they are when a cell calls `initialize` again, or an export is trained further."""
    weights = torch.randn(2000 * BLOCK, generator=torch.Generator().manual_seed(0)).to(dtype)
    once = round_trip(weights, Curve.LINEAR).to(dtype)
    assert torch.equal(round_trip(once, Curve.LINEAR).to(dtype), once)


def test_a_second_moment_never_becomes_zero():
    assert (round_trip(torch.logspace(-35, 0, BLOCK), Curve.SECOND_MOMENT) > 0).all()


def test_24_bits_round_back_to_the_weight_and_survive_a_second_split():
    ties = (torch.arange(0x3F80, 0x3F90, dtype=torch.int32) << 16)[:, None] + 0x8000
    masters = (ties + torch.arange(-300, 300, dtype=torch.int32)).view(torch.float32).view(-1)
    masters = torch.cat([masters, -masters, torch.tensor([0.0, math.inf, 1e-30])])
    weights, corrections = masters.bfloat16(), codec.corrections_of(masters)
    joined = codec.corrected(weights, corrections)
    torch.testing.assert_close(joined, masters, rtol=2**-15, atol=0)
    assert_same(joined.bfloat16(), weights)
    assert_same(codec.corrections_of(joined), corrections)


@pytest.mark.parametrize("master_bits", [24, 16])
def test_adam_stays_close_to_32_bits_where_rounding_to_nearest_would_stall(master_bits):
    """Gradients differ a hundredfold within a block, and shrink tenfold after 300 steps."""
    generator, length = torch.Generator().manual_seed(0), 4096
    sizes, rule = torch.logspace(-2, 0, BLOCK).repeat(length // BLOCK), ops.Adam(lr=2e-5)
    grad = torch.zeros(length)
    exact = ops.Span(torch.ones(length), grad, (torch.zeros(length), torch.zeros(length)))
    compact = ops.Span(
        torch.ones(length, dtype=torch.bfloat16),
        grad,
        tuple(map(codec.encoded, exact.state, STATE_CURVES)),
        correction=torch.zeros(length, dtype=torch.int8) if master_bits == 24 else None,
        is_stochastic=True,
    )
    batch = ops.Batch([exact, compact])
    for step in range(1, 1501):
        grad.normal_(0.5, 1, generator=generator).mul_(sizes * (1 if step < 300 else 0.1))
        ops.update(rule, batch, step=step)
    ratios = (codec.decoded(compact.state[1], Curve.SECOND_MOMENT) / exact.state[1]).sqrt()
    assert ratios.mean().item() == pytest.approx(1, abs=0.02) and ratios.std() < 0.15
    masters = compact.master.float()
    if master_bits == 24:
        masters = codec.corrected(compact.master, compact.correction)
    assert ((1 - masters).mean() / (1 - exact.master).mean()).item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"master": torch.zeros(33), "grad": torch.zeros(33)}, "aren't whole blocks"),
        ({"state": (torch.zeros(32, dtype=torch.uint8),)}, "expected 34"),
        ({"state": (torch.zeros(35, dtype=torch.uint8)[1:],)}, "odd address"),
        ({"is_stochastic": True}, "expected torch.bfloat16"),
        ({"correction": torch.zeros(32, dtype=torch.int8)}, "must be stochastic"),
        ({}, "Adagrad has no kernel"),
    ],
)
def test_what_a_compact_kernel_assumes_is_checked(change, message):
    span = ops.Span(torch.zeros(32), torch.zeros(32), (torch.zeros(34, dtype=torch.uint8),))
    with pytest.raises((TypeError, ValueError), match=message):
        ops.update(ops.Adagrad(), ops.Batch([span._replace(**change)]), step=1)
