# Each target sets up what it needs. Pass settings as ARGS="schedule=sqrt batch=64".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train tune reproduce test test-gpu lint benchmark

train tune reproduce: $(VENV)/.user
	$(BIN)/python scripts/$@.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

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
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ $(VENV)/.user
