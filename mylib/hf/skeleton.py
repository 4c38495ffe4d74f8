"""A transformers model with its shapes, ties and buffers, but no weights."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers

from mylib.errors import MylibError
from mylib.hf.lazy_parameters import meta_parameters

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in HUB_OPTIONS if name in options}


def build_skeleton(
    name: str | os.PathLike[str],
    model_class: Any = None,
    model_config: Any = None,
    dtype: torch.dtype | None = torch.float32,
    **options: Any,
) -> Any:
    """The model that `name` describes, with its parameters on the meta device.

    `options` are those of transformers' `from_pretrained`: where to look, and changes to the
    model's config. With no `dtype`, it has the one that it was saved in.
    """
    choices = {k: options.pop(k) for k in list(options) if k.endswith("_implementation")}
    trusted = options.pop("trust_remote_code", False)
    if model_config is None:
        model_config, unused = _read_config(name, trust_remote_code=trusted, **options)
        if unknown := sorted(set(unused) - {*HUB_OPTIONS, "name_or_path", "trust_remote_code"}):
            raise MylibError(
                f"The config of {name} has no {' or '.join(unknown)}, and sharded loading takes no "
                "such option. Remove it, or load the model with transformers' own from_pretrained."
            )
    model_config.name_or_path = os.fspath(name)
    model_class = model_class or _class_of(model_config)
    # The keyword was renamed in 4.56. An older release takes the new one from a newer file.
    keyword = "dtype" if hasattr(transformers.PretrainedConfig(), "dtype") else "torch_dtype"
    choices[keyword] = dtype or getattr(model_config, keyword) or torch.float32
    with meta_parameters():
        if hasattr(model_class, "_from_config"):
            model = model_class._from_config(model_config, **choices)
        else:
            model = model_class.from_config(model_config, trust_remote_code=trusted, **choices)
        model.tie_weights()
    return model


def _read_config(name: str | os.PathLike[str], **options: Any) -> Any:
    folder = Path(name, options.get("subfolder") or "")
    # transformers 4 would guess a kind of model from the folder's name.
    if folder.is_dir() and not (folder / "config.json").exists():
        raise MylibError(f"{folder} has no config.json. Give a folder that save_pretrained wrote.")
    try:
        return transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **options)
    except Exception as error:  # Each model's own class reads it, and may raise anything.
        raise MylibError(f"Can't read a model's config.json from {name}: {error}") from error


def _class_of(model_config: Any) -> Any:
    """The class that the weights were saved from."""
    saved_from = (model_config.architectures or [""])[0]
    if found := getattr(transformers, saved_from, None):
        return found
    for automatic, code in getattr(model_config, "auto_map", {}).items():
        if automatic.startswith("AutoModel") and code.endswith(f".{saved_from}"):
            return getattr(transformers, automatic)
    return transformers.AutoModel
