"""Taking the place of one module's `forward`, which leaves its class, names and hooks alone.

Hooks wouldn't do: they can't repeat or split a call, and peft calls `forward` directly.
"""

import inspect
import logging
import operator
from functools import cache, cached_property, update_wrapper
from typing import Any

from torch import nn


class ForwardWrapper:
    """Making one installs it. A copy or a pickle of the module has the original `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.forward = module, module.forward
        self._was_on_instance = "forward" in vars(module)
        # transformers reads the signature, to learn which arguments the model takes.
        update_wrapper(self, self.forward, updated=())
        vars(module)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def remove(self) -> None:
        if vars(self.module).get("forward") is not self:  # It has been replaced, or wrapped.
            return
        if self._was_on_instance:
            vars(self.module)["forward"] = self.forward
        else:
            del vars(self.module)["forward"]

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a call gives for it, by name or by position, or else None."""
        return kwargs.get(name, dict(zip(self.argument_names, args, strict=False)).get(name))

    @cached_property
    def argument_names(self) -> list[str]:
        return list(inspect.signature(self.forward).parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.forward,), 0)


def remove_wrappers(model: nn.Module) -> None:
    for module in model.modules():
        while isinstance(wrapper := vars(module).get("forward"), ForwardWrapper):
            wrapper.remove()


@cache
def warn_once(message: str) -> None:
    logging.getLogger("mylib").warning(message)
