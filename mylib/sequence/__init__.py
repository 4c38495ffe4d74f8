"""Sequence parallelism: a group of ranks is given one batch, and each takes a part of its tokens.

A transformers model needs only `sequence_parallel_size`. Other models call these functions.
"""

from typing import TYPE_CHECKING

from mylib import extra_names
from mylib.sequence.splitting import Split, split
from mylib.sequence.ulysses import attention

__all__ = ["Split", "attention", "split"]

if not TYPE_CHECKING:
    __getattr__ = extra_names.getattr_for(__name__)
