"""8-bit state and compact master weights: the update's speed, a step on NVMe, and the loss.

    python -m benchmarks.bits [update] [nvme] [loss]

The peak memory of a step is in `benchmarks.step`, as the contender "fewer bits".
"""

import argparse
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch

import mylib
from benchmarks import bf16
from benchmarks.blocks import build_model, config_for, in_fresh_ranks, start, take_step
from benchmarks.kernels import OPTIONS, race, row, verdict
from mylib import ops
from mylib.demo.text import python_reference

PRETRAINED = "distilbert/distilgpt2"
TOKENS, STEPS, HELD_OUT_ROWS, SEEDS = 64, 200, 64, (0, 1, 2)


def bits(state, master):
    return {"optimizer_state_bits": state, "master_weight_bits": master}


def update(parameters=1 << 26, tensors=16):
    import bitsandbytes
    import torchao.optim

    generator = torch.Generator().manual_seed(0)
    master = torch.randn(parameters, generator=generator) * 0.02
    grad = (torch.randn(parameters, generator=generator) * 1e-3).bfloat16()

    def ours(span):
        return partial(ops.update, ops.Adam(**OPTIONS), ops.Batch([span]), step=100)

    def theirs(kind):
        weights = [each.bfloat16() for each in master.chunk(tensors)]
        for each, its_grad in zip(weights, grad.chunk(tensors), strict=True):
            each.grad = its_grad
        return kind(weights, **OPTIONS).step

    moments = torch.zeros(2, parameters).unbind()
    blocks = torch.zeros(2, ops.encoded_bytes(parameters), dtype=torch.uint8).unbind()
    corrections = torch.zeros(parameters, dtype=torch.int8)
    steps = {
        "mylib, 8 and 24 bits": ours(
            ops.Span(master.bfloat16(), grad, blocks, correction=corrections, is_stochastic=True)
        ),
        "mylib, 32 bits": ours(ops.Span(master.clone(), grad, moments, master.bfloat16(), True)),
        "bitsandbytes' AdamW8bit, no master weights": theirs(bitsandbytes.optim.AdamW8bit),
        "torchao's AdamW8bit, no master weights": theirs(torchao.optim.AdamW8bit),
    }
    for step in steps.values():
        step()  # The peers allocate their state, and torchao compiles.
    threads, kernels = torch.get_num_threads(), ops.prepare("cpu", "strict")
    print(f"AdamW on {parameters / 1e6:.0f}M bf16 parameters, {kernels}, {threads} threads")
    compact, exact, *peers = race(steps, 5).values()
    verdict(f"{exact / compact:.2f}x as fast as in 32 bits", "1x", compact <= exact)
    ratio = min(peers) / compact
    verdict(f"{ratio:.1f}x as fast as the faster peer", "2x", ratio >= 2)


def nvme_worker(folder, parameters, turns):
    """The two engines take turns, as a disk's speed drifts."""
    place = {"device": "nvme", "nvme_path": str(folder)}
    engines = []
    for widths in (bits(32, 32), bits(8, 24)):
        config = config_for(stage=3, offload_optimizer=place, **widths)
        engines.append(start(mylib, build_model(parameters), config))
    rounds = [[take_step(engine)[1:] for engine in engines] for _ in range(1 + turns)]
    return torch.tensor(rounds[1:]).median(0).values.tolist()


def nvme(parameters=400e6):
    print(f"{parameters / 1e6:.0f}M parameters in stage 3 on one rank, with the optimizer on NVMe")
    with tempfile.TemporaryDirectory(prefix="mylib-bench-") as folder:
        exact, compact = in_fresh_ranks(1, nvme_worker, Path(folder), parameters, 7)
    for label, (step, its_update) in (("32 bits", exact), ("8 and 24 bits", compact)):
        row(label, f"a step {step:.2f} s, of which the update {its_update:.2f} s")
    ratio = exact[0] / compact[0]
    verdict(
        f"a step {ratio:.2f}x as fast, the update {exact[1] / compact[1]:.2f}x", "2x", ratio >= 2
    )


def fine_tune(widths, seed):
    """The held-out loss before and after, on Python's language reference."""
    import transformers

    if bf16.is_slow():
        bf16.speed_up()
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    tokens = torch.tensor(tokenizer(python_reference().content, verbose=False).input_ids)
    rows = tokens[: len(tokens) // TOKENS * TOKENS].view(-1, 1, TOKENS)
    held_out, rows = rows[-HELD_OUT_ROWS:], rows[:-HELD_OUT_ROWS]
    schedule = {"warmup_max_lr": 5e-5, "warmup_num_steps": 20, "total_num_steps": STEPS}
    config = config_for(stage=2, **widths) | {
        "optimizer": {"type": "AdamW", "params": {"weight_decay": 0.01}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    engine = mylib.initialize(model=model, config=config)[0]

    @torch.no_grad()
    def held_out_loss():
        engine.eval()
        return statistics.mean(engine(each, labels=each).loss.item() for each in held_out)

    before = held_out_loss()
    torch.manual_seed(seed)
    engine.train()
    for each in rows[torch.randperm(len(rows))[:STEPS]]:
        engine.backward(engine(each, labels=each).loss)
        engine.step()
    after = held_out_loss()
    engine.destroy()
    return before, after


def loss():
    print(f"{PRETRAINED}, {STEPS} steps of {TOKENS} tokens: the held-out loss for each seed")
    found = {}
    for widths in ((32, 32), (8, 24), (8, 16)):
        before, after = zip(*(fine_tune(bits(*widths), seed) for seed in SEEDS), strict=True)
        found[widths] = torch.tensor(after)
        losses = " ".join(f"{each:.4f}" for each in after)
        row("{} and {} bits".format(*widths), f"from {before[0]:.4f} to {losses}")
    exact = found.pop((32, 32))
    for (_, master), after in found.items():
        gap = float((after / exact - 1).abs().max())
        verdict(f"with {master}-bit masters, within {gap:.2%}", "1%", gap <= 0.01)


def main():
    cases = {"update": update, "nvme": nvme, "loss": loss}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help="update, nvme or loss; by default all")
    chosen = parser.parse_args().cases or list(cases)
    if unknown := set(chosen) - set(cases):
        parser.error(f"no case is named {unknown.pop()!r}")
    os.environ.update(MYLIB_TRACKING="off", HF_HUB_DISABLE_TELEMETRY="1", CUDA_VISIBLE_DEVICES="")
    # Or on some CPUs bitsandbytes would fetch a kernel, which its optimizers don't use.
    os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.devnull}"
    for name in chosen:
        cases[name]()


if __name__ == "__main__":
    main()
