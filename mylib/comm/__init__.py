"""Collectives over shared memory, gloo and NCCL, and the checks that keep the ranks in step."""

from typing import TYPE_CHECKING

from mylib import extra_names
from mylib.comm.group import Group
from mylib.comm.machines import Machines, bytes_to_other_machines
from mylib.comm.topology import Grid, Topology, current_topology
from mylib.comm.transport import Pending, Work
from mylib.comm.world import (
    get_local_rank,
    get_rank,
    get_world_size,
    init_distributed,
    join,
    local_device,
)

__all__ = [
    "Grid",
    "Group",
    "Machines",
    "Pending",
    "Topology",
    "Work",
    "bytes_to_other_machines",
    "current_topology",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "init_distributed",
    "join",
    "local_device",
]

if not TYPE_CHECKING:
    __getattr__ = extra_names.getattr_for(__name__)
