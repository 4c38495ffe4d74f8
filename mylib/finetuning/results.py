"""What a fine-tuning run tells its user, before it trains and afterwards. Neither needs torch."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from mylib.finetuning.recipe import Method

_LONGEST_SPAN = 400
_LABEL_WIDTH = 15


@dataclass(frozen=True, repr=False)
class Preview:
    spans: tuple[tuple[str, bool], ...]
    """One example as the model sees it, in pieces that each say whether they are trained."""
    data: tuple[str, ...]
    """Sentences on the data and the schedule."""
    fit: tuple[str, ...]
    """Sentences on what the planner chose, and why."""

    def __repr__(self) -> str:
        marked = (f"[[{abridged(s)}]]" if trained else abridged(s) for s, trained in self.spans)
        example = textwrap.indent("".join(marked).rstrip("\n"), "    ")
        heading = "An example, with the trained tokens in [[double brackets]]:"
        return "\n".join([heading, "", example, "", *self.data, *self.fit])


@dataclass(frozen=True)
class Sample:
    prompt: str
    answer: str


@dataclass(frozen=True, repr=False)
class Tuned:
    """What `finetune(...).result()` gives. The losses are None if nothing was held out."""

    output: Path
    method: Method
    is_adapter: bool
    loss_before: float | None
    loss_after: float | None
    samples: tuple[Sample, ...]

    def rows(self) -> list[tuple[str, str]]:
        rows = []
        if self.loss_before is not None and self.loss_after is not None:
            losses = f"{self.loss_before:.3f} before, {self.loss_after:.3f} after"
            rows.append(("Held-out loss", losses))
        for sample in self.samples:
            rows += [("Prompt", abridged(sample.prompt)), ("Sample", sample.answer)]
        return [*rows, ("Adapter" if self.is_adapter else "Model", str(self.output))]

    def __repr__(self) -> str:
        return as_table(self.rows())


def as_table(rows: list[tuple[str, str]]) -> str:
    indent = "\n" + " " * _LABEL_WIDTH
    return "\n".join(
        f"{name + ':':<{_LABEL_WIDTH}}{indent.join(text.strip().splitlines())}"
        for name, text in rows
    )


def abridged(text: str) -> str:
    half = _LONGEST_SPAN // 2
    if len(text) <= _LONGEST_SPAN + half:
        return text
    return f"{text[:half]} (... {len(text) - 2 * half:,} more characters ...) {text[-half:]}"
