"""`mylib checkpoint list|verify|export`."""

import argparse
from contextlib import suppress

from pydantic import ByteSize, TypeAdapter, ValidationError

from mylib import checkpoint
from mylib.checkpoint import Save
from mylib.checkpoint.folder import DeepSpeedSave, as_path, manifest_of, require
from mylib.checkpoint.verifying import check_whole
from mylib.cli.tables import print_table
from mylib.errors import CheckpointError

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    listing = actions.add_parser("list", help="show a folder's saves, oldest first")
    verify = actions.add_parser("verify", help="check every byte of a folder's saves")
    export = actions.add_parser("export", help="write a save's model as standard safetensors")
    for action in (listing, verify, export):
        action.add_argument("folder", help="the folder that was given to save_checkpoint")
    verify.add_argument("--tag", help="check this save only")
    export.add_argument("output", help="the folder to write to")
    export.add_argument("--tag", help="by default, the newest save")
    export.add_argument(
        "--dtype", choices=[*_DTYPES, *_DTYPES.values()], help="by default, the saved precision"
    )
    export.add_argument(
        "--max-shard-size", type=_size, default="5GB", metavar="SIZE", help="default: 5GB"
    )
    export.add_argument(
        "--whole", action="store_true", help="of a LoRA run, all the weights and not the adapter"
    )


def run(args: argparse.Namespace) -> int:
    return {"list": _list, "verify": _verify, "export": _export}[args.action](args)


def _list(args: argparse.Namespace) -> int:
    if not as_path(args.folder).is_dir():
        raise CheckpointError(f"{args.folder} isn't a folder.")
    saves = checkpoint.saves(args.folder)
    if not saves and not checkpoint.newest(args.folder):
        print(f"{args.folder} has no saves.")
        return 0
    latest = None
    with suppress(CheckpointError):  # Damage shows in its own row.
        latest = checkpoint.newest(args.folder)
    rows: list[tuple[str, ...]] = [("TAG", "STEP", "RANKS", "SIZE", "SAVED", "STATUS")]
    rows += [_row(save, save == latest) for save in reversed(saves)]
    print_table(rows)
    return 0


def _row(save: Save, is_latest: bool) -> tuple[str, ...]:
    if save.status != "complete":
        return save.tag, "", "", "", "", save.status
    manifest = manifest_of(save)
    summary = manifest.summary
    when = summary.created.strftime("%Y-%m-%d %H:%M:%S %Z")
    nbytes, notes = manifest.nbytes, ["complete", *["latest"] * is_latest]
    if isinstance(save, DeepSpeedSave):
        nbytes = sum(path.stat().st_size for path in save.path.glob("*_states.pt"))
        notes.append(f"by {summary.written_by}")
    return (
        save.tag,
        str(summary.step),
        str(summary.ranks),
        ByteSize(nbytes).human_readable(decimal=True, separator=" "),
        when,
        ", ".join(notes),
    )


def _verify(args: argparse.Namespace) -> int:
    saves = checkpoint.saves(args.folder) if args.tag is None else []
    if all(save.status == "interrupted" for save in saves):
        saves = [require(args.folder, args.tag)]
    damaged = 0
    for save in reversed(saves):
        if save.status == "interrupted":
            print(f"{save.tag}: interrupted, and ignored by loads")
            continue
        try:
            check_whole(save)
        except CheckpointError as error:
            damaged += 1
            print(f"{save.tag}: {error}")
        else:
            print(f"{save.tag}: ok")
    if damaged:
        checked = sum(save.status != "interrupted" for save in saves)
        raise CheckpointError(f"{damaged} of {checked} saves can't be used.")
    return 0


def _export(args: argparse.Namespace) -> int:
    save = require(args.folder, args.tag)
    try:
        import torch
    except ModuleNotFoundError:
        raise CheckpointError("An export needs torch. Run `mylib bootstrap` first.") from None

    dtype = getattr(torch, _DTYPES.get(args.dtype, args.dtype)) if args.dtype else None
    path = checkpoint.export(
        args.folder,
        args.output,
        args.tag,
        dtype=dtype,
        max_shard_bytes=args.max_shard_size,
        whole=args.whole,
    )
    print(f"Exported {save.tag} (step {save.step}) to {path}")
    if path.name.startswith("adapter_"):
        return 0
    manifest = manifest_of(save)
    if excluded := manifest.summary.excluded:
        print(f"It lacks the {len(excluded)} frozen weights that were excluded from the save.")
    if any(name.startswith("base_model.model.") for name in manifest.model_tensors()):
        print(
            "Its names are those of a peft model, so from_pretrained can't open it. Give it to "
            "that model's load_state_dict."
        )
    return 0


def _size(text: str) -> int:
    with suppress(ValidationError):
        # ByteSize stops reading at a comma, so "1,5GB" comes to one byte.
        if (nbytes := TypeAdapter(ByteSize).validate_python(text)) >= 1000:
            return int(nbytes)
    raise argparse.ArgumentTypeError(f"{text!r} isn't a size such as 500MB or 5GB")
