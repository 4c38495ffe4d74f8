"""Installs the device when torch is imported, so that other processes start as fast as ever."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder


def await_torch():
    assert "torch" not in sys.modules, "torch looks for CUDA only once, as it is imported"
    sys.meta_path.insert(0, _TorchFinder())


class _TorchFinder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            run = spec.loader.exec_module

            def exec_module(module):
                import_module("tests.simulated_gpu.native")
                run(module)
                import_module("tests.simulated_gpu.runtime").install()
                import_module("tests.simulated_gpu.collectives").install()

            spec.loader.exec_module = exec_module
        return spec
