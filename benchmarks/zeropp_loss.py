"""The held-out loss of a short fine-tuning run with ZeRO++, against the same run in plain stage 3.

python -m benchmarks.zeropp_loss [all] [weights] [gradients] [--steps N] [--model NAME]

Four ranks stand for two machines. The text is the manual that comes with Python.
"""

import argparse
import os
import struct
from pydoc_data.topics import topics
from typing import Any

import torch

import mylib
from mylib.comm import bytes_to_other_machines

RANKS, RANKS_OF_A_MACHINE = 4, 2
TOKENS, HELD_OUT_ROWS = 64, 8  # For each rank.
WEIGHTS, GRADIENTS = {"zero_quantized_weights": True}, {"zero_quantized_gradients": True}
CASES = {
    "all": {"zero_hpz_partition_size": RANKS_OF_A_MACHINE} | WEIGHTS | GRADIENTS,
    "weights": WEIGHTS,
    "gradients": GRADIENTS,
}
MOST_DIFFERENCE = 0.01


def rows_of_text(name: str, rank: int) -> torch.Tensor:
    from transformers import AutoTokenizer

    text = " ".join(" ".join(topics[topic] for topic in sorted(topics)).split())[:200_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    rows = tokens.unfold(0, TOKENS, TOKENS)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))][rank::RANKS]


def held_out_loss(engine: Any, rows: torch.Tensor) -> float:
    """With the exact weights, which are what a save has."""
    with torch.no_grad(), engine.gathered():
        ours = engine(rows, labels=rows).loss.item()
    losses = engine.group.exchange("the held-out loss", struct.pack("d", ours))
    return sum(struct.unpack("d", each)[0] for each in losses) / RANKS


def compare(name: str, cases: list[str], steps: int) -> None:
    from transformers import AutoModelForCausalLM

    rank = int(os.environ["RANK"])
    os.environ["MYLIB_MACHINE"] = str(rank // RANKS_OF_A_MACHINE)
    rows = rows_of_text(name, rank)
    held_out, batches = rows[:HELD_OUT_ROWS], rows[HELD_OUT_ROWS:].split(1)
    results = {}
    for case in ("exact", *cases):
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": True},
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
            "zero_optimization": {"stage": 3} | CASES.get(case, {}),
        }
        # In eval mode there is no dropout, so the runs differ only by their rounding.
        model = AutoModelForCausalLM.from_pretrained(name).eval()
        engine = mylib.initialize(model=model, config=config)[0]
        if case == "exact":
            untrained = held_out_loss(engine, held_out)
        before = bytes_to_other_machines()
        for step in range(steps):
            batch = batches[step % len(batches)]
            engine.backward(engine(batch, labels=batch).loss)
            engine.step()
        sent = (bytes_to_other_machines() - before) * RANKS / steps
        results[case] = held_out_loss(engine, held_out), sent
        engine.destroy()
        if rank == 0:
            print(describe(case, results, untrained), flush=True)


def describe(case: str, results: dict[str, tuple[float, float]], untrained: float) -> str:
    (loss, sent), (exact, exact_sent) = results[case], results["exact"]
    text = f"{case}: held-out loss {untrained:.4f} -> {loss:.4f}, "
    text += f"{sent / 1e6:.0f} MB a step between machines"
    if case == "exact":
        return text
    verdict = "met" if abs(loss / exact - 1) <= MOST_DIFFERENCE else "MISSED"
    return f"{text} ({exact_sent / sent:.1f}x fewer); {loss / exact - 1:+.2%}, target 1%: {verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help="all, weights or gradients; by default the first")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no case is named {unknown.pop()!r}")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    os.environ["MYLIB_TRACKING"] = "off"
    mylib.launch(compare, (args.model, args.cases or ["all"], args.steps), nproc=RANKS).result()


if __name__ == "__main__":
    main()
