PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 4 --dist worksteal --durations 20
READY := .venv/.installed
LATER_PYTHONS := 3.12 3.13 3.14
REPLAY_TESTS := tests/replay tests/log tests/worker/test_costs.py
# This looks only for what Windows lacks. It leaves out what needs Linux, and all other packages.
AS_WINDOWS := --platform win32 --config-file= --cache-dir .mypy_cache/win32 --check-untyped-defs \
	--no-site-packages --ignore-missing-imports --follow-imports silent \
	--exclude 'harness/(adapters|workspace)/'

# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-repeated test-oldest test-all test-pythons lock lint docs bench compare console-libraries console-format

demo: .venv/.core
	$(BIN)/durable-world demo

test: $(READY)
	$(PYTEST) -m 'not slow'

test-slow: $(READY)
	$(PYTEST) -m 'slow and not repeated'

test-repeated: $(READY)
	$(PYTEST) -m repeated

# Every test of the adapters, on the oldest release of each program and framework that they accept.
test-oldest: $(READY)
	ADAPTER_VERSIONS=oldest PYTHONPATH="$$($(BIN)/python -m tests.adapters.installing)" \
		$(PYTEST) tests/adapters $(ARGS)

test-all: test test-slow

# The workflow loop leans on asyncio's private parts, so replay is tested on each later Python too.
test-pythons: $(LATER_PYTHONS:%=.venv/python%/.installed)
	set -e; for version in $(LATER_PYTHONS); do \
		.venv/python$$version/bin/pytest -q -n 4 --dist worksteal -m 'not slow' $(REPLAY_TESTS); \
	done

lock: $(READY)
	echo '# The versions that development and CI install. `make lock` writes this file.' > constraints.txt
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate >> constraints.txt

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy $(AS_WINDOWS) world backends harness
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/mkdocs build --strict

console-libraries: $(READY)
	$(BIN)/python -m tests.web.console.vendoring

console-format:
	npx --yes prettier@3.10.3 --log-level warn --print-width 100 --write \
		--embedded-language-formatting off 'harness/web/static/**/*.{js,css,html}' '!harness/web/static/vendor/**'

bench: .venv/bench/.installed
	.venv/bench/bin/python -m benchmarks $(ARGS)

compare: .venv/bench/.installed
	.venv/bench/bin/python -m benchmarks.crashes $(ARGS)

# The peers get an environment of their own, so that their pins never hold ours back.
.venv/bench/.installed: .venv/.core benchmarks/requirements.txt
	$(PYTHON) -m venv .venv/bench
	.venv/bench/bin/python -m pip install --quiet --editable '.[postgres,redis,mongodb,codemode,workspace,conformance]' -r benchmarks/requirements.txt
	touch $@

# The interpreters come from conda-forge, as the test servers do.
.venv/python%/.installed: $(READY)
	"$$($(BIN)/python -c 'from conformance.servers import conda; print(conda.install("python", "$*"))')/python" -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt \
		--editable '.[postgres,conformance,pydantic-ai]' numpy pytest-timeout pytest-xdist
	touch $@

$(READY): .venv/.core
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/.core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@
