#!/usr/bin/env bash
# Every notebook under nbval, in a copy, as they write files beside themselves.
set -euo pipefail
shopt -s extglob
source .ci/helpers.sh

debian java default-jre-headless
layer notebooks 'pyspark>=4,<5'

copy=$PWD/build/notebooks/copy
mkdir -p "$copy/ipython/profile_default/startup"
cp notebooks/*.ipynb "$copy"

export MLFLOW_DISABLE_TELEMETRY=true DO_NOT_TRACK=true HF_HUB_DISABLE_TELEMETRY=1
export IPYTHONDIR=$copy/ipython XDG_STATE_HOME=$copy/state
unset MLFLOW_TRACKING_URI
nbval() { build/notebooks/bin/python -m pytest --nbval-lax --nbval-current-env --durations=5 "$@"; }

nbval "$copy"/!(databricks|lora|rocm).ipynb
# These two show nothing of MLflow, whose import would be much of their cost.
MYLIB_TRACKING=off nbval "$copy"/{lora,rocm}.ipynb
cp tests/widgets/databricks_globals.py "$IPYTHONDIR/profile_default/startup"
# This kernel starts Spark before it answers, which can take over a minute beside another suite.
nbval --nbval-kernel-startup-timeout 600 "$copy/databricks.ipynb"
