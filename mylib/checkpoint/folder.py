"""A folder of saves: `FOLDER/TAG/save-NUMBER/`, numbered across tags in the order they began.

A save is never changed, and it counts from the moment its manifest is whole. While it is being
written or deleted it holds a marker, which is how an interrupted save differs from a damaged one.

A tag's folder may also hold a save of DeepSpeed's, which is read and never written or deleted.
"""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Literal, TypeVar

from mylib.checkpoint import files, parts
from mylib.checkpoint.claims import Holder
from mylib.checkpoint.deepspeed import shards
from mylib.checkpoint.deepspeed.archive import DamagedFile, Record
from mylib.checkpoint.deepspeed.layout import Layout
from mylib.checkpoint.manifest import (
    MAX_MANIFEST_BYTES,
    Contents,
    Damaged,
    Extent,
    Manifest,
    Unreadable,
)
from mylib.errors import CheckpointError

MANIFEST = "manifest.json"
_MARKER = "incomplete"
_LATEST = "latest"
_FOLLOWS = "follows-deepspeed"  # The fingerprint of the save that DeepSpeed had left in its tag.
_SAVE = re.compile(r"save-([0-9]{6,18})")
_STEP_TAG = re.compile(r"global_step[0-9]+")
_FILES_AT_ONCE = 4  # One reader leaves a disk, and more so a cloud mount, mostly idle.

Folder = str | os.PathLike[str]
Status = Literal["complete", "interrupted", "damaged", "unsupported"]
T = TypeVar("T")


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
        return "interrupted" if _is_marked(self) else "damaged"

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
            return Layout(shards.read(self.path, _names_in(self.path), self.needs_optimizer))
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
    return [Save(top)] if data_file(0, 0) in _names_in(top) else []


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
            f"{top} holds a DeepSpeed checkpoint, but no file named {_LATEST} there says which to "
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


def verify(folder: Folder, tag: str | int | None = None) -> Save:
    """Checks every byte of the save that a load would choose, and returns it."""
    return check_whole(require(folder, tag))


def check_whole(save: Save) -> Save:
    check_sizes(save)
    check_share(save, 0, 1)
    return save


def part_of(save: Save, rank: int) -> Contents:
    """The files and the pieces of one of the ranks that wrote a save of version 3."""
    manifest = manifest_of(save)
    with blaming(save, parts.index_file(rank)):
        return parts.read_index(save.path, manifest, rank)


def check_sizes(save: Save, rank: int = 0, ranks: int = 1) -> None:
    """Of all the files or, in version 3, of one rank's share of the parts."""
    manifest = manifest_of(save)
    shares = (part_of(save, each) for each in _share(range(len(manifest.parts)), rank, ranks))
    for contents in chain([manifest.contents], shares):
        for name, file in contents.files.items():
            with blaming(save, name):
                if (size := files.size_of(save.path / name)) != file.nbytes:
                    raise Damaged(f"has {size:,} bytes instead of {file.nbytes:,}")


def check_share(save: Save, rank: int, ranks: int) -> None:
    """Checks one rank's share of a save's bytes. The ranks' shares add up to all of it."""
    if isinstance(save, DeepSpeedSave):
        # Records differ greatly in size, so the ranks take them in turn, the largest first.
        records = sorted(layout_of(save).records, key=lambda record: -record.nbytes)
        check_records(save, records[rank::ranks])
        return
    manifest = manifest_of(save)
    _check_extents(save, _share(manifest.contents.extents(), rank, ranks))
    for each in _share(range(len(manifest.parts)), rank, ranks):
        _check_extents(save, part_of(save, each).extents())


def _share(items: Sequence[T], rank: int, ranks: int) -> Sequence[T]:
    return items[len(items) * rank // ranks : len(items) * (rank + 1) // ranks]


def _check_extents(save: Save, extents: Sequence[Extent]) -> None:
    by_file = [list(run) for _, run in groupby(extents, key=lambda extent: extent.file)]
    with ThreadPoolExecutor(_FILES_AT_ONCE, "mylib-check") as threads:
        list(threads.map(partial(_check_file, save), by_file))


def check_records(save: DeepSpeedSave, records: Iterable[Record]) -> None:
    with blaming(save, ""), ThreadPoolExecutor(_FILES_AT_ONCE, "mylib-check") as threads:
        list(threads.map(Record.check, records))


def _check_file(save: Save, extents: list[Extent]) -> None:
    with blaming(save, extents[0].file), closing(files.Source(save.path)) as source:
        source.check(extents)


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


def begin(top: Path, tag: str) -> Save:
    """Makes a fresh folder for a save, after clearing away what interrupted ones have left."""
    home = tag_folder(top, tag)
    existing = _saves_under(top)
    for save in existing:
        # Under any other tag, another run may be writing at this moment.
        ours = save.tag == tag or is_step_tag(save.tag)
        if ours and _is_marked(save) and save.status == "interrupted":
            _check_abandoned(save)
            discard(save)
    save = Save(home / f"save-{_number(existing[0]) + 1 if existing else 1:06d}")
    if tag == _LATEST and home.is_file():
        home.unlink()
    try:
        save.path.mkdir(parents=True)
    except FileExistsError:
        if save.path.is_dir():
            raise in_use(top, f"has just begun {save.path}") from None
        raise
    try:
        files.write(save.path / _MARKER, [str(Holder.now()).encode()])
        if shards.is_save(_names_in(home)):
            files.write(save.path / _FOLLOWS, [shards.fingerprint(home).encode()])
        files.sync_folders(save.path)
    except OSError:
        discard(save)
        raise
    return save


def _check_abandoned(save: Save) -> None:
    if any(save.path.glob("rank-*.failed")):
        return
    with suppress(Damaged):
        marker = files.read_whole(save.path / _MARKER, files.PAGE).decode(errors="replace")
        if (writer := Holder.parse(marker)) and writer.is_another_process_here:
            raise in_use(save.path.parents[1], f"(process {writer.pid}) is writing {save.path}")


def in_use(top: Path, sign: str) -> CheckpointError:
    return CheckpointError(
        f"Another job or engine {sign}. Two that save to {top} would replace each other's saves, "
        "so this one wasn't made. Give each a folder of its own."
    )


def last_of_series(top: Path, tag: str) -> Save | None:
    """The save that a new one under this tag would follow. All `global_stepN` are one series."""
    for save in _saves_under(top):
        is_same = save.tag == tag or (is_step_tag(tag) and is_step_tag(save.tag))
        if is_same and save.status == "complete":
            return save
    return None


def last_number(top: Path) -> int:
    """That of the newest save that isn't going to be swept away, or 0."""
    return next((_number(save) for save in _saves_under(top) if save.status != "interrupted"), 0)


def replaces_latest(save: Save) -> bool:
    """Whether a load would now choose an earlier save of this tag, which is about to go."""
    for other in _saves_under(save.path.parents[1]):
        if other.status == "complete" and manifest_of(other).summary.latest:
            return other.tag == save.tag
    return False


def is_begun(save: Save) -> bool:
    """Whether it is still between `begin` and the end of `commit`, and hasn't been deleted."""
    return (save.path / _MARKER).exists()


def commit(save: Save, manifest: Manifest) -> None:
    """Follows the syncs of the save's other files. When it returns, a power cut loses nothing."""
    files.sync_path(save.path)
    files.write(save.path / MANIFEST, [manifest.encode()])
    files.sync_path(save.path)
    if manifest.summary.latest:
        _point_latest_at(save)
    (save.path / _MARKER).unlink()
    files.sync_path(save.path)


def withdraw(save: Save) -> None:
    """Takes back a save that failed, at whatever point, and gives its space back."""
    top = save.path.parents[1]
    discard(save)
    with suppress(OSError, Damaged, CheckpointError):
        if files.read_whole(top / _LATEST, files.PAGE) == save.tag.encode():
            if (earlier := newest(top)) is None:
                (top / _LATEST).unlink()
            elif not isinstance(earlier, DeepSpeedSave):  # The file names that one already.
                _point_latest_at(earlier)


def _point_latest_at(save: Save) -> None:
    """Scripts that find no DeepSpeed `latest` file start from scratch, so it is never absent."""
    top, draft = save.path.parents[1], save.path / _LATEST
    if not (top / _LATEST).is_dir():  # A tag may have that name.
        draft.unlink(missing_ok=True)
        files.write(draft, [save.tag.encode()])
        files.replace(top / _LATEST, draft)
        files.sync_path(top)


def prune(new: Save, keep: int | None, spared: int) -> None:
    """Follows `commit`, and may be cut short at any point. The next one does the same work."""
    for save in _superseded(new, keep, spared):
        discard(save)


def _superseded(new: Save, keep: int | None, spared: int) -> list[Save]:
    """The earlier saves that a complete one replaces, and those beyond `keep`.

    `keep` spares tags that the user named, and the save that a load would choose. Saves numbered
    up to `spared` are an earlier run's, and all stay.
    """
    found = _saves_under(new.path.parents[1])
    older = [save for save in found if spared < _number(save) < _number(new)]
    replaced = [save for save in older if save.tag == new.tag]
    if keep is None:
        return replaced
    others = [save for save in older if save.tag != new.tag]
    complete = [save for save in (new, *others) if save.status == "complete"]
    chosen = next((save for save in complete if manifest_of(save).summary.latest), None)
    by_step = [save for save in complete if is_step_tag(save.tag)]
    return replaced + [save for save in by_step[keep:] if save is not chosen]


def discard(save: Save) -> None:
    """Failing to delete is no reason to stop training, or to hide the error that led here."""
    try:
        # With these syncs, a power cut leaves the save whole or interrupted, and never damaged.
        with suppress(OSError):
            files.write(save.path / _MARKER, ())
            files.sync_path(save.path)
        (save.path / MANIFEST).unlink(missing_ok=True)
        with suppress(OSError):
            files.sync_path(save.path)
        for name in set(_names_in(save.path)) - {_MARKER}:
            (save.path / name).unlink(missing_ok=True)
        (save.path / _MARKER).unlink(missing_ok=True)
        save.path.rmdir()
    except FileNotFoundError:
        pass
    except OSError as error:
        warnings.warn(f"{save.path} couldn't be deleted: {error}", stacklevel=2)
    with suppress(OSError):
        save.path.parent.rmdir()


def _of_all_tags(top: Path) -> list[Save]:
    """Both libraries rewrite `latest` as they save, so it says whose save is the newer.

    The files' times can't, as a copy changes them.
    """
    latest, theirs = _latest_tag(top), _deepspeeds_under(top)
    first = [save for save in theirs if save.tag == latest and not _has_latest(_after(save))]
    return [*first, *_saves_under(top), *(save for save in theirs if save not in first)]


def _of_tag(home: Path) -> list[Save]:
    ours = _newest_first(_saves_in(home))
    if not shards.is_save(_names_in(home)):
        return ours
    theirs = DeepSpeedSave(home)
    return [*ours, theirs] if _after(theirs) else [theirs, *ours]


def _deepspeeds_under(top: Path) -> list[DeepSpeedSave]:
    """Newest first. Nothing is deleted through these, so links count."""
    homes = [Path(each) for each in _entries(top) if each.is_dir() and os.access(each, os.R_OK)]
    found = [DeepSpeedSave(home) for home in homes if shards.is_save(_names_in(home))]

    def age(save: DeepSpeedSave) -> tuple[int, float]:
        step = int(save.tag.removeprefix("global_step")) if is_step_tag(save.tag) else -1
        return step, save.path.stat().st_mtime

    return sorted(found, key=age, reverse=True)


def _after(theirs: DeepSpeedSave) -> list[Save]:
    """The saves that mylib has made under its tag since."""

    def follows(save: Save) -> bool:
        with suppress(Damaged):
            noted = files.read_whole(save.path / _FOLLOWS, files.PAGE)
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
        return files.read_whole(top / _LATEST, files.PAGE).decode(errors="replace").strip()
    return None


def _saves_under(top: Path) -> list[Save]:
    # A folder that is closed to us, such as lost+found, holds no save of ours.
    homes = [home for home in _folders_in(top) if os.access(home, os.R_OK)]
    return _newest_first(save for home in homes for save in _saves_in(home))


def _saves_in(home: Path) -> list[Save]:
    return [Save(path) for path in _folders_in(home) if _SAVE.fullmatch(path.name)]


def _newest_first(found: Iterable[Save]) -> list[Save]:
    return sorted(found, key=lambda save: (_number(save), save.tag), reverse=True)


def _is_marked(save: Save) -> bool:
    """The marker is the first file to be made and the last to go, so no file at all counts too."""
    names = _names_in(save.path)
    return _MARKER in names or not names


def _number(save: Save) -> int:
    return int(save.path.name.removeprefix("save-"))


def _folders_in(folder: Path) -> list[Path]:
    """Links are left out: deleting through one would reach outside the folder."""
    return [Path(entry) for entry in _entries(folder) if entry.is_dir(follow_symlinks=False)]


def _names_in(folder: Path) -> list[str]:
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
