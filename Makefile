PYTHON ?= python3
PROFILE ?= cpu
DEVICE ?= cpu
BIN := $(CURDIR)/.venv/bin
UV := $(or $(shell command -v uv),$(CURDIR)/.tools/bin/uv)

# uv compiles no bytecode, so without this every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench setup

demo: setup
	$(BIN)/mylib demo $(ARGS)

# Ranks spend much of a test waiting for one another, so two files run at once.
test: setup
	MYLIB_TEST_DEVICE=$(DEVICE) $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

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

# --inexact leaves in place the torch that bootstrap installed.
setup: | $(UV)
	$(UV) sync --quiet --inexact --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(GROUPS)
	$(BIN)/mylib bootstrap $(PROFILE)

$(CURDIR)/.tools/bin/uv:
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv
