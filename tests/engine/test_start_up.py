"""The engine leaves torch's compiler unimported, as that takes as long as importing torch."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys

import torch

import mylib
from tests.runner import training


def step(engine):
    engine.backward(training.loss_of(engine, engine.global_steps, 0))
    engine.step()


engines = []
for stage in range(4):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = training.CONFIG | {"zero_optimization": zero}
    engines.append(mylib.initialize(model=training.network(), config=config)[0])
    step(engines[-1])
assert "torch._dynamo" not in sys.modules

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
training.assert_matches_plain_torch(engine.full_state_dict(), steps=4, ranks=1)
"""


def test_a_program_may_still_compile_after_initialize(monkeypatch):
    monkeypatch.setenv("MYLIB_TRACKING", "off")
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Leave out fullgraph=True" in done.stdout
