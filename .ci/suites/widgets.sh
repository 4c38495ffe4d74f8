#!/usr/bin/env bash
# The panel in JupyterLab and headless Chromium, on ipywidgets 8 and on Databricks' 7.7.
set -euo pipefail
source .ci/helpers.sh

debian chromium chromium
layer widgets-8 playwright 'jupyterlab>=4,<5' 'ipywidgets>=8,<9'
layer widgets-7 playwright 'jupyterlab==3.6.*' 'ipywidgets==7.7.2' 'ipykernel<7' 'ipython<9'

build/widgets-8/bin/python -m pytest -m slow tests/widgets
# On 7.7, only what depends on ipywidgets: not what is kept on disk, nor which function or job runs.
# Besides, ipykernel 6 can lose a request that comes as it restarts.
build/widgets-7/bin/python -m pytest -m 'slow or not slow' \
    -k 'not (a_restart or try_a_prompt or try_prompts or start_save_stop)' \
    tests/widgets/test_{browser,configure,dashboard,finetuning,panel}.py
