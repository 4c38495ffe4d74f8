"""MYLIB_TEST_DEVICE is the switch: the tests run on the "cpu", a "simulated" GPU or a "gpu"."""

import os

CHOSEN = os.environ.get("MYLIB_TEST_DEVICE") or "cpu"
ON_GPU = CHOSEN != "cpu"
DEVICE = "cuda" if ON_GPU else "cpu"


def switch_on():
    """For this process, which hasn't imported torch yet, and for all that it starts."""
    if CHOSEN not in ("cpu", "simulated", "gpu"):
        raise SystemExit(f"MYLIB_TEST_DEVICE is {CHOSEN!r}. Set it to cpu, simulated or gpu.")
    # Asking the driver whether there is a GPU would make CUDA unusable in forked ranks.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if CHOSEN == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif CHOSEN == "simulated" and not is_simulated():
        from tests.simulated_gpu import build, startup

        os.environ.setdefault("SIMULATED_GPUS", "3")
        os.environ.update(build.variables())
        startup.await_torch()


def is_simulated():
    return "SIMULATED_GPU_BUILD" in os.environ


def variables_for(ranks):
    """With too few GPUs the ranks share them, which NCCL doesn't allow."""
    if not ON_GPU:
        return {}
    import torch

    return {"MYLIB_TRANSPORT": "gloo"} if ranks > torch.cuda.device_count() else {}
