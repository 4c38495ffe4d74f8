"""DeepSpeed's tiled computations, on `mylib.activations.tiled`.

Unlike there, the ranks needn't agree on `shards`, and `compute_params` may be left out.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from mylib.activations import tiled
from mylib.errors import MylibError

_Parameters = Iterable[Tensor] | None


class TiledMLP:
    @staticmethod
    def apply(
        fn: Callable[..., Tensor], module: Any, x: Tensor, shards: int, compute_params: _Parameters
    ) -> Tensor:
        return _in_shards(lambda tile: fn(module, tile), [x], -2, shards, compute_params)


class TiledFusedLogitsLoss:
    @staticmethod
    def apply(
        fn: Callable[..., Tensor],
        module: Any,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        shards: int,
        compute_params: _Parameters,
        output_reduction: str,
    ) -> Tensor:
        rows = [each.flatten(0, 1) for each in (x, y, mask) if each is not None]
        losses = _in_shards(lambda *tile: fn(module, *tile), rows, 0, shards, compute_params)
        return _reduced(losses, output_reduction)


def sequence_tiled_compute(
    fn: Callable[..., Tensor],
    seqlen: int,
    shards: int,
    kwargs_to_shard: dict[str, Tensor],
    kwargs_to_pass: dict[str, Any],
    grad_requiring_tensor_key: str,
    compute_params: _Parameters = None,
    output_unshard_dimension: int = 1,
    output_reduction: str | None = "mean",
) -> Tensor:
    """The tensors tell their length, which of them take gradients, and how the results join."""

    def run(*tile: Tensor) -> Tensor:
        return fn(**dict(zip(kwargs_to_shard, tile, strict=True)), **kwargs_to_pass)

    output = _in_shards(run, list(kwargs_to_shard.values()), 1, shards, compute_params)
    return output if output_reduction is None else _reduced(output, output_reduction)


def _in_shards(
    fn: Callable[..., Tensor], inputs: list[Tensor], dim: int, shards: int, parameters: _Parameters
) -> Tensor:
    if shards < 1:
        raise MylibError(f"shards is {shards}; give a whole number above 0.")
    size = max(1, -(-inputs[0].shape[dim] // shards))
    return tiled(fn, *inputs, tile_size=size, dim=dim, parameters=parameters or ())


def _reduced(output: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum"):
        raise MylibError(f"output_reduction is {reduction!r}; give 'mean' or 'sum'.")
    return output.mean() if reduction == "mean" else output.sum()
