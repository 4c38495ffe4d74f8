"""Giving values to a model that was built on the meta device, a module at a time."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mylib.errors import MylibError
from mylib.torch_versions import edit_count, ignoring_subclasses
from mylib.zero.init.constructors import INITIALIZERS, writer_through_data
from mylib.zero.init.deferred import defer, undefer
from mylib.zero.init.partitioning import Partitioner
from mylib.zero.params.placeholder import nan_like

_ModelInitializer = Callable[[nn.Module], None]

_FIX = (
    "Move that code into a reset_parameters() method of the module, or build the model under "
    "mylib.zero.Init() instead."
)


def materialize(model: nn.Module, optimizer: Optimizer | None, partitioner: Partitioner) -> None:
    """Replace meta tensors, in the optimizer too, and let the model's own initializers fill them.

    Those are `reset_parameters` or, in a Hugging Face model, `_init_weights`.
    """
    if not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        return
    walk = _Walk(partitioner)
    walk.visit(model, "", None)
    for group in optimizer.param_groups if optimizer else []:
        for old in filter(lambda each: hasattr(each, "muon_num_heads"), group["params"]):
            vars(walk.replacements.get(old, old))["muon_num_heads"] = old.muon_num_heads
        group["params"] = [walk.replacements.get(old, old) for old in group["params"]]
    # A parent's initializer may have filled what its child's did not.
    names = [
        name for name, new in walk.doubtful.items() if not new.is_floating_point() or _has_nan(new)
    ]
    if names:
        raise MylibError(
            f"No reset_parameters() gives values to these tensors on the meta device: "
            f"{', '.join(names[:5])}. Add that method to their modules, or build the model under "
            "mylib.zero.Init() instead."
        )
    if names := walk.written_by_hand():
        raise MylibError(
            f"The constructor gave these tensors on the meta device values of its own, which are "
            f"lost: {', '.join(names[:5])}. {_FIX}"
        )


class _Walk:
    """One pass over a model. `doubtful` has the tensors that an initializer may have missed."""

    def __init__(self, partitioner: Partitioner) -> None:
        self.replacements: dict[Tensor, Tensor] = {}
        self.doubtful: dict[str, Tensor] = {}
        self._deferred: set[Tensor] = set()
        self._originals: dict[str, Tensor] = {}
        self._writes: dict[Tensor, int] = {}  # The constructor's, to each meta parameter.
        self._skipped: Counter[Tensor] = Counter()  # Those of its writes that aren't made again.
        self._partitioner = partitioner

    def visit(self, module: nn.Module, path: str, inherited: _ModelInitializer | None) -> bool:
        """Says whether all tensors in and below `module` were blank, and so it was initialized."""
        of_model = _for_each_module(module) or inherited
        blank = [
            self.visit(child, f"{path}{name}.", of_model) for name, child in module.named_children()
        ]
        self._count_writes(module, of_model)
        fresh, originals = {}, {}
        for name, old in [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]:
            if old.is_meta:
                if old not in self.replacements:
                    self.replacements[old] = self._replace(old)
                setattr(module, name, self.replacements[old])
            blank.append(old.is_meta and old not in self._deferred)
            if blank[-1]:
                fresh[path + name], originals[path + name] = self.replacements[old], old
        initialize = _initializer(module, of_model) if all(blank) else None
        if initialize is not None:
            with torch.no_grad():
                initialize()
        self.doubtful |= {
            name: new for name, new in fresh.items() if not initialize or _has_nan(new)
        }
        # transformers' models promise that `_init_weights` is all there is to their values.
        if not hasattr(getattr(of_model, "__self__", None), "config_class"):
            self._originals |= {name: originals[name] for name in fresh}
            has_blanks = all(blank) and next(module.parameters(), None) is not None
            if has_blanks and (function := writer_through_data(module)):
                raise MylibError(
                    f"{function} writes to a tensor's .data, and on the meta device those values "
                    f"are lost. {_FIX}"
                )
        return all(blank)

    def written_by_hand(self) -> list[str]:
        """A meta tensor has no values, but counts its writes. Those of its layer are now known."""
        with ignoring_subclasses():
            return [
                name
                for name, old in self._originals.items()
                if self._writes.get(old, 0)
                > edit_count(self.replacements[old]) + self._skipped[old]
            ]

    def _count_writes(self, module: nn.Module, of_model: _ModelInitializer | None) -> None:
        """Before its tensors are replaced. Its constructor ran `reset_parameters` in any case."""
        tensors = [each for each in module.parameters(recurse=False) if each.is_meta]
        before = list(map(edit_count, tensors))
        for tensor, count in zip(tensors, before, strict=True):
            self._writes.setdefault(tensor, count)
        is_blank = bool(tensors) and all(each.is_meta for each in module.parameters())
        if of_model is not None and is_blank and type(module).__module__.startswith("torch.nn."):
            with torch.no_grad():
                (_initializer(module, None) or (lambda: None))()
            for tensor, count in zip(tensors, before, strict=True):
                self._skipped[tensor] += edit_count(tensor) - count

    def _replace(self, old: Tensor) -> Tensor:
        if isinstance(old, nn.Parameter) and (reader := undefer(old)):
            new = nn.Parameter(
                nan_like(old.shape, old.dtype, torch.device("cpu")), old.requires_grad
            )
            defer(new, reader)
            self._deferred.add(old)
            return new
        blank = torch.full(old.shape, torch.nan if old.is_floating_point() else 0, dtype=old.dtype)
        if not isinstance(old, nn.Parameter):
            return blank
        new = nn.Parameter(blank, old.requires_grad)
        self._partitioner.add(new)
        return new


def _has_nan(tensor: Tensor) -> bool:
    return bool(tensor.isnan().any())


def _initializer(
    module: nn.Module, of_model: _ModelInitializer | None
) -> Callable[[], None] | None:
    if of_model is not None:
        return partial(of_model, module)
    return next(filter(None, (getattr(module, name, None) for name in INITIALIZERS)), None)


def _for_each_module(module: nn.Module) -> _ModelInitializer | None:
    """transformers' `_init_weights` is called for each module. Others' is for their own alone."""
    method = getattr(module, "_init_weights", None)
    return method if callable(method) and inspect.signature(method).parameters else None
