"""What the references, the CPU kernels and the GPU kernels all provide."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from mylib.ops.batch import Batch
from mylib.ops.codec import Curve
from mylib.ops.rules import Elementwise, Lamb


class Kernels(Protocol):
    """The calls of `mylib.ops.calls`, which describes them and has checked their arguments."""

    name: str

    def update(self, rule: Elementwise, batch: Batch, step: int, grad_scale: float) -> None: ...

    def encode(self, values: Tensor, blocks: Tensor, curve: Curve) -> None: ...

    def decode(self, blocks: Tensor, values: Tensor, curve: Curve) -> None: ...

    def lamb_moments(
        self, rule: Lamb, batch: Batch, step: int, grad_scale: float, squares: Tensor
    ) -> None:
        """`squares` comes filled with zeros."""

    def lamb_apply(self, rule: Lamb, batch: Batch, step: int, ratios: Tensor) -> None: ...

    def reduce(
        self,
        sources: Sequence[Tensor],
        out: Tensor,
        scale: float,
        accumulate: bool,
        squares: Tensor | None,
    ) -> None: ...

    def sum_of_squares(self, tensors: Sequence[Tensor], out: Tensor) -> None: ...

    def squares_of_each(self, tensors: Sequence[Tensor], out: Tensor) -> None: ...
