"""Where a run's supervisors start. This module has the contract, and the one for this machine."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from mylib.environment.host.allocation import read_task
from mylib.errors import MylibError
from mylib.launcher import wire
from mylib.processes import python_command, usable_cores

_log = logging.getLogger("mylib")

LOOPBACK = "127.0.0.1"
# A larger count is a typo, and starting that many processes would take the machine down.
_MOST_RANKS = 1024


class Backend(Protocol):
    @property
    def ranks(self) -> range:
        """The ranks that report to this run."""

    @property
    def host(self) -> str:
        """The address by which they reach it."""

    @property
    def shares_files(self) -> bool:
        """Whether they see this process's files and environment."""

    @property
    def variables(self) -> dict[str, str]:
        """The ranks' environment. Credentials go here, as the links aren't encrypted."""

    @property
    def captures_output(self) -> bool: ...

    @property
    def can_restart(self) -> bool: ...

    def prepare_restart(self, config: dict[str, Any], go_on: Callable[[], bool]) -> None:
        """Before another attempt with this resolved config. It may change `ranks`, and may wait."""

    def supervisors(
        self, contact: wire.Contact, report: Callable[[str], None]
    ) -> AbstractContextManager[None]:
        """Starts the supervisors, and cleans up on exit. `report` takes a failure to run them."""


@dataclass(frozen=True)
class Nodes:
    """This machine's place among those that run the same command."""

    count: int = 1
    rank: int = 0
    address: str = LOOPBACK
    port: int | None = None


@dataclass(frozen=True)
class Local:
    """`nproc` ranks on this machine."""

    nproc: int
    nodes: Nodes = field(default_factory=Nodes)
    captures_output: bool = True
    variables: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    folder: Path = field(default_factory=Path.cwd)
    host = LOOPBACK
    shares_files = True

    def __post_init__(self) -> None:
        if self.nproc > _MOST_RANKS:
            raise MylibError(f"nproc is {self.nproc}: one machine can have {_MOST_RANKS} at most.")
        if self.nodes.count == 1 and (task := read_task(self.variables)):
            _log.warning(
                "%s started this launcher %d times, and each starts a job of its own. For one job, "
                "give %s the training script itself.",
                *(task.starter, task.size, task.starter),
            )

    @property
    def ranks(self) -> range:
        return range(self.nodes.rank * self.nproc, (self.nodes.rank + 1) * self.nproc)

    @property
    def can_restart(self) -> bool:
        return self.nodes.count == 1  # Nothing would tell the other machines to start again.

    def prepare_restart(self, config: dict[str, Any], go_on: Callable[[], bool]) -> None:
        pass

    @contextmanager
    def supervisors(self, contact: wire.Contact, report: Callable[[str], None]) -> Iterator[None]:
        output = "capture" if self.captures_output else "inherit"
        words = [str(self.ranks[0]), str(self.nproc), output]
        with _reserved_port() as port:
            variables = self._worker_variables(self.nodes.port or port)
            process = subprocess.Popen(
                [*python_command("mylib.launcher.supervisor"), *words],
                env=variables | {wire.CONTACT_VARIABLE: contact.encode()},
                cwd=self.folder,
                stdin=subprocess.DEVNULL if self.captures_output else None,
                stdout=subprocess.DEVNULL if self.captures_output else None,
                stderr=subprocess.PIPE if self.captures_output else None,
                start_new_session=True,  # Jupyter's Interrupt goes to the kernel's whole group.
            )
            watcher = threading.Thread(target=_watch, args=(process, report), daemon=True)
            watcher.start()
            try:
                yield
            finally:
                watcher.join(10)
                process.kill()

    def _worker_variables(self, port: int) -> dict[str, str]:
        defaults = {"OMP_NUM_THREADS": str(max(usable_cores() // self.nproc, 1))}
        if self.nodes.address == LOOPBACK and "lo" in dict(socket.if_nameindex()).values():
            # So that process groups made by the user's own code stay on the loopback too.
            defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        inherited = {k: v for k, v in self.variables.items() if not k.startswith("TORCHELASTIC_")}
        ours = {
            "WORLD_SIZE": self.nproc * self.nodes.count,
            "LOCAL_WORLD_SIZE": self.nproc,
            "GROUP_RANK": self.nodes.rank,
            "MASTER_ADDR": self.nodes.address,
            "MASTER_PORT": port,
            # DeepSpeed's launcher's names for the same facts.
            "LOCAL_SIZE": self.nproc,
            "CROSS_RANK": self.nodes.rank,
            "CROSS_SIZE": self.nodes.count,
        }
        return defaults | inherited | {name: str(value) for name, value in ours.items()}


def _watch(process: "subprocess.Popen[bytes]", report: Callable[[str], None]) -> None:
    stderr = (process.communicate()[1] or b"").decode(errors="replace")
    if process.returncode != 0:
        report(f"The supervisor process ended with code {process.returncode}.\n{stderr[-2000:]}")


@contextmanager
def _reserved_port() -> Iterator[int]:
    """A free port that stays bound, so that no other run gets it before rank 0 listens on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # Only Linux lets two sockets share it in this way.
            holder.close()
        yield port
