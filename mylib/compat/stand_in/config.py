"""What libraries put in a config, and DeepSpeed lets pass."""

from typing import Any

from mylib.config import Config
from mylib.errors import ConfigError


def as_deepspeed_reads(source: Any) -> Any:
    """TRL adds keys with dots in them at the top level, where DeepSpeed never looks."""
    if not isinstance(source, dict):
        return source
    return {key: value for key, value in source.items() if "." not in str(key)}


def from_library(source: dict[str, Any], library: str, optimizer: object) -> Config:
    """For a library that keeps its own count of steps and its own place in the data."""
    if optimizer is None and not source.get("optimizer"):
        # A model that is only evaluated gets the config for training, less the optimizer.
        source = source | {"scheduler": None}
    # accelerate adds this key, so the user shouldn't be told that it is ignored.
    source = {key: value for key, value in source.items() if key != "zero_allow_untested_optimizer"}
    config = Config.load(source)
    if config.checkpoint.dir:
        raise ConfigError(
            f"The config has a checkpoint.dir, but {library} wouldn't know that the engine had "
            "resumed from it. Remove that key and use the library's own checkpoints, or use the "
            "Trainer or the Accelerator of mylib.hf."
        )
    if config.value("sequence_parallel_size") not in (None, 1, "auto"):
        raise ConfigError(
            f"The config has a sequence_parallel_size, but {library} would give each rank of a "
            "group another batch. Remove that key, or use mylib.hf.Trainer."
        )
    return config
