"""What a computation needs to give the same result when it is repeated later."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from mylib.torch_versions import autocast_dtype

_Result = TypeVar("_Result")


class Autocast:
    """The state of autocast at the moment that this is made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.dtype = autocast_dtype(device)

    def restored(self) -> AbstractContextManager[Any]:
        # A weight's cast that is cached under `no_grad` would cut a later use off from the graph.
        enabled = self.dtype is not None
        return torch.autocast(self._device.type, self.dtype, enabled, cache_enabled=False)


class RandomState:
    """The state of torch's generators at the moment that this is made."""

    def __init__(self, device: torch.device) -> None:
        self._host = torch.get_rng_state()
        self._gpus = {device: torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}

    @contextmanager
    def restored(self) -> Iterator[None]:
        """What is drawn in here doesn't move the generators on."""
        with torch.random.fork_rng(list(self._gpus)):
            torch.set_rng_state(self._host)
            for device, state in self._gpus.items():
                torch.cuda.set_rng_state(state, device)
            yield


@contextmanager
def grad_mode(is_enabled: bool) -> Iterator[None]:
    """Leaving `inference_mode` turns gradients on. `enable_grad` inside it records no graph."""
    with torch.inference_mode(False) if is_enabled else torch.no_grad():
        yield


def in_present_modes(module: nn.Module, function: Callable[..., _Result]) -> Callable[..., _Result]:
    """A script may call `train()` or `eval()` between a forward pass and its backward pass."""
    modes = {each: each.training for each in module.modules()}

    def run(*args: Any, **kwargs: Any) -> _Result:
        with flipping_modes([each for each, mode in modes.items() if each.training != mode]):
            return function(*args, **kwargs)

    return run


@contextmanager
def flipping_modes(modules: list[nn.Module]) -> Iterator[None]:
    """Not with `train()`, which reaches the modules inside and may do more than set the flag."""
    for module in modules:
        module.training = not module.training
    try:
        yield
    finally:
        for module in modules:
            module.training = not module.training
