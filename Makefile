PYTHON ?= python3
BIN := .venv/bin
TORCH ?= torch==2.13.0
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

.PHONY: setup tools lint test-unit test test-ci test-all demo generated

setup: .venv/installed

.venv/installed: requirements-dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --requirement requirements-dev.txt --editable .
	touch $@

# Programs that only some tests need.
tools:
	test -x .tools/bin/act || ! command -v micromamba || \
	  micromamba create --quiet --yes --prefix ./.tools --channel conda-forge act=0.2.87 actionlint=1.7.12 git-lfs

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# Only these files are collected, since others import torch. They share no costly fixtures, so files may be split.
test-unit: setup
	$(PYTEST) --dist worksteal -m "not slow" $$(grep -rl --include='test_*.py' '^pytestmark = pytest.mark.unit' tests)

test: lint
	$(PYTEST) -m "not slow"

test-ci: lint tools
	$(PYTEST) -m "not weekly"

test-all: lint tools
	$(PYTEST)

demo: setup
	$(BIN)/python scripts/demo.py

generated: setup
	$(BIN)/python scripts/schemas.py
	$(BIN)/python scripts/check_pages.py
	$(BIN)/python scripts/action_without_upload.py
