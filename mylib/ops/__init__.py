"""Fused kernels for CPU, CUDA and ROCm, behind checked calls. Each has a reference in torch ops."""

from typing import TYPE_CHECKING

from mylib import extra_names
from mylib.ops.batch import Batch, Span
from mylib.ops.calls import (
    decode,
    encode,
    lamb_apply,
    lamb_moments,
    reduce,
    squares_of_each,
    sum_of_squares,
    update,
)
from mylib.ops.codec import Curve, encoded_bytes
from mylib.ops.cpu import set_threads
from mylib.ops.dispatch import prepare
from mylib.ops.reference import with_edits
from mylib.ops.rules import Adagrad, Adam, Descent, Lamb, Lion, MuonMomentum, Rule

__all__ = [
    "Adagrad",
    "Adam",
    "Batch",
    "Curve",
    "Descent",
    "Lamb",
    "Lion",
    "MuonMomentum",
    "Rule",
    "Span",
    "decode",
    "encode",
    "encoded_bytes",
    "lamb_apply",
    "lamb_moments",
    "prepare",
    "reduce",
    "set_threads",
    "squares_of_each",
    "sum_of_squares",
    "update",
    "with_edits",
]

if not TYPE_CHECKING:
    __getattr__ = extra_names.getattr_for(__name__)
