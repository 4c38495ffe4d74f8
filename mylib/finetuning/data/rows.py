"""Reads data of any format, checks every row, and keeps the rows in one form on disk."""

import json
import os
import reprlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from mylib.errors import DataError
from mylib.finetuning.data.columns import Columns, Kind, Layout
from mylib.finetuning.data.files import find_files, read_file
from mylib.finetuning.data.messages import Message, holds_messages, to_chat, to_text
from mylib.finetuning.data.records import BadRow, Notes, Record, is_blank, listed, plural
from mylib.finetuning.data.tables import open_table

_BAD_ROWS_SHOWN = 5


class Row(NamedTuple):
    """A chat, or a text. Prompts and instructions have become chats."""

    place: str  # such as "chats.jsonl, line 7"
    messages: list[Message]
    tools: list[Any] | None = None
    text: str = ""
    continues: bool = False  # This is a piece of a long text, and the next row has more of it.


@dataclass(frozen=True)
class Rows:
    """Checked rows, which iterating reads back from a file in the caller's folder."""

    kind: Kind
    origin: str  # a short name for messages
    digest: str  # the same for the same content in any format
    notes: tuple[str, ...]
    count: int
    path: Path

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Row]:
        with self.path.open("rb") as file:
            for line in file:
                yield Row(*json.loads(line))


def read(
    data: Any,
    *,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    folder: Path,
) -> Rows:
    """Reads files, a folder, a table or a list of dicts, and raises DataError for any bad row."""
    notes, finder = Notes(), Columns(columns)
    origin, sources = _open(data, finder, encoding, notes)
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, path = tempfile.mkstemp(prefix="rows-", suffix=".jsonl", dir=folder)
    with os.fdopen(descriptor, "wb") as file:
        writer = _Writer(file, finder, notes)
        for records in sources:
            writer.add_source(records)
    kind = writer.finish(origin)
    return Rows(kind, origin, writer.hash.hexdigest(), notes.sentences(), writer.count, Path(path))


def _open(
    data: Any, columns: Columns, encoding: str | None, notes: Notes
) -> tuple[str, Iterable[Iterator[Record]]]:
    """A name for the data, and the records of each of its files."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        origin, records = open_table(data)
        return origin, [records]
    files = find_files(paths, notes)
    origin = Path(paths[0]).absolute().name
    if len(paths) > 1:
        origin += f" and {len(paths) - 1:,} more"
    return origin, (read_file(path, name, columns, encoding, notes) for name, path in files.items())


class _Writer:
    """Checks records and writes them as rows. It reads on past a bad one, to count them all."""

    def __init__(self, file: BinaryIO, columns: Columns, notes: Notes) -> None:
        self._file, self._columns, self._notes = file, columns, notes
        self.hash = xxhash.xxh3_128()
        self.count = 0
        self._layouts: dict[tuple[str, ...], Layout] = {}  # by the names of a row's columns
        self._kinds: dict[Kind, str] = {}  # where each was first seen
        self._source_kind: Kind | None = None
        self._is_within_text = False
        self._bad_count = 0
        self._bad_rows: dict[str, list[str]] = {}  # the first few places of each complaint

    def add_source(self, records: Iterable[Record]) -> None:
        self._source_kind = None
        for record in records:
            try:
                self._add(record)
            except BadRow as error:
                self._bad_count += 1
                if self._bad_count <= _BAD_ROWS_SHOWN:
                    self._bad_rows.setdefault(str(error), []).append(record.place)

    def finish(self, origin: str) -> Kind:
        """Raises what was wrong, or returns the kind of the data."""
        if self._bad_count:
            raise DataError(self._explain_bad_rows())
        if not self.count:
            raise DataError(f"There are no rows to train on in {origin}.")
        if "text" in self._kinds and len(self._kinds) > 1:
            other = next(place for kind, place in self._kinds.items() if kind != "text")
            raise DataError(
                f"{self._kinds['text']} is plain text, and {other} has an answer to learn. Train "
                "on one kind at a time."
            )
        used = [layout.columns for layout in self._layouts.values()]
        names = dict.fromkeys(name for names in self._layouts for name in names)
        for part, column in self._columns.named.items():
            if not any(part in each or column in each.values() for each in used):
                raise DataError(
                    f"No row of {origin} has the column {column!r}. There are {listed(names)}: "
                    "correct `columns`."
                )
        if unused := [name for name in names if not any(name in each.values() for each in used)]:
            self._notes.say(f"Columns that aren't used: {listed(unused)}.")
        return next(iter(self._kinds)) if len(self._kinds) == 1 else "chat"

    def _add(self, record: Record) -> None:
        cells = _cells(record.value)
        is_piece = record.continues or self._is_within_text
        if not is_piece and all(map(is_blank, cells.values())):
            self._notes.count("Empty rows skipped", record.place)
            return
        layout = self._layout(tuple(cells))
        kind = layout.kind
        if kind == "text":
            name = layout.columns["text"]
            if not is_piece and is_blank(cells[name]):
                self._notes.count("Rows without text skipped", record.place)
                return
            row = Row(record.place, [], None, to_text(cells[name], name), record.continues)
        else:
            row = Row(record.place, *to_chat(cells, layout))
            if kind == "prompt" and any(holds_messages(cells[n]) for n in layout.columns.values()):
                kind = "chat"
        self._write(row)
        self._kinds.setdefault(kind, record.place)

    def _layout(self, names: tuple[str, ...]) -> Layout:
        """The rows of a JSON file may differ in their keys, but a misspelt key changes the kind."""
        if (layout := self._layouts.get(names)) is None:
            layout = self._layouts[names] = self._columns.find_layout(names)
        self._source_kind = self._source_kind or layout.kind
        if layout.kind != self._source_kind:
            raise BadRow(
                f"has the columns {listed(names)}, unlike the {self._source_kind} rows before it. "
                "Give all rows the same columns."
            )
        return layout

    def _write(self, row: Row) -> None:
        try:
            self._file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
            content = row.text or json.dumps([row.messages, row.tools], sort_keys=True)
        except UnicodeEncodeError as error:
            raise BadRow(
                f"has half of a character, {error.object[error.start]!a}, as when a text is cut "
                "within an emoji. Remove it."
            ) from None
        except TypeError as error:
            raise BadRow(f"has a value that a chat can't hold: {error}.") from None
        self.hash.update(content.encode())
        self._is_within_text = row.continues
        if not row.continues:
            self.hash.update(b"\xff")  # No UTF-8 text has this byte.
            self.count += 1

    def _explain_bad_rows(self) -> str:
        lines = []
        for complaint, (first, *others) in self._bad_rows.items():
            same = f" The same goes for {'; '.join(others)}." if others else ""
            lines.append(f"{first} {complaint}{same}")
        if self._bad_count > 1:
            total = plural(self._bad_count + self.count, "row")
            lines.append(f"In all, {self._bad_count:,} of {total} can't be used.")
        return "\n".join(lines)


def _cells(value: object) -> dict[str, Any]:
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, Mapping):
        return {str(name): cell for name, cell in value.items()}
    if is_blank(value):
        return {}
    if isinstance(value, list) and holds_messages(value):
        return {"messages": value}
    raise BadRow(
        f'is {reprlib.repr(value)}, where a row with named columns is expected, such as {{"text": '
        '...} or {"messages": [...]}.'
    )
