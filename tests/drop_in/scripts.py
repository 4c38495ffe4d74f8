"""What the tests' scripts share. With no config, a script runs without ZeRO."""

import torch

from mylib import comm
from tests.devices import ON_GPU
from tests.hf.scripts import settings, zero


def config_for(stage, offload=False, **keys):
    config = zero(stage, **keys)
    config |= dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu"], "auto")
    config |= dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping"], "auto")
    places = ["offload_optimizer", "offload_param"][: offload * (stage - 1)]
    config["zero_optimization"] |= {place: {"device": "cpu"} for place in places}
    return config


CONFIGS = {
    "stage 2": config_for(2),
    "stage 3": config_for(3),
    "stage 2 with offload": config_for(2, offload=True),
    "stage 3 with offload": config_for(3, offload=True),
}
# The simulated GPU is slow, so there only a library's first case takes all four.
SOME_CONFIGS = ["stage 2 with offload", "stage 3"] if ON_GPU else list(CONFIGS)


def arguments(kind, config, folder, **changes):
    comm.join()
    options = {"deepspeed": config} if config else {"use_cpu": True}
    return kind(**settings(folder, **{"bf16": False} | options | changes))


def saved(model, folder):
    model.save_pretrained(folder)
    return str(folder)


def on_disk(folder, name="model.safetensors"):
    from safetensors.torch import load_file

    return load_file(folder / name)


def prompt(device):
    return torch.tensor([[3, 4, 5]], device=device)
