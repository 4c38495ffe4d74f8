"""Where the engine behaves as DeepSpeed's only under the name `deepspeed`."""

import pytest

from mylib.compat.stand_in.config import from_library
from mylib.errors import ConfigError
from tests.engine.harness import Job, Stack, assert_same, error_of

JOB = Job(Stack, accumulation=2, clipping=0)


def start(stage):
    from unittest import mock

    from mylib.compat.stand_in.engine import initialize

    with mock.patch("mylib.initialize", initialize, create=True):
        return JOB.start(stage)


@pytest.mark.parametrize("stage", [1, 3])
def test_each_way_to_call_backward_averages_the_micro_batches(ranks, stage):
    def run():
        engine = start(stage)
        ways = [engine.backward, lambda x: x.backward(), lambda x: engine.scale(x).backward()]
        for micro in range(JOB.steps * JOB.accumulation):
            ways[micro % 3](JOB.loss(engine, engine.global_rank, micro))
            engine.step()
        return engine.full_state_dict()

    assert_same(ranks(2, run)[0], JOB.reference(2))


def test_an_empty_folder_is_no_error_unless_a_tag_is_asked_for(ranks, tmp_path):
    def run():
        engine = start(1)
        assert engine.load_checkpoint(tmp_path) == (None, None)
        return error_of(lambda: engine.load_checkpoint(tmp_path, "best"))

    assert ranks(2, run)[0].startswith("CheckpointError")


def test_a_stock_library_is_told_that_it_cannot_split_sequences():
    for config in ({}, {"sequence_parallel_size": 1}, {"sequence_parallel_size": "auto"}):
        from_library(config, "accelerate", None)
    with pytest.raises(ConfigError, match=r"accelerate would give each rank.*mylib\.hf\.Trainer"):
        from_library({"sequence_parallel_size": 2}, "accelerate", None)
