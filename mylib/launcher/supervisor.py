"""The process that owns one machine's workers, and ends them when the run goes away."""

import codecs
import io
import os
import select
import selectors
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress

from mylib.launcher import wire
from mylib.processes import python_command

STACK_SIGNAL = signal.SIGUSR2
_POLL_SECONDS = 0.1
# Output goes in batches, as a message for each line would keep a notebook's kernel busy.
_OUTPUT_SECONDS = 0.05
_OUTPUT_CHARACTERS = 1 << 20
_STACK_SECONDS = 0.3
_DRAIN_SECONDS = 2.0
# A shell that kills a worker's process group when its input closes, as it does if the supervisor
# dies. It ignores SIGTERM, which Slurm sends to every process of a job.
_GUARD = 'trap "" TERM; read -r _; kill -s KILL -- "-$0"'


class Worker:
    """A rank's process, with its output pipe, its stack dumps and its guard process.

    It starts on construction, and `kill` must be called even after it has exited. It leads a
    process group, so that its data loaders end with it and the terminal's Interrupt misses it.
    """

    def __init__(self, rank: int, local_rank: int, capture: bool) -> None:
        self.rank = rank
        self.unsent = io.StringIO()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self._stacks_read = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        descriptor = self._stacks.fileno()
        self.process = subprocess.Popen(
            [*python_command("mylib.launcher.worker"), str(descriptor)],
            env={**os.environ, "RANK": str(rank), "LOCAL_RANK": str(local_rank)},
            stdout=subprocess.PIPE if capture else None,
            stderr=subprocess.STDOUT if capture else None,
            pass_fds=[descriptor],
            start_new_session=True,
        )
        # If the supervisor is killed, a worker that is suspended or stuck can't end itself.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self.process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        if self.process.stdout:
            os.set_blocking(self.process.stdout.fileno(), False)

    def read_output(self) -> str | None:
        """What has been written since the last call, or None if nothing more can be."""
        if self.process.stdout is None:
            return None
        try:
            data = os.read(self.process.stdout.fileno(), 1 << 20)
        except BlockingIOError:
            return ""
        return self._decoder.decode(data) if data else None

    def read_stacks(self) -> str:
        data = os.pread(self._stacks.fileno(), 1 << 20, self._stacks_read)
        self._stacks_read += len(data)
        return data.decode(errors="replace")

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        if self._guard.poll() is None:
            self._guard.kill()
            self._guard.communicate()


class Supervisor:
    """Owns the workers that it starts, for the length of one call of `run`.

    It forwards their output and exit codes to the hub, and carries out the hub's orders. If the
    link closes or its parent dies, it kills them all, after a last save if that was ordered.
    """

    def __init__(self, link: wire.Link) -> None:
        self._link = link
        self._workers: list[Worker] = []
        self._selector = selectors.DefaultSelector()
        self._selector.register(link, selectors.EVENT_READ)
        self._got_sigterm = False
        self._saves_if_orphaned = False
        self._output_due = 0.0

    def run(self, local_ranks: Mapping[int, int], capture: bool) -> None:
        parent = os.getppid()
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_got_sigterm", True))
        signal.signal(STACK_SIGNAL, signal.SIG_IGN)  # Inherited, until a worker takes it over.
        try:
            for rank, local_rank in local_ranks.items():
                self._workers.append(worker := Worker(rank, local_rank, capture))
                if worker.process.stdout:
                    self._selector.register(worker.process.stdout, selectors.EVENT_READ, worker)
            pids = {worker.rank: worker.process.pid for worker in self._workers}
            self._link.send(wire.SupervisorHello(pids, socket.gethostname()))
            # A dead parent's forked children can hold the link open, so look at the parent too.
            while self._workers and os.getppid() == parent:
                self._serve()
        except (EOFError, ConnectionError):
            pass
        finally:
            if self._saves_if_orphaned:
                self._let_workers_save()
            self._execute("kill")
            for worker in self._workers:
                worker.process.wait()

    def _let_workers_save(self) -> None:
        self._execute("terminate")
        deadline = time.monotonic() + wire.LAST_SAVE_SECONDS
        while time.monotonic() < deadline and any(w.process.poll() is None for w in self._workers):
            # A worker would block on a full pipe.
            if not any([worker.read_output() for worker in self._workers]):  # noqa: C419
                time.sleep(_POLL_SECONDS)

    def _serve(self) -> None:
        for key, _ in self._selector.select(_POLL_SECONDS):
            if key.data is None:
                self._execute(self._link.receive())
            elif not self._collect_output(key.data):
                self._selector.unregister(key.fileobj)
        if time.monotonic() >= self._output_due:
            self._output_due = time.monotonic() + _OUTPUT_SECONDS
            for worker in self._workers:
                self._send_output(worker)
        if self._got_sigterm:
            self._got_sigterm = False
            self._link.send(wire.Terminated())
            self._execute("terminate")
        for worker in [w for w in self._workers if w.process.poll() is not None]:
            self._workers.remove(worker)
            worker.kill()
            self._collect_output(worker)
            self._send_output(worker)
            self._link.send(
                wire.Exited(worker.rank, worker.process.returncode, worker.read_stacks())
            )

    def _collect_output(self, worker: Worker) -> bool:
        text = worker.read_output()
        worker.unsent.write(text or "")
        if worker.unsent.tell() >= _OUTPUT_CHARACTERS:
            self._send_output(worker)
        return text is not None

    def _send_output(self, worker: Worker) -> None:
        if text := worker.unsent.getvalue():
            worker.unsent = io.StringIO()
            self._link.send(wire.Output(worker.rank, text))

    def _execute(self, order: wire.Order) -> None:
        if order == "save if orphaned":
            self._saves_if_orphaned = True
            return
        for worker in self._workers:
            if order == "kill":
                worker.kill()
            else:
                worker.process.send_signal(signal.SIGTERM if order == "terminate" else STACK_SIGNAL)
        if order == "dump stacks":
            time.sleep(_STACK_SECONDS)
            self._link.send(wire.Stacks({w.rank: w.read_stacks() for w in self._workers}))


def supervise(local_ranks: Mapping[int, int], capture: bool) -> None:
    """Run a worker for each rank until all have exited. The environment says whom to report to."""
    os.environ["PYTHONUNBUFFERED"] = "1"
    link = wire.Link.connect(wire.Contact.decode(os.environ[wire.CONTACT_VARIABLE]))
    Supervisor(link).run(local_ranks, capture)
    # Closing with an order unread would reset the link, and lose the last reports with it.
    with suppress(EOFError, OSError):
        link.stop_sending()
        while select.select([link], [], [], _DRAIN_SECONDS)[0]:
            link.receive()


def main(first_rank: str, count: str, output: str) -> None:
    supervise({int(first_rank) + index: index for index in range(int(count))}, output == "capture")
