"""Where `deepspeed.comm` differs from torch.distributed. The rest is torch's own."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mylib.comm.allocation import adopt_allocation
from mylib.comm.world import TIMEOUT, join

_DEFAULT_PORT = 29500


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = _DEFAULT_PORT,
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
    if distributed_port != _DEFAULT_PORT:  # The user's choice outranks the job's own port.
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    if init_method in (None, "env://") and get_world_size() > 1:
        os.environ.setdefault("MASTER_PORT", str(_DEFAULT_PORT))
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


def get_world_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def all_reduce(
    tensor: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    # Older versions of gloo can't average.
    if op == dist.ReduceOp.AVG and dist.get_backend(group) == "gloo":
        tensor.div_(dist.get_world_size(group))
        op = dist.ReduceOp.SUM
    return dist.all_reduce(tensor, op, group, async_op)
