"""All the ranks, as the engine sees them: a transport, and checks that they stay in step."""

import atexit
import ctypes
import os
import secrets
import struct
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from mylib.comm import order, shared
from mylib.comm.nccl import NcclTransport
from mylib.comm.transport import Consumer, GlooTransport, Pending, Transport, Work
from mylib.comm.watchdog import Watchdog
from mylib.comm.world import TIMEOUT, chosen_transport, join, leave
from mylib.errors import OrderError, PeerError
from mylib.torch_versions import process_groups

# Every exchange opens with a frame of one size, so that two different ones can't abort gloo.
_HEADER = struct.Struct("qIq")
_FRAME_BYTES = 512
_INLINE_BYTES = _FRAME_BYTES - _HEADER.size

T = TypeVar("T")


class Group:
    """A label says what a rank is doing, in words that fit "rank 1 reached ...".

    After an OrderError or a PeerError the collectives no longer pair, and every call raises it.
    """

    def __init__(self, device: torch.device, choice: str) -> None:
        self.device = device
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.failure: Exception | None = None
        self._trail = order.Trail(self.rank)
        self._successors: dict[str, str] = {}
        self._checked = ""
        self._waiting_since = time.monotonic()
        on_cpu = device.type == "cpu"
        self._general = (
            GlooTransport(device)
            if on_cpu or choice == "gloo"
            else NcclTransport(device, always=choice == "torch")
        )
        name = self._general.exchange(secrets.token_hex(8).encode())[0].decode()
        self._watchdog = Watchdog(self._trail, f"mylib/{name}", self._general.is_busy)
        self._general.while_waiting = self._while_waiting
        shares = on_cpu and choice == "shared"
        fast = shared.connect(self._general, self._while_waiting) if shares else None
        self.transport: Transport = fast or self._general

    def note(self, label: str) -> None:
        """Record a collective whose place in the order is fixed by construction."""
        self._trail.add(label)

    def check(self, label: str) -> None:
        """Call before collectives that the user's code decides on.

        It costs nothing while the ranks repeat the order that they have agreed on before. A rank
        that leaves that order waits here, and either all have left alike or all get an error.
        """
        if self._successors.get(self._checked) == label:
            self._trail.add(label)
            self._checked = label
        else:
            self._successors[self._checked] = label
            self.exchange(label)

    def exchange(self, label: str, payload: bytes = b"") -> list[bytes]:
        """Every rank's payload, once all have reached `label` by the same steps."""
        self._trail.add(label)
        self._checked = label
        return self._guarded(lambda: self._exchange(payload))

    def any(self, label: str, flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Each flag that is set on some rank."""
        return any_of(self.exchange(label, np.packbits(flags).tobytes()), len(flags))

    def start_gather(self, whole: Tensor, shard: Tensor) -> Work:
        work = self._guarded(lambda: self.transport.start_gather(whole, shard))
        return Pending(lambda: self._guarded(work.wait))

    def start_scatter(self, whole: Tensor, consume: Consumer) -> Work:
        work = self._guarded(lambda: self.transport.start_scatter(whole, consume))
        return Pending(lambda: self._guarded(work.wait))

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Overwrite a contiguous tensor with `source`'s. It follows a `check` or an `exchange`."""
        if self.size > 1 and tensor.numel():
            self._guarded(lambda: self._general.broadcast(tensor, source))

    def read(self, tensor: Tensor) -> list[float]:
        """Its values. Unlike torch's own wait for the device, this ends if a rank is lost."""
        self._guarded(self._general.drain)
        return tensor.tolist()

    def close(self) -> None:
        self._watchdog.stop()
        self._general.close()
        self.transport.close()

    def _exchange(self, payload: bytes) -> list[bytes]:
        header = _HEADER.pack(self._trail.length, self._trail.digest, len(payload))
        frames = self.transport.exchange((header + payload[:_INLINE_BYTES]).ljust(_FRAME_BYTES))
        headers = [_HEADER.unpack_from(frame) for frame in frames]
        if len({(length, digest) for length, digest, _ in headers}) > 1:
            raise OrderError(self._describe_mismatch())
        bodies = [frame[_HEADER.size :] for frame in frames]
        sizes = [size for _, _, size in headers]
        if max(sizes) > _INLINE_BYTES:
            bodies = self.transport.exchange(payload.ljust(max(sizes)))
        return [body[:size] for body, size in zip(bodies, sizes, strict=True)]

    def _describe_mismatch(self) -> str:
        """All ranks are in the same exchange and have seen it fail, so they can hold two more."""
        ours = self._trail.post().encode().encode()
        longest = max(int(size) for size in self.transport.exchange(b"%12d" % len(ours)))
        posts = [order.Post.decode(text) for text in self.transport.exchange(ours.ljust(longest))]
        return order.disagreement(posts) or order.out_of_step(
            {f"{post.latest[-1]} as call {post.length}": [post.rank] for post in posts}
        )

    def _guarded(self, action: Callable[[], T]) -> T:
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)
        self._waiting_since = time.monotonic()
        self._watchdog.host_waits = True
        try:
            return action()
        except (OrderError, PeerError) as error:
            known = isinstance(error, OrderError)
            self.failure = OrderError(*error.args) if known else self._explain(error)
            self._general.abort()  # Or whatever next waits for the GPU would wait for ever.
            raise type(self.failure)(*self.failure.args) from None
        finally:
            self._watchdog.host_waits = False

    def _explain(self, error: Exception) -> Exception:
        if verdict := self._watchdog.last_verdict():
            return OrderError(verdict)
        ended = self._watchdog.ended_ranks()
        cause = f"The program has ended on {order.name_ranks(ended)}." if ended else error
        return PeerError(
            f"{cause} Rank {self.rank} was waiting at {self._trail.last}, which every rank must "
            "reach. If the other rank failed, its own error is the cause."
        )

    def _while_waiting(self) -> None:
        if self._watchdog.verdict is not None:
            raise OrderError(self._watchdog.verdict)
        if self._watchdog.abandoned:
            raise PeerError("Another rank has left.")
        if time.monotonic() - self._waiting_since > TIMEOUT.total_seconds():
            raise PeerError(f"No answer from the other ranks for {TIMEOUT} (h:mm:ss).")


def any_of(packed: Sequence[bytes], count: int) -> NDArray[np.bool_]:
    """The union of flags that were packed with `np.packbits`."""
    union = np.bitwise_or.reduce([np.frombuffer(each, np.uint8) for each in packed])
    return np.unpackbits(union, count=count).astype(bool)


_groups: dict[tuple[torch.device, str], Group] = {}
_world: weakref.ref[Any] | None = None


def group_for(device: torch.device) -> Group:
    """The group that all engines on this device share, so that one trail covers them all."""
    global _world
    key = (device, chosen_transport())
    if _world is None or _world() is None or _world() is not dist.group.WORLD:
        _close_groups()  # They went with the default group that the user destroyed.
    join()
    _world = weakref.ref(dist.group.WORLD)
    if key in _groups and _groups[key].failure is not None:
        _groups.pop(key).close()
    if key not in _groups:
        _groups[key] = Group(*key)
        # Registered after `join`'s handler, so that it runs before that one.
        atexit.unregister(_close_groups)
        atexit.register(_close_groups)
    return _groups[key]


def _close_groups() -> None:
    while _groups:
        _groups.popitem()[1].close()


def _disown_groups() -> None:
    """In a forked child, which lacks gloo's threads and would hang or crash in ending them."""
    if dist.is_initialized():
        atexit.unregister(_close_groups)
        atexit.unregister(leave)
        # A reference that is never dropped keeps the destructors from running at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([dict(_groups), process_groups()]))


os.register_at_fork(after_in_child=_disown_groups)
