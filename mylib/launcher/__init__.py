"""Starts a function or a script on several ranks, and watches it.

The caller holds a `Run`. For each `Attempt`, a backend starts supervisor processes, and each of
those starts a worker process for each of its ranks. Supervisors and workers connect back to the
run's `Hub`, and exchange the messages that `wire.py` defines.
"""

from mylib.launcher.foreground import choose_display, launch, wait_in_foreground
from mylib.launcher.run import Run
from mylib.launcher.starting import background_notices, count_ranks, start

__all__ = [
    "Run",
    "background_notices",
    "choose_display",
    "count_ranks",
    "launch",
    "start",
    "wait_in_foreground",
]
