"""Stand-ins for training that speak the engine's events, and start without importing torch."""

import itertools
import os
import time

import psutil

from mylib import events


def rank():
    return int(os.environ.get("RANK", "0"))


def begin(config=None, total_steps=None):
    size = int(os.environ.get("WORLD_SIZE", "1"))
    events.emit(events.Started(rank(), size, config or {}, 10, "cpu", "none", "torch", total_steps))


def step(number):
    metrics = {"train/loss": 1 / number, "memory/peak_bytes": 1000.0 + rank()}
    events.emit(events.Stepped(rank(), number, metrics))


def count_to(steps, config=None):
    begin(config, steps)
    for number in range(1, steps + 1):
        step(number)
    return steps


def until_stopped(config=None):
    begin(config)
    for number in itertools.count(1):
        time.sleep(0.01)
        step(number)
        asked = events.take_requests()
        if asked:
            events.emit(events.Saved(rank(), number, f"saves/{number}"))
        if events.Request.STOP in asked:
            events.has_stopped = True
            raise events.Stopped


def eventually(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
