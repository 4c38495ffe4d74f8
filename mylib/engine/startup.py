"""Getting a process ready for an engine: the ranks, their torch, threads and kernels."""

import atexit
import json
import os

import torch

from mylib import environment, ops
from mylib.comm import Topology, current_topology
from mylib.config import ResolvedConfig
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
    return topology


def prepare_kernels(config: ResolvedConfig, device: torch.device) -> str:
    """Says which kernels will run the update."""
    kernels = ops.prepare(device, config.kernels)
    if device.type != "cpu" and config.zero_optimization.offload_optimizer.device != "none":
        # torchrun gives a rank one thread, too few for a GPU rank that updates on the host.
        ops.set_threads(max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
        kernels += f", {ops.prepare(torch.device('cpu'), config.kernels)} on the host"
    return kernels
