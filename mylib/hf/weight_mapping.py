"""Where each of a model's tensors comes from, as the files may name and cut them otherwise."""

import re
from collections import defaultdict
from collections.abc import Callable, Container
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from mylib.hf.weight_files import Stored

Read = Callable[[int, int], torch.Tensor]

_LEGACY_NAMES = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}
_WEIGHT_NORM_NAMES = {
    r"weight_g$": "parametrizations.weight.original0",
    r"weight_v$": "parametrizations.weight.original1",
}


class Source(NamedTuple):
    shape: tuple[int, ...]
    read: Read
    key: str | None = None  # In the files, unless it is made from several tensors or part of one.


def find_sources(model: Any, files: dict[str, Stored]) -> dict[str, Source]:
    """A source for each key of the model's state dict that the files can fill."""
    if find_spec("transformers.core_model_loading"):
        return _converted(model, files)
    wanted = model.state_dict()
    names = {_renamed(model, key, wanted): Source(s.shape, s.read, key) for key, s in files.items()}
    return {name: source for name, source in names.items() if name in wanted}


def _renamed(model: Any, key: str, wanted: Container[str]) -> str:
    """transformers 4 only renames."""
    renamed = key
    moves = getattr(model, "_checkpoint_conversion_mapping", {})
    for pattern, replacement in (moves | _LEGACY_NAMES | _WEIGHT_NORM_NAMES).items():
        renamed = re.sub(pattern, replacement, renamed)
    prefix = f"{model.base_model_prefix}."
    names = (n for k in (renamed, key) for n in (k, prefix + k, k.removeprefix(prefix)))
    return next((name for name in names if name in wanted), key)


@dataclass(eq=False)
class _Conversion:
    """Stored tensors that transformers 5 merges or splits, such as one layer's experts."""

    model: Any
    target: str
    converter: Any
    inputs: list[tuple[str, str, Stored]]

    def run(self, load: Callable[[Stored], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = deepcopy(self.converter)
        for key, pattern, stored in self.inputs:
            converter.add_tensor(self.target, key, pattern, partial(load, stored))
        outputs = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: out[0] if isinstance(out, list) else out for name, out in outputs.items()}


def _converted(model: Any, files: dict[str, Stored]) -> dict[str, Source]:
    loading = import_module("transformers.core_model_loading")
    rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    wanted, prefix = model.state_dict(), model.base_model_prefix
    sources, inputs = {}, defaultdict(list)
    for key in sorted(files, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted:
            name, pattern = loading.rename_source_key(key, [], [], prefix, wanted)
        if name in wanted and pattern is None:
            sources[name] = Source(files[key].shape, files[key].read, key)
        elif name in wanted:
            inputs[name].append((key, pattern, files[key]))
    # With this, save_pretrained writes the files' own names again.
    model._weight_conversions = [r for r in rules if not hasattr(r, "was_used") or r.was_used()]

    @lru_cache(maxsize=1)
    def outputs_of(conversion: _Conversion) -> dict[str, torch.Tensor]:
        return {name: out.flatten() for name, out in conversion.run(Stored.whole).items()}

    def read(conversion: _Conversion, name: str, start: int, stop: int) -> torch.Tensor:
        return outputs_of(conversion)[name][start:stop].clone()

    for target, parts in inputs.items():
        converter = next(rule for rule in converters if parts[0][1] in rule.source_patterns)
        conversion = _Conversion(model, target, converter, parts)
        shapes = conversion.run(lambda s: torch.empty(s.shape, dtype=s.dtype, device="meta"))
        for name, tensor in shapes.items():
            if name in wanted:
                sources[name] = Source(tuple(tensor.shape), partial(read, conversion, name))
    return sources
