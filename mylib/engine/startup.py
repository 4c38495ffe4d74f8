"""Getting a process ready for an engine: the ranks, their torch, threads and kernels."""

import atexit
import json
import os
from typing import NoReturn

import torch

from mylib import environment, ops
from mylib.comm import Topology, current_topology
from mylib.config import InvalidConfig, Problem, ResolvedConfig
from mylib.config.resolving import check_shard_ranks
from mylib.private_folders import hide_torchs_cache
from mylib.processes import usable_cores


def open_topology(config: ResolvedConfig) -> Topology:
    hide_torchs_cache()
    atexit.unregister(hide_torchs_cache)
    atexit.register(hide_torchs_cache)  # torch makes the folder only once its compiler is imported.
    topology = current_topology(config.sequence_parallel_size)
    if topology.device.type == "cuda":
        torch.cuda.set_device(topology.device)
    answers = topology.world.exchange("initialize", json.dumps(environment.fingerprint()).encode())
    environment.check_ranks([json.loads(answer) for answer in answers])
    return topology.with_replicas(_shard_ranks(config, topology))


def _shard_ranks(config: ResolvedConfig, topology: Topology) -> int:
    """How many ranks divide one copy of the state. A collective."""
    zero, machines, ranks = config.zero_optimization, topology.machines, topology.world.size
    given = zero.shard_ranks if zero.stage else None  # Stage 0 shards nothing.
    answers = topology.world.exchange("the choice of shard_ranks", json.dumps(given).encode())
    if odd := [rank for rank, answer in enumerate(answers) if answer != answers[0]]:
        _refuse_shard_ranks(
            f"is {answers[0].decode()} on rank 0, and {answers[odd[0]].decode()} on rank {odd[0]}; "
            "give every rank the same config"
        )
    if given in (None, ranks):
        return ranks
    if (each := machines.ranks_each) is None:
        _refuse_shard_ranks(
            f"is {given!r}, but the machines differ: {machines.describe()}. Start equally many "
            "ranks on each, numbered a machine at a time, or remove the key"
        )
    size = given if isinstance(given, int) else each
    if problems := check_shard_ranks(size, ranks, each):
        raise InvalidConfig(problems)
    return size


def _refuse_shard_ranks(message: str) -> NoReturn:
    raise InvalidConfig([Problem("zero_optimization.shard_ranks", message)])


def prepare_kernels(config: ResolvedConfig, device: torch.device) -> str:
    """Says which kernels will run the update."""
    kernels = ops.prepare(device, config.kernels)
    if device.type != "cpu" and config.zero_optimization.offload_optimizer.device != "none":
        # torchrun gives a rank one thread, too few for a GPU rank that updates on the host.
        ops.set_threads(max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
        kernels += f", {ops.prepare(torch.device('cpu'), config.kernels)} on the host"
    return kernels
