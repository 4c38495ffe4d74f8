"""What the readers hand on: records as they were found, and remarks about them for the user."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Record(NamedTuple):
    place: str  # such as "chats.jsonl, line 7"
    value: Any  # a dict of columns, if all is well
    continues: bool = False  # This is a piece of a long text, and the next record has more of it.


class BadRow(Exception):
    """One row can't be used. The message continues a sentence that begins with the row's place."""


@dataclass
class Notes:
    """Sentences for the user. What happens to many rows is said once, with a count."""

    said: list[str] = field(default_factory=list)
    counted: dict[str, tuple[int, str]] = field(default_factory=dict)

    def say(self, sentence: str) -> None:
        if sentence not in self.said:
            self.said.append(sentence)

    def count(self, what_happened: str, place: str) -> None:
        number, first = self.counted.get(what_happened, (0, place))
        self.counted[what_happened] = number + 1, first

    def sentences(self) -> tuple[str, ...]:
        counts = [
            f"{what}: {number:,} ({'' if number == 1 else 'the first is '}at {first})."
            for what, (number, first) in self.counted.items()
        ]
        return (*self.said, *counts)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[object], limit: int = 12) -> str:
    """The first few names, quoted."""
    shown = [reprlib.repr(name) for name in names]
    rest = f" and {len(shown) - limit:,} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def is_blank(value: object) -> bool:
    """Whether a cell holds nothing. NaN is how pandas says so."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and value != value)
