import pytest


def first_are_quick(count, cases):
    """Leaves all but the first few cases to CI, so that `make test` stays short."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [
        pytest.param(*row, marks=pytest.mark.thorough if number >= count else ())
        for number, row in enumerate(rows)
    ]
