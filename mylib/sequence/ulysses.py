"""Attention across a group, as in DeepSpeed-Ulysses (arXiv 2309.14509).

A rank has all the heads for some tokens. An all-to-all trades that for all the tokens of some
heads, which it can attend to alone, and another trades the result back.
"""

import math

from torch import Tensor
from torch.nn import functional

from mylib.errors import ConfigError, MylibError
from mylib.sequence.local_attention import Scoring, attend, with_heads
from mylib.sequence.splitting import Split


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    split: Split,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal `scaled_dot_product_attention` for this rank's part, with all the parts as context.

    The tensors have the shape (batch, heads, part length, width), and `key` and `value` may have
    fewer heads. With a `window`, a token sees that many positions, its own among them.
    """
    size, inputs = split.group.size, (query, key, value)
    if any(
        t.dim() != 4 or t.shape[2] != split.part_length or query.shape[1] % t.shape[1]
        for t in inputs
    ):
        raise MylibError(
            f"Split attention needs tensors of shape (batch, heads, {split.part_length}, width), "
            "with key heads that divide the query heads, and was given "
            f"{', '.join(str(tuple(each.shape)) for each in inputs)}."
        )
    check_heads(query.shape[1], size)
    if sinks is not None:
        sinks = sinks.view(size, -1)[split.group.rank]
    heads = query.shape[1] // size
    q, k, v = (with_heads(_to_whole_sequences(each, split), heads) for each in inputs)
    output = attend(q, k, v, split.rows, Scoring(scale, dropout, window, softcap, sinks))
    del q, k, v
    return _to_parts(output, split)


def check_heads(heads: int, size: int) -> None:
    if heads % size:
        divisors = [str(each) for each in range(1, heads + 1) if heads % each == 0]
        raise ConfigError(
            f"sequence_parallel_size is {size}, which doesn't divide the model's {heads} attention "
            f"heads. Choose from {', '.join(divisors)}."
        )


def _to_whole_sequences(part: Tensor, split: Split) -> Tensor:
    # Ranks whose queries share a key head each get a copy of it.
    part = with_heads(part, math.lcm(part.shape[1], split.group.size))
    by_rank = part.unflatten(1, (split.group.size, -1)).permute(1, 3, 0, 2, 4)
    whole = split.all_to_all(by_rank).flatten(0, 1)  # (length, batch, heads, width)
    return (whole[: split.length] if len(whole) > split.length else whole).permute(1, 2, 0, 3)


def _to_parts(whole: Tensor, split: Split) -> Tensor:
    if beyond := -split.length % split.group.size:
        whole = functional.pad(whole, (0, 0, 0, beyond))
    by_rank = whole.unflatten(2, (split.group.size, -1)).permute(2, 3, 0, 1, 4)
    # Stored as (batch, part length, heads, width), which is how the output projection reads it.
    return split.all_to_all(by_rank).permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)
