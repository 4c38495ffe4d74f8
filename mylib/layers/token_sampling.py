"""Choosing some of a sequence's tokens at random, taking them out, and putting them back.

Indices have the shape [batch, kept]. Activations are [batch, length, width] if `batch_first`, and
else [length, batch, width].
"""

import torch
from torch import Tensor

from mylib.errors import MylibError
from mylib.layers.checks import check_device, check_shape

_OP = "random_ltd"


def sample_tokens(kept: int, length: int, *shape: int, device: torch.device | str) -> Tensor:
    """For each place of `shape`, `kept` different positions. Their order keeps attention causal."""
    if not 0 < kept <= length:
        raise MylibError(
            f"{_OP} can keep from 1 to {length} tokens here, and was asked for {kept}."
        )
    chosen = torch.rand(*shape, length, device=device).topk(kept, sorted=False).indices
    return chosen.sort().values


def gpt_sample_tokens(
    reserved_length: int,
    seq_length: int,
    batch_size: int,
    layers: int = 1,
    device: torch.device | str = "cpu",
    attn_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Indices of [layers, batch, kept], and the corner of a causal mask that fits them."""
    indices = sample_tokens(reserved_length, seq_length, layers, batch_size, device=device)
    kept = slice(reserved_length)
    return indices.int(), None if attn_mask is None else attn_mask[..., kept, kept]


def bert_sample_tokens(
    reserved_length: int,
    seq_length: int,
    batch_size: int,
    layers: int = 1,
    device: torch.device | str = "cpu",
    attn_mask: Tensor | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Indices of [layers, batch, kept], and for each layer the mask between its tokens."""
    indices = sample_tokens(reserved_length, seq_length, layers, batch_size, device=device)
    masks = [
        None if attn_mask is None else gather_mask(attn_mask, each, seq_length) for each in indices
    ]
    return indices.int(), masks


def gather_mask(mask: Tensor, indices: Tensor, length: int) -> Tensor:
    """The kept tokens' part of a mask of [batch, keys] or [batch, heads, queries, keys]."""
    batch = (1, len(indices))
    if isinstance(mask, Tensor) and mask.dim() == 2:
        check_shape(_OP, "the mask", mask, batch=batch, keys=length)
        return gather_along(mask, indices, 1)
    keys = (length, length + 1)  # transformers 4 may make a causal mask with one key to spare.
    check_shape(_OP, "the mask", mask, batch=batch, heads=None, queries=(1, length), keys=keys)
    rows = mask if mask.shape[2] == 1 else gather_along(mask, indices, 2)
    return gather_along(rows, indices, 3)


def gather_along(tensor: Tensor, indices: Tensor, dim: int) -> Tensor:
    """Each sample's positions along `dim`, of a tensor whose first dimension is the batch or 1."""
    tensor = tensor.expand(len(indices), *tensor.shape[1:]).movedim(dim, 1)
    samples = torch.arange(len(indices), device=indices.device)[:, None]
    return tensor[samples, indices].movedim(1, dim).contiguous()


def token_sort_(indices: Tensor, seq_length: int) -> Tensor:
    return indices.copy_(indices.sort().values)


def token_gather(activations: Tensor, indices: Tensor, batch_first: bool) -> Tensor:
    return activations.gather(int(batch_first), _index(activations, indices, batch_first))


def token_scatter_(whole: Tensor, part: Tensor, indices: Tensor, batch_first: bool) -> Tensor:
    index = _index(whole, indices, batch_first)
    sizes = dict(zip(_dims(batch_first), index.shape, strict=True))
    check_shape(_OP, "the layer's output", part, **sizes)
    # Under autocast, a layer may return another dtype than it was given.
    return whole.scatter_(int(batch_first), index, part.to(whole.dtype))


class GatherTokens:
    """DeepSpeed has an autograd function here. torch differentiates these operators itself."""

    @staticmethod
    def apply(activations: Tensor, indices: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        """Returns all the tokens, and the chosen ones."""
        return activations, token_gather(activations, indices, batch_first)


class ScatterTokens:
    @staticmethod
    def apply(whole: Tensor, part: Tensor, indices: Tensor, batch_first: bool) -> Tensor:
        """A copy of `whole`, with `part` in place of the chosen tokens."""
        return token_scatter_(whole.clone(), part, indices, batch_first)


def check_activations(activations: Tensor, batch_first: bool) -> None:
    check_shape(_OP, "hidden states", activations, **dict.fromkeys(_dims(batch_first)))


def _dims(batch_first: bool) -> tuple[str, ...]:
    return ("batch", "length", "width") if batch_first else ("length", "batch", "width")


def _index(activations: Tensor, indices: Tensor, batch_first: bool) -> Tensor:
    check_activations(activations, batch_first)
    check_shape(_OP, "indices", indices, batch=activations.shape[not batch_first], kept=None)
    check_device(_OP, activations=activations, indices=indices)
    if indices.dtype not in (torch.int32, torch.int64):
        raise MylibError(f"{_OP} needs indices in torch.int32 or torch.int64, not {indices.dtype}.")
    index = indices if batch_first else indices.T
    return index.long()[..., None].expand(-1, -1, activations.shape[2])
