"""Collectives over shared memory, gloo and NCCL, and the checks that keep the ranks in step."""

from importlib import import_module
from typing import TYPE_CHECKING

from mylib.comm.group import Group, group_for
from mylib.comm.transport import Pending, Work
from mylib.comm.world import join, local_device

__all__ = ["Group", "Pending", "Work", "group_for", "join", "local_device"]

if not TYPE_CHECKING:
    # DeepSpeed's names here, such as get_rank.
    __getattr__ = import_module("mylib.compat.aliases").fallback(__name__)
