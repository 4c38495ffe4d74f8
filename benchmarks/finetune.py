"""`mylib finetune` against TRL's SFTTrainer on DeepSpeed, from the command to the saved model.

python -m benchmarks.finetune [--methods full lora] [--contestants mylib ...] [--chats 88]

Each trains SmolLM2-135M-Instruct on two ranks for one epoch of the same chats, 16 to a step, with
the loss on the answers alone, and measures the loss of the same held-out chats before and after.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.chats import write_chats
from mylib.finetuning import batching
from mylib.finetuning.data import read, tokenize

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RANKS, _BATCH_SIZE, _HELD_OUT = 2, 16, 8
_RATES = {"full": 1e-4, "lora": 5e-4}
_SAMPLE_SECONDS = 0.5

# Changes to SFTConfig's defaults, and to DeepSpeed's in stage 2.
PEERS = {
    "TRL": {},
    "TRL, tuned": {
        "per_device_train_batch_size": 1,  # So that nothing is padded.
        "per_device_eval_batch_size": 1,
        "gradient_checkpointing": False,
        "dtype": "bfloat16",
        "own_loss": True,
        "stage": 1,
    },
}


def command_for(contestant: str, method: str, folder: Path, output: Path) -> list[str]:
    rate = _RATES[method]
    if contestant in PEERS:
        job = {"model": MODEL, "folder": str(folder), "output": str(output), "method": method}
        job |= {"batch_size": _BATCH_SIZE, "learning_rate": rate, "changes": PEERS[contestant]}
        script = ["-m", "benchmarks.finetune_with_trl"]
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        return [*torchrun, "--nproc-per-node", str(_RANKS), *script, json.dumps(job)]
    flags = {"output": output, "method": method, "nproc": _RANKS, "epochs": 1}
    flags |= {"batch-size": _BATCH_SIZE, "held-out": _HELD_OUT, "learning-rate": rate}
    # The peer neither generates nor tracks.
    flags |= {"samples": 0, "config": '{"mlflow": {"enabled": false}}'}
    words = [f"--{name}={value}" for name, value in flags.items()]
    return ["mylib", "finetune", MODEL, str(folder / "chats.jsonl"), *words]


def measure(command: list[str], folder: Path) -> tuple[float, float]:
    """The seconds, and the peak of all its processes' memory, with shared pages counted once."""
    variables = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    variables |= {"HF_DATASETS_CACHE": tempfile.mkdtemp(dir=folder), "XDG_STATE_HOME": str(folder)}
    variables["PYTHONPATH"] = str(Path(__file__).parents[1])
    with (folder / "log").open("w") as log:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(
            [sys.executable, "-m", *command], cwd=folder, env=variables, stdout=log, stderr=log
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            with suppress(psutil.TimeoutExpired):
                process.wait(_SAMPLE_SECONDS)
        seconds = time.perf_counter() - began
    if process.returncode:
        raise subprocess.SubprocessError((folder / "log").read_text()[-4000:])
    return seconds, peak


def held_out_loss(model_folder: Path, folder: Path) -> float:
    """Of a saved model, by one rule for all: the peer's own figure is a mean over its batches."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16)
    rows = read(folder / "test.jsonl", folder=folder)
    examples, total = tokenize(rows, tokenizer, max_length=8192, folder=folder), 0.0
    for example in examples:
        batch = batching.MicroBatch([example])
        inputs = {name: torch.from_numpy(array) for name, array in batch.padded().items()}
        with torch.no_grad():
            total += model(**inputs).loss.item() * batch.targets
    return total / examples.targets.sum()


def write_data(folder: Path, count: int) -> None:
    """For the peer, the split and the order that `finetune` makes."""
    write_chats(folder / "chats.jsonl", count)
    lines = (folder / "chats.jsonl").read_text().splitlines(keepends=True)
    training, held_out = batching.split(np.arange(count), _HELD_OUT, seed=0)
    in_order = next(batching.batches(training, len(training), seed=0))
    for name, chosen in (("train", in_order), ("test", held_out)):
        (folder / f"{name}.jsonl").write_text("".join(lines[index] for index in chosen))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=list(_RATES), choices=_RATES)
    everyone = ["mylib", *PEERS]
    parser.add_argument(
        "--contestants", nargs="+", default=["mylib", "TRL, tuned", "TRL"], choices=everyone
    )
    parser.add_argument("--chats", type=int, default=88)
    args = parser.parse_args()

    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory(prefix="mylib-bench-") as name:
        write_data(folder := Path(name), args.chats)
        for method in args.methods:
            print(f"{method}: seconds, peak GB, held-out loss; then the first's speed and memory")
            first = None
            for contestant in args.contestants:
                output = Path(tempfile.mkdtemp(dir=folder))
                seconds, peak = measure(command_for(contestant, method, folder, output), folder)
                first = first or (seconds, peak)
                print(
                    f"  {contestant:<32}{seconds:6.1f}{peak / 1e9:6.2f}  "
                    f"{held_out_loss(output, folder):.3f}  "
                    f"{seconds / first[0]:5.2f}x {first[1] / peak:5.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
