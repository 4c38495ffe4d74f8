"""A group of ranks as the engine sees it: a transport, and checks that they stay in step."""

import secrets
import struct
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from mylib.comm import order, waiting
from mylib.comm.gloo import GlooTransport
from mylib.comm.heartbeat import Heartbeat
from mylib.comm.machines import Machines, count_sent, machine_id
from mylib.comm.nccl import NcclTransport
from mylib.comm.shm.transport import connect as connect_shared_memory
from mylib.comm.transport import Consumer, Counts, Pending, Transport, Work
from mylib.comm.watchdog import Watchdog
from mylib.comm.world import TIMEOUT, Split, own_ranks
from mylib.errors import OrderError, PeerError

# Every exchange opens with a frame of one size, so that two different ones can't abort gloo.
_HEADER = struct.Struct("qIq")
_FRAME_BYTES = 512
_INLINE_BYTES = _FRAME_BYTES - _HEADER.size
# A rank may exit while the last collective that it took part in is still arriving here.
_SECONDS_AFTER_A_LOSS = 2.0

T = TypeVar("T")


class Group:
    """It owns its transports, a log of its collectives and a watchdog, until `close`.

    `ranks` are its members' numbers in the world, `machines` says where they are, and `rank` is
    this one's place among them.

    A label says what a rank is doing, in words that fit "rank 1 reached ...". After an OrderError
    or a PeerError the collectives no longer pair up, so every later call raises that error again.
    """

    def __init__(
        self, device: torch.device, split: Split, choice: str, heartbeat: Heartbeat | None = None
    ) -> None:
        """Every rank of the world calls it with the same split, and gets the group it is in.

        A group that may span machines, and isn't the world, is given the world's `heartbeat`.
        """
        self.failure: Exception | None = None
        self._log = order.CallLog(dist.get_rank())
        self._successors: dict[str, str] = {}  # The label that followed each one last time.
        self._checked = ""
        self._waiting_since = time.monotonic()
        self._choice = choice
        self._subgroups: dict[Split, Group] = {split: self}
        name = self._open_backend(device, split, choice)
        self.heartbeat = heartbeat or Heartbeat(self.machines)
        self._watchdog = Watchdog(
            self._log, self.ranks, f"mylib/{name}", self._is_busy, self.heartbeat
        )
        self._choose_transport(choice)

    def subgroup(self, split: Split) -> "Group":
        """This rank's part of the world under `split`. The first call for one is a collective."""
        if split not in self._subgroups:
            self.exchange(f"the making of {len(split)} groups, the first of ranks {split[0][:2]}")
            # A lone rank sends nothing, and gloo is the transport that then sets nothing up.
            choice = self._choice if len(split[0]) > 1 else "gloo"
            self._subgroups[split] = Subgroup(self, split, choice)
        return self._subgroups[split]

    def follow(self, other: "Group") -> None:
        """Log its collectives too, to notice a member that waits there while others wait here."""
        other._log.followers.append(self._log)

    def note(self, label: str) -> None:
        """Record a collective whose place in the order is fixed by construction."""
        self._log.add(label)

    def check(self, label: str) -> None:
        """Call before collectives that the user's code decides on.

        It costs nothing while the ranks repeat the order that they have agreed on before. A rank
        that leaves that order waits here, and either all have left alike or all get an error.
        """
        if self._successors.get(self._checked) == label:
            self._log.add(label)
            self._checked = label
        else:
            self._successors[self._checked] = label
            self.exchange(label)

    def exchange(self, label: str, payload: bytes = b"") -> list[bytes]:
        """Every rank's payload, once all have reached `label` by the same steps."""
        self._log.add(label)
        self._checked = label
        return waiting.on_host(lambda: self._guarded(lambda: self._exchange(payload)))

    def any(self, label: str, flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Each flag that is set on some rank."""
        return union_of(self.exchange(label, np.packbits(flags).tobytes()), len(flags))

    def start_all_gather(self, whole: Tensor, shard: Tensor) -> Work:
        count_sent(shard.nbytes * len(self._remote))
        work = self._guarded(lambda: self.transport.start_all_gather(whole, shard))
        return self._timed(work)

    def start_reduce_scatter(self, whole: Tensor, consume: Consumer) -> Work:
        count_sent(whole.nbytes // self.size * len(self._remote))
        work = self._guarded(lambda: self.transport.start_reduce_scatter(whole, consume))
        return self._timed(work)

    def start_all_to_all(self, received: Tensor, sent: Tensor, counts: Counts) -> Work:
        count_sent(int(counts[self.rank, self._remote].sum()) * sent.element_size())
        work = self._guarded(lambda: self.transport.start_all_to_all(received, sent, counts))
        return self._timed(work)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Overwrite a contiguous tensor with `source`'s. It follows a `check` or an `exchange`."""
        if self.size > 1 and tensor.numel():
            count_sent(tensor.nbytes * len(self._remote) if self.rank == source else 0)
            self._guarded(lambda: self._general.broadcast(tensor, source))

    def read(self, tensor: Tensor) -> list[float]:
        """Its values. Unlike torch's own wait for the device, this ends if a rank is lost."""
        for group in self._subgroups.values():
            self._guarded(group._general.drain)
        return tensor.tolist()

    def close(self) -> None:
        self._watchdog.stop()
        self.heartbeat.stop()
        for group in self._subgroups.values():
            group._general.close()
            group.transport.close()

    def _open_backend(self, device: torch.device, split: Split, choice: str) -> str:
        """Connect over gloo or NCCL and find the machines. Returns a name that the ranks share."""
        self.device = device
        self.ranks = own_ranks(split)
        self.rank, self.size = self.ranks.index(dist.get_rank()), len(self.ranks)
        self._general = (
            GlooTransport(device, split)
            if device.type == "cpu" or choice == "gloo"
            else NcclTransport(device, split, always=choice == "torch")
        )
        name = secrets.token_hex(8).encode()
        greetings = self._general.exchange(name + machine_id())
        ids = [greeting[len(name) :] for greeting in greetings]
        self.machines = Machines.from_ids(self.ranks, ids)
        self._remote = np.flatnonzero([each != ids[self.rank] for each in ids])
        return greetings[0][: len(name)].decode()

    def _choose_transport(self, choice: str) -> None:
        self._general.while_waiting = self._while_waiting
        shared = None
        if self.device.type == "cpu" and choice == "shared" and self.machines.count == 1:
            shared = connect_shared_memory(self._general, self.rank, self._while_waiting)
        self.transport: Transport = shared or self._general

    def _is_busy(self) -> bool:
        # The watchdog's thread calls this, perhaps while a subgroup is being added.
        return any(group._general.is_busy() for group in list(self._subgroups.values()))

    def _timed(self, work: Work) -> Work:
        if self.size == 1:
            return Pending(lambda: self._guarded(work.wait))
        return Pending(lambda: waiting.on_device(self.device, lambda: self._guarded(work.wait)))

    def _exchange(self, payload: bytes) -> list[bytes]:
        header = _HEADER.pack(self._log.length, self._log.digest, len(payload))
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
        ours = self._log.progress().encode().encode()
        longest = max(int(size) for size in self.transport.exchange(b"%12d" % len(ours)))
        reports = [
            order.Progress.decode(text) for text in self.transport.exchange(ours.ljust(longest))
        ]
        return order.disagreement(reports) or order.out_of_step(
            {f"{each.latest[-1]} as call {each.length}": [each.rank] for each in reports}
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
            for group in self._subgroups.values():
                group._general.abort()  # Or whatever next waits for the GPU would wait for ever.
            raise type(self.failure)(*self.failure.args) from None
        finally:
            self._watchdog.host_waits = False

    def _explain(self, error: Exception) -> Exception:
        found = self.heartbeat.await_verdict()
        # The watchdog's store may be on the silent machine, and would never answer.
        if not found.is_silent and (verdict := self._watchdog.last_verdict()):
            return OrderError(verdict)
        if found.loss:
            return PeerError(
                f"{found.loss} Rank {self.ranks[self.rank]} was waiting at {self._log.last}. A "
                "restart goes on from the last save in checkpoint.dir: see docs/clusters.md."
            )
        ended = self._watchdog.first_to_end()
        cause = error if ended is None else f"The program has ended on rank {ended}."
        return PeerError(
            f"{cause} Rank {self.ranks[self.rank]} was waiting at {self._log.last}, which every "
            "rank must reach. If the other rank failed, its own error is the cause."
        )

    def _while_waiting(self) -> None:
        if self._watchdog.verdict is not None:
            raise OrderError(self._watchdog.verdict)
        if self._watchdog.abandoned:
            raise PeerError("Another rank has left.")
        waited = time.monotonic() - self._waiting_since
        if self.heartbeat.verdict.loss and waited > _SECONDS_AFTER_A_LOSS:
            raise PeerError(self.heartbeat.verdict.loss)
        if waited > TIMEOUT.total_seconds():
            raise PeerError(f"No answer from the other ranks for {TIMEOUT} (h:mm:ss).")


class Subgroup(Group):
    """Some of the world's ranks. Every rank makes the same calls, each on its own subgroup.

    It has its own transports, but the world's log, checks, watchdog and failure. So all of a rank's
    collectives have one order, which NCCL needs of communicators that run at once, and a subgroup
    that goes another way than the rest is noticed. It lasts until the world closes.
    """

    def __init__(self, world: Group, split: Split, choice: str) -> None:
        self.failure = None  # It is the world that fails.
        self._world, self._log = world, world._log
        self._open_backend(world.device, split, choice)
        self._choose_transport(choice)

    def subgroup(self, split: Split) -> Group:
        return self._world.subgroup(split)

    def check(self, label: str) -> None:
        self._world.check(label)

    def read(self, tensor: Tensor) -> list[float]:
        return self._world.read(tensor)

    def close(self) -> None:
        pass

    def _guarded(self, action: Callable[[], T]) -> T:
        return self._world._guarded(action)

    def _while_waiting(self) -> None:
        self._world._while_waiting()


def union_of(packed: Sequence[bytes], count: int) -> NDArray[np.bool_]:
    """The union of flags that were packed with `np.packbits`."""
    union = np.bitwise_or.reduce([np.frombuffer(each, np.uint8) for each in packed])
    return np.unpackbits(union, count=count).astype(bool)
