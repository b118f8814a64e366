PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

.PHONY: setup lint test test-all demo schemas

setup: .venv/installed

.venv/installed: requirements-dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --requirement requirements-dev.txt --editable .
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

demo: setup
	$(BIN)/python scripts/demo.py

schemas: setup
	$(BIN)/python scripts/schemas.py
