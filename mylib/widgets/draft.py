"""The settings of a run while they are being edited, and may be wrong.

The form and a job's parameters both edit a draft. It holds the user's whole document, so the keys
that neither touches are kept, and it asks the config's schema what each key may hold.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml
from pydantic.fields import FieldInfo

from mylib.config import Config, InvalidConfig, Problem, ResolvedConfig, Source
from mylib.config.checking import declared
from mylib.config.fields import AUTO, is_auto, key, value_at
from mylib.config.optimizers import Optimizer, Scheduler, Typed
from mylib.config.reading import plain, read
from mylib.config.spellings import modernize
from mylib.errors import MylibError
from mylib.launcher import count_ranks
from mylib.redaction import MASK
from mylib.tracking.redact import redact
from mylib.widgets.settings import Settings

STAGE = "zero_optimization.stage"
MICRO_BATCH = "train_micro_batch_size_per_gpu"
OVERRIDES = "overrides_trainer"

_STARTER = {
    MICRO_BATCH: 8,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
    "zero_optimization": {"stage": 2},
}
_TYPED: dict[str, type[Typed]] = {"optimizer": Optimizer, "scheduler": Scheduler}
_HALF_PRECISIONS = ("bf16", "fp16")


def _setting(annotation: Any, default: object, description: str) -> FieldInfo:
    return FieldInfo.from_annotated_attribute(annotation, key(default, description))


# Three settings aren't keys of the config: two go to `launch`, and one stands for two blocks.
DECLARATIONS = {
    **dict(declared(Config)),
    "nproc": _setting(int, AUTO, "How many processes train."),
    "backend": _setting(Literal["local", "spark"], "local", "This machine, or Spark's executors."),
    "precision": _setting(
        Literal["fp32", "bf16", "fp16", "auto"],
        "fp32",
        "The type of the arithmetic. With auto it is that of a Trainer's arguments, or else fp32.",
    ),
}


@dataclass(frozen=True)
class Review:
    """What the schema says of a draft.

    `errors` stop a run. `unresolved` are keys, such as those left "auto", that the training
    function may still fill in.
    """

    errors: tuple[Problem, ...]
    unresolved: tuple[Problem, ...] = ()
    config: Config | None = None
    resolved: ResolvedConfig | None = None
    ranks: int | None = None
    local: bool = True


class Draft:
    """Owns the config's document and the launch options, from `load` through any number of edits.

    It may be invalid at any time: `review` lists its problems, and `checked` raises them.
    """

    def __init__(
        self, source: Source | Config | None = None, nproc: object = AUTO, backend: str = "local"
    ) -> None:
        self._launch: dict[str, Any] = {"nproc": nproc, "backend": backend}
        self.load(_STARTER if source is None else source)

    def load(self, source: Source | Config) -> None:
        """Takes any document that can be read. Its mistakes are left for `review` to report."""
        document = source.to_dict() if isinstance(source, Config) else read(source)[0]
        modern = plain(document)
        self.document = document if modernize(modern) else modern
        self._shelved_params: dict[tuple[str, str], Any] = {}

    def settings(self) -> Settings:
        return {"config": plain(self.document), **self._launch}

    def restore(self, settings: Settings) -> None:
        self.load(settings["config"])
        self._launch = {name: settings[name] for name in self._launch}

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self._content_for(path))

    def is_saved_in(self, path: Path) -> bool:
        content = self._content_for(path)
        return path.stat().st_size == len(content) and path.read_bytes() == content

    def _content_for(self, path: Path) -> bytes:
        if path.suffix.lower() in (".yaml", ".yml"):
            return yaml.safe_dump(self.document, sort_keys=False).encode()
        return f"{json.dumps(self.document, indent=2)}\n".encode()

    def get(self, path: str) -> Any:
        """What was given at a dotted path, or None."""
        if path == "precision":
            enabled = (name for name in _HALF_PRECISIONS if self.get(f"{name}.enabled") is True)
            is_open = any(is_auto(self.get(f"{name}.enabled")) for name in _HALF_PRECISIONS)
            return " and ".join(enabled) or (AUTO if is_open else None)
        return value_at(self._launch if path in self._launch else self.document, path)

    def set(self, path: str, value: Any) -> None:
        """None removes the key, which restores its default."""
        block, _, name = path.partition(".")
        if path in self._launch:
            self._launch[path] = DECLARATIONS[path].default if value is None else value
        elif path == "precision":
            self._set_precision(value)
        elif block in _TYPED and name == "type":
            self._set_type(block, value)
        else:
            _put(self.document, path.split("."), value)

    def enter(self, path: str, text: str) -> None:
        """Sets a value from what somebody typed."""
        is_tag = path.startswith("mlflow.tags.")
        self.set(path, text if is_tag else parse(text, self.declaration(path)))

    def declaration(self, path: str) -> FieldInfo | None:
        block, _, name = path.partition(".params.")
        return self.params(block).get(name) if name else DECLARATIONS.get(path)

    def params(self, block: str) -> dict[str, FieldInfo]:
        """The arguments of the chosen optimizer or scheduler, if mylib declares its type."""
        kind = _TYPED.get(block)
        chosen = kind.canonical(self.get(f"{block}.type")) if kind else None
        return dict(kind.PARAMS[chosen].model_fields) if kind and chosen else {}

    def choices(self, path: str) -> tuple[Any, ...]:
        """The values that a setting can take, if they are few."""
        block, _, name = path.partition(".")
        if block in _TYPED and name == "type":
            return (None, *_TYPED[block].PARAMS)
        field = self.declaration(path)
        if field and path == STAGE:
            highest = next(limit.le for limit in field.metadata if hasattr(limit, "le"))
            return (*range(highest + 1), AUTO)
        if field and get_origin(field.annotation) is Literal:
            return get_args(field.annotation)
        return (False, True) if field and field.annotation is bool else ()

    def review(self) -> Review:
        ranks, errors = self._review_launch()
        config = resolved = None
        open_paths = set[str]()
        try:
            config = Config.load(self.document)
            # hf.Trainer fills these from its arguments.
            open_paths = {*config.autos(), MICRO_BATCH}
            if ranks is None:
                open_paths.add("train_batch_size")
            # `initialize` fills the stage from the model, and the stage decides no other key.
            staged = config.updated({STAGE: 3}) if is_auto(config.value(STAGE)) else config
            resolved = staged.resolve(ranks or 1)
        except InvalidConfig as error:
            errors += error.problems
        return Review(
            errors=tuple(problem for problem in errors if problem.path not in open_paths),
            unresolved=tuple(problem for problem in errors if problem.path in open_paths),
            config=config,
            resolved=resolved,
            ranks=ranks,
            local=self.get("backend") == "local",
        )

    def checked(self) -> Config:
        review = self.review()
        if review.errors or review.config is None:
            raise InvalidConfig(review.errors)
        return review.config

    def for_run(self, resume: bool | None = None) -> dict[str, Any]:
        """The config that the function gets. Without `resume`, the config's own key decides."""
        run = Draft(self.document)
        if resume is not None and self.get("checkpoint.dir"):
            run.set("checkpoint.resume", resume)
        # What the form shows is what runs, whatever a Trainer's arguments say.
        return {**run.document, OVERRIDES: run.document.get(OVERRIDES, True)}

    def python(self, function: str) -> str:
        """The code that does without the panel what Start does, with secrets masked."""
        options = [
            f", {name}={as_python(value)}"
            for name, value in self._launch.items()
            if value != DECLARATIONS[name].default
        ]
        call = f"run = mylib.launch({function}, args=(config,){''.join(options)})"
        config = as_python(redact(self.for_run(resume=False)))
        note = f"# Put the secret back in place of each {MASK}.\n" if MASK in config else ""
        return f"import mylib\n\n{note}config = {config}\n{call}"

    def _review_launch(self) -> tuple[int | None, list[Problem]]:
        """The number of ranks, where it can be known before launching."""
        nproc, backend = self._launch["nproc"], self._launch["backend"]
        errors = []
        if backend not in self.choices("backend"):
            errors.append(Problem("backend", f"should be 'local' or 'spark', not {backend!r}"))
        if type(nproc) is int and nproc > 0:
            return nproc, errors
        if nproc != AUTO:
            errors.append(Problem("nproc", f"should be 'auto' or 1 or more, not {nproc!r}"))
        elif backend == "local":
            try:
                return count_ranks(AUTO), errors
            except MylibError:
                pass  # There is no torch yet to count GPUs for. `launch` will say so.
        return None, errors

    def _set_precision(self, precision: object) -> None:
        if precision is not None and precision not in self.choices("precision"):
            message = f"should be 'fp32', 'bf16', 'fp16' or 'auto', not {precision!r}"
            raise InvalidConfig([Problem("precision", message)])
        # fp32 is spelt out, as a Trainer would fill keys that are left out.
        others = {"fp32": False, AUTO: AUTO}.get(str(precision))
        for name in _HALF_PRECISIONS:
            self.set(f"{name}.enabled", name == precision or others)

    def _set_type(self, block: str, chosen: object) -> None:
        """Carries over the arguments that the new type shares, and shelves the rest."""
        params = self.get(f"{block}.params")
        params = params if isinstance(params, dict) else {}
        self._shelved_params[block, str(self.get(f"{block}.type")).lower()] = params
        was_known = self.params(block)
        if chosen is None:
            self.document.pop(block, None)
            return
        _put(self.document, [block, "type"], chosen)
        known = self.params(block)
        shelved = self._shelved_params.get((block, str(chosen).lower()), {})
        kept = {name: value for name, value in shelved.items() if not (name in was_known and known)}
        shared = known or ("lr", "weight_decay")
        kept |= {name: value for name, value in params.items() if name in shared}
        if chosen == "WarmupDecayLR":
            # Its own default would overrule the optimizer's rate.
            kept.setdefault("warmup_max_lr", AUTO)
        _put(self.document, [block, "params"], kept or None)


def parse(text: str, field: FieldInfo | None) -> Any:
    """Text as the value that it stands for. What makes no sense stays text, for the schema."""
    text = text.strip()
    declared_as = field.annotation if field else None
    is_union = get_origin(declared_as) in (Union, UnionType)
    members = get_args(declared_as) if is_union else (declared_as,)
    kinds = {get_origin(member) or member for member in members}
    if not text or str in kinds:
        return text or None
    if kinds & {list, tuple} and "," in text and not text.startswith("["):
        return [parse(item, None) for item in text.strip("()").split(",")]
    for reader in (int, float, json.loads):
        try:
            value = reader(text)
        except (ValueError, RecursionError):
            continue
        return text if isinstance(value, float) and not math.isfinite(value) else value
    return text


def as_text(value: Any) -> str:
    """The inverse of `parse`."""
    if isinstance(value, list | tuple) and len(value) > 1:
        return ", ".join(map(as_text, value))
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value).replace("e-0", "e-")


def _put(block: dict[str, Any], names: list[str], value: Any) -> None:
    name, *rest = names
    if rest:
        inner = block[name] if isinstance(block.get(name), dict) else {}
        _put(inner, rest, value)
        value = inner or None
    if value is None:
        block.pop(name, None)
    else:
        block[name] = value


def as_python(value: Any, indent: str = "") -> str:
    """Python source, with a block on one line where it fits."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return f"[{', '.join(as_python(item, indent) for item in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if not isinstance(value, dict):
        return repr(value)
    inner = indent + "    "
    items = [f"{as_python(name)}: {as_python(item, inner)}" for name, item in value.items()]
    line = f"{{{', '.join(items)}}}"
    if len(inner + line) <= 76 and "\n" not in line:
        return line
    return "{\n" + "".join(f"{inner}{item},\n" for item in items) + indent + "}"
