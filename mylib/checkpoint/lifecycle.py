"""Beginning, committing and deleting a save, so that a power cut at any point damages none.

A save is never changed, and it counts from the moment its manifest is whole. While it is being
written or deleted it holds a marker, which is how an interrupted save differs from a damaged one.
"""

import warnings
from contextlib import suppress
from pathlib import Path

from mylib.checkpoint import files
from mylib.checkpoint.claims import Holder
from mylib.checkpoint.deepspeed import shards
from mylib.checkpoint.folder import (
    FOLLOWS,
    LATEST,
    MANIFEST,
    MARKER,
    DeepSpeedSave,
    Save,
    is_marked,
    is_step_tag,
    manifest_of,
    names_in,
    newest,
    number_of,
    saves_under,
    tag_folder,
)
from mylib.checkpoint.manifest import (
    Damaged,
    Manifest,
)
from mylib.errors import CheckpointError


def begin(top: Path, tag: str) -> Save:
    """Makes a fresh folder for a save, after clearing away what interrupted ones have left."""
    home = tag_folder(top, tag)
    existing = saves_under(top)
    for save in existing:
        # Under any other tag, another run may be writing at this moment.
        ours = save.tag == tag or is_step_tag(save.tag)
        if ours and is_marked(save) and save.status == "interrupted":
            _check_abandoned(save)
            discard(save)
    save = Save(home / f"save-{number_of(existing[0]) + 1 if existing else 1:06d}")
    if tag == LATEST and home.is_file():
        home.unlink()
    try:
        save.path.mkdir(parents=True)
    except FileExistsError:
        if save.path.is_dir():
            raise in_use(top, f"has just begun {save.path}") from None
        raise
    try:
        files.write(save.path / MARKER, [str(Holder.now()).encode()])
        if shards.is_save(names_in(home)):
            files.write(save.path / FOLLOWS, [shards.fingerprint(home).encode()])
        files.sync_folders(save.path)
    except OSError:
        discard(save)
        raise
    return save


def _check_abandoned(save: Save) -> None:
    if any(save.path.glob("rank-*.failed")):
        return
    with suppress(Damaged):
        marker = files.read_whole(save.path / MARKER, files.PAGE).decode(errors="replace")
        if (writer := Holder.parse(marker)) and writer.is_another_process_here:
            raise in_use(save.path.parents[1], f"(process {writer.pid}) is writing {save.path}")


def in_use(top: Path, sign: str) -> CheckpointError:
    return CheckpointError(
        f"Another job or engine {sign}. Two that save to {top} would replace each other's saves, "
        "so this one wasn't made. Give each a folder of its own."
    )


def last_of_series(top: Path, tag: str) -> Save | None:
    """The save that a new one under this tag would follow. All `global_stepN` are one series."""
    for save in saves_under(top):
        is_same = save.tag == tag or (is_step_tag(tag) and is_step_tag(save.tag))
        if is_same and save.status == "complete":
            return save
    return None


def last_number(top: Path) -> int:
    """That of the newest save that isn't going to be swept away, or 0."""
    return next((number_of(save) for save in saves_under(top) if save.status != "interrupted"), 0)


def replaces_latest(save: Save) -> bool:
    """Whether a load would now choose an earlier save of this tag, which is about to go."""
    for other in saves_under(save.path.parents[1]):
        if other.status == "complete" and manifest_of(other).summary.latest:
            return other.tag == save.tag
    return False


def is_begun(save: Save) -> bool:
    """Whether it is still between `begin` and the end of `commit`, and hasn't been deleted."""
    return (save.path / MARKER).exists()


def commit(save: Save, manifest: Manifest) -> None:
    """Follows the syncs of the save's other files. When it returns, a power cut loses nothing."""
    files.sync_path(save.path)
    files.write(save.path / MANIFEST, [manifest.encode()])
    files.sync_path(save.path)
    if manifest.summary.latest:
        _point_latest_at(save)
    (save.path / MARKER).unlink()
    files.sync_path(save.path)


def withdraw(save: Save) -> None:
    """Takes back a save that failed, at whatever point, and gives its space back."""
    top = save.path.parents[1]
    discard(save)
    with suppress(OSError, Damaged, CheckpointError):
        if files.read_whole(top / LATEST, files.PAGE) == save.tag.encode():
            if (earlier := newest(top)) is None:
                (top / LATEST).unlink()
            elif not isinstance(earlier, DeepSpeedSave):  # The file names that one already.
                _point_latest_at(earlier)


def _point_latest_at(save: Save) -> None:
    """Scripts that find no DeepSpeed `latest` file start from scratch, so it is never absent."""
    top, draft = save.path.parents[1], save.path / LATEST
    if not (top / LATEST).is_dir():  # A tag may have that name.
        draft.unlink(missing_ok=True)
        files.write(draft, [save.tag.encode()])
        files.replace(top / LATEST, draft)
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
    found = saves_under(new.path.parents[1])
    older = [save for save in found if spared < number_of(save) < number_of(new)]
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
            files.write(save.path / MARKER, ())
            files.sync_path(save.path)
        (save.path / MANIFEST).unlink(missing_ok=True)
        with suppress(OSError):
            files.sync_path(save.path)
        for name in set(names_in(save.path)) - {MARKER}:
            (save.path / name).unlink(missing_ok=True)
        (save.path / MARKER).unlink(missing_ok=True)
        save.path.rmdir()
    except FileNotFoundError:
        pass
    except OSError as error:
        warnings.warn(f"{save.path} couldn't be deleted: {error}", stacklevel=2)
    with suppress(OSError):
        save.path.parent.rmdir()
