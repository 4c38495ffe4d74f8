"""Reads JSON and JSON Lines a row at a time, keeping each row's line.

One reader serves both, since people give either name to either: a file is a series of values, and
a value is a row or a list of rows.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from mylib.errors import DataError
from mylib.finetuning.data.columns import Columns
from mylib.finetuning.data.messages import is_message
from mylib.finetuning.data.records import Notes, Record

_CHUNK = 1 << 20
# Files that were joined with `cat` have byte-order marks between their rows.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
# A value that the buffer's end cuts short, such as an escape or -Infinity, fails this near the end.
_LONGEST_LITERAL = 16


def read_json(file: TextIO, name: str, columns: Columns, notes: Notes) -> Iterator[Record]:
    scanner = _Scanner(file, name)
    is_first = True
    while scanner.peek():
        if scanner.peek() == "[":
            yield from _list_of_rows(scanner)
        elif is_first:
            record = scanner.take_value()
            yield from [record] if scanner.peek() else _unwrap(record, name, columns, notes)
        else:
            yield scanner.take_value()
        is_first = False


def _list_of_rows(scanner: "_Scanner") -> Iterator[Record]:
    place, items = scanner.place, scanner.take_items()
    if first := next(items, None):
        if is_message(first.value):  # The list is itself one chat.
            yield Record(place, [first.value, *(item.value for item in items)])
        else:
            yield first
            yield from items


def _unwrap(record: Record, name: str, columns: Columns, notes: Notes) -> Iterator[Record]:
    """A file's only value is one row, or holds the rows, as {"version": 1, "data": [...]} does."""
    fields = record.value if isinstance(record.value, dict) else {}
    if len(fields) and all(isinstance(each, dict) and "0" in each for each in fields.values()):
        raise DataError(
            f"{name} is stored by column, as pandas does by default. Save it with "
            '`to_json(path, orient="records", lines=True)`, or pass the DataFrame itself.'
        )
    keys = [key for key, value in fields.items() if _is_list_of_rows(value, columns)]
    if len(keys) > 1:
        raise DataError(
            f"{name} has rows under both {keys[0]!r} and {keys[1]!r}. Load it, and pass the list "
            "to train on."
        )
    if not keys:
        yield record
        return
    notes.say(f"The rows of {name} are those under {keys[0]!r}.")
    for number, row in enumerate(fields[keys[0]], 1):
        yield Record(f"{name}, row {number}", row)


def _is_list_of_rows(value: Any, columns: Columns) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not is_message(first) and columns.count_known(first) > 0


class _Scanner:
    """Takes JSON values from a file, of which it holds only a part."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._decoder = json.JSONDecoder()
        self._buffer, self._position, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """Moves to the next value and returns its first character, or "" at the file's end."""
        while True:
            gap = _BETWEEN_VALUES.match(self._buffer, self._position)
            assert gap is not None
            self._move_to(gap.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def take_value(self) -> Record:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_near_end = error.pos + _LONGEST_LITERAL > len(self._buffer)
                may_be_cut = is_near_end or error.msg.startswith("Unterminated string")
                if not (may_be_cut and self._read_more()):
                    raise self._explain(error) from None
            else:
                record = Record(self.place, value)
                self._move_to(end)
                return record

    def take_items(self) -> Iterator[Record]:
        """The items of the list that opens here."""
        start = self.place
        self._move_to(self._position + 1)
        while (character := self.peek()) != "]":
            if not character:
                raise DataError(f"{start} opens a list that never closes. Was the file cut short?")
            yield self.take_value()
        self._move_to(self._position + 1)

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Doubling keeps the time for one huge value linear.
        if more := self._file.read(max(_CHUNK, len(self._buffer) - self._position)):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _explain(self, error: json.JSONDecodeError) -> DataError:
        line = self._line + self._buffer.count("\n", self._position, error.pos)
        found = self._buffer[error.pos : error.pos + 20].partition("\n")[0]
        where = f"at {found!r} in line {line}" if found else f"at the end of line {line}"
        return DataError(
            f"{self.place} isn't valid JSON: {error.msg.removesuffix(' at')} {where}. Correct or "
            "remove that row."
        )
