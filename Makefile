PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint bench

run: $(VENV)/.with-run | demo/scene.tif
	$(BIN)/leansvm run config.yaml

test: $(VENV)/.with-test
	$(BIN)/pytest --quiet --numprocesses 2

lint: $(VENV)/.with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks $(ONLY)

demo/scene.tif: | $(VENV)/.with-run
	$(BIN)/leansvm demo demo

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Each target installs the package with the extra of its own name; `run` needs none.
# pip compiles no bytecode for an editable install, and compiling it costs each run a quarter second.
$(VENV)/.with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(filter-out run,$*),[$*])'
	$(BIN)/python -m compileall -q pipeline
	touch $@
