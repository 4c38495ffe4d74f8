"""Making a model fit: the stage for "auto", and what to advise when memory is short.

A lossy setting is only ever offered.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mylib.config.fields import value_at
from mylib.config.memory import Machine, ModelShape, Strategy, estimate


def choose_stage(shape: ModelShape, config: Any, ranks: int, machine: Machine) -> int:
    """The fastest stage that fits with the config's placement, or else the smallest, 3."""
    strategy = Strategy.of(config, ranks, gpu=machine.gpu)
    if strategy.parameter_place != "device" or strategy.quantizes_frozen:
        return 3
    # Stage 1 moves no more bytes than stage 0, and splits the update between the ranks.
    for stage in (1, 2):
        if estimate(shape, replace(strategy, stage=stage), ranks).fits(machine):
            return stage
    return 3


def next_step(config: Any, ranks: int, *, gpu: bool = True) -> str:
    """What to try after running out of memory."""
    strategy = Strategy.of(config, ranks)
    _, keys = with_fewer_bits(strategy)
    offer = f" You can also set {keys}." if keys else ""
    values = config if isinstance(config, Mapping) else config.to_dict()
    switches = ("chunked_loss", "recompute", "tiled_mlp", *["offload"] * gpu)
    keys_off = [
        key for name in switches if value_at(values, key := f"activations.{name}") is not True
    ]
    switching = f"turn on, in this order, {', '.join(keys_off)}; or " if keys_off else ""
    return (
        f"{next_saving(strategy, ranks, gpu)}{offer} If the activations are what is large, "
        f"{switching}lower train_micro_batch_size_per_gpu and raise gradient_accumulation_steps. "
        "mylib.plan(model, batch=...) shows what fits."
    )


def next_saving(strategy: Strategy, ranks: int, gpu: bool) -> str:
    """The cheapest exact way to need less memory."""
    if ranks > 1 and strategy.stage < 3:
        sharded = ("optimizer's state", "gradients", "weights")[strategy.stage]
        return f"Set zero_optimization.stage to {strategy.stage + 1}, to shard the {sharded}."
    target = "cpu" if gpu else "nvme"
    for block, place, stage in (
        ("offload_optimizer", strategy.optimizer_place, 2),
        ("offload_param", strategy.weights_place, 3),
    ):
        if place == "device" or (place == "host" and not gpu):
            staged = f" and its stage to {stage}" if strategy.stage < stage else ""
            return f'Set zero_optimization.{block}.device to "{target}"{staged}.'
    return "All that can be offloaded is: use more ranks, or train fewer parameters, as with LoRA."


def with_fewer_bits(strategy: Strategy, shape: ModelShape | None = None) -> tuple[Strategy, str]:
    """The strategy with each lossy saving that suits it, and those settings in words, if any."""
    is_mostly_frozen = shape is not None and shape.trainable < shape.parameters / 10
    keys: dict[str, Any] = {}
    if shape and is_mostly_frozen and not shape.packed and not strategy.quantizes_frozen:
        keys["zero_quantized_nontrainable_weights"] = True
        strategy = replace(strategy, quantizes_frozen=True)
    if not is_mostly_frozen and strategy.can_compact_state and strategy.state_bits == 32:
        keys["optimizer_state_bits"] = 8
        strategy = replace(strategy, state_bits=8)
    if not is_mostly_frozen and strategy.can_compact_masters and strategy.master_bits == 32:
        keys["master_weight_bits"] = 24
        strategy = replace(strategy, master_bits=24)
    words = " and ".join(f"zero_optimization.{k} to {json.dumps(v)}" for k, v in keys.items())
    return strategy, words and f"{words}, which is slightly lossy"


def lossy_offer(shape: ModelShape, strategy: Strategy, ranks: int, machine: Machine) -> str | None:
    """If the strategy doesn't fit, and would with fewer bits."""
    compact, keys = with_fewer_bits(strategy, shape)
    exact_fits, compact_fits = (
        estimate(shape, s, ranks).fits(machine) for s in (strategy, compact)
    )
    return f"It would fit if you set {keys}." if compact_fits and not exact_fits else None
