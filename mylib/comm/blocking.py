"""What a thread is blocked on, as far as its Python stack shows."""

import dis
import sys
import traceback
from contextlib import suppress

import torch.distributed as dist

_PEER_ARGUMENTS = {"send": "dst", "recv": "src"}


def ranks_awaited_by(thread: int) -> list[int]:
    """Those that must take part in the call of torch.distributed that it is in, if it is in one."""
    stack = traceback.walk_stack(top) if (top := sys._current_frames().get(thread)) else ()
    calls = [frame for frame, _ in stack if frame.f_globals is vars(dist.distributed_c10d)]
    if not calls:
        return []
    name, arguments = calls[-1].f_code.co_name, calls[-1].f_locals
    if (peer := arguments.get(_PEER_ARGUMENTS.get(name, ""))) is not None:
        return [peer]
    with suppress(KeyError, TypeError, ValueError):  # Not a group that this rank is in.
        group = arguments.get("group") or dist.group.WORLD
        return list(arguments.get("ranks") or dist.get_process_group_ranks(group))
    return []


def waits_for_work(thread: int) -> bool:
    """Whether it is in the `wait` of an asynchronous call, which has no frame of its own."""
    top = sys._current_frames().get(thread)
    if top is None:
        return False
    # By its bytecode, as a function that came from a notebook has no source here.
    done = (each for each in dis.get_instructions(top.f_code) if each.offset <= top.f_lasti)
    names = [each.argval for each in done if each.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    return names[-1:] == ["wait"]
