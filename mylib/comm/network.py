"""Which network interface the ranks' groups listen on."""

import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

import psutil
import torch.distributed as dist

from mylib import torch_versions

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def is_local_run() -> bool:
    host = os.environ.get("MASTER_ADDR")
    if host is None:
        return not dist.is_initialized() or dist.get_world_size() == 1
    return _is_loopback(host)


def on_shared_interface(store: dist.Store, rank: int, size: int) -> AbstractContextManager[None]:
    """Groups made in here listen where the other ranks can reach them. Every rank calls it.

    gloo would take the address of the host's name, which is often loopback. NCCL needs no help,
    except to stay on loopback when all ranks are on this machine.
    """
    if is_local_run():
        if size > 1:  # For good, as NCCL reads it only at its first collective.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", _LOOPBACK)
        return default_variables(GLOO_SOCKET_IFNAME=_LOOPBACK)
    name = _interface_with(_shared_address(store, rank, size))
    return default_variables(**{"GLOO_SOCKET_IFNAME": name} if name else {})


@contextmanager
def default_variables(**values: str) -> Iterator[None]:
    """Sets, for the block, those environment variables that the user hasn't."""
    unset = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def own_address() -> str:
    """Where the other machines reach this one's groups. Call it once the groups are made."""
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    for held in psutil.net_if_addrs().get(chosen, ()):
        if held.family == socket.AF_INET:
            return held.address
    if is_local_run():
        return "127.0.0.1"
    store = torch_versions.default_store()
    return _shared_address(store, dist.get_rank(), dist.get_world_size()) or socket.gethostname()


def serve_store(host: str, port: int, size: int | None, timeout: timedelta) -> dist.TCPStore:
    """A store on that one address. Left to itself, TCPStore listens on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, size, True, timeout, master_listen_fd=listener.detach(), use_libuv=False
    )


def master_has_ended() -> bool:
    """Whether nothing listens where the store did, as against a connection that was dropped."""
    try:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        socket.create_connection(address, timeout=5).close()
    except (KeyError, OSError):
        return True
    return False


def _shared_address(store: dist.Store, rank: int, size: int) -> str:
    """The one from which this machine reaches MASTER_ADDR."""
    ours = _address_towards(os.environ.get("MASTER_ADDR", ""))
    store.set(f"mylib/address/{rank}", ours or "localhost")
    if not _is_loopback(ours):
        return ours
    # On the master itself that name may stand for loopback, so go by another machine's address.
    posted = (store.get(f"mylib/address/{other}").decode() for other in reversed(range(size)))
    return _address_towards(next((each for each in posted if not _is_loopback(each)), ours))


def _address_towards(host: str) -> str:
    """Empty if there is no route."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # This chooses a route, and sends nothing.
            return str(probe.getsockname()[0])
    except OSError:
        return ""


def _interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, held in interfaces for one in held if one.address == address), None)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
