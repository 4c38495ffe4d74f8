"""This process's place among the ranks: its device, and torch.distributed's default group."""

import atexit
import os
import secrets
import socket
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from mylib import torch_versions
from mylib.comm.allocation import adopt_allocation
from mylib.comm.network import is_local_run, on_shared_interface, serve_store
from mylib.errors import ConfigError, MylibError

TIMEOUT = timedelta(minutes=30)
DEFAULT_PORT = 29500
_POLL_SECONDS = 0.01

# The world's ranks, divided into groups. Each rank is in exactly one.
Split = tuple[tuple[int, ...], ...]


def own_ranks(split: Split) -> tuple[int, ...]:
    """The ranks of the group that this one is in."""
    return next(ranks for ranks in split if dist.get_rank() in ranks)


def chosen_transport() -> str:
    choice = os.environ.get("MYLIB_TRANSPORT") or "shared"
    if choice not in ("shared", "torch", "gloo"):
        raise ConfigError(
            f"MYLIB_TRANSPORT is {choice!r}. Set it to 'torch', 'shared' or 'gloo', or unset it."
        )
    return choice


def local_device() -> torch.device:
    """The GPU that LOCAL_RANK names, or the CPU where there is none. ROCm is "cuda" too.

    If no launcher has set that variable for several ranks, every rank must call this.
    """
    adopt_allocation()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" not in os.environ and get_world_size() > 1:
        join()
        os.environ["LOCAL_RANK"] = os.environ.get("LOCAL_RANK") or str(_find_local_rank())
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count and chosen_transport() != "gloo":  # NCCL refuses two ranks on one GPU.
        raise MylibError(
            f"Local rank {index} has no GPU: this machine shows {count}. Start at most {count} "
            "ranks here, or set CUDA_VISIBLE_DEVICES to an empty string to train on the CPU."
        )
    return torch.device("cuda", index % count)


def join(backend: str | None = None, timeout: timedelta = TIMEOUT) -> None:
    """Make the default group from torchrun's variables, or for one rank if there are none."""
    adopt_allocation()
    if dist.is_initialized():
        return
    size, on_gpu = get_world_size(), torch.cuda.is_available()
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if size > 1 and missing:
        raise MylibError(
            f"WORLD_SIZE is {size}, but {' and '.join(missing)} isn't set. Start the script with "
            "`mylib run` or torchrun, or unset WORLD_SIZE to train on one rank."
        )
    backend = backend or ("nccl" if on_gpu and chosen_transport() != "gloo" else "gloo")
    rank = int(os.environ["RANK"]) if size > 1 else 0
    store = _open_store(rank, size, timeout)
    with on_shared_interface(store, rank, size):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(leave)
    if on_gpu:
        torch.cuda.set_device(local_device())


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = DEFAULT_PORT,
    verbose: bool = True,
    timeout: timedelta = TIMEOUT,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Makes torch.distributed's default group unless there is one. Needs no launcher.

    The tasks of mpirun or srun join whatever `auto_mpi_discovery` says, or each would train alone.
    """
    if dist.is_initialized():
        return
    if rank >= 0 and world_size > 0:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    if distributed_port != DEFAULT_PORT:  # The user's choice outranks the job's own port.
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    if init_method in (None, "env://") and get_world_size() > 1:
        os.environ.setdefault("MASTER_PORT", str(DEFAULT_PORT))
    if dist_backend == "nccl" and not torch.cuda.is_available():
        dist_backend = "gloo"
    if init_method in (None, "env://"):
        join(dist_backend, timeout)
    else:
        dist.init_process_group(dist_backend, init_method, timeout, get_world_size(), get_rank())


def get_rank(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_rank(group) if dist.is_initialized() else _variable("RANK", 0)


def get_world_size(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else _variable("WORLD_SIZE", 1)


def get_local_rank() -> int:
    return _variable("LOCAL_RANK", 0)


def _variable(name: str, default: int) -> int:
    adopt_allocation()
    return int(os.environ.get(name, default))


def _find_local_rank() -> int:
    """As under `mp.spawn`: the GPU that the script chose, or else one in the order of the ranks."""
    store, rank = torch_versions.default_store(), dist.get_rank()
    visible = [os.environ.get(f"{kind}_VISIBLE_DEVICES") for kind in ("CUDA", "HIP", "ROCR")]
    gpus = repr((socket.gethostname(), visible))
    store.set(f"mylib/gpu/{rank}", f"{torch.cuda.current_device()} {gpus}")
    posts = [
        store.get(f"mylib/gpu/{each}").decode().split(" ", 1) for each in range(get_world_size())
    ]
    current = {each: int(index) for each, (index, theirs) in enumerate(posts) if theirs == gpus}
    all_differ = len(set(current.values())) == len(current)
    return current[rank] if all_differ else list(current).index(rank)


def leave() -> None:
    # gloo's threads abort the process if they are still running when the interpreter ends.
    # After an uncaught exception a collective may never finish, and this would wait for it.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def _open_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Other machines can't reach it, if all ranks are on this one."""
    if size == 1:
        return dist.HashStore()
    is_agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if is_agents or not is_local_run():
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        # "default_pg" is the prefix that torch itself gives a store that it shares.
        name = _name_this_start(store, rank, size, timeout) if is_agents else "default_pg"
        return dist.PrefixStore(name, store)
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank > 0:
        return dist.TCPStore(host, port, size, False, timeout, use_libuv=False)
    try:
        return serve_store(host, port, size, timeout)
    except OSError as error:
        raise MylibError(
            f"Rank 0 can't listen on {host}:{port} ({error.strerror}). Choose another MASTER_PORT."
        ) from error


def _name_this_start(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A new name that all ranks share, for their keys in the store of torchrun's agent.

    That store outlasts a restart, so under an old name a rank would find the addresses of dead
    ones. torchrun's count of restarts won't do, as each agent has its own. So every rank draws a
    ticket that was never used, and rank 0 answers the tickets until all ranks have the name.
    """
    if rank > 0:
        name = store.get(f"mylib/ticket/{store.add('mylib/tickets', 1)}").decode()
        store.add(f"{name}/joined", 1)
        return name
    name, deadline = f"mylib/{secrets.token_hex(8)}", time.monotonic() + timeout.total_seconds()
    # This start's tickets are among the last that were drawn, and those yet to be.
    answered = max(0, store.add("mylib/tickets", 0) - (size - 1))
    while (joined := store.add(f"{name}/joined", 0) + 1) < size:
        if time.monotonic() > deadline:
            raise MylibError(
                f"Only {joined} of the {size} ranks have started after {timeout} (h:mm:ss). See "
                "the output on the other machines."
            )
        drawn = store.add("mylib/tickets", 0)
        for ticket in range(answered, drawn):
            store.set(f"mylib/ticket/{ticket + 1}", name)
        answered = drawn
        time.sleep(_POLL_SECONDS)
    return name
