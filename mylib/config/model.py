"""A config as its user wrote it, and as one run reads it."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError, model_validator

from mylib.config import resolving
from mylib.config.checking import check_keys, explain
from mylib.config.fields import Support, is_auto, key, leaves, policy_of, value_at
from mylib.config.foreign import ForeignKeys
from mylib.config.json_schema import schema_of
from mylib.config.problems import InvalidConfig
from mylib.config.reading import Source, plain, read
from mylib.config.schema import Keys
from mylib.config.spellings import modernize
from mylib.redaction import redact_text


class Config(ForeignKeys, Keys):
    """A training config in DeepSpeed's vocabulary.

    Any key may still hold "auto", whatever its declared type. `resolve` fills them all in.
    """

    @classmethod
    def load(cls, source: "Source | Config") -> "Config":
        """Reads a dict, a file of JSON, Hjson or YAML, or such text or bytes, plain or base64."""
        if isinstance(source, Config):
            return Config.model_validate(source.to_dict())
        document, origin = read(source)
        try:
            return Config.model_validate(document)
        except InvalidConfig as error:
            raise InvalidConfig(error.problems, origin) from None

    @model_validator(mode="wrap")
    @classmethod
    def _check(cls, given: Any, validate: Callable[[Any], "Config"]) -> "Config":
        if not isinstance(given, Mapping):
            return validate(given)
        document = plain(given)
        problems = modernize(document) + check_keys(cls, document)
        try:
            config = validate(document)
        except ValidationError as error:
            raise InvalidConfig(problems + explain(error, document)) from None
        if problems:
            raise InvalidConfig(problems)
        return config

    def __repr__(self) -> str:
        """Masks secrets, since a notebook saves what a cell displays."""
        return redact_text(super().__repr__())

    def __str__(self) -> str:
        return redact_text(super().__str__())

    @classmethod
    def json_schema(cls) -> dict[str, Any]:
        """The JSON Schema of a config file, old spellings and "auto" included."""
        return schema_of(Config)

    def autos(self) -> list[str]:
        """The dotted paths of the keys that are "auto"."""
        paths = [path for path, value in leaves(self.to_dict()) if is_auto(value)]
        return [path for path in paths if path != "kernels" and not path.startswith("mlflow.tags")]

    def value(self, path: str) -> Any:
        """What was given at a dotted path, or None."""
        return value_at(self.to_dict(), path)

    def updated(self, values: Mapping[str, Any]) -> "Config":
        """A copy with these values set, by dotted path. None removes a key or a block."""
        document = self.to_dict()
        for path, value in values.items():
            *parents, name = path.split(".")
            block = document
            for parent in parents:
                if not isinstance(block.get(parent), dict) and value is not None:
                    block[parent] = {}
                block = block[parent] if isinstance(block.get(parent), dict) else {}
            if value is None:
                block.pop(name, None)
            else:
                block[name] = value
        return Config.model_validate(document)

    def notes(self) -> list[str]:
        """A line for each key that was given, that mylib doesn't need and that does no harm."""
        return [
            f"{path}: {field.description if support is Support.HARMLESS else 'Turned off.'}"
            for path, field, value in resolving.given_keys(self)
            if (support := policy_of(field).support) is not Support.HONOURED
            and not resolving.is_refused(field, value)
        ]

    def sequence_size(self) -> int:
        """`sequence_parallel_size`, which is 1 if it is "auto"."""
        return 1 if is_auto(self.sequence_parallel_size) else self.sequence_parallel_size

    def resolve(self, world_size: int) -> "ResolvedConfig":
        """The config of a run on `world_size` ranks. Raises what can't be filled or is refused."""
        document = self.to_dict()
        problems = resolving.refusals(self) + resolving.fill(document, world_size)
        resolved = ResolvedConfig.model_validate(document)
        if problems := problems + list(resolving.conflicts(resolved)):
            raise InvalidConfig(problems)
        return resolved


class ResolvedConfig(Config):
    """A config with no "auto" left and all three batch sizes known: each key has its type."""

    train_batch_size: int = key(..., "Samples in an optimizer step.", gt=0)
    train_micro_batch_size_per_gpu: int = key(..., "Samples in one forward pass.", gt=0)
    gradient_accumulation_steps: int = key(..., "Micro-batches in an optimizer step.", gt=0)
