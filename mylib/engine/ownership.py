"""Which engine a `checkpoint.dir` belongs to, among those of this process.

The newest has it, since that is what running a notebook's cell again makes. An older engine that is
used after that shows that there are two at once, and is refused before it can take a save.
"""

import gc
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.hooks import RemovableHandle

from mylib.checkpoint.claims import Claim
from mylib.errors import CheckpointError

if TYPE_CHECKING:
    from mylib.engine.engine import Engine

_owners: dict[Path, list["Ownership"]] = {}  # By folder, oldest first.
os.register_at_fork(after_in_child=_owners.clear)


class Ownership:
    """It ends with `release`, or when its engine is collected."""

    def __init__(self, engine: "Engine", top: Path, resumes: bool) -> None:
        self._engine = weakref.ref(engine)
        self._top = top.resolve()
        self._trains, self._resumes = engine.optimizer is not None, resumes
        self._has_stepped = False
        self._claim: Claim | None = None
        self._hook: RemovableHandle | None = None
        if any(other._trains != self._trains for other in self._others()):
            gc.collect()
            # The one with no optimizer, such as a frozen reference, would get the other's weights.
            if any(other._trains != self._trains for other in self._others()):
                raise self._refusal()
        if self._trains:
            for other in list(_owners.get(self._top, ())):
                other._hand_over()
            if engine.group.rank == 0:
                self._claim = Claim(self._top)
        _owners.setdefault(self._top, []).append(self)
        weakref.finalize(engine, self.release)

    def check(self, stepping: bool = False) -> None:
        owners = _owners.get(self._top, [])
        if self in owners[:-1] and self._trains:
            raise self._refusal()
        self._has_stepped |= stepping

    def release(self) -> None:
        if self in (owners := _owners.get(self._top, [])):
            owners.remove(self)
        if self._claim is not None:
            self._claim.release()
        if self._hook is not None:
            self._hook.remove()

    def _others(self) -> list["Ownership"]:
        return [other for other in _owners.get(self._top, ()) if other._is_in_use()]

    def _is_in_use(self) -> bool:
        return (engine := self._engine()) is not None and not engine.state.retired

    def _hand_over(self) -> None:
        if self._claim is not None:
            self._claim.release()
        engine = self._engine()
        if engine is None or engine.state.retired:
            self.release()
        elif self._resumes and not self._has_stepped and self._hook is None:
            # One that never steps, such as a teacher, would run on the other's saved weights.
            self._hook = engine.module.register_forward_pre_hook(self._check_forward)

    def _check_forward(self, *_: Any) -> None:
        if self in _owners.get(self._top, [])[:-1]:
            gc.collect()
            if self._is_in_use():
                self.check()
            self.release()

    def _refusal(self) -> CheckpointError:
        return CheckpointError(
            f"Two engines have the same checkpoint.dir, {self._top}, so one would be given the "
            "other's weights. Give each engine that trains a folder of its own, and leave the "
            "checkpoint block out for one that doesn't. If the earlier engine is finished with, "
            "call its destroy() first."
        )
