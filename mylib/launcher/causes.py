"""Finds the root cause among a run's failures, and writes its message."""

import linecache
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mylib.display.snapshot import describe_stacks
from mylib.errors import MylibError, RunFailed
from mylib.launcher import wire
from mylib.redaction import redact_text

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_WAITING_FOR_PEERS = ("/mylib/comm/", "/torch/distributed/")
_OUR_FRAMES = ("/mylib/launcher/", "<frozen runpy>", "<string>")
_LOG_LINES = 15


@dataclass(frozen=True)
class Cause:
    """One failure. A secondary one, such as a lost peer, only follows from another rank's."""

    rank: int | None
    summary: str
    traceback: str = ""
    is_secondary: bool = False
    code: int = 1
    own_error: MylibError | None = None

    def error(self) -> RunFailed:
        summary, traceback = redact_text(self.summary), redact_text(self.traceback)
        message = f"{summary}\n\n{traceback}".rstrip()
        return RunFailed(message, self.rank, traceback, self.own_error)


def raised(ended: wire.Ended) -> Cause:
    summary = f"Rank {ended.rank} failed: {ended.error}"
    return Cause(
        ended.rank, summary, ended.traceback, ended.is_secondary, ended.code, ended.own_error
    )


def died(exited: wire.Exited, log: Sequence[str]) -> Cause:
    """For a worker that exited without reporting how it ended."""
    if exited.code == -signal.SIGKILL:
        how = (
            "was killed (SIGKILL), most likely for lack of memory. Use a smaller micro-batch, a "
            "higher ZeRO stage or offload; mylib.plan() estimates what fits."
        )
    elif exited.code < 0:
        how = f"was ended by signal {-exited.code} ({signal.strsignal(-exited.code)})."
    else:
        how = f"exited with code {exited.code} before its work was done."
    details = [main_stack(exited.dump)] if exited.dump else []
    if log:
        details.append("\n".join(["Its last output:", *log[-_LOG_LINES:]]))
    code = 128 - exited.code if exited.code < 0 else exited.code or 1
    return Cause(exited.rank, f"Rank {exited.rank} {how}", "\n\n".join(details), code=code)


def stalled(seconds: float, stacks: Mapping[int, str]) -> Cause:
    rank = _straggler(stacks)
    who = "The run" if rank is None else f"Rank {rank}"
    summary = f"{who} stalled: no step and no output for {seconds:g} s, the stall_timeout."
    return Cause(rank, summary, describe_stacks(stacks))


def first(causes: Sequence[Cause], stacks: Mapping[int, str]) -> Cause:
    """The earliest root cause. If all are secondary, it adds where the other ranks are stuck."""
    if cause := next((cause for cause in causes if not cause.is_secondary), None):
        return cause
    effect = causes[0]
    silent = {rank: stack for rank, stack in stacks.items() if all(rank != c.rank for c in causes)}
    details = f"{effect.traceback}\n{describe_stacks(silent)}".rstrip()
    return replace(effect, traceback=details, is_secondary=False)


def _straggler(stacks: Mapping[int, str]) -> int | None:
    """The first rank that isn't just waiting for the others."""
    busy = (r for r, stack in stacks.items() if not any(p in stack for p in _WAITING_FOR_PEERS))
    return min(busy, default=None)


def main_stack(dump: str) -> str:
    """The main thread's part of a faulthandler dump, in a traceback's order and with its lines."""
    threads = [frames for block in dump.split("\n\n") if (frames := _FRAME.findall(block))]
    if not threads:
        return "  (no Python stack: the process is starting, exiting or suspended)"
    lines: list[str] = []
    for file, number, function in reversed(threads[-1]):
        if lines or not any(ours in file for ours in _OUR_FRAMES):
            lines.append(f'  File "{file}", line {number}, in {function}')
            if source := linecache.getline(file, int(number)).strip():
                lines.append(f"    {source}")
    return redact_text("\n".join(lines)) or "  (in mylib's launcher)"
