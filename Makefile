PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 4 --dist worksteal
READY := .venv/.installed

# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all lint docs bench

demo: .venv/.core
	$(BIN)/durable-world demo

test: $(READY)
	$(PYTEST) -m 'not slow'

test-slow: $(READY)
	$(PYTEST) -m slow

test-all: test test-slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/mkdocs build --strict

bench: .venv/bench/.installed
	.venv/bench/bin/python -m benchmarks $(ARGS)

# The peers get an environment of their own, so that their pins never hold ours back.
.venv/bench/.installed: .venv/.core benchmarks/requirements.txt
	$(PYTHON) -m venv .venv/bench
	.venv/bench/bin/python -m pip install --quiet --editable '.[postgres,redis,mongodb,conformance]' -r benchmarks/requirements.txt
	touch $@

$(READY): .venv/.core
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv/.core: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@
