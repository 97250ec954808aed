PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CPU_TORCH := $(shell grep '^torch==' constraints.txt)+cpu
KERNEL_TESTS := pytest --confcutdir=tests/gpu tests/gpu
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
ON_ALL_CORES := --numprocesses=auto --maxprocesses=8 --dist=worksteal
SETUP := pyproject.toml constraints.txt
# CUDA=1 is for a login node, which has no GPU of its own.
FOR_GPU := $(if $(filter 1,$(CUDA)),true,nvidia-smi > /dev/null 2>&1)
HAS_CUDA := $(BIN)/python -c 'import sys, torch; sys.exit(torch.version.cuda is None)'

.PHONY: demo demo-proteus demo-mone lint docs bench install
.PHONY: test test-cpu test-interpreted test-slow test-gpu test-cluster

DEMO := runs/quickstart

# The two methods train side by side, on one core each.
demo: .venv/.base
	OMP_NUM_THREADS=1 $(MAKE) --jobs=2 --no-print-directory demo-proteus demo-mone
	@echo "Open these reports in a browser:"
	@ls $(DEMO)/*/report/index.html

demo-proteus:
	$(BIN)/proteus train -m recipe=demo schedule.blocks=1,16 trainer.max_steps=200 \
		trainer.enable_progress_bar=false out=$(DEMO)/proteus
	$(BIN)/proteus report $(DEMO)/proteus

demo-mone:
	$(BIN)/mone train recipe=demo out=$(DEMO)/mone
	$(BIN)/mone eval -m run=$(DEMO)/mone method=mone,icl eval.controls=true \
		eval.tasks=niah_single_2 'eval.lengths=[136,1088,4352]' eval.samples=20
	$(BIN)/mone report $(DEMO)/mone

test: test-cpu test-interpreted

test-cpu: .venv/.dev .venv/flash-attn
	$(BIN)/pytest $(ON_ALL_CORES)

test-interpreted: .venv/.dev
	TRITON_INTERPRET=1 $(BIN)/$(KERNEL_TESTS)

test-slow: .venv/.dev
	$(BIN)/pytest -m slow
	TRITON_INTERPRET=1 $(BIN)/$(KERNEL_TESTS) -m slow

test-gpu: .venv/.dev
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "No GPU was found.")'
	$(BIN)/$(KERNEL_TESTS)

test-cluster: .venv/.dev
	$(AS_ROOT) tests/cluster/install.sh
	$(AS_ROOT) tests/cluster/with_cluster.sh $(BIN)/python -B -m pytest -p no:cacheprovider \
		--confcutdir=tests/cluster tests/cluster

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.base
	$(BIN)/python scripts/config_page.py

bench: .venv/.bench
	missed=0; for part in ops models verbs; do \
		$(BIN)/python scripts/bench_$$part.py || missed=1; \
	done; exit $$missed

install: .venv/.base $(if $(filter 1,$(CUDA)),.venv/.cuda)
	@echo "Installed. Now run: source $(BIN)/activate"

.venv/.base: $(SETUP)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	@echo "Installing into .venv, which takes a few minutes."
	@test -x $(BIN)/python || $(PYTHON) -m venv .venv
# On Linux, torch's default build brings gigabytes of CUDA libraries that only a GPU needs.
	@if [ "$$(uname)" = Linux ] && ! $(FOR_GPU); then \
		$(PIP) $(CPU_TORCH) 2> /dev/null || \
		$(PIP) $(CPU_TORCH) --extra-index-url https://download.pytorch.org/whl/cpu || \
		echo "No CPU build of torch was found; taking the default one."; \
	fi
	@if $(FOR_GPU); then $(PIP) --editable '.[cuda]'; else $(PIP) --editable .; fi
	@touch $@

# pip would keep an earlier install's CPU build, which satisfies the same version.
.venv/.cuda: .venv/.base
	@$(HAS_CUDA) || $(BIN)/python -m pip uninstall --quiet --yes torch
	@$(PIP) --editable '.[cuda]'
	@$(HAS_CUDA) || { echo "pip's index gave a build of torch without CUDA."; exit 1; }
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	@echo "Installing the $* packages."
	@$(PIP) --editable '.[$*]'
	@touch $@

# flash-attn's Python files alone, off the import path, to check our call against.
.venv/flash-attn: | .venv/.base
	@echo "Fetching flash-attn's Python files."
	@FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE $(PIP) --no-cache-dir \
		--no-build-isolation --no-deps --target $@ flash-attn==2.8.3.post2 || \
		echo "flash-attn's files could not be fetched; one test is skipped."
