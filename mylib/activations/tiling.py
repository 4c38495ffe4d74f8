"""Running a function on a few positions at a time, in forward and again in backward.

The parameters are inputs of one autograd node, so each gets its gradient once, however many tiles
there are. Ranks with different lengths therefore still reduce their gradients in the same order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mylib.activations.replay import Autocast, RandomState, in_present_modes
from mylib.errors import MylibError
from mylib.torch_versions import leaves_behind, without_gradient_hooks

_most_tiles: ContextVar[int | None] = ContextVar("most_tiles", default=None)


def tiled(
    function: Callable[..., Tensor],
    *inputs: Tensor,
    tile_size: int,
    dim: int = -2,
    parameters: Iterable[Tensor] = (),
) -> Tensor:
    """`function(*inputs)`, holding the intermediate results of only `tile_size` positions at once.

    Each input is split along `dim`, and the tiles' results are joined along it, or stacked if they
    are single numbers. So `function` must treat each position by itself. It may use parameters
    freely: `parameters` is only for those that the first tile might not use.
    """
    lengths = {each.shape[dim] for each in inputs}
    if len(lengths) != 1 or tile_size < 1:
        raise MylibError(
            f"tiled needs a tile_size above 0 and inputs of one length along dim {dim}, and got "
            f"{tile_size} and the shapes {[tuple(each.shape) for each in inputs]}."
        )
    length, device = lengths.pop(), inputs[0].device
    if length <= tile_size:
        whole = function(*inputs)
        return whole if whole.dim() else whole[None]
    if isinstance(function, nn.Module):
        function = in_present_modes(function, function)
    tiling = _Tiling(function, tile_size, dim, Autocast(device), RandomState(device))
    first, *others = spans(length, tile_size)
    result, used = tiling.run(tiling.tile(inputs, first))
    result, shape = result.detach(), tiling.joined_shape(result, length)
    trained = dict.fromkeys(each for each in (*used, *parameters) if each.requires_grad)
    # The node comes before the work. A checkpoint around this stops its second run once all is
    # saved, and so skips the other tiles if nothing after them is needed, as in a Llama block.
    output: Tensor = _Tiled.apply(tiling, shape, result, len(inputs), *inputs, *trained)  # type: ignore[no-untyped-call]
    is_stacked = result.dim() == 0
    with torch.no_grad():
        tiling.part(output.detach(), first, is_stacked).copy_(result)
        for span in others:
            result, _ = tiling.run(tiling.tile(inputs, span))
            tiling.part(output.detach(), span, is_stacked).copy_(result)
    return output


def spans(length: int, size: int) -> list[slice]:
    """The positions of each tile. A length of 0 has one tile, which is empty."""
    starts = range(0, max(length, 1), size)[: _most_tiles.get()]
    return [slice(start, min(start + size, length)) for start in starts]


@contextmanager
def first_tiles_only() -> Iterator[None]:
    """For the planner, which computes no values. Later tiles take the same memory as these."""
    token = _most_tiles.set(2)
    try:
        yield
    finally:
        _most_tiles.reset(token)


@dataclass(frozen=True)
class _Tiling:
    function: Callable[..., Tensor]
    size: int
    dim: int
    autocast: Autocast
    random_state: RandomState

    def tile(self, inputs: Sequence[Tensor], span: slice) -> list[Tensor]:
        """It starts a graph of its own."""
        return [
            self.part(x.detach(), span).detach().requires_grad_(x.requires_grad) for x in inputs
        ]

    def part(self, whole: Tensor, span: slice, is_stacked: bool = False) -> Tensor:
        if is_stacked:
            return whole[span.start // self.size]
        return whole.narrow(self.dim, span.start, span.stop - span.start)

    def joined_shape(self, result: Tensor, length: int) -> list[int]:
        if not (shape := list(result.shape)):
            return [-(-length // self.size)]
        if not -len(shape) <= self.dim < len(shape) or shape[self.dim] != self.size:
            raise MylibError(
                f"tiled gave its function {self.size} positions along dim {self.dim}, and got the "
                f"shape {tuple(shape)}. Return as many positions, or a single number."
            )
        shape[self.dim] = length
        return shape

    def run(self, tile: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The result, and the trainable tensors that it depends on besides the tile."""
        with self.autocast.restored():
            result = self.function(*tile)
        own = set(map(id, tile))
        leaves = (node.variable for node in leaves_behind([result]))
        return result, [leaf for leaf in leaves if id(leaf) not in own]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tiling: _Tiling, shape: list[int], like: Tensor, inputs: int, *tensors: Tensor
    ) -> Tensor:
        ctx.tiling, ctx.is_stacked, ctx.parameters = tiling, like.dim() == 0, tensors[inputs:]
        ctx.save_for_backward(*tensors[:inputs])
        return like.new_empty(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("a tiled computation")
        tiling, parameters = ctx.tiling, ctx.parameters
        needed = ctx.needs_input_grad[4:]
        inputs = [
            each.detach().requires_grad_(on)
            for each, on in zip(ctx.saved_tensors, needed, strict=False)
        ]
        input_grads = [torch.zeros_like(each) if each.requires_grad else None for each in inputs]
        sums: list[Tensor | None] = [None] * len(parameters)
        # The parameters' hooks will run on the sums.
        with tiling.random_state.restored(), without_gradient_hooks(parameters):
            for span in spans(inputs[0].shape[tiling.dim], tiling.size):
                tile, tile_grad = tiling.tile(inputs, span), tiling.part(grad, span, ctx.is_stacked)
                found = _gradients(tiling, tile, parameters, tile_grad)
                for whole in input_grads:
                    if whole is not None and (part := found.pop(0)) is not None:
                        tiling.part(whole, span).copy_(part)
                sums = [_added(total, found.pop(0)) for total in sums]
        return None, None, None, None, *input_grads, *sums


def _gradients(
    tiling: _Tiling, tile: list[Tensor], parameters: Sequence[Tensor], grad: Tensor
) -> list[Tensor | None]:
    with torch.enable_grad():
        result, used = tiling.run(tile)
    if missed := set(used).difference(parameters):
        raise MylibError(
            f"A later tile used a parameter of shape {tuple(missed.pop().shape)} that the first "
            "didn't. List it in tiled's `parameters`."
        )
    wanted = [*(each for each in tile if each.requires_grad), *parameters]
    if not result.requires_grad:
        return [None] * len(wanted)
    return list(torch.autograd.grad(result, wanted, grad, allow_unused=True))


def _added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    """In fp32 at least, as 16 bits would be rounded once for every tile."""
    if part is None:
        return total
    return part.to(summing_dtype(part.dtype), copy=True) if total is None else total.add_(part)


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def refuse_create_graph(what: str) -> None:
    """For use in a node's backward, where gradients are on only under `create_graph`."""
    if torch.is_grad_enabled():
        raise MylibError(
            f"create_graph=True can't pass through {what}, which has no second derivative. Turn "
            "activations.chunked_loss and activations.tiled_mlp off."
        )
