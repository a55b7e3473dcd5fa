# Each target sets up .venv by itself, and needs only Python 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
# The release that the checkpointing example is tested with. `make pins` does not move it.
TORCH := torch==2.13.0

.PHONY: run quick test frameworks bed lint install pins

run: install
	$(BIN)/spanloom up $(ARGS)

quick: install
	$(BIN)/pytest --numprocesses 2 -m "not slow" tests/unit tests/simulation tests/compat $(ARGS)

test: .venv/torch-installed
	REQUIRE_TORCH=1 $(BIN)/pytest --numprocesses 3 --dist loadgroup $(ARGS)

frameworks: .venv/frameworks-installed
	WITH_FRAMEWORKS=1 $(BIN)/pytest tests/frameworks $(ARGS)

# Needs root.
bed: install
	$(BIN)/python -m tests.bed pytest tests/bed $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Spanloom needs Python 3.11 or newer. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv --clear .venv
	$(PIP) install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

# Extras are apart, because they are large and only tests need them.
.venv/%-installed: .venv/installed
	$(PIP) install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@

# Moves every pin to the newest version that pyproject.toml allows. A suffix such as +cpu names one
# machine's build, so it is dropped.
pins:
	$(PYTHON) -m venv --clear .venv
	$(PIP) install --quiet --editable '.[dev,frameworks]' '$(TORCH)'
	$(PIP) list --format freeze --exclude-editable --exclude pip --exclude setuptools > .venv/pins
	sed 's/+.*//' .venv/pins > constraints.txt
