"""The manifest: what a save holds, and where. A manifest that parses is consistent with itself."""

import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import xxhash
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

# Version 2 adds encodings, and version 3 an index for each rank. A save has the lowest version that
# can describe it, which the most releases can open.
VERSION = 3

# The keys that tensors are filed under. The optimizer's are this prefix and torch's name for them.
WEIGHT, BUFFER, VALUE, OPTIMIZER = "weight", "buffer", "value", "optimizer."
GRADIENT = "gradient"
# Values that a save may hold: transformers' config as a dict, and modules' `get_extra_state`.
MODEL_CONFIG, ADAPTER, EXTRA_STATE = "model_config", "adapter", "extra_state"

MAX_PIECE_BYTES = 64 << 20
MAX_MANIFEST_BYTES = 1 << 30  # Enough to list some 50 TB of pieces.

# By torch's name: the size of an element, and the name in safetensors where there is one.
DTYPES: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    "uint8": (1, "U8"),
    "int8": (1, "I8"),
    "uint16": (2, "U16"),
    "int16": (2, "I16"),
    "uint32": (4, "U32"),
    "int32": (4, "I32"),
    "uint64": (8, "U64"),
    "int64": (8, "I64"),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float16": (2, "F16"),
    "bfloat16": (2, "BF16"),
    "float32": (4, "F32"),
    "float64": (8, "F64"),
    "complex64": (8, "C64"),
    "complex128": (16, None),
}

# Compact state is stored in blocks of this many elements. By each encoding's name: a block's bytes.
BLOCK = 32
CORRECTED = "corrected"
ENCODINGS = {"linear": 34, "first_moment": 34, "second_moment": 34, CORRECTED: 96}

# Every version opens like this, so that any release can tell a newer manifest from a damaged one.
_ENVELOPE = re.compile(rb'\{"checksum":"([0-9a-f]{16})",("version":([0-9]{1,9}),.*)', re.DOTALL)

Count = Annotated[int, Field(ge=0, lt=1 << 60)]
Checksum = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
FileName = Annotated[str, Field(pattern=r"^[0-9a-z-]{1,64}\.safetensors$")]


class Damaged(Exception):
    """Says what is wrong, in words that follow a file's name."""


class Unreadable(Damaged):
    """The file may well be whole, but it can't be read here and now."""


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


class Piece(NamedTuple):
    """Elements [start, start + length) of a flattened tensor, at a byte offset of a file."""

    start: Count
    length: Count
    file: str
    offset: Count
    checksum: Checksum


class Slicing(NamedTuple):
    """Element `i` of a flattened tensor is in the files of rank `(offset + i) // length`."""

    offset: Count
    length: Count

    def ranks_with(self, start: int, stop: int) -> range:
        first, last = ((self.offset + each) // self.length for each in (start, stop - 1))
        return range(first, last + 1) if start < stop else range(0)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class StoredTensor(Record):
    dtype: str
    shape: Annotated[tuple[Count, ...], Field(max_length=64)]
    pieces: list[Piece]
    encoding: str | None = None  # `dtype` is then that of the decoded values.
    slicing: Slicing | None = None  # In version 3, whose manifest lists no pieces.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][0]

    def nbytes_of(self, length: int) -> int:
        """Of a run of elements that starts on a block."""
        if self.encoding is None:
            return length * self.itemsize
        return -(-length // BLOCK) * ENCODINGS[self.encoding]

    def elements_on(self, rank: int) -> range:
        assert self.slicing is not None
        start = rank * self.slicing.length - self.slicing.offset
        return range(max(start, 0), min(start + self.slicing.length, self.numel))

    def check_pieces(self, label: str, elements: range) -> None:
        """They must be exactly those elements, in order."""
        if not self.has_valid_encoding():
            raise Damaged(f"gives {label} an impossible encoding")
        runs = [(piece.start - elements.start, piece.length) for piece in self.pieces]
        if not _tiles(runs, len(elements)):
            raise Damaged(f"has pieces of {label} that don't add up to it")

    def has_valid_slicing(self, parts: int) -> bool:
        if self.slicing is None:
            return not parts
        if not parts or not self.slicing.length:
            return False
        return self.slicing.ranks_with(0, self.numel).stop <= parts

    def has_valid_encoding(self) -> bool:
        return self.encoding is None or (
            self.encoding in ENCODINGS
            and self.dtype in ("float32", "bfloat16", "float16")
            and not any(piece.start % BLOCK for piece in self.pieces)
        )


class StoredFile(Record):
    nbytes: Count
    header_bytes: Count
    header_checksum: Checksum


class StoredPart(Record):
    """One rank's files in version 3: the bytes of their data, and the index that lists them."""

    nbytes: Count
    index_bytes: Count
    index_checksum: Checksum


class Extent(NamedTuple):
    """A run of a file's bytes that has a checksum: its header, or a piece."""

    file: str
    offset: int
    nbytes: int
    checksum: str


class Contents(Record):
    """What one rank, or all of them, stored. `tensors` is by key, then by name."""

    files: dict[FileName, StoredFile]
    tensors: dict[str, dict[str, StoredTensor]]

    def each_tensor(self) -> Iterator[tuple[str, str, StoredTensor]]:
        for key, named in self.tensors.items():
            for name, tensor in named.items():
                yield key, name, tensor

    def extents(self) -> list[Extent]:
        """In the order that reads each file from front to back."""
        headers = [
            Extent(name, 0, file.header_bytes, file.header_checksum)
            for name, file in self.files.items()
        ]
        pieces = [
            Extent(piece.file, piece.offset, tensor.nbytes_of(piece.length), piece.checksum)
            for _, _, tensor in self.each_tensor()
            for piece in tensor.pieces
        ]
        return sorted(headers + pieces)

    def check_files(self) -> None:
        runs: dict[str, list[tuple[int, int]]] = {name: [] for name in self.files}
        for extent in self.extents():
            if extent.file not in runs or extent.nbytes > MAX_PIECE_BYTES:
                raise Damaged(f"has an impossible piece in {extent.file[:200]!r}")
            runs[extent.file].append((extent.offset, extent.nbytes))
        for name, file in self.files.items():
            if not _tiles(runs[name], file.nbytes):
                raise Damaged(f"has pieces in {name} that don't add up to it")


class Summary(Record):
    """What a save says about itself."""

    step: Count
    ranks: Count
    created: AwareDatetime
    written_by: str
    latest: bool = True  # Whether a load that names no tag may choose it.
    mlflow_run_id: str | None = None
    aliases: dict[str, str] = Field(default_factory=dict)  # A tied tensor's other names.
    excluded: list[str] = Field(default_factory=list)  # Frozen weights that were left out.


class Manifest(Record):
    version: Literal[1, 2, 3] = 1
    summary: Summary
    contents: Contents
    parts: list[StoredPart] = Field(default_factory=list)  # By rank, in version 3.

    @property
    def nbytes(self) -> int:
        in_parts = sum(part.nbytes + part.index_bytes for part in self.parts)
        return in_parts + sum(file.nbytes for file in self.contents.files.values())

    def encode(self) -> bytes:
        document = self.model_dump(mode="json")
        for key, name, tensor in self.contents.each_tensor():
            entry = document["contents"]["tensors"][key][name]
            if tensor.slicing is None:
                del entry["slicing"]
            if tensor.encoding is None:
                del entry["encoding"]
            else:
                document["version"] = 2
        if self.parts:
            document["version"] = 3
        else:
            del document["parts"]
        body = json.dumps(document, separators=(",", ":")).encode()[1:]
        return b'{"checksum":"%s",%s' % (checksum(body).encode(), body)

    @classmethod
    def decode(cls, text: bytes) -> "Manifest":
        envelope = _ENVELOPE.fullmatch(text)
        if not envelope or checksum(envelope[2]).encode() != envelope[1]:
            raise Damaged("doesn't match its checksum")
        if int(envelope[3]) > VERSION:
            raise Unreadable(
                f"has format version {int(envelope[3])}, and this release reads up to {VERSION} "
                "(upgrade mylib)"
            )
        try:
            manifest = cls.model_validate_json(b"{" + envelope[2], strict=True)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise Damaged(f"is invalid at {place[:200]!r} ({first['msg']})") from None
        manifest.check()
        return manifest

    def check(self) -> None:
        """Pieces tile both tensors and files, so no tensor can claim more than is on the disk."""
        for key, name, tensor in self.contents.each_tensor():
            label = f"{key} {name!r}"
            if tensor.dtype not in DTYPES or math.prod(filter(None, tensor.shape)) >= 1 << 58:
                raise Damaged(f"gives {label} an impossible dtype or shape")
            # With parts, the pieces are in the ranks' indexes, and are checked as those are read.
            tensor.check_pieces(label, range(0 if self.parts else tensor.numel))
            if not tensor.has_valid_slicing(len(self.parts)):
                raise Damaged(f"puts {label} on ranks that the save doesn't have")
        self.contents.check_files()
        stored = self.model_tensors(aliases=False)
        for alias, name in self.summary.aliases.items():
            if name not in stored or alias in stored:
                raise Damaged(f"has an impossible alias, {alias!r}")

    def model_tensors(self, aliases: bool = True) -> dict[str, tuple[str, str]]:
        """For each name in the model's state dict, the key and the name that it is filed under."""
        filed = {
            name: (key, name)
            for key in (WEIGHT, BUFFER)
            for name in self.contents.tensors.get(key, ())
        }
        if aliases:
            filed |= {alias: filed[name] for alias, name in self.summary.aliases.items()}
        return filed


def merge(parts: list[Contents]) -> Contents:
    """The contents of a whole save, from those of its ranks."""
    files: dict[str, StoredFile] = {}
    tensors: dict[str, dict[str, StoredTensor]] = {}
    for part in parts:
        files |= part.files
        for key, name, tensor in part.each_tensor():
            whole = tensors.setdefault(key, {}).setdefault(name, tensor)
            if whole is not tensor:
                whole.pieces.extend(tensor.pieces)
    merged = Contents(files=files, tensors=tensors)
    for _, _, tensor in merged.each_tensor():
        tensor.pieces.sort()
    return merged


def _tiles(runs: list[tuple[int, int]], total: int) -> bool:
    reached = 0
    for start, length in runs:
        if start != reached or length == 0:
            return False
        reached += length
    return reached == total
