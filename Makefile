# `make demo` and `make test` set up .venv by themselves. `make test-cuda` and `make ledger` set up .venv-cuda, with a
# CUDA build of torch, and need no GPU. `make gpu` uses the Python, and the torch, that you have.
PYTHON ?= python3
BIN := .venv/bin
CUDA_BIN := .venv-cuda/bin
CUDA_TORCH := torch==2.14.1 triton==3.8.0
# pip would compile on one core. A few packages ship files that do not compile, which is no error.
COMPILE = $(@D)/bin/python -m compileall -qq -j0 $(@D)/lib >/dev/null 2>&1 || true
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# Without bytecode on disk, each rank may compile the source again.
PYTEST := $(BIN)/python -m compileall -q parallel_state models engine tools tests benchmarks && \
    $(BIN)/pytest --numprocesses 2 --dist loadfile
# The tests of `make check`: those that need few ranks or none, and three steps of the newer families on every axis.
QUICK := $(addprefix tests/engine/,config cluster job watch test_apex.py test_batches.py test_divergence.py) \
    $(addprefix tests/engine/data/,test_order.py test_packing.py test_text.py test_version_1.py) \
    $(addprefix tests/models/,attention/test_plans.py test_hf_config.py test_hf_weights.py) \
    tests/plugins/test_contracts.py tests/parallel_state/test_layout.py tests/test_project.py \
    tests/models/test_families.py::test_training_matches_transformers

.PHONY: demo check test test-slow test-cuda lint bench ledger gpu

demo: .venv/has-base
	rm -rf runs/demo
	$(BIN)/ithaca train tiny parallel.sp=2 run.dir=runs/demo --nproc 2 train.device=cpu
	@echo
	@echo "That was a byte-level Llama on two ranks, each with half of every sequence. To try next:"
	@echo "  . .venv/bin/activate"
	@echo "  ithaca verify tiny parallel.tp=2 parallel.sp=2 --nproc 4     # test a layout against one rank"
	@echo "  ithaca train runs/demo/config.yaml train.steps=300 parallel.sp=1 parallel.tp=2 --nproc 2   # go on, on another layout"
	@echo "  ithaca export runs/demo runs/demo-hf                         # a folder that Transformers loads"

check: lint
	$(PYTEST) -m "not slow" -k "not outside_the_checkout" $(QUICK)

test: lint
	$(PYTEST) -m "not slow"

test-slow: .venv/has-test
	$(PYTEST) -m slow

test-cuda: .venv-cuda/has-sources
	$(CUDA_BIN)/pytest --numprocesses 2 tests/cuda

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/linked/ithaca && ln -sf $(addprefix ../../../,parallel_state models engine tools) .venv/linked/ithaca
	$(BIN)/pyright

bench: .venv/has-bench
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m benchmarks.speed

# The set-up writes to stderr, so that the ledger can be piped.
ledger:
	@$(MAKE) --silent .venv-cuda/has-base >&2
	@PYTHONHASHSEED=0 $(CUDA_BIN)/python -m benchmarks.ledger $(ARGS)

gpu:
	$(PYTHON) -m benchmarks.acceptance $(ARGS)

.venv/has-base: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	$(COMPILE)
	touch $@

.venv/has-%: .venv/has-base
	$(INSTALL) --editable ".[$*]"
	$(COMPILE)
	touch $@

.venv-cuda/has-base: pyproject.toml constraints.txt
	@echo "Setting up .venv-cuda, which takes about 7 GB."
	test -x $(CUDA_BIN)/pip || $(PYTHON) -m venv .venv-cuda
	grep -v '^torch==' constraints.txt >.venv-cuda/constraints.txt
	$(CUDA_BIN)/pip install --quiet --no-compile --constraint .venv-cuda/constraints.txt $(CUDA_TORCH) --editable ".[test-cuda]"
	$(COMPILE)
	touch $@

# The Python of flash-attn 2 and 3 and of Transformer Engine, without their compiled extensions. It stays off the path.
.venv-cuda/has-sources: SOURCES := .venv-cuda/sources
.venv-cuda/has-sources: .venv-cuda/has-base
	rm -rf $(SOURCES)
	mkdir -p $(SOURCES)/flash-attn
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE $(CUDA_BIN)/pip download --quiet --no-deps --no-build-isolation \
	    --dest $(SOURCES) flash-attn==2.8.3.post2
	tar -xzf $(SOURCES)/flash_attn-*.tar.gz -C $(SOURCES)/flash-attn --strip-components=1
	$(CUDA_BIN)/pip install --quiet --no-deps --target $(SOURCES)/transformer-engine transformer-engine==2.21.0
	touch $@
