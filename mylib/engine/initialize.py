"""`initialize`, with DeepSpeed's arguments and its four results."""

import argparse
import json
import logging
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mylib.comm import Group, Topology, current_topology, init_distributed
from mylib.comm.machines import processor_name
from mylib.config import Config, InvalidConfig, Problem, ResolvedConfig, Source, fitting, memory
from mylib.engine.deepspeed import DeepSpeedEngine, shard_dataset
from mylib.engine.engine import Engine
from mylib.engine.loader import Collate, ShardedLoader
from mylib.engine.restarts import Restart
from mylib.errors import ConfigError, MylibError, Unsupported
from mylib.optim.factory import Params, build_optimizer, build_scheduler

_log = logging.getLogger("mylib")


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Params], Optimizer] | None = None,
    model_parameters: Params | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Collate | None = None,
    config: Source | Config | None = None,
    mesh_param: Any = None,
    config_params: Source | Config | None = None,
) -> tuple[DeepSpeedEngine, Optimizer | None, ShardedLoader | None, Any]:
    """Returns the engine, the optimizer, this rank's loader of `training_data`, and the scheduler.

    Every rank calls it: under `launch`, `mylib run` or torchrun, or alone with no launcher.
    `optimizer` and `lr_scheduler` replace the config's. Each is an object, or a function that makes
    one from the parameters or from the optimizer.
    """
    model = _checked_model(model, args)
    if mpu is not None or mesh_param is not None:
        raise Unsupported.feature(
            "initialize(mpu=...)" if mpu is not None else "initialize(mesh_param=...)",
            "tensor or sequence parallelism with groups of the script's own. To split sequences, "
            "set sequence_parallel_size in the config.",
        )
    given = Config.load(_config_source(args, config, config_params))
    init_distributed(distributed_port=distributed_port)
    topology = current_topology()

    own = {"optimizer": optimizer, "scheduler": lr_scheduler}
    replaced = [name for name, value in own.items() if value is not None and given[name]]
    restart = Restart.of(topology.world, given)
    kept = restart.batch_sizes() if restart else {}
    resolved = resolve_config(model, given.updated(dict.fromkeys(replaced) | kept))
    for name in replaced if topology.world.rank == 0 else ():
        _log.warning("mylib uses the %s given to initialize, and not the config's.", name)

    loader = None
    if training_data is not None:
        topology = current_topology(resolved.sequence_parallel_size)
        loader = shard_dataset(training_data, resolved, topology, collate_fn)
    parameters = list(model.parameters() if model_parameters is None else model_parameters)
    made = _make_optimizer(optimizer, resolved, parameters, model)
    scheduler = _make_scheduler(lr_scheduler, resolved, made)
    engine = DeepSpeedEngine(model, resolved, made, scheduler, loader)
    engine.collate_fn = collate_fn
    if restart and made is not None:
        restart.finish(resolved)
    return engine, made, loader, scheduler


def resolve_config(model: nn.Module, config: Config) -> ResolvedConfig:
    """The config for this model on these ranks, with its harmless keys reported. A collective."""
    topology = current_topology()
    if {fitting.STAGE, fitting.SHARD_RANKS, fitting.HPZ}.intersection(config.autos()):
        config = config.updated(_choose_layout(model, config, topology))
    resolved = config.resolve(topology.world.size)
    if resolved.checkpoint.use_node_local_storage and topology.machines.count > 1:
        message = (
            f"is true, and the ranks are on {topology.machines.count} machines. Checkpoints need a "
            "folder that every rank sees, so remove the key and use one"
        )
        raise InvalidConfig([Problem("checkpoint.use_node_local_storage", message)])
    if topology.world.rank == 0 and (keys := [note.partition(":")[0] for note in resolved.notes()]):
        _log.warning("These harmless keys have no effect (see docs/config.md): %s", ", ".join(keys))
    zero = resolved.zero_optimization
    is_quantized = zero.zero_quantized_weights or zero.zero_quantized_gradients
    has_zeropp = is_quantized or zero.zero_hpz_partition_size > 1
    if topology.world.rank == 0 and zero.stage < 3 and has_zeropp:
        _log.warning("ZeRO++'s keys have no effect in stage %d. They need stage 3.", zero.stage)
    if resolved.deterministic_mode:
        _make_deterministic()
    return resolved


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds the flags that `initialize(args=...)` reads."""
    flags = parser.add_argument_group("mylib")
    flags.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    flags.add_argument("--deepspeed_config", metavar="FILE", help="the training config")
    flags.add_argument("--deepscale", action="store_true", help=argparse.SUPPRESS)
    flags.add_argument("--deepscale_config", help=argparse.SUPPRESS)
    return parser


def _checked_model(model: object, args: object) -> nn.Module:
    if isinstance(model, Engine):
        raise MylibError("initialize was given an engine. Give it the model: model=engine.module.")
    if not isinstance(model, nn.Module):
        found = "got it as `args`" if isinstance(args, nn.Module) else f"got {type(model).__name__}"
        raise MylibError(f"initialize needs model=<a torch.nn.Module>, and {found}.")
    return model


def _config_source(args: Any, config: Any, config_params: Any) -> Any:
    sources = {
        "config": config,
        "config_params": config_params,
        "args.deepspeed_config": getattr(args, "deepspeed_config", None),
        "args.deepscale_config": getattr(args, "deepscale_config", None),
    }
    given = {name: source for name, source in sources.items() if source is not None}
    if not given:
        raise ConfigError(
            "initialize needs a config. Pass config=<a dict or a file's path>, or run the script "
            "with --deepspeed_config FILE and pass args."
        )
    first, *others = given.values()
    if any(other != first for other in others):
        raise ConfigError(f"initialize was given both {' and '.join(given)}. Give one config.")
    return first


def _choose_layout(model: nn.Module, config: Config, topology: Topology) -> dict[str, int | None]:
    """The values for "auto". An "auto" stage also opens the choice of groups, if none is given."""
    world, device, each = topology.world, topology.device, topology.machines.ranks_each
    on_gpu = device.type == "cuda"
    device_bytes = torch.cuda.get_device_properties(device).total_memory if on_gpu else None
    keys = [fitting.STAGE] if fitting.STAGE in config.autos() else []
    keys += fitting.open_keys(config, unset_too=bool(keys))
    machine, choosable = survey_machines(world, device_bytes, keys)
    shape = memory.ModelShape.of_module(model)
    given = memory.Strategy.of(config, world.size, gpu=on_gpu, machine_ranks=each)
    strategy = fitting.choose(shape, given, world.size, machine, choosable)
    is_last_resort = world.rank == 0 and fitting.STAGE in keys
    if is_last_resort and (offer := fitting.lossy_offer(shape, strategy, world.size, machine)):
        _log.warning("Even in stage 3 this model may leave too little memory to train. %s", offer)
    return fitting.settings_of(strategy, keys)


def survey_machines(
    world: Group, device_bytes: int | None, keys: list[str]
) -> tuple[memory.Machine, list[str]]:
    """A collective. Gives the smallest machine, and which of the open `keys` may be chosen."""
    here = memory.Machine.here(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), device_bytes)
    ours = [processor_name(world.device), here.device, here.host, here.disk]
    answers = world.exchange("the choice of a stage", json.dumps(ours).encode())
    names, devices, hosts, disks = zip(*map(json.loads, answers), strict=True)
    if len(set(names)) > 1:  # Replicas must round alike.
        keys = [key for key in keys if key != fitting.SHARD_RANKS]
    return memory.Machine(min(devices), min(hosts), min(disks), here.gpu), keys


def _make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False


def _make_optimizer(
    given: Any, config: ResolvedConfig, parameters: list[Any], model: nn.Module
) -> Optimizer | None:
    if given is None:
        return build_optimizer(config, parameters, model)
    made = given(parameters) if callable(given) and not isinstance(given, Optimizer) else given
    if not isinstance(made, Optimizer):
        raise ConfigError(
            "initialize needs a torch.optim.Optimizer, or a function that makes one from the "
            f"parameters, and got {type(made).__name__}. To name one, use the config's optimizer."
        )
    return made


def _make_scheduler(given: Any, config: ResolvedConfig, optimizer: Optimizer | None) -> Any:
    if given is None:
        return build_scheduler(config, optimizer)
    is_factory = isinstance(given, type) or (callable(given) and not hasattr(given, "step"))
    made = given(optimizer) if is_factory else given
    if not hasattr(made, "step"):
        raise ConfigError(
            "initialize needs a scheduler, or a function that makes one from the optimizer, and "
            f"got {type(made).__name__}. To name one, use the config's scheduler."
        )
    if getattr(made, "optimizer", optimizer) is not optimizer:
        raise ConfigError(
            "lr_scheduler belongs to another optimizer than the one that will train. Give "
            "initialize that optimizer too, or pass lr_scheduler=lambda optimizer: ..."
        )
    return made
