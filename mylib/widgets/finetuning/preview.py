"""The preview: an example with its trained tokens marked, and the fit with its reasons."""

from collections.abc import Callable, Iterable
from functools import partial

from mylib import finetuning
from mylib.display import parts
from mylib.display.markup import Markup, notice, pill, tag
from mylib.errors import MylibError
from mylib.finetuning import Preview
from mylib.finetuning.results import abridged
from mylib.widgets.finetuning.choices import Choices

_PURPOSE = "See what the model will learn from, and how the run fits this machine."
_ON_SPARK = "This fit is for the notebook's machine. The run makes its own for Spark's executors."
_LONGEST_LABEL = 14


def facts(rows: Iterable[tuple[str, str]]) -> Markup:
    return tag("div.facts", *(tag("div", cell) for row in rows for cell in row))


def describe(preview: Preview) -> Markup:
    spans = (
        tag("mark.trained", abridged(text)) if is_trained else abridged(text)
        for text, is_trained in preview.spans
    )
    example = tag("div.card.scroll.example", tag("pre", *spans))
    legend = tag("p.hint", "One example, as the model sees it. Only the marked tokens are trained.")
    sentences = facts(map(_labelled, (*preview.data, *preview.fit)))
    return tag("div.halves", tag("div.stack", example, legend), sentences)


def _labelled(sentence: str) -> tuple[str, str]:
    label, colon, rest = sentence.partition(": ")
    return (label, rest) if colon and len(label) <= _LONGEST_LABEL else ("Note", sentence)


class PreviewView:
    """Makes one preview at a time, if `check` passes. `blame` puts an error beside its field."""

    def __init__(
        self, choices: Choices, check: Callable[[], bool], blame: Callable[[Exception], bool]
    ) -> None:
        self._choices, self._check, self._blame = choices, check, blame
        self._shown_for: object = None
        self.is_busy = False
        self.button = parts.button("Preview", self._begin)
        self.state, self.message = parts.html("", "grow"), parts.html()
        self.body = parts.html()
        top = parts.bar(self.button, self.state)
        self.widget = parts.section("Data and fit", top, self.message, self.body)

    def refresh(self) -> None:
        parts.disable(self.button, "A preview is being made." if self.is_busy else None)
        if self.is_busy:
            self.state.value = pill("Reading the data and planning", "busy")
        elif self._shown_for not in (None, self._inputs()):
            self.state.value = pill("The form has changed since this preview", "warning")
        else:
            self.state.value = tag("p.muted", _PURPOSE)

    def _inputs(self) -> object:
        return {name: value for name, value in self._choices.values.items() if name != "output"}

    def _begin(self) -> None:
        if self.is_busy or not self._check():
            return
        get = self._choices.get
        make = partial(
            finetuning.preview,
            data=get("data"),
            nproc=get("nproc"),
            **self._choices.recipe_options(),
        )
        note = notice("neutral", _ON_SPARK) if get("backend") == "spark" else None
        self.is_busy = True
        self.refresh()
        parts.run_in_background(partial(self._make, make, self._inputs(), note), threads=True)

    def _make(self, make: Callable[[], Preview], inputs: object, note: str | None) -> None:
        try:
            with parts.errors_shown_in(self.message):
                try:
                    self.body.value = tag("div.stack", describe(make()), note)
                    self._shown_for = inputs
                except MylibError as error:
                    self.body.value, self._shown_for = "", None
                    # The error may be about a value that its field no longer has.
                    if inputs != self._inputs() or not self._blame(error):
                        raise
        finally:
            self.is_busy = False
            self.refresh()
