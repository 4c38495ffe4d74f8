"""Folders with a fixed name in a place that all users share, such as /tmp."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path


def is_own(folder: Path) -> bool:
    """Whether only this user can have put anything there. Anybody may plant a link or a folder."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    is_users = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    return is_users and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def make_private(folder: Path) -> None:
    """Makes the folder if need be, and lets no other user in. Raises OSError if it can't."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_own(folder):
        raise PermissionError("it belongs to another user, or others can write to it")
    folder.chmod(0o700)


def hide_torchs_cache() -> None:
    """torch keeps compiled models in the temporary folder, where it lets every user read them."""
    with suppress(OSError):
        for folder in filter(is_own, Path(tempfile.gettempdir()).glob("torchinductor_*")):
            folder.chmod(0o700)
