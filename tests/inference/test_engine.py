"""`init_inference` on one rank, against the plain model."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import mylib
from mylib import CheckpointError, ConfigError, MylibError
from mylib.inference import int8, placing
from mylib.ops import codec
from tests.devices import DEVICE, is_simulated
from tests.inference.models import TOKENS, bytes_of, greedy, tiny


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """So that a tiny matrix is read and decoded in several, the last of them short."""
    monkeypatch.setattr(placing, "_CHUNK", 64 * 7)
    monkeypatch.setattr(int8, "_CPU_TILE", 64 * 40)
    monkeypatch.setattr(int8, "_GPU_TILE", 64 * 40)


def test_it_has_deepspeeds_habits_and_the_plain_models_output(caplog):
    model = tiny().train()
    engine = mylib.init_inference(model, mp_size=1, replace_with_kernel_inject=True, moe=False)
    assert engine.module is model and engine.config is model.config and not model.training
    assert engine.dtype == torch.float32 and engine.device.type == DEVICE
    assert "no effect (see docs/inference.md): replace_with_kernel_inject" in caplog.text
    logits = engine(TOKENS).logits
    assert not logits.requires_grad
    assert torch.equal(logits, tiny().to(DEVICE)(TOKENS.to(DEVICE)).logits)
    engine.profile_model_time()
    assert greedy(engine) == greedy(tiny())
    assert len(engine.model_times()) == 6 and engine.model_times() == []


def test_any_module_is_cast_as_torch_would(tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())

    (tmp_path / "config.json").write_text(json.dumps({"dtype": "bf16", "tp": {"tp_size": "auto"}}))
    engine = mylib.init_inference(build(), tmp_path / "config.json")
    batch = torch.randn(3, 8).bfloat16()
    assert torch.equal(engine(batch), build().to(DEVICE, torch.bfloat16).eval()(batch.to(DEVICE)))
    with pytest.raises(MylibError, match="Sequential has no generate"):
        engine.generate(batch)


@pytest.mark.parametrize(("kind", "dtype"), [("qwen2", torch.bfloat16), ("mixtral", None)])
def test_a_folder_loads_as_from_pretrained_does(tmp_path, kind, dtype):
    tiny(kind).save_pretrained(tmp_path, max_shard_size="100KB")
    engine = mylib.init_inference(tmp_path, dtype=dtype)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, torch_dtype=dtype)
    with torch.no_grad():  # On a GPU, experts take another kernel for training.
        assert torch.equal(engine(TOKENS).logits, plain.to(DEVICE)(TOKENS.to(DEVICE)).logits)
    assert greedy(engine) == greedy(plain) and bytes_of(engine) <= bytes_of(plain)
    with_weights = mylib.init_inference(tiny(kind, seed=1), checkpoint=tmp_path)
    assert greedy(with_weights) == greedy(tiny(kind))


def test_a_checkpoint_of_two_ranks_loads_alone_or_into_a_model(ranks, tmp_path):
    def train():
        keys = {"optimizer": {"type": "AdamW", "params": {"lr": 0.05}}, "train_batch_size": 4}
        config = keys | {"zero_optimization": {"stage": 3}}
        engine = mylib.initialize(model=tiny("qwen2"), config=config)[0]
        engine.backward(engine(TOKENS, labels=TOKENS).loss)
        engine.step()
        engine.save_checkpoint(tmp_path)
        with pytest.raises(MylibError, match=r"Give it the model: engine\.module"):
            mylib.init_inference(engine)
        return engine.full_state_dict(), greedy(mylib.init_inference(engine.module))

    (weights, after_training), _ = ranks(2, train)
    plain = tiny("qwen2")
    plain.load_state_dict(weights)
    assert greedy(mylib.init_inference(tmp_path)) == greedy(plain) == after_training
    assert greedy(plain) != greedy(tiny("qwen2"))
    empty = tiny("qwen2", seed=1)
    empty.model.layers.to("meta")
    with pytest.raises(MylibError, match=r"on the meta device.*layers\.0"):
        mylib.init_inference(empty)
    assert greedy(mylib.init_inference(empty, checkpoint=tmp_path)) == greedy(plain)
    for changes, problem in [
        ({"intermediate_size": 32}, r"gate_proj.weight has shape \(96, 64\), not \(32, 64\)"),
        ({"num_hidden_layers": 3}, "layers.2.self_attn.q_proj.weight is missing"),
        ({"num_hidden_layers": 1}, r"layers\.1\..* isn't in the model"),
    ]:
        with pytest.raises(CheckpointError, match=problem):
            mylib.init_inference(tiny("qwen2", **changes), checkpoint=tmp_path)


def rounded(model):
    """The plain model, with the values that the codec's blocks stand for."""
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if weight.dim() > 1 and "Router" not in type(module).__name__:
                padded = nn.functional.pad(weight.data, (0, -weight.shape[-1] % codec.BLOCK))
                blocks = codec.encoded(padded, codec.Curve.LINEAR)
                values = codec.decoded(blocks, codec.Curve.LINEAR).view(padded.shape)
                weight.data = values[..., : weight.shape[-1]].contiguous()
    return model.to(DEVICE)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral", "gpt2"])
def test_int8_takes_under_a_third_of_the_memory_and_computes_with_the_rounded_weights(kind):
    engine = mylib.init_inference(tiny(kind), dtype=torch.int8)
    buffers = sum(each.nbytes for each in tiny(kind).buffers())  # An old GPT-2 stores its masks.
    assert bytes_of(engine) - buffers < 0.33 * (bytes_of(tiny(kind)) - buffers)
    expected = rounded(tiny(kind))(TOKENS.to(DEVICE)).logits
    torch.testing.assert_close(engine(TOKENS).logits, expected, atol=1e-4, rtol=0)
    with pytest.raises(MylibError, match="An earlier init_inference"):
        mylib.init_inference(engine.module)


def test_int8_layers_serve_threads_and_keep_their_weights_for_autograd():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(8)))
    engine = mylib.init_inference(model, dtype="int8")
    product = torch.linalg.multi_dot([layer.weight for layer in reversed(model)])
    rows = torch.randn(200, 64, device=DEVICE)
    with torch.inference_mode():
        engine(rows)
    # The stand-in for the driver has one context and one set of fibers for all threads.
    with ThreadPoolExecutor(1 if is_simulated() else 4) as threads:
        torch.testing.assert_close(torch.stack([*threads.map(engine, rows)]), rows @ product.T)
    model(rows.requires_grad_()).sum().backward()
    torch.testing.assert_close(rows.grad, product.sum(0).expand_as(rows))


def test_int8_from_a_folder_computes_in_the_dtype_that_is_asked_for(tmp_path):
    tiny().bfloat16().save_pretrained(tmp_path)
    engine = mylib.init_inference(tmp_path, dtype="fp32", quant={"enabled": True})
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, torch_dtype=torch.float32)
    expected = rounded(plain)(TOKENS.to(DEVICE)).logits
    torch.testing.assert_close(engine(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_a_static_cache_gives_the_same_tokens():
    engine = mylib.init_inference(tiny(), static_cache=True)
    caches = []
    engine.module.register_forward_hook(lambda _, args, output: caches.append(output[1]))
    assert greedy(engine) == greedy(tiny())
    assert {type(cache).__name__ for cache in caches} == {"StaticCache"}


@pytest.mark.cpu
@pytest.mark.thorough
def test_the_steps_of_generate_are_compiled_once():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    engine = mylib.init_inference(tiny(num_hidden_layers=1), dtype="int8")
    engine.compile(backend, {"fullgraph": True})
    assert greedy(engine) == greedy(rounded(tiny(num_hidden_layers=1)))
    assert engine.is_compiled and len(graphs) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dtpye": "bf16"}, "dtpye: unknown key; did you mean 'dtype'"),
        ({"dtype": torch.int32}, "dtype: should be 'float32', .* not 'torch.int32'"),
        ({"tp_size": 2}, "did you mean tensor_parallel.tp_size"),
        ({"mp_size": 2}, "tp_size is 2, which doesn't divide the number of ranks, 1"),
        ({"mp_size": 2, "tp": {"tp_size": 4}}, "mp_size: is another name for"),
        ({"mpu": object()}, "tensor_parallel.mpu: mylib makes the groups"),
        ({"ep_size": 2}, "moe.ep_size: mylib has no expert parallelism"),
        ({"quant": {"weight": {"num_bits": 4}}}, "quant.weight.num_bits: mylib quantizes to 8"),
        ({"zero": {"offload_param": {"device": "cpu"}}}, "zero.offload_param: needs stage 3"),
        ({"zero": {"stage": 3}, "compile": True, "mp_size": 2}, "2 problems"),
        ({"config": {"dtype": "fp16"}, "dtype": "bf16"}, "'fp16' in the config and 'bf16' as a"),
        ({"static_cache": True}, "static_cache is for .* which Linear doesn't have"),
        ({"dtype": "int8"}, "int8 would save nothing"),
    ],
)
def test_a_wrong_key_is_named(keys, message):
    with pytest.raises(ConfigError, match=message):
        mylib.init_inference(nn.Linear(2, 2), **keys)


def test_deepspeeds_names_lead_here():
    from mylib.compat.stand_in.names import look_up

    assert look_up("deepspeed", "init_inference") is mylib.init_inference
    assert look_up("deepspeed.inference.v2", "build_hf_engine") is mylib.inference.build_hf_engine
    config = look_up("deepspeed.inference.config", "DeepSpeedInferenceConfig")(dtype=torch.half)
    engine = mylib.init_inference(nn.Linear(2, 2), config)
    assert type(engine) is look_up("deepspeed", "InferenceEngine")
    assert engine.weight.dtype == torch.half


def test_what_is_no_model_is_named(tmp_path):
    with pytest.raises(MylibError, match="and got a dict"):
        mylib.init_inference({})
    with pytest.raises(MylibError, match=r"has no config\.json"):
        mylib.init_inference(tmp_path)
    with pytest.raises(CheckpointError, match="isn't a folder that save_checkpoint wrote"):
        mylib.init_inference(nn.Linear(2, 2), checkpoint=tmp_path)


def test_a_model_that_was_built_empty_gets_its_weights_and_rotary_angles(tmp_path):
    tiny("qwen2").save_pretrained(tmp_path)
    for place in (torch.device("meta"), mylib.OnDevice(torch.float32, device="meta")):
        with place:
            empty = tiny("qwen2", seed=1)
        assert all(each.is_meta for each in empty.parameters())
        assert greedy(mylib.init_inference(empty, checkpoint=tmp_path)) == greedy(tiny("qwen2"))
        assert empty.lm_head.weight is empty.model.embed_tokens.weight
    (tmp_path / "other").mkdir()
    with pytest.raises(CheckpointError, match=r"no save and no model\.safetensors"):
        mylib.init_inference(tiny(), checkpoint=tmp_path / "other")


def test_an_output_layer_that_is_stored_apart_is_untied(tmp_path):
    apart = tiny("qwen2", tie_word_embeddings=False)
    apart.save_pretrained(tmp_path)
    apart.config.tie_word_embeddings = True
    apart.config.save_pretrained(tmp_path)
    for model, keys in ((tmp_path, {}), (tiny("qwen2", seed=1), {"checkpoint": tmp_path})):
        with pytest.warns(UserWarning, match=r"lm_head\.weight is no longer tied"):
            engine = mylib.init_inference(model, **keys)
        assert greedy(engine) == greedy(apart)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapters_folder_loads_with_its_own_base_or_with_the_one_given(tmp_path):
    peft = pytest.importorskip("peft")
    tiny().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM")
    tuned = peft.get_peft_model(base, lora).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    expected = greedy(tuned.get_base_model())
    assert greedy(mylib.init_inference(tmp_path / "adapter")) == expected != greedy(tiny())
    assert greedy(mylib.init_inference(tiny(), checkpoint=tmp_path / "adapter")) == expected
