"""Making a model fit: the stage and the groups for "auto", and what to advise when memory is short.

A lossy setting is only ever offered.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mylib.config.fields import value_at
from mylib.config.memory import Machine, ModelShape, Strategy, estimate
from mylib.config.traffic import DEFAULT_LINK_SPEED, predict

STAGE = "zero_optimization.stage"
SHARD_RANKS = "zero_optimization.shard_ranks"
HPZ = "zero_optimization.zero_hpz_partition_size"


def choose(
    shape: ModelShape,
    strategy: Strategy,
    ranks: int,
    machine: Machine,
    keys: Collection[str],
    link_speed: float = DEFAULT_LINK_SPEED,
) -> Strategy:
    """The fastest that fits and differs only in `keys`, or else the one that needs least memory."""
    stages = [strategy.stage]
    if STAGE in keys:
        # Stage 1 moves no more bytes than stage 0, and splits the update between the ranks.
        needs_3 = strategy.parameter_place != "device" or strategy.quantizes_frozen
        stages = [3] if needs_3 else [1, 2, 3]
    fitting = [
        layout
        for stage in stages
        for layout in _layouts(replace(strategy, stage=stage), ranks, keys)
        if estimate(shape, layout, ranks).fits(machine)
    ]
    if not fitting:
        return replace(strategy, stage=stages[-1])
    if (strategy.machine_ranks or ranks) >= ranks:
        return fitting[0]  # With no slow link, the lowest stage is the fastest.
    return min(fitting, key=lambda each: predict(shape, each, ranks, link_speed).seconds)


def open_keys(config: Any, *, unset_too: bool) -> list[str]:
    """Those of `shard_ranks` and hpZ that the config leaves to be chosen."""
    open_values = ("auto", None) if unset_too else ("auto",)
    return [key for key in (SHARD_RANKS, HPZ) if config.value(key) in open_values]


def settings_of(strategy: Strategy, keys: Collection[str]) -> dict[str, int | None]:
    """What `choose` has made of `keys`, for `Config.updated`."""
    hpz_ranks = strategy.hpz_ranks if strategy.hpz_ranks > 1 else None
    values = {STAGE: strategy.stage, SHARD_RANKS: strategy.shard_ranks, HPZ: hpz_ranks}
    return {key: values[key] for key in keys}


def _layouts(strategy: Strategy, ranks: int, keys: Collection[str]) -> Iterator[Strategy]:
    """Each exact way to divide the state between whole machines, the plainest first."""
    each = strategy.machine_ranks or ranks
    sizes = [strategy.shard_ranks]
    if SHARD_RANKS in keys and strategy.stage and ranks % each == 0:
        sizes += [size for size in range(each, ranks, each) if ranks % size == 0]
    for size in sizes:
        yield (grouped := replace(strategy, shard_ranks=size))
        with_copy = replace(grouped, hpz_ranks=each)
        if HPZ in keys and ranks % each == 0 and with_copy.keeps_secondary_copy(ranks):
            yield with_copy


def next_step(
    config: Any, ranks: int, *, gpu: bool = True, machine_ranks: int | None = None
) -> str:
    """What to try after running out of memory."""
    strategy = Strategy.of(config, ranks, machine_ranks=machine_ranks)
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
    if strategy.keeps_secondary_copy(ranks):
        return f"Remove {HPZ}, which keeps a second copy of the weights."
    if strategy.stage == 3 and strategy.sharded_over(ranks) < ranks:
        return f"Raise or remove {SHARD_RANKS}, to divide the state between more ranks."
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
