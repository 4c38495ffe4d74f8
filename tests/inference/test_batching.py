"""Prompts of mixed lengths in one batch, against each prompt alone in plain transformers."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import mylib
from mylib import ConfigError, MylibError
from mylib.inference import ragged
from mylib.inference.v2 import RaggedInferenceEngineConfig, build_hf_engine
from mylib.inference.v2.ragged import AllocationMode, DSStateManagerConfig, MemoryConfig
from mylib.inference.v2.scheduling_utils import SchedulingError, SchedulingResult
from tests.devices import DEVICE
from tests.inference.models import GREEDY, each_alone, needs_paged_cache, prompts_of, tiny

PROMPTS = prompts_of(5, 70, 1, 30, 33, 6)
# Prompts are cut across passes, and wait both for a place in the batch and for blocks.
TIGHT = {
    "max_ragged_batch_size": 24,
    "max_ragged_sequence_count": 3,
    "memory_config": {"mode": "allocate", "size": 4},
}


@needs_paged_cache
@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral", "gpt2"])
def test_each_prompt_gets_its_own_greedy_output(kind):
    expected = each_alone(tiny(kind), PROMPTS)
    assert len({tuple(each) for each in expected}) == len(PROMPTS)
    for limits in ({}, {"max_ragged_batch_size": 40}, TIGHT):
        engine = mylib.init_inference(tiny(kind), state_manager=limits)
        assert engine.generate_batch(PROMPTS, **GREEDY) == expected
    assert each_alone(engine, PROMPTS[:1]) == expected[:1]  # The model is as it was.


@needs_paged_cache
@pytest.mark.cpu
def test_experts_take_grouped_products_and_no_token_is_padding(monkeypatch):
    rows, grouped_mm = [], torch.nn.functional.grouped_mm

    def counted(tokens, *args, **kwargs):
        rows.append(len(tokens))
        return grouped_mm(tokens, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", counted)
    mylib.init_inference(tiny("mixtral")).generate_batch(PROMPTS, 1)
    assert rows[-4:] == [2 * sum(map(len, PROMPTS))] * 4  # Two experts a token, in two layers.


@needs_paged_cache
def test_the_options_of_generate_are_followed():
    model = tiny()
    ends = [output[2] for output in each_alone(model, PROMPTS[:3])]
    engine = mylib.init_inference(model)
    for options in ({"eos_token_id": ends}, {"eos_token_id": ends, "min_new_tokens": 4}):
        expected = each_alone(model, PROMPTS, **options)
        assert engine.generate_batch(PROMPTS, **GREEDY | options) == expected
    model.generation_config.repetition_penalty = 3.0
    expected, counts = each_alone(model, PROMPTS), [6, 1, 3, 2, 5, 4]
    assert engine.generate_batch(list(map(torch.tensor, PROMPTS)), counts) == [
        output[:count] for output, count in zip(expected, counts, strict=True)
    ]
    assert engine.generate_batch([]) == []


@needs_paged_cache
def test_samples_follow_the_models_distribution():
    engine = mylib.init_inference(tiny())
    best = engine(torch.tensor(PROMPTS[:1])).logits[0, -1].cpu().topk(3)
    torch.manual_seed(0)
    samples = engine.generate_batch(PROMPTS[:1] * 500, 1, do_sample=True, top_k=3, temperature=0.5)
    shares = (torch.tensor(samples) == best.indices).float().mean(0)
    torch.testing.assert_close(shares, (best.values / 0.5).softmax(0), atol=0.07, rtol=0)


@needs_paged_cache
def test_text_gives_text_by_the_tokenizer_beside_the_weights(tmp_path):
    tiny().save_pretrained(tmp_path)
    with pytest.raises(MylibError, match="came with no tokenizer"):
        mylib.init_inference(tmp_path).generate_batch(["5 6"])
    words = Tokenizer(models.WordLevel({str(token): token for token in range(96)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    first, second = each_alone(tiny(), [[5, 6], [7]])
    outputs = mylib.init_inference(tmp_path).generate_batch(["5 6", [7]], **GREEDY)
    assert outputs == [" ".join(map(str, first)), second]


@needs_paged_cache
@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("text", {}, "takes a list of prompts"),
        ([[3], []], {}, r"Prompt 1 should be a flat list .* is \[\]"),
        ([torch.ones(1, 2, dtype=torch.long)], {}, r"torch.int64 of shape \(1, 2\)"),
        ([torch.ones(2)], {}, r"torch.float32 of shape \(2,\)"),
        ([[3, 96]], {}, "Prompt 0 has the token 96, but the model's ids are 0 to 95"),
        ([[3]], {"max_new_tokens": [1, 2]}, "one for each of the 1 prompts"),
        ([[3]], {"max_new_tokens": 300}, "allows 256"),
        ([[3]], {"max_new_tokens": 200}, "take 7 blocks of cache, but there is room for 4"),
        ([[3]], {"num_beams": 2, "temprature": 1}, "no option temprature or num_beams"),
    ],
)
def test_a_wrong_prompt_or_option_is_named(prompts, options, message):
    with pytest.raises(MylibError, match=message):
        mylib.init_inference(tiny(), state_manager=TIGHT).generate_batch(prompts, **options)


@needs_paged_cache
def test_a_model_that_the_paged_cache_cannot_hold_is_named():
    engine = mylib.init_inference(tiny("bloom"))
    with pytest.raises(MylibError, match="BloomForCausalLM can't take batches of mixed lengths"):
        engine.generate_batch(PROMPTS)


def test_too_old_a_transformers_is_named(monkeypatch):
    versions = {"transformers": "4.50.0", "torch": "2.4.1"}
    monkeypatch.setattr(ragged, "metadata", SimpleNamespace(version=versions.get))
    with pytest.raises(MylibError, match=r"transformers 5\.\d+ or newer \(this is 4\.50\.0\)"):
        mylib.init_inference(tiny()).generate_batch(PROMPTS)


@needs_paged_cache
def test_put_gives_each_sequences_next_logits_from_a_cache_that_grows_with_them(tmp_path):
    plain = tiny("gemma2")
    plain.save_pretrained(tmp_path)
    engine = build_hf_engine(str(tmp_path), RaggedInferenceEngineConfig(tp={"tp_size": 1}))
    seen, sizes, free = {7: [], 3: [], 5: []}, [engine.cache_bytes], int(engine.free_blocks)
    for lengths in ({7: 9}, {3: 40, 7: 1}, {7: 30, 5: 2, 3: 1}, {5: 1, 3: 1, 7: 1}):
        batch = dict(zip(lengths, prompts_of(*lengths.values()), strict=True))
        logits = engine.put(batch, map(torch.tensor, batch.values()))
        for uid, row in zip(batch, logits, strict=True):
            seen[uid] += batch[uid]
            expected = plain.to(DEVICE)(torch.tensor([seen[uid]], device=DEVICE)).logits[0, -1]
            torch.testing.assert_close(row, expected, atol=1e-4, rtol=0)
        sizes.append(engine.cache_bytes)
    block = 32 * 2 * 2 * 32 * 4  # Tokens, layers, a key and a value, their width, and fp32.
    assert sizes == [blocks * block for blocks in (0, 1, 3, 6, 6)]
    engine.flush(7)
    assert int(engine.free_blocks) == free - 3


@needs_paged_cache
def test_the_ragged_engine_names_the_limit_that_a_batch_exceeds():
    limits = DSStateManagerConfig(
        max_tracked_sequences=2,
        max_ragged_batch_size=40,
        max_ragged_sequence_count=2,
        max_context=100,
        memory_config=MemoryConfig(mode=AllocationMode.ALLOCATE, size=3),
    )
    engine = build_hf_engine(tiny(), RaggedInferenceEngineConfig(state_manager=limits))
    engine.put([0], [[3] * 30])
    for uids, lengths, result in [
        ([0, 1], [8, 32], SchedulingResult.Success),
        ([1, 2], [1, 1], SchedulingResult.EngineSequenceLimitExceeded),
        ([0, 1, 2], [1, 1, 1], SchedulingResult.BatchSequenceLimitExceeded),
        ([0], [41], SchedulingResult.BatchTokenLimitExceeded),
        ([0, 1], [3, 33], SchedulingResult.KVCacheLimitExceeded),
        ([0], [71], SchedulingResult.SequenceTokenLimitExceeded),
    ]:
        assert engine.can_schedule(uids, lengths) is result
    assert engine.get_remaining_block_capacity(0) == 2
    assert [engine.query(0, 50, 1), engine.query(1, 50, 9)] == [(34, 1), (50, 2)]
    with pytest.raises(SchedulingError, match=r"state_manager\.max_ragged_batch_size"):
        engine.put([0], [[3] * 41])
    with pytest.raises(MylibError, match=r"different uids .* \[0, 0\]"):
        engine.put([0, 0], [[3], [3]])
    with pytest.raises(ConfigError, match="quantization: mylib has no FP6"):
        RaggedInferenceEngineConfig(quantization={"quantization_mode": "wf6af16"})


@needs_paged_cache
def test_lengths_may_be_tensors_and_a_max_length_is_never_ignored():
    engine, prompt = mylib.init_inference(tiny()), torch.tensor(PROMPTS[0])
    answers = engine.generate_batch([list(prompt)], torch.tensor([6]))
    assert answers == each_alone(tiny(), PROMPTS[:1])
    with pytest.raises(MylibError, match="no option max_length"):
        engine.generate_batch(
            [prompt], generation_config=transformers.GenerationConfig(max_length=9)
        )
