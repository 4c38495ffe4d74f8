"""Works out which column plays which part in a row."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from mylib.errors import DataError
from mylib.finetuning.data.records import BadRow, listed

Kind = Literal["chat", "prompt", "instruction", "text"]

_SYNONYMS = {
    "messages": "messages conversations conversation chat dialog dialogue",
    "prompt": "prompt prompts question questions query problem user human",
    "instruction": "instruction instructions",
    "input": "input inputs input_text context",
    "completion": "completion completions response responses answer answers output outputs "
    "output_text target targets target_text reply solution assistant",
    "system": "system system_prompt system_message",
    "tools": "tools functions",
    "text": "text content document",
}
_PART_OF = {name: part for part, names in _SYNONYMS.items() for name in names.split()}
_REQUIRED: dict[Kind, tuple[str, ...]] = {
    "chat": ("messages",),
    "prompt": ("prompt", "completion"),
    "instruction": ("instruction", "completion"),
    "text": ("text",),
}
_OPTIONAL: dict[Kind, tuple[str, ...]] = {
    "chat": ("system", "tools"),
    "prompt": ("input", "system", "tools"),
    "instruction": ("input", "system", "tools"),
    "text": (),
}
_EXAMPLE = 'columns={"prompt": "Question", "completion": "Answer"}'


@dataclass(frozen=True)
class Layout:
    kind: Kind
    columns: dict[str, str]  # The column of each part, such as {"completion": "Answer"}.


class Columns:
    """Finds layouts, going by the names that the user gave and then by the usual ones."""

    def __init__(self, given: Mapping[str, str] | None) -> None:
        if not isinstance(given, Mapping | None):
            raise DataError(f"columns is {given!r}, and must be a dict such as {_EXAMPLE}.")
        self.named: dict[str, str] = {}
        for key, column in (given or {}).items():
            part = _PART_OF.get(_plain(key))
            if part is None or part in self.named:
                raise DataError(
                    f"columns can't have the key {key!r}. Its keys are {listed(_SYNONYMS)}, each "
                    f"at most once, and its values are your columns, as in {_EXAMPLE}."
                )
            self.named[part] = str(column)
        if len(set(self.named.values())) < len(self.named):
            raise DataError(f"columns={given!r} names a column twice. Give each one part.")
        self._kinds = [
            kind for kind in _REQUIRED if self.named.keys() <= {*_REQUIRED[kind], *_OPTIONAL[kind]}
        ]
        if not self._kinds:
            raise DataError(
                f"columns has {listed(self.named)}, which don't go together. Name messages, or "
                "prompt and completion, or instruction, input and output, or text."
            )

    def count_known(self, names: Iterable[str]) -> int:
        """How many of these look like the names of columns, which tells a header from a title."""
        named = {_plain(column) for column in self.named.values()}
        return sum(name in named or name in _PART_OF for name in map(_plain, names))

    def find_layout(self, names: Sequence[str]) -> Layout:
        found = self._candidates(names)
        kinds = [kind for kind in self._kinds if found.keys() >= set(_REQUIRED[kind])]
        layouts = [
            Layout(kind, {p: found[p][0] for p in _REQUIRED[kind] + _OPTIONAL[kind] if p in found})
            for kind in kinds
        ]
        # Half of a pair beside a text, or an answer beside a chat, may be what is to be learned.
        halves = {"text": {"prompt", "instruction", "completion"}, "chat": {"completion"}}
        if not layouts or (len(kinds) == 1 and found.keys() & halves.get(kinds[0], set())):
            raise BadRow(self._explain_unknown(names, found))
        choices = [layout.columns for layout in layouts]
        for part in layouts[0].columns:
            choices += [layouts[0].columns | {part: other} for other in found[part][1:]]
        if len(choices) > 1:
            if twice := [name for name in names if names.count(name) > 1 and name.strip()]:
                raise BadRow(f"has two columns named {twice[0]!r}. Rename one of them.")
            raise BadRow(
                f"has the columns {listed(names)}, which can be read in more than one way. "
                f"Choose with {' or '.join(map(_as_argument, choices))}."
            )
        return layouts[0]

    def _candidates(self, names: Sequence[str]) -> dict[str, list[str]]:
        """For each part, the columns that could play it."""
        found: dict[str, list[str]] = {}
        for part, column in self.named.items():
            exact = [name for name in names if name == column]
            if matches := exact or [name for name in names if _plain(name) == _plain(column)]:
                found[part] = matches
        if any(self.named.keys() >= set(_REQUIRED[kind]) for kind in self._kinds):
            return found
        taken = {name for matches in found.values() for name in matches}
        for name in names:
            usual = _PART_OF.get(_plain(name))
            if usual and usual not in self.named and name not in taken:
                found.setdefault(usual, []).append(name)
        # With nothing else that asks, the input is the prompt.
        asks = {"prompt", "instruction"} & {*found, *self.named}
        if not asks and "input" in found and "completion" in found:
            found["prompt"] = found.pop("input")
        return found

    def _explain_unknown(self, names: Sequence[str], found: dict[str, list[str]]) -> str:
        if absent := [column for part, column in self.named.items() if part not in found]:
            return f"has no column {listed(absent)}. It has {listed(names)}: correct `columns`."
        return (
            f"has the columns {listed(names)}, which don't say what to learn. Expected are "
            "messages, or prompt and completion, or instruction, input and output, or text. Add "
            'what is missing, or name yours with columns={"prompt": ..., "completion": ...}, '
            'columns={"messages": ...} or columns={"text": ...}.'
        )


def _plain(name: object) -> str:
    """A name without the differences of case and spacing: " System Prompt" is system_prompt."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def _as_argument(columns: dict[str, str]) -> str:
    return f"columns={json.dumps(columns, ensure_ascii=False)}"
