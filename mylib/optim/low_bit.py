"""bitsandbytes' and torchao's Adam and Lion, whose steps mylib's kernels take in their place.

Their own state is quantized in blocks of a whole parameter, so it can't be sharded. The optimizer
object stays the script's, and only its groups are read. Neither library is imported here.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from mylib import ops
from mylib.errors import MylibError

_TORCHAO_8_BIT = ("Adam8bit", "AdamW8bit")


def library_of(optimizer: Optimizer) -> str | None:
    """Which of the two has written the optimizer's arithmetic, if either has."""
    library = type(optimizer).step.__module__.partition(".")[0]
    return library if library in ("bitsandbytes", "torchao") else None


def is_8_bit(optimizer: Any) -> bool:
    if (library := library_of(optimizer)) == "bitsandbytes":
        return bool(optimizer.args.optim_bits == 8)
    return library == "torchao" and any(k.__name__ in _TORCHAO_8_BIT for k in type(optimizer).mro())


def rule_of(optimizer: Any, group: Mapping[str, Any]) -> ops.Adam | ops.Lion:
    name, is_adamw = _algorithm(optimizer, group)
    beta1, beta2 = map(float, group["betas"])
    lr, decay = float(group["lr"]), group["weight_decay"]
    if name == "lion":
        return ops.Lion(lr, beta1, beta2, decay)
    return ops.Adam(lr, beta1, beta2, group["eps"], decay, decoupled=is_adamw)


def check_entry(optimizer: Optimizer, entry: Mapping[str, Any]) -> None:
    """An entry of `optimizer.state` that the library made itself would be read as no state."""
    if (library := library_of(optimizer)) is None:
        return
    is_bitsandbytes = any(key == "state1" or key.startswith("__bnb") for key in entry)
    if is_bitsandbytes or type(entry.get("exp_avg")).__module__.startswith("torchao"):
        raise MylibError(
            f"{type(optimizer).__name__} holds state in {library}'s own format, from steps that "
            "it took without mylib. That can't be sharded. Call optimizer.state.clear() to start "
            "its moments afresh."
        )


def use_torchs_loading(optimizer: Optimizer) -> None:
    """bitsandbytes' `load_state_dict` runs no hooks, and rounds the state to the weights' dtype."""
    if library_of(optimizer) == "bitsandbytes":
        vars(optimizer)["load_state_dict"] = torch.optim.Optimizer.load_state_dict.__get__(
            optimizer
        )


def _algorithm(optimizer: Any, group: Mapping[str, Any]) -> tuple[str, bool]:
    """Its name, and whether the decay is decoupled, which in bitsandbytes even Adam's is."""
    library, options = library_of(optimizer), getattr(optimizer, "args", None)
    unusual = [name for name in ("max_unorm", "skip_zeros") if getattr(options, name, 0)]
    unusual += ["amsgrad"] * bool(group.get("amsgrad"))
    unusual += ["percentile_clipping"] * (getattr(options, "percentile_clipping", 100) < 100)
    if library == "bitsandbytes" and optimizer.optimizer_name in ("adam", "lion") and not unusual:
        return optimizer.optimizer_name, True
    if library == "torchao" and is_8_bit(optimizer) and not unusual:
        return "adam", getattr(optimizer, "is_adamw", "AdamW" in type(optimizer).__name__)
    raise MylibError(
        f"{library}'s {type(optimizer).__name__}{''.join(f' with {each}' for each in unusual)} "
        "keeps state that can't be sharded. Use its 8-bit AdamW, or torch's AdamW with "
        "zero_optimization.optimizer_state_bits set to 8."
    )
