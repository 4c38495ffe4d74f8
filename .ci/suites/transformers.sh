#!/usr/bin/env bash
# mylib.hf on the oldest transformers, accelerate, peft and TRL; `make test` has the newest.
# Then, on the newest: each launcher, exports, and memory against the planner.
# Last, the newest profile's locked libraries in a new environment, and that run rebuilt in another.
set -euo pipefail
source .ci/helpers.sh

layer transformers-oldest --no-deps transformers==4.50.0 accelerate==1.4.0 peft==0.15.0 trl==0.16.0 \
    tokenizers==0.21.1 huggingface-hub==0.29.3 datasets==3.4.1 fsspec==2024.12.0

# The newer hub's pytest plugin, which .venv announces, isn't in the older one.
build/transformers-oldest/bin/python -m pytest -q -p no:huggingface_hub tests/hf tests/planner \
    tests/activations 'tests/finetuning/test_parity.py::test_lora[llama-config1-True]' \
    tests/finetuning/test_planning.py::test_generation_settings_that_transformers_wont_save_are_dropped
.venv/bin/pytest -q -m slow tests/hf tests/planner tests/storage/test_export.py
.venv/bin/pytest -q -m slow tests/environment/test_repeat.py
