# Every target sets up .venv first if it has to. Pass options with ARGS: make run ARGS="--op softmax".
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run test test-slow lint bench setup

run: setup
	$(BIN)/harness run -n $(WORKERS) $(ARGS)

# One thread each, or the workers fight over the cores.
test test-slow: export OMP_NUM_THREADS = 1
test test-slow: export OPENBLAS_NUM_THREADS = 1

test: setup
	$(BIN)/python -m pytest -q -m "not slow" -n $(WORKERS) --dist worksteal $(ARGS)

test-slow: setup
	$(BIN)/python -m pytest -q -m slow -n $(WORKERS) --dist worksteal --durations 10 $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The speed of the harness itself. `harness bench` times a backend's ops.
bench: setup
	$(BIN)/python -m pytest tests/benchmarks $(ARGS)

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[test]"
	touch $@
