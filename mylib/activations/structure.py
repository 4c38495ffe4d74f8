"""Finding a model's blocks, MLPs and output layer by how it is built, whatever their names."""

import inspect
from collections import Counter
from collections.abc import Iterator

from torch import jit, nn

from mylib.torch_versions import keeps_running_statistics


def find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of a ModuleList, or repeats in another container, with layers."""
    repeats = Counter(map(type, module.children()))
    for child in module.children():
        is_repeated = isinstance(module, nn.ModuleList) or (
            isinstance(module, nn.Sequential | nn.ModuleDict) and repeats[type(child)] > 1
        )
        has_layers = any(True for layer in child.children() for _ in layer.parameters())
        if is_repeated and has_layers and _arguments(child):
            yield child
        else:
            yield from find_blocks(child)


def find_mlps(block: nn.Module) -> list[nn.Module]:
    """What may be the block's MLPs. Only running one shows that it doesn't mix positions."""
    return list(_mlps_inside(block)) or [block] * _may_be_mlp(block)


def find_language_models(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost transformers models that have an output layer and take labels."""
    # On the class, as peft's wrappers pass on the attributes of the model inside them.
    get_head = getattr(type(module), "get_output_embeddings", None)
    if get_head and isinstance(get_head(module), nn.Module) and "labels" in _arguments(module):
        yield module
    else:
        for child in module.children():
            yield from find_language_models(child)


def find_cache_users(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """The modules around the blocks that may start a cache of keys and values."""
    if module not in blocks:
        if "use_cache" in _arguments(module):
            yield module
        for child in module.children():
            yield from find_cache_users(child, blocks)


def _mlps_inside(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if _may_be_mlp(child):
            yield child
        elif not isinstance(child, nn.ModuleDict) and not has_experts(child):
            yield from _mlps_inside(child)


def has_experts(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) and len(set(map(type, module))) < len(module)


def _may_be_mlp(module: nn.Module) -> bool:
    """It takes one tensor through two or more matrices.

    Stacked weights belong to a convolution or to experts, whose router needs the whole batch for
    its balancing loss. A linear layer with an adapter has three matrices, but is only one layer.
    """
    dimensions = Counter(min(parameter.dim(), 3) for parameter in module.parameters())
    return (
        len(_arguments(module)) == 1
        and dimensions[2] >= 2
        and not dimensions[3]
        and not hasattr(module, "in_features")
        and not any(has_experts(m) or keeps_running_statistics(m) for m in module.modules())
    )


def _arguments(module: nn.Module) -> list[str]:
    """Empty for a container, or for TorchScript, whose `forward` can't be replaced."""
    if isinstance(module, jit.ScriptModule):
        return []
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        return []
    return list(inspect.signature(module.forward).parameters)
