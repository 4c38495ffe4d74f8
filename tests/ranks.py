"""Real ranks for tests: pools of worker processes that are reused until something fails."""

import gc
import io
import multiprocessing
import os
import socket
import sys
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import pytest

from tests import devices

# An idle rank's threads take a fiftieth of a core, so after this long a new one costs less.
_IDLE_SECONDS = 20

_context = multiprocessing.get_context("forkserver")


class RankFailure(Exception):
    pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def pretend_machines(*sizes):
    """Call on every rank of a pool, to put so many on each machine for the rest of the test."""
    machines = [number for number, size in enumerate(sizes) for _ in range(size)]
    os.environ["MYLIB_MACHINE"] = f"{machines[int(os.environ['RANK'])]} of {sizes}"


def end_imports():
    """Freezes what has been imported. All that comes later is collected as in any program."""
    if hook := sys.modules.get("quick_imports"):
        hook.is_on = False
    gc.freeze()
    gc.enable()


def _start_fork_server(modules):
    _context.set_forkserver_preload(["tests.preloaded"])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(__file__).parents[1])  # The server isn't told this process's sys.path.
        patch.setenv("MYLIB_TEST_PRELOAD", " ".join(["torch._dynamo", __name__, *modules]))
        forkserver.ensure_running()


def _dumps_from_host(value):
    """A rank's tensors come back on the CPU, whichever GPU they were on."""
    import torch

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item):
            if isinstance(item, torch.Tensor) and item.is_cuda:
                return item.detach().cpu().__reduce_ex__(self.proto)
            return super().reducer_override(item)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _serve(pipe, variables):
    import torch

    torch.set_num_threads(1)
    # After a fork torch remakes a thread pool with no lock, which the GPUs' threads would race for.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            fn, args, kwargs, environment = cloudpickle.loads(message)
            os.environ.clear()
            os.environ.update(environment | variables)
            reply = _dumps_from_host((True, fn(*args, **kwargs)))
        except BaseException:
            reply = cloudpickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)
        fn = args = kwargs = None
        _collect_engines()


def _collect_engines():
    """Until it is collected, a test's engine follows every later test's backward passes."""
    from mylib.zero import registry

    gc.collect()
    if not registry.live_states():
        gc.freeze()  # What the test has imported, so that the next collection is quick.


class _Pool:
    def __init__(self, size):
        self.pipes, self.processes, self.last_used = [], [], time.monotonic()
        shared = {
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            **devices.variables_for(size),
        }
        for rank in range(size):
            ours, theirs = _context.Pipe()
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = _context.Process(target=_serve, args=(theirs, variables))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, message, timeout):
        for pipe in self.pipes:
            pipe.send_bytes(message)
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, timeout)
            if not ready:
                raise RankFailure(f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang")
            for pipe in ready:
                try:
                    succeeded, value = cloudpickle.loads(pipe.recv_bytes())
                except EOFError:
                    succeeded, value = False, "the process died"
                if not succeeded:
                    raise RankFailure(f"rank {self.pipes.index(pipe)}: {value}")
                results[pipe] = value
        self.last_used = time.monotonic()
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


class Ranks:
    """`ranks(2, fn, *args)` calls `fn` on two ranks and returns both results, in rank order.

    The ranks see the test's environment variables. With `fresh=True` they are new processes that
    end with the call, for tests that leave them unfit for reuse. All are forked from one server,
    which has imported torch, the engine and the modules in `preload`.
    """

    def __init__(self, preload=()):
        _start_fork_server(preload)
        self._pools = {}

    def __call__(self, size, fn, *args, fresh=False, timeout=200, **kwargs):
        message = cloudpickle.dumps((fn, args, kwargs, dict(os.environ)))
        pool = (None if fresh else self._pools.pop(size, None)) or _Pool(size)
        try:
            results = pool.run(message, timeout)
        except BaseException:
            pool.close()
            raise
        if fresh:
            pool.close()
        else:
            self._pools[size] = pool
        return results

    def close(self, idle_for=0):
        for size, pool in list(self._pools.items()):
            if time.monotonic() - pool.last_used >= idle_for:
                self._pools.pop(size).close()

    def close_idle(self):
        self.close(_IDLE_SECONDS)
