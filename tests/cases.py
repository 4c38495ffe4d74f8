"""Which of a test's cases run when."""

import itertools
import math

import pytest


def first_are_quick(count, cases, in_ci=math.inf):
    """`make test` runs the first `count` cases, CI the first `in_ci`, and `make test-all` all."""

    def marks(number):
        if number >= in_ci:
            return pytest.mark.exhaustive
        return pytest.mark.thorough if number >= count else ()

    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=marks(number)) for number, row in enumerate(rows)]


def covering_all_pairs(rows):
    """The indices of a few rows in which any two values that meet in `rows` still meet.

    The choice is greedy, and among equals takes the earliest row, so every process makes the same.
    """
    pairs = [set(itertools.combinations(enumerate(row), 2)) for row in rows]
    missing, chosen = set().union(*pairs), set()
    while missing:
        best = max(range(len(rows)), key=lambda index: len(pairs[index] & missing))
        chosen.add(best)
        missing -= pairs[best]
    return chosen
