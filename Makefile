# Each target sets up what it needs. Pass settings as ARGS="schedule=sqrt batch=64".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train tune reproduce test test-oldest test-gpu lint benchmark

train tune reproduce: $(VENV)/.user
	$(BIN)/python scripts/$@.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

# The main job and a quick share of the tests, with every dependency at its declared lower bound.
OLDEST := $(VENV)-oldest
QUICK := train steppers report resume old_folders callbacks per_sample tuning data data_files
test-oldest: $(VENV)/.dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install --python $(OLDEST) --resolution lowest-direct -e ".[images]"
	$(BIN)/uv pip install --python $(OLDEST) hypothesis openpyxl pytest pytest-xdist
	$(OLDEST)/bin/python scripts/train.py schedule=sqrt batch=64 hydra.run.dir=$$(mktemp -d)
	$(OLDEST)/bin/python -m pytest -n 2 --dist loadfile $(QUICK:%=tests/test_%.py) $(ARGS)

# The CUDA tests, the 1/b law on all four problems, and the benchmark.
test-gpu: $(VENV)/.dev
	$(BIN)/python scripts/check_gpu.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.dev
	$(BIN)/python scripts/benchmark.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.user: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[images]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ $(VENV)/.user
