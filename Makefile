PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALLED_FOR_DEMO := .venv/.installed-for-demo
INSTALL := $(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable
TEST_PROCESSES ?= 2
SEED ?= 1
SWEEPER ?= on

# pip compiles nothing, since most modules are never imported. Python must then be free to cache the rest.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install browser demo test test-release test-helm test-vllm bench chaos lint format constraints

install: $(INSTALLED)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ $(INSTALLED_FOR_DEMO)

$(INSTALLED_FOR_DEMO): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[local]'
	touch $@

demo: $(INSTALLED_FOR_DEMO)
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest --numprocesses=$(TEST_PROCESSES)

# The console's tests drive the Chromium on PATH, or else one that Playwright downloads.
browser: install
	@command -v chromium || command -v chromium-browser \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -q && apt-get install -qy --no-install-recommends chromium fonts-liberation; } \
		|| $(BIN)/playwright install chromium

test-release: install browser
	$(BIN)/pytest --numprocesses=$(TEST_PROCESSES) tests/release

test-helm: install
	$(BIN)/pytest tests/release/helm

test-vllm: install
	$(BIN)/pytest -m vllm tests/vllm -rP

# OPTIONS takes the names of the parts to run, such as OPTIONS='service --rounds 1'.
bench: install
	$(BIN)/python -m benchmarks $(OPTIONS)

# OPTIONS takes what `python -m tests.chaos --help` lists, such as OPTIONS='--jobs 100 --sessions 20'.
chaos: install
	$(BIN)/python -m tests.chaos --seed $(SEED) --sweeper $(SWEEPER) $(OPTIONS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy model_repo/embedder/1/model.py
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Pins what .venv holds. Python 3.13 has no numpy 1, and torch's local tag differs by platform.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable \
		| sed -e 's/^\(torch==[0-9.]*\).*/\1/' -e 's/^numpy==1.*/&; python_version < "3.13"/' > constraints.txt
