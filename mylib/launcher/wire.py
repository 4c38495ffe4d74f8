"""The messages between a run and its processes, and the authenticated links that carry them."""

import io
import os
import pickle
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import IO, Any, Literal

from mylib.errors import MylibError
from mylib.events import Event
from mylib.redaction import redact_text

CONTACT_VARIABLE = "MYLIB_CONTACT"
LOADING_VARIABLE = "MYLIB_LOADING"
CHUNK = 1 << 22
# How long ranks get to reach a step and save, once their launcher is exiting or gone.
LAST_SAVE_SECONDS = 600.0


@dataclass(frozen=True)
class Contact:
    """Where a run listens, and the key without which it unpickles nothing."""

    host: str
    port: int
    key: bytes = field(repr=False)

    def encode(self) -> str:
        return f"{self.host} {self.port} {self.key.hex()}"

    @classmethod
    def decode(cls, text: str) -> "Contact":
        host, port, key = text.split()
        return cls(host, int(port), bytes.fromhex(key))


# From a supervisor.


@dataclass(frozen=True)
class Placed:
    """Where a scheduler put a rank. Once all have said, each is sent its machine's ranks."""

    rank: int
    world_size: int
    machine: str


@dataclass(frozen=True)
class SupervisorHello:
    pids: dict[int, int]
    machine: str


@dataclass(frozen=True)
class Output:
    rank: int
    text: str


@dataclass(frozen=True)
class Exited:
    """`dump` holds the stacks at the moment of a crash."""

    rank: int
    code: int
    dump: str = ""


@dataclass(frozen=True)
class Stacks:
    dumps: dict[int, str]


@dataclass(frozen=True)
class Terminated:
    """The supervisor got SIGTERM, and passed it on."""


# To a supervisor.

Order = Literal["terminate", "kill", "dump stacks", "save if orphaned"]


# From a worker.


@dataclass(frozen=True)
class WorkerHello:
    rank: int


@dataclass(frozen=True)
class EventBatch:
    events: list[Event]


@dataclass(frozen=True)
class Upload:
    """Chunks of a file follow, then empty bytes, or None if the sender gave the file up."""

    what: Literal["result", "artifact"]


@dataclass(frozen=True)
class Ended:
    """How a rank ended. A secondary failure is one that only follows from another rank's."""

    rank: int
    outcome: Literal["finished", "stopped", "failed"]
    error: str = ""
    traceback: str = ""
    is_secondary: bool = False
    code: int = 0
    own_error: MylibError | None = None

    def __post_init__(self) -> None:
        # Masked on the rank, as the launcher doesn't know the secrets in the rank's variables.
        object.__setattr__(self, "error", redact_text(self.error))
        object.__setattr__(self, "traceback", redact_text(self.traceback))


# To a worker, besides `events.Request`.


@dataclass(frozen=True)
class Assignment:
    """Chunks of the pickled function and its arguments follow."""

    variables: dict[str, str]
    path: list[str]
    sources: dict[str, list[str]]
    torch: dict[str, Any]
    run_reference: str = ""


@dataclass(frozen=True)
class RunReference:
    """The MLflow run that checkpoints should name from now on."""

    reference: str


@dataclass(frozen=True)
class SaveIfOrphaned:
    """If the link closes, the supervisor will send SIGTERM, and allow the time for a save."""


@dataclass(frozen=True)
class EndAcknowledged:
    """The answer to Ended. A worker waits for it, so that its exit isn't taken for a crash."""


class Link:
    """One TCP connection that carries pickled messages. It owns the socket until `close`.

    One end uses `connect` and the other `authenticate`, before any message is read. Any thread may
    send, and one thread receives. A lost link raises EOFError or OSError.
    """

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket = connected
        self._connection: Connection[Any, Any] = Connection(os.dup(connected.fileno()))
        self._sending = threading.RLock()

    @classmethod
    def connect(cls, contact: Contact) -> "Link":
        link = cls(socket.create_connection((contact.host, contact.port), timeout=60))
        answer_challenge(link._connection, contact.key)
        deliver_challenge(link._connection, contact.key)
        return link

    def authenticate(self, key: bytes) -> None:
        deliver_challenge(self._connection, key)
        answer_challenge(self._connection, key)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            self._connection.send_bytes(data)

    def receive(self) -> Any:
        return self._connection.recv()

    @contextmanager
    def sending_file(self, header: object) -> Iterator[IO[bytes]]:
        """A file of any size, in bounded memory."""
        with self._sending:
            self.send(header)
            try:
                with io.BufferedWriter(_Chunks(self), CHUNK) as file:
                    yield file
            except BaseException:
                self.send(None)
                raise
            self.send(b"")

    def receive_file(self) -> IO[bytes] | None:
        """The file has no name, so it leaves nothing behind whatever happens to this process."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        while chunk := self.receive():
            file.write(chunk)
        if chunk is None:
            file.close()
            return None
        file.seek(0)
        return file

    def stop_sending(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def hang_up(self) -> None:
        """Unlike closing, this wakes the receiving thread, and works despite forked children."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._sending:
            self._connection.close()
            self._socket.close()


class _Chunks(io.RawIOBase):
    def __init__(self, link: Link) -> None:
        self._link = link

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if chunk := bytes(memoryview(data).cast("B")[:CHUNK]):
            self._link.send(chunk)
        return len(chunk)
