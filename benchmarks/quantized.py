"""What quantized frozen weights save on each of two ranks in stage 3, and what they cost in loss.

python -m benchmarks.quantized [memory] [loss]
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import mylib
from benchmarks.loading import SIZES, resident, tiny

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAYS = {
    "bf16": {},
    "8-bit frozen weights": {"encoded": True},
    "NF4, from ordinary files": {"four_bits": True},
    "NF4, from 4-bit files": {"suffix": "-nf4"},
    "NF4, by transformers' from_pretrained": {"four_bits": True, "stock": True},
}


def nf4():
    import transformers

    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype="bfloat16",
    )


def start(name, encoded=False, four_bits=False, suffix="", stock=False):
    import peft
    import transformers

    from mylib import hf

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW"},
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "zero_quantized_nontrainable_weights": encoded},
    }
    load = transformers.AutoModelForCausalLM.from_pretrained if stock else hf.from_pretrained
    options = {"quantization_config": nf4()} if four_bits else {}
    model = load(f"{name}{suffix}", dtype="bfloat16", **options)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    return mylib.initialize(model=model, config=config)[0]


def step(engine):
    import torch

    tokens = torch.zeros(1, 4, dtype=torch.long)
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()


def save(folder):
    import transformers

    large = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, **SIZES))
    for name, model in (("large", large), ("tiny", tiny())):
        model.bfloat16().save_pretrained(folder / name)
        packed = model.from_pretrained(folder / name, quantization_config=nf4())
        packed.save_pretrained(folder / f"{name}-nf4")
    return 2 * large.num_parameters()


def memory(folder, **way):
    """Above the resident size before loading: the peak until the engine is ready, and in a step."""
    step(start(folder / "tiny", **way))  # Brings in the code.
    forget_peak = partial(Path("/proc/self/clear_refs").write_text, "5")
    forget_peak()
    before = resident("VmRSS")
    engine = start(folder / "large", **way)
    loading, kept = resident("VmHWM"), resident("VmRSS")
    forget_peak()
    step(engine)
    return [each - before for each in (loading, kept, resident("VmHWM"))]


def losses():
    """On this project's manual, which the model has never seen."""
    import torch
    import transformers

    pages = ("checkpoints", "launch", "training")
    text = "".join(Path(__file__).parents[1].joinpath(f"docs/{p}.md").read_text() for p in pages)
    tokens = transformers.AutoTokenizer.from_pretrained(PRETRAINED)(text).input_ids
    rows = torch.tensor(tokens[:4096]).view(-1, 1, 512)
    found = {}
    for label in list(WAYS)[:3]:
        engine = start(PRETRAINED, **WAYS[label]).eval()
        with torch.no_grad():
            found[label] = sum(engine(row, labels=row).loss.item() for row in rows) / len(rows)
    return found


def main(parts):
    os.environ.update(MYLIB_TRACKING="off", HF_HUB_DISABLE_TELEMETRY="1", CUDA_VISIBLE_DEVICES="")
    # Or on some CPUs bitsandbytes would fetch this kernel from the hub.
    os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.devnull}"
    if "memory" in parts:
        with tempfile.TemporaryDirectory(prefix="mylib-bench-") as folder:
            weights = mylib.launch(save, (Path(folder),), nproc=1).result()
            print(
                f"The weights are {weights / 1e6:.0f} MB. MB while loading, after, and in a step:"
            )
            for label, way in WAYS.items():
                found = mylib.launch(partial(memory, Path(folder), **way), nproc=2).result()
                print(f"  {label:<40}", *(f"{each / 1e6:5.0f}" for each in found), flush=True)
    if "loss" in parts:
        for label, loss in mylib.launch(losses, nproc=1).result().items():
            print(f"  {label:<40}{loss:.4f}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["memory", "loss"])
