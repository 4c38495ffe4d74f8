"""`mylib selftest` is also the engine's test on GPUs."""

import pytest
import torch

from mylib import selftest
from mylib.cli import main


@pytest.mark.thorough
def test_the_command_passes_on_whatever_devices_are_here(capsys, monkeypatch):
    monkeypatch.setenv("MYLIB_TRACKING", "off")
    assert main(["selftest"]) == 0
    output = capsys.readouterr().out
    assert "million parameters a second" in output and output.endswith("All passed.\n")


def test_a_wrong_engine_is_caught(ranks, tmp_path):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("mylib.engine.totals.clip_factor", lambda norm, limit: 0.5)
            patch.setattr(selftest, "_CASES", selftest._CASES[:1])
            return selftest.check_engine(str(tmp_path))

    checks = ranks(1, run)[0]
    assert checks and all("from plain torch's" in check.problem for check in checks)


@pytest.mark.gpu
def test_every_stage_and_placement_on_every_gpu(tmp_path, monkeypatch):
    import mylib

    monkeypatch.setenv("MYLIB_TRACKING", "off")
    run = mylib.launch(selftest.check_engine, (str(tmp_path),), nproc=torch.cuda.device_count())
    assert all("nccl" in check.name and check.problem is None for check in run.result())
