"""How the longest sequence grows with `sequence_parallel_size`, on simulated GPUs.

python -m tests.simulated_gpu -m benchmarks.split_sequences

It counts memory as benchmarks.sequences does. The model is small, so that sharding its state over
more ranks adds little to the growth, and so that four GPUs' memory fits in one host's.
"""

import argparse
import os

import mylib
from benchmarks.sequences import CONFIG, LLAMA, without_arithmetic

CAP = 256 << 20
SIZES = (1, 2, 4)
SMALL_LLAMA = LLAMA | {"vocab_size": 1000, "num_hidden_layers": 2}
SWITCHES = dict.fromkeys(["chunked_loss", "recompute", "tiled_mlp", "offload"], True)


def longest(size):
    import torch
    import transformers

    from mylib.planner.sequences import longest_length

    torch.autograd.set_multithreading_enabled(False)  # So that backward skips tiles too.
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL_LLAMA))
    config = CONFIG | {"activations": SWITCHES, "sequence_parallel_size": size, "kernels": "torch"}
    optimizer = torch.optim.AdamW(model.parameters())
    engine = mylib.initialize(model=model, optimizer=optimizer, config=config)[0]

    def differentiate(length):
        tokens = torch.ones(1, length, dtype=torch.long)
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)

    def fullness_at(length):
        torch.cuda.reset_peak_memory_stats()
        with without_arithmetic():
            differentiate(length)
        engine.step()
        peaks = engine.group.exchange("the peak", b"%d" % torch.cuda.max_memory_allocated())
        return max(map(int, peaks)) / CAP

    differentiate(8)
    engine.step()  # This makes the optimizer's state.
    return longest_length(fullness_at)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if "SIMULATED_GPU_BUILD" not in os.environ:
        parser.error("run it with python -m tests.simulated_gpu -m benchmarks.split_sequences")
    os.environ.update(MYLIB_TRACKING="off", SIMULATED_GPUS=str(max(SIZES)))
    lengths = [mylib.launch(longest, (size,), nproc=size).result() for size in SIZES]
    print(f"Tokens in {CAP >> 20} MiB a GPU, with every switch, for a Llama of {SMALL_LLAMA}")
    for size, length in zip(SIZES, lengths, strict=True):
        print(f"sequence_parallel_size {size}: {length:9,} {length / lengths[0]:6.2f}x")


if __name__ == "__main__":
    main()
