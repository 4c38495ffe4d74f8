"""Old spellings, rewritten as today's before a config is checked."""

from collections.abc import Mapping
from typing import Any

from mylib.config.fields import value_at
from mylib.config.problems import Problem
from mylib.config.zero import Zero

_ZERO = "zero_optimization."

RENAMED = {
    "bfloat16": "bf16",
    "bf16.check_overflow": "bf16.check_grad_overflow",
    "aio.thread_count": "aio.intra_op_parallelism",
    "optimizer.params.adamw_mode": "optimizer.params.adam_w_mode",
    f"{_ZERO}mics_shard_size": f"{_ZERO}shard_ranks",
    f"{_ZERO}allgather_size": f"{_ZERO}allgather_bucket_size",
    f"{_ZERO}stage3_gather_fp16_weights_on_model_save": (
        f"{_ZERO}stage3_gather_16bit_weights_on_model_save"
    ),
    **{
        _ZERO + name.removeprefix("stage3_"): _ZERO + name
        for name in Zero.model_fields
        if name.startswith("stage3_")
    },
}

# Each of these switches, when true, stands for `device: cpu` in its block.
OFFLOAD_SWITCHES = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}
PIN_SWITCH = "cpu_offload_use_pin_memory"

# JSON has no comments, so people write them as keys.
COMMENT_KEY = r"^(_|#|//|\$schema$|comments?$)"


def modernize(document: dict[str, Any]) -> list[Problem]:
    """Rewrites `document` in place. Two spellings of one key that disagree are a problem."""
    if isinstance(document.get("zero_optimization"), bool):
        document["zero_optimization"] = {"stage": int(document["zero_optimization"])}
    if value_at(document, f"{_ZERO}mics_shard_size") in (-1, 0):  # DeepSpeed's ways to say "off".
        del document["zero_optimization"]["mics_shard_size"]
    problems = [problem for old, new in RENAMED.items() for problem in _rename(document, old, new)]
    if isinstance(zero := document.get("zero_optimization"), dict):
        problems += _modernize_offload(zero)
    return problems


def _rename(document: dict[str, Any], old: str, new: str) -> list[Problem]:
    parent, _, old_name = old.rpartition(".")
    block = value_at(document, parent) if parent else document
    if not isinstance(block, dict) or old_name not in block:
        return []
    value = block.pop(old_name)
    if block.setdefault(new.rpartition(".")[2], value) != value:
        return [Problem(old, f"is an old spelling of {new}, and they disagree; keep one")]
    return []


def _modernize_offload(zero: dict[str, Any]) -> list[Problem]:
    switches = {name: zero.pop(name, None) for name in (*OFFLOAD_SWITCHES, PIN_SWITCH)}
    problems = [
        Problem(_ZERO + name, f"should be true or false, not {value!r}")
        for name, value in switches.items()
        if value not in (True, False, None, "auto")
    ]
    for name, target in OFFLOAD_SWITCHES.items():
        if switches[name] not in (True, 1):
            continue
        block = zero.get(target) or {}
        if not isinstance(block, Mapping):
            continue
        pin = {} if switches[PIN_SWITCH] is None else {"pin_memory": switches[PIN_SWITCH]}
        zero[target] = {"device": "cpu", **pin, **block}
        if zero[target]["device"] == "none":
            problems.append(Problem(_ZERO + name, f"is true, but {target}.device is 'none'"))
    return problems
