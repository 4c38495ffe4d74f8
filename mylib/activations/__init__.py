"""Less memory for activations: the config's `activations` switches, and two plain functions."""

from mylib.activations.chunked_loss import chunked_cross_entropy
from mylib.activations.tiling import tiled

__all__ = ["chunked_cross_entropy", "tiled"]
