"""The longest sequence that trains in a fixed amount of a simulated GPU's memory.

python -m tests.simulated_gpu -m benchmarks.sequences

Memory is counted and not timed, so the search allocates each large result without computing it, and
stops after two tiles. The libraries then report steps that they skipped for NaN. It takes a few
minutes, and 13 GB of host memory.
"""

import argparse
import os
from contextlib import ExitStack, nullcontext
from importlib.util import find_spec

import mylib

CAP = 3 << 30
LLAMA = {
    "vocab_size": 128_000,
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3},
}
# Each row has a library, and its switches. DeepSpeed's only one is the model's own checkpointing.
ROWS = [
    ("deepspeed", ()),
    ("deepspeed", ("checkpointing",)),
    ("mylib", ()),
    ("mylib", ("recompute",)),
    ("mylib", ("chunked_loss",)),
    ("mylib", ("chunked_loss", "recompute")),
    ("mylib", ("chunked_loss", "recompute", "tiled_mlp", "offload")),
]
# Each column has a number of ranks, and what it adds to mylib's config.
COLUMNS = {"1 GPU": (1, {})}


def start(library, switches, keys):
    import torch
    import transformers

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters())
    if library == "mylib":
        # The simulator runs mylib's own kernels a GPU thread at a time.
        config = CONFIG | keys | {"activations": dict.fromkeys(switches, True), "kernels": "torch"}
        return mylib.initialize(model=model, optimizer=optimizer, config=config)[0]
    # It asks for a profiler and for the allocator's retries, which the simulator lacks.
    torch.cuda.memory_stats = lambda *_: {}
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
    import deepspeed

    if switches:
        model.gradient_checkpointing_enable()
    return deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]


def peak_of_step(engine, length, mode=None):
    import torch

    tokens = torch.randint(LLAMA["vocab_size"], (1, length)).to(engine.device)
    torch.cuda.reset_peak_memory_stats()
    with mode or nullcontext():
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
    return torch.cuda.max_memory_allocated()


def without_arithmetic():
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_map_only

    from mylib.activations.tiling import first_tiles_only

    def shape_of(tensor):
        return torch.empty_like(tensor, device="meta")

    def allocate(shape):
        return torch.empty_like(shape, device="cuda")

    class OnlyAllocating(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            # Token ids and positions keep their values, as transformers branches on them.
            floats = (x for x in args if torch.is_tensor(x) and x.is_cuda and x.is_floating_point())
            is_large = any(each.nbytes > 1 << 20 for each in floats)
            is_new = all(result.alias_info is None for result in func._schema.returns)
            if not is_large or not is_new or func._schema.is_mutable or "device" in kwargs:
                return func(*args, **kwargs)
            shapes = func(*tree_map_only(torch.Tensor, shape_of, args), **kwargs)
            return tree_map_only(torch.Tensor, allocate, shapes)

    stack = ExitStack()
    stack.enter_context(OnlyAllocating())
    stack.enter_context(first_tiles_only())
    return stack


def longest(library, switches, keys):
    import torch

    from mylib.planner.sequences import longest_length

    torch.autograd.set_multithreading_enabled(False)  # So that backward skips tiles too.
    engine = start(library, switches, keys)
    peak_of_step(engine, 8)  # This makes the optimizer's state.
    return longest_length(lambda length: peak_of_step(engine, length, without_arithmetic()) / CAP)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if "SIMULATED_GPU_BUILD" not in os.environ:
        parser.error("run it with python -m tests.simulated_gpu -m benchmarks.sequences")
    os.environ.update(MYLIB_TRACKING="off", SIMULATED_GPU_BYTES=str(5 * CAP))
    # The simulated memory is the host's, and this has glibc reuse it without page faults.
    os.environ.update(
        MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(CAP), PYTHONWARNINGS="ignore"
    )
    lines = [" " * 56 + "".join(f"{name:>10}" for name in COLUMNS)]
    for library, switches in ROWS:
        if find_spec(library):
            runs = (
                mylib.launch(longest, (library, switches, keys), nproc=ranks)
                for ranks, keys in COLUMNS.values()
            )
            cells = "".join(f"{run.result():10,}" for run in runs)
            lines.append(f"{library:<10}{', '.join(switches) or 'defaults':<46}{cells}")
    print(f"Tokens in {CAP >> 30} GiB, in stage 3 and bf16, for a Llama of {LLAMA}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
