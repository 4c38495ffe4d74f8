"""`mylib plan`: what each stage and placement would need, and the fastest config that fits."""

import argparse
import json
from pathlib import Path

from mylib.errors import MylibError
from mylib.planner import plan
from mylib.tracking.redact import redact

# Tracing allocates the token ids for real, so a mistyped size could exhaust memory.
_MOST_TOKENS = 10**8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, or a count such as 7B")
    add("--ranks", type=int, metavar="N", help="by default, this machine's GPUs")
    add("--memory", metavar="SIZE", help="of one GPU, such as 24GB; by default, this machine's")
    add("--host-memory", metavar="SIZE", help="of one host")
    add("--disk", metavar="SIZE", help="of one host, for NVMe offload; 0 for none")
    add("--ranks-per-host", type=int, metavar="N", help="with --memory, 8 by default")
    add("--machines", type=int, metavar="N", help="also choose the groups that send least")
    add("--link-speed", metavar="SPEED", help="between machines; by default 25Gbit/s")
    add("--batch-size", type=int, metavar="N", help="samples in a micro-batch")
    add("--sequence-length", type=length, metavar="N", help="tokens in a sample, or `longest`")
    add("--activation-checkpointing", action="store_true", help="recompute blocks in backward")
    add("--config", metavar="FILE", help="gives the precision, optimizer, switches and so on")
    add("--output", type=Path, metavar="FILE", help="write the chosen config there")
    add("--json", action="store_true", help="print the plan as JSON")


def length(text: str) -> int | str:
    """argparse puts this function's name into its error."""
    return text if text == "longest" else int(text)


def run(args: argparse.Namespace) -> int:
    given = args.sequence_length if isinstance(args.sequence_length, int) else 1
    if (tokens := (args.batch_size or 1) * given) > _MOST_TOKENS:
        raise MylibError(
            f"--batch-size and --sequence-length come to {tokens:,} tokens. Give those of one "
            f"micro-batch on one rank, up to {_MOST_TOKENS:,}."
        )
    try:
        return _show_plan(args)
    except OverflowError:
        raise MylibError("A size or a count is too large to plan with. Check its unit.") from None


def _show_plan(args: argparse.Namespace) -> int:
    result = plan(
        args.model,
        args.config,
        ranks=args.ranks,
        memory=args.memory,
        host_memory=args.host_memory,
        disk=args.disk,
        ranks_per_host=args.ranks_per_host,
        machines=args.machines,
        link_speed=args.link_speed,
        batch_size=args.batch_size,
        sequence_length=args.sequence_length,
        activation_checkpointing=args.activation_checkpointing,
    )
    print(json.dumps(redact(result.to_dict()), indent=2) if args.json else result)
    if args.output and result.best:
        try:
            with args.output.open("x") as file:
                print(json.dumps(result.config, indent=2), file=file)
        except OSError as error:
            raise MylibError(f"Can't write {args.output}: {error.strerror}.") from error
    return 0 if result.best else 1
