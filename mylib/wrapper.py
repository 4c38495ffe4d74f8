"""The base of the training and the inference engine."""

from typing import Any

from torch import nn


class Wrapper(nn.Module):
    """A module that stands in for `self.module`. Any attribute that it lacks is that one's."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)
