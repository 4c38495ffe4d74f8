"""Sequence parallelism: a group of ranks is given one batch, and each takes a part of its tokens.

A transformers model needs only `sequence_parallel_size`. Other models call these functions.
"""

from mylib.sequence.splitting import Split, split
from mylib.sequence.ulysses import attention

__all__ = ["Split", "attention", "split"]
