"""The command line. Each command is a module here with `add_arguments(parser)` and `run(args)`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from mylib import __version__
from mylib.errors import MylibError
from mylib.redaction import redact_text, remember

_COMMANDS = {
    "finetune": "tune a language model on a file of examples, and save it",
    "demo": "fine-tune a small language model with ZeRO, tracked in MLflow",
    "bootstrap": "install a profile's torch into this interpreter, verify it, build the kernels",
    "sync": "make a local environment that matches a profile's lock exactly",
    "profile": "list, show, freeze or lock profiles",
    "report": "say whether this environment is ready, and what is in it",
    "build": "build the kernels",
    "run": "run a training script on several ranks",
    "plan": "estimate memory for each stage and placement, and pick a config",
    "checkpoint": "list, verify or export checkpoints",
    "replace-deepspeed": "make `import deepspeed` give mylib in this whole environment",
    "selftest": "check the kernels and the engine on this machine's devices",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_text(message))  # It quotes the words that it doesn't know.


def _module_of(command: str) -> ModuleType:
    return import_module(f"mylib.cli.{command.replace('-', '_')}")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be ASCII.
    remember(words)
    parser = _Parser(prog="mylib", description="A fast ZeRO training runtime.")
    parser.add_argument("--version", action="version", version=f"mylib {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported, so that none pays for another's imports.
        if words[:1] == [name]:
            _module_of(name).add_arguments(subparser)
    args = parser.parse_args(words)
    for value in vars(args).values():
        # A shell leaves the home of an unknown user as it was typed, and pathlib then raises.
        if isinstance(value, str) and os.path.expanduser(value).startswith("~"):  # noqa: PTH111
            parser.error(f"{value} is in the home folder of an unknown user")
    try:
        code = int(_module_of(args.command).run(args))
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # As in `mylib report | head`. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MylibError, OSError) as error:  # An OSError names its path and what is wrong with it.
        print(f"mylib: {redact_text(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
