"""Self-attention over the blocks that a sparsity config keeps, alone and with BERT's weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mylib.errors import MylibError
from mylib.layers.block_sparse import Bias, BlockSparseAttention
from mylib.layers.checks import (
    check_additive,
    check_choice,
    check_device,
    check_floats,
    check_shape,
)
from mylib.layers.sparsity import FixedSparsityConfig, SparsityConfig
from mylib.torch_versions import never_compiled

_OP = "SparseSelfAttention"
_DEFAULT_MAX_LENGTH = 2048


class SparseSelfAttention(nn.Module):
    """A mask's mode is "add", to add it to the scores, or "mul", to keep where it isn't zero.

    A shorter input uses the top left corner of the layout for `max_seq_length`. That layout is a
    buffer, so checkpoints hold it, and `initialize` gives every rank the random blocks of rank 0.
    """

    master_layout: Tensor

    def __init__(
        self,
        sparsity_config: SparsityConfig | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "mul",
        max_seq_length: int = _DEFAULT_MAX_LENGTH,
    ) -> None:
        super().__init__()
        check_choice(_OP, "key_padding_mask_mode", key_padding_mask_mode, "add", "mul")
        check_choice(_OP, "attn_mask_mode", attn_mask_mode, "add", "mul")
        self.sparsity_config = sparsity_config or FixedSparsityConfig(num_heads=4)
        self.key_padding_mask_mode, self.attn_mask_mode = key_padding_mask_mode, attn_mask_mode
        layout = self.sparsity_config.make_layout(max_seq_length)
        self.register_buffer("master_layout", layout.bool())
        self._last: tuple[Tensor, torch.device, BlockSparseAttention] | None = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        """The inputs and the result are [batch, heads, length, width].

        `key_padding_mask` is [batch, length]. `attn_mask` and `rpe`, a bias for relative positions,
        are [length, length], or anything else that broadcasts to the scores.
        """
        dims = ("batch", "heads", "length", "width")
        check_shape(_OP, "query", query, **dict.fromkeys(dims) | {"heads": len(self.master_layout)})
        for name, tensor in (("key", key), ("value", value)):
            check_shape(_OP, name, tensor, **dict(zip(dims, query.shape, strict=True)))
        check_floats(_OP, query=query, key=key, value=value)
        if key_padding_mask is not None and key_padding_mask.dim() in (2, 3):
            key_padding_mask = key_padding_mask.flatten(1)[:, None, None]
        masks = {
            "rpe": (rpe, "add"),
            "key_padding_mask": (key_padding_mask, self.key_padding_mask_mode),
            "attn_mask": (attn_mask, self.attn_mask_mode),
        }
        biases = [
            _as_bias(name, mask, mode, query)
            for name, (mask, mode) in masks.items()
            if mask is not None
        ]
        attention: BlockSparseAttention = self._attention_for(query.shape[2], query.device)
        return attention(query, key, value, biases)

    def get_layout(self, L: int) -> Tensor:
        """The layout that an input of this length uses."""
        blocks, most = self.sparsity_config.count_blocks(L), self.master_layout.shape[-1]
        if blocks > most:
            raise MylibError(
                f"{_OP} got the length {L}, and has a layout for at most "
                f"{most * self.sparsity_config.block}. Give it max_seq_length={L}."
            )
        return self.master_layout[:, :blocks, :blocks]

    @partial(never_compiled, reason="The tiles depend on the layout's values.")
    def _attention_for(self, length: int, device: torch.device) -> BlockSparseAttention:
        layout = self.get_layout(length)
        if self._last is not None:
            last_layout, last_device, attention = self._last
            # By value, since a broadcast of the buffers changes them and leaves no other sign.
            if last_device == device and last_layout.to(layout.device).equal(layout):
                return attention
        attention = BlockSparseAttention(layout, self.sparsity_config.block, device)
        self._last = layout.clone(), device, attention
        return attention


def _as_bias(name: str, mask: Tensor, mode: str, query: Tensor) -> Bias:
    batch, heads, length, _ = query.shape
    mask = mask[(None,) * (4 - mask.dim())]
    sizes = {"batch": (1, batch), "heads": (1, heads), "queries": (1, length)}
    check_shape(_OP, name, mask, **sizes, keys=length)
    check_device(_OP, query=query, **{name: mask})
    if mode == "add":
        check_additive(_OP, name, mask)
    elif mask.is_floating_point() and mask.numel() and mask.min() < 0:
        raise MylibError(
            f"{_OP} leaves out the keys where {name} is 0, but this one has negative values, as a "
            f'mask for adding to the scores does. Make the layer with {name}_mode="add".'
        )
    return Bias(mask, keeps_nonzero=mode == "mul")


class BertSparseSelfAttention(nn.Module):
    """BERT's query, key and value layers, followed by sparse attention. It has no dropout."""

    def __init__(self, config: Any, sparsity_config: SparsityConfig | None = None) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        sparsity_config = sparsity_config or FixedSparsityConfig(num_heads=heads)
        if width % heads or sparsity_config.num_heads != heads:
            raise MylibError(
                f"BertSparseSelfAttention needs num_attention_heads, {heads}, to divide "
                f"hidden_size, {width}, and to equal the sparsity config's num_heads, "
                f"{sparsity_config.num_heads}."
            )
        self.num_attention_heads, self.attention_head_size = heads, width // heads
        self.all_head_size = width
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        longest = max(_DEFAULT_MAX_LENGTH, getattr(config, "max_position_embeddings", 0))
        self.sparse_self_attention = SparseSelfAttention(
            sparsity_config, max_seq_length=longest + -longest % sparsity_config.block
        )

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Any:
        """`attention_mask` is added to the scores, or if it is bool, keeps those that are true."""
        op, sizes = type(self).__name__, {"batch": None, "length": None}
        check_shape(op, "hidden_states", hidden_states, **sizes, hidden_size=self.all_head_size)
        query, key, value = (
            layer(hidden_states).unflatten(2, (self.num_attention_heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        context = self.sparse_self_attention(query, key, value, key_padding_mask=attention_mask)
        return context.transpose(1, 2).flatten(2)
