"""The engine as transformers and accelerate use it."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from mylib.compat.engine import DeepSpeedEngine
from mylib.config import Config
from mylib.events import Request
from mylib.hf import precision
from mylib.hf.whole import serve_whole


class HfEngine(DeepSpeedEngine):
    def __init__(self, model: nn.Module, config: Config, optimizer: Optimizer | None) -> None:
        super().__init__(model, config, optimizer)
        self.postponed: Request | None = None
        """Unless it is None, requests to save or stop gather here for the Trainer to obey."""
        specs = zip(self.state.parameters, self.state.specs, strict=True)
        self.trained_parameters = {id(each) for each, spec in specs if spec.group is not None}
        if self.zero_optimization_partition_weights():
            serve_whole(model)
        self._casts: list[RemovableHandle] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        dtype = self.state.settings.dtype
        if dtype is None or not precision.has_wide_floats((args, kwargs), dtype):
            return super().forward(*args, **kwargs)
        self.cast_at_layers()
        with torch.autocast(self.device.type, dtype):
            return super().forward(*args, **kwargs)

    def cast_at_layers(self) -> None:
        self._casts = self._casts or precision.cast_at_layers(self.module)

    def destroy(self) -> None:
        while self._casts:
            self._casts.pop().remove()
        super().destroy()

    def to(self, *args: Any, **kwargs: Any) -> "HfEngine":
        """Trainer casts and moves a model before evaluating it, which the config has done."""
        return self

    def _obey(self, requests: Request) -> None:
        if self.postponed is None:
            super()._obey(requests)
        else:
            self.postponed |= requests
