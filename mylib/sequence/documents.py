"""Which tokens of a batch may attend to each other, worked out once on the host."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Document:
    """A run of positions that attend causally to each other, and to no others."""

    is_real: bytes
    """For each position, 0 if it is padding and otherwise 1."""

    def __len__(self) -> int:
        return len(self.is_real)

    @property
    def tokens(self) -> int:
        return self.is_real.count(1)

    @property
    def has_holes(self) -> bool:
        """Whether any padding comes before a token."""
        return b"\0\1" in self.is_real


Row = tuple[Document, ...]


def padded_row(mask: NDArray[np.generic]) -> Row:
    """Padding on the left is a document with no tokens."""
    flags = mask.astype(bool).tobytes()
    rest = flags.lstrip(b"\0")
    return tuple(Document(run) for run in (bytes(len(flags) - len(rest)), rest) if run)


def packed_row(positions: NDArray[np.int64]) -> Row:
    """As in transformers, a document begins wherever the positions don't go up by 1."""
    starts = np.flatnonzero(np.diff(positions) != 1) + 1
    return tuple(Document(b"\1" * len(run)) for run in np.split(positions, starts))
