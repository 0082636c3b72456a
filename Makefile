# Each target makes its own virtual environment and fetches the servers that it needs. No root, no Docker.

PYTHON ?= $(shell for name in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
LOWEST := $(VENV)/lowest

# Tests spend much of their time waiting for other processes, so three workers suit two cores.
WORKERS ?= 3

ARCH ?= $(shell uname -m)
DIST ?= dist

.PHONY: help demo test unit test-lowest lint bench chaos simulate fuzz dist bundle

help:
	@echo "make demo    start a cluster, cloudcore and three edges, and take a tour"
	@echo "make test    run the linters and every test; ARGS=tests/integration/sync runs some"
	@echo "make unit    run tests/unit, which needs no server and no download"
	@echo "make test-lowest  run tests/unit with each dependency at the lowest version that pyproject.toml allows"
	@echo "make lint    run the linters alone"
	@echo "make bench   measure bytes, speed and memory; ARGS=--help lists the options"
	@echo "make chaos   run real processes through 1,000 seeded faults; ARGS=--help lists the options"
	@echo "make simulate  run the protocol through 10,000 seeds of faults; ARGS='--first N --seeds 1' replays one"
	@echo "make fuzz    fuzz the frame, message and token parsers, and a replica's handlers, for ten minutes each; ARGS=--seconds=N"
	@echo "make dist    build the wheel and the sdist into dist/"
	@echo "make bundle  gather the wheels for an offline install; ARCH=x86_64 or arm64, DEVICE_PYTHON=3.11 or later"

demo: $(INSTALLED)
	@exec $(BIN)/python -m lab demo

test: lint
	$(BIN)/python -m lab fetch
	$(BIN)/python -m lab.releases
	$(BIN)/python -m compileall -q kubetether proto bus cloudcore edgecore lab
	$(BIN)/pytest --numprocesses=$(WORKERS) --dist=worksteal $(ARGS)

unit: $(INSTALLED)
	$(BIN)/pytest -o testpaths=tests/unit --numprocesses=$(WORKERS) --dist=worksteal $(ARGS)

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -o testpaths=tests/unit --numprocesses=$(WORKERS) --dist=worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	@exec $(BIN)/python -m lab bench $(ARGS)

chaos: $(INSTALLED)
	@exec $(BIN)/python -m lab chaos $(ARGS)

simulate: $(INSTALLED)
	@exec $(BIN)/python -m lab simulate $(ARGS)

fuzz: $(INSTALLED)
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[fuzz]'
	@for target in frames messages upward token; do $(BIN)/python -m lab.fuzz $$target $(ARGS) || exit; done

dist: $(INSTALLED)
	@$(BIN)/python -m hatchling build --directory="$(DIST)"

bundle: $(INSTALLED)
	@$(BIN)/python -m lab.bundle --arch="$(ARCH)" --python="$(DEVICE_PYTHON)" --out="$(DIST)"

$(INSTALLED): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Found no Python 3.11 or later; install one, or pass PYTHON=/path/to/python" >&2; exit 1; }
	@echo "Installing kubetether and its tools into $(VENV)"
	@test -x $(BIN)/pip -a -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	@touch $@

# No build isolation, so that hatchling is at its lowest version too. It then needs the editables package.
$(LOWEST)/.installed: $(INSTALLED) lab/lowest.py
	@echo "Installing the lowest declared versions into $(LOWEST)"
	@$(PYTHON) -m venv --clear $(LOWEST)
	@$(BIN)/python -m lab.lowest >$(LOWEST)/requirements.txt
	@$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $(LOWEST)/requirements.txt editables
	@$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps --editable .
	@touch $@
