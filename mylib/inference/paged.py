"""A forward pass over sequences of mixed lengths, on transformers' paged cache.

The new tokens of all sequences go through the model as one row, so no layer computes on padding.
Only attention takes them apart again. transformers' own paged attention, without FlashAttention,
scores every query against the keys of every sequence and masks the rest. Here sequences of like
length form a small dense batch instead, which goes to the model's usual attention function.

This is the one file that depends on the insides of that cache.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.generation.continuous_batching import cache as paged_cache
from transformers.generation.continuous_batching.requests import RequestState
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from mylib.errors import Unsupported

_ATTENTION = "mylib_ragged"


@dataclass(frozen=True)
class _Entry:
    """A sequence in one forward pass."""

    uid: int
    past: int
    new: int

    def group(self) -> tuple[int, int]:
        """The sequences of a group differ in length by less than a factor of two."""
        return self.new, (self.past + self.new).bit_length()


class PagedModel:
    """A causal language model with a cache for each of many sequences. It checks no limits."""

    def __init__(self, model: Any, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._model, self._config = model, model.config.get_text_config()
        self._layer_shapes = self._probe()
        self._cache: Any = None
        self.capacity = 0  # In blocks.
        self.lengths: dict[int, int] = {}  # The tokens in the cache, by sequence.

    @property
    def block_bytes(self) -> int:
        tensors = (each for layer in self._layer_shapes.values() for each in layer)
        return self._block_tokens * sum(
            shape.numel() * dtype.itemsize for shape, dtype, _ in tensors
        )

    def grow(self, capacity: int) -> None:
        """Moves the sequences into a new cache of that many blocks."""
        options = transformers.ContinuousBatchingConfig(
            page_size=self._block_tokens,
            num_blocks=capacity,
            max_batch_tokens=capacity * self._block_tokens,
            allow_block_sharing=False,
            disable_nccl_graph_mixing=False,  # Or it would set a variable of NCCL's.
        )
        old, model = self._cache, self._model
        new = paged_cache.PagedAttentionCache(
            self._config, options, model.device, self._layer_shapes, model.dtype
        )
        for uid, length in self.lengths.items():
            _allocate(new, _Entry(uid, 0, length))
        for kind, target in new.cache_allocators.items() if self.lengths else ():
            source = old.cache_allocators[kind]
            old_blocks = old.cache_tensor.view(-1, source.bytes_per_block)
            new_blocks = new.cache_tensor.view(-1, target.bytes_per_block)
            for name, table in source.block_table.items():
                new_blocks[target.block_table[name]] = old_blocks[table]
        self._cache, self.capacity = new, capacity

    def free(self, uid: int) -> None:
        if self.lengths.pop(uid, None) is not None:
            self._cache.free_blocks(str(uid))

    @torch.no_grad()
    def forward(self, batch: Mapping[int, Sequence[int]]) -> Tensor:
        """Adds tokens to some sequences, and gives the logits after the last token of each."""
        entries = [_Entry(uid, self.lengths.get(uid, 0), len(new)) for uid, new in batch.items()]
        entries.sort(key=_Entry.group)
        for entry in entries:
            _allocate(self._cache, entry)
            self.lengths[entry.uid] = entry.past + entry.new
        try:
            return self._run(entries, batch)
        except BaseException:
            for uid in batch:  # Some layers have the new tokens, and others don't.
                self.free(uid)
            raise

    def _run(self, entries: list[_Entry], batch: Mapping[int, Sequence[int]]) -> Tensor:
        allocators = self._cache.cache_allocators
        groups = [list(group) for _, group in groupby(entries, _Entry.group)]
        layouts = {kind: self._lay_out(each, groups) for kind, each in allocators.items()}
        ends = dict(zip((e.uid for e in entries), accumulate(e.new for e in entries), strict=True))
        last = self._on_device([ends[uid] - 1 for uid in batch])
        can_skip_logits = self._model._supports_logits_to_keep()
        usual = self._config._attn_implementation
        attention = _RaggedAttention(
            {
                layer: layouts[kind][2]
                for kind in allocators
                for layer in allocators[kind].layer_indices
            },
            is_eager=usual == "eager" or not self._model._supports_sdpa,
        )
        self._config._attn_implementation = _ATTENTION
        try:
            logits: Tensor = self._model(
                input_ids=self._on_device([[token for e in entries for token in batch[e.uid]]]),
                position_ids=self._on_device([[e.past + i for e in entries for i in range(e.new)]]),
                cache=self._cache,
                use_cache=False,
                read_index=[reads for reads, _, _ in layouts.values()],
                write_index=[writes for _, writes, _ in layouts.values()],
                # The cache hands these two on to FlashAttention, which isn't used here.
                cu_seq_lens_k=dict.fromkeys(allocators, torch.zeros(0, dtype=torch.int32)),
                max_length_k=dict.fromkeys(allocators, 0),
                ragged_attention=attention,
                **({"logits_to_keep": last} if can_skip_logits else {}),
            ).logits[0]
        finally:
            self._config._attn_implementation = usual
        if attention.layers_seen != set(self._layer_shapes):
            raise self._refusal("some of its layers have an attention of their own")
        return logits if can_skip_logits else logits[last]

    def _lay_out(
        self, allocator: Any, groups: list[list[_Entry]]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The places in the cache to read and to write, and each group's mask.

        Keys are padded on the left as they are read, so that each group's form a dense batch.
        """
        reads, writes, masks = [], [], []
        for group in groups:
            lengths = [allocator.get_seqlen_k(entry.past, entry.new) for entry in group]
            longest = max(lengths)
            for entry, length in zip(group, lengths, strict=True):
                span = str(entry.uid), entry.past, entry.new
                reads += [allocator.read_trash_index] * (longest - length)
                reads += allocator.get_read_indices(*span)
                writes += allocator.get_write_indices(*span)
            window = getattr(allocator, "sliding_window", longest)
            masks.append(self._mask(lengths, group[0].new, window))
        return self._on_device(reads), self._on_device(writes), masks

    def _mask(self, lengths: list[int], queries: int, window: int) -> Tensor:
        """To be added to scores of shape [sequences, heads, queries, keys]."""
        longest, dtype = max(lengths), self._model.dtype
        keys = torch.arange(longest, device=self._model.device)
        distance = keys[-queries:, None] - keys
        is_real = keys >= longest - self._on_device(lengths).view(-1, 1, 1, 1)
        is_seen = is_real & (distance >= 0) & (distance < window)
        return torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, torch.finfo(dtype).min)

    def _on_device(self, numbers: list[Any]) -> Tensor:
        # numpy reads a long list several times as fast as torch does.
        return torch.from_numpy(np.array(numbers, np.int64)).to(self._model.device)

    def _probe(self) -> dict[int, list[tuple[torch.Size, torch.dtype, torch.device]]]:
        """The shapes of one token's key and value, in each layer."""
        model = self._model
        if self._config.is_encoder_decoder or not model.can_generate():
            raise self._refusal("it isn't a causal language model")
        if not model._supports_attention_backend:
            raise self._refusal("it has an attention of its own")
        try:
            kinds = paged_cache.group_layers_by_attn_type(self._config)
            shapes: dict[int, Any] = paged_cache.hook_cached_tensor_meta(model, num_tokens=1)
        except (AttributeError, TypeError, ValueError) as error:
            raise self._refusal(f"transformers' paged cache doesn't fit it ({error})") from error
        if set(shapes) != {layer for layers in kinds.values() for layer in layers}:
            raise self._refusal("some of its layers keep no keys and values of their own")
        return shapes

    def _refusal(self, cause: str) -> Unsupported:
        return Unsupported(
            f"{type(self._model).__name__} can't take batches of mixed lengths, as {cause}. Pad "
            "the prompts, and use the `generate` of init_inference."
        )


class _RaggedAttention:
    """The attention of one forward pass. It has the masks of the groups, for each layer."""

    def __init__(self, masks: Mapping[int, list[Tensor]], is_eager: bool) -> None:
        self._masks, self._is_eager = masks, is_eager
        self.layers_seen: set[int] = set()

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        """From tensors of [1, heads, tokens, head size] to one of [1, tokens, heads, head size]."""
        self.layers_seen.add(module.layer_idx)
        attend = sdpa_attention_forward
        # torch's kernel can neither cap scores nor add attention sinks.
        if self._is_eager or any(options.get(name) is not None for name in ("softcap", "s_aux")):
            attend = sys.modules[module.forward.__module__].eager_attention_forward
        masks = self._masks[module.layer_idx]
        queries, keys, values = (
            _batches(query, masks, 2),
            _batches(key, masks, 3),
            _batches(value, masks, 3),
        )
        outputs = [
            attend(module, *group, **options)[0].flatten(0, 1)
            for group in zip(queries, keys, values, masks, strict=True)
        ]
        return torch.cat(outputs)[None]


def _batches(row: Tensor, masks: list[Tensor], axis: int) -> list[Tensor]:
    """Views of [sequences, heads, tokens, head size], with as many tokens as each mask's `axis`."""
    parts = row[0].split([len(mask) * mask.shape[axis] for mask in masks], 1)
    return [
        part.unflatten(1, (len(mask), -1)).transpose(0, 1)
        for part, mask in zip(parts, masks, strict=True)
    ]


def _allocate(cache: Any, entry: _Entry) -> None:
    state = RequestState(request_id=str(entry.uid), initial_tokens=[], position_offset=entry.past)
    has_room = cache.can_store_request_tokens(state, entry.new)
    assert has_room, "The caller grows the cache first."


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ragged_attention: _RaggedAttention | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if ragged_attention is None or attention_mask is not None:
        raise Unsupported(
            f"{type(module).__name__} can't take batches of mixed lengths, as it makes a mask of "
            "its own or drops arguments. Pad the prompts, and use the `generate` of init_inference."
        )
    return ragged_attention(module, query, key, value, **options), None


transformers.AttentionInterface.register(_ATTENTION, _attention)
