"""One start of a run's workers, followed until all of them have gone."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from mylib import events
from mylib.launcher import causes, wire
from mylib.launcher.hub import Disconnected, LauncherError, Received
from mylib.launcher.progress import Progress

SHOW_STALL_SECONDS = 120.0
# After one rank fails, how long the others have to exit by themselves before they are killed.
_GRACE_SECONDS = 0.7
# If ranks have only reported losing a peer, wait longer for that peer to report the real error.
_SEARCH_SECONDS = 2.5
# After SIGTERM has ended one rank, another may be saving in a handler of its own.
_SAVING_SECONDS = 30.0
_KILL_SECONDS = 10.0


class Attempt:
    """The state machine for one start of the workers. A restart gets a new one.

    It owns the links to supervisors and workers, the set of living ranks, and the failures so far.
    It has no thread of its own: the run's thread calls `handle` with each message and `check_clock`
    between them, until `is_over`. After the first failure the other ranks get a grace period and
    are then killed. `cause`, `is_finished` and `result` then say how it ended.
    """

    def __init__(
        self,
        ranks: range,
        progress: Progress,
        stall_timeout: float | None,
        captures_output: bool,
        add_artifact: Callable[[IO[bytes]], None],
    ) -> None:
        self._progress = progress
        self._stall_timeout = stall_timeout
        self._captures_output = captures_output
        self._add_artifact = add_artifact
        self._ranks = ranks
        self._alive = set(ranks)
        self._supervisors: dict[wire.Link, set[int]] = {}
        self._machines: dict[int, str] = {}  # By rank.
        self._workers: dict[int, wire.Link] = {}
        self._ended: dict[int, wire.Ended] = {}
        self._causes: list[causes.Cause] = []
        self._stacks: dict[int, str] = {}
        self._request = events.Request.NONE
        self._last_activity = time.monotonic()
        self._stall_checks: list[float] = []
        self._silent_for = 0.0
        self._stacks_due = 0
        self._killed_at: float | None = None
        self._abandoned = False
        self._saves_if_orphaned = False
        self.failed_at: float | None = None
        self.terminated = False
        self.result: IO[bytes] | None = None
        self._note_activity()
        for rank in ranks:
            progress.set_rank(rank, state="starting", pid=None, stack="")

    @property
    def is_over(self) -> bool:
        return not self._alive or self._abandoned

    @property
    def is_finished(self) -> bool:
        outcomes = [ended.outcome for ended in self._ended.values()]
        return outcomes == ["finished"] * len(self._ranks)

    @property
    def cause(self) -> causes.Cause | None:
        """Why the attempt failed, if it did. Losing a peer that was told to stop is no failure."""
        was_stopped = self.terminated or any(e.outcome == "stopped" for e in self._ended.values())
        real = [cause for cause in self._causes if not (was_stopped and cause.is_secondary)]
        return causes.first(real, self._stacks) if real else None

    def request(self, what: events.Request) -> None:
        """Sends a request to the first rank, or keeps it until that rank has connected.

        That rank shares it with the rest at a step boundary. If it were sent to each of them, they
        might get it in different steps.
        """
        self._request |= what
        if self._request and (link := self._workers.get(self._ranks[0])):
            _send(link, self._request)
            self._request = events.Request.NONE

    def tell_workers(self, message: object) -> None:
        for link in self._workers.values():
            _send(link, message)

    def save_if_orphaned(self) -> None:
        """From now on the launcher's death is like SIGTERM to the ranks. May be called again."""
        is_connected = len(self._workers) == len(self._ranks) and self._supervisors
        if is_connected and not self._saves_if_orphaned:
            self._saves_if_orphaned = True
            self._order("save if orphaned")
            self.tell_workers(wire.SaveIfOrphaned())

    def terminate(self) -> None:
        self.terminated = True
        self._order("terminate")

    def kill(self) -> None:
        if self._killed_at is None:
            self._killed_at = time.monotonic()
            self._order("kill")

    def handle(self, link: wire.Link | None, message: object) -> None:
        match message:
            case wire.EventBatch(batch):
                self._note_activity()
                self._progress.record(batch)
            case wire.Output(rank, text):
                self._note_activity()
                self._progress.write(rank, text)
            case wire.SupervisorHello(pids, machine) if link:
                self._machines |= dict.fromkeys(pids, machine)
                self._register_supervisor(link, pids)
            case wire.WorkerHello(rank) if link:
                self._note_activity()
                self._workers[rank] = link
                self.request(events.Request.NONE)  # Sends what was asked before it connected.
            case Received(wire.Upload("result"), file):
                self.result = file
            case Received(_, file):
                self._add_artifact(file)
            case wire.Ended() if link:
                self._note_end(message)
                _send(link, wire.EndAcknowledged())
            case wire.Exited():
                self._note_exit(message)
            case wire.Stacks(dumps):
                self._note_stacks(dumps)
            case wire.Terminated():
                self.terminated = True
            case Disconnected() if link in self._supervisors:
                self._note_lost(self._supervisors.pop(link) & self._alive)
            case LauncherError(problem):
                self._fail(causes.Cause(None, problem.strip()))

    def check_clock(self) -> None:
        now = time.monotonic()
        if self._killed_at is not None:
            reachable = self._alive & set().union(*self._supervisors.values())
            self._abandoned = not reachable or now > self._killed_at + _KILL_SECONDS
        elif self.failed_at is not None:
            if now > self.failed_at + self._grace():
                self.kill()
        elif self._stall_checks and now > self._last_activity + self._stall_checks[0]:
            self._silent_for = self._stall_checks.pop(0)
            self._ask_for_stacks()

    def _grace(self) -> float:
        if self.terminated:
            return _SAVING_SECONDS
        is_explained = not all(cause.is_secondary for cause in self._causes)
        return _GRACE_SECONDS if is_explained else _SEARCH_SECONDS

    def _register_supervisor(self, link: wire.Link, pids: dict[int, int]) -> None:
        self._supervisors[link] = set(pids)
        self._note_activity()
        for rank, pid in pids.items():
            self._progress.set_rank(rank, pid=pid)
        if self._killed_at is not None or self.terminated:
            _send(link, "terminate" if self._killed_at is None else "kill")

    def _note_activity(self) -> None:
        self._last_activity = time.monotonic()
        self._silent_for = 0.0
        # With no output to go by, silence suggests a stall only once an engine has started.
        is_watched = self._captures_output or self._progress.facts.started is not None
        limit = self._stall_timeout
        shown = is_watched and (limit is None or limit > SHOW_STALL_SECONDS)
        self._stall_checks = [SHOW_STALL_SECONDS] * shown + ([limit] if limit else [])
        if self._stacks and self.failed_at is None:
            state = "training" if self._progress.facts.started else "starting"
            for rank in self._stacks.keys() - self._ended.keys():
                self._progress.set_rank(rank, state=state, stack="")
            self._stacks.clear()

    def _ask_for_stacks(self) -> None:
        self._stacks_due += len(self._supervisors)
        self._order("dump stacks")
        if not self._supervisors and self._silent_for == self._stall_timeout:
            self._fail(causes.stalled(self._silent_for, {}))

    def _note_stacks(self, dumps: dict[int, str]) -> None:
        self._stacks_due -= 1
        if not self._silent_for and self.failed_at is None:
            return  # The run has moved since they were asked for.
        self._stacks |= {rank: causes.main_stack(dump) for rank, dump in dumps.items()}
        if self._stacks_due or self.failed_at is not None:
            return
        for rank, stack in self._stacks.items():
            self._progress.set_rank(rank, state="stalled", stack=stack)
        if self._silent_for == self._stall_timeout:
            self._fail(causes.stalled(self._silent_for, self._stacks))

    def _note_end(self, ended: wire.Ended) -> None:
        self._ended[ended.rank] = ended
        is_effect = ended.is_secondary and self._killed_at is not None
        state = "interrupted" if is_effect else ended.outcome
        self._progress.set_rank(ended.rank, state=state, stack="")
        if ended.outcome == "failed":
            self._fail(causes.raised(ended))

    def _note_exit(self, exited: wire.Exited) -> None:
        self._alive.discard(exited.rank)
        if exited.rank in self._ended:
            return
        if self._killed_at is not None or self.terminated:
            self._progress.set_rank(exited.rank, state="killed")
            self.failed_at = self.failed_at or time.monotonic()  # The rest can't go on without it.
        else:
            self._progress.set_rank(exited.rank, state="failed")
            self._fail(causes.died(exited, self._progress.rank(exited.rank).log))

    def _note_lost(self, ranks: set[int]) -> None:
        self._alive -= ranks
        for rank in sorted(ranks - self._ended.keys()):
            self._progress.set_rank(rank, state="killed")
            machine = self._machines[rank]
            neighbours = sorted(
                each for each, theirs in self._machines.items() if theirs == machine
            )
            summary = (
                f"Rank {rank}'s supervisor was killed, or its machine was lost. That is {machine}, "
                f"with rank{'s' * (len(neighbours) > 1)} {', '.join(map(str, neighbours))}."
            )
            self._fail(causes.Cause(rank, summary))

    def _fail(self, cause: causes.Cause) -> None:
        if self._killed_at is not None:
            return
        self._causes.append(cause)
        if not all(each.is_secondary for each in self._causes):
            for effect in self._causes:
                if effect.is_secondary and effect.rank is not None:
                    self._progress.set_rank(effect.rank, state="interrupted")
        if self.failed_at is None:
            self.failed_at = time.monotonic()
            if cause.is_secondary:
                self._ask_for_stacks()

    def _order(self, order: wire.Order) -> None:
        for link in self._supervisors:
            _send(link, order)


def _send(link: wire.Link, message: object) -> None:
    with suppress(OSError):  # The hub reports a link that has closed.
        link.send(message)
