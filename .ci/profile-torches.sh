#!/usr/bin/env bash
# The tests that lean on torch's own version, on each that a profile pins: PyPI's builds, on the CPU.
# Each is 3 GB to download, so CI names only the oldest. Run all after a change to mylib/comm.
set -euo pipefail
cd "$(dirname "$0")/.."
source .ci/helpers.sh

pinned() { grep -h '^torch: ' profiles/*.yaml | grep -v '+cpu' | grep -oP '[\d.]+(?=\+)' | sort -uV; }

for version in ${@:-$(pinned)}; do
    echo "torch $version"
    environment profile-torch "torch==$version" 'numpy<2' pytest pytest-timeout --editable .
    build/profile-torch/bin/pytest -q -p no:cacheprovider tests/test_torch_versions.py \
        tests/engine/test_{order,parity}.py -k 'not shared'
    rm -rf build/profile-torch
done
