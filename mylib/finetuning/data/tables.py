"""Reads the tables of other libraries a batch at a time, and imports none that isn't loaded."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mylib.errors import DataError
from mylib.finetuning.data.records import Record, listed

_BATCH_ROWS = 256


def open_table(data: Any) -> tuple[str, Iterator[Record]]:
    """A short name for the table, and its records."""
    rows: Iterable[Any]
    if _is_a(data, "pandas", "DataFrame"):
        name, rows = "the DataFrame", _pandas_rows(data)
    elif hasattr(data, "toLocalIterator"):  # Spark's DataFrame, or Spark Connect's
        name = "the Spark DataFrame"
        rows = (_without_nulls(row.asDict(recursive=True)) for row in data.toLocalIterator())
    elif _is_a(data, "datasets", "Dataset") or _is_a(data, "datasets", "IterableDataset"):
        name, rows = "the dataset", map(_without_nulls, data.with_format(None))
    elif _is_a(data, "pyarrow", "Table"):
        name, rows = "the table", _arrow_rows(data.to_batches(_BATCH_ROWS))
    elif isinstance(data, Mapping):
        raise DataError(
            f"The data is a {type(data).__name__} with the keys {listed(data)}. Pass one table, "
            'such as data["train"], or a list with a dict for each row.'
        )
    elif isinstance(data, Iterable) and not isinstance(data, bytes):
        name, rows = "the list", data
    else:
        raise DataError(
            f"The data is of type {type(data).__name__}. Pass the path of a file or a folder, a "
            "pandas, Spark or datasets table, or a list of dicts."
        )
    # Python counts a table's rows from 0, so that is how the user will look one up.
    return name, (Record(f"{name}, row {index}", row) for index, row in enumerate(rows))


def read_parquet(path: Path, name: str) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        from mylib.environment import pip_command  # It is slow to import.

        install = pip_command("pyarrow")
        raise DataError(f"Reading {name} needs pyarrow: run `{install}`.") from error
    try:
        with path.open("rb") as file:
            # Otherwise a whole row group would be in memory at once.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for index, row in enumerate(_arrow_rows(table.iter_batches(_BATCH_ROWS))):
                yield Record(f"{name}, row {index}", row)
    except pyarrow.ArrowException as error:
        raise DataError(f"{name} can't be read as Parquet: {error}") from None


def _is_a(data: object, library: str, name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(library), name, ()))


def _pandas_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    if len(twice := frame.columns[frame.columns.duplicated()]):
        raise DataError(f"The DataFrame has two columns named {twice[0]!r}. Rename one of them.")
    for start in range(0, len(frame), _BATCH_ROWS):
        batch = frame.iloc[start : start + _BATCH_ROWS].astype(object)
        yield from map(_without_nulls, batch.where(batch.notna(), None).to_dict("records"))


def _arrow_rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        yield from map(_without_nulls, batch.to_pylist())


def _without_nulls(row: Mapping[str, Any]) -> dict[str, Any]:
    """Typed tables give each nested object the keys of all the others, with nulls for values."""
    return {column: _plain(cell) for column, cell in row.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list) else value
