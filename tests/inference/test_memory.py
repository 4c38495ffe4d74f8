"""Generating from a model that is larger than the memory that it may use."""

import gc
from pathlib import Path

import pytest
import torch

import mylib
from benchmarks.loading import added_by
from tests.inference.models import TOKENS, bytes_of, greedy, tiny


@pytest.mark.simulated
def test_a_gpu_of_a_third_of_the_models_size_is_enough(ranks, tmp_path):
    def run():
        from tests.simulated_gpu import native

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(native.capacity, "value", torch.cuda.memory_allocated() + size // 3)
            with pytest.raises(torch.cuda.OutOfMemoryError):
                mylib.init_inference(tmp_path)
            gc.collect()  # The part that did fit.
            # By default it would prefetch the whole of so small a model.
            prefetch = {"stage3_prefetch_bucket_size": 200_000}
            zero = {"stage": 3, "offload_param": {"device": "cpu"}, **prefetch}
            return greedy(mylib.init_inference(tmp_path, zero=zero), max_new_tokens=2)

    plain = tiny(num_hidden_layers=20, intermediate_size=512)
    plain.save_pretrained(tmp_path)
    size = bytes_of(plain)
    assert ranks(1, run) == [greedy(plain, max_new_tokens=2)]


@pytest.mark.cpu
@pytest.mark.thorough
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak memory")
def test_the_host_never_has_the_whole_model(ranks, tmp_path):
    def peak_of(name, keys):
        def generate():
            engines.append(mylib.init_inference(tmp_path / name, **keys))
            outputs.append(greedy(engines[-1], TOKENS[:1], max_new_tokens=2))

        return added_by(generate)

    def run():
        on_disk = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": str(tmp_path)}}
        # The small model brings in the code, which isn't the weights' memory.
        ways = {"dtype": "int8"}, {"zero": on_disk}
        return [[peak_of(name, keys) for name in ("small", "large")][1] for keys in ways], outputs

    engines, outputs = [], []
    tiny().save_pretrained(tmp_path / "small")
    plain = tiny(num_hidden_layers=32, hidden_size=256, intermediate_size=2048)
    plain.save_pretrained(tmp_path / "large")
    (((in_int8, on_disk), outputs),) = ranks(1, run, fresh=True)
    assert in_int8 < 0.35 * bytes_of(plain) and on_disk < 0.35 * bytes_of(plain)
    assert outputs[-1] == greedy(plain, TOKENS[:1], max_new_tokens=2)
