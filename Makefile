# Each target sets up what it needs in .venv. Only Python 3.11 or later, make and a C++ compiler are assumed.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints/default.txt
NATIVE := $(shell find services tests benchmarks -name '*.cpp' -o -name '*.h')
PROTOC := .cache/protoc/bin/python

.PHONY: run test lint format protos check-protos bench settings clean

run: .venv/.installed
	@exec $(BIN)/tokenyard serve '$(MODEL)' $(ARGS)

test: .venv/.installed .venv/.group-test
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/.installed .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy services

format: .venv/.group-lint
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

bench: .venv/.installed .venv/.group-bench
	$(BIN)/python -m benchmarks.versus_llama_cpp $(ARGS)

protos: $(PROTOC)
	$(PROTOC) scripts/make_protos.py services/protocol

# Needs buf. Fails if the protos break its rules, or if the committed stubs are stale.
check-protos: protos
	buf lint protos
	git diff --exit-code services/protocol

settings: .venv/.installed
	$(BIN)/python scripts/make_settings_page.py > docs/settings.md

clean:
	rm -rf .venv .cache build dist services/worker/backends/cpu/*.so

.venv/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tokenyard needs Python 3.11 or later: name one with PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	@touch $@

.venv/.installed: .venv/.created pyproject.toml setup.py constraints/default.txt $(filter services/%,$(NATIVE))
	@echo "Installing Tokenyard in .venv and compiling its kernels. The first time takes a few minutes."
	$(PIP) --editable .
	@touch $@

.venv/.group-bench: NOTE := (llama.cpp compiles for about ten minutes)
.venv/.group-%: .venv/.created pyproject.toml constraints/default.txt
	@echo "Installing the $* tools $(NOTE)"
	$(PIP) --group $*
	@touch $@

# Stubs from a newer grpcio-tools refuse older protobuf runtimes. This one has wheels up to Python 3.12.
$(PROTOC):
	$(PYTHON) -m venv .cache/protoc
	$(PROTOC) -m pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
