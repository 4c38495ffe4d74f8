"""Applying the config's `sequence_parallel_size` to a model."""

from typing import Any

from torch import nn

from mylib.activations import structure
from mylib.activations.wrapping import ForwardWrapper, warn_once
from mylib.comm import Group
from mylib.config import Config
from mylib.sequence.causal_lm import SplitCall, refusal
from mylib.sequence.interception import (
    InterceptedAttention,
    Misfit,
    WholeLengthRotary,
    check_attention,
    find_attention,
)
from mylib.sequence.splitting import groups_in_use
from mylib.sequence.ulysses import check_heads


class SequenceParallelism:
    """Making one finds the model's parts, or refuses the model. Only `apply` changes it.

    A model with nothing from transformers in it is left alone, to call `mylib.sequence` itself.
    """

    def __init__(self, model: nn.Module, config: Config) -> None:
        self._wrappers: list[ForwardWrapper] = []
        self._models: list[nn.Module] = []
        if (size := config.sequence_size()) > 1:
            self._models = list(structure.find_language_models(model))
            if not self._models and any(map(_is_from_transformers, model.modules())):
                raise refusal(model, "it isn't a causal language model that takes `labels`")
            for each in self._models:
                _check(each, size, config.zero_optimization.stage)

    @property
    def splits_calls(self) -> bool:
        return bool(self._models)

    def apply(self, group: Group, *, has_values: bool = True) -> None:
        """After the `activations` switches, which then see only this rank's part."""
        for model in self._models:
            call = SplitCall(model, group, is_checked=not has_values)
            rotaries = filter(WholeLengthRotary.suits, model.modules())
            self._wrappers += [call, *map(InterceptedAttention, find_attention(model))]
            self._wrappers += [WholeLengthRotary(each, call.largest_position) for each in rotaries]

    def remove(self) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()


def warn_if_unused(group: Group) -> None:
    """For the end of a step."""
    if group.size > 1 and group not in groups_in_use:
        warn_once(
            f"sequence_parallel_size is {group.size}, but no batch has been split, so a group's "
            "ranks repeat each other's work. A model that isn't from transformers must call "
            "mylib.sequence.split and mylib.sequence.attention."
        )


def _is_from_transformers(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings")


def _check(model: Any, size: int, stage: int) -> None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder or not model.can_generate():
        raise refusal(model, "it isn't a causal language model")
    try:
        check_attention(model)
    except Misfit as reason:
        raise refusal(model, reason) from None
    check_heads(getattr(config, "num_attention_heads", size), size)
    if getattr(config, "layerdrop", 0):
        raise refusal(model, "with layerdrop, the ranks would skip different layers")
    inside_blocks = (each for block in structure.find_blocks(model) for each in block.modules())
    if stage != 3 and any(map(structure.has_experts, inside_blocks)):
        # A rank would wait for a bucket's reduction while one that skipped an expert waits for it.
        raise refusal(model, "its experts are separate modules, which can be split only in stage 3")
