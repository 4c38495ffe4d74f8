"""Every ordinary habit gives plain torch's weights, in every stage, precision and placement."""

import pytest

from tests.devices import is_simulated
from tests.engine.harness import STAGES
from tests.plain.habits import EXACT_ONLY, HABITS
from tests.plain.script import Setup, check

OTHERS = [
    Setup(0, "fp16"),
    Setup(1, "bf16", ("cpu", "none")),
    Setup(2, "fp16"),
    Setup(3, "fp16", ("cpu", "cpu")),
    Setup(3, "bf16"),
    Setup(2, "fp32", ("nvme", "none")),
    Setup(3, "fp32", ("nvme", "nvme")),
]


SETUPS = [*map(Setup, STAGES), *OTHERS]


@pytest.mark.parametrize("name", HABITS)
def test_a_habit(ranks, name, tmp_path, request):
    """Each meets stage 3 and other setups in turn. `make test-all` gives it every one."""
    setups = [each for each in SETUPS if each.precision == "fp32" or name not in EXACT_ONLY]
    if not request.config.getoption("--all-combinations"):
        turn, others = list(HABITS).index(name), setups[len(STAGES) :]
        setups = [Setup(3), others[turn % len(others)]]
        if not is_simulated():  # That is slow, and `others` has the lower stages too.
            setups.append(Setup(turn % 3))
    check(ranks, HABITS[name], setups, tmp_path)
