"""Every option of a fine-tuning run, documented where it is declared."""

import difflib
import os
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from mylib.config import Config
from mylib.errors import ConfigError

Method = Literal["full", "lora", "qlora"]

_FOR_AN_ADAPTER = {"lora_rank", "lora_alpha", "lora_targets"}
_ALSO_IN_THE_CONFIG = {
    "batch_size": "train_batch_size",
    "steps": "total_steps",
    "learning_rate": "optimizer.params.lr",
    "register_as": "mlflow.register_as",
}


def _option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Recipe(BaseModel):
    """What the user asked for. None leaves an option to be worked out from the model and data."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = _option(..., "A causal language model's name on Hugging Face, or its folder.")
    method: Literal[Method, "auto"] = _option(
        "auto", "full, lora or qlora. By default, the first of these that fits without offload."
    )
    epochs: float | None = _option(None, "Passes over the data. By default, 3.", gt=0)
    steps: int | None = _option(None, "Optimizer steps, in the place of epochs.", gt=0)
    batch_size: int | None = _option(
        None, "Examples in a step, over all ranks. By default 16, or one for each rank.", gt=0
    )
    learning_rate: float | None = _option(
        None, "The highest rate. By default 2e-5, or 2e-4 for an adapter.", gt=0
    )
    held_out: float | None = _option(
        None,
        "Examples to measure the loss on and not train on, as a count or a fraction. By default, "
        "a twentieth and at most 200.",
        ge=0,
    )
    max_length: int | None = _option(
        None, "Tokens in an example. By default the model's limit, or 1,024 for plain text.", gt=1
    )
    overlong: Literal["error", "truncate", "drop"] = _option(
        "error", "What to do with a longer chat: error, truncate or drop."
    )
    columns: dict[str, str] | None = _option(None, "Which column of the data has which part.")
    encoding: str | None = _option(None, "The files' encoding, if it isn't Unicode.")
    chat_template: str | None = _option(
        None, "A Jinja template or its file, in the place of the model's."
    )
    lora_rank: int = _option(16, "The adapter's rank.", gt=0)
    lora_alpha: int | None = _option(None, "The adapter's alpha. By default, twice its rank.", gt=0)
    lora_targets: list[str] | None = _option(
        None, "The layers that get an adapter. By default, every linear one in the blocks."
    )
    merge: bool = _option(False, "Save a whole model, with the adapter merged into it.")
    samples: int = _option(2, "Answers to generate at the end, as a check.", ge=0)
    register_as: str | None = _option(
        None, "Log the model to MLflow, and register it by this name."
    )
    overwrite: bool = _option(False, "Replace a model, or another unfinished run, in the output.")
    seed: int = _option(0, "For the split, the order, dropout and the adapter.", ge=0, lt=2**32)
    revision: str | None = _option(None, "The model's branch, tag or commit.")
    trust_remote_code: bool = _option(False, "Run the code that comes with the model.")
    config: Config = _option(
        Config.load({}), "A training config, whose keys replace mylib's choices."
    )

    @classmethod
    def of(cls, **options: Any) -> "Recipe":
        """Checks the options, and moves into them what the config says of the same things."""
        given = {name: value for name, value in options.items() if value is not None}
        given["config"] = config = Config.load(given.get("config", {}))
        for name, path in _ALSO_IN_THE_CONFIG.items():
            value = config.value(path)
            if value not in (None, "auto") and given.setdefault(name, value) != value:
                raise ConfigError(
                    f"{name} is {given[name]}, but the config's {path} is {value}. Give one."
                )
        if {"epochs", "steps"} <= given.keys():
            raise ConfigError("Both epochs and steps say how long to train. Give one.")
        for name in given.keys() & _FOR_AN_ADAPTER if given.get("method") == "full" else ():
            raise ConfigError(f'{name} is for an adapter, and method="full" has none. Remove one.')
        if config.value("checkpoint.dir"):
            raise ConfigError(
                "finetune keeps its checkpoints inside `output`. Remove checkpoint.dir from the "
                "config; the block's other keys still apply."
            )
        try:
            return cls(**given)
        except ValidationError as error:
            raise ConfigError(_explain(error)) from None

    @field_validator("model", mode="before")
    @classmethod
    def _name_or_folder(cls, model: Any) -> str:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model).strip():
            raise ValueError("give a name on Hugging Face, or a folder that save_pretrained wrote")
        folder = Path(model).expanduser()
        # An adapter records this, and must find its base from any working folder.
        return str(folder.resolve()) if folder.is_dir() else os.fspath(model).strip()

    @field_validator("chat_template", mode="before")
    @classmethod
    def _text_or_file(cls, template: Any) -> Any:
        if isinstance(template, os.PathLike) or (isinstance(template, str) and "{" not in template):
            try:
                return Path(template).expanduser().read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                reason = getattr(error, "strerror", "It isn't UTF-8")
                raise ValueError(f"give a Jinja template, or its file ({reason})") from None
        return template

    @field_validator("held_out")
    @classmethod
    def _count_or_fraction(cls, size: float) -> float:
        if size > 1 and not size.is_integer():
            raise ValueError("give a whole number of examples, or a fraction below 1")
        return size

    @property
    def methods(self) -> tuple[Method, ...]:
        """Those that it allows, from the one that changes the model most."""
        if self.method != "auto":
            return (self.method,)
        asks_for_adapter = self.model_fields_set & _FOR_AN_ADAPTER
        return ("lora", "qlora") if asks_for_adapter else ("full", "lora", "qlora")

    @property
    def adapter_options(self) -> dict[str, Any]:
        return self.model_dump(include=_FOR_AN_ADAPTER)

    @property
    def hub_options(self) -> dict[str, Any]:
        """For each of transformers' `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(name, Recipe.model_fields, n=1)
        advice = f"Did you mean {close[0]}?" if close else "docs/finetuning.md lists them."
        return f"finetune has no option {name}. {advice}"
    if problem["type"] == "missing":
        return f"finetune needs a {name}."
    value = problem["input"]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    found = repr(value) if isinstance(value, str | int | float) else f"a {type(value).__name__}"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{name} is {found}: {reason}."
