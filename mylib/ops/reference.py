"""Every kernel in plain torch ops: what kernels are checked against, and what runs without them."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mylib.ops import codec
from mylib.ops.batch import Batch, Span
from mylib.ops.codec import STATE_CURVES, Curve
from mylib.ops.rules import (
    Adagrad,
    Adam,
    Descent,
    Elementwise,
    Lamb,
    Lion,
    MuonMomentum,
    Rule,
    bias_corrections,
)


class Reference:
    name = "torch"

    @torch.no_grad()
    def update(self, rule: Elementwise, batch: Batch, step: int, grad_scale: float) -> None:
        for span in batch.spans:
            for tile in _tiles(span):
                master, state = _load(tile), tile.state
                if tile.is_encoded:
                    state = tuple(map(codec.decoded, state, STATE_CURVES))
                _step(rule, step, master, _scaled_grad(rule, tile, grad_scale), state)
                if tile.is_compact:
                    _store_compact(tile, master, state, codec.noise_for(master, tile.origin, step))
                else:
                    _store(tile, master)

    @torch.no_grad()
    def encode(self, values: Tensor, blocks: Tensor, curve: Curve) -> None:
        for part in _slices(values):
            _blocks_of(blocks, part).copy_(codec.encoded(values.view(-1)[part], curve))

    @torch.no_grad()
    def decode(self, blocks: Tensor, values: Tensor, curve: Curve) -> None:
        for part in _slices(values):
            values.view(-1)[part] = codec.decoded(_blocks_of(blocks, part), curve)

    @torch.no_grad()
    def lamb_moments(
        self, rule: Lamb, batch: Batch, step: int, grad_scale: float, squares: Tensor
    ) -> None:
        for span, sums in zip(batch.spans, squares, strict=True):
            for tile in _tiles(span):
                master = _load(tile)
                _advance_moments(rule, _scaled_grad(rule, tile, grad_scale), *tile.state)
                sums[0] += _squares(master)
                sums[1] += _squares(_lamb_direction(rule, master, *tile.state))

    @torch.no_grad()
    def lamb_apply(self, rule: Lamb, batch: Batch, step: int, ratios: Tensor) -> None:
        for span, step_size in zip(
            batch.spans, ratios.view(-1) * rule.step_size(step), strict=True
        ):
            for tile in _tiles(span):
                master = _load(tile)
                master -= _lamb_direction(rule, master, *tile.state) * step_size
                _store(tile, master)

    @torch.no_grad()
    def reduce(
        self,
        sources: Sequence[Tensor],
        out: Tensor,
        scale: float,
        accumulate: bool,
        squares: Tensor | None,
    ) -> None:
        for part in _slices(out):
            total = sources[0].view(-1)[part].to(torch.float32, copy=True)
            for source in sources[1:]:
                total += source.view(-1)[part]
            total *= scale
            if accumulate:
                total += out.view(-1)[part]
            out.view(-1)[part] = total
        if squares is not None:
            self.sum_of_squares([out], squares)

    @torch.no_grad()
    def sum_of_squares(self, tensors: Sequence[Tensor], out: Tensor) -> None:
        out.zero_()
        for tensor in tensors:
            for part in _slices(tensor):
                out += _squares(tensor.view(-1)[part])

    def squares_of_each(self, tensors: Sequence[Tensor], out: Tensor) -> None:
        for tensor, total in zip(tensors, out, strict=True):
            self.sum_of_squares([tensor], total)


def with_edits(exact: Tensor, rounded: Tensor) -> Tensor:
    """`exact`, except where its rounded copy has been changed since."""
    return torch.where(exact.to(rounded.dtype) == rounded, exact, rounded)


def _step(
    rule: Elementwise, step: int, master: Tensor, grad: Tensor, state: Sequence[Tensor]
) -> None:
    match rule:
        case Adam():
            _adam(rule, step, master, grad, *state)
        case Lion():
            _lion(rule, master, grad, *state)
        case Adagrad():
            _adagrad(rule, step, master, grad, *state)
        case MuonMomentum():
            _muon_momentum(rule, master, grad, *state)
        case Descent():
            master.mul_(1 - rule.lr * rule.weight_decay).sub_(grad, alpha=rule.lr)


def _adam(
    rule: Adam, step: int, master: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor
) -> None:
    if rule.decoupled:
        master *= 1 - rule.lr * rule.weight_decay
    elif rule.weight_decay:
        grad += master * rule.weight_decay
    _advance_moments(rule, grad, exp_avg, exp_avg_sq)
    first, second = bias_corrections(rule, step)
    denominator = exp_avg_sq.sqrt().div_(math.sqrt(second)).add_(rule.eps)
    master.addcdiv_(exp_avg, denominator, value=-rule.lr / first)


def _lion(rule: Lion, master: Tensor, grad: Tensor, exp_avg: Tensor) -> None:
    # Products are rounded before they are added: near zero, a fused multiply-add flips the sign.
    blend = exp_avg * rule.beta1 + grad * (1 - rule.beta1)
    master.mul_(1 - rule.lr * rule.weight_decay).sub_(blend.sign_(), alpha=rule.lr)
    exp_avg.mul_(rule.beta2).add_(grad, alpha=1 - rule.beta2)


def _adagrad(rule: Adagrad, step: int, master: Tensor, grad: Tensor, total: Tensor) -> None:
    if rule.weight_decay:
        grad += master * rule.weight_decay
    total.addcmul_(grad, grad)
    master.addcdiv_(grad, total.sqrt().add_(rule.eps), value=-rule.step_size(step))


def _muon_momentum(rule: MuonMomentum, direction: Tensor, grad: Tensor, momentum: Tensor) -> None:
    momentum.lerp_(grad, 1 - rule.momentum)
    direction.copy_(grad.lerp(momentum, rule.momentum) if rule.nesterov else momentum)


def _advance_moments(rule: Adam | Lamb, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
    exp_avg.mul_(rule.beta1).add_(grad, alpha=1 - rule.beta1)
    exp_avg_sq.mul_(rule.beta2).addcmul_(grad, grad, value=1 - rule.beta2)


def _lamb_direction(rule: Lamb, master: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> Tensor:
    return exp_avg / exp_avg_sq.sqrt().add_(rule.eps) + master * rule.weight_decay


def _scaled_grad(rule: Rule, tile: Span, grad_scale: float) -> Tensor:
    return _widen(tile.grad) * (-grad_scale if rule.maximize else grad_scale)


def _widen(tensor: Tensor) -> Tensor:
    """The tensor itself, unless it has 16 bits."""
    return tensor.float() if tensor.element_size() == 2 else tensor


def _load(tile: Span) -> Tensor:
    if tile.correction is not None:
        return codec.corrected(tile.master, tile.correction)
    if tile.follows_weights and tile.weights is not None:
        return with_edits(tile.master, tile.weights).to(_widen(tile.master).dtype)
    return _widen(tile.master)


def _store(tile: Span, master: Tensor) -> None:
    if master is not tile.master:
        tile.master.copy_(master)
    if tile.weights is not None:
        tile.weights.copy_(master)


def _store_compact(tile: Span, master: Tensor, state: Sequence[Tensor], noise: Tensor) -> None:
    if tile.is_stochastic:
        codec.round_stochastically(master, noise, tile.master, tile.correction)
    else:
        _store(tile, master)
    for place, blocks in enumerate(tile.state if tile.is_encoded else ()):
        blocks.copy_(codec.encoded(state[place], STATE_CURVES[place], noise >> 8 * (place + 1)))


def _squares(tensor: Tensor) -> Tensor:
    return tensor.double().square().sum()


def _slices(tensor: Tensor) -> Iterator[slice]:
    """Temporaries stay in a CPU's cache, and are large enough to be worth a launch on a GPU."""
    size = 1 << 18 if tensor.is_cpu else 1 << 24
    return (slice(start, start + size) for start in range(0, tensor.numel(), size))


def _blocks_of(blocks: Tensor, part: slice) -> Tensor:
    return blocks.view(-1)[codec.encoded_bytes(part.start) : codec.encoded_bytes(part.stop)]


def _tiles(span: Span) -> Iterator[Span]:
    for part in _slices(span.master):
        yield Span(
            span.master.view(-1)[part],
            span.grad.view(-1)[part],
            tuple(
                _blocks_of(tensor, part) if span.is_encoded else tensor.view(-1)[part]
                for tensor in span.state
            ),
            None if span.weights is None else span.weights.view(-1)[part],
            span.follows_weights,
            None if span.correction is None else span.correction.view(-1)[part],
            span.is_stochastic,
            span.origin + part.start,
        )
