"""What a rank holds in training: arithmetic only, so it needs neither torch nor the hardware."""

import math
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import psutil

from mylib.config.fields import value_at

Place = Literal["device", "host", "disk"]
PLACES: tuple[Place, ...] = ("device", "host", "disk")

# The rest is left to the driver, the allocator's fragments and the interpreter.
USABLE = 0.9
# With no sample batch to measure, this much of the device is left to the activations.
ACTIVATION_ROOM = 0.3

# The engine's own limits, in elements. A test holds them equal to those in mylib.zero.
CPU_BUCKET = 1 << 22
GPU_BUCKET = 1 << 25
_BUCKETS_IN_FLIGHT = 3
_TILE = 1 << 21
_TILES_IN_FLIGHT = 4
_COLUMNS_TO_ROUND = 4

# By master_weight_bits: what a master weight takes beside its 16-bit weight.
MASTER_BYTES = {32: 4, 24: 1, 16: 0}

FP32 = 4
_ENCODED = 34 / 32  # Bytes for an element in a block of the codec.
_PACKED = 0.5
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_OFFLOAD_PLACES: dict[str, Place] = {"cpu": "host", "nvme": "disk"}
_MOMENTS = {"lion": 1, "adagrad": 1, "sgd": 1, "rmsprop": 1}
_COMPACTABLE = ("adam", "adamw", "lion", "muon")
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class ModelShape:
    """The sizes that decide a model's memory, in elements."""

    parameters: int
    trainable: int
    block: int
    """The largest of the repeated blocks, which stage 3 gathers in turn."""
    root: int
    """All that is outside the blocks, which stage 3 holds throughout a pass."""
    largest: int
    """The largest trainable parameter."""
    activations: int | None = None
    """The peak of one micro-batch's forward and backward pass, in bytes, if it was measured."""
    root_gradients: int = 0
    """The bytes by which that peak grows when the root's gradients stay until the pass ends."""
    offloaded_activations: int = 0
    """The bytes of pinned memory that `activations.offload` takes."""
    packed: int = 0
    """How many of the parameters bitsandbytes keeps in 4 bits."""
    scales: int = 0
    """The bytes of their scales, which every rank has whole."""

    @classmethod
    def of_count(cls, parameters: int) -> "ModelShape":
        depth, hidden, vocabulary = typical_proportions(parameters)
        root = min(2 * vocabulary * hidden, parameters // 3)
        block = _share(parameters - root, depth)
        return cls(parameters, parameters, block, root, largest=max(root // 2, block // 3))

    @classmethod
    def of_module(cls, model: Any, blocks: Mapping[int, int] | None = None) -> "ModelShape":
        """`blocks` gives each parameter's block by `id`. Without it, usual sizes are assumed."""
        sizes: Counter[int | None] = Counter()
        packed = scales = 0
        for parameter in model.parameters():
            numel = parameter.numel()
            if (state := getattr(parameter, "quant_state", None)) is not None:
                numel = math.prod(state.shape)
                packed, scales = packed + numel, scales + state.absmax.nbytes
            sizes[(blocks or {}).get(id(parameter))] += numel
        trained = [p.numel() for p in model.parameters() if p.requires_grad]
        parameters, root = sizes.total(), sizes.pop(None, 0)
        block = max(sizes.values(), default=0)
        if blocks is None:
            usual = cls.of_count(parameters)
            block, root = usual.block, usual.root
        largest = max(trained, default=0)
        return cls(parameters, sum(trained), block, root, largest, packed=packed, scales=scales)


def parse_count(text: str) -> float | None:
    """Reads a number of parameters such as 7B, 124m, 1.3e9 or 1,000,000. None for other text."""
    # Only a comma between thousands is dropped, or 1,5B would be read as 15B.
    compact = re.sub(r"[\s_]|,(?=\d{3}(?!\d))", "", text.lower())
    match = re.fullmatch(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?)([kmbt]?)", compact)
    return float(match[1]) * _MULTIPLES[match[2]] if match else None


def typical_proportions(parameters: int) -> tuple[int, int, int]:
    """The depth, width and vocabulary of a usual transformer: 128 times as wide as it is deep."""
    depth = max(2, round((parameters / (12 * 128**2)) ** (1 / 3)))
    return depth, math.isqrt(parameters // (12 * depth)), 32_000


@dataclass(frozen=True)
class Strategy:
    """The few settings of a config that decide memory and traffic."""

    stage: int = 0
    optimizer_place: Place = "device"
    parameter_place: Place = "device"
    width: int = FP32
    """Bytes in an element of the compute dtype."""
    moments: int = 2
    accumulation: int = 1
    bucket: int = 500_000_000
    prefetch: int = 50_000_000
    gpu: bool = True
    gpu_reduction_width: int = FP32
    state_bits: int = 32
    master_bits: int = 32
    quantizes_frozen: bool = False
    can_compact_state: bool = True
    can_compact_masters: bool = True
    shard_ranks: int | None = None
    hpz_ranks: int = 1
    quantizes_weights: bool = False
    quantizes_gradients: bool = False
    machine_ranks: int | None = field(default=None, compare=False)
    """The ranks of one machine. With None, all are on one."""

    def sharded_over(self, ranks: int) -> int:
        return min(self.shard_ranks or ranks, ranks) if self.stage else ranks

    def keeps_secondary_copy(self, ranks: int) -> bool:
        return self.stage == 3 and 1 < self.hpz_ranks < self.sharded_over(ranks)

    def first_hop_ranks(self, ranks: int) -> int:
        """Those of a machine, if a quantized collective has another hop between machines."""
        each = self.machine_ranks or ranks
        return each if each < self.sharded_over(ranks) else 1

    @property
    def weights_place(self) -> Place:
        return self.parameter_place if self.stage == 3 else "device"

    @property
    def state_width(self) -> float:
        """Of all the moments of one element."""
        return self.moments * (_ENCODED if self.state_bits == 8 else FP32)

    @property
    def summed_width(self) -> int:
        """Of the whole gradients of stages 0 and 1, which are fp32 under accumulation."""
        return FP32 if self.stage < 2 and self.accumulation > 1 else self.width

    @property
    def reduction_width(self) -> int:
        """Of a gradient on its way to other ranks."""
        return self.gpu_reduction_width if self.gpu else self.summed_width

    @classmethod
    def of(
        cls, config: Any, ranks: int = 1, *, gpu: bool = True, machine_ranks: int | None = None
    ) -> "Strategy":
        """From a config or its dict. What is still "auto" counts as its default."""
        values = config if isinstance(config, Mapping) else config.to_dict()

        def read(path: str, default: Any) -> Any:
            value = value_at(values, path)
            return default if value in (None, "auto") else value

        def place(block: str) -> Place:
            return _OFFLOAD_PLACES.get(read(f"zero_optimization.{block}.device", ""), "device")

        total, micro = read("train_batch_size", 0), read("train_micro_batch_size_per_gpu", 0)
        implied = max(1, total // (micro * ranks)) if micro else 1
        optimizer = read("optimizer.type", "adam").lower()
        is_compactable = optimizer in _COMPACTABLE and not read("optimizer.params.amsgrad", False)
        shard_ranks = read("zero_optimization.shard_ranks", None)
        return cls(
            stage=int(read("zero_optimization.stage", 0)),
            optimizer_place=place("offload_optimizer"),
            parameter_place=place("offload_param"),
            width=2 if read("bf16.enabled", False) or read("fp16.enabled", False) else FP32,
            moments=_MOMENTS.get(optimizer, 2),
            accumulation=int(read("gradient_accumulation_steps", implied)),
            bucket=int(read("zero_optimization.reduce_bucket_size", cls.bucket)),
            prefetch=min(
                int(read("zero_optimization.stage3_prefetch_bucket_size", cls.prefetch)),
                int(read("zero_optimization.stage3_max_live_parameters", 10**9)),
            ),
            gpu=gpu,
            gpu_reduction_width=2 if "16" in read("communication_data_type", "") else FP32,
            state_bits=read("zero_optimization.optimizer_state_bits", 32),
            master_bits=read("zero_optimization.master_weight_bits", 32),
            quantizes_frozen=read("zero_optimization.zero_quantized_nontrainable_weights", False),
            can_compact_state=is_compactable,
            can_compact_masters=is_compactable and read("bf16.enabled", False),
            shard_ranks=machine_ranks if shard_ranks == "machine" else shard_ranks,
            hpz_ranks=read("zero_optimization.zero_hpz_partition_size", 1),
            quantizes_weights=read("zero_optimization.zero_quantized_weights", False),
            quantizes_gradients=read("zero_optimization.zero_quantized_gradients", False),
            machine_ranks=machine_ranks,
        )


@dataclass(frozen=True)
class Machine:
    """The bytes that one rank has to itself."""

    device: int
    host: int
    disk: int
    gpu: bool = True
    """Without a GPU, the device's memory and the host's are the same memory."""

    @classmethod
    def here(cls, ranks: int = 1, device_bytes: int | None = None) -> "Machine":
        """This host shared between `ranks`, each with a GPU of `device_bytes` if that is given."""
        memory = psutil.virtual_memory().total
        for path in map(Path, _CGROUP_LIMITS):
            if path.is_file() and (limit := path.read_text().strip()).isdigit():
                memory = min(memory, int(limit))
        host, disk = memory // ranks, shutil.disk_usage(".").free // ranks
        return cls(device_bytes or host, host, disk, gpu=bool(device_bytes))


@dataclass(frozen=True)
class Part:
    name: str
    place: Place
    bytes: int
    extra: bool = False
    """Whether it comes on top of the model state that the ZeRO paper counts."""


@dataclass(frozen=True)
class Estimate:
    """One rank's peak."""

    parts: tuple[Part, ...]

    @property
    def model_state(self) -> int:
        return sum(part.bytes for part in self.parts if not part.extra)

    def total(self, place: Place) -> int:
        return sum(part.bytes for part in self.parts if part.place == place)

    def fits(self, machine: Machine) -> bool:
        device, host, disk = map(self.total, PLACES)
        if not machine.gpu:
            device += host
        measured = any(part.name == "activations" for part in self.parts)
        share = USABLE if measured else USABLE - ACTIVATION_ROOM
        return (
            device <= share * machine.device
            and host <= USABLE * machine.host
            and disk <= machine.disk
        )


def estimate(shape: ModelShape, strategy: Strategy, ranks: int) -> Estimate:
    ranks = strategy.sharded_over(ranks)
    parts = (*_model_state(shape, strategy, ranks), *_extras(shape, strategy, ranks))
    return Estimate(tuple(part for part in parts if part.bytes))


def gathered_bytes(shape: ModelShape, strategy: Strategy) -> int:
    """Of all the blocks' weights, as stage 3 sends them."""
    unpacked = max(shape.parameters - shape.root - shape.packed, 0)
    frozen = max(unpacked - shape.trainable, 0) * strategy.quantizes_frozen
    encoded = unpacked if strategy.quantizes_weights else frozen
    return int((unpacked - encoded) * strategy.width + encoded * _ENCODED + shape.packed * _PACKED)


def _share(elements: int, ranks: int, sharded: bool = True) -> int:
    return -(-elements // ranks) if sharded else elements


def _model_state(shape: ModelShape, strategy: Strategy, ranks: int) -> Iterator[Part]:
    stage, width, weights_place = strategy.stage, strategy.width, strategy.weights_place
    frozen = shape.parameters - shape.trainable - shape.packed
    encoded = frozen if strategy.quantizes_frozen and stage == 3 else 0
    plain = shape.parameters - shape.packed - encoded
    kinds = (plain, width), (encoded, _ENCODED), (shape.packed, _PACKED)
    weights = sum(_share(count, ranks, stage == 3) * size for count, size in kinds)
    yield Part("weights", weights_place, int(weights))
    gradients = _share(shape.trainable, ranks, stage >= 2)
    yield Part("gradients", _gradients_place(strategy), gradients * width)
    # In fp32 the weights are their own master copy, unless the two live apart.
    places = {weights_place, strategy.optimizer_place}
    master = width < FP32 or (len(places) > 1 and (strategy.gpu or "disk" in places))
    updated = _share(shape.trainable, ranks, stage >= 1)
    optimizer_width = strategy.state_width + master * MASTER_BYTES[strategy.master_bits]
    yield Part("optimizer", strategy.optimizer_place, int(updated * optimizer_width))


def _gradients_place(strategy: Strategy) -> Place:
    return strategy.optimizer_place if strategy.stage >= 2 else "device"


def _extras(shape: ModelShape, strategy: Strategy, ranks: int) -> Iterator[Part]:
    stage, width, gpu = strategy.stage, strategy.width, strategy.gpu
    limit = min(strategy.bucket, GPU_BUCKET if gpu else CPU_BUCKET)
    bucket = min(limit, shape.trainable)
    if stage == 3:
        # Buckets don't span units.
        bucket = min(bucket, _share(shape.block * shape.trainable, shape.parameters) or bucket)
    if strategy.accumulation > 1:
        widened = _share(shape.trainable, ranks, stage >= 2) * (FP32 - width)
        yield Part("fp32 accumulation", _gradients_place(strategy), widened, extra=True)

    in_flight = _reduction_bytes(shape, strategy, ranks, bucket)
    yield Part("reduction buffers", "device", in_flight, extra=True)
    if gpu and _gradients_place(strategy) != "device":
        trained_block = _share(shape.block * shape.trainable, shape.parameters)
        largest = min(shape.largest, GPU_BUCKET)
        leaving = max(trained_block * (stage == 3), largest + (_BUCKETS_IN_FLIGHT - 1) * bucket)
        sums = FP32 if strategy.accumulation > 1 else width
        yield Part("download buffers", "device", _share(leaving, ranks) * sums, extra=True)
    if strategy.optimizer_place == "disk":
        tile = min(_TILE, _share(max(bucket, shape.largest), ranks, stage >= 1))
        arrays = strategy.state_width + MASTER_BYTES[strategy.master_bits] + width
        yield Part("swap buffers", "host", int(_TILES_IN_FLIGHT * tile * arrays), extra=True)
    if stage == 3:
        ahead = max(shape.block, strategy.prefetch * gpu) if strategy.prefetch else 0
        gathered = min(shape.parameters, shape.root + shape.block + ahead)
        packed = (gathered - shape.root) * shape.packed // max(1, shape.parameters - shape.root)
        nbytes = (gathered - packed) * width + int(packed * _PACKED)
        yield Part("gathered units", "device", nbytes, extra=True)
    if strategy.keeps_secondary_copy(ranks):
        nbytes = gathered_bytes(shape, strategy) // strategy.hpz_ranks
        yield Part("secondary copy", "device", nbytes, extra=True)
    if stage == 3 and strategy.quantizes_gradients and ranks > 1:
        nbytes = int(shape.trainable / strategy.first_hop_ranks(ranks) * _ENCODED)
        yield Part("error feedback", "device", nbytes, extra=True)
    if stage == 3 and ranks > 1:
        yield Part("ZeRO++ buffers", "device", _two_hop_bytes(shape, strategy, ranks), extra=True)
    yield Part("4-bit scales", "device", shape.scales, extra=True)

    # Autograd's gradients wait for the rest of their bucket or, in stage 3, of their unit.
    waiting = bucket * width
    if stage == 3:
        waiting = _share(shape.block * shape.trainable, shape.parameters) * width
        waiting += shape.root_gradients
    if shape.activations is None:
        yield Part("waiting gradients", "device", max(waiting, shape.largest * width), extra=True)
    else:
        yield Part("waiting gradients", "device", waiting, extra=True)
        yield Part("activations", "device", shape.activations, extra=True)
        yield Part("activations", "host", shape.offloaded_activations, extra=True)


def _two_hop_bytes(shape: ModelShape, strategy: Strategy, ranks: int) -> int:
    """What one bucket takes on its way, which is at most the largest parameter or a usual size."""
    limit = min(strategy.bucket, GPU_BUCKET if strategy.gpu else CPU_BUCKET)
    bucket = min(max(limit, shape.largest), max(shape.block, shape.root))
    near = strategy.first_hop_ranks(ranks)
    gathering = reducing = 0.0
    if strategy.keeps_secondary_copy(ranks) or (strategy.quantizes_weights and near > 1):
        gathering = bucket * strategy.width  # It arrives in columns, and is then put in order.
    if strategy.quantizes_gradients:
        # It is put in columns, and rounding this rank's column takes a few more in fp32.
        piece = min(bucket, max(limit, shape.block // 3))
        reducing = piece * (strategy.reduction_width * (near > 1) + _COLUMNS_TO_ROUND * FP32 / near)
    # The blocks of the unit that is being prefetched wait to be decoded.
    return int(max(gathering, reducing) + shape.block * _ENCODED * strategy.quantizes_weights)


def _reduction_bytes(shape: ModelShape, strategy: Strategy, ranks: int, bucket: int) -> int:
    alone = strategy.gpu and ranks == 1
    width = strategy.summed_width if alone else strategy.reduction_width
    if strategy.stage < 2 and width == strategy.summed_width:
        return 0  # They are sent from where they are.
    if not strategy.gpu:
        burst = min(shape.largest, 2 * CPU_BUCKET)  # A larger parameter goes in pieces.
    else:
        # A whole unit or, below stage 3, a block's largest matrix, which is about a third of it.
        block = _share(shape.block * shape.trainable, shape.parameters)
        burst = block if strategy.stage == 3 else min(shape.largest, block // 3)
    return width * min(shape.trainable, max(burst, (1 if alone else _BUCKETS_IN_FLIGHT) * bucket))
