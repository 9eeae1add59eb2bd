# `make demo` and `make test` set up .venv by themselves. `make gpu` uses the Python, and the torch, that you have.
PYTHON ?= python3
BIN := .venv/bin
# pip would compile on one core. A few packages ship files that do not compile, which is no error.
COMPILE := $(BIN)/python -m compileall -qq -j0 .venv/lib >/dev/null 2>&1 || true
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt

.PHONY: demo test lint bench gpu

demo: .venv/has-base
	rm -rf runs/demo
	$(BIN)/ithaca train tiny parallel.sp=2 run.dir=runs/demo --nproc 2 train.device=cpu
	@echo
	@echo "That was a byte-level Llama on two ranks, each with half of every sequence. To try next:"
	@echo "  . .venv/bin/activate"
	@echo "  ithaca verify tiny parallel.tp=2 parallel.sp=2 --nproc 4     # hold a layout against one rank"
	@echo "  ithaca train runs/demo/config.yaml train.steps=300 parallel.sp=1 parallel.tp=2 --nproc 2   # go on, on another layout"
	@echo "  ithaca export runs/demo runs/demo-hf                         # a folder that Transformers loads"

test: lint
	$(BIN)/python -m compileall -q parallel_state models engine tools tests benchmarks  # or each rank may do it again
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

bench: .venv/has-bench
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m benchmarks.speed

gpu:
	$(PYTHON) -m pytest tests/gpu
	$(PYTHON) -m benchmarks.gpu

.venv/has-base: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	$(COMPILE)
	touch $@

.venv/has-%: .venv/has-base
	$(INSTALL) --editable ".[$*]"
	$(COMPILE)
	touch $@
