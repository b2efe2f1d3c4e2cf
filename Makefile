# Each command sets up what it needs in a .venv, with nothing but Python 3.11 or newer and pip.

PYTHON ?= python3
# XGBoost's build for GPUs would overwrite the one that the tests use.
VENV ?= $(if $(filter gpu-check,$(MAKECMDGOALS)),.venv-gpu,.venv)
BIN := $(VENV)/bin

# The CUDA extra that suits the driver, or nothing where nvidia-smi finds no GPU.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. '/^[0-9]/ { print ($$1 >= 580 ? "cu13" : "cu12"); exit }')
COMMA := ,

.PHONY: demo test lint gpu-check
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo$(if $(CUDA),$(COMMA)$(CUDA))
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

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
