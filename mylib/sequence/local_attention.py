"""Causal attention over whole sequences, without ever holding a length-by-length mask.

Each document is attended to alone, with SDPA's causal flag. What the flag can't express, such as a
sliding window, is computed for a block of queries at a time, and again in backward.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mylib.activations.tiling import spans
from mylib.sequence.documents import Document, Row

# Fewer queries at a time wouldn't keep a GPU busy.
_BLOCK = 512


@dataclass(frozen=True)
class Scoring:
    """How queries and keys become weights."""

    scale: float | None = None
    dropout: float = 0.0
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, a score that takes a share of the softmax and has no value."""

    @property
    def fits_sdpa(self) -> bool:
        return self.softcap is None and self.sinks is None

    def sdpa(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        return functional.scaled_dot_product_attention(
            q, k, v, mask, dropout_p=self.dropout, is_causal=is_causal, scale=self.scale
        )


def attend(q: Tensor, k: Tensor, v: Tensor, rows: tuple[Row, ...], scoring: Scoring) -> Tensor:
    """All have the shape (batch, heads, length, width)."""
    if len(set(rows)) == 1:
        return _attend_in_row(q, k, v, rows[0], scoring)
    each_row = zip(q.split(1), k.split(1), v.split(1), rows, strict=True)
    return torch.cat([_attend_in_row(*each, scoring) for each in each_row])


def with_heads(tensor: Tensor, heads: int) -> Tensor:
    """SDPA's own `enable_gqa` would fall back on dense scores with some dtypes and GPUs."""
    copies = heads // tensor.shape[1]
    return tensor if copies == 1 else tensor.repeat_interleave(copies, 1)


def _attend_in_row(q: Tensor, k: Tensor, v: Tensor, row: Row, scoring: Scoring) -> Tensor:
    if len(row) == 1:
        return _attend_in_document(q, k, v, row[0], scoring)
    sizes = list(map(len, row))
    documents = zip(q.split(sizes, 2), k.split(sizes, 2), v.split(sizes, 2), row, strict=True)
    return torch.cat([_attend_in_document(*each, scoring) for each in documents], 2)


def _attend_in_document(
    q: Tensor, k: Tensor, v: Tensor, document: Document, scoring: Scoring
) -> Tensor:
    length, tokens = len(document), document.tokens
    if not tokens:  # As SDPA and FlashAttention answer a query that sees no key.
        return v * 0
    if document.has_holes or not scoring.fits_sdpa or (scoring.window or length) < length:
        return _attend_in_blocks(q, k, v, document, scoring)
    if tokens == length:
        return scoring.sdpa(q, k, v, is_causal=True)
    # Padding on the right sees every token, and counts in the loss if it has labels.
    (q, padding), k, v = q.split([tokens, length - tokens], 2), k[:, :, :tokens], v[:, :, :tokens]
    return torch.cat([scoring.sdpa(q, k, v, is_causal=True), scoring.sdpa(padding, k, v)], 2)


def _attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, document: Document, scoring: Scoring
) -> Tensor:
    window, places = scoring.window or len(document), torch.arange(len(document), device=q.device)
    is_real = places < document.tokens
    if document.has_holes:
        is_real = torch.frombuffer(bytearray(document.is_real), dtype=torch.bool).to(q.device)

    def attend_to(q: Tensor, k: Tensor, v: Tensor, queries: slice, keys: slice) -> Tensor:
        here, there = places[queries, None], places[keys]
        is_seen = (there <= here) & (there > here - window) & is_real[keys]
        sees_none = ~is_seen.any(-1, keepdim=True)  # Older kernels would give NaN.
        weigh = scoring.sdpa if scoring.fits_sdpa else partial(_by_hand, scoring=scoring)
        return weigh(q, k, v, is_seen | sees_none).masked_fill(sees_none, 0)

    outputs, start = [], len(document)
    # From the end, where queries see the most keys, as the planner runs only the first few spans.
    for span in spans(len(document), _BLOCK):
        queries = slice(start := len(document) - span.stop, len(document) - span.start)
        keys = slice(max(0, start - window + 1), queries.stop)
        inputs = (q[:, :, queries], k[:, :, keys], v[:, :, keys], queries, keys)
        # Kept for backward, the blocks' masks would add up to the dense one.
        outputs.append(checkpoint(attend_to, *inputs, use_reentrant=False))
    not_run = v.new_empty(*v.shape[:2], start, v.shape[3], dtype=outputs[0].dtype)
    return torch.cat([not_run, *reversed(outputs)], 2)


def _by_hand(q: Tensor, k: Tensor, v: Tensor, is_seen: Tensor, scoring: Scoring) -> Tensor:
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale)
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores.masked_fill(~is_seen, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks[:, None, None].expand(*q.shape[:-1], 1)], -1)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))
    return functional.dropout(weights[..., : k.shape[2]].to(v.dtype), scoring.dropout) @ v
