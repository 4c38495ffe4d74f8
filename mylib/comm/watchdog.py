"""A thread that compares this rank's call log with its neighbours' while the rank stands still."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
import torch.distributed as dist

from mylib import torch_versions
from mylib.comm.blocking import ranks_awaited_by, waits_for_work
from mylib.comm.board import Board
from mylib.comm.heartbeat import Heartbeat, end_process
from mylib.comm.network import master_has_ended
from mylib.comm.order import KEPT_LABELS, CallLog, Progress, disagreement, out_of_step

_TICK_SECONDS = 0.5
# All ranks ask one store. In a job with more than this many, the ticks are longer in proportion.
_RANKS_AT_FULL_RATE = 512
# An asynchronous collective of the user's can look like a deadlock for a while.
_TICKS_TO_CALL_DEADLOCK = 20
# Long enough for a host that can hear of the fault to raise it as an error.
_TICKS_TO_END_PROCESS = 6


class Watchdog:
    """It owns a thread and a connection to torch's store, from its creation until `stop`.

    Ranks post their progress in that store, and the first to find a fault posts the verdict for
    all.

    A host that waits in mylib raises the verdict. One that waits for its GPU in the user's code,
    on a collective that the engine queued long before, can't be reached. Aborting NCCL would let
    it go on with garbage, so the watchdog prints the verdict and ends the process.
    """

    def __init__(
        self,
        log: CallLog,
        ranks: Sequence[int],
        name: str,
        device_waits: Callable[[], bool],
        heartbeat: Heartbeat,
    ) -> None:
        self.verdict: str | None = None
        self.abandoned = False  # A neighbour ended before it got as far as this rank.
        self.host_waits = False
        self._device_waits = device_waits
        self._heartbeat = heartbeat
        self._log = log
        self._rank, self._ranks = dist.get_rank(), ranks
        self._server: dist.Store | None = None  # Rank 0 keeps it open for the last post.
        self._board: Board | None = None
        self._master_ended = False
        self._posted: Progress | None = None
        self._watched = threading.get_ident()
        index = ranks.index(self._rank)
        self._neighbours = {ranks[index - 1], ranks[(index + 1) % len(ranks)]}
        self._deadlocked_ticks = dict.fromkeys(self._neighbours, 0)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="mylib-watchdog", daemon=True)
        if len(ranks) > 1:
            self._server = torch_versions.default_store()
            self._board = Board(name, torch_versions.own_connection(self._server))
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        # The store may be on a machine that has fallen silent, and then the thread never ends.
        while self._thread.is_alive() and not self._heartbeat.verdict.is_silent:
            self._thread.join(_TICK_SECONDS)

    def last_verdict(self) -> str | None:
        """The verdict, even if it was posted since the last tick."""
        with suppress(RuntimeError):
            self.verdict = self.verdict or self._fetch("verdict")
        return self.verdict

    def first_to_end(self) -> int | None:
        with suppress(RuntimeError):
            if rank := self._fetch("ended"):
                return int(rank)
        return None

    def _watch(self) -> None:
        length, stuck_ticks = -1, 0
        tick = _TICK_SECONDS * max(1.0, dist.get_world_size() / _RANKS_AT_FULL_RATE)
        while not self._stopping.wait(tick) and dist.is_initialized():
            stands_still, length = length == self._log.length, self._log.length
            if stands_still:
                self._post_and_compare()
            else:
                self._deadlocked_ticks = dict.fromkeys(self._neighbours, 0)
            loss = self._heartbeat.verdict.loss
            doomed = self.verdict or loss or self.abandoned or self._master_ended
            stuck_ticks = stuck_ticks + 1 if doomed and stands_still and self._device_waits() else 0
            if stuck_ticks >= _TICKS_TO_END_PROCESS:
                self._end_process()
        with suppress(RuntimeError):
            self._post_if_first("ended", str(self._rank))
            self._post(replace(self._log.progress(), ended=True))
        self._board = self._server = None

    def _post_and_compare(self) -> None:
        awaited = [] if self.host_waits else ranks_awaited_by(self._watched)
        ours = replace(
            self._log.progress(),
            collectives=torch_versions.collectives_started(),
            awaits=sorted(self._neighbours.intersection(awaited)),
            may_wait=torch.cuda.is_initialized() or waits_for_work(self._watched),
        )
        try:
            self._post(ours)
            self._compare(ours)
        except RuntimeError:  # The store went with its host, or its connection was dropped.
            self._board, self._master_ended = None, master_has_ended()

    def _compare(self, ours: Progress) -> None:
        self.verdict = self.verdict or self._fetch("verdict")
        # If any two ranks differ then two neighbours do, so nobody needs to read every post.
        for rank in self._neighbours:
            if self.verdict or (theirs := self._read(rank)) is None:
                continue
            self.abandoned |= theirs.ended and theirs.length < ours.length
            fault = disagreement([self._log.progress(KEPT_LABELS), theirs])
            deadlock = _deadlock(ours, theirs)
            holds = deadlock is not None and (self.host_waits or self._device_waits())
            self._deadlocked_ticks[rank] = self._deadlocked_ticks[rank] + 1 if holds else 0
            if self._deadlocked_ticks[rank] >= _TICKS_TO_CALL_DEADLOCK:
                fault = fault or deadlock
            if fault is not None:
                self._post_if_first("verdict", fault)
                self.verdict = self._fetch("verdict") or fault

    def _end_process(self) -> None:
        loss = self._heartbeat.verdict.loss
        cause = self.verdict or loss or "The program has ended on another rank."
        end_process(
            f"{cause} Rank {self._rank}'s GPU was waiting at {self._log.last}, which "
            "every rank must reach. That wait can't be interrupted, so the process ends here."
        )

    def _post(self, post: Progress) -> None:
        if post != self._posted and (board := self._board) is not None:
            board.post(str(self._rank), post.encode())
        self._posted = post

    def _read(self, rank: int) -> Progress | None:
        text = self._fetch(str(rank))
        return None if text is None else Progress.decode(text)

    def _post_if_first(self, key: str, text: str) -> None:
        if (board := self._board) is not None:
            board.post_if_first(key, text)

    def _fetch(self, key: str) -> str | None:
        return None if (board := self._board) is None else board.read(key)


def _deadlock(ours: Progress, theirs: Progress) -> str | None:
    """As when one rank saves alone or has an extra batch, and the others reach a barrier."""
    has_started_more = any(
        started > ours.collectives.get(group, started)
        for group, started in theirs.collectives.items()
    )
    waits_for_us = ours.rank in theirs.awaits or (theirs.may_wait and has_started_more)
    if theirs.length < ours.length and waits_for_us:
        place = ours.label_at(theirs.length) or ours.latest[-1]
        elsewhere = "a torch.distributed call of the script's own, such as a barrier"
        return out_of_step({place: [ours.rank], elsewhere: [theirs.rank]})
    return None
