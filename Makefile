MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3

BIN := .venv/bin
CLIENTS := .venv/clients
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: serve test test-real test-clients lint install wheel

serve: .venv/installed
	$(BIN)/depthbatch serve "$(MODEL)" $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-real: .venv/installed-dev
	$(BIN)/python -m pip install --constraint constraints.txt sentence-transformers==6.3.0
	$(BIN)/pytest tests/real $(ARGS)

test-clients: .venv/installed $(CLIENTS)/installed
	SERVER_PYTHON=$(BIN)/python MODEL="$(MODEL)" $(CLIENTS)/bin/pytest tests/clients $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: .venv/installed

wheel: | $(BIN)/python
	$(BIN)/python -m pip wheel --no-deps --wheel-dir dist .

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@ .venv/installed

$(CLIENTS)/installed: tests/clients/requirements.txt constraints.txt | $(BIN)/python
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/python -m pip install --constraint constraints.txt --requirement $<
	touch $@
