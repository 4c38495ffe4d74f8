"""The engine leaves torch's compiler unimported, as that takes as long as importing torch."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.cpu

TRAIN_IN_EVERY_STAGE = """
import sys, threading, time

import torch

import mylib
from tests.runner import training


def step(engine):
    engine.backward(training.loss_of(engine, engine.global_steps, 0))
    engine.step()


def check(engine):
    training.assert_matches_plain_torch(engine.full_state_dict(), engine.global_steps, ranks=1)


engines = []
for stage in range(4):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = training.CONFIG | {"zero_optimization": zero}
    engines.append(mylib.initialize(model=training.network(), config=config)[0])
    step(engines[-1])
assert "torch._dynamo" not in sys.modules
"""
COMPILE = """
engine = engines[3]
engine.module.compile(backend="eager", fullgraph=True)
try:
    step(engine)
except RuntimeError as refusal:
    print(refusal)
engine.zero_grad()
torch.compiler.reset()
engine.module.compile(backend="aot_eager")
for _ in range(3):
    step(engine)
check(engine)
"""
STEP_DURING_THE_IMPORT = """
threading.Thread(target=__import__, args=["torch._dynamo"]).start()
while "torch._dynamo" not in sys.modules:
    time.sleep(0.001)
for engine in engines:
    step(engine)
    check(engine)
"""


@pytest.fixture
def output_of(monkeypatch):
    def run(ending):
        command = [sys.executable, "-c", TRAIN_IN_EVERY_STAGE + ending]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    monkeypatch.setenv("MYLIB_TRACKING", "off")
    monkeypatch.chdir(Path(__file__).parents[2])
    return run


def test_a_program_may_still_compile_after_initialize(output_of):
    explains = "reason" in inspect.signature(torch.compiler.disable).parameters
    assert ("Leave out fullgraph=True" if explains else "disable") in output_of(COMPILE)


@pytest.mark.thorough
def test_steps_go_on_while_another_thread_imports_the_compiler(output_of):
    assert output_of(STEP_DURING_THE_IMPORT) == ""
