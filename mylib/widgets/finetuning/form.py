"""The choices as a form. Its fields, their defaults and their help come from `Recipe`."""

import re
from collections.abc import Callable
from functools import partial

import ipywidgets
from ipywidgets import Widget

from mylib.display import parts
from mylib.display.markup import tag
from mylib.tracking import databricks
from mylib.widgets.draft import as_text
from mylib.widgets.finetuning import files
from mylib.widgets.finetuning.choices import OPTIONS, Choices, allowed_values

# None of these asks for a login or a licence to be accepted.
MODELS = {
    "SmolLM2 135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen2.5 0.5B": "Qwen/Qwen2.5-0.5B-Instruct",
    "Qwen2.5 1.5B": "Qwen/Qwen2.5-1.5B-Instruct",
    "Qwen2.5 7B": "Qwen/Qwen2.5-7B-Instruct",
}
_MAIN = ("output", "method", "epochs", "backend")
_FOLDED = tuple(name for name in OPTIONS if name not in ("model", "data", *_MAIN))
_LABELS = {"output": "Output folder", "nproc": "Ranks", "backend": "Run on"}
_PLACEHOLDERS = {
    "model": "A name on Hugging Face, or a folder",
    "data": "A JSONL, JSON, CSV, Parquet or text file",
}
_EXAMPLES = {"columns": '{"prompt": "Q", "completion": "A"}', "lora_targets": "q_proj, v_proj"}


class Field:
    """One option's label, control and error. The value itself lives in the choices."""

    def __init__(self, choices: Choices, name: str, edited: Callable[[], None]) -> None:
        self._choices, self._name, self._edited = choices, name, edited
        self._showing = False  # While true, changes to the control aren't the user's edits.
        self._allowed = [as_text(value) for value in allowed_values(name)]
        if self._allowed:
            self.control = ipywidgets.ToggleButtons(options=self._allowed)
        else:
            kind = ipywidgets.Textarea if name == "chat_template" else ipywidgets.Text
            self.control = kind(continuous_update=False, placeholder=self._placeholder())
        self.control.observe(self._on_change, "value")
        self.message = parts.html()

    def laid_out(self, *below: Widget, beside: Widget | None = None) -> Widget:
        name, description = self._name, OPTIONS[self._name].description
        label = _LABELS.get(name, name.replace("_", " ").capitalize().replace("Lora", "LoRA"))
        heading = parts.html(tag("span.label", label, title=f"{name}\n{description}"))
        row = parts.bar(parts.styled(self.control, "grow"), beside) if beside else self.control
        if name in _EXAMPLES:
            description = f"{description} For example: {_EXAMPLES[name]}"
        hint = [parts.html(tag("p.hint", description))] if name in _FOLDED else []
        box = ipywidgets.VBox([heading, row, self.message, *hint, *below])
        self.widget = parts.styled(box, "field")
        return self.widget

    def show(self, problem: str | None) -> None:
        text = as_text(self._choices.values.get(self._name))
        self._showing = True
        try:
            if not self._allowed:
                self.control.value = text
            elif text:
                self.control.value = text if text in self._allowed else None
            else:
                self.control.value = as_text(OPTIONS[self._name].default)
        finally:
            self._showing = False
        self.message.value = tag("p.problem.bad", problem) if problem else self._warning()
        (self.widget.add_class if problem else self.widget.remove_class)("ml-invalid")

    def _warning(self) -> str:
        is_output = self._name == "output"
        text = databricks.folder_warning(self._choices.get("output")) if is_output else None
        return tag("p.problem.warning", text) if text else ""

    def _placeholder(self) -> str:
        if (given := self._choices.objects.get(self._name)) is not None:
            return f"The {type(given).__name__} that the cell gave"
        if self._name in _PLACEHOLDERS:
            return _PLACEHOLDERS[self._name]
        default = OPTIONS[self._name].default
        is_worked_out = "default" in (OPTIONS[self._name].description or "")
        return as_text(default) or ("auto" if is_worked_out else "")

    def _on_change(self, change: dict[str, str]) -> None:
        if not self._showing:
            self._choices.enter(self._name, change["new"])
            self._edited()


class Form:
    """Owns the fields. `edited` is called after each refresh."""

    def __init__(self, choices: Choices, edited: Callable[[], None]) -> None:
        self._choices, self._edited = choices, edited
        self.fields = fields = {name: Field(choices, name, self.refresh) for name in OPTIONS}
        accepted = ",".join([*files.SUFFIXES, ".gz"])
        self.upload = ipywidgets.FileUpload(accept=accepted, description="Upload")
        self.upload.observe(self._on_upload, "value")
        self.models = self._suggestions("model", MODELS)
        self.files = self._suggestions("data", {path: path for path in files.suggest_files()})
        self.more = parts.button("", lambda: self._unfold(not self.is_unfolded))
        self._folded = _grid(*(fields[name].laid_out() for name in _FOLDED))
        self._unfold(False)
        inputs = _grid(
            fields["model"].laid_out(self.models),
            fields["data"].laid_out(self.files, beside=self.upload),
        )
        self.widget = parts.rows(
            parts.styled(inputs, "halves"),
            _grid(*(fields[name].laid_out() for name in _MAIN)),
            parts.styled(parts.bar(self.more), "chips"),
            self._folded,
        )

    def refresh(self) -> None:
        """Makes every field agree with the choices."""
        self.show(self._choices.problems())
        self._edited()

    def show(self, problems: dict[str, str]) -> None:
        """Puts each problem beside its field, and unfolds the options if it names one of them."""
        for name, field in self.fields.items():
            field.show(problems.get(name))
        named = {*problems, *re.findall(r"\w+(?=[=`])", " ".join(problems.values()))}
        self._unfold(self.is_unfolded or not named.isdisjoint(_FOLDED))

    def _unfold(self, is_unfolded: bool) -> None:
        self.is_unfolded = is_unfolded
        parts.set_visible(self._folded, is_unfolded)
        given = ", ".join(name for name in _FOLDED if name in self._choices.values)
        more = f"More options (set: {given})" if given else "More options"
        self.more.description = "Fewer options" if is_unfolded else more

    def _suggestions(self, name: str, values: dict[str, str]) -> Widget:
        chips = (parts.button(label, partial(self._pick, name, v)) for label, v in values.items())
        return parts.styled(parts.bar(*chips), "chips")

    def _pick(self, name: str, value: str) -> None:
        self._choices.set(name, value)
        self.refresh()

    def _on_upload(self, change: dict[str, object]) -> None:
        if not change["new"]:
            return
        try:
            self._pick("data", str(files.save_upload(change["new"])))
        except OSError as error:
            self.show({"data": f"The upload can't be saved: {error}. Give a path instead."})


def _grid(*fields: Widget) -> Widget:
    return parts.styled(ipywidgets.Box(fields), "fields")
