"""A fast ZeRO training runtime for notebooks and cloud platforms.

Names load on first use, so that `bootstrap` can choose a torch before anything imports one.
"""

import os
from importlib import import_module

from mylib import (
    extra_names,
    shielding,  # noqa: F401  # It must see the loaders that start before `initialize`.
)
from mylib.compat import aliases as _aliases
from mylib.compat import stand_in as _stand_in
from mylib.compat.stand_in import replace_deepspeed
from mylib.errors import (
    BuildError,
    CheckpointError,
    ConfigError,
    DataError,
    MylibError,
    ProfileError,
    RestartRequired,
    RunFailed,
)

__version__ = "0.1.0"

_HOMES = {
    "bootstrap": "mylib.environment",
    "report": "mylib.environment",
    "Report": "mylib.environment",
    "Config": "mylib.config",
    "finetune": "mylib.finetuning",
    "initialize": "mylib.engine.initialize",
    "init_inference": "mylib.inference",
    "launch": "mylib.launcher",
    "Run": "mylib.launcher",
    "panel": "mylib.widgets",
    "launch_job": "mylib.widgets",
    "plan": "mylib.planner",
}
_SUBPACKAGES = (
    "activations",
    "checkpoint",
    "comm",
    "events",
    "finetuning",
    "hf",
    "inference",
    "ops",
    "optim",
    "sequence",
    "zero",
)

# This is the one place that names `compat`, which gives the packages DeepSpeed's spellings.
_aliases.install()
if os.environ.get(_stand_in.VARIABLE) == "1":
    _stand_in.install()

__all__ = [
    "BuildError",
    "CheckpointError",
    "ConfigError",
    "DataError",
    "MylibError",
    "ProfileError",
    "RestartRequired",
    "RunFailed",
    "replace_deepspeed",
]


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _SUBPACKAGES:
        return import_module(f"mylib.{name}")
    return extra_names.getattr_for(__name__)(name)


def __dir__() -> list[str]:
    return sorted({*__all__, *_HOMES, *_SUBPACKAGES})
