"""Sharded loading against transformers' own."""

import copy
import json

import pytest
import torch

from tests.hf.scripts import (
    assert_close,
    assert_equal,
    llama,
    on_ranks,
    t5,
    trainer_for,
    weights_of,
    with_lora,
    zero,
)

SMALL = {"vocab_size": 61, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def bert():
    import transformers

    return transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=48, **SMALL))


def mixtral():
    """transformers 5 merges each layer's experts while it loads them."""
    import transformers

    config = transformers.MixtralConfig(intermediate_size=48, num_key_value_heads=2, **SMALL)
    return transformers.MixtralForCausalLM(config)


def resnet():
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2])
    model = transformers.ResNetForImageClassification(config)
    model(torch.randn(2, 3, 16, 16))  # Moves the statistics in the buffers.
    return model


def save(ranks, build, folder, **options):
    on_ranks(ranks, 1, lambda: build().save_pretrained(folder, **options))


def bytes_read():
    from mylib.hf.weight_files import Stored

    class Counter:
        total = 0

    def read(stored, start, stop):
        Counter.total += (stop - start) * stored.dtype.itemsize
        return original(stored, start, stop)

    original, patch = Stored.read, pytest.MonkeyPatch()
    patch.setattr(Stored, "read", read)
    return Counter, patch


@pytest.mark.parametrize("build", [llama, t5, bert, mixtral, resnet])
def test_shards_hold_what_transformers_loads(ranks, build, tmp_path):
    def script():
        import mylib

        model = mylib.hf.from_pretrained(tmp_path, config=zero(3))
        stock = type(model).from_pretrained(tmp_path)
        engine, *_ = mylib.initialize(
            model=model, config=zero(3, train_batch_size=2, optimizer={"type": "AdamW"})
        )
        buffers = [dict(each.named_buffers()) for each in (model, stock)]
        return engine.full_state_dict(), dict(stock.state_dict()), buffers

    save(ranks, build, tmp_path, max_shard_size="20KB")
    ours, stock, buffers = on_ranks(ranks, 2, script)
    assert_equal(ours, stock)
    assert_equal(*buffers)


@pytest.mark.parametrize("lora", [False, True])
def test_a_rank_reads_only_its_share_and_trains_as_stock(ranks, lora, tmp_path):
    def script(config):
        import transformers

        from mylib import hf

        counter, patch = bytes_read()
        try:
            load = hf.from_pretrained if config else transformers.LlamaForCausalLM.from_pretrained
            model = load(tmp_path)
            model = with_lora(model) if lora else model
            trainer = trainer_for(config, model, tmp_path / "out", max_steps=2)
            before_training = counter.total
            trainer.train()
        finally:
            patch.undo()
        return weights_of(trainer), before_training, counter.total

    save(ranks, lambda: llama(hidden_size=128, intermediate_size=256), tmp_path)
    weights, before_training, total = on_ranks(ranks, 2, script, zero(3))
    assert_close(weights, on_ranks(ranks, 2, script, None)[0])
    assert before_training == 0
    assert 0.4 < total / (tmp_path / "model.safetensors").stat().st_size < 0.6


def test_a_new_head_starts_afresh_on_a_stored_body(ranks, tmp_path):
    def script():
        import transformers

        from mylib import CheckpointError, hf

        classifier = transformers.AutoModelForSequenceClassification
        with pytest.warns(UserWarning, match="classifier.weight"):
            model = hf.from_pretrained(tmp_path, model_class=classifier, num_labels=5)
        assert model.classifier.weight.shape == (5, 32)
        assert 0.01 < model.classifier.weight.std() < 0.03
        stock = transformers.BertForMaskedLM.from_pretrained(tmp_path)
        assert_equal(model.bert.encoder.state_dict(), stock.bert.encoder.state_dict())
        body = hf.from_pretrained(tmp_path, model_class=transformers.AutoModel)
        assert_equal(body.encoder.state_dict(), stock.bert.encoder.state_dict())

        model.save_pretrained(tmp_path / "five")
        with pytest.raises(CheckpointError, match="ignore_mismatched_sizes"):
            hf.from_pretrained(tmp_path / "five", num_labels=3)
        model = hf.from_pretrained(tmp_path / "five", num_labels=3, ignore_mismatched_sizes=True)
        assert model.classifier.bias.tolist() == [0, 0, 0]

    save(ranks, bert, tmp_path)
    on_ranks(ranks, 1, script)


def test_an_unread_model_works_as_any_other(ranks, tmp_path):
    def script():
        from mylib import hf

        tokens, stock = torch.tensor([[5, 6, 7]]), llama().eval()
        model = hf.from_pretrained(tmp_path)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert model.generation_config.max_new_tokens == 7
        assert_equal(copy.deepcopy(model)(tokens).logits, stock(tokens).logits)

        model = hf.from_pretrained(tmp_path)
        model.resize_token_embeddings(64, mean_resizing=False)
        assert_close(model(tokens).logits[..., :61], stock(tokens).logits)

        model = hf.from_pretrained(tmp_path, config={"bf16": {"enabled": True}})
        assert_equal(model.state_dict(), stock.bfloat16().state_dict())

    def build():
        model = llama()
        model.generation_config.max_new_tokens = 7
        return model

    save(ranks, build, tmp_path)
    on_ranks(ranks, 1, script)


def test_bad_files_and_options_are_named(ranks, tmp_path):
    def script():
        import transformers

        from mylib import MylibError, hf

        def refused(message, **options):
            with pytest.raises(MylibError, match=message):
                hf.from_pretrained(tmp_path, **options)

        refused("config.json")
        llama().save_pretrained(tmp_path)
        refused("device_map", device_map="auto")
        refused("dtype is 'bf17'", dtype="bf17")
        other = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=8)
        refused("model_class", model_class=transformers.GPT2Model, model_config=other)

        model, weights = hf.from_pretrained(tmp_path), tmp_path / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-1])
        refused("cut short")
        with pytest.raises(MylibError, match="changed"):
            model.lm_head.weight.sum()
        weights.write_text("version https://git-lfs.github.com/spec/v1")
        refused("not a whole safetensors file")
        weights.unlink()
        refused("no model.safetensors")
        index = {"weight_map": {"lm_head.weight": "part.safetensors"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        refused("part.safetensors, which is missing")

    on_ranks(ranks, 1, script)


def test_a_config_from_a_newer_transformers_loads(ranks, tmp_path):
    def script():
        from mylib import hf

        return hf.from_pretrained(tmp_path, dtype="bfloat16").dtype

    save(ranks, llama, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    assert on_ranks(ranks, 1, script) == torch.bfloat16
