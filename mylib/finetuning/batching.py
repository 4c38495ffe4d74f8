"""Which examples each step takes, and how they are dealt to the ranks and their passes.

A step's examples depend only on the seed and the step's number. So a checkpoint needs no position
in the data, and any number of ranks computes the same loss.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

IGNORED = -100

Indices = NDArray[np.int64]
Example = tuple[NDArray[np.int32], NDArray[np.bool_]]
"""Its tokens, and for each whether it is a target."""


def split(groups: Indices, held_out: int, seed: int) -> tuple[Indices, Indices]:
    """The examples to train on, and those of `held_out` groups. Groups are numbered from 0."""
    chosen = np.random.default_rng(seed).permutation(groups[-1] + 1)[:held_out]
    is_held_out = np.isin(groups, chosen)
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def batches(examples: Indices, batch_size: int, seed: int, start: int = 0) -> Iterator[Indices]:
    """Each step's examples without end, from step `start`. An epoch's last step may be short."""
    epoch, step = divmod(start, steps_in_epoch(len(examples), batch_size))
    while True:
        order = np.random.default_rng([seed, epoch + 1]).permutation(examples)
        for first in range(step * batch_size, len(order), batch_size):
            yield order[first : first + batch_size]
        epoch, step = epoch + 1, 0


def steps_in_epoch(examples: int, batch_size: int) -> int:
    return -(-examples // batch_size)


@dataclass(frozen=True)
class MicroBatch:
    """One rank's examples for one forward pass. They all begin with the same `prefix` tokens."""

    examples: Sequence[Example]
    prefix: int = 0

    @property
    def targets(self) -> int:
        return sum(int(trained.sum()) for _, trained in self.examples)

    @property
    def lengths(self) -> list[int]:
        return [len(tokens) for tokens, _ in self.examples]

    def packed(self) -> dict[str, Indices]:
        """One row with no padding, in which only the first example has the prefix."""
        starts = [0] + [self.prefix] * (len(self.examples) - 1)
        rows = zip(map(_columns, self.examples), starts, strict=True)
        row = np.concatenate([columns[:, start:] for columns, start in rows], 1)
        return dict(zip(("input_ids", "labels", "position_ids"), row[:, None], strict=True))

    def padded(self) -> dict[str, Indices]:
        """A row for each example, padded on the right."""
        mask = np.arange(max(self.lengths)) < np.array(self.lengths)[:, None]
        tokens, labels = np.zeros(mask.shape, np.int64), np.full(mask.shape, IGNORED, np.int64)
        tokens[mask], labels[mask], _ = np.concatenate([*map(_columns, self.examples)], 1)
        return {"input_ids": tokens, "labels": labels, "attention_mask": mask.astype(np.int64)}


def _columns(example: Example) -> Indices:
    tokens, trained = example
    labels = np.where(trained, tokens, IGNORED)
    return np.stack([tokens, labels, np.arange(len(tokens))]).astype(np.int64)


@dataclass(frozen=True)
class Dealer:
    """Gives the ranks equal work, in as few passes as hold it."""

    ranks: int
    capacity: int
    """The tokens in a pass, with any padding. A longer example gets a pass to itself."""
    packs: bool = True
    shares_prefix: bool = True
    target_cost: float = 0.0
    """The output layer's work for a target, as a share of the blocks' work for a token."""

    def deal(self, examples: Sequence[Example]) -> list[list[MicroBatch]]:
        """For each rank, the same number of micro-batches. The last ones may be empty."""
        prefix = _shared_prefix(examples) if self.packs and self.shares_prefix else 0
        hands: list[list[Example]] = [[] for _ in range(self.ranks)]
        loads = [(0.0, rank) for rank in range(self.ranks)]
        # The longest go first, so that the short ones can even out what they leave.
        for tokens, trained in sorted(examples, key=lambda example: -len(example[0])):
            load, rank = loads[0]
            cost = len(tokens) - prefix + self.target_cost * int(trained.sum())
            heapq.heapreplace(loads, (load + cost, rank))
            hands[rank].append((tokens, trained))
        passes = [self._first_fit(hand, prefix) for hand in hands]
        count = max(map(len, passes))
        return [own + [MicroBatch(())] * (count - len(own)) for own in passes]

    def _first_fit(self, longest_first: list[Example], prefix: int) -> list[MicroBatch]:
        passes: list[list[Example]] = []
        sizes: list[int] = []
        for example in longest_first:
            for index, others in enumerate(passes):
                growth = len(example[0]) - prefix if self.packs else len(others[0][0])
                if sizes[index] + growth <= self.capacity:
                    others.append(example)
                    sizes[index] += growth
                    break
            else:
                passes.append([example])
                sizes.append(len(example[0]))
        return [MicroBatch(each, prefix) for each in passes]


def _shared_prefix(examples: Sequence[Example]) -> int:
    """The length of what all begin with, such as a system prompt, and that predicts no target."""
    length = min(int(trained.argmax()) for _, trained in examples) - 1
    openings = np.stack([tokens[:length] for tokens, _ in examples])
    differences = np.flatnonzero((openings != openings[0]).any(0))
    return int(differences[0]) if len(differences) else length
