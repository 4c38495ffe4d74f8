"""The transport that works everywhere: gloo."""

import ctypes
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mylib import torch_versions
from mylib.comm.network import on_shared_interface
from mylib.comm.transport import POLL_SECONDS, Consumer, Counts, Pending, Work
from mylib.comm.world import TIMEOUT, Split, own_ranks
from mylib.errors import PeerError

_KEPT_ROOMS, _LONGEST_KEPT_FRAME = 2, 4096  # A step's exchange has frames of up to two lengths.


class GlooTransport:
    """It owns two process groups until `close`: one for tensors, and one for the hosts' frames.

    They are its own so that the user's collectives can't pair with it. A lone rank needs neither,
    unless `always` asks for real calls.

    `while_waiting` is called now and then during a long wait on the host, and may raise to end it.
    """

    backend = "gloo"

    def __init__(self, device: torch.device, split: Split, *, always: bool = False) -> None:
        self.name = f"torch.distributed ({self.backend})"
        self.while_waiting: Callable[[], None] = lambda: None
        self._device = device
        self._ranks = own_ranks(split)
        self._rank, self._size = self._ranks.index(dist.get_rank()), len(self._ranks)
        self._alone = self._size == 1 and not always
        self._unfinished = 0
        self._rooms: dict[int, tuple[Tensor, list[Tensor] | None]] = {}  # The latest used is last.
        self._tensors: Any = None
        self._frames: Any = None
        if groups := [ranks for ranks in split if len(ranks) > 1 or always]:
            made = _new_process_groups(groups, self.backend)
            self._tensors, self._frames = made.get(self._ranks, (None, None))

    @property
    def sums_in_transit(self) -> bool:
        return self._device.type != "cpu" and not self._alone

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(numel, dtype=dtype, device=self._device)

    def start_all_gather(self, whole: Tensor, shard: Tensor) -> Work:
        # gloo's all-gather goes through a temporary copy of `whole`; broadcasts work in place.
        slices = whole.view(torch.uint8).chunk(self._size)
        if slices[self._rank].data_ptr() != shard.data_ptr():
            slices[self._rank].copy_(shard.view(torch.uint8))
        sent = () if self._alone else zip(self._ranks, slices, strict=True)
        return self._track(
            [dist.broadcast(part, rank, self._tensors, async_op=True) for rank, part in sent]
        )

    def start_reduce_scatter(self, whole: Tensor, consume: Consumer) -> Work:
        if self._alone:
            return self._track([], lambda: consume([whole]))
        if self.sums_in_transit:
            ours = whole.view(self._size, -1)[self._rank]
            return self._track([self._start_sum(whole, ours)], lambda: consume([ours]))
        # gloo's reduce-scatter is an all-reduce. This moves half as much, and sums in fp32.
        received = torch.empty_like(whole)
        work = dist.all_to_all_single(
            received.view(torch.uint8), whole.view(torch.uint8), group=self._tensors, async_op=True
        )
        return self._track([work], lambda: consume(received.chunk(self._size)))

    def start_all_to_all(self, received: Tensor, sent: Tensor, counts: Counts) -> Work:
        ours = counts[:, self._rank], counts[self._rank]
        incoming, outgoing = ((each * sent.element_size()).tolist() for each in ours)
        received = received.view(torch.uint8)[: sum(incoming)]
        sent = sent.view(torch.uint8)[: sum(outgoing)]
        if self._alone:
            received.copy_(sent)
            return self._track([])
        work = dist.all_to_all_single(received, sent, incoming, outgoing, self._tensors, True)
        return self._track([work])

    def exchange(self, frame: bytes) -> list[bytes]:
        if self._size == 1:
            return [frame]
        ours = torch.frombuffer(bytearray(frame), dtype=torch.uint8)
        frames, rows = self._room_for(len(frame))
        # gloo's all-gather is a ring, with a hop for each rank. This is one hop, and then a tree.
        self._unfinished += 1
        self._wait_on_host(dist.gather(ours, rows, self._ranks[0], self._frames, async_op=True))
        self._wait_on_host(dist.broadcast(frames, self._ranks[0], self._frames, async_op=True))
        self._unfinished -= 1
        return [received.tobytes() for received in frames.numpy()]

    def broadcast(self, tensor: Tensor, source: int) -> None:
        raw = staged = tensor.detach().view(-1).view(torch.uint8)
        sends = self._rank == source
        if raw.device != self._device:
            staged = raw.to(self._device) if sends else torch.empty_like(raw, device=self._device)
        work = dist.broadcast(staged, self._ranks[source], self._tensors, async_op=True)
        self._track([work]).wait()
        if staged is not raw and not sends:
            raw.copy_(staged)

    def is_busy(self) -> bool:
        """Whether a collective is unfinished on the device, where the host doesn't wait for it."""
        return False

    def drain(self) -> None:
        """Wait until it isn't busy."""

    def abort(self) -> None:
        """End what the device is still waiting for, with garbage. No collective may follow."""

    def close(self) -> None:
        if self._unfinished:
            # A group's destructor waits for its collectives, and these may never end.
            for group in (self._tensors, self._frames):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        self._tensors = self._frames = None

    def _room_for(self, length: int) -> tuple[Tensor, list[Tensor] | None]:
        """For every rank's frame. With thousands of ranks, its rows are slow to make again."""
        if (room := self._rooms.pop(length, None)) is None:
            with torch.inference_mode(False):  # Or it couldn't be written during training.
                frames = torch.empty(self._size, length, dtype=torch.uint8, device="cpu")
                room = frames, list(frames) if self._rank == 0 else None
        if length <= _LONGEST_KEPT_FRAME:
            self._rooms[length] = room
        if len(self._rooms) > _KEPT_ROOMS:
            del self._rooms[next(iter(self._rooms))]
        return room

    def _start_sum(self, whole: Tensor, ours: Tensor) -> Any:
        """Leave the ranks' sum in `ours`, a slice of `whole`."""
        return dist.all_reduce(whole, group=self._tensors, async_op=True)

    def _track(self, works: list[Any], then: Callable[[], None] = lambda: None) -> Work:
        def finish() -> None:
            for work in works:
                self._wait_on_host(work)
            self._unfinished -= 1
            then()

        self._unfinished += 1
        return Pending(finish)

    def _wait_on_host(self, work: Any) -> None:
        while True:
            # A failure and a time-out raise the same type; only a failure completes the work.
            completed = work.is_completed()
            try:
                work.wait(timedelta(seconds=POLL_SECONDS))
            except RuntimeError as error:
                if completed:
                    raise PeerError(f"Lost contact with another rank: {error}") from error
                self.while_waiting()
            else:
                return


def _new_process_groups(
    groups: list[tuple[int, ...]], backend: str
) -> dict[tuple[int, ...], tuple[Any, Any]]:
    """torch has every rank make every group. One that the rank isn't in costs no connection."""
    store = torch_versions.default_store()
    with on_shared_interface(store, dist.get_rank(), dist.get_world_size()):
        return {
            ranks: (
                dist.new_group(list(ranks), backend=backend, timeout=TIMEOUT),
                dist.new_group(list(ranks), backend="gloo", timeout=TIMEOUT),
            )
            for ranks in groups
        }
