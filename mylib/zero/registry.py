"""Finding the state that manages a parameter, without hanging anything on the parameter."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from mylib.errors import MylibError
from mylib.ops import encoded_bytes
from mylib.zero.params.placeholder import Placeholder
from mylib.zero.params.sharded_bucket import ShardedBucket
from mylib.zero.plan.settings import Place
from mylib.zero.state import ZeroState
from mylib.zero.storage.shard import COMPUTE

# A dict for its order, which must be the same on every rank.
_states: WeakKeyDictionary[ZeroState, None] = WeakKeyDictionary()


def register(state: ZeroState) -> None:
    _states[state] = None


def live_states() -> list[ZeroState]:
    return [state for state in _states if not state.retired]


def owners_of(parameters: Iterable[Tensor]) -> list[ZeroState]:
    ids = {id(parameter) for parameter in parameters}
    return [state for state in live_states() if not state.indices.keys().isdisjoint(ids)]


def owner_of(parameter: Tensor) -> ZeroState | None:
    return next(iter(owners_of([parameter])), None)


class Released(Placeholder):
    """A parameter of stage 3, outside the calls of its unit. A use of its values gathers it."""

    @classmethod
    def on_use(cls, operands: list[nn.Parameter]) -> None:
        for state in owners_of(operands):
            ours = [each for each in operands if id(each) in state.indices]
            if released := [each for each in ours if isinstance(each, Released)]:
                name = state.specs[state.indices[id(released[0])]].name
                label = f"the use of parameter '{name}' outside its unit's call"
                state.weights.gather_for_use(label, state.buckets_of(ours))
        if any(isinstance(each, Released) for each in operands):
            raise MylibError(
                "This parameter's values were sharded by an engine that no longer exists."
            )

    @property
    def ds_tensor(self: Any) -> Tensor:
        """A flat view of the elements that this rank holds, which may be none or all of them.

        Of a weight that is kept in 8 bits, it has the bytes of their blocks.
        """
        if state := owner_of(self):
            index = state.indices[id(self)]
            bucket = state.bucket_of[index]
            assert isinstance(bucket, ShardedBucket)
            shard = bucket.shard
            for place in (Place.DEVICE, Place.HOST):
                if (values := shard.arrays[COMPUTE].view(place)) is not None:
                    bucket.is_shard_lent = True
                    if (part := shard.segments.get(index)) is None:
                        return values[:0]
                    size = encoded_bytes if shard.has_encoded_weights else int
                    return values[size(part.offset) : size(part.offset + part.length)]
        raise AttributeError("A parameter on NVMe has no ds_tensor.")
