"""Which optimizers can keep 8-bit state and compact master weights, and on which curves."""

import logging
from collections.abc import Sequence

from torch.optim import Optimizer

from mylib.errors import ConfigError
from mylib.ops import Curve
from mylib.ops.rules import Compactable
from mylib.optim import low_bit
from mylib.zero.plan.settings import Settings
from mylib.zero.update.fused import rules_of

_log = logging.getLogger("mylib")


def state_bits(optimizer: Optimizer, settings: Settings) -> int:
    return 8 if low_bit.is_8_bit(optimizer) else settings.state_bits


def state_curves(optimizer: Optimizer, keys: Sequence[str], settings: Settings) -> dict[str, Curve]:
    if state_bits(optimizer, settings) == 32:
        return {}
    return {k: Curve.SECOND_MOMENT if k == "exp_avg_sq" else Curve.FIRST_MOMENT for k in keys}


def check_bit_widths(optimizer: Optimizer, settings: Settings) -> None:
    for entry in optimizer.state.values():
        low_bit.check_entry(optimizer, entry)
    bits = {"optimizer_state_bits": settings.state_bits, "master_weight_bits": settings.master_bits}
    asked = [f"zero_optimization.{key} is {value}" for key, value in bits.items() if value != 32]
    if asked and not all(isinstance(rule, Compactable) for rule in rules_of(optimizer)):
        has_amsgrad = any(group.get("amsgrad") for group in optimizer.param_groups)
        name = type(optimizer).__name__ + (" with amsgrad" if has_amsgrad else "")
        raise ConfigError(
            f"{' and '.join(asked)}, which works with Adam, AdamW, Lion and Muon, and the "
            f"optimizer is {name}. Use one of those, or set the bits to 32."
        )


def announce_substitution(optimizer: Optimizer) -> None:
    if library := low_bit.library_of(optimizer):
        is_8_bit = low_bit.is_8_bit(optimizer)
        _log.warning(
            "mylib takes the steps of %s's %s with its own sharded kernel%s.%s",
            library,
            type(optimizer).__name__,
            ", as with zero_optimization.optimizer_state_bits: 8" * is_8_bit,
            " It doesn't page: to keep the state off the GPU, use offload_optimizer."
            * getattr(optimizer, "is_paged", False),
        )
