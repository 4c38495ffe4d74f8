"""A mistyped workload must not be timed as another one, under the wrong name."""

from argparse import ArgumentTypeError

import pytest

from benchmarks.step import arguments
from benchmarks.step.workloads import EVERY


def test_every_workload_is_read_from_its_name():
    assert [arguments.workload(str(each)) for each in EVERY] == EVERY


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("bert,128,fp32,1", "'bert' isn't one of gpt2, deep, lora"),
        ("deep,128,fp16,1", "'fp16' isn't one of bf16, fp32"),
        ("deep,200,fp32,1", "multiple of 128"),
        ("deep,0,fp32,1", "at least 1"),
        ("deep,128,fp32,-1", "at least 1"),
        ("gpt2,128", "as in gpt2,128,bf16,1"),
    ],
)
def test_other_workloads_are_refused(text, advice):
    with pytest.raises(ArgumentTypeError, match=advice):
        arguments.workload(text)
