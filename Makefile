PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip --quiet --disable-pip-version-check

.PHONY: demo test lint bench

demo: $(VENV)/installed
	PATH="$(BIN):$$PATH" sh examples/demo.sh

test: $(VENV)/installed $(VENV)/projects
	"$(BIN)/pytest" -q -n auto $(ARGS)

lint: $(VENV)/installed
	$(PIP) install -e '.[lint]'
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --strict supervisor sandbox
	"$(BIN)/lint-imports"

bench: $(VENV)/installed
	"$(BIN)/python" benchmarks/overhead.py
	"$(BIN)/python" benchmarks/holds.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv "$(VENV)"
	$(PIP) install -e '.[test]'
	touch "$@"

$(VENV)/projects: tests/projects.txt | $(VENV)/installed
	$(PIP) download --no-deps --no-binary cachetools,six,toolz -r $< -d "$@"
	touch "$@"
