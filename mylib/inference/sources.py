"""Opening a model by its name, folder or checkpoint, with its weights still in their files."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from copy import deepcopy
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mylib import hf
from mylib.errors import CheckpointError, MylibError
from mylib.hf.lazy_parameters import lazy_like, replace_parameters, untie_where_stored_apart
from mylib.hf.versions import require
from mylib.zero.storage.filling import RangeReader

# A stored tensor's shape, and a function that reads a range of its elements.
Stored = tuple[tuple[int, ...], RangeReader]


def open_model(name: str, dtype: torch.dtype | None, files: ExitStack) -> Any:
    """A transformers model. Its weights can be read until `files` is closed."""
    require(f"Loading {name}", "transformers")
    if is_adapter(name):
        return _with_own_base(name, dtype)
    if not _is_checkpoint(name):
        return hf.from_pretrained(name, dtype=dtype or "auto")
    import transformers

    from mylib.checkpoint.manifest import MODEL_CONFIG
    from mylib.hf.skeleton import build_skeleton

    reader = _open_checkpoint(name, files)
    if not reader.has_value(MODEL_CONFIG):
        raise CheckpointError(
            f"The checkpoint in {name} doesn't say how to build its model, as it is DeepSpeed's, "
            "an adapter's, or not of a transformers model. Build the model, and pass it with "
            f"checkpoint={name!r}. For an adapter, wrap the model with peft first."
        )
    model_config = transformers.AutoConfig.for_model(**reader.value(MODEL_CONFIG))
    model = build_skeleton(name, model_config=model_config, dtype=dtype)
    _attach(model, _tensors_of(reader), name)
    return model


def load_weights(model: nn.Module, name: str, files: ExitStack) -> None:
    """Replaces the model's weights, which may be on the meta device, with those that `name` has."""
    if _is_checkpoint(name):
        _attach(model, _tensors_of(_open_checkpoint(name, files)), name)
        return
    is_transformers_model = hasattr(model, "base_model_prefix")
    if Path(name).is_file() or not is_transformers_model:
        raise CheckpointError(
            f"checkpoint is {name}, which isn't a folder that save_checkpoint wrote. For a "
            "transformers model it may also be a folder that save_pretrained wrote, or a hub name."
        )
    from mylib.hf.weight_files import find_weights
    from mylib.hf.weight_mapping import find_sources

    try:
        weights = find_weights(name)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"checkpoint is {name}, which can't be opened: {error}") from error
    if not weights:
        raise CheckpointError(
            f"checkpoint is {name}, where no save and no model.safetensors were found. Check the "
            "path, or load the model with transformers' from_pretrained and leave the key out."
        )
    sources = find_sources(model, weights)
    _attach(model, {key: (each.shape, each.read) for key, each in sources.items()}, name)


def is_adapter(name: str) -> bool:
    return os.path.isfile(Path(name, "adapter_config.json"))  # noqa: PTH113 (long names)


def add_adapter(model: nn.Module, folder: str) -> Any:
    """The model inside peft's wrapper. Weights that are still in files stay there."""
    if hasattr(model, "peft_config"):
        raise CheckpointError(
            f"checkpoint is the adapter {folder}, but the model has one already. Give "
            "init_inference the model without it."
        )
    check_has_values(model)
    return _import_peft(folder).PeftModel.from_pretrained(model, folder, torch_device="cpu")


def _with_own_base(folder: str, dtype: torch.dtype | None) -> Any:
    import transformers

    adapter = _import_peft(folder).PeftConfig.from_pretrained(folder)
    name = adapter.base_model_name_or_path
    # For another task, the base needs a head whose size the adapter doesn't record.
    if not name or adapter.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise CheckpointError(
            f"The adapter in {folder} doesn't say how to build its base model. Give "
            f"init_inference that model, with checkpoint={folder!r}."
        )
    base = hf.from_pretrained(name, dtype=dtype or "auto", revision=adapter.revision)
    # Training may have added a token that ends an answer.
    if Path(folder, "generation_config.json").exists():
        base.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if Path(folder, "tokenizer_config.json").exists():
        base.config.name_or_path = folder
    return add_adapter(base, folder)


def _import_peft(folder: str) -> Any:
    try:
        return import_module("peft")
    except ImportError as error:
        raise MylibError(f"{folder} is an adapter, which needs peft. Install it.") from error


def _is_checkpoint(name: str) -> bool:
    if not os.path.isdir(name) or Path(name, "config.json").exists():  # noqa: PTH112 (long names)
        return False
    from mylib.checkpoint import saves

    return bool(saves(name))


def _open_checkpoint(folder: str, files: ExitStack) -> Any:
    from mylib.checkpoint import exporting

    return files.enter_context(closing(exporting.open_model(folder, None)))


def _tensors_of(reader: Any) -> dict[str, Stored]:
    def read(key: str, name: str, start: int, stop: int) -> Tensor:
        run = torch.empty(stop - start, dtype=reader.dtype_of(reader.tensors[key][name]))
        reader.fill(key, name, start, run)
        return run

    places = reader.manifest.model_tensors()
    stored = {
        (key, name): (tuple(reader.tensors[key][name].shape), partial(read, key, name))
        for key, name in places.values()
    }
    return {alias: stored[place] for alias, place in places.items()}


def _attach(model: nn.Module, stored: Mapping[str, Stored], origin: str) -> None:
    """Reads the buffers now, and makes each parameter read its values when it is placed."""
    shapes = {name: each.shape for name, each in model.named_parameters(remove_duplicate=False)}
    fitting = {name: read for name, (shape, read) in stored.items() if shapes.get(name) == shape}
    untie_where_stored_apart(model, fitting)
    state = model.state_dict(keep_vars=True)
    tensors = {name: each for name, each in state.items() if isinstance(each, Tensor)}
    readers = {id(tensors[name]): read for name, (_, read) in stored.items() if name in tensors}
    problems = [f"{name} isn't in the model" for name in stored if name not in tensors]
    for name, tensor in tensors.items():
        if name in stored and stored[name][0] != tensor.shape:
            problems.append(f"{name} has shape {stored[name][0]}, not {tuple(tensor.shape)}")
        # A save may leave out the frozen weights, which the model then has to have already.
        elif id(tensor) not in readers and (tensor.is_meta or tensor.requires_grad):
            problems.append(f"{name} is missing")
    if problems or not readers:
        wrapper = ", inside peft's wrapper" if any(".lora_" in name for name in stored) else ""
        raise CheckpointError(
            f"The weights in {origin} aren't those of this {type(model).__name__}. Build the model "
            f"as it was when they were saved{wrapper}.\n  " + "\n  ".join(problems[:10])
        )
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if read := readers.get(id(buffer)):
            owner, _, attribute = name.rpartition(".")
            values = read(0, buffer.numel()).view(buffer.shape).to(buffer.dtype)
            setattr(model.get_submodule(owner), attribute, values)
    parameters = {name: each for name, each in model.named_parameters() if id(each) in readers}
    replace_parameters(model, parameters, lambda _, old: lazy_like(old, readers[id(old)]))
    _compute_meta_buffers(model)


def _compute_meta_buffers(model: Any) -> None:
    """No file holds some of a transformers model's buffers, such as its rotary angles."""
    empty = [name for name, each in model.named_buffers(remove_duplicate=False) if each.is_meta]
    if not empty or not hasattr(type(model), "config_class"):
        return
    from mylib.hf.skeleton import build_skeleton

    twin = build_skeleton(model.name_or_path, type(model), deepcopy(model.config), model.dtype)
    for name, buffer in twin.named_buffers(remove_duplicate=False):
        if name in empty:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)


def check_has_values(model: nn.Module) -> None:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    if names := [name for name, tensor in tensors if tensor.is_meta]:
        raise MylibError(
            f"These tensors are on the meta device, and have no values: {', '.join(names[:5])}. "
            "Give init_inference the model's name or folder in place of the model, or build the "
            "model inside mylib.OnDevice and give its weights as `checkpoint`."
        )
