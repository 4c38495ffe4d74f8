"""How long this rank has waited for the others. The rank that waits least is the slowest.

A GPU's host runs ahead, and never waits for NCCL. There the wait is the time for which the compute
stream stands still, which lies between two CUDA events. They are read after the step's own wait for
the device, so they add none.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

# An evaluation may make any number of collectives with no step to read their events.
_MOST_EVENT_PAIRS = 4096

T = TypeVar("T")

_seconds = 0.0
_event_pairs: list[tuple[Any, Any, Any]] = []  # Each with its stream.


def on_host(wait: Callable[[], T]) -> T:
    global _seconds
    began = time.perf_counter()
    result = wait()
    _seconds += time.perf_counter() - began
    return result


def on_device(device: torch.device, wait: Callable[[], None]) -> None:
    """For the wait for a collective of the device's tensors."""
    if device.type == "cpu":
        return on_host(wait)
    if len(_event_pairs) == _MOST_EVENT_PAIRS:
        return wait()
    stream = torch.cuda.current_stream(device)
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    began.record(stream)
    wait()
    ended.record(stream)
    _event_pairs.append((stream, began, ended))
    return None


def seconds_so_far(device: torch.device) -> float:
    """Since the process began. Call it only after a wait for the device's current stream."""
    global _seconds
    if _event_pairs:
        # A wait on any other stream holds up no compute, and may not have ended.
        compute = torch.cuda.current_stream(device)
        stalls = (began.elapsed_time(ended) for on, began, ended in _event_pairs if on == compute)
        _seconds += sum(stalls) / 1000
        _event_pairs.clear()
    return _seconds
