"""The arguments of `finetune` while they are being edited, and may be wrong."""

import os
import re
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from mylib import finetuning
from mylib.config import Config
from mylib.config.reading import plain
from mylib.errors import ConfigError, DataError, MylibError, RunFailed
from mylib.finetuning import Recipe
from mylib.finetuning.output import Output
from mylib.launcher import Run, count_ranks
from mylib.redaction import MASK
from mylib.tracking.redact import redact
from mylib.widgets.draft import DECLARATIONS, as_python, parse
from mylib.widgets.settings import Settings


def _path(default: str | None, description: str) -> FieldInfo:
    return FieldInfo(annotation=str, default=default, description=description)


# The panel asks before it overwrites, each time, so that is no field.
_OF_THE_RECIPE = [name for name in Recipe.model_fields if name != "overwrite"]
OPTIONS: dict[str, FieldInfo] = {
    "data": _path(None, "Chats, prompts with completions, instructions or plain text."),
    "output": _path("tuned", "The folder that the tuned model is saved in."),
    "nproc": DECLARATIONS["nproc"],
    "backend": DECLARATIONS["backend"],
    **{name: Recipe.model_fields[name] for name in _OF_THE_RECIPE},
    "config": _path(None, "The file of a training config, whose keys replace mylib's choices."),
}
_MISSING = {"model": "Choose a model.", "data": "Choose a file, or upload one."}
_ANY_MODEL = "a/model"


def allowed_values(name: str) -> tuple[Any, ...]:
    """The values that an option can take, if they are few, with its default first."""
    option = OPTIONS[name]
    if option.annotation is bool:
        return False, True
    kinds = (option.annotation, *get_args(option.annotation))
    values = [value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
    return tuple(sorted(values, key=lambda value: value != option.default))


class Choices:
    """`values` are what the form shows and stores, without the options left at their defaults.

    `objects` are the table and the config that the cell gave. Each counts while its field is empty.
    """

    def __init__(self, **arguments: Any) -> None:
        self._may_overwrite = arguments.pop("overwrite", False)
        self.values: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}
        given = {name: value for name, value in arguments.items() if value is not None}
        of_recipe = {k: v for k, v in given.items() if k in _OF_THE_RECIPE or k not in OPTIONS}
        recipe = Recipe.of(**{"model": _ANY_MODEL} | of_recipe)
        for name, value in given.items():
            if isinstance(value, str | os.PathLike):
                self.set(name, os.fspath(value))
            elif name == "config":
                self.objects[name] = recipe.config
            elif name == "data":
                # Preview and Start each read it, and the first would use an iterator up.
                self.objects[name] = list(value) if hasattr(value, "__next__") else value
            else:
                self.set(name, plain({name: value})[name])

    def get(self, name: str) -> Any:
        default = None if OPTIONS[name].is_required() else OPTIONS[name].default
        return self.values.get(name, self.objects.get(name, default))

    def set(self, name: str, value: Any) -> None:
        if value in (None, "", OPTIONS[name].default):
            self.values.pop(name, None)
        else:
            self.values[name] = value

    def enter(self, name: str, text: str) -> None:
        """Sets a value from what somebody typed."""
        value = parse(text, OPTIONS[name])
        if name == "chat_template" and value:
            value = text  # White space at its ends is part of what it renders.
        elif name == "lora_targets" and isinstance(value, str):
            value = [value]
        self.set(name, value)

    def settings(self) -> Settings:
        """In the form that a panel stores."""
        launch = {name: self.get(name) for name in ("nproc", "backend")}
        return {"config": {k: v for k, v in self.values.items() if k not in launch}, **launch}

    def restore(self, settings: Settings) -> None:
        self.values = {}
        launch = {name: settings[name] for name in ("nproc", "backend")}
        for name, value in (settings["config"] | launch).items():
            if name in OPTIONS:
                self.set(name, value)

    def missing(self) -> dict[str, str]:
        return {name: text for name, text in _MISSING.items() if self.get(name) is None}

    def problems(self) -> dict[str, str]:
        """What is wrong with each option, as far as that is known without reading the data."""
        problems = {}
        for name, value in self.values.items():
            try:
                self._check(name, value)
            except (MylibError, OSError, RuntimeError, ValueError) as error:
                problems[name] = str(error)
        if not problems:
            try:
                self.output()
            except (MylibError, OSError, RuntimeError, ValueError) as error:
                blamed = self.blame(error) if isinstance(error, ConfigError) else None
                problems[blamed or "output"] = str(error)
        return problems

    def blame(self, error: Exception) -> str | None:
        """The option to change. Errors begin with its name, or else quote its value."""
        text = str(error)
        if (named := re.match(r"(?:Both )?(\w+)(?: is| has| and| needs| can't|=)", text)) and (
            named[1] in OPTIONS
        ):
            return named[1]
        if isinstance(error.error if isinstance(error, RunFailed) else error, DataError):
            return "data"
        model = self.values.get("model")
        if model and re.match(rf"(Can't load )?\S*{re.escape(Path(model).name)}\b", text):
            return "model"
        return "output" if "another output" in text else None

    def recipe_options(self) -> dict[str, Any]:
        given = self.objects | self.values
        return {name: given[name] for name in _OF_THE_RECIPE if name in given}

    def recipe(self, **changes: Any) -> Recipe:
        return Recipe.of(**{"model": _ANY_MODEL} | self.recipe_options() | changes)

    def output(self, overwrite: bool = True) -> Output:
        """Raises if the folder can't be used. It changes nothing there."""
        return Output(self.get("output"), self.recipe(overwrite=overwrite))

    def python(self) -> str:
        """The code that does without the panel what Start does, with secrets masked."""
        given = {name: as_python(value, "    ") for name, value in redact(self.values).items()}
        if isinstance(config := self.get("config"), Config):
            given["config"] = as_python(redact(config.to_dict()), "    ")
        data = "data,  # What you gave the panel." if "data" in self.objects else "...,"
        lines = [
            f"{given.pop('model', '...')},",
            f"{given.pop('data')}," if "data" in given else data,
            f"output={given.pop('output', as_python(self.get('output')))},",
            *(f"{name}={source}," for name, source in given.items()),
        ]
        arguments = "".join(f"    {line}\n" for line in lines)
        note = f"# Put the secret back in place of each {MASK}.\n" if MASK in arguments else ""
        return f"import mylib\n\n{note}run = mylib.finetune(\n{arguments})"

    def finetune_in_job(self) -> Run:
        if missing := self.missing():
            raise MylibError(
                f"Nobody can fill in the panel in a job, so give it {' and '.join(missing)}: "
                "mylib.panel(model=..., data=..., output=...)."
            )
        arguments = {"output": self.get("output")} | self.objects | self.values
        return finetuning.finetune(**arguments, overwrite=self._may_overwrite)

    def _check(self, name: str, value: Any) -> None:
        if name in _OF_THE_RECIPE:
            Recipe.of(**{"model": _ANY_MODEL, name: value})
        elif name == "nproc":
            count_ranks(value)
        elif name == "backend" and value not in allowed_values(name):
            raise MylibError(f'backend is {value!r}: choose "local" or "spark".')
        elif name == "data" and not Path(value).expanduser().exists():
            raise DataError(f"There is no such file or folder, seen from {Path.cwd()}.")
