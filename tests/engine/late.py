"""A transport, a copier and a disk that fill their outputs with NaN and finish as late as is legal.

A GPU reads a collective's or a copy's input, and writes its output, at any time up to the wait.
Code that touches either too soon is wrong there and right by luck on a CPU, but wrong with these.
"""

import contextlib
import sys
from pathlib import Path

import pytest
import torch

import mylib.zero
from mylib.comm import current_topology
from mylib.ops.swap import SwapFile
from mylib.zero.params.weights import Weights
from mylib.zero.plan import settings
from mylib.zero.storage import copier, tiles

ZERO = Path(mylib.zero.__file__).parent


@contextlib.contextmanager
def small_tiles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "TILE_NUMEL", 2048)
        yield


def waiting_site():
    """The two innermost lines of mylib.zero on the stack, as (file, line) pairs."""
    frame, site = sys._getframe(), []
    while frame and len(site) < 2:
        if (path := Path(frame.f_code.co_filename)).is_relative_to(ZERO):
            site.append((str(path.relative_to(ZERO)), frame.f_lineno))
        frame = frame.f_back
    return tuple(site)


class Lateness:
    """Records the sites that wait. The one in `removed` doesn't, and its work ends later still."""

    def __init__(self, removed=None):
        self.sites, self.removed, self.overdue = set(), removed, []

    def work(self, action):
        return LateWork(self, action)

    def catch_up(self):
        while self.overdue:
            self.overdue.pop(0)()


class LateWork:
    def __init__(self, lateness, action):
        self.lateness, self.action = lateness, action

    def wait(self):
        site = waiting_site()
        self.lateness.sites.add(site)
        if site == self.lateness.removed:
            self.lateness.overdue.append(self.action)
        else:
            self.action()


def spoil(tensor):
    """All ones are NaN in every float, and in a block's scale."""
    tensor.view(torch.uint8).fill_(0xFF)


def require_memory(*tensors):
    assert all(each.untyped_storage().size() for each in tensors), "used after it was freed"


class LateTransport:
    name = "late"
    sums_in_transit = False

    def __init__(self, real, lateness):
        self.real, self.lateness = real, lateness
        self.allocate, self.exchange = real.allocate, real.exchange

    def start_all_gather(self, whole, shard):
        for part in whole.chunk(torch.distributed.get_world_size()):
            if part.data_ptr() != shard.data_ptr():
                spoil(part)

        def gather():
            require_memory(whole, shard)
            self.real.start_all_gather(whole, shard).wait()

        return self.lateness.work(gather)

    def start_reduce_scatter(self, whole, consume):
        return self.lateness.work(lambda: self.real.start_reduce_scatter(whole, consume).wait())

    def start_all_to_all(self, received, sent, counts):
        received.fill_(torch.nan)
        return self.lateness.work(lambda: self.real.start_all_to_all(received, sent, counts).wait())


class LateCopier:
    def __init__(self, lateness):
        self.lateness = lateness

    def pinned(self, shapes):
        return [torch.zeros(numel, dtype=dtype) for numel, dtype in shapes]

    def after_uploads(self):
        return contextlib.nullcontext()

    def start_download(self, target, source, host_waits):
        def copy():
            require_memory(target, source)
            target.copy_(source)

        spoil(target)
        return self.lateness.work(copy)

    start_upload = start_download


def reading_late(lateness, start_read=SwapFile.start_read):
    def start(file, target, offset):
        def read():
            require_memory(target)
            start_read(file, target, offset).wait()

        spoil(target)
        return lateness.work(read)

    return start


@contextlib.contextmanager
def running_late(removed=None, *, as_a_gpu=True):
    lateness, group = Lateness(removed), current_topology().world
    with pytest.MonkeyPatch.context() as patch, small_tiles():
        patch.setattr(settings, "_CPU_BUCKET_NUMEL", 2048)  # So that a bucket goes in pieces.
        patch.setattr(group, "transport", LateTransport(group.transport, lateness))
        patch.setattr(SwapFile, "start_read", reading_late(lateness))
        if as_a_gpu:
            patch.setattr(copier, "copier_for", lambda device: LateCopier(lateness))
        if removed:  # It would stop the ranks at the damage, which must show in the weights.
            patch.setattr(Weights, "take_edits", lambda self, edited: [])
        yield lateness
