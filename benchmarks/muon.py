"""A Muon step on two ranks, under mylib and DeepSpeed, beside plain torch on the same cores.

python -m benchmarks.muon [--stages 2 3] [--steps 5] [--layers 12] [--width 768]

The model has a transformer's matrices and sees 8 tokens, so the update is nearly all of a step. The
whole step is timed, as DeepSpeed orthogonalizes during backward in stages 1 and 2.
"""

import argparse
import tempfile
import time
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks.blocks import in_fresh_ranks
from benchmarks.loading import added_by

_WARM_UP = 2
_RATE = 0.002


def train(_folder, library, method, stage, sizes):
    import torch
    from torch import nn

    steps, layers, width = sizes

    def block(width):
        attention = [nn.Linear(width, width, bias=False) for _ in range(4)]
        mlp = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
        return nn.Sequential(nn.LayerNorm(width), *attention, *mlp)

    def plain_torch(model):
        matrices = [each for each in model.parameters() if each.ndim > 1]
        vectors = [each for each in model.parameters() if each.ndim == 1]
        optimizers = [
            torch.optim.Muon(matrices, _RATE, weight_decay=0),
            torch.optim.AdamW(vectors, _RATE, (0.9, 0.95), 1e-10, weight_decay=0),
        ]

        def finish(loss):
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        return model, finish

    def sharded(model):
        params = {"lr": _RATE, "ns_method": method, "torch_adam": True}
        config = {
            "train_micro_batch_size_per_gpu": 8,
            "gradient_clipping": 0,  # DeepSpeed would clip the orthogonalized update.
            "optimizer": {"type": "Muon", "params": params},
            # DeepSpeed's Muon refuses a reduce-scatter in stage 3. mylib ignores the key.
            "zero_optimization": {"stage": stage, "reduce_scatter": stage < 3},
        }
        engine, *_ = package.initialize(
            model=model, model_parameters=model.parameters(), config=config
        )
        return engine, lambda loss: (engine.backward(loss), engine.step())

    def script():
        torch.manual_seed(0)
        model = nn.Sequential(*(block(width) for _ in range(layers)))
        tokens, targets = torch.randn(2, 8, width)
        model, finish = (plain_torch if library == "torch" else sharded)(model)
        for _ in range(_WARM_UP + steps):
            start = time.perf_counter()
            finish(loss := nn.functional.mse_loss(model(tokens), targets))
            losses.append(loss.item())
            seconds.append(time.perf_counter() - start)

    package, losses, seconds = import_module(library.lower()), [], []
    if library == "DeepSpeed":
        package.init_distributed("gloo")
    peak = added_by(script)
    return {"seconds": median(seconds[_WARM_UP:]), "peak": peak, "losses": losses}


def report(name, run, base):
    print(
        f"  {name:<32}{run['seconds']:7.2f} s a step, {base['seconds'] / run['seconds']:5.2f} "
        f"times torch's speed {run['peak'] / 1e6:6.0f} MB a rank   "
        f"loss {run['losses'][0]:.4f} to {run['losses'][-1]:.4f}"
    )


def compare(folder, stages, sizes):
    base = in_fresh_ranks(1, train, folder, "torch", "standard", None, sizes)
    report("torch, one process", base, base)
    for stage, method, library in product(stages, ("standard", "gram"), ("mylib", "DeepSpeed")):
        run = in_fresh_ranks(2, train, folder, library, method, stage, sizes)
        report(f"{library}, stage {stage}, {method}", run, base)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    args = parser.parse_args()
    print(f"{args.layers} layers of width {args.width}, in fp32 on CPUs:")
    with tempfile.TemporaryDirectory(prefix="mylib-bench-") as folder:
        compare(Path(folder), args.stages, [args.steps, args.layers, args.width])


if __name__ == "__main__":
    main()
