"""DeepSpeed's op builders, for the ops that run on torch's and transformers' own kernels.

There is nothing to build, so `DS_BUILD_*` variables may have any value. `is_compatible` agrees
with `mylib report`, and `load` gives the module that implements the op.
"""

import logging
from importlib import import_module, metadata
from types import ModuleType
from typing import ClassVar

from mylib.compat.op_names import BUILDERS, WITH_FALLBACK
from mylib.environment.reporting.torch_ops import TORCH_OPS
from mylib.errors import BuildError

_log = logging.getLogger("mylib")


class TorchOpBuilder:
    NAME: ClassVar[str]
    BUILD_VAR: ClassVar[str]
    _module: ClassVar[str]

    def __init_subclass__(cls, module: str | None = None) -> None:
        if module is not None:  # A script's own subclass keeps its parent's op.
            cls.NAME, cls._module = BUILDERS[cls.__name__], module
            cls.BUILD_VAR = f"DS_BUILD_{cls.NAME.upper()}"

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME

    def is_compatible(self, verbose: bool = False) -> bool:
        unmet = _unmet_needs(self.NAME)
        if unmet and verbose:
            _log.warning("The op %s %s.", self.NAME, unmet)
        return unmet is None

    def load(self, verbose: bool = False) -> ModuleType:
        if unmet := _unmet_needs(self.NAME):
            raise BuildError(f"The op {self.NAME} {unmet}. Install that to use it.")
        return import_module(self._module)

    jit_load = load


class TransformerBuilder(TorchOpBuilder, module="mylib.layers.transformer"): ...


class StochasticTransformerBuilder(TorchOpBuilder, module="mylib.layers.transformer"): ...


class SparseAttnBuilder(TorchOpBuilder, module="mylib.layers.sparse_attention"): ...


class EvoformerAttnBuilder(TorchOpBuilder, module="mylib.layers.evoformer"): ...


class RandomLTDBuilder(TorchOpBuilder, module="mylib.layers.token_sampling"): ...


class SpatialInferenceBuilder(TorchOpBuilder, module="mylib.layers.spatial"): ...


class InferenceBuilder(TorchOpBuilder, module="mylib.inference"): ...


class InferenceCoreBuilder(TorchOpBuilder, module="mylib.inference"): ...


class RaggedUtilsBuilder(TorchOpBuilder, module="mylib.inference"): ...


class RaggedOpsBuilder(TorchOpBuilder, module="mylib.inference"): ...


class InferenceCutlassBuilder(TorchOpBuilder, module="mylib.inference"): ...


def _unmet_needs(name: str) -> str | None:
    op = TORCH_OPS[name]
    return op.unmet_needs({package: _installed_version(package) for package in op.needs})


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


# Scripts look up a builder's `NAME` in this.
__compatible_ops__ = {
    name: _unmet_needs(name) is None if name in TORCH_OPS else builder in WITH_FALLBACK
    for builder, name in BUILDERS.items()
}
