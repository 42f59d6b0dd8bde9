PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# Most of the time goes in compiling kernels. Idle threads must sleep, or the workers slow each other.
run_pytest = OMP_WAIT_POLICY=passive $(1)/bin/pytest -n auto --maxprocesses 4 --dist worksteal
PYTEST := $(call run_pytest,$(VENV))
KERNEL_TESTS ?= $(patsubst %,tests/ops/test_%.py,reference small_floats affine) \
	$(patsubst %,tests/ops/matmul/test_%.py,linear single_row int_matmul bit_matmul conv)
CORE_TESTS ?= $(addprefix tests/,schemes sources jobs sweeps reports interop/test_gguf.py interop/test_onnx.py) \
	$(patsubst %,tests/ops/%.py,test_reference test_storage matmul/test_linear) \
	$(patsubst %,tests/models/%.py,loading/test_pretrained inference/test_fused_layers export/test_gguf export/test_native)
LOWEST_VENV ?= build/lowest-venv

.PHONY: report lab test test-targets test-lowest test-hub lint bench

report: $(READY)
	$(BIN)/workbench sweep $(SOURCE) --out report.html

lab: $(READY)
	$(BIN)/workbench lab

test: $(READY)
	$(PYTEST)

# The kernels' tests again, compiled for older x86-64 processors.
test-targets: $(READY)
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+f16c $(PYTEST) $(KERNEL_TESTS)
	NUMBA_CPU_NAME=x86-64 NUMBA_CPU_FEATURES= $(PYTEST) $(KERNEL_TESTS)

# The core tests at the lower bounds in pyproject.toml. On Linux, that torch is a download of 3 GB.
# uv compiles no bytecode, so Python must be allowed to cache it.
# With these versions, a compiled decode step with a static cache is correct but not fused.
test-lowest: $(READY)
	$(BIN)/uv venv --clear --python $(BIN)/python $(LOWEST_VENV)
	$(BIN)/uv pip install --python $(LOWEST_VENV) --resolution lowest-direct -e ".[dask,models,onnx]"
	$(BIN)/uv pip install --python $(LOWEST_VENV) accelerate pypdf pytest pytest-xdist
	PYTHONDONTWRITEBYTECODE= $(call run_pytest,$(LOWEST_VENV)) $(CORE_TESTS) -k "not compiled_step"

test-hub: $(READY)
	$(BIN)/pytest -m hub $(ONLY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(READY)-bench
	$(BIN)/python -m tests.benchmarks $(ONLY)
	$(if $(ONLY),,for each in command wide inspector serving; do $(BIN)/python -m tests.benchmarks.$$each || exit; done)

# ggml is only a fair peer when compiled for this processor, which takes a few minutes.
$(READY)-bench: $(READY)
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF" \
		$(BIN)/pip install -c constraints.txt --no-binary llama-cpp-python -e ".[bench]"
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@
