"""Which ranks are on which machine, and how many bytes this rank has sent to other machines.

The launcher's word counts. Two torchrun agents on one host are two machines, so their ranks share
no memory, as on a real cluster.
"""

import hashlib
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from mylib.comm.world import Split

# The first that is set counts: ours, torchrun's and `mylib run`'s, and srun's. mpirun has none.
_MACHINE_VARIABLES = ("MYLIB_MACHINE", "GROUP_RANK", "SLURM_NODEID")

_bytes_sent = 0


@dataclass(frozen=True)
class Machines:
    """Some ranks, by machine. The machines are numbered in the order of their first ranks."""

    ranks: Split

    @classmethod
    def from_ids(cls, ranks: Sequence[int], ids: Sequence[bytes]) -> "Machines":
        """`ids` has each rank's `machine_id`."""
        by_id: dict[bytes, list[int]] = {}
        for rank, each in zip(ranks, ids, strict=True):
            by_id.setdefault(each, []).append(rank)
        return cls(tuple(map(tuple, by_id.values())))

    @property
    def count(self) -> int:
        return len(self.ranks)

    @property
    def ranks_each(self) -> int | None:
        """How many ranks a machine has, if all have equally many and number them consecutively."""
        size = len(self.ranks[0])
        is_even = all(len(each) == size == each[-1] - each[0] + 1 for each in self.ranks)
        return size if is_even else None

    def number_of(self, rank: int) -> int:
        return self._numbers[rank]

    def describe(self) -> str:
        """As in "machine 0 has ranks 0 to 3, machine 1 has ranks 4, 6", with one of each size."""
        shown: dict[tuple[int, int], str] = {}
        for number, ranks in enumerate(self.ranks):
            span = ranks[-1] - ranks[0] + 1
            is_run = span == len(ranks) > 2
            names = f"{ranks[0]} to {ranks[-1]}" if is_run else ", ".join(map(str, ranks))
            text = f"machine {number} has rank{'s' * (len(ranks) > 1)} {names}"
            shown.setdefault((len(ranks), span), text)
        return ", and ".join(shown.values())

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return {rank: number for number, ranks in enumerate(self.ranks) for rank in ranks}


def machine_id() -> bytes:
    """16 bytes that the ranks of one machine have in common, and no others."""
    named = next((os.environ[name] for name in _MACHINE_VARIABLES if os.environ.get(name)), "")
    facts = [named, socket.gethostname()]
    with suppress(OSError):  # Machines that were made from one image may have one name.
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return hashlib.sha256(repr(facts).encode()).digest()[:16]


def processor_name(device: torch.device) -> str:
    """What decides which kernels torch runs there, and so how they round."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.backends.cpu.get_cpu_capability()} CPUs"


def bytes_to_other_machines() -> int:
    """The bytes of tensors that this process has sent to ranks on other machines so far.

    It counts as if each rank sent straight to each other, whatever route the backend takes.
    """
    return _bytes_sent


def count_sent(nbytes: int) -> None:
    global _bytes_sent
    _bytes_sent += nbytes
