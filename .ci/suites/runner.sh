#!/usr/bin/env bash
# launch in a real kernel, on Spark, under mpirun and across network namespaces.
set -euo pipefail
source .ci/helpers.sh

debian java default-jre-headless
debian ip iproute2
debian mpirun openmpi-bin
layer spark 'pyspark>=4,<5'

build/spark/bin/python -m pytest -m slow tests/runner tests/finetuning/test_whole_run.py
