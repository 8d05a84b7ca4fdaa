# Everything is installed into virtual environments in this directory. Nothing needs root.
PYTHON ?= python3
PREFIX ?= $(HOME)/.local
VENV := .venv
BIN := $(VENV)/bin
# No compiler is needed for any dependency, so pip is never allowed to try one.
PIP_INSTALL := -m pip install --quiet --only-binary grpcio,psutil,protobuf,msgspec

.PHONY: run stand-in test test-quick test-oldest test-windows lint install benchmark screenshots docs wheels

run: $(VENV)/run.stamp
	@$(BIN)/accmon $(ARGS)

stand-in: $(VENV)/dev.stamp
	@$(BIN)/python -m tests.standins $(ARGS)

# Most tests spend their time waiting, hence more workers than cores.
test: $(VENV)/dev.stamp
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -n 6 $(ARGS)

# Under a minute: the logic, and one command for each library. No sshd, Slurm or browser.
QUICK := tests/accounts tests/model tests/test_golden.py tests/cli/test_config.py \
	tests/cli/test_parser.py tests/run/test_free.py tests/output/test_outputs.py \
	tests/tui/test_patch.py
test-quick: $(VENV)/dev.stamp
	$(BIN)/pytest -n 3 $(QUICK) $(ARGS)

# The quick tests, on the oldest release that pyproject.toml allows of each dependency.
UV_INSTALL := $(BIN)/uv pip install --quiet --python build/oldest/bin/python
test-oldest: $(VENV)/dev.stamp
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/oldest
	$(UV_INSTALL) --editable '.[dev]'
	$(UV_INSTALL) --upgrade --resolution lowest-direct --editable .
	env -u PYTHONDONTWRITEBYTECODE build/oldest/bin/pytest -n 3 $(QUICK) $(ARGS)

# Not part of CI. docs/contributing.md says what it needs.
test-windows: $(VENV)/dev.stamp
	$(BIN)/python -m tests.windows $(ARGS)

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	for system in win32 darwin; do \
		$(BIN)/mypy --strict --platform $$system --cache-dir .mypy_cache/$$system \
			--exclude system/linux accmon || exit; \
	done
	$(BIN)/lint-imports

install: $(VENV)/run.stamp
	mkdir -p "$(PREFIX)/bin"
	ln -sf "$(CURDIR)/$(BIN)/accmon" "$(PREFIX)/bin/accmon"

benchmark: $(VENV)/dev.stamp
	$(BIN)/python -m tests.benchmark $(ARGS)

screenshots: $(VENV)/dev.stamp
	$(BIN)/python -m screenshots.generate
	$(BIN)/python -m screenshots.report

docs: $(VENV)/dev.stamp
	$(BIN)/python -m tests.test_public
	$(BIN)/python -m tests.reference

wheels: $(VENV)/run.stamp
	$(BIN)/python -m pip download --quiet --dest build/wheels --only-binary :all: \
		--platform manylinux2014_x86_64 --python-version 3.10 .

.PHONY: hardware hardware-kit

hardware: $(VENV)/hardware.stamp
	$(BIN)/python -m tests.hardware $(ARGS)

hardware-kit: $(VENV)/dev.stamp
	$(BIN)/python -m tests.hardware.pack $(ARGS)

$(VENV)/hardware.stamp: $(VENV)/run.stamp
	$(BIN)/python $(PIP_INSTALL) --editable '.[hardware]'
	touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "accmon needs Python 3.10 or later; docs/install.md says how to get one without root")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/run.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP_INSTALL) --upgrade pip
	$(BIN)/python $(PIP_INSTALL) --editable .
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m compileall -q accmon
	touch $@

$(VENV)/dev.stamp: $(VENV)/run.stamp
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	touch $@
