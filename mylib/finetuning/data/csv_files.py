"""Reads CSV and TSV files. Every cell stays text, so "NA" and "007" are answers like any other."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TextIO

from mylib.errors import DataError
from mylib.finetuning.data.columns import Columns
from mylib.finetuning.data.records import BadRow, Notes, Record, plural

_LINES_SEARCHED = 30
_LONGEST_HEADER = 1 << 16


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def read_csv(file: TextIO, name: str, columns: Columns, notes: Notes) -> Iterator[Record]:
    if (header := find_header(file, name, columns)) is None:
        return
    names = [each.strip() for each in header.names]
    try:
        columns.find_layout(names)
    except BadRow as error:
        raise DataError(f"The header at {name}, line {header.line} {error}") from None
    above = [file.readline() for _ in range(header.line)][:-1]
    if any(line.strip().strip(header.separator) for line in above):
        notes.say(f"The header of {name} is at line {header.line}. What is above it was skipped.")
    # In a file that was typed as "prompt, completion", the spaces belong to the separators.
    is_spaced = len(names) > 1 and all(each.startswith(" ") for each in header.names[1:])
    reader = csv.reader(file, delimiter=header.separator, skipinitialspace=is_spaced, strict=True)
    with _cells_of_any_length():
        while True:
            place = f"{name}, line {header.line + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise DataError(
                    f"{place} has a quotation mark out of place ({error}). Put the whole cell in "
                    'quotation marks, and write each one inside it as "".'
                ) from None
            if cells is None:
                return
            if [cell.strip().lstrip("\ufeff") for cell in cells] == names:
                notes.count("Repeats of the header skipped", place)
            else:
                yield Record(place, _row(cells, names, header.separator))


def find_header(file: TextIO, file_name: str, columns: Columns) -> Header | None:
    """The line and the separator that give the most known names. Leaves the file at its start."""
    lines = [file.readline(_LONGEST_HEADER) for _ in range(_LINES_SEARCHED)]
    file.seek(0)
    best, best_score = None, (0, 0, 0)
    # A header of one column shows no separator, so then the first of these is taken.
    for separator in "\t,;|" if ".tsv" in file_name.lower() else ",\t;|":
        widest_above = 0
        for number, line in enumerate(lines, 1):
            names = next(csv.reader([line.replace("\0", "")], delimiter=separator), [])
            known = columns.count_known(name.strip(' "') for name in names)
            width = sum(bool(name.strip()) for name in names)
            # A row of data may have a cell that says "text", but is no wider than those above it.
            if width > widest_above or known > 1:
                score = (known, -number, width) if known else (0, min(width, 2), -number)
                if score > best_score:
                    spaced = [n.replace('"', "") if n.startswith(' "') else n for n in names]
                    best, best_score = Header(number, separator, spaced), score
            widest_above = max(widest_above, width)
    return best


def _row(cells: list[str], names: list[str], separator: str) -> dict[str, str] | BadRow:
    # Spreadsheets end every line with the separators of unused columns, the header too.
    width = max(index for index, name in enumerate(names, 1) if name)
    if any(cell.strip() for cell in cells[width:]):
        return BadRow(
            f"has {plural(len(cells), 'cell')}, and the header names {width}. Put a cell that "
            f"contains {separator!r} in quotation marks."
        )
    cells += [""] * (width - len(cells))
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


@contextmanager
def _cells_of_any_length() -> Iterator[None]:
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)
