"""A model's weights as standard files, for tools that know nothing of mylib."""

import json
import math
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mylib.checkpoint import files
from mylib.checkpoint.folder import DeepSpeedSave, Folder, as_path, require
from mylib.checkpoint.manifest import ADAPTER, DTYPES, EXTRA_STATE, MODEL_CONFIG, WEIGHT
from mylib.checkpoint.reader import DeepSpeedReader, Reader
from mylib.checkpoint.values import dtype_name
from mylib.checkpoint.verifying import check_records
from mylib.checkpoint.writer import dense, memory_of
from mylib.errors import CheckpointError

MAX_SHARD_BYTES = 5_000_000_000

# Makes a new file at the path that it is given.
Make = Callable[[Path], None]


def read_state_dict(folder: Folder, tag: str | int | None = None) -> dict[str, Any]:
    """A save's weights, in master precision, and buffers, under the model's own names."""
    with closing(open_model(folder, tag)) as reader:
        filed = reader.manifest.model_tensors()
        tensors = {place: reader.tensor(*place) for place in dict.fromkeys(filed.values())}
        return {name: tensors[place] for name, place in filed.items()} | _extra_state(reader)


def export(
    folder: Folder,
    output: Folder,
    tag: str | int | None = None,
    *,
    dtype: torch.dtype | None = None,
    max_shard_bytes: float = MAX_SHARD_BYTES,
    whole: bool = False,
) -> Path:
    """Writes a save's model into `output` as safetensors, in a few megabytes of memory.

    `dtype` converts the floating-point weights. Returns the file to open: `model.safetensors`, or
    the index of the shards. Of a LoRA run it writes the adapter, unless asked for the `whole`.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise CheckpointError(f"dtype must be one such as torch.bfloat16, not {dtype!r}.")
    if not isinstance(max_shard_bytes, int | float) or not max_shard_bytes > 0:
        raise CheckpointError(
            f"max_shard_bytes must be a positive number such as 5e9, not {max_shard_bytes!r}."
        )
    with closing(open_model(folder, tag)) as reader:
        filed = reader.manifest.model_tensors()
        extra, config = _extra_state(reader), _model_config(reader, dtype)
        prefix = ""
        if reader.has_value(ADAPTER) and not whole:
            adapter = reader.value(ADAPTER)
            filed = {new: filed[old] for new, old in adapter["names"].items() if old in filed}
            # peft reads no shards.
            prefix, extra, config, max_shard_bytes = "adapter_", {}, adapter["config"], math.inf
        entries = [entry_for(name, value) for name, value in extra.items()]
        for name, (key, stored_name) in filed.items():
            stored = reader.tensors[key][stored_name]
            exported = reader.dtype_of(stored)
            if dtype and key == WEIGHT and exported.is_floating_point:
                exported = dtype
            entries.append(entry_of(name, exported, stored.shape))

        def runs(name: str) -> Iterable[Tensor]:
            return [extra[name]] if name in extra else reader.runs(*filed[name])

        output = as_path(output)
        weights = output / f"{prefix}model.safetensors"
        path = write_safetensors(weights, entries, runs, max_shard_bytes)
        if config is not None:
            publish({output / f"{prefix}config.json": partial(_write_json, config)})
        return path


def write_state_dict(path: Path, state: dict[str, Any]) -> None:
    """As safetensors if the name says so, and otherwise as `torch.save` does."""
    if path.suffix == ".safetensors":
        entries = [entry_for(name, value) for name, value in state.items()]
        write_safetensors(path, entries, lambda name: [state[name]])
    else:
        publish({path: partial(_write_pickle, state)})


def entry_of(name: str, dtype: torch.dtype, shape: Sequence[int]) -> files.Entry:
    if not DTYPES.get(dtype_name(dtype), (0, None))[1]:
        raise CheckpointError(f"{name!r} is of {dtype}, which safetensors can't hold.")
    return files.Entry(name, dtype_name(dtype), tuple(shape), math.prod(shape) * dtype.itemsize)


def entry_for(name: str, value: object) -> files.Entry:
    if not isinstance(value, Tensor):
        raise CheckpointError(
            f"{name!r} is a {type(value).__name__}, and safetensors holds only tensors. Use "
            "mylib.checkpoint.read_state_dict, or save_16bit_model with a .bin file."
        )
    return entry_of(name, value.dtype, value.shape)


def write_safetensors(
    path: Path,
    entries: list[files.Entry],
    runs: Callable[[str], Iterable[Tensor]],
    max_shard_bytes: float = math.inf,
) -> Path:
    """`runs(name)` gives a tensor's elements in order. Shards are named as transformers' are."""
    # Wide elements first, so that each tensor is aligned for readers that map the file.
    shards = [
        sorted(shard, key=lambda entry: -DTYPES[entry.dtype][0])
        for shard in split(entries, max_shard_bytes)
    ]

    def chunks(shard: list[files.Entry]) -> Iterator[bytes | memoryview]:
        yield files.safetensors_header(shard)
        for entry in shard:
            for run in runs(entry.name) if entry.nbytes else ():
                yield memory_of(dense(run.reshape(-1).to("cpu", getattr(torch, entry.dtype))))

    def write(shard: list[files.Entry], target: Path) -> None:
        files.write(target, chunks(shard))

    index = path.with_name(f"{path.name}.index.json")
    contents: dict[Path, Make] = {path: partial(write, shards[0])}
    if len(shards) > 1:
        named = {
            f"{path.stem}-{number:05d}-of-{len(shards):05d}{path.suffix}": shard
            for number, shard in enumerate(shards, 1)
        }
        table = {
            "metadata": {"total_size": sum(entry.nbytes for entry in entries)},
            "weight_map": {entry.name: name for name, shard in named.items() for entry in shard},
        }
        contents = {path.with_name(name): partial(write, shard) for name, shard in named.items()}
        contents[index] = partial(_write_json, table)
    publish(contents)

    # A loader would prefer what an earlier export with other shards left here.
    of_an_export = re.compile(
        rf"{re.escape(path.stem)}(-\d{{5}}-of-\d{{5}})?{re.escape(path.suffix)}(\.index\.json)?"
    )
    for other in path.parent.iterdir():
        if other not in contents and of_an_export.fullmatch(other.name):
            other.unlink()
            files.sync_path(path.parent)
    return index if len(shards) > 1 else path


def split(entries: list[files.Entry], max_bytes: float) -> list[list[files.Entry]]:
    """A tensor is never cut, so one that is larger than `max_bytes` has a shard to itself."""
    shards: list[list[files.Entry]] = [[]]
    used = 0
    for entry in entries:
        if shards[-1] and used + entry.nbytes > max_bytes:
            shards.append([])
            used = 0
        shards[-1].append(entry)
        used += entry.nbytes
    return shards


def publish(contents: dict[Path, Make]) -> None:
    """Writes files into one folder, and returns once they are on the disk.

    Those that exist already are replaced only once all the new ones are whole. The last is the one
    that a reader opens, such as the index of the shards before it.
    """
    drafts: dict[Path, Path] = {}
    try:
        try:
            for path, make in contents.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                aside = path.with_name(f"{path.name}.{secrets.token_hex(4)}.new")
                drafts[path] = aside if path.exists() else path
                make(drafts[path])
        except BaseException:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
            raise
        if len(drafts) > 1 and drafts[path] != path:
            # Or an interruption would leave old and new shards that load as one model.
            path.unlink()
            files.sync_path(path.parent)
        for path, draft in drafts.items():
            if draft != path:
                files.replace(path, draft)
        files.sync_folders(path.parent)
    except OSError as error:
        raise CheckpointError(
            f"{error.filename or path} couldn't be written: {error.strerror}. "
            "Free some space or choose another folder."
        ) from error


def open_model(folder: Folder, tag: str | int | None) -> Reader:
    save = require(folder, tag)
    if not isinstance(save, DeepSpeedSave):
        return Reader(save)
    reader = DeepSpeedReader(save)
    check_records(save, reader.layout.model_records)
    return reader


def _extra_state(reader: Reader) -> dict[str, Any]:
    return dict(reader.value(EXTRA_STATE)) if reader.has_value(EXTRA_STATE) else {}


def _model_config(reader: Reader, dtype: torch.dtype | None) -> dict[str, Any] | None:
    """`from_pretrained` loads in the dtype that the config names, so that must be the export's."""
    if not reader.has_value(MODEL_CONFIG):
        return None
    config = dict(reader.value(MODEL_CONFIG))
    stored = (reader.dtype_of(tensor) for tensor in reader.tensors.get(WEIGHT, {}).values())
    dtype = dtype or next((kind for kind in stored if kind.is_floating_point), torch.float32)
    keys = [key for key in ("dtype", "torch_dtype") if key in config]
    return config | dict.fromkeys(keys, dtype_name(dtype))


def _write_json(document: dict[str, Any], path: Path) -> None:
    files.write(path, [json.dumps(document, indent=2).encode(), b"\n"])


def _write_pickle(state: dict[str, Any], path: Path) -> None:
    with path.open("xb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            # torch hides a failed write behind a complaint about its position in the file.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        file.flush()
        files.sync(file.fileno())
