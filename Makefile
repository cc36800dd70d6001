# Every target but cuda sets up .venv first if it has to. Pass options with ARGS: make run ARGS="--op softmax".
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
DEVICE = cuda
WHEELS ?= wheels
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
LIBRARIES := $(VENV)/libraries
NEW_ENOUGH = $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'

.PHONY: run test test-slow stand-in backends libraries cuda lint bench docs reference setup

run: setup
	$(BIN)/harness run -n $(WORKERS) $(ARGS)

# One thread each, or the workers fight over the cores.
test test-slow stand-in backends libraries: export OMP_NUM_THREADS = 1
test test-slow stand-in backends libraries: export OPENBLAS_NUM_THREADS = 1

test: setup
	$(BIN)/python -m pytest -q -m "not slow" -n $(WORKERS) --dist worksteal $(ARGS)

test-slow: setup
	$(BIN)/python -m pytest -q -m slow -n $(WORKERS) --dist worksteal --durations 10 $(ARGS)

# The catalogue and the zoo on a stand-in device, which needs no GPU. See docs/contributing.md.
stand-in: setup
	$(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal tests/devices/on_device
	$(BIN)/harness run --backend tests/devices/backends.py:Stock --device toy --level quick \
		--dtype float32 -n $(WORKERS) --out reports/stand-in $(ARGS)

# One shard of each backend's quick level, by its count of shards. TURN picks it. The extras must be installed.
SHARDED := torch-compile/200 jax/100 tinygrad/100 paddle-static/16 paddle/16 mlx/2
TURN ?= 0
.PHONY: $(SHARDED)
backends: $(SHARDED)
$(SHARDED): setup
	$(BIN)/harness run --backend $(@D) --level quick --device cpu --out reports/$(@D) \
		--shard $$(($(TURN) % $(@F) + 1))/$(@F) $(ARGS)

# harness.check on public libraries. They go in a folder of their own, which only this target sees.
libraries: setup $(LIBRARIES)/.installed
	PYTHONPATH="$(abspath $(LIBRARIES))" HF_HUB_OFFLINE=1 \
		$(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal --durations 10 tests/libraries $(ARGS)

$(LIBRARIES)/.installed: tests/libraries/requirements.txt | $(INSTALLED)
	rm -rf "$(LIBRARIES)"
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target "$(LIBRARIES)" -r $<
	touch $@

# One part of the run on a GPU: repeat it until nothing is unfinished. It needs no network and no .venv,
# as it uses the torch that $(PYTHON) has. It takes a worker for each core, unless WORKERS is given.
cuda:
	@$(NEW_ENOUGH)
	$(PYTHON) -m tests.devices.hardware --device $(DEVICE) --wheels "$(WHEELS)" \
		$(if $(filter file,$(origin WORKERS)),,-n $(WORKERS)) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The speed of the harness itself. `harness bench` times a backend's ops.
bench: setup
	$(BIN)/python -m pytest tests/benchmarks $(ARGS)

# The manual, in build/site. A broken link or anchor fails.
docs: $(VENV)/.docs
	$(BIN)/python -m mkdocs build

$(VENV)/.docs: $(INSTALLED)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[docs]"
	touch $@

# Rewrites the generated parts of the manual from the code. A test fails while they are stale.
reference: setup
	$(BIN)/python -m docs.tools

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(NEW_ENOUGH)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[test]"
	touch $@
