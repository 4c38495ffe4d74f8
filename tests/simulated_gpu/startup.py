"""Installs the device when torch is imported, so that other processes start as fast as ever."""

import os
import sys
import sysconfig
from importlib import import_module
from importlib.machinery import PathFinder
from types import ModuleType


def await_torch():
    assert "torch" not in sys.modules, "torch looks for CUDA only once, as it is imported"
    sys.meta_path.insert(0, _TorchFinder())
    # Without its CUDA kernels, bitsandbytes falls back on torch's operators.
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("ops")
    # The mirror of torch passes for the environment's own, and bootstrap's record goes beside it.
    site = f"{os.environ['SIMULATED_GPU_BUILD']}/lib/python/site-packages"
    if site not in sys.path:
        sys.path.insert(0, site)
    get_path = sysconfig.get_path
    sysconfig.get_path = lambda name, *a, **k: (
        site if name == "platlib" else get_path(name, *a, **k)
    )


class _TorchFinder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            run = spec.loader.exec_module

            def exec_module(module):
                import_module("tests.simulated_gpu.native")
                # It would warn that a CUDA build has no triton.
                import_module("logging").getLogger("torch.utils.flop_counter").disabled = True
                run(module)
                import_module("tests.simulated_gpu.runtime").install()
                import_module("tests.simulated_gpu.collectives").install()

            spec.loader.exec_module = exec_module
        return spec
