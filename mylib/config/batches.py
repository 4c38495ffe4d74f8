"""One global batch, split into micro-batches for whatever number of ranks a job has now."""

from typing import NamedTuple

from mylib.errors import ConfigError

_MOST_COUNTS_NAMED = 12


class Batch(NamedTuple):
    """The config's three batch sizes, in the order of `BATCH_KEYS`. None if not given."""

    total: int | None
    micro: int | None
    accumulation: int | None

    def leads_to(self, full: "Batch") -> bool:
        """Whether a config with these sizes resolves to `full`, on the ranks that it is for."""
        implied = self._replace(accumulation=self.accumulation or (None if self.total else 1))
        return all(ours in (None, theirs) for ours, theirs in zip(implied, full, strict=True))


def split_batch(total: int, given: Batch, ranks: int, sequence_size: int) -> Batch:
    """`total` over these ranks. The micro-batch never grows, as it may be all that fits."""
    per_rank, rest = divmod(total, max(1, ranks // sequence_size))
    if rest:
        counts = [n * sequence_size for n in range(1, total + 1) if total % n == 0]
        nearest = sorted(sorted(counts, key=lambda n: abs(n - ranks))[:_MOST_COUNTS_NAMED])
        raise ConfigError(
            f"This run's global batch is {total} samples, which {ranks} ranks can't share equally. "
            f"Run it on one of these numbers of ranks: {', '.join(map(str, nearest))}. To go on "
            "with another global batch, set train_batch_size to it."
        )
    largest = given.micro or max(1, per_rank // (given.accumulation or 1))
    micro = next(size for size in range(min(largest, per_rank), 0, -1) if per_rank % size == 0)
    return Batch(total, micro, per_rank // micro)
