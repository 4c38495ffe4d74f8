"""`mylib selftest` passes, and would notice a wrong engine."""

import pytest

from mylib import selftest
from mylib.cli import main
from tests.cases import first_are_quick


@pytest.mark.cpu  # `make check-gpu` runs it on GPUs.
@pytest.mark.parametrize("flags", first_are_quick(0, [["--nproc", "1"], []], in_ci=1))
def test_the_command_passes_on_whatever_devices_are_here(capsys, monkeypatch, flags):
    monkeypatch.setenv("MYLIB_TRACKING", "off")
    assert main(["selftest", *flags]) == 0
    output = capsys.readouterr().out
    assert "million parameters a second" in output and output.endswith("All passed.\n")


def test_a_wrong_engine_is_caught(ranks, tmp_path):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("mylib.engine.step.clip", lambda norm, limit: 0.5)
            patch.setattr(selftest, "_cases", lambda: [selftest._Case(0)])
            return selftest.check_engine(str(tmp_path), str(tmp_path))

    checks = ranks(1, run)[0]
    assert checks and all("from plain torch's" in check.problem for check in checks)


@pytest.mark.thorough
def test_two_ranks_pass(ranks, tmp_path):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            resumed = [case for case in selftest._cases() if case.resumed_stage is not None]
            patch.setattr(selftest, "_cases", lambda: resumed)
            return selftest.check_engine(str(tmp_path), str(tmp_path))

    checks = ranks(2, run)[0]
    assert checks and [check.problem for check in checks] == [None] * len(checks)
