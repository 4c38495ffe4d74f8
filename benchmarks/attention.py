"""Memory and time of sparse and Evoformer attention beside dense, at a length and at 4 times it.

python -m benchmarks.attention

Each figure is for forward and backward. Memory is the peak beyond the inputs, so it includes the
output and the gradients. "dense" is the formula in plain torch, and "sdpa" is one call of torch's
scaled_dot_product_attention, which for the sparse patterns is given the layout as a mask.
"""

import argparse
import gc
import os
import random
import time
from itertools import accumulate
from statistics import median

import torch
from torch.nn.functional import scaled_dot_product_attention

from mylib.ops import sparse_attention as sparse
from mylib.ops.deepspeed4science import DS4Sci_EvoformerAttention

HEADS = 4
PATTERNS = {
    "window": sparse.LocalSlidingWindowSparsityConfig(HEADS, 16, 9, "bidirectional"),
    "bigbird": sparse.BigBirdSparsityConfig(HEADS, 64, num_random_blocks=3),
    "fixed": sparse.FixedSparsityConfig(HEADS, 16),
}


def dense_attention(query, key, value, bias):
    return (query @ key.mT * query.shape[-1] ** -0.5 + bias).softmax(-1) @ value


def sparse_case(config, length, **like):
    """The inputs, the ways to attend to them, and the number of blocks kept."""
    random.seed(0)
    layer = sparse.SparseSelfAttention(config, max_seq_length=length).to(like["device"])
    inputs = [torch.randn(1, HEADS, length, 64, **like, requires_grad=True) for _ in range(3)]

    def masked(attend):
        # The heads share a layout, so one mask serves them all.
        kept = layer.master_layout[0].repeat_interleave(config.block, 0)
        kept = kept.repeat_interleave(config.block, 1)
        return attend(*inputs, torch.zeros(kept.shape, **like).masked_fill_(~kept, -torch.inf))

    ways = {
        "mylib": lambda: layer(*inputs),
        "sdpa": lambda: masked(scaled_dot_product_attention),
        "dense": lambda: masked(dense_attention),
    }
    return inputs, ways, int(layer.master_layout.sum())


def evoformer_case(rows, length, **like):
    shapes = [(1, rows, length, HEADS, 32)] * 3
    shapes += [(1, rows, 1, 1, length), (1, 1, HEADS, length, length)]
    *qkv, mask, pair = inputs = [torch.randn(s, **like, requires_grad=True) for s in shapes]

    def biased(attend):
        return attend(*(each[0].transpose(1, 2) for each in qkv), (mask + pair)[0])

    ways = {
        "mylib": lambda: DS4Sci_EvoformerAttention(*qkv, [mask, pair]),
        "sdpa": lambda: biased(scaled_dot_product_attention),
        "dense": lambda: biased(dense_attention),
    }
    return inputs, ways, None


def both_passes(way, inputs):
    torch.autograd.grad(way().sum(), inputs)
    gc.collect()  # Or earlier garbage that is freed meanwhile would lower the peak.
    if inputs[0].is_cuda:
        torch.cuda.synchronize()


def peak_bytes(way, inputs):
    """From the allocator, so it counts what kernels allocate inside themselves too."""
    gc.collect()  # Or earlier garbage that is freed meanwhile would lower the peak.
    if inputs[0].is_cuda:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        both_passes(way, inputs)
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        both_passes(way, inputs)
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns() if hasattr(each, "start_ns") else each.start_us())
    return max(accumulate(each.nbytes() for each in events))


def seconds(way, inputs, clock):
    start = clock()
    both_passes(way, inputs)
    return clock() - start


def report(name, length, case, repeats, clock):
    """Prints a row, and returns the figures whose growth matters."""
    inputs, ways, blocks = case
    sizes = {"inputs": sum(each.nbytes for each in inputs)}
    sizes |= {way: peak_bytes(attend, inputs) for way, attend in ways.items()}
    # They take turns, so that a busy moment slows them all.
    turns = [[seconds(attend, inputs, clock) for attend in ways.values()] for _ in range(repeats)]
    memory = "".join(f"{size / 2**20:9.1f}" for size in sizes.values())
    times = "".join(f"{median(each) * 1000:9.1f}" for each in zip(*turns, strict=True))
    print(f"{name:<10}{length:7}{blocks or '':>9}{memory}{times}", flush=True)
    return [blocks, *sizes.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=1024, help="sparse attention's shorter one")
    parser.add_argument("--residues", type=int, default=128, help="Evoformer's shorter length")
    parser.add_argument("--rows", type=int, default=64, help="of Evoformer's alignment")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that isn't idle")
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.
    like = {"device": args.device, "dtype": getattr(torch, args.dtype)}
    clock = time.process_time if args.cpu_time else time.perf_counter
    cases = [(name, sparse_case, config, args.length) for name, config in PATTERNS.items()]
    cases.append(("evoformer", evoformer_case, args.rows, args.residues))

    columns = ["blocks", "inputs", *["mylib", "sdpa", "dense"] * 2]
    print(f"{vars(args)}\n{'':26}{' MiB ':-^36} {' ms ':-^26}")
    print(f"{'length':>17}" + "".join(f"{column:>9}" for column in columns))
    for name, make_case, setting, shorter in cases:
        short, long = (
            report(name, length, make_case(setting, length, **like), args.repeats, clock)
            for length in (shorter, 4 * shorter)
        )
        growth = (f"{b / a:8.1f}x" if a else " " * 9 for a, b in zip(short, long, strict=True))
        print(f"{'growth':>17}{''.join(growth)}")


if __name__ == "__main__":
    main()
