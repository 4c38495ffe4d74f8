"""Arguments of the step benchmarks, checked before any rank starts."""

import argparse
import re

from benchmarks.step.workloads import HEADLINE, MODELS, PRECISIONS, SEQUENCE, Workload

STAGES = [0, 1, 2, 3]


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} isn't a whole number of at least 1")
    return int(text)


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} isn't a regular expression: {error}") from None


def workload(text: str) -> Workload:
    if text.count(",") != 3:
        raise argparse.ArgumentTypeError(
            f"{text!r} isn't a model, tokens, precision and accumulation, as in {HEADLINE}"
        )
    model, tokens, precision, accumulation = text.split(",")
    for found, known in ((model, MODELS), (precision, PRECISIONS)):
        if found not in known:
            raise argparse.ArgumentTypeError(f"{found!r} isn't one of {', '.join(known)}")
    if count(tokens) % SEQUENCE:
        raise argparse.ArgumentTypeError(f"{tokens} tokens isn't a multiple of {SEQUENCE}")
    return Workload(model, int(tokens), precision, count(accumulation))
