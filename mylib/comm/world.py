"""This process's place among the ranks: its device, and torch.distributed's default group."""

import atexit
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from mylib.comm.allocation import adopt_allocation
from mylib.errors import MylibError

TIMEOUT = timedelta(minutes=30)


def local_device() -> torch.device:
    """The GPU that LOCAL_RANK names, or the CPU where there is none. ROCm is "cuda" too."""
    adopt_allocation()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise MylibError(
            f"Local rank {index} has no GPU: this machine shows {count}. Start at most {count} "
            "ranks here, or set CUDA_VISIBLE_DEVICES to an empty string to train on the CPU."
        )
    return torch.device("cuda", index)


def join(backend: str | None = None, timeout: timedelta = TIMEOUT) -> None:
    """Make the default group from torchrun's variables, or for one rank if there are none."""
    adopt_allocation()
    if dist.is_initialized():
        return
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    size = int(os.environ.get("WORLD_SIZE", "1"))
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if size > 1 and missing:
        raise MylibError(
            f"WORLD_SIZE is {size}, but {' and '.join(missing)} isn't set. Start the script with "
            "`mylib run` or torchrun, or unset WORLD_SIZE to train on one rank."
        )
    rank = int(os.environ["RANK"]) if size > 1 else 0
    with loopback_when_local():
        dist.init_process_group(
            backend,
            store=_own_store(rank, size, timeout),
            rank=rank,
            world_size=size,
            timeout=timeout,
        )
    atexit.register(_leave)


def _leave() -> None:
    # gloo's threads abort the process if they are still running when the interpreter ends.
    # After an uncaught exception a collective may never finish, and this would wait for it.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def _own_store(rank: int, size: int, timeout: timedelta) -> dist.Store | None:
    """A store that other machines can't reach, or None where torch's own should serve."""
    if size == 1:
        return dist.HashStore()
    if not _is_local_run() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank > 0:
        return dist.TCPStore(host, port, size, False, timeout, use_libuv=False)
    # Left to itself, TCPStore listens on every interface.
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise MylibError(
            f"Rank 0 can't listen on {host}:{port} ({error.strerror}). Choose another MASTER_PORT."
        ) from error
    return dist.TCPStore(
        host, port, size, True, timeout, master_listen_fd=listener.detach(), use_libuv=False
    )


def _is_local_run() -> bool:
    host = os.environ.get("MASTER_ADDR")
    if host is None:
        return not dist.is_initialized() or dist.get_world_size() == 1
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextmanager
def loopback_when_local() -> Iterator[None]:
    """Groups made in here listen on loopback alone, if all ranks are on this machine."""
    unset = [
        name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ
    ]
    names = unset if _is_local_run() else []
    os.environ.update(dict.fromkeys(names, "lo" if sys.platform == "linux" else "lo0"))
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]
