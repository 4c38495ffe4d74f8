"""Data files for the form: those in the working folder, and those that are uploaded."""

import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
_UPLOADS = Path("uploads")
_MOST_SUGGESTIONS = 5
# Listing a folder of a million shards, on a network's disk, would hold up the panel.
_MOST_SEARCHED = 2000


def suggest_files() -> list[str]:
    """The newest data files in the working folder, and in its `data` and `uploads`."""
    changed = {}
    for folder in (Path(), Path("data"), _UPLOADS):
        with suppress(OSError):
            for path in itertools.islice(folder.iterdir(), _MOST_SEARCHED):
                if _looks_like_data(path.name.lower()) and path.is_file():
                    changed[str(path)] = path.stat().st_mtime
    return sorted(changed, key=changed.__getitem__, reverse=True)[:_MOST_SUGGESTIONS]


def _looks_like_data(name: str) -> bool:
    is_other = name.startswith((".", "requirements")) or name.endswith("config.json")
    return name.removesuffix(".gz").endswith(SUFFIXES) and name.isprintable() and not is_other


def save_upload(value: Any) -> Path:
    """Writes a FileUpload's file to `uploads`. Another file of that name there is left alone."""
    if isinstance(value, dict):  # ipywidgets 7
        value = [{"name": name, **file} for name, file in value.items()]
    name, content = Path(value[-1]["name"]).name, bytes(value[-1]["content"])
    stem, dot, suffixes = name.partition(".")
    _UPLOADS.mkdir(exist_ok=True)
    path, number = _UPLOADS / name, 1
    while path.exists() and not (path.is_file() and path.read_bytes() == content):
        number += 1
        path = _UPLOADS / f"{stem}-{number}{dot}{suffixes}"
    path.write_bytes(content)
    return path
