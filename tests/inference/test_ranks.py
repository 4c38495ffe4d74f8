"""Tensor parallelism and stage 3, on real ranks."""

import pytest
import torch

import mylib
from mylib import ConfigError, MylibError
from mylib.comm import get_rank
from tests.devices import DEVICE
from tests.inference.models import (
    GREEDY,
    HAS_PAGED_CACHE,
    TOKENS,
    bytes_of,
    each_alone,
    greedy,
    prompts_of,
    tiny,
)

PROMPTS = prompts_of(5, 40, 12)


@pytest.mark.parametrize(
    "kind",
    ["llama", "mixtral", *(pytest.param(k, marks=pytest.mark.thorough) for k in ("qwen2", "phi3"))],
)
def test_two_ranks_split_a_model_by_its_plan(ranks, tmp_path, kind):
    def run():
        # Rank 1's own weights must not count.
        source = tiny(kind, seed=get_rank()) if kind in ("llama", "phi3") else tmp_path
        engine = mylib.init_inference(source, tensor_parallel={"tp_size": 2})
        batched = engine.generate_batch(PROMPTS, **GREEDY) if HAS_PAGED_CACHE else None
        return engine(TOKENS).logits, greedy(engine), batched, bytes_of(engine)

    plain = tiny(kind)
    plain.save_pretrained(tmp_path)
    for logits, tokens, batched, size in ranks(2, run):
        torch.testing.assert_close(logits, tiny(kind)(TOKENS).logits, atol=1e-4, rtol=0)
        assert tokens == greedy(plain) and size < 0.6 * bytes_of(plain)
        assert batched is None or batched == each_alone(plain, PROMPTS)


def test_split_ranks_sample_alike_take_int8_and_refuse_different_inputs(ranks):
    def run():
        sizes = {"intermediate_size": 128}  # So that the halves have the whole's blocks.
        whole = mylib.init_inference(tiny(**sizes), dtype="int8")
        engine = mylib.init_inference(tiny(**sizes), dtype="int8", mp_size=2)
        torch.testing.assert_close(engine(TOKENS).logits, whole(TOKENS).logits, atol=1e-4, rtol=0)
        assert bytes_of(engine) < 0.6 * bytes_of(whole)
        with pytest.raises(MylibError, match="were given different inputs"):
            greedy(engine, TOKENS + get_rank())
        torch.manual_seed(get_rank())
        return [greedy(engine.module, do_sample=True) for _ in range(2)]

    first, second = ranks(2, run)
    assert first == second and first[0] != first[1]


def test_a_model_that_cannot_be_split_is_named(ranks):
    def run():
        with pytest.raises(ConfigError, match="doesn't divide the 1 num_key_value_heads"):
            mylib.init_inference(tiny(num_key_value_heads=1), mp_size=2)
        with pytest.raises(ConfigError, match="GPT2LMHeadModel has no plan"):
            mylib.init_inference(tiny("gpt2"), mp_size=2)

    ranks(2, run)


@pytest.mark.parametrize("device", ["none", "cpu", "nvme"])
def test_in_stage_3_each_rank_generates_from_its_own_prompts(ranks, tmp_path, device):
    def run():
        offload = {"device": device, "nvme_path": str(tmp_path)}
        engine = mylib.init_inference(tmp_path, zero={"stage": 3, "offload_param": offload})
        assert engine.device.type == DEVICE
        ours = [PROMPTS, []][get_rank()]
        batched = engine.generate_batch(ours, **GREEDY) if HAS_PAGED_CACHE else None
        return greedy(engine, TOKENS[get_rank()][None]), batched

    plain = tiny()
    plain.save_pretrained(tmp_path)
    outputs, batched = zip(*ranks(2, run), strict=True)
    assert list(outputs) == [greedy(plain, tokens[None]) for tokens in TOKENS]
    assert not HAS_PAGED_CACHE or batched == (each_alone(plain, PROMPTS), [])


def test_stage_3_keeps_its_shards_in_int8(ranks):
    def run():
        engine = mylib.init_inference(tiny(intermediate_size=512), dtype="int8", zero={"stage": 3})
        shards = [each.ds_tensor for each in engine.module.model.layers.parameters()]
        return engine(TOKENS).logits, sum(each.nbytes for each in shards)

    plain = tiny(intermediate_size=512)
    expected = plain(TOKENS).logits
    for logits, size in ranks(2, run):
        assert (logits - expected).norm() < 0.1 * expected.norm()
        assert size < 0.2 * bytes_of(plain.model.layers)
