"""How long a sequence fits, and which of the `activations` switches to advise."""

import math
from collections.abc import Callable, Iterator

from mylib.config import Config
from mylib.config.memory import USABLE, Estimate, Machine

# Cheapest first. The chunked loss takes no more arithmetic, recompute takes a second forward pass,
# tiling beside it takes no third, and offload takes the link to the host.
_SWITCH_SETS = (
    ("chunked_loss",),
    ("recompute",),
    ("chunked_loss", "recompute"),
    ("chunked_loss", "recompute", "tiled_mlp"),
    ("chunked_loss", "recompute", "tiled_mlp", "offload"),
)
_FIRST_LENGTH = 1024
_MOST_TOKENS = 10**8
_PRECISION = 1.02
_SECANT_STEPS = 8


def more_switches(config: Config, can_use: Callable[[str], bool]) -> Iterator[tuple[str, ...]]:
    """The keys to turn on beside the config's, from the cheapest set to the one that saves most."""
    usable = [name for name in _SWITCH_SETS[-1] if config.activations[name] is not True]
    usable = list(filter(can_use, usable))
    sets = (
        tuple(f"activations.{name}" for name in names if name in usable) for names in _SWITCH_SETS
    )
    return filter(None, dict.fromkeys(sets))


def in_words(keys: tuple[str, ...]) -> str:
    *others, last = keys
    return f"{', '.join(others)} and {last}" if others else last


def fullness(memory: Estimate, machine: Machine) -> float:
    """Of the fullest kind of memory. It is 1 where an option with activations just fits."""
    device, host = memory.total("device"), memory.total("host")
    shares = (device + host * (not machine.gpu)) / machine.device, host / machine.host
    return max(shares) / USABLE


def longest_length(fullness_at: Callable[[int], float]) -> int:
    """Within 2%, or 0. Each call traces the model, so this follows the secant to need few."""
    fits, fails, length = 0, _MOST_TOKENS, _FIRST_LENGTH
    tried: list[tuple[int, float]] = []
    while fails > max(fits * _PRECISION, fits + 1):
        tried.append((length, fullness_at(length)))
        fits, fails = (length, fails) if tried[-1][1] <= 1 else (fits, length)
        guess = 2 * length if fails == _MOST_TOKENS else math.sqrt(max(fits, 1) * fails)
        if 1 < len(tried) <= _SECANT_STEPS and tried[-1][1] != tried[-2][1]:
            (before, was), (_, now) = tried[-2:]
            guess = length + (1 - now) * (length - before) / (now - was)
        # A guess that is right must still be followed by one on its other side.
        margin = math.sqrt(_PRECISION)
        guess = min(max(guess, fits * margin), fails / margin, 16 * length)
        length = min(max(round(guess), fits + 1), fails - 1)
    return fits
