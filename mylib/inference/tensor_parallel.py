"""Splitting each layer between some ranks, by the plan that a transformers model carries.

A *colwise* layer keeps a part of its output features, such as some heads, and the *rowwise* layer
after it keeps those input features, so that one all-reduce completes the pair. Each rank has plain
tensors, and not DTensors, so that it can read only its own part and keep that in int8.
"""

import math
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mylib.comm import get_world_size, join
from mylib.errors import ConfigError, MylibError

# These take and give whole tensors, so a layer that can't be split evenly may stay whole.
_GATHERS_OUTPUT = ("colwise_gather_output", "colwise_rep")
_SPLITS_INPUT = ("rowwise_split_input", "rowwise_rep")
_STAYS_WHOLE = re.compile(r"replicate.*|embedding_.*|keep_full_weight|mla_kv_a_proj")
_GROUPED_PRODUCT_ALIGNMENT = 8  # Elements. torch's kernel needs rows of a multiple of 16 bytes.


@dataclass(frozen=True)
class Split:
    """A rank's part of a parameter: one of `size` equal parts along one of the last two axes."""

    dim: int
    rank: int
    size: int
    packed: int = 1  # Matrices that are stacked along `dim`, and are each split on their own.

    def shape_of(self, whole: torch.Size) -> torch.Size:
        shape = list(whole)
        shape[self.dim] //= self.size
        return torch.Size(shape)

    def rows_and_columns(self, whole: torch.Size) -> tuple[list[range], slice]:
        """Where the part is, when all axes but the last are flattened into rows."""
        rows, length = math.prod(whole[:-1]), whole[self.dim] // self.packed
        start, stop = (length // self.size * each for each in (self.rank, self.rank + 1))
        if self.dim == -1:
            return [range(rows)], slice(start, stop)
        return [range(first + start, first + stop) for first in range(0, rows, length)], slice(None)


class TensorParallel:
    """The neighbouring ranks that share one copy of a model, and are given the same inputs."""

    def __init__(self, size: int, device: torch.device) -> None:
        if get_world_size() % size:
            raise ConfigError(
                f"tensor_parallel.tp_size is {size}, which doesn't divide the number of ranks, "
                f"{get_world_size()}. Start the script with `mylib run --nproc {size}`."
            )
        join()
        self.size, self.rank, self.device = size, dist.get_rank() % size, device
        is_world = size == dist.get_world_size()
        self._group = dist.group.WORLD if is_world else dist.new_subgroups(size)[0]
        self._styles: dict[nn.Module, str] = {}

    def plan(self, model: nn.Module) -> dict[int, Split]:
        """This rank's part of each parameter that is split, by its id. It changes nothing yet."""
        splits = {}
        self._styles = self._styles_of(model)
        for module, style in self._styles.items():
            dims = {"weight": -1} if style.startswith("rowwise") else {"weight": -2, "bias": -1}
            if style == "experts":
                dims = {"gate_up_proj": -2, "up_proj": -2, "down_proj": -1}
            for name, parameter in module.named_parameters(recurse=False):
                if name in dims:
                    packed = 2 if name == "gate_up_proj" else 1
                    splits[id(parameter)] = Split(dims[name], self.rank, self.size, packed)
        return splits

    def connect(self) -> None:
        """Once the planned parameters have been split, adds the collectives around their layers."""
        for module, style in self._styles.items():
            if style in _GATHERS_OUTPUT:
                module.register_forward_hook(self._gather_output)
            elif style != "colwise":
                module.register_forward_hook(self._sum_outputs)
            if style in _SPLITS_INPUT:
                module.register_forward_pre_hook(self._split_input)
            if style.startswith("rowwise") and self.rank and isinstance(module.bias, Tensor):
                module.bias.data.zero_()  # The sum must have it once.

    def from_first_rank(self, tensor: Tensor) -> Tensor:
        """The ranks may have built their models from different seeds."""
        tensor = tensor.to(self.device).contiguous()
        dist.broadcast(tensor, dist.get_rank() - self.rank, group=self._group)
        return tensor

    def gather_number(self, number: int) -> list[int]:
        return self._gathered(torch.tensor([number], device=self.device)).tolist()

    def check_same(self, *inputs: Any) -> None:
        """Ranks with different tokens would sum unrelated outputs, and get nonsense or hang."""
        digest = zlib.crc32(repr(_comparable(inputs)).encode())
        if any(theirs != digest for theirs in self.gather_number(digest)):
            raise MylibError(
                f"The {self.size} ranks that split this model were given different inputs. Under "
                "tensor parallelism, give each of them the same tokens and options."
            )

    @contextmanager
    def in_agreement(self, *inputs: Any) -> Iterator[None]:
        """Checks that the ranks have the same inputs, and makes them sample the same tokens."""
        self.check_same(*inputs)
        seed = self.gather_number(int(torch.randint(1 << 62, ())))[0]
        on_gpu = self.device.type == "cuda"
        with torch.random.fork_rng([self.device] if on_gpu else []):
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
            yield

    def keep_generation_in_step(self, model: nn.Module) -> None:
        """On the model itself, since scripts often go on with `engine.module`."""
        if hasattr(type(model), "generate"):
            vars(model)["generate"] = partial(self._generate, model)

    def _generate(self, model: Any, /, *args: Any, **options: Any) -> Any:
        with self.in_agreement(args, options):
            return type(model).generate(model, *args, **options)

    def _styles_of(self, model: Any) -> dict[nn.Module, str]:
        """The modules to split, each with its style in the plan, or "experts"."""
        plan, kind = getattr(model, "_tp_plan", None), type(model).__name__
        if not plan:
            raise self._refusal(f"{kind} has no plan for it")
        uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
        styles: dict[nn.Module, str] = {}
        for path, module in model.named_modules():
            style = _style_at(plan, path)
            if hasattr(module, "has_gate"):  # transformers' mark of a layer's stacked experts.
                styles |= {module: "experts"} if self._can_split_experts(module) else {}
                continue
            own = [name for name, _ in module.named_parameters(recurse=False)]
            for name in (name for name in own if _style_at(plan, f"{path}.{name}")):
                raise self._refusal(f"mylib can't split {path}.{name} as the plan of {kind} asks")
            if style is None:
                continue
            is_optional = style in (*_GATHERS_OUTPUT, *_SPLITS_INPUT)
            if not _is_plain_linear(module) or not (is_optional or style in ("colwise", "rowwise")):
                raise self._refusal(
                    f"mylib can't split {path}, a {type(module).__name__}, in the style {style!r}"
                )
            features = module.in_features if style.startswith("rowwise") else module.out_features
            if is_optional and (features % self.size or uses[id(module.weight)] > 1):
                continue
            self._check_divides(features, f"features of {path}")
            if style == "colwise" and "attn" in path and hasattr(model, "config"):
                for name in ("num_attention_heads", "num_key_value_heads"):
                    self._check_divides(getattr(model.config.get_text_config(), name, 0) or 0, name)
            styles[module] = style
        return styles

    def _can_split_experts(self, experts: Any) -> bool:
        """Those in the usual layout. Others stay whole, which is right too."""
        is_usual = experts.is_concatenated and not (experts.is_transposed or experts.has_bias)
        if not is_usual or getattr(experts, "has_post_expert_norm", False):
            return False
        return bool(experts.down_proj.shape[-1] % (self.size * _GROUPED_PRODUCT_ALIGNMENT) == 0)

    def _check_divides(self, count: int, what: str) -> None:
        if count % self.size:
            raise self._refusal(f"that doesn't divide the {count} {what}")

    def _refusal(self, cause: str) -> ConfigError:
        return ConfigError(
            f"tensor_parallel.tp_size is {self.size}, but {cause}. Stage 3 shards any model over "
            'any number of ranks: set zero={"stage": 3} instead.'
        )

    def _sum_outputs(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        output = output.contiguous()
        dist.all_reduce(output, group=self._group)
        return output

    def _gather_output(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self._gathered(output)

    def _split_input(self, module: nn.Module, args: tuple[Tensor]) -> Tensor:
        return args[0].chunk(self.size, -1)[self.rank]

    def _gathered(self, part: Tensor) -> Tensor:
        parts = [part.new_empty(part.shape) for _ in range(self.size)]
        dist.all_gather(parts, part.contiguous(), group=self._group)
        return torch.cat(parts, -1)


def _style_at(plan: Mapping[str, str], path: str) -> str | None:
    """None for what stays whole. A plan has `*` in place of a layer's number."""
    style = plan.get(path) or plan.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", path))
    return None if style is None or _STAYS_WHOLE.fullmatch(style) else style


def _is_plain_linear(module: nn.Module) -> bool:
    """Not an adapter's wrapper or a quantized layer, whose tensors the plan doesn't describe."""
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward


def _comparable(value: Any) -> Any:
    """The tokens and options in a value. A cache's floats, and other objects, differ by rank."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return None
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {name: _comparable(value[name]) for name in sorted(value)}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return value if isinstance(value, int | float | str) else None
