"""Keeps the garbage collector away from imports, in the processes that tests start.

Such a process spends up to half of its life walking torch's and transformers' objects, as they are
imported and again as it exits. This freezes them, until an engine exists: from then on, what is
collected is part of what the tests check. `make quick-imports` has `.venv` import this file.
"""

import gc
import os
import sys
from importlib._bootstrap import _module_locks as imports_under_way

is_on = "MYLIB_TEST_QUICK_IMPORTS" in os.environ


def _freeze(phase, _counts):
    global is_on
    if is_on and phase == "start" and imports_under_way:
        registry = sys.modules.get("mylib.zero.registry")
        if is_on := not getattr(registry, "live_states", list)():
            gc.freeze()


if is_on:
    gc.callbacks.append(_freeze)
