"""Loads in shards the models that a trainer is given by name, as TRL's are."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import transformers
from packaging.version import Version

from mylib.errors import MylibError
from mylib.hf.pretrained import from_pretrained
from mylib.hf.skeleton import HUB_OPTIONS

_SUPPORTED = {*HUB_OPTIONS, "attn_implementation", "quantization_config", "trust_remote_code"}
# The engine places the model, and the others are the auto classes' notes to themselves.
_IGNORED = {"device_map", "_from_auto", "_commit_hash", "adapter_kwargs", "name_or_path"}
_DEFAULT_DTYPE = "auto" if Version(transformers.__version__).major >= 5 else "float32"


@contextmanager
def loading_in_shards() -> Iterator[None]:
    """Inside, transformers' `from_pretrained` is mylib's, for every model that mylib's can load."""
    base: Any = transformers.PreTrainedModel
    stock = inspect.getattr_static(base, "from_pretrained")

    def load(cls: type, /, *args: Any, **options: Any) -> Any:
        if len(args) == 1 and (translated := _translate(args[0], options)) is not None:
            # Such as for .bin files. If the fault is the user's, transformers reports it.
            with suppress(MylibError):
                return from_pretrained(args[0], model_class=cls, **translated)
        return stock.__func__(cls, *args, **options)

    base.from_pretrained = classmethod(load)
    try:
        yield
    finally:
        base.from_pretrained = stock


def _translate(name: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    """The options for mylib's loader, or None if it might give another model than transformers'."""
    given = {key: value for key, value in options.items() if value is not None}
    is_adapter = "_adapter_model_path" in given.get("adapter_kwargs", ())
    if name is None or is_adapter or Path(name, "adapter_config.json").exists():
        return None
    dtype = given.pop("dtype", given.pop("torch_dtype", _DEFAULT_DTYPE))
    config = given.pop("config", None)
    if given.keys() - _SUPPORTED - _IGNORED or isinstance(config, str | Path):
        return None
    kept = {key: given[key] for key in given.keys() & _SUPPORTED}
    return kept | {"dtype": dtype, "model_config": config}
