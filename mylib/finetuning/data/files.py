"""Finds a user's files, decodes them, and hands each to the reader of its format."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from mylib.errors import DataError
from mylib.finetuning.data.columns import Columns
from mylib.finetuning.data.csv_files import find_header, read_csv
from mylib.finetuning.data.json_files import read_json
from mylib.finetuning.data.records import Notes, Record, listed
from mylib.finetuning.data.tables import read_parquet

_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
_PIECE_LENGTH = 1 << 16
# Tokenizers start a new token at a space between words, so a cut there changes no token.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


def find_files(given: Sequence[str | os.PathLike[str]], notes: Notes) -> dict[str, Path]:
    """The files at these paths, by the names that messages call them."""
    files: list[Path] = []
    for each in given:
        path = Path(each).expanduser()
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises if the name is too long.
            raise DataError(
                f"There is no file or folder {os.fspath(each)[:200]!r}, seen from {Path.cwd()}. "
                "For data on a hub or in cloud storage, load it with `datasets` or Spark and pass "
                'the table. For texts in a list, pass [{"text": ...}, ...].'
            )
        files += _files_in(path, notes) if path.is_dir() else [path]
    if len({path.resolve() for path in files}) < len(files):
        raise DataError(f"The data names a file twice: {listed(map(str, given))}. Name each once.")
    are_names_unique = len({path.name for path in files}) == len(files)
    return {path.name if are_names_unique else str(path): path for path in files}


def read_file(
    path: Path, name: str, columns: Columns, encoding: str | None, notes: Notes
) -> Iterator[Record]:
    if (form := _format(path)) is None:
        raise DataError(
            f"{name} isn't of a type that can be read. Save it as one of {', '.join(_FORMATS)}, "
            "gzipped or not."
        )
    try:
        if form == "parquet":
            yield from read_parquet(path, name)
            return
        encoding = _choose_encoding(path, name, encoding)
        with _open_text(path, encoding) as file:
            if form == "text" and (form := _format_within(file, name, columns)) != "text":
                notes.say(f"{name} was read as {form.upper()}, going by its first lines.")
            if form == "json":
                yield from read_json(file, name, columns, notes)
            elif form == "csv":
                yield from read_csv(file, name, columns, notes)
            else:
                yield from _read_text(file, name, columns)
    except UnicodeError:
        assert encoding is not None
        raise DataError(
            f"{name}, line {_first_undecodable_line(path, encoding)} isn't valid "
            f"{encoding.upper().removesuffix('-SIG')}. Save the file as UTF-8, or give its "
            'encoding, such as encoding="cp1252" for Excel\'s CSV in western Europe and America.'
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{name} can't be read: {error}.") from None


def _format(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _files_in(folder: Path, notes: Notes) -> list[Path]:
    """Leaves out hidden files, and those that Spark writes beside its data, such as _SUCCESS."""
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        raise DataError(
            f"{folder} was written by `save_to_disk`. Open it with `datasets.load_from_disk`, and "
            "pass the dataset."
        )
    if (folder / "_delta_log").exists():
        raise DataError(
            f"{folder} is a Delta table, whose files also hold deleted rows. Read it with Spark, "
            "and pass the DataFrame."
        )
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part[0] in "._" for part in path.relative_to(folder).parts)
    ]
    # Text beside tables is a README or a licence.
    files = [path for path in found if _format(path) not in (None, "text")]
    files = files or [path for path in found if _format(path)]
    if not files:
        raise DataError(f"The folder {folder} has no file of the types {', '.join(_FORMATS)}.")
    if len(found) > 1:
        notes.say(f"Read from {folder}: {listed((path.name for path in files), 5)}.")
    if others := sorted(set(found) - set(files)):
        notes.say(f"Not read from {folder}: {listed((path.name for path in others), 5)}.")
    return files


def _open_bytes(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _open_text(path: Path, encoding: str, errors: str = "strict") -> TextIO:
    return io.TextIOWrapper(_open_bytes(path), encoding, errors)


def _choose_encoding(path: Path, name: str, given: str | None) -> str:
    """A file that shows itself to be Unicode is believed. A code page is never guessed at."""
    with _open_bytes(path) as file:
        start = file.read(4)
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise DataError(
            f"{name} holds no text, but a spreadsheet, an archive or Parquet. Give it the ending "
            "of what it is, or export it as CSV."
        )
    detected = json.detect_encoding(start)
    try:
        return codecs.lookup(given).name if given and detected == "utf-8" else detected
    except LookupError:
        raise DataError(f'encoding={given!r} is unknown. Give a name such as "cp1252".') from None


def _first_undecodable_line(path: Path, encoding: str) -> int:
    """The decoder reads ahead, so this finds where two ways to mend the text differ."""
    with (
        _open_text(path, encoding, "replace") as one,
        _open_text(path, encoding, "ignore") as other,
    ):
        number = 1
        try:
            while (line := one.readline()) and line == other.readline():
                number += 1
        except UnicodeError:  # UTF-16 without its byte-order mark
            pass
        return number


def _format_within(file: TextIO, name: str, columns: Columns) -> str:
    """Rows in a .txt file, as Excel's "Unicode Text" is, mustn't be learned as prose."""
    start = file.read(_PIECE_LENGTH)
    file.seek(0)
    if (key := re.match(r'[\s\[]*\{\s*"(\w+)"\s*:', start)) and columns.count_known([key[1]]):
        return "json"
    header = find_header(file, name, columns)
    if header is None or columns.count_known(header.names) < 2:
        return "text"
    # Further down, "question, answer" may be a line of prose.
    return "csv" if header.line == 1 or header.separator == "\t" else "text"


def _read_text(file: TextIO, name: str, columns: Columns) -> Iterator[Record]:
    """The file is one text. It comes in pieces, so that it may be of any size."""
    column = columns.named.get("text", "text")
    text = file.read(_PIECE_LENGTH)
    while more := file.read(_PIECE_LENGTH):
        cut = words.end() if (words := _UP_TO_LAST_WORD.match(text)) else len(text)
        yield Record(name, {column: text[:cut]}, continues=True)
        text = text[cut:] + more
    yield Record(name, {column: text})
