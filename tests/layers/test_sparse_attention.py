import copy
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from benchmarks import attention as benchmark
from mylib import MylibError
from mylib.ops import sparse_attention as sparse
from mylib.ops.sparse_attention import SparseAttentionUtils as Utils
from mylib.ops.sparse_attention import SparseSelfAttention
from tests.devices import DEVICE
from tests.engine.harness import WIDTH, Job, Stack, assert_same
from tests.layers.comparing import assert_same_both_ways, plain_attention, randn

HEADS, BLOCK, LENGTH = 2, 16, 128
# With the last head's rows as DeepSpeed 0.16.9 makes them for 8 blocks, after `random.seed(0)`.
LAYOUTS = [
    ("Dense", {}, "11111111 11111111 11111111 11111111 11111111 11111111 11111111 11111111"),
    (
        "Fixed",
        {"num_local_blocks": 3, "attention": "unidirectional"},
        "10000000 11000000 11100000 00110000 00111000 00111100 00100110 00100111",
    ),
    (
        "Fixed",
        {
            "different_layout_per_head": True,
            "horizontal_global_attention": True,
            "num_different_global_patterns": 2,
        },
        "11110010 11110010 11111111 11110010 00101111 00101111 11111111 00101111",
    ),
    (
        "Variable",
        {"num_random_blocks": 1, "local_window_blocks": [1, 3], "global_block_indices": [5]},
        "10000110 01110110 11110100 01111100 00001111 00001110 00001110 00000101",
    ),
    (
        "BigBird",
        {"different_layout_per_head": True},
        "11111111 11110000 11110000 10111000 10111100 11001110 10001111 10100011",
    ),
    (
        "BSLongformer",
        {
            "global_block_indices": [1],
            "global_block_end_indices": [3],
            "attention": "unidirectional",
        },
        "10000000 11000000 11100000 01110000 01111000 01101100 01100110 01100011",
    ),
    (
        "LocalSlidingWindow",
        {"num_sliding_window_blocks": 5},
        "10000000 11000000 11100000 01110000 00111000 00011100 00001110 00000111",
    ),
]


def make_config(name, options):
    return getattr(sparse, f"{name}SparsityConfig")(HEADS, BLOCK, **options)


def as_bias(kept):
    return torch.zeros(kept.shape, device=kept.device).masked_fill(~kept, -torch.inf)


def layout_bias(layer, length):
    block = layer.sparsity_config.block
    return as_bias(layer.get_layout(length).repeat_interleave(block, 1).repeat_interleave(block, 2))


def make_inputs(length=LENGTH, **options):
    return [randn(2, length, HEADS, 8, **options).transpose(1, 2) for _ in range(3)]


def window(**options):
    config = sparse.LocalSlidingWindowSparsityConfig(HEADS, BLOCK)
    return SparseSelfAttention(config, max_seq_length=LENGTH, **options).to(DEVICE)


@pytest.mark.parametrize(("name", "options", "rows"), LAYOUTS)
def test_layouts_are_deepspeeds(name, options, rows):
    layout = make_config(name, options).make_layout(LENGTH)
    assert layout.shape == (HEADS, 8, 8) and layout.dtype is torch.int64
    assert ["".join(map(str, row)) for row in layout[-1].tolist()] == rows.split()


@pytest.mark.parametrize(("name", "options"), [case[:2] for case in LAYOUTS])
def test_it_matches_masked_dense_attention(small_tiles, name, options):
    layer = SparseSelfAttention(make_config(name, options), max_seq_length=320).to(DEVICE)
    for length in (320, 112, 96):  # Bands of four blocks, of one and of two.
        inputs = make_inputs(length)
        expected = plain_attention(*inputs, layout_bias(layer, length))
        assert_same_both_ways(layer(*inputs), expected, inputs)


@pytest.mark.parametrize("mode", ["add", "mul"])
@pytest.mark.parametrize("shared", [(2, HEADS), (1, HEADS), ()])
def test_masks_and_relative_positions(small_tiles, mode, shared):
    layer, inputs = window(key_padding_mask_mode=mode, attn_mask_mode=mode), make_inputs()
    rpe, causal = randn(*shared, LENGTH, LENGTH), torch.ones(LENGTH, LENGTH, device=DEVICE).tril()
    padding = torch.ones(2, LENGTH, dtype=torch.long, device=DEVICE)
    padding[1, -5:] = 0
    added = [as_bias(padding > 0), as_bias(causal > 0)]
    bias = layout_bias(layer, LENGTH) + rpe + added[0][:, None, None] + added[1]
    found = layer(*inputs, rpe, *(added if mode == "add" else (padding, causal)))
    assert_same_both_ways(found, plain_attention(*inputs, bias), [*inputs, rpe])


def test_a_query_with_no_key_left_gets_zeros_and_spreads_no_nan():
    layer, inputs = window(), make_inputs()
    is_real = (torch.arange(LENGTH, device=DEVICE) < 32).expand(2, -1)
    found = layer(*inputs, key_padding_mask=is_real)
    assert not found[:, :, 48:].any()
    assert all(
        grad.isfinite().all()
        for grad in torch.autograd.grad(found.sum(), inputs, retain_graph=True)
    )
    expected = plain_attention(*(each[:, :, :32] for each in inputs), layout_bias(layer, 32))
    assert_same_both_ways(found[:, :, :32], expected, inputs)


def test_16_bits():
    layer, inputs = window(), make_inputs(dtype=torch.bfloat16)
    expected = plain_attention(*(each.float() for each in inputs), layout_bias(layer, LENGTH))
    assert_same_both_ways(layer(*inputs), expected, inputs, tolerance=0.05)


def test_a_loaded_layout_replaces_the_one_in_use():
    layer, inputs = window(), make_inputs()
    with torch.inference_mode():
        layer(*inputs)
    layer.load_state_dict({"master_layout": torch.ones(HEADS, 8, 8, dtype=torch.int64)})
    assert_same_both_ways(layer(*inputs), plain_attention(*inputs, 0), inputs)


def test_memory_grows_as_the_inputs_do():
    def peak_over_inputs(length):
        config = benchmark.PATTERNS["window"]
        inputs, ways, _ = benchmark.sparse_case(config, length, device=DEVICE)
        return benchmark.peak_bytes(ways["mylib"], inputs) / sum(each.nbytes for each in inputs)

    # At the longer length, one copy of the dense scores would be 10 times the inputs.
    assert peak_over_inputs(2048) <= 1.05 * peak_over_inputs(512) < 5


def test_wrong_inputs_are_named():
    layer, (query, key, value) = window(), make_inputs()
    ones = torch.ones(2, LENGTH, dtype=torch.long, device=DEVICE)
    for use, said in [
        (lambda: layer(query[:, :1], key, value), r"query of the shape \[batch, heads=2, "),
        (lambda: layer(query, key, value.half()), "value in torch.float16 and query in"),
        (lambda: layer(*make_inputs(20)), "multiple of its block, 16, and got 20"),
        (lambda: layer(*make_inputs(144)), "at most 128. Give it max_seq_length=144"),
        (lambda: layer(query, key, value, key_padding_mask=ones), r"can't be torch.int64.*bool"),
        (lambda: layer(query, key, value, attn_mask=ones), "attn_mask of .*queries=1 or 128"),
        (lambda: window(attn_mask_mode="or"), "attn_mask_mode to be 'add' or 'mul'"),
        (lambda: make_config("Fixed", {"num_global_blocks": 3}), "a multiple of num_global"),
        (lambda: make_config("Fixed", {"num_different_global_patterns": 2}), "per_head=True"),
        (lambda: make_config("BigBird", {"attention": "causal"}), "attention to be 'bidi"),
        (lambda: make_config("Variable", {"local_window_blocks": [0]}), "local_window_blocks"),
        (lambda: make_config("BSLongformer", {"global_block_end_indices": [0]}), "one larger"),
        (lambda: SparseSelfAttention(sparse.SparsityConfig(2)), "has no pattern"),
    ]:
        with pytest.raises(MylibError, match=said):
            use()


class SparseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        config = sparse.BigBirdSparsityConfig(2, 1, True, 1, 1, num_global_blocks=0)
        sizes = SimpleNamespace(hidden_size=WIDTH, num_attention_heads=2)
        self.attention = sparse.BertSparseSelfAttention(sizes)
        self.attention.sparse_self_attention = SparseSelfAttention(config, max_seq_length=4)

    def forward(self, x):
        return x + self.attention(x[None], None)[0]


def test_stage_3_trains_with_the_random_blocks_of_rank_0(ranks):
    job = Job(lambda: Stack(SparseBlock), zero={"stage3_param_persistence_threshold": 0})

    def run():
        from mylib.comm import get_rank, init_distributed

        init_distributed()
        random.seed(get_rank())
        model = job.build()
        model(torch.ones(4, WIDTH))  # Each rank has used its own layout.
        return job.advance(job.start(3, model)).full_state_dict()

    found = ranks(2, run)[0]
    random.seed(0)
    assert_same(found, job.reference(2), 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Bert", "Roberta"])
def test_a_pretrained_model_gets_longer_and_sparse(kind):
    transformers = pytest.importorskip("transformers")
    reserved = 2 if kind == "Roberta" else 0
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=30,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        max_position_embeddings=16 + reserved,
        initializer_range=0.5,
    )
    dense = getattr(transformers, f"{kind}ForMaskedLM")(config).to(DEVICE).eval()
    learned = dense.base_model.embeddings.position_embeddings.weight[reserved:]
    Utils.extend_position_embedding(dense, 48)
    table = dense.base_model.embeddings.position_embeddings.weight
    assert table[reserved:].equal(learned.repeat(3, 1))

    text = torch.randint(2, 30, (2, 41)).to(DEVICE)
    added, padded, mask, *_ = Utils.pad_to_block_size(BLOCK, text, None, None, None, None, 1, None)
    assert (added, padded.shape, mask.sum()) == (7, (2, 48), 82)

    def logits_with(sparsity):
        model = copy.deepcopy(dense)
        Utils.replace_model_self_attention_with_sparse_self_attention(model, 48, sparsity)
        return Utils.unpad_sequence_output(added, model(padded, attention_mask=mask).logits)

    expected = dense(text).logits
    torch.testing.assert_close(logits_with(sparse.DenseSparsityConfig(HEADS)), expected)
    alone = logits_with(sparse.LocalSlidingWindowSparsityConfig(HEADS, BLOCK, 1))
    torch.testing.assert_close(alone[:, :BLOCK], dense(text[:, :BLOCK]).logits)


@pytest.mark.parametrize("queries", [1, 21])
def test_padding_stays_hidden_in_a_mask_that_is_added_to_the_scores(queries):
    attention = SparseSelfAttention(sparse.DenseSparsityConfig(HEADS))
    ids, mask = torch.ones(2, 21, dtype=torch.long), torch.zeros(2, 1, queries, 21, device=DEVICE)
    mask[1, ..., 15:] = -1e4
    padded = Utils.pad_to_block_size(BLOCK, ids, mask, None, None, None, 0, None)[2]
    x = torch.randn(2, HEADS, 32, 4, device=DEVICE)
    real = x[:, :, :21]
    expected = nn.functional.scaled_dot_product_attention(real, real, real, mask)
    torch.testing.assert_close(attention(x, x, x, key_padding_mask=padded)[:, :, :21], expected)
    with pytest.raises(MylibError, match=r'negative values.*attn_mask_mode="add"'):
        attention(x, x, x, attn_mask=padded)
