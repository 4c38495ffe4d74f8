"""`init_inference` against plain transformers: the first token, mixed batches, and peak memory.

python -m benchmarks.inference [--model NAME] [--parts start batches memory]

Each figure is the best of some repeats, in which the two sides take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOADS = {
    "transformers": "import transformers\n"
    "model = transformers.AutoModelForCausalLM.from_pretrained({name!r}, **{options})\n"
    "model.to('cuda' if torch.cuda.is_available() else 'cpu')",
    "mylib": "import mylib\nmodel = mylib.init_inference({name!r}, **{options})",
}
# A whole process. It leaves at once, as Python takes a second to take torch apart.
SCRIPT = """
import json, os, psutil, resource, time, torch
{before}
resident = psutil.Process().memory_info().rss
{load}
prompt = torch.arange(100, 116, device=model.device)[None]
tokens = model.generate(prompt, max_new_tokens={count}, do_sample=False)[0].tolist()
added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident
print(json.dumps([tokens, time.process_time(), added]), flush=True)
os._exit(0)
"""
# So that the libraries' own code doesn't count as the model's memory.
IMPORTS = """
import transformers, mylib.inference.engine, mylib.engine.initialize, mylib.hf.pretrained
getattr(transformers, transformers.AutoConfig.from_pretrained({name!r}).architectures[0])
"""


def in_new_process(library, name, count=1, before="", **options):
    """The tokens, the seconds by the clock and of the CPU, and the peak bytes added."""
    load = LOADS[library].format(name=name, options=options)
    script = SCRIPT.format(before=before, load=load, count=count)
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    tokens, cpu, added = json.loads(done.stdout.splitlines()[-1])
    return tokens, time.perf_counter() - started, cpu, added


def start(arguments):
    runs = {library: [] for library in LOADS}
    for _ in range(arguments.repeats + 1):  # The first also fills the disk's cache.
        for library, results in runs.items():
            results.append(in_new_process(library, arguments.model))
    assert runs["mylib"][0][0] == runs["transformers"][0][0], "The first tokens differ."
    best = {name: [min(run[i] for run in each) for i in (1, 2)] for name, each in runs.items()}
    print("From a new process to the first token:")
    for library, (wall, cpu) in best.items():
        ratios = wall / best["transformers"][0], cpu / best["transformers"][1]
        print(
            f"  {library:<14}{wall:6.2f} s ({ratios[0]:.2f}x), CPU {cpu:5.2f} s ({ratios[1]:.2f}x)"
        )


def batches(arguments):
    import torch
    import transformers

    import mylib

    engine = mylib.init_inference(arguments.model, dtype=arguments.dtype)
    model, count = engine.module, arguments.new_tokens
    model.generation_config.eos_token_id = None  # So that every side makes as many tokens.
    torch.manual_seed(0)
    # Evenly spread on a log scale, as the lengths of real prompts roughly are.
    lengths = (8 * (arguments.longest / 8) ** torch.linspace(0, 1, arguments.prompts)).long()
    lengths = lengths[torch.randperm(len(lengths))].tolist()
    prompts = [torch.randint(100, 10_000, (length,)).tolist() for length in lengths]

    def padded():
        rows = [[0] * (max(lengths) - len(prompt)) + prompt for prompt in prompts]
        tokens = torch.tensor(rows, device=engine.device)
        options = {"attention_mask": tokens > 0, "max_new_tokens": count, "do_sample": False}
        return model.generate(tokens, **options)[:, -count:].tolist()

    def continuous():
        options = transformers.GenerationConfig(
            max_new_tokens=count, do_sample=False, eos_token_id=-1
        )
        blocks = sum(-(-(length + count) // 32) for length in lengths)
        cache = transformers.ContinuousBatchingConfig(
            page_size=32, num_blocks=2 * blocks, max_batch_tokens=768, auto_switch_to_flash=False
        )
        return [
            each.generated_tokens for each in model.generate_batch(prompts, options, cache).values()
        ]

    sides = {
        "padded generate": padded,
        "transformers' generate_batch": continuous,
        "mylib's generate_batch": lambda: engine.generate_batch(prompts, count, do_sample=False),
    }
    if arguments.skip_transformers_batching:
        del sides["transformers' generate_batch"]
    outputs, times = {}, {name: [] for name in sides}
    for _ in range(arguments.repeats):
        for name, side in sides.items():
            wall, cpu = time.perf_counter(), time.process_time()
            outputs[name] = side()
            times[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    best = {name: list(map(min, zip(*each, strict=True))) for name, each in times.items()}
    print(
        f"{len(prompts)} prompts of {min(lengths)} to {max(lengths)} tokens, {count} new tokens "
        f"each, in {model.dtype}:"
    )
    for name, (wall, cpu) in best.items():
        same = sum(a == b for a, b in zip(outputs[name], outputs["padded generate"], strict=True))
        print(
            f"  {name:<30}{len(prompts) * count / wall:7.1f} tokens/s "
            f"({best['padded generate'][0] / wall:.2f}x; by CPU time "
            f"{best['padded generate'][1] / cpu:.2f}x), {same} outputs as padded"
        )


def memory(arguments):
    print("Peak host memory that loading in fp32 and 4 tokens add:")
    before, plain = IMPORTS.format(name=arguments.model), None
    with tempfile.TemporaryDirectory(prefix="mylib-bench-") as folder:
        on_disk = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": folder}}
        for label, library, options in [
            ("transformers", "transformers", {}),
            ("mylib", "mylib", {}),
            ("mylib, int8", "mylib", {"quant": {"enabled": True}}),
            ("mylib, stage 3 on disk", "mylib", {"zero": on_disk}),
        ]:
            run = in_new_process(library, arguments.model, 4, before, dtype="float32", **options)
            plain = plain or run
            same = "the same tokens" if run[0] == plain[0] else "other tokens"
            print(f"  {label:<24}{run[3] / 1e6:6.0f} MB ({run[3] / plain[3]:.2f}x), {same}")


def main():
    parts = {part.__name__: part for part in (start, memory, batches)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--longest", type=int, default=256, help="tokens in the longest prompt")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--dtype", default="float32", help="of the batches")
    parser.add_argument("--skip-transformers-batching", action="store_true")
    arguments = parser.parse_args()
    os.environ.update(MYLIB_TRACKING="off", HF_HUB_DISABLE_TELEMETRY="1")
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
