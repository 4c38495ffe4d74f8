"""Finds the ranks that the others wait for at nearly every step.

All ranks take equally long over a step, so a slow one shows only by waiting less than the rest.
Each rank's total wait rides on the step's exchange.
"""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mylib import events
from mylib.comm import Group
from mylib.comm.order import name_ranks

# A rank is late in a step if the median rank waited longer than it by both of these.
_LATE_SHARE_OF_STEP = 0.15
_LATE_SECONDS = 0.005
# The ranks are judged over a window that has both of these, so that a hiccup can't fill it.
_WINDOW_STEPS = 16
_WINDOW_SECONDS = 2.0
# The share of a window's steps in which a rank is late. The gap keeps a name from flickering.
_SHARE_TO_NAME = 0.9
_SHARE_TO_CLEAR = 0.5
_MOST_MACHINES_NAMED = 4

_log = logging.getLogger("mylib")


class Stragglers:
    """Rank 0 gives it each step's timings. It logs and emits an event when the answer changes."""

    def __init__(self, world: Group) -> None:
        self._world = world
        self._waited: NDArray[np.float64] | None = None
        self._is_named = np.zeros(world.size, dtype=bool)
        self._open_window()

    def observe(self, waited: Sequence[float], step_seconds: float) -> None:
        """`waited` has the seconds that each rank has waited since it began."""
        before, self._waited = self._waited, np.array(waited)
        if before is None:
            return
        in_step = self._waited - before
        # The upper median, so that one slow machine of two stands out.
        middle = len(in_step) // 2
        lateness = np.partition(in_step, middle)[middle] - in_step
        self._late_steps += lateness > max(_LATE_SHARE_OF_STEP * step_seconds, _LATE_SECONDS)
        self._lateness += lateness
        self._steps += 1
        self._seconds += step_seconds
        if self._steps >= _WINDOW_STEPS and self._seconds >= _WINDOW_SECONDS:
            self._judge()
            self._open_window()

    def _open_window(self) -> None:
        self._steps, self._seconds = 0, 0.0
        self._late_steps = np.zeros(self._world.size, dtype=np.int64)
        self._lateness = np.zeros(self._world.size)

    def _judge(self) -> None:
        needed = np.where(self._is_named, _SHARE_TO_CLEAR, _SHARE_TO_NAME)
        is_slow = self._late_steps >= needed * self._steps
        if np.array_equal(is_slow, self._is_named):
            return
        self._is_named = is_slow
        slow = np.flatnonzero(is_slow).tolist()
        message = self._describe(slow) if slow else "No rank holds the others up any more."
        _log.warning("%s", message)
        events.emit(events.Straggling(self._world.rank, tuple(slow), message))

    def _describe(self, slow: list[int]) -> str:
        by_machine: dict[int, list[int]] = {}
        for rank in slow:
            by_machine.setdefault(self._world.machines.number_of(rank), []).append(rank)
        places = [
            f"{name_ranks(ranks)} on {self._world.heartbeat.name_machine(number)}"
            for number, ranks in list(by_machine.items())[:_MOST_MACHINES_NAMED]
        ]
        if more := len(by_machine) - len(places):
            places.append(f"ranks on {more} more")
        wait, step = self._lateness[slow].max() / self._steps, self._seconds / self._steps
        return (
            f"Slow at nearly every step: {' and '.join(places)}. The other ranks wait "
            f"{wait * 1000:,.0f} ms of each step's {step * 1000:,.0f} ms. Check the device, the "
            "data loading and the other processes there."
        )
