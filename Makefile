# Each target builds the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=
CONFIG ?= configs/enwik8_tpu.toml
TOPOLOGY ?= v5e:4x4

.PHONY: study test test-kernels lint compile compile-tpu compile-gpu compile-step peers

study: $(VENV)/has-base
	$(VENV)/bin/relpos study $(ARGS)

test: $(VENV)/has-dev
	$(VENV)/bin/pytest -n auto --dist worksteal -m "not kernels" $(ARGS)

# The TPU and GPU kernels, interpreted on the CPU. Triton has wheels only for Linux.
test-kernels: $(VENV)/has-dev $(VENV)/has-gpu
	$(VENV)/bin/pytest -n auto --dist worksteal -m kernels $(ARGS)

lint: $(VENV)/has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

peers: $(VENV)/has-peers
	$(VENV)/bin/python experiments/peers/run.py $(ARGS)

# These need Linux and no device.
compile: compile-tpu compile-step compile-gpu

compile-tpu: $(VENV)-tpu/ready
	tools/offline.sh $(VENV)-tpu/bin/python tools/compile_tpu.py kernels

compile-step: $(VENV)-tpu/ready
	tools/offline.sh $(VENV)-tpu/bin/python tools/compile_tpu.py step --config $(CONFIG) --topology $(TOPOLOGY) $(ARGS)

compile-gpu: $(VENV)-gpu/ready
	tools/offline.sh $(VENV)-gpu/bin/python tools/compile_gpu.py

$(VENV)/has-base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/has-%: $(VENV)/has-base
	$(VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@

# libtpu gets a venv of its own: wherever it is installed, JAX loads it, and it queries a cloud metadata address.
$(VENV)-tpu/ready: NEEDS = . "jax[tpu]"
$(VENV)-gpu/ready: NEEDS = ".[gpu]" "jax[cuda13-local]"
$(VENV)-tpu/ready $(VENV)-gpu/ready: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable $(NEEDS)
	touch $@
