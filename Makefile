PYTHON ?= python3
BIN := .venv/bin
PACKAGE_INSTALLER ?= $(BIN)/pip install

.PHONY: run test test-image check quick-tests lint bench gpu-pack gpu-check

# Train on the demo set. Overrides go in ARGS: make run ARGS="train.epochs=20"
run: .venv/installed
	$(BIN)/python -m hpc.submit simclr.yaml --wait $(ARGS)

# Every test. Those on the test cluster need root, and say why if they are skipped.
test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

# Build the real image, and run the tests that use one. Do so when its definition or pins change.
test-image: .venv/installed-dev
	$(BIN)/pytest tests/cluster --real-image $(ARGS)

check: .venv/installed-dev
	$(MAKE) --jobs=2 --output-sync lint quick-tests

quick-tests:
	$(BIN)/pytest --numprocesses=2 --dist=loadfile --ignore=tests/cluster -m "not slow" $(ARGS)

# Beside albumentations, lightly and plain torchvision. On a GPU if there is one.
bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.peers $(ARGS)

# The small packages that gpu-check needs on an offline machine that has only torch and OpenCV.
gpu-pack:
	$(PYTHON) -m benchmarks.gpu_check --pack

# Test and time the GPU path. After gpu-pack, it installs nothing and runs with PYTHON.
gpu-check: $(if $(wildcard .gpu-pack),,.venv/installed-dev)
	$(if $(wildcard .gpu-pack),$(PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/shellcheck --external-sources --check-sourced .ci/run slurm/*.sh slurm/*.sbatch

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(PACKAGE_INSTALLER) --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(PACKAGE_INSTALLER) --editable '.[dev]'
	touch $@ .venv/installed
