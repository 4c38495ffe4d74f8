"""Checking a save's files against its manifest, by one process or shared between the ranks."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, groupby
from typing import TypeVar

from mylib.checkpoint import files, parts
from mylib.checkpoint.deepspeed.archive import Record
from mylib.checkpoint.folder import (
    DeepSpeedSave,
    Folder,
    Save,
    blaming,
    layout_of,
    manifest_of,
    require,
)
from mylib.checkpoint.manifest import (
    Contents,
    Damaged,
    Extent,
)

_FILES_AT_ONCE = 4  # One reader leaves a disk, and more so a cloud mount, mostly idle.

T = TypeVar("T")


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
