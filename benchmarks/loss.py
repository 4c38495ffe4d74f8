"""The chunked loss against the plain one on a CPU: the output layer, the loss and their backward.

python -m benchmarks.loss
"""

import argparse
import time
from statistics import median

import torch
from torch import nn
from torch.nn import functional

from mylib.activations import chunked_cross_entropy


def plain_cross_entropy(hidden, head, labels):
    return functional.cross_entropy(head(hidden).float(), labels)


def seconds(loss, hidden, head, labels, clock):
    head.weight.grad = hidden.grad = None
    start = clock()
    loss(hidden, head, labels).backward()
    return clock() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--vocabulary", type=int, default=128_000)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that isn't idle")
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)
    clock = time.process_time if args.cpu_time else time.perf_counter
    head = nn.Linear(args.width, args.vocabulary, bias=False, dtype=dtype)
    hidden = torch.randn(args.tokens, args.width, dtype=dtype, requires_grad=True)
    labels = torch.randint(args.vocabulary, (args.tokens,))
    half = labels.masked_fill(torch.arange(args.tokens) < args.tokens // 2, -100)
    losses = plain_cross_entropy, chunked_cross_entropy
    for loss in losses:
        seconds(loss, hidden[:8], head, labels[:8], clock)
    print(f"{vars(args)}\nlabelled    plain  chunked  ratio")
    for name, targets in (("all", labels), ("half", half)):
        # They take turns, so that a busy moment slows both.
        turns = [
            [seconds(loss, hidden, head, targets, clock) for loss in losses]
            for _ in range(args.repeats)
        ]
        plain, chunked = map(median, zip(*turns, strict=True))
        print(f"{name:<8}{plain:8.2f}s{chunked:8.2f}s{chunked / plain:7.2f}", flush=True)


if __name__ == "__main__":
    main()
