"""How mylib starts its own helper processes, and how many cores there are for them."""

import os
import sys
from contextlib import suppress
from pathlib import Path

# `-m` would put the working folder first on the path, where a user's `queue.py` or `mlflow.py`
# hides the real one. This mylib's folder goes last, for one that was imported but not installed.
_RUN_MAIN = (
    "import sys; sys.path[:] = [*filter(None, sys.path), {home!r}]; "
    "from {module} import main; main(*sys.argv[1:])"
)


def python_command(module: str) -> list[str]:
    """The command that calls `module.main` in a new interpreter, with any words added to it."""
    home = str(Path(__file__).parent.parent)
    return [sys.executable, "-c", _RUN_MAIN.format(home=home, module=module)]


def usable_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # With no quota, the first word is "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores


def restart_count() -> int:
    """How often the Spark backend, or this machine's torchrun, has restarted the job."""
    names = ("MYLIB_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    return max(int(os.environ.get(name) or 0) for name in names)
