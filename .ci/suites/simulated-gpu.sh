#!/usr/bin/env bash
# The CUDA path on the simulated GPU: the engine's tests, and those that only a GPU has.
set -euo pipefail

export MYLIB_TEST_DEVICE=simulated
.venv/bin/pytest -q tests/gpu tests/engine/test_{parity,precision,placement,construction}.py \
    tests/engine/test_{large_parameters,lifecycle,random_graphs}.py tests/storage/test_resume.py \
    tests/plain tests/activations \
    'tests/engine/test_bit_widths.py::test_every_layout_gives_the_same_bits[adamw-8-24]'
