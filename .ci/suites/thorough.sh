#!/usr/bin/env bash
# The seeds, architectures and failures that `make test` has no time for.
set -euo pipefail

.venv/bin/pytest -q -m thorough
