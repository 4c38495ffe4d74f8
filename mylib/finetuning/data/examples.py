"""Tokenized examples in memory-mapped files, which all the ranks of a machine share."""

import tempfile
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Mask = NDArray[np.bool_]

_OPENING_TOKENS = 16


@dataclass(frozen=True)
class Examples:
    """Sequences of tokens, each with a mask of those that the loss falls on.

    A pickle holds only the fields below. The rest is in three files in `folder`, which is a new
    folder inside the one that `tokenize` was given:

    - tokens.bin has the tokens of all examples end to end, as int32.
    - trained.bin has a byte for each token.
    - index.bin has three int64 for each example: its tokens, its trained tokens and its group.

    Where the files were copied elsewhere, use `dataclasses.replace(examples, folder=there)`.
    """

    folder: Path
    digest: str  # of the tokens and the masks
    notes: tuple[str, ...]
    end_of_turn: int | None  # the token that ends an answer
    is_text: bool

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> tuple[Tokens, Mask]:
        """The tokens, and for each whether it is a target. The first never is."""
        end = self._ends[index]
        start = end - self.lengths[index]
        return np.array(self._tokens[start:end]), np.array(self._trained[start:end])

    def __iter__(self) -> Iterator[tuple[Tokens, Mask]]:
        return (self[index] for index in range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def lengths(self) -> NDArray[np.int64]:
        """How many tokens each example has."""
        return self._index[:, 0]

    @property
    def targets(self) -> NDArray[np.int64]:
        """How many trained tokens each example has."""
        return self._index[:, 1]

    @property
    def groups(self) -> NDArray[np.int64]:
        """A number for each example, counting from 0, which the examples of one chat share.

        Those repeat one another's turns, so a held-out split must keep them together.
        """
        return self._index[:, 2]

    @property
    def highest_token(self) -> int:
        return int(self._tokens.max())

    def prompt_length(self, index: int) -> int:
        """The number of tokens before the first answer, or of a plain text's opening."""
        tokens, trained = self[index]
        return min(_OPENING_TOKENS, len(tokens) // 2) if self.is_text else int(trained.argmax())

    def spans(self, index: int, tokenizer: Any) -> list[tuple[str, bool]]:
        """The example as text, cut into pieces that are trained and pieces that aren't."""
        tokens, trained = self[index]
        edges = [0, *(np.flatnonzero(trained[1:] != trained[:-1]) + 1), len(tokens)]
        spans, done = [], 0
        for start, end in pairwise(edges):
            # Decoded alone, a piece could lose its first space, or begin within a character.
            text = tokenizer.decode(tokens[:end].tolist(), clean_up_tokenization_spaces=False)
            text = text if end == len(tokens) else text.rstrip("\ufffd")
            spans.append((text[done:], bool(trained[start])))
            done = len(text)
        return spans

    @cached_property
    def _tokens(self) -> Tokens:
        return np.memmap(self.folder / "tokens.bin", np.int32, "r")

    @cached_property
    def _trained(self) -> Mask:
        return np.memmap(self.folder / "trained.bin", np.bool_, "r")

    @cached_property
    def _index(self) -> NDArray[np.int64]:
        return np.asarray(np.memmap(self.folder / "index.bin", np.int64, "r")).reshape(-1, 3)

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.lengths)


class ExampleWriter(ExitStack):
    """Writes the files of `Examples`, and closes them at the end of a `with` block."""

    def __init__(self, parent: Path) -> None:
        super().__init__()
        parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="examples-", dir=parent)).absolute()
        self.hash = xxhash.xxh3_128()
        self.group_count = 0
        self._files = [
            self.enter_context((self.folder / name).open("wb"))
            for name in ("tokens.bin", "trained.bin", "index.bin")
        ]

    def add_group(self, examples: list[tuple[list[int], bytearray]]) -> None:
        for tokens, trained in examples:
            entry = array("q", [len(tokens), trained.count(1), self.group_count])
            parts = array("i", tokens).tobytes(), bytes(trained), entry.tobytes()
            for file, part in zip(self._files, parts, strict=True):
                file.write(part)
                self.hash.update(part)
        self.group_count += 1
