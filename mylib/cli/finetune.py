"""`mylib finetune`: `mylib.finetune`, with a flag for each of the recipe's options."""

import argparse
from typing import Any, get_args, get_origin

from mylib.errors import MylibError
from mylib.finetuning import Recipe, finetune, preview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=Recipe.model_fields["model"].description)
    add("data", metavar="DATA", nargs="+", help="JSONL, JSON, CSV, Parquet or text files.")
    add("--output", metavar="DIR", help="The folder for the tuned model. A dry run needs none.")
    add("--nproc", type=int, metavar="N", help="Ranks. By default one for each GPU, or else one.")
    add("--dry-run", action="store_true", help="Show an example and the plan, and stop there.")
    for name, field in Recipe.model_fields.items():
        if name != "model":
            flag = f"--{name.replace('_', '-')}"
            add(flag, help=field.description, **_how_to_parse(name, field.annotation))


def run(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in Recipe.model_fields}
    options["columns"] = args.columns and dict(args.columns)
    options["nproc"] = "auto" if args.nproc is None else args.nproc
    if args.dry_run:
        print(preview(data=args.data, output=args.output, **options))
        return 0
    if not args.output:
        raise MylibError("finetune needs a folder for the tuned model. Give --output DIR.")
    return finetune(data=args.data, output=args.output, **options).exit_code or 0


def _how_to_parse(name: str, annotation: Any) -> dict[str, Any]:
    """Values stay text, which the recipe converts and checks."""
    kinds = {get_origin(kind) or kind for kind in (annotation, *get_args(annotation))}
    if bool in kinds:
        return {"action": "store_true"}
    if dict in kinds:
        return {"nargs": "+", "type": pair, "metavar": "PART=COLUMN"}
    if list in kinds:
        return {"nargs": "+", "metavar": "NAME"}
    return {"metavar": "N" if kinds & {int, float} else "FILE" if name == "config" else "TEXT"}


def pair(word: str) -> tuple[str, str]:
    """argparse puts this function's name into its error."""
    part, column = word.split("=", 1)
    return part, column
