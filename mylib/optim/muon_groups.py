"""Dividing a model's parameters between the config's Muon and its Adam, by DeepSpeed's rules."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from mylib.config import InvalidConfig, Problem
from mylib.config.optimizers import MuonParams
from mylib.optim.fused_base import Group
from mylib.optim.muon import ADAM_DEFAULTS

_log = logging.getLogger("mylib")

_NOT_HIDDEN = ("embed", "lm_head")
_QUERIES = ("q_proj", "q_b_proj", "query", "wq")
_KEYS = ("k_proj", "key", "wk")
_VALUES = ("v_proj", "value", "wv")
_LATENTS = ("kv_b_proj",)  # Latent attention has each head's key and value in one block of rows.


def muon_groups(model: nn.Module, params: Iterable[Any], given: MuonParams) -> list[Group]:
    """Each of the given groups in two halves. A group's own options outrank the config's."""
    _mark_parameters(model, per_head=given.per_head_muon)
    shared = {"weight_decay": given.weight_decay, "maximize": given.maximize}
    muon = {"momentum": given.momentum, "ns_method": given.ns_method}
    adam = {"betas": given.betas, "eps": given.eps}
    halves = {
        "muon": shared | muon | {"lr": _first(given.muon_lr, given.lr, 0.02)},
        "adam": shared | adam | {"lr": _first(given.adam_lr, given.lr, ADAM_DEFAULTS["lr"])},
    }
    params = list(params)
    groups = [each for each in params if isinstance(each, dict)]
    if loose := [each for each in params if not isinstance(each, dict)]:
        groups.append({"params": loose})
    made = []
    for number, group in enumerate(groups):
        members = [group["params"]] if isinstance(group["params"], Tensor) else [*group["params"]]
        prefix = group.get("name") or (f"group{number}" if len(groups) > 1 else "")
        for half, options in halves.items():
            use_muon = half == "muon"
            # The engine refuses a tensor that isn't the model's, and so has no mark.
            chosen = [p for p in members if bool(getattr(p, "use_muon", False)) is use_muon]
            if chosen := [each for each in chosen if each.requires_grad]:
                name = f"{prefix}-{half}-params".removeprefix("-")
                own = {key: group[key] for key in options if key in group}
                made.append(options | own | {"params": chosen, "use_muon": use_muon, "name": name})
    return made


def _mark_parameters(model: nn.Module, *, per_head: bool) -> None:
    """Sets `use_muon`, unless the script has, and `muon_num_heads` if that is asked for."""
    for name, parameter in model.named_parameters():
        is_hidden = not any(word in name.lower() for word in _NOT_HIDDEN)
        vars(parameter).setdefault("use_muon", parameter.ndim >= 2 and is_hidden)
    if not per_head:
        return
    heads = dict(_heads_of_projections(model))
    if not any(heads.values()):
        message = (
            "is true, but the model has no separate query, key or value projections that its "
            "config's heads divide. Remove the key, and set muon_num_heads on any such parameters"
        )
        raise InvalidConfig([Problem("optimizer.params.per_head_muon", message)])
    for name, count in heads.items():
        vars(model.get_parameter(name))["muon_num_heads"] = count
    if whole := [name for name, count in heads.items() if count is None]:
        _log.warning(
            "per_head_muon leaves %d matrices whole, such as %s, whose rows aren't the config's "
            "heads times their width.",
            len(whole),
            whole[0],
        )


def _heads_of_projections(model: nn.Module) -> Iterator[tuple[str, int | None]]:
    """A layer's name says what it might be, and its shape must confirm that."""
    config = getattr(model, "config", None)
    config = getattr(config, "text_config", None) or config
    for name, parameter in model.named_parameters():
        *path, layer, _ = ["", *name.split(".")]
        is_projection = layer.lower().startswith((*_QUERIES, *_KEYS, *_VALUES, *_LATENTS))
        if is_projection and parameter.ndim == 2 and vars(parameter)["use_muon"]:
            attention = model.get_submodule(".".join(path[1:]))
            layouts = _head_layouts(layer.lower(), attention, config)
            fitting = {n for n, width in layouts if n and width and n * width == parameter.shape[0]}
            yield name, fitting.pop() if len(fitting) == 1 else None


def _head_layouts(layer: str, attention: nn.Module, config: Any) -> list[tuple[int, int]]:
    """The numbers and widths of heads that a layer of this name may have. 0 is unknown."""
    if hasattr(attention, "head_k_dim"):  # Linear attention, whose heads aren't the config's.
        part = "v" if layer.startswith(_VALUES) else "k"
        count = _size(attention, f"num_{part}_heads", "num_k_heads", "num_heads")
        return [(count, _size(attention, f"head_{part}_dim", "head_dim"))]
    heads = _size(config, "num_attention_heads", "num_heads", "n_heads", "n_head")
    width = _size(config, "head_dim") or _size(config, "hidden_size") // (heads or 1)
    latent = _size(config, "qk_nope_head_dim")
    if layer.startswith(_LATENTS):
        return [(heads, latent + _size(config, "v_head_dim"))]
    if layer.startswith(_QUERIES):
        return [(heads, width), (heads, latent + _size(config, "qk_rope_head_dim"))]
    return [(_size(config, "num_key_value_heads", "num_kv_heads", "n_kv_heads") or heads, width)]


def _size(holder: Any, *names: str) -> int:
    sizes = (getattr(holder, name, None) for name in names)
    return next((size for size in sizes if isinstance(size, int)), 0)


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)
