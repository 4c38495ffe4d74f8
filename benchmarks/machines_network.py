"""Two network namespaces of the benchmark's own, joined by a link whose speed it can set.

They need no privileges, and vanish with the benchmark. Every `ip` and `tc` runs inside them, on a
device that exists nowhere else, so the host's own network is never touched.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil

DEVICE = "mylib-link"
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # Reserved for examples, and routed nowhere.
_SEARCHED = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])


@contextmanager
def two_machines() -> Iterator[list[list[str]]]:
    """For each machine, the words to put before a command that is to run on it."""
    with ExitStack() as stack:
        first = _hold(stack, [_tool("unshare"), "--user", "--map-root-user", "--net"])
        second = _hold(stack, [*_inside(first), _tool("unshare"), "--net"])
        machines, ip = [_inside(first), _inside(second)], _tool("ip")
        pair = f"link add name {DEVICE} type veth peer name {DEVICE} netns {second}"
        subprocess.run([*machines[0], ip, *pair.split()], check=True)
        for machine, address in zip(machines, ADDRESSES, strict=True):
            for command in (
                "link set dev lo up",
                f"address add {address}/24 dev {DEVICE}",
                f"link set dev {DEVICE} mtu 9000 up",
            ):
                subprocess.run([*machine, ip, *command.split()], check=True)
        yield machines


def limit_speed(bytes_a_second: float) -> None:
    """Of what this machine sends to the other. Its own ranks reach each other over loopback."""
    bucket = f"tbf rate {bytes_a_second * 8:.0f}bit burst 256kb limit 64mb"
    subprocess.run([_tool("tc"), *f"qdisc replace dev {DEVICE} root {bucket}".split()], check=True)


def bytes_over_link() -> int:
    """In both directions, with the packets' headers, as the kernel has counted them."""
    counters = psutil.net_io_counters(pernic=True)[DEVICE]
    return counters.bytes_sent + counters.bytes_recv


def _hold(stack: ExitStack, unshare: list[str]) -> int:
    """The id of a process that keeps a new namespace, until its input is closed."""
    command = [*unshare, "sh", "-c", "echo ready && exec cat"]
    holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    stack.enter_context(holder)
    if holder.stdout is None or holder.stdout.readline() != b"ready\n":
        raise SystemExit("This benchmark needs a Linux that lets users make network namespaces.")
    return holder.pid


def _inside(pid: int) -> list[str]:
    return [_tool("nsenter"), f"--target={pid}", "--user", "--net", "--preserve-credentials"]


def _tool(name: str) -> str:
    if (path := shutil.which(name, path=_SEARCHED)) is None:
        raise SystemExit(f"This benchmark needs `{name}`. Install util-linux and iproute2.")
    return path
