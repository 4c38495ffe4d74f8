"""Operators for which torch takes another way on a GPU, one that has no CPU kernel."""

import warnings
from functools import partial

import torch

_aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def install():
    for key in ("CUDA", "AutogradCUDA"):
        _library.impl("scaled_dot_product_attention", _attention, key)
        _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    _library.impl("_use_cudnn_ctc_loss", lambda *_: False, "CUDA")
    _library.impl("_use_cudnn_ctc_loss.Tensor", lambda *_: False, "CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it replaces the CPU's kernel.
        _library.impl("histc", _histogram, "CUDA")
    for name in ("mm", "addmm", "bmm"):
        for overload in ("dtype", "dtype_out"):
            _library.impl(f"{name}.{overload}", partial(_widened, getattr(torch, name)), "CUDA")


def _widened(product, *args, out=None, **scales):
    *matrices, dtype = args
    result = product(*(each.to(dtype) for each in matrices), **scales)
    return result if out is None else out.copy_(result)


def _histogram(values, bins=100, min=0, max=0):
    """A GPU also counts integers, such as the experts that tokens go to."""
    counts = values.new_empty(bins, dtype=torch.float64)
    return torch.histc(values.double(), bins, min, max, out=counts).to(values.dtype)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """A GPU doesn't hold the whole matrix of scores, as torch's fallback does."""
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
    fits = query.dim() == 4 and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    if dropout_p or not fits or (attn_mask is not None and attn_mask.requires_grad):
        fallback = _aten._scaled_dot_product_attention_math
        return fallback(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
    return _aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
    )[0]


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(inputs, hiddens, cell, input_bias=None, hidden_bias=None):
    gates = _biased(inputs, input_bias) + _biased(hiddens, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs, hiddens, state, input_bias=None, hidden_bias=None):
    ours, theirs = (
        _biased(inputs, input_bias).chunk(3, 1),
        _biased(hiddens, hidden_bias).chunk(3, 1),
    )
    reset, update = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    return torch.lerp((ours[2] + reset * theirs[2]).tanh(), state, update), inputs
