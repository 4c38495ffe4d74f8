"""A folder of saves: `FOLDER/TAG/save-NUMBER/`, numbered across tags in the order they began.

This finds them, `verifying` checks their bytes, and `lifecycle` makes and deletes them.

A tag's folder may also hold a save of DeepSpeed's, which is read and never written or deleted.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal

from mylib.checkpoint import files
from mylib.checkpoint.deepspeed import shards
from mylib.checkpoint.deepspeed.archive import DamagedFile
from mylib.checkpoint.deepspeed.layout import Layout
from mylib.checkpoint.manifest import (
    MAX_MANIFEST_BYTES,
    Damaged,
    Manifest,
    Unreadable,
)
from mylib.errors import CheckpointError

MANIFEST = "manifest.json"
MARKER = "incomplete"
LATEST = "latest"
FOLLOWS = "follows-deepspeed"  # The fingerprint of the save that DeepSpeed had left in its tag.
_SAVE = re.compile(r"save-([0-9]{6,18})")
_STEP_TAG = re.compile(r"global_step[0-9]+")

Folder = str | os.PathLike[str]
Status = Literal["complete", "interrupted", "damaged", "unsupported"]


@dataclass(frozen=True)
class Save:
    """One save. Nothing is read until it is asked for."""

    path: Path

    @property
    def tag(self) -> str:
        return self.path.parent.name

    @property
    def step(self) -> int:
        return self._manifest.summary.step

    @property
    def status(self) -> Status:
        """From the manifest alone. `verify` reads the rest."""
        if isinstance(self._parsed, Manifest):
            return "complete"
        if isinstance(self._parsed, Unreadable):
            return "damaged"  # An interrupted save would be swept away.
        return "interrupted" if is_marked(self) else "damaged"

    @property
    def _manifest(self) -> Manifest:
        with blaming(self, MANIFEST):
            if isinstance(self._parsed, Damaged):
                raise self._parsed
            return self._parsed

    @cached_property
    def _parsed(self) -> Manifest | Damaged:
        try:
            return Manifest.decode(files.read_whole(self.path / MANIFEST, MAX_MANIFEST_BYTES))
        except Damaged as damage:
            return damage


@dataclass(frozen=True)
class DeepSpeedSave(Save):
    """Its path is the tag's folder. DeepSpeed leaves no marker, so an unfinished one is damaged."""

    needs_optimizer: bool = True

    @property
    def tag(self) -> str:
        return self.path.name

    @property
    def status(self) -> Status:
        if isinstance(self._layout, shards.OtherLayout):
            return "unsupported"
        return "complete" if isinstance(self._layout, Layout) else "damaged"

    @cached_property
    def _parsed(self) -> Manifest | Damaged:
        return self._layout.manifest if isinstance(self._layout, Layout) else self._layout

    @cached_property
    def _layout(self) -> Layout | Damaged:
        try:
            return Layout(shards.read(self.path, names_in(self.path), self.needs_optimizer))
        except Damaged as damage:
            return damage
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            problem = f"isn't laid out as DeepSpeed's saves are ({error!r:.200})"
            return DamagedFile(self.path, problem)


def layout_of(save: DeepSpeedSave) -> Layout:
    with blaming(save, ""):
        if isinstance(save._layout, Damaged):
            raise save._layout
        return save._layout


def top_of(save: Save) -> Path:
    """The folder that was given to `save_checkpoint`."""
    return save.path.parent if isinstance(save, DeepSpeedSave) else save.path.parents[1]


def holds_deepspeeds(top: Path) -> bool:
    return bool(_deepspeeds_under(top))


def manifest_of(save: Save) -> Manifest:
    """Not a property of Save, whose public face must outlast this version of the format."""
    return save._manifest


def saves(folder: Folder) -> list[Save]:
    """The saves in a folder, newest first, whatever their status.

    The folder may also be that of one tag, or of one save.
    """
    top = as_path(folder)
    if found := _of_all_tags(top) or _of_tag(top):
        return found
    return [Save(top)] if data_file(0, 0) in names_in(top) else []


def newest(folder: Folder, tag: str | int | None = None) -> Save | None:
    """The save that a load would choose. Damage is an error, never a reason to go further back."""
    top = as_path(folder)
    found = saves(top) if tag is None else _of_tag(tag_folder(top, tag))
    for save in found:
        if isinstance(save, DeepSpeedSave):
            if tag is not None or top == save.path or save.tag == _latest_tag(top):
                return save
        elif save.status != "interrupted":
            chosen = tag is not None or top in (save.path, save.path.parent)
            if manifest_of(save).summary.latest or chosen:
                return save
    if theirs := [save.tag for save in found if isinstance(save, DeepSpeedSave)]:
        # Starting afresh would be taken for a resume.
        raise CheckpointError(
            f"{top} holds a DeepSpeed checkpoint, but no file named {LATEST} there says which to "
            f"load. Give its tag, or write the tag into that file: {', '.join(theirs[:5])}."
        )
    return None


def require(folder: Folder, tag: str | int | None = None) -> Save:
    if save := newest(folder, tag):
        return save
    top = as_path(folder)
    wanted = "no checkpoint" if tag is None else f"no checkpoint tagged {str(tag)!r}"
    if tags := _complete_tags(saves(top)):
        raise CheckpointError(f"There is {wanted} to load in {top}. Name one of its tags: {tags}.")
    state = "has no complete save" if top.is_dir() else "isn't a folder"
    raise CheckpointError(f"There is {wanted} to load: {top} {state}.")


@contextmanager
def blaming(save: Save, name: str) -> Iterator[None]:
    """Turns damage into the error that users see, with the saves that they could load instead."""
    try:
        yield
    except Damaged as damage:
        others = ""
        if isinstance(save, DeepSpeedSave) or _SAVE.fullmatch(save.path.name):
            with suppress(CheckpointError):
                found = _of_all_tags(top_of(save))
                others = _complete_tags(each for each in found if each.path != save.path)
        cure = "There is no other save there."
        if isinstance(damage, shards.OtherLayout):
            cure = damage.cure
        elif isinstance(save, DeepSpeedSave):
            cure = "Copy every rank's files again, from every machine that saved"
            cure += f", or load another by its tag: {others}." if others else "."
        elif others:
            # A run that resumes by itself has no way to name a tag.
            cure = f"Move {save.path.name} out of the folder, or load another by its tag: {others}."
        path = damage.path if isinstance(damage, DamagedFile) else save.path / name
        raise CheckpointError(
            f"The checkpoint {save.tag!r} can't be used: {path} {damage}. {cure}"
        ) from None


def as_path(folder: Folder) -> Path:
    if not isinstance(folder, str | os.PathLike) or "\0" in os.fspath(folder) or folder == "":
        raise CheckpointError(f"A checkpoint folder must be a path, not {folder!r}.")
    if url := re.match(r"dbfs:/|[a-z][a-z0-9]+://", os.fspath(folder)):
        # The rest of a URL may hold a password.
        raise CheckpointError(
            f"{url[0]}... is a URL, and checkpoints need a folder. Give the path where that "
            "storage is mounted, such as /Volumes/... or /dbfs/... on Databricks."
        )
    return Path(folder).expanduser().absolute()


def tag_folder(top: Path, tag: str | int) -> Path:
    name = str(tag)
    is_one_name = name.isprintable() and not re.search(r"[/\\]", name) and name.strip(".")
    if not is_one_name or len(name.encode()) > 255 or _SAVE.fullmatch(name):
        raise CheckpointError(
            f"The tag {name!r} isn't allowed. A tag is the name of one folder inside {top}, such "
            "as 'best' or 'epoch-3', and not of the form 'save-000001'."
        )
    if Path(os.path.realpath(top / name)).parent != Path(os.path.realpath(top)):
        raise CheckpointError(
            f"The tag {name!r} is a link that leaves {top}. Give the folder it points to instead."
        )
    return top / name


def step_tag(step: int) -> str:
    return f"global_step{step}"


def is_step_tag(tag: str) -> bool:
    return _STEP_TAG.fullmatch(tag) is not None


def data_file(rank: int, index: int) -> str:
    return f"rank-{rank}-{index:04d}.safetensors"


def _of_all_tags(top: Path) -> list[Save]:
    """Both libraries rewrite `latest` as they save, so it says whose save is the newer.

    The files' times can't, as a copy changes them.
    """
    latest, theirs = _latest_tag(top), _deepspeeds_under(top)
    first = [save for save in theirs if save.tag == latest and not _has_latest(_after(save))]
    return [*first, *saves_under(top), *(save for save in theirs if save not in first)]


def _of_tag(home: Path) -> list[Save]:
    ours = _newest_first(_saves_in(home))
    if not shards.is_save(names_in(home)):
        return ours
    theirs = DeepSpeedSave(home)
    return [*ours, theirs] if _after(theirs) else [theirs, *ours]


def _deepspeeds_under(top: Path) -> list[DeepSpeedSave]:
    """Newest first. Nothing is deleted through these, so links count."""
    homes = [Path(each) for each in _entries(top) if each.is_dir() and os.access(each, os.R_OK)]
    found = [DeepSpeedSave(home) for home in homes if shards.is_save(names_in(home))]

    def age(save: DeepSpeedSave) -> tuple[int, float]:
        step = int(save.tag.removeprefix("global_step")) if is_step_tag(save.tag) else -1
        return step, save.path.stat().st_mtime

    return sorted(found, key=age, reverse=True)


def _after(theirs: DeepSpeedSave) -> list[Save]:
    """The saves that mylib has made under its tag since."""

    def follows(save: Save) -> bool:
        with suppress(Damaged):
            noted = files.read_whole(save.path / FOLLOWS, files.PAGE)
            return noted == shards.fingerprint(theirs.path).encode()
        return False

    return [
        save for save in _saves_in(theirs.path) if save.status != "interrupted" and follows(save)
    ]


def _has_latest(found: list[Save]) -> bool:
    """A damaged one counts, so that a load reports it."""
    return any(save.status == "damaged" or manifest_of(save).summary.latest for save in found)


def _latest_tag(top: Path) -> str | None:
    with suppress(Damaged):
        return files.read_whole(top / LATEST, files.PAGE).decode(errors="replace").strip()
    return None


def saves_under(top: Path) -> list[Save]:
    # A folder that is closed to us, such as lost+found, holds no save of ours.
    homes = [home for home in _folders_in(top) if os.access(home, os.R_OK)]
    return _newest_first(save for home in homes for save in _saves_in(home))


def _saves_in(home: Path) -> list[Save]:
    return [Save(path) for path in _folders_in(home) if _SAVE.fullmatch(path.name)]


def _newest_first(found: Iterable[Save]) -> list[Save]:
    return sorted(found, key=lambda save: (number_of(save), save.tag), reverse=True)


def is_marked(save: Save) -> bool:
    """The marker is the first file to be made and the last to go, so no file at all counts too."""
    names = names_in(save.path)
    return MARKER in names or not names


def number_of(save: Save) -> int:
    return int(save.path.name.removeprefix("save-"))


def _folders_in(folder: Path) -> list[Path]:
    """Links are left out: deleting through one would reach outside the folder."""
    return [Path(entry) for entry in _entries(folder) if entry.is_dir(follow_symlinks=False)]


def names_in(folder: Path) -> list[str]:
    return [entry.name for entry in _entries(folder)]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CheckpointError(f"The folder {folder} can't be read: {error.strerror}.") from error


def _complete_tags(candidates: Iterable[Save]) -> str:
    complete = (save for save in candidates if save.status == "complete")
    return ", ".join(f"{save.tag} (step {save.step})" for save in islice(complete, 5))
