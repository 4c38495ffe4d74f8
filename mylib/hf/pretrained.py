"""Loading a pretrained model so that no rank reads more of it than it keeps."""

import contextlib
import os
import warnings
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import nn

from mylib.config import Config
from mylib.errors import CheckpointError, MylibError
from mylib.hf.lazy_parameters import lazy_like, replace_parameters, untie_where_stored_apart
from mylib.hf.skeleton import build_skeleton, hub_options
from mylib.hf.weight_files import find_weights
from mylib.hf.weight_mapping import Source, find_sources
from mylib.hf.weight_packing import Packer, quantizer_for


def from_pretrained(
    name: str | os.PathLike[str],
    config: Any = None,
    *,
    model_class: Any = None,
    model_config: Any = None,
    dtype: torch.dtype | str | None = None,
    ignore_mismatched_sizes: bool = False,
    variant: str | None = None,
    quantization_config: Any = None,
    **options: Any,
) -> Any:
    """A transformers model whose weights stay in their files until an engine takes its shards.

    `config` is the training config or the TrainingArguments; its precision is the default dtype.
    `model_class` is a class such as `AutoModelForSequenceClassification`, by default the one that
    the weights were saved from. `options` are transformers', such as `revision` or `num_labels`.
    `quantization_config` is a `BitsAndBytesConfig` for 4 bits.
    """
    if isinstance(config, transformers.PretrainedConfig):
        config, model_config = None, config
    dtype = options.pop("torch_dtype", dtype)
    for needless in ("low_cpu_mem_usage", "use_safetensors"):
        options.pop(needless, None)
    hub = hub_options(options)
    model = build_skeleton(name, model_class, model_config, _dtype(config, dtype), **options)
    quantizer = quantizer_for(name, model.config, quantization_config)
    if not (files := find_weights(name, variant, **hub)):
        raise CheckpointError(
            f"{name} has no model.safetensors or index of such files. Load it with transformers' "
            "own from_pretrained, whose save_pretrained writes them."
        )
    sources = find_sources(model, files)
    packer = Packer(model, quantizer, files) if quantizer else None
    sources = packer.read_scales(sources) if packer else sources
    sources = _matching(model, sources, name, ignore_mismatched_sizes)
    _start_afresh(model, sources, name)
    _attach(model, packer.pack(sources) if packer else sources)
    if model.can_generate():
        with contextlib.suppress(OSError):  # Most models have no file of their own for this.
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    return model.eval()


def _dtype(config: Any, asked: torch.dtype | str | None) -> torch.dtype | None:
    if config is None:  # Merely naming TrainingArguments imports much of the Trainer.
        bf16 = fp16 = False
    elif isinstance(config, transformers.TrainingArguments):
        bf16, fp16 = config.bf16, config.fp16
    else:
        loaded = Config.load(config or {})
        bf16, fp16 = loaded.bf16.enabled is True, loaded.fp16.enabled is True
    if asked == "auto":
        return None
    if asked is None:
        return torch.bfloat16 if bf16 else torch.float16 if fp16 else torch.float32
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype):
        raise MylibError(f"dtype is {asked!r}; give one such as torch.bfloat16 or 'bfloat16'.")
    return dtype


def _matching(
    model: nn.Module, sources: dict[str, Source], name: object, ignore_mismatched: bool
) -> dict[str, Source]:
    """The sources of the right shape, under every name of a tied parameter."""
    tensors = model.state_dict(keep_vars=True)
    wrong = [key for key, source in sources.items() if source.shape != tensors[key].shape]
    if wrong and not ignore_mismatched:
        lines = (f"{k}: {sources[k].shape}, not {tuple(tensors[k].shape)}" for k in wrong[:10])
        raise CheckpointError(
            f"{len(wrong)} tensors of {name} have other shapes than the model's. To start them "
            "afresh, pass ignore_mismatched_sizes=True.\n  " + "\n  ".join(lines)
        )
    sources = {key: source for key, source in sources.items() if key not in wrong}
    untie_where_stored_apart(model, {key: source.read for key, source in sources.items()})
    tensors = model.state_dict(keep_vars=True)
    found = {id(tensors[key]): source for key, source in sources.items()}
    if not found:
        raise CheckpointError(
            f"No tensor of {name} belongs to a {type(model).__name__}. Pass the right model_class."
        )
    return {key: found[id(tensor)] for key, tensor in tensors.items() if id(tensor) in found}


def _start_afresh(model: Any, stored: Collection[str], name: object) -> None:
    """Initialize what the files lack, such as a new head, by the model's own rules."""
    fresh = {key: p for key, p in model.named_parameters() if key not in stored}
    if not fresh:
        return
    warnings.warn(f"{name} has no {', '.join(fresh)}: they start untrained.", stacklevel=3)
    replace_parameters(
        model, fresh, lambda _, old: nn.Parameter(torch.zeros_like(old, device="cpu"))
    )
    for module in model.modules():
        module._is_hf_initialized = False
        is_fresh = any(not p.is_meta for p in module.parameters(recurse=False))
        if is_fresh and hasattr(module, "reset_parameters"):
            module.reset_parameters()
    # The other parameters are still on the meta device, where this costs nothing.
    if hasattr(model, "initialize_weights"):
        model.initialize_weights()
    else:
        model.apply(model._initialize_weights)


def _attach(model: nn.Module, sources: dict[str, Source]) -> None:
    stored = {key: p for key, p in model.named_parameters() if key in sources}
    replace_parameters(model, stored, lambda key, old: lazy_like(old, sources[key].read))
    for key, buffer in model.named_buffers():
        if buffer.is_meta:
            raise MylibError(
                f"The buffer {key} is computed from weights, so {type(model).__name__} can't be "
                "loaded in shards. Load it with transformers' own from_pretrained."
            )
        if key in sources:
            buffer.copy_(sources[key].read(0, buffer.numel()).view(buffer.shape))
    for module in model.modules():
        # Or resizing the embeddings would initialize everything again.
        vars(module)["_is_hf_initialized"] = True
