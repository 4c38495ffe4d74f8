"""The fork server imports this, so that each rank starts with what takes seconds to import."""

import gc
import os
import sys
from importlib import import_module

gc.disable()  # Imports make many objects and little garbage.
if "MYLIB_REPLACE_DEEPSPEED" in os.environ:
    import_module("mylib")
else:
    sys.modules["deepspeed"] = None  # It may be installed for the benchmarks, and must stay unused.
try:
    for name in os.environ.pop("MYLIB_TEST_PRELOAD", "").split():
        import_module(name)
    import_module("mylib").initialize  # noqa: B018  # Loads the engine.
finally:
    sys.modules.pop("deepspeed", None)
    import_module("tests.ranks").end_imports()  # Or a rank's collections would copy all of it.

assert not sys.modules["torch"].cuda.is_initialized(), "forked ranks couldn't use CUDA"
