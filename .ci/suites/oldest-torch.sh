#!/usr/bin/env bash
# Bootstraps torch 2.2 and the extra hf into a conda environment with Python 3.10, trains with the
# Trainer, and runs the engine's tests on it.
# The environment stays, so other tests can be run there: build/oldest-torch/bin/pytest PATH
set -euo pipefail
source .ci/helpers.sh

conda_python build/oldest-torch 3.10
conda=$PWD/build/oldest-torch

MYLIB_TEST_CONDA=$conda .venv/bin/pytest -q -m slow tests/environment/test_conda.py

# That test installed the wheel. The tests import the checkout, whose folders need their mapping,
# and run on the very version that the oldest profile pins.
.venv/bin/uv pip install --quiet --python "$conda/bin/python" --editable . \
    pytest pytest-timeout hypothesis safetensors "torch==$(pinned_torches | head -n 1)"
"$conda/bin/pytest" -q -p no:cacheprovider tests/engine/test_start_up.py \
    tests/plain/test_random_loops.py tests/activations/test_functions.py \
    tests/layers/test_{evoformer,sparse_attention}.py
"$conda/bin/pytest" -q -p no:cacheprovider -k 'not shared' tests/test_torch_versions.py \
    tests/engine/test_{parity,order}.py
