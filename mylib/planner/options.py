"""Trying every stage and placement on some hardware, and choosing the fastest that fits."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mylib.config import Config, fitting
from mylib.config.memory import Machine, ModelShape, Place, Strategy, estimate
from mylib.config.traffic import DEFAULT_LINK_SPEED, predict
from mylib.planner.result import Option

# Fastest first. Disk costs more than the link to the host, and that more than the network. Stage 1
# sends what stage 0 does, but splits the update between the ranks.
_CANDIDATES: tuple[tuple[int, Place, Place], ...] = (
    (1, "device", "device"),
    (0, "device", "device"),
    (2, "device", "device"),
    (3, "device", "device"),
    (1, "host", "device"),
    (2, "host", "device"),
    (3, "host", "device"),
    (3, "host", "host"),
    (2, "disk", "device"),
    (3, "disk", "device"),
    (3, "disk", "disk"),
)
_DEVICE_NAMES = {"host": "cpu", "disk": "nvme"}


@dataclass(frozen=True)
class Cluster:
    """The hardware, and which of the keys for groups of ranks are the planner's to choose."""

    ranks: int
    machine: Machine
    machine_ranks: int | None = None
    keys: Sequence[str] = ()
    link_speed: float = DEFAULT_LINK_SPEED

    def strategy_of(self, config: Config) -> Strategy:
        gpu = self.machine.gpu
        return Strategy.of(config, self.ranks, gpu=gpu, machine_ranks=self.machine_ranks)

    def options(self, shape: ModelShape, base: Strategy) -> Iterator[Option]:
        """Each stage and placement, with the values of `keys` that are fastest for it."""
        for stage, optimizer, parameters in _CANDIDATES:
            if self.machine.gpu or "host" not in (optimizer, parameters):
                placed = replace(
                    base, stage=stage, optimizer_place=optimizer, parameter_place=parameters
                )
                yield self.option(shape, placed)

    def option(self, shape: ModelShape, placed: Strategy) -> Option:
        ranks, machine = self.ranks, self.machine
        strategy = fitting.choose(shape, placed, ranks, machine, self.keys, self.link_speed)
        memory = estimate(shape, strategy, ranks)
        traffic = predict(shape, strategy, ranks, self.link_speed)
        return Option(strategy, memory, traffic, memory.fits(machine))

    def fastest(self, options: Iterable[Option]) -> Option | None:
        """Of those that fit. Between machines, the link decides among those of equal offload."""
        fits = [option for option in options if option.fits]
        if not fits or not self.keys or (self.machine_ranks or self.ranks) >= self.ranks:
            return fits[0] if fits else None
        return min(fits, key=lambda option: (offload_depth(option), option.traffic.seconds))

    def config_for(self, base: Config, strategy: Strategy) -> dict[str, Any]:
        changes: dict[str, Any] = fitting.settings_of(strategy, [fitting.STAGE, *self.keys])
        for name, place in (
            ("offload_optimizer", strategy.optimizer_place),
            ("offload_param", strategy.parameter_place),
        ):
            block = f"zero_optimization.{name}"
            if place == "device":
                changes[block] = None
                continue
            changes[f"{block}.device"] = _DEVICE_NAMES[place]
            if place == "disk" and not base.value(f"{block}.nvme_path"):
                changes[f"{block}.nvme_path"] = os.curdir
        return base.updated(changes).to_dict()


def offload_depth(option: Option | None) -> tuple[float, ...]:
    """Not fitting at all is deepest."""
    return reading_order(option)[:2] if option else (math.inf,)


def reading_order(option: Option) -> tuple[int, int, int]:
    strategy, depth = option.strategy, ("device", "host", "disk").index
    return depth(strategy.optimizer_place), depth(strategy.parameter_place), strategy.stage
