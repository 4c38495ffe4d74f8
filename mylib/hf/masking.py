"""Keeps tokens and passwords out of the files that transformers writes beside the weights."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from transformers import PretrainedConfig

from mylib.checkpoint import values
from mylib.engine.redaction import encode_without_secrets
from mylib.errors import CheckpointError


def masked_arguments(args: Any) -> Any:
    """Trainer pickles its arguments into each folder, and they may hold the Hub's token."""
    twin = copy.copy(args)
    vars(twin).update({name: None for name in vars(args) if name.endswith("hub_token")})
    vars(twin).update(_masked(twin, "the training arguments"))
    return twin


@contextmanager
def masking_configs(model: Any) -> Iterator[None]:
    """In place, as the model writes them itself. To edit its files would expose them meanwhile."""
    configs = [getattr(model, name, None) for name in ("config", "generation_config")]
    configs += getattr(model, "peft_config", {}).values()
    with ExitStack() as stack:
        while configs:
            if hasattr(config := configs.pop(), "to_dict"):
                settings, masked = vars(config), _masked(config, "the model's config")
                configs += [v for v in settings.values() if isinstance(v, PretrainedConfig)]
                stack.callback(settings.update, {name: settings[name] for name in masked})
                settings.update(masked)
        yield


def _masked(settings: Any, label: str) -> dict[str, Any]:
    masked: dict[str, Any] = {}
    for name, value in vars(settings).items():
        if type(value) in (str, list, tuple, dict):
            with suppress(CheckpointError):  # It holds objects, such as enums, and no plain text.
                encoded = encode_without_secrets({name: value}, label)
                masked.update(values.decode(encoded.__getitem__))
    return masked
