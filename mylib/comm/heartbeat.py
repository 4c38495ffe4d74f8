"""Finds out that a machine of the job has been lost, and tells every rank which one it was.

A machine that vanishes closes no socket, so gloo and NCCL would wait for it until their time-outs.
The first rank of each machine, its leader, therefore serves a small TCPStore. That is a thread of
C++, which answers while the rank computes or holds the interpreter's lock, and falls silent only
with its process.

Each leader asks the next machine's store, in a ring, and reports a loss to machine 0's. The first
report is the verdict. The leaders read it there, and each machine's other ranks read it from their
leader. So a rank asks at most two stores, however many there are.
"""

import ctypes
import functools
import json
import logging
import math
import os
import secrets
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from mylib.comm.board import Board
from mylib.comm.machines import Machines
from mylib.comm.network import own_address, serve_store
from mylib.comm.order import name_ranks
from mylib.errors import ConfigError

_TIMEOUT_VARIABLE = "MYLIB_MACHINE_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 30.0
_CONNECT_SECONDS = 10.0
_TICK_SECONDS = 0.25
# A verdict takes a tick to reach machine 0, one to reach the leaders, and one to reach their ranks.
_TICKS_TO_HEAR = 8
_TICKS_TO_PASS_ON = 3
# Long enough for a host that is training to reach its next wait, and raise the loss as an error.
_TICKS_TO_END_PROCESS = 40

_log = logging.getLogger("mylib")


@dataclass(frozen=True)
class Verdict:
    """Why the job's ranks have parted. With no `loss`, one has ended or failed by itself."""

    loss: str | None = None
    is_silent: bool = False  # The lost machine's sockets are open, so any call to it would block.


class Heartbeat:
    """On several machines, it owns up to three threads from `start` until there is a verdict."""

    def __init__(self, machines: Machines) -> None:
        self.verdict = Verdict()
        self._machines = machines
        self._hosts = [socket.gethostname()] * machines.count
        self._own_board: Board | None = None  # Only a leader has one.
        self._lines: dict[int, _Line] = {}  # By machine.
        self._source = 0  # The machine whose store this rank reads the verdict from.
        self._settling = threading.Lock()
        self._settled = threading.Event()
        self._settled_at = 0.0
        self._host_knows = threading.Event()

    def start(self, exchange: Callable[[str, bytes], list[bytes]]) -> None:
        """A collective of all the world's ranks."""
        machines, rank, timeout = self._machines, dist.get_rank(), _timeout_seconds()
        if machines.count == 1:
            return
        own = machines.number_of(rank)
        is_leader = machines.ranks[own][0] == rank
        name, address, problem = secrets.token_hex(8), None, ""
        if is_leader and timeout:
            try:
                store, address = _own_store(own_address())
                self._own_board = Board(name, store)
            except (OSError, RuntimeError) as error:
                problem = f"rank {rank} can't listen ({error})"
        ours = json.dumps([socket.gethostname(), name, address]).encode() if is_leader else b""
        answers = exchange("the machines' addresses", ours)
        self._hosts, names, addresses = map(
            list, zip(*(json.loads(answers[ranks[0]]) for ranks in machines.ranks), strict=True)
        )
        self._source = 0 if is_leader else own
        asked = {0, (own + 1) % machines.count} if is_leader else {own}
        try:
            lines = {n: _Line(names[n], *addresses[n]) for n in asked if all(addresses)}
        except (OSError, RuntimeError) as error:
            lines, problem = {}, f"rank {rank} can't connect ({error})"
        if problem := max(exchange("the start of the heartbeat", problem.encode())).decode():
            if rank == 0:
                _log.warning("A machine that stops answering won't be noticed, as %s.", problem)
        elif lines:
            self._lines = lines
            for number in lines:
                _start_thread(functools.partial(self._keep_asking, number))
            _start_thread(functools.partial(self._count_silence, timeout))

    def name_machine(self, number: int) -> str:
        return f"machine {number} ({self._hosts[number]})"

    def await_verdict(self) -> Verdict:
        """For a rank whose collective has failed, which may be before it has heard why."""
        self._host_knows.set()
        if self._lines and not self._settled.wait(_TICKS_TO_HEAR * _TICK_SECONDS):
            self._take_leave()
        if self._own_board is not None:
            self._let_others_read()
        return self.verdict

    def stop(self) -> None:
        self._host_knows.set()
        self._take_leave()
        if dist.is_initialized() and dist.get_rank() == 0:
            self._let_others_read()

    def _take_leave(self) -> None:
        """Or the others would take this machine for lost once its processes have ended."""
        if self._lines and self._own_board is not None:
            self._lines[0].report = self._lines[0].report or Verdict()
            self._settled.wait(_TICKS_TO_PASS_ON * _TICK_SECONDS)
        self._settle(Verdict())

    def _let_others_read(self) -> None:
        """The verdict goes with this process, and the end of that would look like another loss."""
        if self._lines:
            readable_until = self._settled_at + _TICKS_TO_PASS_ON * _TICK_SECONDS
            time.sleep(max(0.0, readable_until - time.monotonic()))

    def _keep_asking(self, number: int) -> None:
        line = self._lines[number]
        with suppress(RuntimeError):
            while line.stays_open(_TICK_SECONDS) and not self._settled.is_set():
                if (verdict := line.ask()) and number == self._source:
                    self._settle(verdict)
        line.close()
        # A leader that dies alone is one failed rank, not its own machine's loss.
        is_own = self._own_board is None
        self._report(number, Verdict() if is_own else self._loss(number, "its processes are gone"))

    def _count_silence(self, timeout: float) -> None:
        """In ticks and not by the clock, so that a job that is suspended as a whole can go on."""
        while not self._settled.wait(_TICK_SECONDS):
            for number, line in self._lines.items():
                line.silent_ticks += 1
                if line.silent_ticks * _TICK_SECONDS >= timeout:
                    how = f"it hasn't answered for {timeout:g} s ({_TIMEOUT_VARIABLE})"
                    self._report(number, self._loss(number, how, is_silent=True))
        is_doomed = self.verdict.is_silent
        if is_doomed and not self._host_knows.wait(_TICKS_TO_END_PROCESS * _TICK_SECONDS):
            end_process(
                f"{self.verdict.loss} Rank {dist.get_rank()} is in a call that can't be "
                "interrupted, so the process ends here."
            )

    def _loss(self, number: int, how: str, *, is_silent: bool = False) -> Verdict:
        ranks = name_ranks(self._machines.ranks[number])
        return Verdict(f"Lost {self.name_machine(number)}, with {ranks}: {how}.", is_silent)

    def _report(self, number: int, verdict: Verdict) -> None:
        if number == self._source:
            self._settle(verdict)
        else:
            self._lines[self._source].report = verdict

    def _settle(self, verdict: Verdict) -> None:
        with self._settling:
            if not self._settled.is_set():
                self.verdict, self._settled_at = verdict, time.monotonic()
                if self._own_board is not None:
                    self._own_board.post_if_first("verdict", json.dumps(asdict(verdict)))
                self._settled.set()


class _Line:
    """A connection to one machine's store, for one thread."""

    def __init__(self, name: str, host: str, port: int) -> None:
        self.silent_ticks = 0
        self.report: Verdict | None = None  # To be posted with the next question.
        # This idle socket shows the store's end. torch's client would print a stack trace for it.
        self._idle = socket.create_connection((host, port), _CONNECT_SECONDS)
        self._poller = select.poll()
        self._poller.register(self._idle, select.POLLIN)
        # The client's own time-out must never come first, as it would pass for a closed socket.
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=_CONNECT_SECONDS))
        store.set_timeout(timedelta(days=1))
        self._board = Board(name, store)

    def stays_open(self, seconds: float) -> bool:
        return not self._poller.poll(seconds * 1000)

    def ask(self) -> Verdict | None:
        if self.report is not None:
            self._board.post_if_first("verdict", json.dumps(asdict(self.report)))
        text = self._board.read("verdict")
        self.silent_ticks = 0
        return None if text is None else Verdict(**json.loads(text))

    def close(self) -> None:
        self._idle.close()


def end_process(message: str) -> NoReturn:
    """From a thread, when the main one can't be made to raise."""
    print(f"mylib: {message}", file=sys.stderr, flush=True)
    os._exit(1)


@functools.cache
def _own_store(host: str) -> tuple[dist.Store, tuple[str, int]]:
    store = serve_store(host, 0, None, timedelta(seconds=_CONNECT_SECONDS))
    # It lasts as long as the process. A forked child lacks its thread, and would hang in ending it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))
    return store, (host, store.port)


def _start_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="mylib-heartbeat", daemon=True).start()


def _timeout_seconds() -> float:
    given = os.environ.get(_TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_SECONDS
    with suppress(ValueError):
        if (seconds := float(given)) == 0 or 1 <= seconds < math.inf:
            return seconds
    raise ConfigError(
        f"{_TIMEOUT_VARIABLE} is {given!r}. Set it to the seconds after which a silent machine "
        "counts as lost, at least 1, or to 0 to turn that check off."
    )
