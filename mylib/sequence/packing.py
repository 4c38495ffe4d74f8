"""Several documents in one row of a transformers model's input, each attending only to itself.

No mask is built, so attention costs what the documents would cost alone. If they all begin alike,
as with a system prompt, the row holds that prefix once, and every document attends to it.
"""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from mylib.sequence import trial
from mylib.sequence.cpu_attention import attend_on_cpu
from mylib.sequence.documents import Document
from mylib.sequence.interception import (
    InterceptedAttention,
    Misfit,
    check_attention,
    find_attention,
    intercepting,
)
from mylib.sequence.local_attention import Scoring, attend, with_heads


class Packing:
    """Making one tries the model out, and raises `Misfit` if its documents can't be kept apart.

    `forward` calls the model, as its engine does. In stage 3, every rank must make one.
    """

    def __init__(self, model: Any, forward: trial.Call, device: torch.device) -> None:
        check_attention(model)
        self._model, self._forward = model, forward
        wrappers = list(map(InterceptedAttention, find_attention(model)))
        try:
            with trial.trial(model, 1, device) as batch:
                tokens = batch["input_ids"]
                trial.as_misfit(lambda: trial.check_only_attention_mixes(model, forward, tokens))
                trial.as_misfit(lambda: self._compare(tokens))
        except Misfit:
            for wrapper in wrappers:
                wrapper.remove()
            raise

    def __call__(self, lengths: Sequence[int], prefix: int, **inputs: Any) -> Any:
        """`lengths` and `position_ids` count the prefix, which only the first document holds."""
        # With no mask, transformers would look for documents in the positions itself.
        mask = torch.ones_like(inputs["input_ids"])
        with intercepting(self._model, partial(_attend_to_each, lengths, prefix)):
            return self._forward(**inputs, attention_mask=mask, use_cache=False)

    def _compare(self, tokens: Tensor) -> None:
        length, prefix = tokens.shape[1], 2
        tokens[1, :prefix] = tokens[0, :prefix]
        positions = torch.arange(length, device=tokens.device).expand_as(tokens)

        def packed(rows: Tensor) -> Tensor:
            return torch.cat([rows[:1], rows[1:, prefix:]], 1)

        alone = self._forward(input_ids=tokens, use_cache=False).logits
        found = self([length] * 2, prefix, input_ids=packed(tokens), position_ids=packed(positions))
        # Less their mean, which in GPT-2 is so large that it would hide any difference.
        centre = packed(alone).mean(-1, keepdim=True)
        if trial.differs(found.logits - centre, packed(alone) - centre, alone.element_size() == 2):
            raise Misfit("a trial gave other logits for packed documents")


def _attend_to_each(
    lengths: Sequence[int], prefix: int, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> Tensor:
    """The tensors have the shape (1, heads, tokens in the row, width)."""
    scoring = Scoring(**options)
    is_plain = scoring.fits_sdpa and not scoring.dropout and max(lengths) <= (scoring.window or inf)
    if is_plain and q.is_cpu and q.dtype == k.dtype == v.dtype == torch.bfloat16:
        return attend_on_cpu(q, k, v, lengths, prefix, scoring.scale)
    sizes = [prefix, *(length - prefix for length in lengths)]
    # Along the tokens, in the layout that the projections read and write.
    pieces = [each.transpose(1, 2).split(sizes, 1) for each in (q, k, v)]
    outputs: list[Tensor] = []
    for index, length in enumerate(lengths, 1):
        own = (torch.cat([p[0], p[index]], 1) if prefix else p[index] for p in pieces)
        query, key, value = (with_heads(each.transpose(1, 2), q.shape[1]) for each in own)
        row = (Document(b"\1" * length),)
        output = attend(query, key, value, (row,), scoring)
        outputs.append(output.transpose(1, 2)[:, prefix if outputs else 0 :])
    return torch.cat(outputs, 1).transpose(1, 2)
