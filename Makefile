# Each target sets up what it needs in .venv. Only Python 3.11 or later, make and a C++ compiler are assumed.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
# cuda12, cuda13 or cpu: whichever the GPU driver suits.
ifndef EXTRA
EXTRA := $(or $(shell $(PYTHON) -I services/worker/backends/cuda/driver.py 2>/dev/null),cpu)
endif

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints/$(EXTRA).txt
INSTALLED := .venv/.installed-$(EXTRA)
NATIVE := $(shell find services tests benchmarks -name '*.cpp' -o -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
CPU_KERNELS := $(wildcard services/worker/backends/cpu/kernels/*) services/worker/backends/slot_table.h
PROTOC := .cache/protoc/bin/python
# A file's tests share servers, so they stay in one process. Each process has a core, and torch must not take more.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest \
	--numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

# Python is not built with the sanitizers, so they are loaded first. New memory is filled with NaN.
SANITIZED = LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=4194304:malloc_context_size=0

.PHONY: run tools test test-all test-cuda gpu-check lint format protos check-protos bench settings clean

run: $(INSTALLED)
	@exec $(BIN)/tokenyard serve '$(MODEL)' $(ARGS)

# What the tests and the linters need in .venv, so that they can then run side by side.
tools: $(INSTALLED) .venv/.group-test .venv/.group-lint .cache/oracles/.ready .cache/clients/.ready

test: $(INSTALLED) .venv/.group-test .cache/oracles/.ready .cache/clients/.ready
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: $(INSTALLED) .venv/.group-test .cache/oracles/.ready .cache/clients/.ready
	$(PYTEST) $(ARGS)

test-cuda: $(INSTALLED) .venv/.group-test .cache/oracles/.ready .cache/cuda12/.ready .cache/cuda13/.ready
	$(SANITIZED) $(BIN)/python -m pytest --capture=sys tests/worker/backends/cuda $(ARGS)

# A host whose own Python has torch and cupy needs nothing installed. Any other gets .venv.
gpu-check:
	@mkdir -p .cache/path && ln -sfn ../../services .cache/path/tokenyard
	@python=$(PYTHON); \
	if ! $$python -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ["torch", "cupy"])))'; then \
		[ $(EXTRA) != cpu ] || { echo "gpu-check needs an NVIDIA GPU, with a driver for CUDA 12 or later" >&2; exit 1; }; \
		$(MAKE) $(INSTALLED) .venv/.group-test || exit; python=$(BIN)/python; \
	fi; \
	PYTHONPATH=$(CURDIR)/.cache/path $$python -m benchmarks.gpu_check $(ARGS)

lint: $(INSTALLED) .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy services

format: .venv/.group-lint
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

bench: $(INSTALLED) .venv/.group-bench
	$(BIN)/python -m benchmarks $(ARGS)

protos: $(PROTOC)
	$(PROTOC) scripts/make_protos.py services/protocol

# Needs buf. Fails if the protos break its rules, or if the committed stubs are stale.
check-protos: protos
	buf lint protos
	git diff --exit-code services/protocol

settings: $(INSTALLED)
	$(BIN)/python scripts/make_settings_page.py > docs/settings.md
	$(BIN)/python scripts/make_vllm_page.py > docs/vllm-flags.md

clean:
	rm -rf .venv .cache build dist services/worker/backends/cpu/*.so

.venv/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tokenyard needs Python 3.11 or later: name one with PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	@touch $@

$(INSTALLED): .venv/.created pyproject.toml setup.py $(wildcard constraints/*) $(CPU_KERNELS)
	@echo "Installing Tokenyard in .venv for $(EXTRA), and compiling its kernels. The first time takes a few minutes."
	@rm -f .venv/.installed-*
	PYTHONWARNINGS=ignore $(PIP) --editable '.$(if $(filter cuda%,$(EXTRA)),[$(EXTRA)])'
	@touch $@

.venv/.group-bench: NOTE := (llama.cpp compiles for about ten minutes)
.venv/.group-%: .venv/.created pyproject.toml constraints/default.txt
	@echo "Installing the $* tools $(NOTE)"
	$(PIP) --group $*
	@touch $@

# cupy and NVRTC of one CUDA, which cannot share an environment with the other's. The rest is borrowed from .venv.
.cache/cuda12/.ready: NVRTC := nvidia-cuda-nvrtc-cu12
.cache/cuda13/.ready: NVRTC := nvidia-cuda-nvrtc nvidia-cuda-nvdisasm
.cache/cuda%/.ready: .venv/.created constraints/cuda%.txt
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet --constraint constraints/cuda$*.txt cupy-cuda$*x $(NVRTC)
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/*/site-packages)')" \
		> "$$(echo $(@D)/lib/*/site-packages)/borrowed.pth"
	@touch $@

# The packers that write the tests' quantized checkpoints, and other people's clients, each with only what the tests
# import of them. The rest is borrowed from .venv.
.cache/oracles/.ready .cache/clients/.ready: .cache/%/.ready: tests/support/%.txt | $(INSTALLED) .venv/.group-test
	@echo "Installing the tests' $*"
	$(BIN)/python -m venv --clear --without-pip $(@D)
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/*/site-packages)')" \
		> "$$(echo $(@D)/lib/*/site-packages)/borrowed.pth"
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet --no-deps --no-build-isolation --no-compile -r $<
	@touch $@

# Stubs from a newer grpcio-tools refuse older protobuf runtimes. This one has wheels up to Python 3.12.
$(PROTOC):
	$(PYTHON) -m venv .cache/protoc
	$(PROTOC) -m pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
