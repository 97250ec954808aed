PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CPU_TORCH := $(shell grep '^torch==' constraints.txt)+cpu
SETUP := pyproject.toml constraints.txt

.PHONY: demo test test-slow lint bench install

demo: .venv/.base
	$(BIN)/proteus train -m recipe=demo schedule.blocks=1,16 out=runs/demo/proteus
	$(BIN)/mone train backbone=tiny 'data.tasks=[niah_single_2,niah_multikey_1]' \
		backbone.steps=300 trainer.max_steps=400 out=runs/demo/mone
# A needle in 32 times the training length, beside two controls that must fail.
	$(BIN)/mone eval run=runs/demo/mone eval.tasks=niah_single_2 eval.lengths=4352 \
		eval.samples=30 eval.controls=true

test: .venv/.dev
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8

test-slow: .venv/.dev
	$(BIN)/pytest -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python scripts/bench_ops.py

install: .venv/.base

.venv/.base: $(SETUP)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
# On Linux, torch's default build brings gigabytes of CUDA libraries that only a GPU needs.
	if [ "$$(uname)" = Linux ] && ! nvidia-smi > /dev/null 2>&1; then \
		$(PIP) $(CPU_TORCH) 2> /dev/null || \
		$(PIP) $(CPU_TORCH) --extra-index-url https://download.pytorch.org/whl/cpu || \
		echo "No CPU build of torch was found; taking the default one."; \
	fi
	$(PIP) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	$(PIP) --editable '.[$*]'
	touch $@
