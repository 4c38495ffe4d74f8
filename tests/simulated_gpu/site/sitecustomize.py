"""Python runs this as it starts, in each process that has the simulated GPU's variables."""

import sys
from importlib import import_module
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))
startup = import_module("tests.simulated_gpu.startup")
del sys.path[0]
startup.await_torch()
