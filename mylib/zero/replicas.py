"""Making sure that the replicas of `shard_ranks` stay the same to the bit.

Each replica updates its own copy of the state from the same gradients, and nothing ever sends
weights between them. One that computed or edited differently would drift away unnoticed.
"""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from mylib.comm.machines import processor_name
from mylib.errors import MylibError
from mylib.ops.dispatch import kernels_for
from mylib.zero.params.bucket import Bucket
from mylib.zero.params.fingerprint import fingerprint
from mylib.zero.plan.settings import Place
from mylib.zero.state import ZeroState
from mylib.zero.storage.shard import MASTER

# A comparison reads every master weight and waits for the device, so few updates have one.
_UPDATES_BETWEEN_COMPARISONS = 128


def check_same_arithmetic(state: ZeroState) -> None:
    """Refuse machines that would round the update differently. A collective."""
    topology = state.topology
    if topology.replicate.size == 1 or state.binding is None:
        return
    device = topology.device if state.tiler.side is Place.DEVICE else torch.device("cpu")
    if state.binding.is_fused and kernels_for(device).name != "torch":
        ours = f"mylib's kernels for {device.type}"  # All their variants give the same bits.
    else:
        ours = f"torch's kernels for {processor_name(device)}"
    answers = topology.world.exchange("the comparison of the machines", ours.encode())
    for rank, theirs in enumerate(answers):
        if theirs != answers[first := rank % topology.shard.size]:
            raise MylibError(
                f"With zero_optimization.shard_ranks, ranks {first} and {rank} update copies of "
                f"the same weights, but one would use {answers[first].decode()}, and the other "
                f"{theirs.decode()}. These round differently, so the copies would drift apart. "
                "Use machines of one kind, or remove shard_ranks."
            )


def compare_after_update(state: ZeroState) -> None:
    """Compare all weights after updates 1, 2, 4 and so on, and otherwise those the script had."""
    lent = state.weights.take_lent()
    if state.topology.replicate.size == 1:
        return
    state.updates += 1
    is_due = state.updates.bit_count() == 1 or state.updates % _UPDATES_BETWEEN_COMPARISONS == 0
    if buckets := state.buckets if is_due else lent:
        _compare(state, buckets)


def _compare(state: ZeroState, buckets: Sequence[Bucket]) -> None:
    world, replicate = state.topology.world, state.topology.replicate
    state.await_device()
    ours = world.read(torch.stack([_checksum(state, bucket) for bucket in buckets]))
    packing = struct.Struct(f"{len(ours)}q")
    answers = replicate.exchange("the comparison of the replicas", packing.pack(*ours))
    first = packing.unpack(answers[0])
    odd = [b.label for b, one, other in zip(buckets, ours, first, strict=True) if one != other]
    verdicts = world.exchange("the verdict on the replicas", "".join(odd[:1]).encode())
    for rank, label in enumerate(verdicts):
        if label:
            raise MylibError(
                f"With zero_optimization.shard_ranks, ranks {rank % state.topology.shard.size} and "
                f"{rank} hold copies of {label.decode()}, and those now differ. Give every rank "
                "the same optimizer settings, seed an optimizer's noise alike, and make the same "
                "edits on all, or make them inside GatheredParameters(..., modifier_rank=0)."
            )


def _checksum(state: ZeroState, bucket: Bucket) -> Tensor:
    tiles = state.tiler.tiles([bucket.shard], [MASTER])
    sums = torch.cat([fingerprint(tile.tensors[MASTER]) for tile in tiles]).long()
    # The weights are odd, so a change to any one sum shows.
    return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()
