"""Applying the config's `activations` block to a model."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from mylib.activations import structure
from mylib.activations.chunked_loss import ADVICE, ChunkedLoss
from mylib.activations.offload import HostLink, Offloaded
from mylib.activations.recompute import Recomputed, WithoutCache
from mylib.activations.tiled_mlp import TiledMlp, Verdicts
from mylib.activations.wrapping import ForwardWrapper, remove_wrappers
from mylib.config import Config
from mylib.errors import ConfigError
from mylib.zero.plan.units import find_units
from mylib.zero.storage.copier import copier_for


class Switches:
    """Making one finds the model's parts, or refuses the model. Only `apply` changes it."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        self._model, self._wanted = model, config.activations
        self._wrappers: list[ForwardWrapper] = []
        name, wanted = type(model).__name__, config.activations
        for_blocks = [key for key in ("recompute", "offload", "tiled_mlp") if wanted[key]]
        self._blocks = list(dict.fromkeys(structure.find_blocks(model))) if for_blocks else []
        if for_blocks and not self._blocks:
            raise ConfigError(
                f"activations.{for_blocks[0]} finds no repeated blocks in {name}. Keep them in an "
                "nn.ModuleList, as modules with layers of their own, or turn it off."
            )
        tiled_blocks = self._blocks if wanted.tiled_mlp else []
        self._mlps = list(dict.fromkeys(m for b in tiled_blocks for m in structure.find_mlps(b)))
        self._verdicts = Verdicts(model, self._mlps) if wanted.tiled_mlp else None
        self._language_models: list[Any] = []
        if wanted.chunked_loss:
            self._language_models = list(structure.find_language_models(model))
            if not self._language_models:
                raise ConfigError(
                    f"activations.chunked_loss doesn't fit {name}: it has no transformers model "
                    f"that takes `labels` and has `get_output_embeddings()`. {ADVICE}"
                )
        zero = config.zero_optimization
        if zero.stage == 3 and (self._mlps or self._language_models):
            self._check_units(
                find_units(model, zero.units, zero.stage3_param_persistence_threshold)
            )

    def apply(self, device: torch.device) -> None:
        copier = copier_for(device) if self._wanted.offload else None
        self.wrap(HostLink(device, copier) if copier else None, has_values=True)

    def wrap(self, link: HostLink | None, *, has_values: bool) -> None:
        """Without a `link` nothing is offloaded, and without values there are no trials."""
        remove_wrappers(self._model)  # Those of an earlier engine.
        verdicts, recompute = self._verdicts if has_values else None, self._wanted.recompute
        wrappers = self._wrappers
        wrappers += [TiledMlp(mlp, verdicts) for mlp in self._mlps]
        wrappers += [Recomputed(block) for block in self._blocks if recompute]
        wrappers += [Offloaded(block, link) for block in self._blocks if link]
        if recompute or link:
            wrappers += map(WithoutCache, structure.find_cache_users(self._model, {*self._blocks}))
        wrappers += [ChunkedLoss(each, is_checked=not has_values) for each in self._language_models]

    def adopt(self, wrapper: ForwardWrapper) -> None:
        """Have `remove` take away a later wrapper too, which would otherwise pin those under it."""
        self._wrappers.append(wrapper)

    def remove(self) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()

    def _check_units(self, units: Collection[nn.Module]) -> None:
        """A unit is gathered for each call, and ranks may have different numbers of tiles."""
        heads = [model.get_output_embeddings() for model in self._language_models]
        split = {each: "chunked_loss" for head in heads for each in head.modules()}
        split |= {each: "tiled_mlp" for m in self._mlps for each in m.modules() if each is not m}
        for name, module in self._model.named_modules():
            if module in split and module in units:
                raise ConfigError(
                    f"activations.{split[module]} calls {name} once for each tile, so stage 3 "
                    "can't gather it as a unit of its own. Set zero_optimization.units to the "
                    "model's blocks."
                )
