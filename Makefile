MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find native -name '*.cpp' -o -name '*.h')
INPUTS := pyproject.toml native/CMakeLists.txt $(NATIVE)

.PHONY: run install test test-slow test-gpu test-release soak lint format

run: install
	$(BIN)/stoker serve $(MODEL) $(ARGS)

install: .venv/.built

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

test-slow: .venv/.dev-slow
	$(BIN)/pytest -m slow $(ARGS)

# A host with no network names its own Python, which has the packages: make test-gpu GPU_PYTHON=python3
test-gpu: $(if $(GPU_PYTHON),,.venv/.dev)
	$(or $(GPU_PYTHON),$(BIN)/python) -m tests.gpu.run $(ARGS)

test-release: .venv/.dev-slow
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -m release $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.stress.soak $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.built: $(INPUTS) | $(BIN)/pip
	@echo "Installing stoker into .venv and compiling its kernels, which takes about three minutes on two cores"
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.dev: $(INPUTS) | $(BIN)/pip
	@echo "Installing stoker and the test tools, which include PyTorch"
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.built

.venv/.dev-slow: .venv/.dev
	$(BIN)/pip install --quiet --editable '.[dev,dev-slow]'
	@touch $@
