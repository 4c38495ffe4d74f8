"""The transport for CPU ranks on one machine: each reads what it needs from the others' memory.

A collective is two signals. READY says where this rank's input lies. Once all are ready, the rank
reads its part straight from there, and says DONE. Its input is its own again once all are done.
"""

import os
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import repeat

import torch
from torch import Tensor

from mylib.comm.shm import sockets
from mylib.comm.shm.arena import Arena, map_readable
from mylib.comm.transport import POLL_SECONDS, Consumer, Counts, Pending, Transport, Work
from mylib.processes import usable_cores

_READY, _DONE, _FRAME = b"r", b"d", b"f"
_OFFSET = struct.Struct("q")
# Waking a sleeping core takes longer than most waits between ranks that run in step.
_SPIN_SECONDS = 0.002


@dataclass
class _Peer:
    memory: Tensor
    offsets: deque[int]
    frames: deque[bytes]
    done: int = 0


@dataclass(frozen=True)
class _Collective:
    sent: Tensor  # Held so that its memory outlives the peers' reads.
    read: Callable[[list[Tensor]], None]
    nbytes: int  # Of the longest input of any rank.


class SharedTransport:
    """It owns this rank's arena, its maps of the others' and the sockets to them, until `close`."""

    name = "shared memory"
    sums_in_transit = False

    def __init__(
        self,
        rank: int,
        arena: Arena,
        links: dict[int, socket.socket],
        memories: dict[int, Tensor],
        while_waiting: Callable[[], None],
    ) -> None:
        self._arena = arena
        self._while_waiting = while_waiting
        self._rank, self._size = rank, len(links) + 1
        self._peers = {rank: _Peer(memory, deque(), deque()) for rank, memory in memories.items()}
        self._sockets = sockets.Connections(links, self._receive)
        self._unread: deque[_Collective] = deque()
        self._started = 0
        self._spin_seconds = _SPIN_SECONDS if self._size <= usable_cores() else 0.0

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        if not self._peers:
            return torch.zeros(numel, dtype=dtype)
        return self._arena.allocate(numel, dtype)

    def start_all_gather(self, whole: Tensor, shard: Tensor) -> Work:
        def read(shards: list[Tensor]) -> None:
            for part, source in zip(whole.chunk(self._size), shards, strict=True):
                if part.data_ptr() != source.data_ptr():
                    part.copy_(source)

        return self._start(shard, read)

    def start_reduce_scatter(self, whole: Tensor, consume: Consumer) -> Work:
        length = whole.numel() // self._size
        ours = slice(self._rank * length, (self._rank + 1) * length)
        return self._start(whole, lambda wholes: consume([each[ours] for each in wholes]))

    def start_all_to_all(self, received: Tensor, sent: Tensor, counts: Counts) -> Work:
        starts, lengths = counts[:, : self._rank].sum(1).tolist(), counts[:, self._rank].tolist()

        def read(inputs: list[Tensor]) -> None:
            runs = map(Tensor.narrow, inputs, repeat(0), starts, lengths)
            torch.cat([*runs], out=received[: sum(lengths)])

        return self._start(sent, read, longest=int(counts.sum(1).max()))

    def exchange(self, frame: bytes) -> list[bytes]:
        frames = [b""] * self._size
        for start in range(0, len(frame), sockets.MAX_MESSAGE):
            self._sockets.send(_FRAME + frame[start : start + sockets.MAX_MESSAGE])
            self._wait_for(lambda peer: bool(peer.frames))
            for rank, peer in self._peers.items():
                frames[rank] += peer.frames.popleft()
        frames[self._rank] = frame
        return frames

    def close(self) -> None:
        self._sockets.close()

    def _start(self, sent: Tensor, read: Callable[[list[Tensor]], None], longest: int = 0) -> Work:
        if self._peers:
            if self._arena.offset_of(sent) is None:
                sent = self.allocate(sent.numel(), sent.dtype).copy_(sent)
            self._sockets.send(_READY + _OFFSET.pack(self._arena.offset_of(sent)))
        collective = _Collective(sent, read, max(sent.numel(), longest) * sent.element_size())
        self._unread.append(collective)
        self._started += 1
        position = self._started
        # Reading at the first chance finds the data in cache, and lets a faster rank run ahead.
        self._sockets.poll(0)
        self._read_ready()
        return Pending(lambda: self._finish(position, collective))

    def _finish(self, position: int, _kept_alive: _Collective) -> None:
        # A peer's READY comes before its DONE, so by then this rank has done its own reading too.
        self._wait_for(lambda peer: peer.done >= position)

    def _read_ready(self) -> None:
        while self._unread and all(peer.offsets for peer in self._peers.values()):
            collective = self._unread.popleft()
            inputs = [collective.sent] * self._size
            for rank, peer in self._peers.items():
                offset = peer.offsets.popleft()
                raw = peer.memory[offset : offset + collective.nbytes]
                inputs[rank] = raw.view(collective.sent.dtype)
            collective.read(inputs)
            self._sockets.send(_DONE)

    def _receive(self, rank: int, message: bytes) -> None:
        peer, kind, body = self._peers[rank], message[:1], message[1:]
        if kind == _READY:
            peer.offsets.append(_OFFSET.unpack(body)[0])
        elif kind == _DONE:
            peer.done += 1
        else:
            peer.frames.append(body)

    def _wait_for(self, arrived: Callable[[_Peer], bool]) -> None:
        spin_until = time.monotonic() + self._spin_seconds
        while True:
            self._read_ready()
            late = [rank for rank, peer in self._peers.items() if not arrived(peer)]
            if not late:
                return
            self._sockets.require(late)
            if time.monotonic() < spin_until:
                os.sched_yield()
                self._sockets.poll(0)
            elif not self._sockets.poll(POLL_SECONDS):
                self._while_waiting()


def connect(
    general: Transport, rank: int, while_waiting: Callable[[], None]
) -> SharedTransport | None:
    """Try it on every rank, agreeing through `general`. None, on all, if any rank can't."""

    def everywhere(succeeded: bool) -> bool:
        return all(frame == b"\1" for frame in general.exchange(bytes([succeeded])))

    try:
        opened = (Arena(), sockets.Listener()) if sys.platform == "linux" else None
    except OSError:
        opened = None
    if not everywhere(opened is not None) or opened is None:
        return None
    arena, listener = opened
    with closing(listener):
        addresses = general.exchange(listener.address.encode())
        # A call only gets through within one machine and network namespace, which is the proof.
        try:
            links = {peer: sockets.call(addresses[peer].decode(), rank) for peer in range(rank)}
        except OSError:
            links = {}
        if not everywhere(len(links) == rank):
            return None
        try:
            links.update(listener.accept() for _ in addresses[rank + 1 :])
            memories = _swap_arenas(arena, links)
        except OSError:
            memories = None
    if not everywhere(memories is not None) or memories is None:
        return None
    return SharedTransport(rank, arena, links, memories, while_waiting)


def _swap_arenas(arena: Arena, links: dict[int, socket.socket]) -> dict[int, Tensor]:
    for link in links.values():
        socket.send_fds(link, [b"arena"], [arena.descriptor])
    memories = {}
    for peer, link in links.items():
        _, descriptors, _, _ = socket.recv_fds(link, 16, 1)
        if not descriptors:
            raise ConnectionError(f"rank {peer} sent no memory")
        try:
            memories[peer] = map_readable(descriptors[0])
        finally:
            os.close(descriptors[0])
    return memories
