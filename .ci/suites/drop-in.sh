#!/usr/bin/env bash
# transformers, accelerate, TRL and Lightning, unedited, with mylib in DeepSpeed's place.
set -euo pipefail
source .ci/helpers.sh

layer lightning --no-deps lightning==2.6.6 lightning-utilities torchmetrics

export MYLIB_REPLACE_DEEPSPEED=1
# All of it runs on the simulated GPU. The Trainer has cases that only a CPU can run.
.venv/bin/pytest -q -m slow tests/drop_in/test_trainer.py
MYLIB_TEST_DEVICE=simulated build/lightning/bin/python -m pytest -q -m slow tests/drop_in
