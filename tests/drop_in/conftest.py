import os
from unittest import mock

import pytest

from mylib.compat import stand_in
from tests.devices import ON_GPU
from tests.ranks import Ranks


@pytest.fixture(scope="session")
def ranks_without_gpu(ranks):
    """Pools of their own, as new ranks would take many seconds to import the libraries."""
    pools = Ranks()
    yield pools
    pools.close()


@pytest.fixture
def stock_ranks(ranks, ranks_without_gpu):
    """Rank 0's result of a script in which `import deepspeed` gives mylib.

    A script whose first argument is None runs without ZeRO, and on CPUs: DDP can't be simulated.
    """
    assert os.environ.get(stand_in.VARIABLE) == "1", "run these with .ci/suites/drop-in.sh"

    def run(script, *args, size=2, **options):
        def from_the_start():
            forget_earlier_scripts()
            return script(*args, **options)

        if ON_GPU and args[:1] == (None,):
            with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
                return ranks_without_gpu(size, from_the_start)[0]
        return ranks(size, from_the_start)[0]

    return run


def forget_earlier_scripts():
    """These libraries keep a script's choice of DeepSpeed in globals, and ranks are reused."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
