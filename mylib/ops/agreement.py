"""Runs each kernel beside its reference. Quick enough to do on every device's first use."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from mylib.ops import codec
from mylib.ops.batch import CHUNK, STORED, Batch, Span
from mylib.ops.kernels import Kernels
from mylib.ops.reference import Reference
from mylib.ops.rules import Adagrad, Adam, Compactable, Descent, Lamb, Lion, MuonMomentum, Rule

_RULES: dict[str, Rule] = {
    "adamw": Adam(lr=0.1, eps=1e-3, weight_decay=0.1),
    "adam": Adam(lr=0.1, eps=1e-3, weight_decay=0.1, decoupled=False),
    "lion": Lion(lr=0.1, weight_decay=0.1),
    "adagrad": Adagrad(lr=0.1, lr_decay=0.1, weight_decay=0.1),
    "lamb": Lamb(lr=0.1, eps=1e-3, weight_decay=0.1),
    "muon": MuonMomentum(),
    "descent": Descent(lr=0.1, weight_decay=0.1),
}
# One for each dtype: a few vectors and a tail, a second chunk, and less than a vector.
_QUICK_LENGTHS = (133, CHUNK + 37, 3)
_SHIFTS = 4096


class _Inputs:
    """Hands out the same tensors after every `rewind`, at aligned and unaligned addresses."""

    def __init__(self, device: torch.device, lengths: tuple[int, int, int]) -> None:
        # A generator of its own, so that the user's random numbers are left alone.
        generator = torch.Generator("cpu").manual_seed(0)
        size = max(lengths) + 2 * _SHIFTS
        pool = torch.rand(size, generator=generator, dtype=torch.float32, device="cpu")
        self.device = device
        self.lengths = lengths
        self._pool = (pool * 2 - 1).to(device)
        self._taken = 0

    def rewind(self) -> "_Inputs":
        self._taken = 0
        return self

    def take(self, length: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self._taken += 1
        offset, start = self._taken % 3, self._taken * 101 % _SHIFTS
        return self._pool[start : start + offset + length].to(dtype, copy=True)[offset:]

    def doubles(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)


def disagreements(
    kernels: Kernels, device: torch.device, lengths: tuple[int, int, int] = _QUICK_LENGTHS
) -> Iterator[tuple[str, str | None]]:
    """Each kernel's name, with how it differs from its reference, or None if it doesn't."""
    cases: dict[str, Callable[[Kernels, _Inputs], list[Tensor]]] = {
        **{name: partial(_update, rule) for name, rule in _RULES.items()},
        **{
            f"compact {name}": partial(_compact_update, rule)
            for name, rule in _RULES.items()
            if isinstance(rule, Compactable) and name != "adam"
        },
        "codec": _convert,
        "reduce": _reduce,
        "sum_of_squares": _sum_of_squares,
    }
    inputs = _Inputs(device, lengths)
    for name, case in cases.items():
        found, expected = case(kernels, inputs.rewind()), case(Reference(), inputs.rewind())
        yield name, next(filter(None, map(_difference, found, expected)), None)


def _update(rule: Rule, kernels: Kernels, inputs: _Inputs) -> list[Tensor]:
    def span(length: int, dtype: torch.dtype, follows_weights: bool) -> Span:
        master, weights = inputs.take(length), inputs.take(length, dtype)
        weights[::2] = master[::2]  # The others stand for edits.
        state = tuple(inputs.take(length).abs_() for _ in rule.state_keys)
        return Span(master, inputs.take(length, dtype), state, weights, follows_weights)

    kinds = product(zip(inputs.lengths, STORED, strict=True), (False, True))
    batch = Batch(span(length, dtype, follows) for (length, dtype), follows in kinds)
    squares = inputs.doubles(len(batch), 2)
    if isinstance(rule, Lamb):
        kernels.lamb_moments(rule, batch, 3, 0.5, squares)
        kernels.lamb_apply(rule, batch, 3, inputs.take(len(batch)))
    else:
        kernels.update(rule, batch, 3, 0.5)
    written = (t for span in batch.spans for t in (span.master, *span.state, span.weights))
    return [squares, *(tensor for tensor in written if tensor is not None)]


def _compact_update(rule: Compactable, kernels: Kernels, inputs: _Inputs) -> list[Tensor]:
    def span(master_bits: int, is_encoded: bool) -> Span:
        length = codec.padded(inputs.lengths[0])
        state = [inputs.take(length).abs_() for _ in rule.state_keys]
        return Span(
            inputs.take(length, torch.float32 if master_bits == 32 else torch.bfloat16),
            inputs.take(length),
            tuple(map(codec.encoded, state, codec.STATE_CURVES) if is_encoded else state),
            correction=codec.corrections_of(inputs.take(length)) if master_bits == 24 else None,
            is_stochastic=master_bits < 32,
            origin=master_bits,
        )

    spans = span(32, True), span(24, True), span(16, False)
    kernels.update(rule, Batch(spans), 3, 0.5)
    assert spans[1].correction is not None
    # Rounding to 24 bits may turn a float32's last digit into as much as the tolerance.
    corrected = codec.corrected(spans[1].master, spans[1].correction) / 8
    return [spans[0].master, corrected, spans[2].master, *(t for s in spans for t in s.state)]


def _convert(kernels: Kernels, inputs: _Inputs) -> list[Tensor]:
    results = []
    for curve, dtype in zip(codec.Curve, STORED, strict=True):
        values = inputs.take(codec.padded(inputs.lengths[0]), dtype)
        blocks = torch.empty_like(expected := codec.encoded(values, curve))
        kernels.encode(values, blocks, curve)
        kernels.decode(expected, values, curve)
        results += [blocks, values]
    return results


def _reduce(kernels: Kernels, inputs: _Inputs) -> list[Tensor]:
    results = []
    for (length, dtype), accumulate in product(
        zip(inputs.lengths, STORED, strict=True), (False, True)
    ):
        sources = [inputs.take(length, dtype) for _ in range(3)]
        out, squares = inputs.take(length) if accumulate else sources[1], inputs.doubles()
        kernels.reduce(sources, out, 0.25, accumulate, squares)
        results += [out, squares]
    return results


def _sum_of_squares(kernels: Kernels, inputs: _Inputs) -> list[Tensor]:
    tensors = list(map(inputs.take, inputs.lengths, STORED))
    total, each = inputs.doubles(), inputs.doubles(len(tensors))
    kernels.sum_of_squares(tensors, total)
    kernels.squares_of_each(tensors, each)
    return [total, each]


def _difference(found: Tensor, expected: Tensor) -> str | None:
    if found.dtype == torch.uint8:  # Now and then, a rounding tips a value to the next code.
        wrong = int((found != expected).sum())
        return f"{wrong} of {len(found)} encoded bytes differ" if wrong > len(found) / 50 else None
    # A float32 that is off by a rounding can land on the neighbouring 16-bit value.
    tolerance = max(1e-5, torch.finfo(found.dtype).eps)
    found, expected = found.view(-1), expected.view(-1)
    if torch.allclose(found, expected, rtol=tolerance, atol=1e-5):
        return None
    index = int((~torch.isclose(found, expected, rtol=tolerance, atol=1e-5)).nonzero()[0])
    return (
        f"element {index} of a {found.dtype} result is {found[index].item():.7g}, "
        f"and the reference's is {expected[index].item():.7g}"
    )
