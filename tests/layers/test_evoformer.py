import pytest
import torch
from torch import nn

from benchmarks import attention as benchmark
from mylib import MylibError
from mylib.ops.deepspeed4science import DS4Sci_EvoformerAttention as evoformer_attention
from tests.devices import DEVICE
from tests.engine.harness import WIDTH, Job, Stack, check_parity
from tests.layers.comparing import assert_same_both_ways, plain_attention, randn


def plain(Q, K, V, biases):
    bias = sum(each for each in biases if each is not None)
    return plain_attention(*(each.transpose(2, 3) for each in (Q, K, V)), bias).transpose(2, 3)


def make_inputs(rows=3, length=19, width=4, dtype=torch.float32):
    shapes = [(2, rows, length, 2, width)] * 3 + [(2, rows, 1, 1, length)]
    return [randn(*shape, dtype=dtype) for shape in (*shapes, (2, 1, 2, length, length))]


# A tile holds a part of a row, some rows, and the only row.
@pytest.mark.parametrize("sizes", [(2, 19, 2), (7, 17, 4), (1, 1, 8)])
@pytest.mark.parametrize("given", [(), (0,), (None, 1), (0, 1)])
def test_it_matches_plain_torch(small_tiles, sizes, given):
    *qkv, mask, pair = make_inputs(*sizes)
    biases = [None if index is None else (mask, pair)[index] for index in given]
    found = evoformer_attention(*qkv, biases)
    assert found.is_contiguous() and len(biases) == len(given)
    trained = [*qkv, *(each for each in biases if each is not None)]
    assert_same_both_ways(found, plain(*qkv, biases), trained)


def test_a_row_that_is_all_padding_has_plain_torchs_gradients():
    *qkv, mask, pair = make_inputs()
    biases = [torch.zeros_like(mask), pair.detach()]
    biases[0][:, 1] = biases[0][..., -3:] = -1e9
    assert_same_both_ways(evoformer_attention(*qkv, biases), plain(*qkv, biases), qkv)


@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits(small_tiles, autocast):
    inputs = make_inputs(dtype=torch.float32 if autocast else torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        found = evoformer_attention(*inputs[:3], inputs[3:])
    wide = [each.float() for each in inputs]
    assert found.dtype is torch.bfloat16
    assert_same_both_ways(found, plain(*wide[:3], wide[3:]), inputs, tolerance=0.06)


def test_memory_grows_as_the_inputs_do():
    def peak_over_inputs(length):
        inputs, ways, _ = benchmark.evoformer_case(32, length, device=DEVICE)
        return benchmark.peak_bytes(ways["mylib"], inputs) / sum(each.nbytes for each in inputs)

    # At the longer length, one copy of the scores would be 1.8 times the inputs.
    assert peak_over_inputs(192) <= 1.05 * peak_over_inputs(48) < 3.5


def test_wrong_inputs_are_named():
    Q, K, V, mask, pair = make_inputs()
    for arguments, said in [
        (
            (Q[0], K, V, []),
            r"Q of the shape \[batch, rows, length, heads, width\], and got \[3, 19",
        ),
        ((Q, K[:, :, 1:], V, []), r"K of the shape \[batch=2, rows=3, length=19, "),
        ((Q, K, V.double(), []), "V in torch.float64 and Q in torch.float32"),
        ((Q, K, V, [pair, mask]), r"the mask, of the shape .* got \[2, 1, 2, 19, 19\]"),
        ((Q, K, V, [mask > 0]), "the mask, in a floating-point dtype, not torch.bool"),
        ((Q, K, V, mask), "a list of at most two"),
    ]:
        with pytest.raises(MylibError, match=said):
            evoformer_attention(*arguments)


class RowAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.mask = nn.Parameter(torch.randn(1, 2, 1, 1, 2))
        self.pair = nn.Parameter(torch.randn(1, 1, 2, 2, 2))

    def forward(self, x):
        qkv = self.project(x).view(1, 2, 2, 3, 2, -1).unbind(3)
        return x + evoformer_attention(*qkv, [self.mask, self.pair]).view(x.shape)


def test_biases_that_are_parameters_train_in_stage_3(ranks):
    job = Job(lambda: Stack(RowAttention), zero={"stage3_param_persistence_threshold": 0})
    check_parity(ranks, job, stages=[3], tolerance=1e-5)
