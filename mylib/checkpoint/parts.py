"""Version 3, for many ranks: each rank lists its own pieces, in an index beside its data files.

Every rank has a piece of nearly every parameter, so one list of all pieces would grow as ranks
times parameters. The manifest then says only which rank has which elements of a tensor, and a
reader opens the indexes of the ranks that it needs.

An index is two lines of JSON. The first describes the tensors that begin on its rank, from which
rank 0 makes the manifest. The second lists the rank's files and pieces.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from pydantic import ValidationError

from mylib.checkpoint import files
from mylib.checkpoint.manifest import (
    MAX_MANIFEST_BYTES,
    Checksum,
    Contents,
    Count,
    Damaged,
    Extent,
    FileName,
    Manifest,
    Piece,
    Record,
    StoredFile,
    StoredPart,
    StoredTensor,
    checksum,
    merge,
)

# A save by this many ranks or fewer has one list of pieces, which more releases can open.
MOST_RANKS_IN_ONE_LIST = 64
_INDEXES_AT_ONCE = 16


class _Index(Record):
    files: dict[FileName, StoredFile]
    pieces: dict[str, dict[str, list[Piece]]]  # By key, then by name.


class Report(Record):
    """What a rank tells the others of its part. Its size doesn't depend on the model."""

    part: StoredPart
    first_line_bytes: Count
    first_line_checksum: Checksum
    numel: Count


def index_file(rank: int) -> str:
    return f"rank-{rank}.index"


def make_index(contents: Contents, rank: int) -> tuple[bytes, Report]:
    """From what one rank has written, each tensor with its `slicing`."""
    pieces: dict[str, dict[str, list[Piece]]] = {}
    begun: dict[str, dict[str, StoredTensor]] = {}
    for key, name, tensor in contents.each_tensor():
        pieces.setdefault(key, {})[name] = sorted(tensor.pieces)
        if not tensor.numel or 0 in tensor.elements_on(rank):
            begun.setdefault(key, {})[name] = tensor.model_copy(update={"pieces": []})
    index = _Index(files=contents.files, pieces=pieces)
    first_line = Contents(files={}, tensors=begun).model_dump_json().encode() + b"\n"
    text = first_line + index.model_dump_json().encode() + b"\n"
    # With the count of elements below, this shows that the ranks' pieces add up to every tensor.
    ours = _contents_of(index, contents, rank)
    nbytes = sum(file.nbytes for file in ours.files.values())
    return text, Report(
        part=StoredPart(nbytes=nbytes, index_bytes=len(text), index_checksum=checksum(text)),
        first_line_bytes=len(first_line),
        first_line_checksum=checksum(first_line),
        numel=sum(piece.length for _, _, tensor in ours.each_tensor() for piece in tensor.pieces),
    )


def collect_tensors(folder: Path, reports: Sequence[Report]) -> Contents:
    """The manifest's contents, from the first line of each rank's index."""

    def read(rank: int) -> Contents:
        report, name = reports[rank], index_file(rank)
        line = bytearray(report.first_line_bytes)
        try:
            with closing(files.Source(folder)) as source:
                source.read(
                    Extent(name, 0, len(line), report.first_line_checksum), memoryview(line)
                )
        except Damaged as damage:
            raise Damaged(
                f"has a file, {name}, that for rank 0 {damage}. Save to a folder that every "
                "machine shares"
            ) from None
        return Contents.model_validate_json(line)

    with ThreadPoolExecutor(_INDEXES_AT_ONCE, "mylib-index") as threads:
        contents = merge(list(threads.map(read, range(len(reports)))))
    if sum(each.numel for _, _, each in contents.each_tensor()) != sum(r.numel for r in reports):
        raise Damaged("has pieces that don't add up to its tensors")
    return contents


def read_index(folder: Path, manifest: Manifest, rank: int) -> Contents:
    """The files and the pieces of one rank."""
    part = manifest.parts[rank]
    text = files.read_whole(folder / index_file(rank), min(part.index_bytes, MAX_MANIFEST_BYTES))
    if checksum(text) != part.index_checksum:
        raise Damaged("doesn't match its checksum")
    try:
        index = _Index.model_validate_json(text.partition(b"\n")[2], strict=True)
    except ValidationError as error:
        raise Damaged(f"is invalid ({error.errors()[0]['msg']})") from None
    if sum(file.nbytes for file in index.files.values()) != part.nbytes:
        raise Damaged("lists files that don't add up to its rank's part")
    return _contents_of(index, manifest.contents, rank)


def _contents_of(index: _Index, described: Contents, rank: int) -> Contents:
    """It checks that the index has exactly this rank's elements of the `described` tensors."""
    tensors: dict[str, dict[str, StoredTensor]] = {}
    for key, name, tensor in described.each_tensor():
        elements, pieces = tensor.elements_on(rank), index.pieces.get(key, {}).get(name, [])
        if elements or pieces:
            ours = tensors.setdefault(key, {})[name] = tensor.model_copy(update={"pieces": pieces})
            ours.check_pieces(f"{key} {name!r}", elements)
    contents = Contents.model_construct(files=index.files, tensors=tensors)
    contents.check_files()
    return contents
