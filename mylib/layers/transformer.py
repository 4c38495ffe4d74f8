"""A BERT layer with the parameter names of DeepSpeed's fused one, so that its weights load."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mylib.errors import MylibError
from mylib.layers.checks import (
    check_additive,
    check_count,
    check_device,
    check_floats,
    check_shape,
)
from mylib.layers.tiled_attention import attend

_OP = "DeepSpeedTransformerLayer"
_BERTS_INITIALIZER_RANGE = 0.02


@dataclass(eq=False)
class DeepSpeedTransformerConfig:
    """DeepSpeed's arguments, in its order, where -1 means not given. docs/ops.md describes them."""

    batch_size: int = -1
    hidden_size: int = -1
    intermediate_size: int = -1
    heads: int = -1
    attn_dropout_ratio: float = -1
    hidden_dropout_ratio: float = -1
    num_hidden_layers: int = -1
    initializer_range: float = -1
    layer_norm_eps: float = 1e-12
    local_rank: int = -1
    seed: int = -1
    fp16: bool = False
    pre_layer_norm: bool = True
    normalize_invertible: bool = False
    gelu_checkpoint: bool = False
    adjust_init_range: bool = True
    attn_dropout_checkpoint: bool = False
    stochastic_mode: bool = False
    return_tuple: bool = False
    training: bool = True

    def __post_init__(self) -> None:
        if self.intermediate_size <= 0 < self.hidden_size:
            self.intermediate_size = 4 * self.hidden_size

    @classmethod
    def from_dict(cls, json_object: Mapping[str, Any]) -> "DeepSpeedTransformerConfig":
        """Other keys become attributes too, as scripts pass a whole model's config."""
        config = cls()
        vars(config).update(json_object)
        config.__post_init__()
        return config

    @classmethod
    def from_json_file(cls, json_file: str | Path) -> "DeepSpeedTransformerConfig":
        # Given bytes, json tells UTF-8 from the UTF-16 that DeepSpeed expects.
        return cls.from_dict(json.loads(Path(json_file).read_bytes()))


class DeepSpeedTransformerLayer(nn.Module):
    """Self-attention and an MLP, each with a residual connection and a layer norm.

    `attn_nw` and `attn_nb` are the norm between the two. `norm_w` and `norm_b` are the other one,
    which comes first under `pre_layer_norm` and otherwise last.

    `initial_weights` and `initial_biases` list those of eight layers: the query, key, value,
    attention output, middle norm, MLP input, MLP output and other norm. They are copied.
    """

    def __init__(
        self,
        config: DeepSpeedTransformerConfig,
        initial_weights: Sequence[Tensor | None] | None = None,
        initial_biases: Sequence[Tensor | None] | None = None,
    ) -> None:
        super().__init__()
        _check_config(config)
        self.config = config
        hidden, inner = config.hidden_size, config.intermediate_size
        self.attn_qkvw, self.attn_qkvb = _weight_and_bias(3 * hidden, hidden)
        self.attn_ow, self.attn_ob = _weight_and_bias(hidden, hidden)
        self.attn_nw, self.attn_nb = _weight_and_bias(hidden)
        self.inter_w, self.inter_b = _weight_and_bias(inner, hidden)
        self.output_w, self.output_b = _weight_and_bias(hidden, inner)
        self.norm_w, self.norm_b = _weight_and_bias(hidden)
        self.reset_parameters()
        parameters = list(self.parameters())
        _copy_initial("initial_weights", initial_weights, *parameters[0::2])
        _copy_initial("initial_biases", initial_biases, *parameters[1::2])

    def reset_parameters(self) -> None:
        self.init_transformer_weights(self.config.adjust_init_range)

    def init_transformer_weights(self, adjust_init_range: bool = False) -> None:
        """`adjust_init_range` shrinks the weights that write to the residual stream, as GPT-2."""
        std, layers = self.config.initializer_range, self.config.num_hidden_layers
        std = _BERTS_INITIALIZER_RANGE if std < 0 else std
        output_std = std / math.sqrt(2 * layers) if adjust_init_range and layers > 0 else std
        nn.init.normal_(self.attn_qkvw, std=std)
        nn.init.normal_(self.attn_ow, std=output_std)
        nn.init.normal_(self.inter_w, std=std)
        nn.init.normal_(self.output_w, std=output_std)
        for weight in (self.attn_nw, self.norm_w):
            nn.init.ones_(weight)
        for bias in list(self.parameters(recurse=False))[1::2]:
            nn.init.zeros_(bias)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        head_mask: Tensor | None = None,
        layer_head_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        past_key_value: Any = None,
        output_attentions: bool = False,
        **unused: Any,
    ) -> Tensor | tuple[Tensor]:
        """`attention_mask` is added to the scores, or if it is bool, keeps those that are true.

        The later arguments are there so that transformers' BERT can call it.
        """
        _refuse(
            head_mask=head_mask,
            layer_head_mask=layer_head_mask,
            encoder_hidden_states=encoder_hidden_states,
            past_key_value=past_key_value,
            output_attentions=output_attentions,
        )
        self._check_inputs(hidden_states, attention_mask)
        x = hidden_states
        if self.config.pre_layer_norm:
            x = x + self._attention(self._norm(x, self.norm_w, self.norm_b), attention_mask)
            x = x + self._mlp(self._norm(x, self.attn_nw, self.attn_nb))
        else:
            x = self._norm(x + self._attention(x, attention_mask), self.attn_nw, self.attn_nb)
            x = self._norm(x + self._mlp(x), self.norm_w, self.norm_b)
        return (x,) if self.config.return_tuple else x

    def _attention(self, x: Tensor, mask: Tensor | None) -> Tensor:
        config = self.config
        together = functional.linear(x, self.attn_qkvw, self.attn_qkvb)
        query, key, value = together.unflatten(2, (3, config.heads, -1)).permute(2, 0, 3, 1, 4)
        rate = self._dropout_rate(config.attn_dropout_ratio)
        kernel = partial(functional.scaled_dot_product_attention, dropout_p=rate)
        context = _call(
            attend, kernel, query, key, value, mask, recompute=config.attn_dropout_checkpoint
        )
        output = functional.linear(context.transpose(1, 2).flatten(2), self.attn_ow, self.attn_ob)
        return functional.dropout(output, self._dropout_rate(config.hidden_dropout_ratio))

    def _mlp(self, x: Tensor) -> Tensor:
        inner = functional.linear(x, self.inter_w, self.inter_b)
        output = _call(self._mlp_output, inner, recompute=self.config.gelu_checkpoint)
        return functional.dropout(output, self._dropout_rate(self.config.hidden_dropout_ratio))

    def _mlp_output(self, inner: Tensor) -> Tensor:
        # Weights that DeepSpeed trained expect this approximation, which its kernel uses.
        activated = functional.gelu(inner, approximate="tanh")
        return functional.linear(activated, self.output_w, self.output_b)

    def _norm(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, self.config.layer_norm_eps)

    def _dropout_rate(self, ratio: float) -> float:
        return max(ratio, 0.0) if self.training else 0.0

    def _check_inputs(self, x: Tensor, mask: Tensor | None) -> None:
        width = self.config.hidden_size
        check_shape(_OP, "hidden_states", x, batch=None, length=None, hidden_size=width)
        check_floats(_OP, hidden_states=x, **{"its weights": self.attn_qkvw})
        if mask is not None:
            batch, length, _ = x.shape
            sizes = {"batch": (1, batch), "heads": (1, self.config.heads), "queries": (1, length)}
            check_shape(_OP, "attention_mask", mask, **sizes, keys=length)
            check_additive(_OP, "attention_mask", mask)
            check_device(_OP, hidden_states=x, attention_mask=mask)


def _call(function: Callable[..., Tensor], *args: Any, recompute: bool) -> Tensor:
    """With `recompute`, backward runs the function again, and only its arguments are kept."""
    if recompute and torch.is_grad_enabled():
        result: Tensor = checkpoint(function, *args, use_reentrant=False)
        return result
    return function(*args)


def _weight_and_bias(*shape: int) -> tuple[nn.Parameter, nn.Parameter]:
    return nn.Parameter(torch.empty(shape)), nn.Parameter(torch.empty(shape[0]))


def _copy_initial(
    name: str, values: Sequence[Tensor | None] | None, together: Tensor, *others: Tensor
) -> None:
    if values is None:
        return
    targets = [*together.detach().chunk(3), *(each.detach() for each in others)]
    if len(values) != len(targets):
        raise MylibError(f"{_OP} needs {len(targets)} {name}, and got {len(values)}.")
    for index, (target, value) in enumerate(zip(targets, values, strict=True)):
        if value is not None:
            sizes = dict(zip(("outputs", "inputs"), target.shape, strict=False))
            check_shape(_OP, f"{name}[{index}]", value, **sizes)
            target.copy_(value.detach())


def _check_config(config: DeepSpeedTransformerConfig) -> None:
    for name in ("hidden_size", "intermediate_size", "heads"):
        check_count(_OP, f"the config's {name}", getattr(config, name))
    if config.hidden_size % config.heads:
        raise MylibError(
            f"{_OP} needs heads, {config.heads}, to divide hidden_size, {config.hidden_size}."
        )
    for name in ("attn_dropout_ratio", "hidden_dropout_ratio"):
        if (ratio := getattr(config, name)) != -1 and not 0 <= ratio <= 1:
            raise MylibError(f"{_OP} needs the config's {name} between 0 and 1, not {ratio}.")


def _refuse(**arguments: object) -> None:
    """transformers 4 passes them by position, so a False may arrive under another name."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise MylibError(
                f"{_OP} is a plain encoder layer, and can't follow {name}. Leave that out, or use "
                "transformers' BertLayer."
            )
