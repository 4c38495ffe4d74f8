"""Groups of some of the ranks, and the topology that names them."""

import pytest
import torch

from mylib.comm import Group, bytes_to_other_machines, current_topology
from mylib.comm.world import chosen_transport
from tests.engine.harness import error_of
from tests.ranks import pretend_machines

SPLIT = ((1,), (0, 2))


def test_all_ranks_shard_and_take_batches_and_none_replicates(ranks):
    def run():
        topology = current_topology()
        groups = (topology.world, topology.shard, topology.batch, topology.replicate)
        return [(group.ranks, group.rank) for group in groups], current_topology() is topology

    for rank, (groups, is_reused) in enumerate(ranks(2, run)):
        assert groups == [((0, 1), rank)] * 3 + [((rank,), 0)]
        assert is_reused


@pytest.mark.usefixtures("transport")
def test_a_group_communicates_and_keeps_order_among_its_own_ranks_only(ranks):
    def run():
        world = current_topology().world
        group, sums = Group(world.device, SPLIT, chosen_transport()), []
        ours = torch.full((4,), world.rank + 1.0, device=world.device)
        whole = ours.new_empty(4 * group.size)
        group.start_all_gather(whole, ours).wait()
        terms = ours.repeat(group.size)
        group.start_reduce_scatter(terms, lambda parts: sums.append(sum(parts))).wait()
        group.broadcast(ours, source=group.size - 1)
        found = [group.exchange("a greeting", b"%d" % world.rank), whole[::4].tolist()]
        found += [sums[0][0].item(), ours[0].item()]
        error = error_of(lambda: group.exchange(f"step {world.rank}")) if group.size > 1 else None
        world.exchange("the end, which the world reaches in order")
        group.close()
        return found, error

    first, alone, last = ranks(3, run)
    assert alone == ([[b"1"], [2.0], 2.0, 2.0], None)
    for found, error in (first, last):
        assert found == [[b"0", b"2"], [1.0, 3.0], 4.0, 3.0]
        assert "rank 0 reached step 0, while rank 2 reached step 2" in error


def test_only_the_ranks_of_one_machine_share_memory_and_the_rest_is_counted(ranks):
    def run():
        pretend_machines(2, 2)
        topology = current_topology()
        grid, found = topology.subdivide(2), []
        assert topology.subdivide(2) == grid
        assert topology.subdivide(4).within is topology.world
        for group in (*grid, topology.world):
            ours = torch.full((8,), float(topology.world.rank), device=group.device)
            whole, before = ours.new_empty(8 * group.size), bytes_to_other_machines()
            group.start_all_gather(whole, ours).wait()
            shares = group.transport.name == "shared memory"
            found.append((whole[::8].tolist(), bytes_to_other_machines() - before, shares))
        return topology.machines.ranks, found, topology.device.type == "cpu"

    machines, found, on_cpu = ranks(4, run)[3]
    assert machines == ((0, 1), (2, 3))
    assert found == [([2, 3], 0, on_cpu), ([1, 3], 32, False), ([0, 1, 2, 3], 64, False)]
