PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test check lint bench gpu-check

# Train on the demo set. Overrides go in ARGS: make run ARGS="train.epochs=20"
run: .venv/installed
	$(BIN)/python -m hpc.submit simclr.yaml --wait $(ARGS)

# Every test. Those on the test cluster need root, and say why if they are skipped.
test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

check: lint
	$(BIN)/pytest -m "not slow and not cluster" $(ARGS)

# Beside lightly and plain torchvision. On a GPU if there is one.
bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.peers $(ARGS)

# The GPU tests and the benchmark, ending in a table for docs/performance.md.
gpu-check: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/shellcheck .ci/run slurm/*.sh slurm/*.sbatch

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@ .venv/installed
