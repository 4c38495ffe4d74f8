"""The Result tab: the held-out loss, the samples, and prompts tried on the tuned model."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import ipywidgets

from mylib.display import parts
from mylib.display.markup import Markup, pill, tag
from mylib.finetuning import Tuned
from mylib.finetuning.output import RECORD
from mylib.finetuning.prompting import Prompter
from mylib.finetuning.results import abridged
from mylib.widgets.finetuning.preview import facts

_METHODS = {"full": "Full", "lora": "LoRA", "qlora": "QLoRA"}
_BLANK = "When a run has finished, its held-out loss is here, and you can try prompts on the model."
_ANSWERS_KEPT = 5


def read_tuned(folder: Path) -> Tuned | None:
    """What a finished run has left in its output, which is all but the samples."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        return Tuned(
            output=folder,
            method=record["settings"]["method"],
            is_adapter=(folder / "adapter_config.json").exists(),
            loss_before=record["loss_before"],
            loss_after=record["loss_after"],
            samples=(),
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None


def describe(tuned: Tuned) -> Markup:
    def loss(value: float | None) -> str:
        return tag("small", "nothing held out") if value is None else f"{value:.3f}"

    tiles = {
        "Held-out loss before": loss(tuned.loss_before),
        "Held-out loss after": loss(tuned.loss_after),
        "Method": _METHODS.get(tuned.method, tuned.method),
        "Saved as": "Adapter" if tuned.is_adapter else "Whole model",
    }
    cells = (tag("div", tag("dt", name), tag("dd", value)) for name, value in tiles.items())
    library = "peft" if tuned.is_adapter else "transformers"
    samples = [_exchange(sample.prompt, sample.answer) for sample in tuned.samples]
    return tag(
        "div.stack",
        tag("dl.tiles", *cells),
        tag("p.muted", f"It is in {tuned.output}, and loads in {library} without mylib."),
        *([tag("h4", "Samples"), tag("div.halves", *samples)] if samples else []),
    )


def _exchange(prompt: str, answer: str) -> Markup:
    return tag("div.card", facts([("Prompt", abridged(prompt.strip())), ("Answer", answer)]))


class ResultTab:
    """Owns the process that holds the model, from the first prompt until Unload or the next run."""

    def __init__(self, trusts_remote_code: Callable[[], bool]) -> None:
        self._trusts_remote_code = trusts_remote_code
        self._tuned: Tuned | None = None
        self._prompter: Prompter | None = None
        self._why_wait: str | None = None
        self._exchanges: list[Markup] = []
        self.is_busy = False
        self.summary = parts.html(tag("div.blank", _BLANK))
        self.prompt = ipywidgets.Textarea(placeholder="Write a prompt", rows=2)
        self.as_chat = ipywidgets.Checkbox(True, description="As a chat message", indent=False)
        self.ask = parts.button("Ask", self._ask, "primary")
        self.unload = parts.button("Unload the model", self._unload)
        self.state, self.message, self.answers = parts.html(), parts.html(), parts.html()
        state = parts.styled(parts.bar(self.state), "grow")
        buttons = parts.bar(self.ask, self.as_chat, state, self.unload)
        self._trying = parts.section(
            "Try a prompt", self.prompt, buttons, self.message, self.answers
        )
        parts.set_visible(self._trying, False)
        self.widget = parts.rows(self.summary, self._trying)

    def show(self, tuned: Tuned) -> None:
        if self._tuned and tuned in (self._tuned, replace(self._tuned, samples=())):
            return
        self._unload()
        self._tuned, self._exchanges = tuned, []
        self.summary.value, self.answers.value, self.message.value = describe(tuned), "", ""
        parts.set_visible(self._trying, True)

    def enable(self, why_wait: str | None) -> None:
        """`why_wait` is set while a run needs the memory."""
        self._why_wait = why_wait
        self._enable_buttons()

    @property
    def _is_loaded(self) -> bool:
        return self._prompter is not None and self._prompter.is_open

    def _enable_buttons(self) -> None:
        parts.disable(self.ask, "The model is answering." if self.is_busy else self._why_wait)
        parts.disable(self.unload, None if self._is_loaded else "No model is loaded.")

    def _unload(self) -> None:
        if self._prompter is not None:
            self._prompter.close()
        self._enable_buttons()

    def _ask(self) -> None:
        if self.ask.disabled or self._tuned is None:
            return
        if not (prompt := self.prompt.value).strip():
            self.message.value = tag("p.problem.bad", "Write a prompt first.")
            return
        with parts.errors_shown_in(self.message):
            self.state.value = pill("Answering" if self._is_loaded else "Loading the model", "busy")
            if self._prompter is None or not self._is_loaded:
                self._prompter = Prompter(self._tuned.output, self._trusts_remote_code())
            self.is_busy = True
            self._enable_buttons()
            task = partial(self._answer, self._prompter, prompt, self.as_chat.value)
            parts.run_in_background(task, threads=True)

    def _answer(self, prompter: Prompter, prompt: str, as_chat: bool) -> None:
        answer, earlier = "", self._exchanges[: _ANSWERS_KEPT - 1]
        try:
            with parts.errors_shown_in(self.message):
                for piece in prompter.answer(prompt, as_chat):
                    answer += piece
                    self.state.value = pill("Answering", "busy")
                    self._exchanges = [_exchange(prompt, answer), *earlier]
                    self.answers.value = tag("div.stack", *self._exchanges)
        finally:
            self.state.value, self.is_busy = "", False
            self._enable_buttons()
