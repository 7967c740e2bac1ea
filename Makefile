BIN := .venv/bin
# Use the machine's uv if it has one, otherwise fetch a private copy with pip.
UV := $(or $(shell command -v uv),.tools/bin/uv)

.PHONY: setup train test test-slow test-all lint

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	test -x "$(UV)" || python3 -m pip install --quiet --upgrade --target .tools uv
	"$(UV)" venv --allow-existing .venv
	"$(UV)" pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable ".[dev]"
	touch $@

train: setup
	$(BIN)/k3mega train $(ARGS)

test: setup
	$(BIN)/pytest -m "not slow" $(ARGS)

test-slow: setup
	$(BIN)/pytest -m slow $(ARGS)

test-all: setup
	$(BIN)/pytest $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
