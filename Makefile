PYTHON ?= python3
PROFILE ?= cpu
DEVICE ?= cpu
BIN := $(CURDIR)/.venv/bin
UV := $(or $(shell command -v uv),$(CURDIR)/.tools/bin/uv)

# uv compiles no bytecode, so without this every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bench gpu-packages check-gpu setup quick-imports

demo: setup
	$(BIN)/mylib demo $(ARGS)

# Ranks spend much of a test waiting for one another, so two files run at once.
# As a batch job, gloo's thread doesn't preempt a rank only to spin on a lock that the rank holds.
PYTEST = MYLIB_TEST_DEVICE=$(DEVICE) MYLIB_TEST_QUICK_IMPORTS=1 chrt --batch 0 \
    $(BIN)/pytest --numprocesses 2 --dist loadfile

test: quick-imports
	$(PYTEST) $(ARGS)

test-all: quick-imports
	$(PYTEST) -m 'not slow' --all-combinations $(ARGS)

# It does nothing in a process that lacks MYLIB_TEST_QUICK_IMPORTS.
quick-imports: setup
	cd .venv/lib/python3.*/site-packages && cp $(CURDIR)/tests/quick_imports.py . && \
	    echo 'import quick_imports' > quick_imports.pth

# mypy and import-linter don't follow package-dir, so they read a copy laid out as the wheel is.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -rp mylib build/lint/ && cp -rp op_builder build/lint/mylib/
	cd build/lint && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p mylib
	cd build/lint && $(BIN)/lint-imports --config ../../pyproject.toml --no-cache

bench: GROUPS := --group bench
bench: setup
	$(BIN)/python -m benchmarks.step $(ARGS)

# What check-gpu needs and a GPU machine with transformers lacks, for each Python that it may have.
gpu-packages: MACHINE ?= x86_64
gpu-packages: | $(UV)
	rm -rf build/gpu-packages
	set -e; for python in 3.10 3.11 3.12 3.13; do \
	    install="$(UV) pip install --quiet --link-mode copy --only-binary :all: --python $(PYTHON) \
	        --python-version $$python --python-platform $(MACHINE)-manylinux_2_28 \
	        --target build/gpu-packages/$$python"; \
	    $$install cloudpickle hjson platformdirs psutil pydantic xxhash; \
	    $$install --no-deps pytest-timeout; \
	done

# No setup: this uses the machine's own Python and torch, and no network.
check-gpu:
	$(PYTHON) -m tests.check_gpu $(ARGS)

# --inexact leaves in place the torch that bootstrap installed.
# A .venv that exists keeps its Python, unless PYTHON is given.
setup: BASE := $(or $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON))
setup: | $(UV)
	$(UV) sync --quiet --inexact --python "$$($(BASE) -c 'import sys; print(sys.executable)')" $(GROUPS)
	$(BIN)/mylib bootstrap $(PROFILE)

$(CURDIR)/.tools/bin/uv:
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv
