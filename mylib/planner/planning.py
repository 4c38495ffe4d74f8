"""`plan`: the fastest way to train a model on some hardware, and what else would help."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import ByteSize, TypeAdapter, ValidationError

from mylib.config import Config, InvalidConfig, Source, fitting
from mylib.config.memory import Machine, ModelShape, Strategy, estimate
from mylib.config.resolving import BATCH_KEYS, check_shard_ranks
from mylib.config.traffic import DEFAULT_LINK_SPEED, parse_speed
from mylib.environment.host.machine import read_host
from mylib.errors import ConfigError
from mylib.planner.options import Cluster, offload_depth, reading_order
from mylib.planner.result import Option, Plan
from mylib.planner.sequences import fullness, in_words, longest_length, more_switches
from mylib.planner.subjects import Describer, Workload

_GPUS_IN_A_HOST = 8
_HOST_BYTES_PER_GPU_BYTE = 2
_DISK_BYTES_IN_A_HOST = 10**12
_MOST_RANKS = 2**16
_LARGEST_GROUP = 32  # That is advised. Few models have more attention heads to divide.


Size = int | str


def plan(
    model: Any,
    config: Source | Config | None = None,
    *,
    ranks: int | None = None,
    memory: Size | None = None,
    host_memory: Size | None = None,
    disk: Size | None = None,
    ranks_per_host: int | None = None,
    machines: int | None = None,
    link_speed: str | None = None,
    batch: Any = None,
    batch_size: int | None = None,
    sequence_length: int | Literal["longest"] | None = None,
    activation_checkpointing: bool = False,
) -> Plan:
    """Memory per rank for each stage and placement, and the fastest config that fits.

    `model` is a module (the meta device will do), a Hugging Face name or folder, or a number of
    parameters such as "7B". No weights are allocated or downloaded.

    `memory` is one GPU's, such as "24GB"; without it the plan is for this machine. `host_memory`
    and `disk` are one host's, shared by `ranks_per_host`. Activations come from `batch`, one
    micro-batch as the model takes it, or for a text model from `sequence_length`, which may be
    "longest". `config` gives the precision, the optimizer, the accumulation and the `activations`
    switches: by default AdamW, in bf16 on a GPU.

    With `machines`, or the `link_speed` between them, such as "100Gbit/s", it also chooses
    `shard_ranks` and `zero_hpz_partition_size`, by the time that a step's communication takes.
    """
    length = None if sequence_length == "longest" else sequence_length
    if length != sequence_length and batch is not None:
        raise ConfigError('A batch has a length of its own. Give batch_size with "longest".')
    for name, value in (
        ("ranks", ranks),
        ("ranks_per_host", ranks_per_host),
        ("machines", machines),
        ("batch_size", batch_size),
        ("sequence_length", length),
    ):
        if value is not None and not (isinstance(value, int) and value > 0):
            raise ConfigError(f"{name} is {value!r}; give a whole number above 0.")
    gpus = () if memory is not None else read_host().gpus
    device_bytes = _bytes("memory", memory) or min(
        filter(None, (g.memory for g in gpus)), default=0
    )
    usual = ranks_per_host or len(gpus) or (_GPUS_IN_A_HOST if memory else None)
    if machines is None:
        ranks = ranks or len(gpus) or 1
        local_ranks = min(ranks, usual or ranks)
    else:
        ranks = ranks or machines * (usual or 1)
        local_ranks = ranks_per_host or ranks // machines
        if local_ranks * machines != ranks:
            each = f"{ranks_per_host} ranks" if ranks_per_host else "equally many ranks"
            raise ConfigError(
                f"{machines} machines with {each} each don't make {ranks} ranks. Change machines "
                "or ranks."
            )
    machine = Machine.here(local_ranks, device_bytes)
    if memory is not None:
        host = _HOST_BYTES_PER_GPU_BYTE * machine.device
        machine = replace(machine, host=host, disk=_DISK_BYTES_IN_A_HOST // local_ranks)
    if host_bytes := _bytes("host_memory", host_memory):
        host = host_bytes // local_ranks
        machine = replace(machine, host=host, device=machine.device if machine.gpu else host)
    if disk is not None:
        machine = replace(machine, disk=(_bytes("disk", disk) or 0) // local_ranks)

    base = _base_config(config, batch_size or _samples_in(batch), machine.gpu)
    micro = _micro_batch(base, ranks)
    workload = Workload(batch, micro, length, activation_checkpointing)
    keys = fitting.open_keys(base, unset_too=machines is not None or link_speed is not None)
    speed = DEFAULT_LINK_SPEED if link_speed is None else parse_speed(link_speed)
    cluster = Cluster(ranks, machine, local_ranks, keys, speed)
    strategy = cluster.strategy_of(base)
    if (size := strategy.shard_ranks) and (odd := check_shard_ranks(size, ranks, local_ranks)):
        raise InvalidConfig(odd)
    shows_link = local_ranks < ranks and bool(keys or machines or link_speed)
    trials = _Trials(Describer(model, gpu=machine.gpu), strategy, cluster)
    if sequence_length == "longest":
        length, advice = trials.longest(base, workload)
        workload = replace(workload, sequence_length=length)
    subject = trials.describe(base, workload)
    options = tuple(cluster.options(subject.shape, strategy))
    best = cluster.fastest(options)
    if sequence_length != "longest":
        advice = list(trials.cheapest_switches(base, workload, subject.shape))
    notes = [subject.basis, *advice, *_lossy_offer(subject.shape, strategy, cluster, best)]
    if best is None:
        notes.append(_remedy(subject.shape, strategy, cluster))
    return Plan(
        name=subject.name,
        shape=subject.shape,
        ranks=ranks,
        machine=machine,
        options=tuple(sorted(options, key=reading_order)),
        best=best,
        notes=tuple(notes),
        settings=cluster.config_for(base, best.strategy) if best else None,
        sequence_length=length,
        link_speed=speed if shows_link else None,
    )


@dataclass(frozen=True)
class _Trials:
    """The same model on the same hardware, at other lengths and with other switches."""

    describe: Describer
    strategy: Strategy
    cluster: Cluster

    def cheapest_switches(
        self, config: Config, workload: Workload, shape: ModelShape
    ) -> Iterator[str]:
        """Where some would make the model fit at all, or with less of its state offloaded."""
        if shape.activations is None:
            return
        best, advice = self._best(shape), None
        ideal = offload_depth(self._best(replace(shape, activations=1, root_gradients=0)))
        for keys in more_switches(config, self.describe.can_use):
            if offload_depth(best) <= ideal:
                break
            with suppress(ConfigError):  # Tracing shows that the model's loss doesn't fit.
                switched = self.describe(config.updated(dict.fromkeys(keys, True)), workload).shape
                option = self._best(switched) if switched.activations is not None else None
                if option and offload_depth(option) < offload_depth(best):
                    best = option
                    advice = f"It would fit in {option.label} if you turn on {in_words(keys)}."
        # Splitting takes the links between the ranks at every layer, so it comes last.
        for changes, words in self._splits(config) if best is None else ():
            with suppress(ConfigError):
                split = self.describe(config.updated(changes), workload).shape
                if split.activations is not None and (option := self._best(split)):
                    advice = f"It would fit in {option.label} with {words}."
                    break
        yield from filter(None, [advice])

    def longest(self, config: Config, workload: Workload) -> tuple[int, list[str]]:
        """The length, and notes that say so and what the other switches would make of it."""
        length = self._longest(config, workload)
        if not length:
            raise ConfigError(
                "No sequence fits, as the model's state alone doesn't with this config's offload. "
                "Plan without a sequence length, to see what would."
            )
        notes = [
            f"The longest sequence that fits with this config's offload has {length:,} tokens."
        ]
        for keys in list(more_switches(config, self.describe.can_use))[-1:]:
            with suppress(ConfigError):
                most = self._longest(config.updated(dict.fromkeys(keys, True)), workload)
                if most > length:
                    notes.append(f"With {in_words(keys)} it would have {most:,}.")
        for changes, words in list(self._splits(config))[-1:]:
            with suppress(ConfigError):
                most = self._longest(config.updated(changes), workload)
                notes += [f"With {words} it would have {most:,}."] * (most > length)
        if positions := self.describe.positions:
            notes.append(f"The model's own config allows for {positions:,}.")
        return length, notes

    def _splits(self, config: Config) -> Iterator[tuple[dict[str, Any], str]]:
        """Each larger `sequence_parallel_size` beside all the switches, and that in words."""
        *_, switches = (), *more_switches(config, self.describe.can_use)
        for size in range(config.sequence_size() + 1, min(self.cluster.ranks, _LARGEST_GROUP) + 1):
            if self.cluster.ranks % size == 0 and self.describe.can_split(size):
                changes = dict.fromkeys(switches, True) | {"sequence_parallel_size": size}
                yield changes, in_words((*switches, f"a sequence_parallel_size of {size}"))

    def _longest(self, config: Config, workload: Workload) -> int:
        stages = [3] if self.strategy.parameter_place != "device" else range(4)
        if self.strategy.optimizer_place != "device":
            stages = [stage for stage in stages if stage >= 2]

        def fullness_at(length: int) -> float:
            subject = self.describe(config, replace(workload, sequence_length=length))
            if subject.shape.activations is None:
                raise ConfigError(f"Can't find the longest sequence. {subject.basis}")
            strategies = (replace(self.strategy, stage=stage) for stage in stages)
            estimates = (estimate(subject.shape, each, self.cluster.ranks) for each in strategies)
            return min(fullness(each, self.cluster.machine) for each in estimates)

        return longest_length(fullness_at)

    def _best(self, shape: ModelShape) -> Option | None:
        return self.cluster.fastest(self.cluster.options(shape, self.strategy))


def _bytes(name: str, size: Size | None) -> int | None:
    if size is None:
        return None
    try:
        parsed = int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        parsed = -1
    if parsed < 10**6 and not (name == "disk" and parsed == 0):
        raise ConfigError(f"{name} is {size!r}; give a size with its unit, such as '24GB'.")
    return parsed


def _samples_in(batch: Any) -> int | None:
    values = batch.values() if isinstance(batch, Mapping) else batch
    items = [batch] if hasattr(batch, "shape") or batch is None else values
    return next((item.shape[0] for item in items if getattr(item, "shape", ())), None)


def _base_config(source: Source | Config | None, micro: int | None, gpu: bool) -> Config:
    default = {"optimizer": {"type": "AdamW"}, "bf16": {"enabled": gpu}}
    config = Config.load(default if source is None else source)
    # Trainer's files leave the precision open, and on a GPU it is nearly always 16 bits.
    open_precision = [p for p in ("bf16.enabled", "fp16.enabled") if config.value(p) == "auto"]
    if open_precision and True not in (config.bf16.enabled, config.fp16.enabled):
        config = config.updated(
            {path: gpu and path == open_precision[0] for path in open_precision}
        )
    if (
        micro
        or not {"train_batch_size", "train_micro_batch_size_per_gpu"} & config.model_fields_set
    ):
        return config.updated({"train_micro_batch_size_per_gpu": micro or 1})
    return config


def _micro_batch(config: Config, ranks: int) -> int:
    """Raises if the config's batch sizes can't be had on these ranks."""
    sizes = {path: config.value(path) for path in BATCH_KEYS if isinstance(config.value(path), int)}
    if not sizes.keys() & BATCH_KEYS[:2]:
        sizes["train_micro_batch_size_per_gpu"] = 1
    sizes["sequence_parallel_size"] = config.sequence_size()
    return Config.load(sizes).resolve(ranks).train_micro_batch_size_per_gpu


def _lossy_offer(
    shape: ModelShape, strategy: Strategy, cluster: Cluster, best: Option | None
) -> Iterator[str]:
    """Where fewer bits would make the model fit at all, or with less offload."""
    compact, keys = fitting.with_fewer_bits(strategy, shape)
    option = cluster.fastest(cluster.options(shape, compact))
    if option and (best is None or reading_order(option)[:2] < reading_order(best)[:2]):
        yield f"It would fit in {option.label} if you set {keys}."


def _remedy(shape: ModelShape, strategy: Strategy, cluster: Cluster) -> str:
    for ranks in (2**power for power in range(_MOST_RANKS.bit_length())):
        larger = replace(cluster, ranks=ranks)
        if option := larger.fastest(larger.options(shape, strategy)):
            return f"Nothing fits. {ranks} such ranks would, with {option.label}."
    return (
        "Nothing fits on any number of such ranks: the activations and the gathered units aren't "
        "shared. Use a smaller micro-batch, the `activations` switches, sequence_parallel_size or "
        "a larger device."
    )
