PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
AGENTS := $(abspath $(VENV))/agents
MORE_AGENTS ?= $(abspath $(VENV))/more-agents
PIP := "$(BIN)/python" -m pip --quiet --disable-pip-version-check

.PHONY: demo test vm-test lint bench fuzz image agents bench-agents runners

demo: $(VENV)/installed
	PATH="$(BIN):$$PATH" sh examples/demo.sh

test: $(VENV)/installed $(VENV)/projects
	"$(BIN)/pytest" -q -n auto $(ARGS)

# Boots Debian 12 under qemu, and tests there. docs/hosts.md says what it takes.
vm-test: $(VENV)/installed
	"$(BIN)/pytest" -v --timeout=0 -o 'python_files=vm_*.py' tests/vm $(ARGS)

lint: $(VENV)/installed
	$(PIP) install -e '.[lint]'
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --strict supervisor sandbox
	"$(BIN)/lint-imports"

bench: $(VENV)/installed
	"$(BIN)/python" benchmarks/speed.py
	"$(BIN)/python" benchmarks/scale.py
	"$(BIN)/python" benchmarks/refusals.py
	"$(BIN)/python" benchmarks/holds.py
	"$(BIN)/python" benchmarks/gateway.py
	"$(BIN)/python" benchmarks/audit.py
	"$(BIN)/python" benchmarks/crashes.py
	"$(BIN)/python" benchmarks/daemon.py
	"$(BIN)/python" benchmarks/pages.py

# Builds the Dockerfile and runs a job in it. It takes root, dockerd, docker-compose and debootstrap.
image: $(VENV)/installed
	"$(BIN)/python" benchmarks/compose.py

fuzz: $(VENV)/installed
	$(PIP) install -e '.[fuzz]'
	"$(BIN)/python" benchmarks/fuzz/run.py $(ARGS)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv "$(VENV)"
	$(PIP) install -e '.[test]'
	"$(BIN)/python" -m compileall -q supervisor sandbox
	touch "$@"

$(VENV)/projects: tests/projects.txt | $(VENV)/installed
	$(PIP) download --no-deps --no-binary cachetools,six,toolz -r $< -d "$@"
	touch "$@"

# The JavaScript test runners that the tests count. It takes npm; without them those tests skip.
runners:
	npm install --silent --ignore-scripts --prefix "$(abspath $(VENV))/runners" jest@30 vitest@4 mocha@12 pnpm@10 yarn@1

# Real agents for the tests to drive. It takes npm; without them those tests skip.
agents: $(VENV)/installed
	npm install --silent --ignore-scripts --prefix "$(AGENTS)" @anthropic-ai/claude-code@2.1 @openai/codex@0.177
	node "$(AGENTS)/node_modules/@anthropic-ai/claude-code/install.cjs"
	$(PYTHON) -m venv "$(AGENTS)/mini"
	"$(AGENTS)/mini/bin/pip" install --quiet --disable-pip-version-check 'mini-swe-agent~=2.4'
	mkdir -p "$(AGENTS)/bin"
	ln -sf ../node_modules/.bin/claude ../node_modules/.bin/codex ../mini/bin/mini "$(AGENTS)/bin"

# Every agent that has a preset fixes examples/counter. It takes npm, bubblewrap, and Python 3.12 or older for aider.
bench-agents: agents $(MORE_AGENTS)/bin
	"$(BIN)/python" benchmarks/agents.py --installed "$(MORE_AGENTS)" $(ARGS)

$(MORE_AGENTS)/bin:
	npm install --silent --ignore-scripts --prefix "$(MORE_AGENTS)" @google/gemini-cli@0.72 opencode-ai@1.19
	node "$(MORE_AGENTS)/node_modules/opencode-ai/postinstall.mjs"
	$(PYTHON) -m venv "$(MORE_AGENTS)/aider"
	"$(MORE_AGENTS)/aider/bin/pip" install --quiet --disable-pip-version-check 'aider-chat~=0.86.2'
	mkdir -p "$@"
	ln -sf ../node_modules/.bin/gemini ../node_modules/.bin/opencode ../aider/bin/aider "$@"
