# Each command sets up what it needs in a .venv, with nothing but Python 3.11 or newer and pip.
# Only the CUDA emulator needs more: g++ and a CUDA 13 toolkit, but no GPU.

PYTHON ?= python3
# XGBoost's build for GPUs would overwrite the one that the tests use.
VENV ?= $(if $(filter gpu-check,$(MAKECMDGOALS)),.venv-gpu,.venv)
BIN := $(VENV)/bin

EMULATOR := tests/softgpu
EMULATOR_VENV ?= .venv-emulator
EMULATOR_PYTHON := $(EMULATOR_VENV)/bin/python

# The CUDA extra that suits the driver, or nothing where nvidia-smi finds no GPU.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. '/^[0-9]/ { print ($$1 >= 580 ? "cu13" : "cu12"); exit }')
COMMA := ,

.PHONY: demo test test-gpu test-emulator emulator-tools lint gpu-check
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo$(if $(CUDA),$(COMMA)$(CUDA))
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# On the emulator no GPU test has a reason to skip, so a skip would hide a broken setup.
test-gpu: test-emulator $(EMULATOR_VENV)/.ready
	SOFTGPU_DEVICES=4 $(EMULATOR)/run $(EMULATOR_PYTHON) -m pytest --forbid-skips -m 'gpu and not hardware' $(ARGS)

# The self-test does without tests/conftest.py, which imports gpugbm.
test-emulator: $(EMULATOR_VENV)/.ready
	$(EMULATOR)/run $(EMULATOR_PYTHON) -m pytest --quiet --noconftest $(EMULATOR)/selftest.py

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# With INSTALL=no it changes nothing, and tries this source with the packages that $(PYTHON) has.
ifeq ($(INSTALL),no)
gpu-check:
	PYTHONPATH=kernels$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m gpu_check $(ARGS)
else
gpu-check: $(VENV)/.has-$(if $(CUDA),check-$(CUDA),dask)
	$(BIN)/python -m gpu_check $(ARGS)
endif

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

emulator-tools:
	@$(EMULATOR)/check-tools

$(EMULATOR_VENV)/bin/uv: | emulator-tools
	$(PYTHON) -m venv $(EMULATOR_VENV)
	$(EMULATOR_PYTHON) -m pip install --quiet uv

# Unlike pip, uv can leave dependencies out, and can take the oldest versions that gpugbm allows.
$(EMULATOR_VENV)/.ready: pyproject.toml $(wildcard $(EMULATOR)/*.txt) | $(EMULATOR_VENV)/bin/uv
	$(EMULATOR_VENV)/bin/uv pip install --quiet --compile-bytecode --python $(EMULATOR_PYTHON) \
		--resolution lowest-direct --editable '.[cu13,test]' \
		--requirements $(EMULATOR)/requirements.txt --excludes $(EMULATOR)/excludes.txt
	touch $@
