#!/usr/bin/env bash
# The tests that lean on torch's own version, on each that a profile pins: PyPI's builds, on the CPU.
# Each is 3 GB to download, so CI runs only the oldest. Run this after a change to mylib/comm.
set -euo pipefail
cd "$(dirname "$0")/.."
source .ci/helpers.sh

for version in ${@:-$(pinned_torches)}; do
    echo "torch $version"
    environment profile-torch "torch==$version" 'numpy<2' pytest pytest-timeout --editable .
    build/profile-torch/bin/pytest -q -p no:cacheprovider -m 'not slow' -k 'not shared' \
        tests/test_torch_versions.py tests/engine/test_order.py \
        tests/engine/test_parity.py::test_without_clipping_in_one_bucket
    rm -rf build/profile-torch
done
