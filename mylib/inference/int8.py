"""Layers whose matrices stay in the codec's 8-bit blocks, and are decoded as they are used.

Each row is encoded on its own, so a linear layer decodes a tile of rows at a time, and an embedding
only the rows that it looks up. No decoded weight outlives the call that needed it.
"""

import threading
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mylib import ops
from mylib.ops import codec
from mylib.torch_versions import is_compiling
from mylib.zero.cpu import host_memory

# Elements decoded at a time: on a CPU they stay in cache, and on a GPU the launches stay few.
_CPU_TILE, _GPU_TILE = 1 << 20, 1 << 25

_this_thread = threading.local()


@dataclass(frozen=True)
class _Matrix:
    """What the blocks stand for."""

    shape: torch.Size
    dtype: torch.dtype

    def decode(self, blocks: Tensor, *, briefly: bool = False) -> Tensor:
        """From a row of bytes for each of some rows. `briefly` lets the next call overwrite it."""
        width = codec.padded(self.shape[-1])
        numel = len(blocks) * width
        if is_compiling():  # The compiler can't see into our kernel, but fuses these.
            values = codec.decoded(blocks, ops.Curve.LINEAR).to(self.dtype)
        elif briefly and blocks.is_cpu and numel:
            ops.decode(blocks.view(-1), values := _reused_tile(numel).view(self.dtype)[:numel])
        else:
            ops.decode(blocks.view(-1), values := blocks.new_empty(numel, dtype=self.dtype))
        return values.view(-1, width)[:, : self.shape[-1]]


def _reused_tile(numel: int) -> Tensor:
    """glibc would cut small tensors out of each freed tile, and grow by a tile for each layer."""
    if len(getattr(_this_thread, "tile", ())) < numel:
        with torch.inference_mode(False):
            [_this_thread.tile] = host_memory.zeros([(numel, torch.float32)])
    tile: Tensor = _this_thread.tile
    return tile


class _Encoded(nn.Module):
    """Has a buffer such as `weight_blocks` in place of `weight`, which can still be read."""

    matrices: dict[str, _Matrix]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("matrices", ()):
            return super().__getattr__(name)
        matrix = self.matrices[name]
        return matrix.decode(getattr(self, f"{name}_blocks")).reshape(matrix.shape)


class _EncodedLinear(_Encoded, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        matrix, blocks = self.matrices["weight"], self.weight_blocks
        width = codec.padded(matrix.shape[-1])
        rows = max(1, (_CPU_TILE if blocks.is_cpu else _GPU_TILE) // width)
        # Autograd keeps the weights for the input's gradient.
        decode = partial(matrix.decode, briefly=not torch.is_grad_enabled())
        if len(blocks) <= rows:
            return functional.linear(input, decode(blocks), self.bias)
        outputs = [functional.linear(input, decode(tile)) for tile in blocks.split(rows)]
        output = torch.cat(outputs, -1)
        return output if self.bias is None else output.add_(self.bias)


class _EncodedEmbedding(_Encoded, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        rows = self.matrices["weight"].decode(self.weight_blocks.index_select(0, input.flatten()))
        return rows.reshape(*input.shape, self.embedding_dim)


def can_encode(module: nn.Module, name: str, parameter: Tensor) -> bool:
    """Only the matrices of known layers. Norms, biases and the routers of experts stay exact."""
    if not parameter.is_floating_point() or parameter.dim() < 2:
        return False
    if parameter.shape[-1] < codec.BLOCK or parameter.dtype == torch.float64:
        return False
    if isinstance(module, nn.Embedding):
        return name == "weight" and module.max_norm is None  # That option rewrites the weight.
    is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    return name == "weight" if is_linear else parameter.dim() == 3 and name.endswith("_proj")


def encode_rows(rows: Tensor, blocks: Tensor) -> None:
    """`blocks` has a row of `ops.encoded_bytes` for each of `rows`."""
    if padding := -rows.shape[1] % codec.BLOCK:
        rows = functional.pad(rows, (0, padding))
    ops.encode(rows.contiguous().view(-1), blocks.view(-1))


def install(
    module: nn.Module, name: str, blocks: Tensor, shape: torch.Size, dtype: torch.dtype
) -> None:
    """Replaces the module's parameter `name` with its blocks."""
    delattr(module, name)
    module.register_buffer(f"{name}_blocks", blocks)
    vars(module).setdefault("matrices", {})[name] = _Matrix(shape, dtype)
    if not isinstance(module, _Encoded):
        module.__class__ = _encoded_class(type(module))  # type: ignore[arg-type]


@cache
def _encoded_class(original: type[nn.Module]) -> type[nn.Module]:
    """A subclass's own `forward`, such as one that scales an embedding, still comes first."""
    bases: tuple[type, ...] = (_Encoded, original)
    for layer, encoded in ((nn.Linear, _EncodedLinear), (nn.Embedding, _EncodedEmbedding)):
        if issubclass(original, layer):
            bases = (encoded,) if original is layer else (original, encoded)
    return type(f"Int8{original.__name__}", bases, {})
