MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
OLDEST_PYTHON ?= python3.12
BIN := .venv/bin
WORKERS ?= 2
# A file's tests share fixtures, so they stay together. PyTorch's threads would spin against the other worker.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist loadfile
NATIVE := $(shell find native -name '*.cpp' -o -name '*.h')
INPUTS := pyproject.toml native/CMakeLists.txt $(NATIVE)

.PHONY: run install test test-slow test-gpu test-oldest test-release soak lint format docs

run: install
	$(BIN)/stoker serve $(MODEL) $(ARGS)

install: .venv/.built

test: .venv/.dev
	$(PYTEST) $(ARGS)

test-slow: .venv/.dev-slow
	$(PYTEST) -m slow $(ARGS)

# A host with no network names its own Python, which has the packages: make test-gpu GPU_PYTHON=python3
test-gpu: $(if $(GPU_PYTHON),,.venv/.dev)
	$(or $(GPU_PYTHON),$(BIN)/python) -m tests.gpu.run $(ARGS)

# Triton's kernels, interpreted and compiled, on the oldest PyTorch and Triton that the gpu extra admits.
test-oldest: build/oldest/.dev
	build/oldest/bin/pytest -m "" $(addprefix tests/backends/torch/triton/test_,interpreted.py compiled.py) $(ARGS)

test-release: .venv/.dev-slow
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -m release $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.stress.soak $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/import_circles.py
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

docs: install
	$(BIN)/python scripts/cli_reference.py docs/cli.md

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.built: $(INPUTS) | $(BIN)/pip
	@echo "Installing stoker into .venv and compiling its kernels, which takes about a minute on two cores"
	STOKER_KERNELS=$${STOKER_KERNELS:-fastest} $(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.dev: $(INPUTS) | $(BIN)/pip
	@echo "Installing stoker and the test tools, which include PyTorch"
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.built

# By name, which the installed stoker satisfies. By path, pip would compile the kernels again.
.venv/.dev-slow: .venv/.dev
	$(BIN)/pip install --quiet --only-binary stoker 'stoker[dev,dev-slow]'
	@touch $@

# Its C++ kernels are hardly used, so they are built for a short compile.
build/oldest/.dev: $(INPUTS)
	$(OLDEST_PYTHON) -m venv build/oldest
	build/oldest/bin/pip install --quiet --editable . --config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-Og \
		--config-settings=build-dir=build/oldest/native torch==2.11.0 triton==3.6.0 transformers==5.17.0 peft pytest
	@touch $@
