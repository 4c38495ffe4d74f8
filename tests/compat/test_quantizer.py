"""The `quantizer` op: its formats, and how far it may move a value."""

import pytest
import torch

import mylib
from mylib.errors import MylibError
from mylib.ops import codec
from mylib.ops.op_builder import QuantizerBuilder
from mylib.ops.quantizer import ds_quantizer
from tests.devices import DEVICE

op = QuantizerBuilder().load()


def values(*shape):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) + 1).to(DEVICE)


@pytest.mark.parametrize("kind", [op.Symmetric, op.Asymmetric])
@pytest.mark.parametrize(("bits", "groups"), [(8, 3), (8, 12), (4, 3), (4, 12)])
def test_a_round_trip_moves_a_value_by_a_step_at_most(kind, bits, groups):
    x = values(6, 64).half()
    codes, params = op.quantize(x, groups, bits, kind)
    assert (codes.dtype, codes.shape) == (torch.int8, (6, 8 * bits))
    assert (params.dtype, params.shape) == (torch.float32, (groups, 1 + kind))
    back = op.dequantize_fp32(codes, params, groups, bits, kind)
    steps = (back - x).abs().view(groups, -1) / params[:, :1]
    assert steps.max() <= 1.001
    assert steps.mean() < 0.3
    assert params[:, 0].max() <= 2.04 * x.abs().max() / 2**bits
    assert torch.equal(op.dequantize(codes, params, groups, bits, kind), back.half())


def test_groups_of_32_are_the_codecs_blocks():
    x = values(128)
    back = op.dequantize_fp32(*op.quantize(x, 4, 8, op.Symmetric), 4, 8, op.Symmetric)
    linear = codec.Curve.LINEAR
    assert torch.equal(back, codec.decoded(codec.encoded(x, linear), linear))


def test_the_first_of_two_4_bit_codes_is_the_high_half_of_its_byte():
    codes, scales = op.quantize(torch.tensor([1.0, -8, -2, 3]), 1, 4, op.Symmetric)
    assert (codes.view(torch.uint8).tolist(), scales.tolist()) == ([0x18, 0xE3], [[1]])


@pytest.mark.parametrize("kind", [op.Symmetric, op.Asymmetric])
@pytest.mark.parametrize("length", [8, 32])
def test_zeros_stay_and_an_overflow_stays_visible(kind, length):
    x = torch.zeros(3, length, device=DEVICE)
    x[1, 0], x[2, 0] = torch.inf, torch.nan
    back = op.dequantize_fp32(*op.quantize(x, 3, 8, kind), 3, 8, kind)
    assert not back[0].any()
    assert not back[1:, 0].isfinite().any()


def test_swizzling_orders_the_parts_by_stage_then_device_then_node():
    x = torch.arange(1.0, 13).repeat_interleave(8)  # 2 nodes of 3 devices, in 2 stages.
    codes, params = op.swizzle_quant(x, 12, 8, op.Asymmetric, 2, 2, 3)
    assert codes.shape == (96,)
    assert params[:, 1].tolist() == [1, 7, 3, 9, 5, 11, 2, 8, 4, 10, 6, 12]


@pytest.mark.parametrize("bits", [4, 8])
def test_a_reduction_is_the_quantized_sum(bits):
    sent = op.quantize(values(4 * 48), 8, bits, op.Symmetric)
    total = op.dequantize_fp32(*sent, 8, bits, op.Symmetric).view(4, 48).sum(0)
    found = op.quantized_reduction(*sent, 8, 3, bits, op.Symmetric, 4)
    torch.testing.assert_close(found, op.quantize(total, 3, bits, op.Symmetric), atol=0, rtol=0)


def test_ds_quantizer_rounds_in_place_and_with_sr_has_no_bias():
    x = values(4, 100)
    assert ds_quantizer(x, groups=4, bit_num=3, asym=True) is x
    assert all(4 < len(row.unique()) <= 8 for row in x)
    x = torch.full((20_000,), 0.3)
    x[0] = -8
    torch.manual_seed(0)
    assert ds_quantizer(x, bit_num=4, sr=True)[1:].mean() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize(
    ("shape", "groups", "bits", "message"),
    [((10,), 3, 8, "3 equal groups"), ((8,), 1, 6, "4 or 8 bits"), ((2, 3), 1, 4, "even last")],
)
def test_bad_arguments_are_named(shape, groups, bits, message):
    with pytest.raises(MylibError, match=message):
        op.quantize(torch.ones(shape), groups, bits, op.Symmetric)


def test_the_other_builders_still_say_what_is_missing():
    with pytest.raises(MylibError, match="op builders"):
        mylib.ops.op_builder.CCLCommBuilder()
