"""What ZeRO++'s keys mean on these machines: which groups of neighbours each of them uses."""

from dataclasses import dataclass

from mylib.comm import Grid, Topology
from mylib.config import InvalidConfig, Problem
from mylib.zero.plan.settings import Settings

_HPZ = "zero_optimization.zero_hpz_partition_size"


@dataclass(frozen=True)
class ZeroPlusPlus:
    quantizes_weights: bool = False
    keeps_secondary_copy: bool = False
    weights_grid: Grid | None = None  # If weights are gathered in two hops.
    gradients_grid: Grid | None = None  # If gradients are quantized.

    @classmethod
    def of(cls, settings: Settings, topology: Topology) -> "ZeroPlusPlus":
        """A collective, if it makes groups."""
        ranks, size = topology.shard.size, settings.hpz_ranks
        if settings.stage < 3 or ranks == 1:
            return cls()
        if size > 1 and not _nest(size, ranks):
            message = f"is {size}, which doesn't divide the {ranks} ranks that shard the weights"
            raise InvalidConfig([Problem(_HPZ, f"{message}; use the ranks of one machine")])
        # A copy that was divided between all the ranks would be the shards themselves.
        keeps_copy = 1 < size < ranks
        in_use = {
            _HPZ: keeps_copy,
            "zero_optimization.zero_quantized_weights": settings.quantizes_weights,
            "zero_optimization.zero_quantized_gradients": settings.quantizes_gradients,
        }
        if not (keys := [key for key, is_on in in_use.items() if is_on]):
            return cls()
        each = _ranks_of_a_machine(keys[0], topology)
        if keeps_copy and not _nest(size, each):
            message = f"is {size}, which doesn't divide the {each} ranks of a machine; use {each}"
            raise InvalidConfig([Problem(_HPZ, message)])
        # Within one machine no link is slower than another, so there is a single hop.
        neighbours = each if each < ranks else 1
        gathering = size if keeps_copy else neighbours if settings.quantizes_weights else 1
        return cls(
            settings.quantizes_weights,
            keeps_copy,
            topology.subdivide(gathering) if gathering > 1 else None,
            topology.subdivide(neighbours) if settings.quantizes_gradients else None,
        )


def _ranks_of_a_machine(key: str, topology: Topology) -> int:
    machines, ranks = topology.machines, topology.shard.size
    if (each := machines.ranks_each) is None:
        message = (
            f"needs machines with equally many consecutive ranks, but {machines.describe()}; start "
            "as many ranks on each, or remove the key"
        )
        raise InvalidConfig([Problem(key, message)])
    if not _nest(each, ranks):
        message = (
            f"needs whole machines, but the weights are sharded over {ranks} ranks and a machine "
            f"has {each}; make zero_optimization.shard_ranks a multiple of {each}"
        )
        raise InvalidConfig([Problem(key, message)])
    return each


def _nest(first: int, second: int) -> bool:
    """Whether groups of the smaller size lie wholly inside those of the larger."""
    return max(first, second) % min(first, second) == 0
