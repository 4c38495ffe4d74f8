"""Turns a user's data into the tokens to train on.

`read` checks every row and needs no tokenizer, so a bad row is named before any model loads.
`tokenize` renders the rows and marks the tokens that the loss falls on. Both stream into files in
a folder of the caller's. Every rank imports this package to open `Examples`, so it imports no
library but numpy until one is needed.
"""

from mylib.finetuning.data.examples import Examples
from mylib.finetuning.data.rows import Rows, read
from mylib.finetuning.data.tokenizing import tokenize

__all__ = ["Examples", "Rows", "read", "tokenize"]
