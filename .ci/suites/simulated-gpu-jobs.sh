#!/usr/bin/env bash
# Whole jobs on the simulated GPU, and a rehearsal of `make check-gpu` with a GPU machine's packages.
set -euo pipefail
source .ci/helpers.sh

MYLIB_TEST_DEVICE=simulated .venv/bin/pytest -q -m slow tests/gpu
# The demo, above, is a run of finetune.
MYLIB_TEST_DEVICE=simulated .venv/bin/pytest -q -k 'not finetune_saves' tests/docs/test_examples.py

environment gpu-machine transformers pytest hypothesis ninja pybind11 psutil sympy networkx jinja2
.venv/bin/uv pip install --quiet --no-deps --python build/gpu-machine/bin/python accelerate peft
ln -s "$(site .venv)"/{torch,torchgen,functorch,torch-*.dist-info} "$(site build/gpu-machine)"
make gpu-packages
test "$(du --summarize --block-size=MB build/gpu-packages | tr -dc 0-9)" -lt 60
make check-gpu PYTHON=build/gpu-machine/bin/python \
    ARGS="--simulated --minutes 30 --tests tests/engine/test_parity.py::test_state_follows_the_zero_formulas"

# Out of time, it fails, and its report says so.
make check-gpu PYTHON=build/gpu-machine/bin/python ARGS="--simulated --minutes 0.2" && exit 1
grep -q 'CUT SHORT' build/check-gpu.md
