"""Finding, checking and exporting checkpoints. docs/checkpoint-format.md describes their files.

Importing this loads no torch, so that a notebook's panel can look into a folder.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mylib.checkpoint.folder import Save, newest, saves
from mylib.checkpoint.verifying import verify

if TYPE_CHECKING:
    from mylib.checkpoint.exporting import export, read_state_dict

__all__ = ["Save", "export", "newest", "read_state_dict", "saves", "verify"]


def __getattr__(name: str) -> object:
    if name in __all__:
        return getattr(import_module("mylib.checkpoint.exporting"), name)
    raise AttributeError(f"module 'mylib.checkpoint' has no attribute {name!r}")
