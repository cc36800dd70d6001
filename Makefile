# Every target sets up .venv first if it has to. Pass options with ARGS: make run ARGS="--op softmax".
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run test test-slow stand-in cuda lint bench setup

run: setup
	$(BIN)/harness run -n $(WORKERS) $(ARGS)

# One thread each, or the workers fight over the cores.
test test-slow stand-in: export OMP_NUM_THREADS = 1
test test-slow stand-in: export OPENBLAS_NUM_THREADS = 1

test: setup
	$(BIN)/python -m pytest -q -m "not slow" -n $(WORKERS) --dist worksteal $(ARGS)

test-slow: setup
	$(BIN)/python -m pytest -q -m slow -n $(WORKERS) --dist worksteal --durations 10 $(ARGS)

# The catalogue and the zoo on a device: a stand-in that needs no GPU, or a real one. See docs/devices.md.
stand-in: setup
	$(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal tests/devices/on_device
	$(BIN)/harness run --backend tests/devices/backends.py:Stock --device toy --level quick \
		--dtype float32 -n $(WORKERS) --out reports/stand-in $(ARGS)

# Both halves run, whatever the first finds.
cuda: setup
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA device")'
	HARNESS_TEST_DEVICE=cuda:0 $(BIN)/python -m pytest -q tests/devices/on_device; tests=$$?; \
	$(BIN)/harness run --device cuda --level quick -n $(WORKERS) --out reports/cuda $(ARGS) && exit $$tests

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
