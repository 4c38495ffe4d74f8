"""Which of a model's parameters the engine manages, and in what dtype and unit."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mylib.config.zero import LeafModule, Zero
from mylib.errors import ConfigError, MylibError
from mylib.torch_versions import ignoring_subclasses, keeps_running_statistics
from mylib.zero import packed
from mylib.zero.plan import units
from mylib.zero.plan.layout import Form, ParameterSpec

TRAINABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Smaller matrices would save little, and tend to be sensitive ones such as a router's.
_SMALLEST_ENCODED = 4096


@dataclass(frozen=True)
class Inventory:
    """Everywhere else, a parameter is known by its index in these lists, which only ever grow."""

    units: list[units.Unit]
    parameters: list[nn.Parameter] = field(default_factory=list)
    specs: list[ParameterSpec] = field(default_factory=list)
    original_dtypes: list[torch.dtype] = field(default_factory=list)
    indices: dict[int, int] = field(default_factory=dict)  # By each parameter's id.

    def unlisted(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """Frozen parameters of integer dtypes are left to the model, unless they are packed."""
        return {
            name: each
            for name, each in model.named_parameters()
            if id(each) not in self.indices
            and (
                each.requires_grad
                or packed.is_packed(each)
                or (each.is_floating_point() and each.element_size() > 1)
            )
        }

    def add(self, parameter: nn.Parameter, spec: ParameterSpec) -> None:
        self.indices[id(parameter)] = len(self.specs)
        self.parameters.append(parameter)
        self.original_dtypes.append(parameter.dtype)
        self.specs.append(spec)


def take_inventory(
    model: nn.Module, optimizer: Optimizer | None, zero: Zero, dtype: torch.dtype | None
) -> Inventory:
    check_registered(optimizer, {id(parameter) for parameter in model.parameters()})
    groups = optimizer.param_groups if optimizer else []
    optimized = {id(parameter) for group in groups for parameter in group["params"]}
    for_muon = {id(each) for group in groups if group.get("use_muon") for each in group["params"]}
    found, unit_of = units.assign_parameters(model, _unit_modules(model, zero))
    inventory = Inventory(found)
    named = inventory.unlisted(model)
    dtypes = compute_dtypes(model, dtype)
    for name, parameter in named.items():
        trained = parameter.requires_grad and id(parameter) in optimized
        check_dense(name, parameter)
        unit, compute_dtype = unit_of[id(parameter)], dtypes[id(parameter)]
        form = form_of(parameter, compute_dtype, zero.zero_quantized_nontrainable_weights)
        use_muon = id(parameter) in for_muon
        spec = ParameterSpec(name, parameter.shape, compute_dtype, unit, trained, form, use_muon)
        if trained:
            check_trainable(name, parameter.dtype if parameter.is_complex() else spec.dtype, form)
        if not parameter.is_complex():
            inventory.add(parameter, spec)
    _check_modules(model)
    if zero.stage == 3:
        _check_no_int8(model)
    check_no_overlap(named)
    return inventory


def compute_dtypes(model: nn.Module, dtype: torch.dtype | None) -> dict[int, torch.dtype]:
    """By each parameter's id, given the config's dtype."""
    # These kernels take 16-bit inputs, but need their weights in the dtype of their statistics.
    normalizing = filter(keeps_running_statistics, model.modules())
    kept = {id(each) for module in normalizing for each in module.parameters(recurse=False)}
    return {
        id(each): each.dtype if id(each) in kept or packed.is_packed(each) else dtype or each.dtype
        for each in model.parameters()
    } | packed.bias_dtypes(model)


def form_of(parameter: nn.Parameter, dtype: torch.dtype, encodes_frozen: bool) -> Form:
    """Vectors, such as norms and biases, always stay exact."""
    if packed.is_packed(parameter):
        return Form.PACKED
    is_matrix = parameter.numel() > max(parameter.shape, default=1)
    is_worth_it = is_matrix and parameter.numel() >= _SMALLEST_ENCODED and dtype in TRAINABLE_DTYPES
    is_encoded = encodes_frozen and is_worth_it and not parameter.requires_grad
    return Form.ENCODED if is_encoded else Form.PLAIN


def check_registered(optimizer: Optimizer | None, known: Container[int]) -> None:
    for number, group in enumerate(optimizer.param_groups if optimizer else []):
        for parameter in group["params"]:
            if id(parameter) not in known:
                raise ConfigError(
                    f"Group {number} of the optimizer has a tensor of shape "
                    f"{tuple(parameter.shape)} "
                    "that isn't a parameter of the model. Register it on the model, or build the "
                    "optimizer again from this model's parameters."
                )


def check_dense(name: str, parameter: nn.Parameter) -> None:
    if isinstance(parameter, nn.UninitializedParameter):
        raise MylibError(f"Parameter '{name}' is lazy. Run the model once before initialize.")
    with ignoring_subclasses():
        is_wrapper = type(parameter).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or parameter.layout is not torch.strided:
        raise MylibError(
            f"Parameter '{name}' is a {type(parameter).__name__} with layout {parameter.layout}, "
            "and only ordinary dense tensors can be sharded. Give initialize the model as it was "
            "before it was sharded or converted."
        )


def check_trainable(name: str, dtype: torch.dtype, form: Form = Form.PLAIN) -> None:
    if form is Form.PACKED:
        raise MylibError(
            f"Parameter '{name}' holds 4-bit codes, which can't be trained. Set requires_grad to "
            "False on every 4-bit weight, and train an adapter such as LoRA."
        )
    if dtype not in TRAINABLE_DTYPES:
        raise MylibError(
            f"Parameter '{name}' is {dtype}, and master weights are float32. Cast the model with "
            ".float(), keep a complex weight as torch.view_as_real of it, or freeze it."
        )


def _unit_modules(model: nn.Module, zero: Zero) -> list[nn.Module]:
    if zero.stage < 3:
        return []
    if isinstance(model, torch.jit.ScriptModule):
        raise MylibError(
            "Stage 3 follows the model with hooks, which a TorchScript module doesn't take. Give "
            "initialize the model as it was before torch.jit, or use stage 2."
        )
    for module in _leaf_modules(model, zero.leaf_module):
        units.keep_whole(module)
    return units.find_units(model, zero.units, zero.stage3_param_persistence_threshold)


def _leaf_modules(model: nn.Module, leaves: LeafModule) -> Iterator[nn.Module]:
    for name, module in model.named_modules():
        kind = type(module)
        classes = {kind.__name__, f"{kind.__module__}.{kind.__qualname__}"}
        named = name in leaves.names or name.endswith(tuple(leaves.name_suffixes))
        if named or classes.intersection(leaves.classes):
            yield module


def check_no_overlap(named: Mapping[str, nn.Parameter]) -> None:
    """Each parameter is about to get memory of its own, which would untie those that share some."""
    by_storage: defaultdict[int, list[str]] = defaultdict(list)
    for name, parameter in named.items():
        # A placeholder is of a subclass, and has no memory of its own.
        if type(parameter) is nn.Parameter and parameter.data_ptr():
            by_storage[parameter.untyped_storage().data_ptr()].append(name)
    for names in by_storage.values():
        names.sort(key=lambda name: named[name].data_ptr())
        for position, name in enumerate(names):
            for other in names[position + 1 :]:
                if named[other].data_ptr() >= _end_of(named[name]):
                    break
                if _share_elements(named[name], named[other]):
                    raise MylibError(
                        f"Parameters '{name}' and '{other}' share their memory, and sharding "
                        "would untie them. Give both modules the same Parameter, and take any "
                        "view of it in forward, as in F.linear(x, self.encoder.weight.t())."
                    )


def _end_of(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """Their ranges of one storage overlap, as those of two sets of columns would too."""
    if first.dtype != second.dtype or 0 in first.stride():
        return 0 not in first.stride()
    count = first.untyped_storage().nbytes() // first.element_size()
    taken = torch.zeros(count, dtype=torch.bool, device="cpu")
    taken.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(taken.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def _check_no_int8(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if packed.is_int8(parameter):
            raise MylibError(
                f"Parameter '{name}' is bitsandbytes' Int8Params, which stage 3 can't shard. Use "
                "load_in_4bit, or stage 2, or unquantized weights with "
                "zero_optimization.zero_quantized_nontrainable_weights."
            )


def _check_modules(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise MylibError(
                f"{name or 'The model'} is wrapped in DistributedDataParallel, whose work the "
                "engine does. Give initialize the bare model."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise MylibError(
                f"Embedding '{name}' has max_norm, which rewrites different rows on each rank. "
                "Leave it out, and normalize the embedding's output."
            )
