"""The folder that a run ends in. Until then, all of the run's own files are in one folder in it:

unfinished/finetune.json      what decides the run, so that only the same one resumes
unfinished/checkpoints/
unfinished/finetune-data-*/   the rows and their tokens, for as long as one launch lasts
unfinished/model/             the result, which moves up once it is whole
"""

import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mylib.checkpoint import files
from mylib.checkpoint.claims import Claim
from mylib.checkpoint.folder import Folder, as_path, saves
from mylib.errors import CheckpointError, MylibError
from mylib.finetuning.recipe import Recipe

_log = logging.getLogger("mylib")

RECORD = "finetune.json"
_UNFINISHED = "unfinished"
# A loader starts from one of these, so they go first and arrive last.
_ENTRY_POINTS = ("config.json", "adapter_config.json")
# What another model may have left, and a loader would mix into this one.
_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*-of-*.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_SCRATCH_PREFIX = "finetune-data-"
_OURS_IN_UNFINISHED = re.compile(rf"finetune\.json|checkpoints|model|{_SCRATCH_PREFIX}.*|\..*")
_MEANINGS = {
    "weights_digest": "The weights in the model's folder have changed. ",
    "data_digest": "The rows, or the columns that are read, have changed. ",
    "tokens_digest": "The tokenizer, chat_template, max_length or overlong has changed. ",
}

Record = dict[str, Any]


class Output:
    """Making one refuses a folder that the recipe may not write to, and changes nothing."""

    def __init__(self, folder: Folder, recipe: Recipe) -> None:
        self.folder, self._overwrite = as_path(folder), recipe.overwrite
        self._unfinished = self.folder / _UNFINISHED
        self.checkpoints = self._unfinished / "checkpoints"
        self.draft = self._unfinished / "model"
        self._existed = self.folder.exists()
        if self.folder.resolve() == Path(recipe.model):
            raise MylibError(f"output is the model's own folder, {self.folder}. Choose another.")
        if Path(recipe.model).is_relative_to(self._unfinished.resolve()):
            raise MylibError(
                f"The model is in {self._unfinished}, which this run would delete. Move it, or "
                "choose another output."
            )
        if self._existed and not self.folder.is_dir():
            raise MylibError(f"output is {self.folder}, which is a file. Give a folder.")
        self._check_free()

    def make_scratch(self) -> Path:
        """For the data. It is here since every rank sees this disk, and /tmp is often memory."""
        try:
            self._unfinished.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=self._unfinished))
        except OSError as error:
            raise MylibError(
                f"Can't write to {self.folder}: {error.strerror}. Choose another output."
            ) from None

    def remove_scratch(self, scratch: Path) -> None:
        """Also removes the folders that a run which saved nothing has left empty."""
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):
            self.checkpoints.rmdir()
        with suppress(OSError):
            if [path.name for path in self._unfinished.iterdir()] == [RECORD]:
                (self._unfinished / RECORD).unlink()
            self._unfinished.rmdir()
            if not self._existed:
                self.folder.rmdir()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Rank 0 holds it throughout, and alone calls the methods below."""
        try:
            claim = Claim(self._unfinished)
        except CheckpointError:
            raise MylibError(
                f"Another run is writing to {self.folder}. Stop it, or choose another output."
            ) from None
        try:
            yield
        finally:
            claim.release()

    def earlier(self) -> Record:
        """The record of a run that can be resumed, or else an empty one."""
        if not (self.checkpoints.is_dir() and saves(self.checkpoints)):
            return {}
        try:
            return dict(json.loads((self._unfinished / RECORD).read_bytes()))
        except (OSError, ValueError):
            return {"settings": {}}

    def resume(self, settings: Record) -> Record:
        """The earlier run's record if it had these settings, and otherwise an empty one."""
        earlier = self.earlier()
        was = earlier.get("settings", settings)
        if not (changed := [name for name in settings if was.get(name) != settings[name]]):
            return earlier
        name = changed[0]
        old, new = ("not set" if each.get(name) is None else each[name] for each in (was, settings))
        conflict = f"an unfinished run whose {name} was {old}, and now it is {new}"
        if not self._overwrite:
            raise MylibError(
                f"{self.folder} holds {conflict}. {_MEANINGS.get(name, '')}To resume that run, "
                "start it as before. To discard it, pass overwrite=True (--overwrite)."
            )
        _log.warning("As overwrite is on, this run discards %s.", conflict)
        shutil.rmtree(self.checkpoints)
        return {}

    def begin(self, record: Record) -> None:
        _write(self._unfinished / RECORD, record)

    def new_draft(self) -> Path:
        shutil.rmtree(self.draft, ignore_errors=True)
        self.draft.mkdir()
        return self.draft

    def publish(self, record: Record) -> None:
        """Moves the draft up. Files that belong to no model stay as they are."""
        self._check_free(f" The tuned model is in {self.draft}.")
        _write(self.draft / RECORD, record)
        new = sorted(self.draft.rglob("*"), key=lambda path: path.name in _ENTRY_POINTS)
        for path in new:
            files.sync_path(path)
        for pattern in (*_ENTRY_POINTS, *_MODEL_FILES):
            for old in self.folder.glob(pattern):
                old.unlink()
        for path in filter(Path.is_file, new):
            target = self.folder / path.relative_to(self.draft)
            target.parent.mkdir(exist_ok=True)
            files.replace(target, path)
        files.sync_folders(self.folder)

    def finish(self) -> None:
        shutil.rmtree(self._unfinished, ignore_errors=True)

    def _check_free(self, sequel: str = "") -> None:
        names = (path.name for path in self.folder.glob("[!.]*"))
        if (taken := next((n for n in names if n != _UNFINISHED), None)) and not self._overwrite:
            raise MylibError(
                f"{self.folder} already has {taken}. Choose another output, or pass "
                f"overwrite=True (--overwrite) to replace the model in it.{sequel}"
            )
        # A training config often has this name too.
        config = self.folder / "config.json"
        if config.is_file() and b'"model_type"' not in config.read_bytes():
            raise MylibError(
                f"{config} isn't a model's config, and the tuned model would replace it. Move it, "
                f"or choose another output.{sequel}"
            )
        for path in self._unfinished.glob("*"):
            if not _OURS_IN_UNFINISHED.fullmatch(path.name):
                raise MylibError(
                    f"finetune needs the folder {self._unfinished} for itself, and would delete "
                    f"{path.name} with it. Move that, or choose another output.{sequel}"
                )


def _write(path: Path, record: Record) -> None:
    path.unlink(missing_ok=True)  # Some mounts can't overwrite a file.
    files.write(path, [json.dumps(record, indent=2).encode(), b"\n"])
