"""Giving a pretrained BERT or RoBERTa sparse attention, and room for longer inputs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mylib.errors import MylibError
from mylib.layers.sparse_attention import BertSparseSelfAttention
from mylib.layers.sparsity import SparsityConfig


class SparseAttentionUtils:
    """Change the model before `initialize`, and before you make its optimizer."""

    @staticmethod
    def extend_position_embedding(model: Any, max_position: int) -> Any:
        """Repeat the learned positions until there are `max_position`."""
        embeddings = _encoder_model(model).embeddings
        table = embeddings.position_embeddings
        reserved = _reserved_positions(table)
        learned = table.num_embeddings - reserved
        if max_position <= learned:
            raise MylibError(
                f"extend_position_embedding needs a max_position above the model's {learned}, and "
                f"got {max_position}."
            )
        positions = torch.arange(reserved + max_position, device=table.weight.device)
        sources = positions.where(positions < reserved, reserved + (positions - reserved) % learned)
        table.weight = nn.Parameter(table.weight.detach()[sources], table.weight.requires_grad)
        table.num_embeddings = model.config.max_position_embeddings = len(positions)
        # transformers keeps the defaults of these two inputs at the full length.
        defaults = {"position_ids": positions, "token_type_ids": torch.zeros_like(positions)}
        for name, default in defaults.items():
            if hasattr(embeddings, name):
                setattr(embeddings, name, default[None])
        return model

    @staticmethod
    def update_tokenizer_model_max_length(tokenizer: Any, max_position: int) -> Any:
        tokenizer.model_max_length = tokenizer.init_kwargs["model_max_length"] = max_position
        return tokenizer

    @staticmethod
    def replace_model_self_attention_with_sparse_self_attention(
        model: Any, max_position: int, sparsity_config: SparsityConfig | None = None
    ) -> Any:
        inner = _encoder_model(model)
        reserved = _reserved_positions(inner.embeddings.position_embeddings)
        model.config.max_position_embeddings = reserved + max_position
        SparseAttentionUtils.replace_self_attention_layer_with_sparse_self_attention_layer(
            model.config, inner.encoder.layer, sparsity_config
        )
        return model

    @staticmethod
    def replace_self_attention_layer_with_sparse_self_attention_layer(
        config: Any, layers: Iterable[Any], sparsity_config: SparsityConfig | None = None
    ) -> Any:
        """Each layer's `attention.self` is replaced, and keeps its weights."""
        if getattr(config, "is_decoder", False):
            raise MylibError(
                "BertSparseSelfAttention can't replace a decoder's attention, as it isn't causal. "
                "Use SparseSelfAttention with a causal attn_mask."
            )
        is_from_transformers = hasattr(config, "model_type")
        kind = _InTransformers if is_from_transformers else BertSparseSelfAttention
        for layer in layers:
            dense, sparse = layer.attention.self, kind(config, sparsity_config)
            sparse.query, sparse.key, sparse.value = dense.query, dense.key, dense.value
            layer.attention.self = sparse
        return layers

    @staticmethod
    def pad_to_block_size(
        block_size: int,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        position_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        pad_token_id: int,
        model_embeddings: nn.Module | None,
    ) -> tuple[Any, ...]:
        """Returns the number of tokens added, and then the five inputs in the order given."""
        tokens = inputs_embeds if input_ids is None else input_ids
        if tokens is None or (inputs_embeds is not None and model_embeddings is None):
            raise MylibError(
                "pad_to_block_size needs input_ids, or inputs_embeds with model_embeddings."
            )
        batch, length = tokens.shape[:2]
        if not (added := -length % block_size):
            return 0, input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds
        if attention_mask is None:  # Or the real tokens would attend to the padding.
            attention_mask = tokens.new_ones((batch, length), dtype=torch.long)
        if inputs_embeds is not None and model_embeddings is not None:
            padding = tokens.new_full((batch, added), pad_token_id, dtype=torch.long)
            inputs_embeds = torch.cat([inputs_embeds, model_embeddings(padding)], dim=1)

        def padded(ids: Tensor | None, value: int) -> Tensor | None:
            return None if ids is None else pad(ids, (0, added), value=value)

        return (
            added,
            padded(input_ids, pad_token_id),
            _padded_mask(attention_mask, added),
            padded(token_type_ids, 0),
            padded(position_ids, pad_token_id),
            inputs_embeds,
        )

    @staticmethod
    def unpad_sequence_output(pad_len: int, sequence_output: Tensor) -> Tensor:
        return sequence_output[:, : sequence_output.shape[1] - pad_len]


class _InTransformers(BertSparseSelfAttention):
    """transformers passes more arguments, and expects the attention's weights as well."""

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        return super().forward(hidden_states, attention_mask), None


def _padded_mask(mask: Tensor, added: int) -> Tensor:
    """A tokenizer's mask hides a key with 0. BERT's extended one is added to the scores."""
    is_additive = mask.dim() > 2 and mask.is_floating_point()
    has_queries = mask.dim() > 2 and mask.shape[-2] > 1
    hidden = torch.finfo(mask.dtype).min if is_additive else 0
    return pad(mask, (0, added, 0, added if has_queries else 0), value=hidden)


def _encoder_model(model: Any) -> Any:
    inner = getattr(model, "bert", getattr(model, "roberta", model))
    if not (hasattr(inner, "embeddings") and hasattr(inner, "encoder")):
        raise MylibError(
            f"SparseAttentionUtils needs a BERT or a RoBERTa, and got {type(model).__name__}. In "
            "another model, call SparseSelfAttention from its attention layers."
        )
    return inner


def _reserved_positions(table: nn.Embedding) -> int:
    """RoBERTa counts positions from after its padding index."""
    return 0 if table.padding_idx is None else table.padding_idx + 1
