"""The report and the checks at launch, in environments that are right, wrong and broken."""

import json
import re

import pytest

import mylib
from mylib.environment import check_rank, check_ranks, expected_torch, fingerprint
from tests.environment.sandbox import unpack
from tests.environment.stand_ins import torch_wheel, wheel


def test_this_environment_is_ready():
    import torch

    report = mylib.report()
    facts = json.loads(json.dumps(report.to_dict()))
    assert report.ok and str(report).startswith(f"Ready: torch {torch.__version__} on ")
    assert facts["torch"]["location"] == torch.__path__[0]
    assert facts["ops"] and all(op["reason"] for op in facts["ops"])
    assert re.search(r"op sparse_attn +ready: torch's scaled_dot_product_attention", str(report))
    for label in ("interpreter", "platform", "profile", "torch", "compilers", "shared memory"):
        assert f"\n  {label} " in str(report) and f">{label}</th>" in report._repr_html_()
    assert "\x1b" not in str(report)


def test_with_no_torch_it_says_what_to_do_and_changes_nothing(sandbox):
    before = set(sandbox.prefix.rglob("*"))
    text = sandbox.mylib("report", status=1)
    assert text.startswith("Not ready: torch is not installed. Run `mylib bootstrap auto`.\n")
    assert "optional: no C++ compiler was found" in text
    assert re.search(r"op transformer +unavailable: needs torch 2.2 or newer \(it isn't", text)
    assert set(sandbox.prefix.rglob("*")) == before


@pytest.mark.parametrize(
    ("file", "code", "said"),
    [
        ("torch/__init__.py", "raise OSError('<b>libcudnn.so.8')", "OSError: &lt;b&gt;libcudnn"),
        ("torch/__init__.py", "import os; os.kill(os.getpid(), 9)", "ended with SIGKILL"),
        ("../torch.py", "", "torch.py, which is not PyTorch. Rename it."),
    ],
)
def test_a_broken_torch_is_reported_not_raised(sandbox, file, code, said):
    unpack(torch_wheel("2.4.1+cpu"), sandbox.base)
    (sandbox.base / file).write_text(code)
    assert said in sandbox.run("r = mylib.report(); assert not r.ok; print(r._repr_html_())")


def test_a_pinned_torch_that_is_shadowed_or_replaced_is_explained(sandbox):
    profile = sandbox.stand_in("cu118")
    sandbox.mylib("bootstrap", profile)
    intruder, first = torch_wheel("2.2.2+cu121", version="2.2.2"), sandbox.folder / "first"
    unpack(intruder, first)
    report = sandbox.report(status=1, PYTHONPATH=str(first))
    assert report["problems"][0] == (
        f"The profile cu118 pins torch 2.2.1+cu118, but what loads is 2.2.2+cu121 "
        f"in {first}/torch. "
        f"It shadows 2.2.1+cu118 in {sandbox.site}/torch, which comes later on the path. "
        f"Remove the first, or take {first} off PYTHONPATH."
    )
    assert [copy["version"] for copy in report["torch"]["shadows"]] == ["2.2.1+cu118"]

    sandbox.uv_install(intruder)
    verdict = sandbox.report(status=1)["verdict"]
    assert verdict.endswith(
        f"uv put it there, in the place of 2.2.1+cu118. Run `mylib bootstrap {profile}`."
    )
    launch = "import mylib.environment as e; e.expected_torch()"
    assert "pins torch 2.2.1+cu118, but what loads is 2.2.2+cu121" in sandbox.run(launch, status=1)

    sandbox.mylib("bootstrap", "auto")
    sandbox.run(launch)
    assert sandbox.report()["torch"]["version"] == "2.2.2+cu121"


def test_drift_outside_torch_is_a_mismatch(sandbox):
    profile = sandbox.simple("2.4.1+cpu")
    unpack(torch_wheel("2.4.1+cpu"), sandbox.base)
    unpack(wheel("helper", "1.0"), sandbox.base)
    report = sandbox.report("--profile", profile, status=1)
    assert report["profile"]["drift"] == ["helper is 1.0 (needs >=1.5)"]


def test_a_module_that_pip_replaced_under_the_kernel_needs_a_restart(sandbox):
    unpack(torch_wheel("2.4.1+cpu"), sandbox.base)
    (sandbox.base / "typing_extensions.py").touch()
    code = """
import typing_extensions
pathlib.Path(sys.argv[1], "typing_extensions.py").touch()
mylib.bootstrap()
"""
    output = sandbox.run(code, str(sandbox.site), status=1)
    assert "RestartRequired" in output and f"typing-extensions from {sandbox.base}" in output


def test_a_rank_whose_torch_differs_is_named():
    ours = fingerprint()
    check_rank(expected_torch(), 0)
    check_ranks([ours] * 3)
    other = {"torch": "2.0.1+cu118", "location": "/base/torch", "host": "worker-7"}
    with pytest.raises(mylib.ProfileError, match=r"rank 0 on worker-7 has torch 2\.0\.1\+cu118 in"):
        check_ranks([other, ours, ours])
    with pytest.raises(mylib.ProfileError, match=r"rank 3 on .* but the launcher on worker-7"):
        check_rank(other, 3)
