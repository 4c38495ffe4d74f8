"""A draft as a form. Choices, defaults, help and errors all come from the config's schema."""

from collections.abc import Callable, Iterator
from typing import Any

import ipywidgets

from mylib.checkpoint.folder import as_path
from mylib.config import Problem
from mylib.config.fields import Support, policy_of
from mylib.display import parts
from mylib.display.markup import join, notice, tag
from mylib.errors import CheckpointError
from mylib.tracking import databricks
from mylib.widgets.draft import MICRO_BATCH, STAGE, Draft, Review, as_text
from mylib.widgets.settings import Settings, differences

_OPTIMIZER_OFFLOAD = "zero_optimization.offload_optimizer"
_PARAMETER_OFFLOAD = "zero_optimization.offload_param"

SECTIONS = {
    "Sharding": {
        STAGE: "ZeRO stage",
        "precision": "Precision",
        f"{_OPTIMIZER_OFFLOAD}.device": "Offload optimizer",
        f"{_PARAMETER_OFFLOAD}.device": "Offload parameters",
        "nproc": "Ranks",
        "backend": "Run on",
        f"{_OPTIMIZER_OFFLOAD}.nvme_path": "Optimizer's folder",
        f"{_PARAMETER_OFFLOAD}.nvme_path": "Parameters' folder",
    },
    "Fewer bits": {
        "zero_optimization.optimizer_state_bits": "Optimizer state",
        "zero_optimization.master_weight_bits": "Master weights",
        "zero_optimization.zero_quantized_nontrainable_weights": "8-bit frozen weights",
    },
    "Long sequences": {
        "activations.chunked_loss": "Chunked loss",
        "activations.recompute": "Recompute blocks",
        "activations.tiled_mlp": "Tiled MLP",
        "activations.offload": "Offload activations",
        "sequence_parallel_size": "Ranks per sequence",
    },
    "Batch": {
        MICRO_BATCH: "Micro-batch",
        "gradient_accumulation_steps": "Accumulation",
        "train_batch_size": "Global batch",
        "total_steps": "Total steps",
    },
    "Optimizer": {"optimizer.type": "Optimizer", "gradient_clipping": "Gradient clipping"},
    "Schedule": {"scheduler.type": "Schedule"},
    "Checkpoints and tracking": {
        "checkpoint.dir": "Checkpoint folder",
        "checkpoint.every_steps": "Save every (steps)",
        "checkpoint.keep": "Saves to keep",
        "mlflow.experiment": "MLflow experiment",
    },
}
_PARAM_LABELS = {"lr": "Learning rate", "eps": "Epsilon", "total_num_steps": "Decay ends at step"}
_LABELS = {
    **{path: label for fields in SECTIONS.values() for path, label in fields.items()},
    "optimizer.params.lr": _PARAM_LABELS["lr"],
}
_MAX_SEGMENTS = 5
_MOST_CHANGES = 6
_NO_OPTIMIZER = (
    "Choose one, unless your function gives initialize an optimizer of its own or uses a Trainer."
)


def describe_changes(old: Settings, new: Settings) -> str:
    """As in "ZeRO stage 1 → 3; Ranks auto → 2". It is empty if they are the same."""

    def shown(value: Any) -> str:
        return as_text(value)[:80] or "unset"

    changes = [
        f"{_LABELS.get(path, path)} {shown(before)} → {shown(after)}"
        for path, before, after in differences(old, new)
    ]
    more = [f"and {len(changes) - _MOST_CHANGES} more"] if len(changes) > _MOST_CHANGES else []
    return "; ".join([*changes[:_MOST_CHANGES], *more])


def shown_settings(draft: Draft, title: str) -> Iterator[tuple[str, str]]:
    """The path and label of each field that a section has for this draft."""
    for path, label in SECTIONS[title].items():
        block, _, name = path.rpartition(".")
        if name != "nvme_path" or draft.get(f"{block}.device") == "nvme":
            yield path, label
        for param, field in draft.params(block).items():
            # Switches and starting counters are rarely changed, so only the file offers them.
            common = field.annotation is not bool and param != "last_batch_iteration"
            if common and policy_of(field).support is Support.HONOURED:
                words = param.replace("_num_", "_").replace("_", " ").capitalize()
                yield f"{block}.params.{param}", _PARAM_LABELS.get(param, words)


class Field:
    """One setting's label, control and errors. The value itself lives in the draft."""

    def __init__(self, draft: Draft, path: str, label: str, edited: Callable[[], None]) -> None:
        self._draft, self._path, self._label, self._edited = draft, path, label, edited
        self._showing = False  # While true, changes to the control aren't the user's edits.
        choices = draft.choices(path)
        if not choices:
            self.control = ipywidgets.Text(continuous_update=False)
        elif len(choices) <= _MAX_SEGMENTS:
            self.control = ipywidgets.ToggleButtons()
        else:
            self.control = ipywidgets.Dropdown()
        self.control.observe(self._on_change, "value")
        self.message = parts.html()
        self._heading = parts.html()
        box = ipywidgets.VBox([self._heading, self.control, self.message])
        self.widget = parts.styled(box, "field")

    def show(self, review: Review) -> None:
        field = self._draft.declaration(self._path)
        assert field is not None
        hint = f"{self._path}\n{field.description}"
        self._heading.value = tag("span.label", self._label, title=hint)
        value = self._draft.get(self._path)
        default = None if field.is_required() else field.default
        self._showing = True
        try:
            if choices := self._draft.choices(self._path):
                self._select(default if value is None else value, choices)
            else:
                self.control.value = as_text(value)
                self.control.placeholder = as_text(self._implied(review) or default)
        finally:
            self._showing = False
        errors, unresolved = self._own(review.errors), self._own(review.unresolved)
        lines = [tag("p.problem.bad", error) for error in errors]
        lines += [tag("p.problem", note) for note in unresolved]
        if advice := self._advice(value):
            lines.append(tag("p.problem.warning", advice))
        self.message.value = join(lines)
        (self.widget.add_class if errors else self.widget.remove_class)("ml-invalid")

    def _advice(self, value: Any) -> str | None:
        """For a value that is valid, but may well not work."""
        if self._path == "optimizer.type" and value is None:
            return _NO_OPTIMIZER
        if self._path == "checkpoint.dir" and isinstance(value, str):
            try:
                as_path(value)
            except (CheckpointError, RuntimeError) as error:
                return str(error)
            return databricks.folder_warning(value)
        return None

    def _own(self, problems: tuple[Problem, ...]) -> list[str]:
        messages = (problem.message for problem in problems if field_of(problem) == self._path)
        return [message[:1].upper() + message[1:] for message in messages]

    def _implied(self, review: Review) -> Any:
        """What an empty field comes to, as the global batch follows from the other sizes."""
        if self._path == "nproc" or review.resolved is None or review.ranks is None:
            return None
        return review.resolved.value(self._path)

    def _select(self, value: Any, choices: tuple[Any, ...]) -> None:
        """Offers a value from a file beside the usual ones, so that showing it changes nothing."""
        options = [as_text(choice) or "none" for choice in choices]
        wanted = as_text(value) or "none"
        chosen = next((text for text in options if text.lower() == wanted.lower()), wanted)
        if chosen not in options:
            options.append(chosen)
        if tuple(options) != tuple(self.control.options):
            self.control.options = options
        self.control.value = chosen

    def _on_change(self, change: dict[str, Any]) -> None:
        if self._showing:
            return
        unset = change["new"] == "none" and None in self._draft.choices(self._path)
        self._draft.enter(self._path, "" if unset else change["new"])
        self._edited()


def field_of(problem: Problem) -> str:
    return "precision" if problem.path in ("fp16.enabled", "bf16.enabled") else problem.path


class Form:
    """Owns the fields. Each is made when the draft first calls for it, and kept for reuse."""

    def __init__(self, draft: Draft, reviewed: Callable[[Review], None]) -> None:
        self._draft, self._reviewed = draft, reviewed
        self.fields: dict[str, Field] = {}
        self.other_problems = parts.html()
        self._grids = {title: parts.styled(ipywidgets.Box(), "fields") for title in SECTIONS}
        sections = (parts.section(title, grid) for title, grid in self._grids.items())
        self.widget = parts.rows(self.other_problems, *sections)

    def refresh(self) -> None:
        """Makes every field agree with the draft."""
        review = self._draft.review()
        shown = set()
        for title, grid in self._grids.items():
            settings = dict(shown_settings(self._draft, title))
            for path, label in settings.items():
                if path not in self.fields:
                    self.fields[path] = Field(self._draft, path, label, self.refresh)
                self.fields[path].show(review)
            grid.children = tuple(self.fields[path].widget for path in settings)
            shown |= set(settings)
        others = "\n".join(str(each) for each in review.errors if field_of(each) not in shown)
        headline = "The config has problems in keys that this form doesn't show:"
        self.other_problems.value = notice("bad", headline, others) if others else ""
        self._reviewed(review)
