#!/usr/bin/env bash
# Bootstraps torch 2.2 into a conda environment with Python 3.10, and runs the parity tests on it.
# The environment stays, so other tests can be run there: build/oldest-torch/bin/pytest PATH
set -euo pipefail

conda=$PWD/build/oldest-torch
rm -rf "$conda"
micromamba create --quiet --yes --prefix "$conda" --channel conda-forge python=3.10

MYLIB_TEST_CONDA=$conda .venv/bin/pytest -q -m slow tests/environment/test_conda.py

# That test installed the wheel. The tests import the checkout, whose folders need their mapping.
.venv/bin/uv pip install --quiet --python "$conda/bin/python" --editable . \
    pytest pytest-timeout hypothesis safetensors
"$conda/bin/pytest" -q -p no:cacheprovider tests/engine/test_{parity,start_up}.py
