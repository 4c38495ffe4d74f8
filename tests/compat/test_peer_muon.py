"""The config's Muon against DeepSpeed's own. Run by .ci/suites/deepspeed.sh."""

import os
import sys
from unittest import mock

import pytest
import torch

import mylib
from mylib.zero.update import muon
from mylib.zero.update.owners import Relay
from tests.compat import muon_run as run
from tests.compat.peer import run_on_two_ranks
from tests.engine.harness import error_of

pytestmark = [pytest.mark.slow, pytest.mark.cpu, pytest.mark.timeout(600)]

PEER = os.environ.get("DEEPSPEED_PYTHON", sys.executable)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    top = tmp_path_factory.mktemp("muon")
    codes = run_on_two_ranks([PEER, run.__file__, top], top / "log", 500, TORCHDYNAMO_DISABLE="1")
    assert codes == [0, 0], (top / "log").read_text()
    return top


def distance(ranks, written, name, *, resumes, dtype):
    """From DeepSpeed's weights, as a share of how far those have moved, for the worst parameter."""

    def train():
        engine = run.start(mylib, run.CASES[name])
        if resumes:
            engine.load_checkpoint(written / name)
        with mock.patch.object(muon, "Relay", lambda rounds, _, group: Relay(rounds, dtype, group)):
            return run.train(mylib, engine, run.LAST)

    ours, theirs = ranks(2, train)[0], torch.load(written / f"{name}.pt", weights_only=True)
    start = run.Net().state_dict()
    return max((ours[k] - theirs[k]).norm() / (theirs[k] - start[k]).norm() for k in start)


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("name", [name for name in run.CASES if "standard" not in name])
def test_with_its_direction_in_fp32_it_is_deepspeeds(ranks, written, name, resumes):
    assert distance(ranks, written, name, resumes=resumes, dtype=torch.float32) < 1e-3


@pytest.mark.parametrize("name", ["1", "2-standard"])
def test_in_bf16_it_differs_by_the_rounding_that_muon_magnifies(ranks, written, name):
    assert distance(ranks, written, name, resumes=False, dtype=torch.bfloat16) < 0.15


def test_a_momentum_with_the_loss_scale_in_it_is_refused(ranks, written):
    def load():
        run.start(mylib, run.FP16).load_checkpoint(written / "fp16")

    assert "momentum_buffer with fp16's loss scale" in ranks(1, error_of, load)[0]
