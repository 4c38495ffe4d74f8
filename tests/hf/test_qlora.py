"""QLoRA against plain torch with bitsandbytes. The packed weights must not change by a bit."""

from unittest import mock

import pytest
import torch
from torch import nn

import mylib
from mylib.activations import tiled_mlp
from mylib.zero import registry
from tests.activations.models import tiny_tiles
from tests.devices import DEVICE, is_simulated
from tests.engine.harness import Job, Stack, error_of, inputs
from tests.engine.test_placement import offloaded
from tests.hf.scripts import (
    assert_close,
    assert_equal,
    llama,
    on_ranks,
    trainer_for,
    weights_of,
    with_lora,
    zero,
)
from tests.hf.test_pretrained import bytes_read, save

# As fp32 and as bf16: a signalling NaN, a NaN with a payload, and a negative zero.
ODD_BYTES = [0x81, 0x7F, 0x81, 0x7F, 0xA5, 0xFF, 0xC3, 0xFF, 0, 0, 0, 0x80]


@pytest.fixture(autouse=True, scope="module")
def uncompiled(ranks):
    """On the simulated GPU bitsandbytes would compile its fallbacks, unless it is imported so."""
    with pytest.MonkeyPatch.context() as patch:
        if is_simulated():
            patch.setenv("TORCHDYNAMO_DISABLE", "1")
            ranks.close()
        yield


class Adapted(nn.Module):
    def __init__(self, storage, nested, compute):
        import bitsandbytes as bnb

        super().__init__()
        options = {"compress_statistics": nested, "quant_type": "nf4", "quant_storage": storage}
        self.up = bnb.nn.Linear4bit(8, 88, compute_dtype=compute, **options).to("cpu")
        self.down = bnb.nn.Linear4bit(88, 8, bias=False, compute_dtype=compute, **options).to("cpu")
        self.up.weight.data.view(torch.uint8).view(-1)[:12] = torch.tensor(ODD_BYTES)
        self.requires_grad_(False)
        self.adapter = nn.Linear(8, 88)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x) + self.adapter(x)))


def job_for(storage, nested=False, compute=torch.float32, **changes):
    return Job(lambda: Stack(lambda: Adapted(storage, nested, compute)), **changes)


def split(weights):
    """The bytes of the codes and scales, and the rest."""
    fixed = {k for k in weights if ".up.weight" in k or ".down.weight" in k}
    as_bytes = {k: weights[k].cpu().reshape(-1).view(torch.uint8) for k in fixed}
    return as_bytes, {k: v.float() for k, v in weights.items() if k not in fixed}


def assert_trained_alike(found, expected):
    assert_equal(split(found)[0], split(expected)[0])
    assert_close(split(found)[1], split(expected)[1])


@pytest.mark.parametrize(
    ("storage", "nested"), [(torch.uint8, True), (torch.bfloat16, False), (torch.float32, True)]
)
def test_every_stage_and_place_trains_as_plain_torch(ranks, tmp_path, storage, nested):
    job = job_for(storage, nested)

    def run():
        found = [job.train(stage) for stage in range(4)]
        found += [offloaded(job, tmp_path, place, place).train(3) for place in ("cpu", "nvme")]
        return found, job.reference(2)

    found, expected = ranks(2, run)[0]
    for weights in found:
        assert_trained_alike(weights, expected)


def test_4_bit_blocks_are_recomputed_offloaded_and_tiled(ranks):
    def loss(model, rank, micro):
        return model(torch.cat([inputs(rank, micro + 9 * i) for i in range(5)])).square().mean()

    switches = dict.fromkeys(["recompute", "offload", "tiled_mlp"], True)
    job = job_for(torch.uint8, loss=loss, config={"activations": switches})

    def run():
        with tiny_tiles(), mock.patch.object(tiled_mlp, "tiled", wraps=tiled_mlp.tiled) as tiled:
            weights = job.train(3)
        assert tiled.called
        return weights, job.reference(2)

    assert_trained_alike(*ranks(2, run)[0])


@pytest.mark.parametrize(
    ("storage", "precision"), [(torch.float32, "bf16"), (torch.bfloat16, "fp16")]
)
def test_mixed_precision_casts_no_codes_and_the_bias_is_as_its_layer_wants(
    ranks, storage, precision
):
    job = job_for(storage, config={precision: {"enabled": True}})

    def run():
        return [job.train(stage) for stage in (2, 3)], job.build().state_dict()

    found, first = ranks(2, run)[0]
    for weights in found:
        assert_equal(split(weights)[0], split(first)[0])
        assert_equal(weights["blocks.0.up.bias"], first["blocks.0.up.bias"])


def test_stage_3_frees_the_codes_while_graphs_live_and_after_inference(ranks):
    job = job_for(torch.uint8, compute=torch.bfloat16)

    def run():
        engine = job.start(3)
        state = registry.owner_of(next(engine.parameters()))
        blocks = [each for each in state.buckets if each.layout.unit]
        held = []
        for micro in range(2):
            loss = job.loss(engine, 0, micro)
            held.append(sum(each.whole.untyped_storage().nbytes() for each in blocks))
            engine.backward(loss)
            engine.step()
            with engine.gathered(), torch.no_grad():
                engine.module.blocks[0].eval()(inputs(0, 0))
            engine.train()
        return held

    assert ranks(2, run) == [[0, 0]] * 2


def test_a_save_resumes_on_other_ranks_and_brings_its_own_scales(ranks, tmp_path):
    job = job_for(torch.bfloat16, nested=True)

    def same_batch(model, _rank, micro):
        return model(inputs(0, micro)).square().mean()

    job = job.but(loss=same_batch)

    def first():
        engine = job.advance(job.start(3), 2)
        engine.save_checkpoint(tmp_path / "all")
        engine.save_checkpoint(tmp_path / "trained", exclude_frozen_parameters=True)
        return job.advance(engine, 1, first=2).full_state_dict()

    def resumed(stage, name, seed):
        torch.manual_seed(seed)
        engine = job.start(stage, job.model())
        engine.load_checkpoint(tmp_path / name)
        return job.advance(engine, 1, first=2).full_state_dict()

    expected = ranks(2, first)[0]
    for size, *case in [(1, 3, "all", 5), (2, 1, "all", 5), (1, 2, "trained", 0)]:
        assert_trained_alike(ranks(size, resumed, *case)[0], expected)
    assert not split(mylib.checkpoint.read_state_dict(tmp_path / "trained"))[0]

    from safetensors.torch import load_file

    exported = mylib.checkpoint.export(tmp_path / "all", tmp_path / "out", dtype=torch.float16)
    assert_equal(split(load_file(exported))[0], split(expected)[0])


def test_ranks_that_were_seeded_apart_get_rank_0s_scales(ranks):
    job = job_for(torch.uint8, nested=True)

    def run():
        torch.manual_seed(mylib.comm.get_rank())
        return job.start(3, job.model())(inputs(0, 0)).detach()

    assert_equal(*ranks(2, run))


def test_a_layer_that_is_not_yet_quantized_or_was_rearranged_for_inference(ranks):
    def run():
        import bitsandbytes as bnb

        def model():
            layer = bnb.nn.Linear4bit(64, 64, False, torch.bfloat16, False, "nf4")
            return nn.Sequential(layer, nn.Linear(64, 2))

        job, x = Job(model), inputs(0, 0, 64)
        used = job.build().to("cpu").eval()
        used(x.cpu())
        found = [job.start(3, each)(x).detach() for each in (job.build(), used)]
        return found, job.build().to(DEVICE)(x).detach()

    (fresh, used), expected = ranks(2, run)[0]
    assert_equal(fresh, expected)
    assert_close(used, expected, atol=1e-2)  # Rearranging rounds the scales to bf16.


def test_what_cannot_work_is_refused_by_name(ranks):
    def run():
        import bitsandbytes as bnb

        job = job_for(torch.float32)
        thawed = job.build().requires_grad_(True)
        int8 = nn.Sequential(bnb.nn.Linear8bitLt(8, 8, has_fp16_weights=False)).to("cpu")
        blank = nn.Sequential(bnb.nn.Linear4bit(8, 8, device="meta"))
        return [error_of(lambda each=each: job.start(3, each)) for each in (thawed, int8, blank)]

    thawed, int8, blank = ranks(1, run)[0]
    assert "'blocks.0.up.weight' holds 4-bit codes" in thawed
    assert "'0.weight' is bitsandbytes' Int8Params" in int8
    assert "'0.weight' is on the meta device" in blank


def four_bits(**options):
    import transformers

    options = {f"bnb_4bit_{key}": value for key, value in ({"quant_type": "nf4"} | options).items()}
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **options)


def stock_model(folder, **options):
    """transformers 4 would choose fp16, and ask for a GPU, which bitsandbytes no longer needs."""
    import transformers

    options["torch_dtype"] = torch.float32
    with mock.patch("transformers.integrations.validate_bnb_backend_availability"):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def gpt2():
    """Its matrices are stored transposed, and have biases."""
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=61, n_embd=32, n_layer=2, n_head=2, n_positions=16)
    return transformers.GPT2LMHeadModel(config)


def bits(weights):
    return {name: each.cpu().reshape(-1).view(torch.uint8) for name, each in weights.items()}


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("build", "options"),
    [(llama, {"use_double_quant": True}), (gpt2, {"quant_storage": "bfloat16"})],
)
def test_shards_hold_what_transformers_loads_from_either_kind_of_file(
    ranks, tmp_path, build, options
):
    def stock():
        model = stock_model(tmp_path, quantization_config=four_bits(**options))
        model.save_pretrained(tmp_path / "packed")
        return dict(model.state_dict())

    def ours(folder, stage):
        asked = four_bits(**options) if folder == tmp_path else None
        model = mylib.hf.from_pretrained(folder, quantization_config=asked).requires_grad_(False)
        if stage is None:
            return dict(model.state_dict()), None
        engine, *_ = mylib.initialize(model=model, config=zero(stage, train_batch_size=2))
        logits = engine(torch.arange(6).view(1, 6)).logits
        return engine.full_state_dict(), logits

    save(ranks, build, tmp_path)
    expected = bits(on_ranks(ranks, 2, lambda: stock() if not mylib.comm.get_rank() else None))
    for folder in (tmp_path, tmp_path / "packed"):
        for stage in (None, 2, 3):
            (weights, logits), (_, others) = ranks(2, ours, folder, stage)
            assert_equal(bits(weights), expected)
            assert_equal(logits, others)


@pytest.mark.thorough
def test_every_replica_reads_the_packed_weights_and_has_all_their_scales(ranks, tmp_path):
    def run(shard_ranks):
        model = mylib.hf.from_pretrained(tmp_path, quantization_config=four_bits())
        config = zero(3, train_batch_size=4)
        config["zero_optimization"]["shard_ranks"] = shard_ranks
        engine, *_ = mylib.initialize(model=model.requires_grad_(False), config=config)
        return engine(torch.arange(6).view(1, 6)).logits

    save(ranks, llama, tmp_path)
    expected = ranks(2, run, None)[0]
    for logits in ranks(4, run, 2):
        assert_equal(logits, expected)


@pytest.mark.cpu
def test_peft_trains_as_stock_a_rank_reads_its_share_and_stock_peft_loads_the_adapter(
    ranks, tmp_path
):
    def script(config):
        import peft

        options = {"quantization_config": four_bits(use_double_quant=True)}
        counter, patch = bytes_read()
        try:
            model = (mylib.hf.from_pretrained if config else stock_model)(tmp_path, **options)
            # DDP, which the stock Trainer uses, fails with transformers 4's checkpointing.
            model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
            model = with_lora(model).to("cpu")
            trainer = trainer_for(config, model, tmp_path / "out", max_steps=2)
            before_training = counter.total
            trainer.train()
        finally:
            patch.undo()
        trainer.save_model(tmp_path / "adapter")
        mylib.comm.barrier()
        base = stock_model(tmp_path, **options)
        loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        return weights_of(trainer), dict(loaded.state_dict()), before_training, counter.total

    save(ranks, lambda: llama(hidden_size=64, intermediate_size=64), tmp_path)
    weights, loaded, before_training, total = on_ranks(ranks, 2, script, zero(3))
    assert_equal(loaded, weights)
    assert_close(weights, on_ranks(ranks, 2, script, None)[0])
    assert before_training == 0
    assert total < 0.7 * (tmp_path / "model.safetensors").stat().st_size


def test_other_quantizers_are_refused_and_a_missing_library_is_named(ranks, tmp_path):
    def run():
        import transformers

        def load(config):
            return error_of(lambda: mylib.hf.from_pretrained(tmp_path, quantization_config=config))

        with mock.patch("mylib.hf.weight_packing.find_spec", return_value=None):
            missing = load(four_bits())
        return load(transformers.BitsAndBytesConfig(load_in_8bit=True)), missing

    save(ranks, llama, tmp_path)
    int8, missing = on_ranks(ranks, 1, run)
    assert "quantized as 8-bit" in int8
    assert "need bitsandbytes" in missing
    assert "install" in missing
