"""Muon's orthogonalization: Newton-Schulz iterations that move every singular value towards 1."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

METHODS = ("gram", "standard")
# Rounding gives a Gram matrix negative eigenvalues, which grow unless it is made anew this early.
_STEPS_BEFORE_RESTART = 2


@dataclass(frozen=True)
class NewtonSchulz:
    """How one parameter is orthogonalized, as a batch of `count` matrices."""

    count: int
    rows: int
    columns: int
    method: str = "standard"
    coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315)
    steps: int = 5
    eps: float = 1e-7
    matches_adamw: bool = False

    @classmethod
    def of(cls, group: dict[str, Any], shape: torch.Size, heads: int | None) -> "NewtonSchulz":
        """For a group of torch's Muon, or of mylib's, which reads shapes as DeepSpeed does."""
        if "ns_method" not in group:
            if len(shape) != 2:  # torch checks only the groups that it is made with.
                raise ValueError(f"torch's Muon takes only matrices, and has a {tuple(shape)}.")
            options = tuple(group["ns_coefficients"]), group["ns_steps"], group["eps"]
            matches_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
            return cls(1, shape[0], shape[1], "standard", *options, matches_adamw)
        if heads:
            return cls(heads, shape[0] // heads, shape[1], group["ns_method"])
        if len(shape) == 4:  # A convolution has one row for each filter.
            return cls(1, shape[0], math.prod(shape[1:]), group["ns_method"])
        return cls(math.prod(shape[:-2]), shape[-2], shape[-1], group["ns_method"])

    @property
    def rate_factor(self) -> float:
        """It makes the size of an element's update independent of the number of rows."""
        if self.matches_adamw:
            return 0.2 * math.sqrt(max(self.rows, self.columns))
        return math.sqrt(max(1, self.rows / max(1, self.columns)))

    @property
    def cost(self) -> int:
        """In multiplications."""
        short, long = sorted((self.rows, self.columns))
        if self._iterates_on_gram:
            return self.count * short**2 * (4 * long + (4 * self.steps - 6) * short)
        return self.count * short**2 * self.steps * (2 * long + short)

    @property
    def _iterates_on_gram(self) -> bool:
        return self.method == "gram" and self.rows != self.columns

    def __call__(self, direction: Tensor) -> Tensor:
        """The update, in the direction's shape and dtype."""
        x = direction.reshape(self.count, self.rows, self.columns).squeeze(0)
        is_tall = self.rows > self.columns
        x = x.mT if is_tall else x
        # A Gram matrix needs more digits than bf16 has, and most CPUs have no products in fp16.
        dtype = torch.float16 if x.is_cuda else torch.float32
        x, dtype = (x.float(), dtype) if self.method == "gram" else (x, torch.bfloat16)
        # The Frobenius norm bounds the singular values, and the iteration needs them to be below 1.
        norm = torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True)
        with torch.autocast(x.device.type, enabled=False):
            x = (x / norm.clamp(min=self.eps)).to(dtype)
            if self._iterates_on_gram:
                x = self._on_gram(x, _STEPS_BEFORE_RESTART)
                x = self._on_gram(x, self.steps - _STEPS_BEFORE_RESTART)
            else:
                for _ in range(self.steps):
                    x = self._times(self._polynomial(x @ x.mT), x)
        return (x.mT if is_tall else x).to(direction.dtype).reshape(direction.shape)

    def _on_gram(self, x: Tensor, steps: int) -> Tensor:
        """The same steps with two products of the wide matrix in all, and the rest small ones.

        A step multiplies X by P, a polynomial of G = X Xᵀ. That makes the next G into P G P.
        """
        gram = x @ x.mT
        polynomial = self._polynomial(gram)
        product = polynomial.clone()
        product.diagonal(dim1=-2, dim2=-1).add_(self.coefficients[0])
        for _ in range(steps - 1):
            gram = self._times(polynomial, self._times(polynomial, gram))
            polynomial = self._polynomial(gram)
            product = self._times(polynomial, product)
        return product @ x

    def _polynomial(self, gram: Tensor) -> Tensor:
        """b G + c G², which is P without its constant term."""
        _, b, c = self.coefficients
        return _add_product(gram, gram, gram, beta=b, alpha=c)

    def _times(self, polynomial: Tensor, matrix: Tensor) -> Tensor:
        return _add_product(matrix, polynomial, matrix, beta=self.coefficients[0])


def _add_product(
    term: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float = 1
) -> Tensor:
    fused = torch.addmm if term.ndim == 2 else torch.baddbmm
    return fused(term, left, right, beta=beta, alpha=alpha)
