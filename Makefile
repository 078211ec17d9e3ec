# Each target builds the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=
CASES ?= 300
CONFIG ?= configs/enwik8_tpu.toml
TOPOLOGY ?= v5e:4x4

PYTEST = $(VENV)/bin/pytest -n auto --dist worksteal
# Python compiles a module when it is first imported, and most never are.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = install --quiet --no-compile --editable

.PHONY: study test test-jobs test-kernels test-buckets test-peers check-device measure-gpu sweep lint compile compile-tpu compile-gpu compile-step peers

study: $(VENV)/has-base
	$(VENV)/bin/relpos study --config quick $(ARGS)

test: $(VENV)/has-dev
	$(PYTEST) -m "not (jobs or scale or exhaustive or kernels or peers or buckets)" $(ARGS)

# Long sequences, searches over shapes, whole studies, and real processes: killed, signalled, out of disk, on two hosts, and in a notebook's kernel.
test-jobs: $(VENV)/has-dev
	$(PYTEST) -m "jobs or scale or exhaustive" $(ARGS)

# The TPU and GPU kernels, interpreted on the CPU. Triton has wheels only for Linux.
test-kernels: $(VENV)/has-dev $(VENV)/has-gpu
	$(PYTEST) -m kernels $(ARGS)

# The real gcsfs and Orbax against a mock bucket. The tests skip where they cannot have an empty network namespace.
test-buckets: $(VENV)/has-dev $(VENV)/has-gcs
	tools/loopback_only.sh $(PYTEST) tests/buckets $(ARGS)

# With the Python at hand, which on a GPU or TPU machine already has its JAX. Nothing is installed or downloaded.
check-device:
	$(PYTHON) -m tools.check_device $(ARGS)

# Half an hour of checks and timings on a GPU, with the Python at hand. Another call goes on where this one stopped.
measure-gpu:
	$(PYTHON) -m tools.measure_gpu $(ARGS)

# Random shapes, masks and extreme values on the backends, and random edits to a study. CI runs the first few of each.
sweep: $(VENV)/has-dev
	SWEEP_CASES=$(CASES) SWEEP_STUDIES=6 $(PYTEST) tests/attention/test_sweep.py tests/study/test_reuse.py tests/study/test_edits.py $(ARGS)

# What needs PyTorch or the Hugging Face hub: baselines, and pretrained models against transformers.
test-peers: $(VENV)/has-dev $(VENV)/has-peers $(VENV)/transformers-4/ready
	TRANSFORMERS_4=$(abspath $(VENV)/transformers-4) $(VENV)/bin/pytest -m peers tests/bench tests/pretrained $(ARGS)

lint: $(VENV)/has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

peers: $(VENV)/has-peers
	$(VENV)/bin/python experiments/peers/run.py $(ARGS)

# These need Linux, Python 3.12 or later, and no device.
compile: compile-tpu compile-step compile-gpu

compile-tpu: $(VENV)-tpu/ready
	tools/offline.sh $(VENV)-tpu/bin/python tools/compile_tpu.py meshes
	tools/offline.sh $(VENV)-tpu/bin/python tools/compile_tpu.py kernels

STEP_VENV = $(VENV)-$(if $(filter v%,$(TOPOLOGY)),tpu,gpu)
compile-step: $(STEP_VENV)/ready
	tools/offline.sh $(STEP_VENV)/bin/python tools/compile_step.py --config $(CONFIG) --topology $(TOPOLOGY) $(ARGS)

compile-gpu: $(VENV)-gpu/ready $(VENV)-old-gpu/ready
	tools/offline.sh $(VENV)-old-gpu/bin/python tools/compile_gpu.py $(ARGS)
	tools/offline.sh $(VENV)-gpu/bin/python tools/compile_gpu.py $(ARGS)

$(VENV)/has-base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip $(INSTALL) .
	touch $@

$(VENV)/has-%: $(VENV)/has-base
	$(VENV)/bin/pip $(INSTALL) ".[$*]"
	touch $@

# Exports must also open in the older transformers, which shares the environment's PyTorch.
$(VENV)/transformers-4/ready: $(VENV)/has-base
	$(VENV)/bin/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) transformers==4.57.6 huggingface-hub==0.36.2 tokenizers==0.22.2
	touch $@

# libtpu gets a venv of its own: wherever it is installed, JAX loads it, and it queries a cloud metadata address.
# With no device to ask, jax 0.12.2 writes kernels in a newer format than its own libtpu reads.
$(VENV)-tpu/ready: NEEDS = . "jax[tpu]>=0.11.2,!=0.12.2"
$(VENV)-gpu/ready: NEEDS = ".[gpu]" "jax[cuda13-local]" "nvidia-cuda-nvcc==13.*" "nvidia-cuda-runtime==13.*"
$(VENV)-old-gpu/ready: NEEDS = . triton==3.6.0 "jax[cuda13-local]==0.11.2"
$(VENV)-tpu/ready $(VENV)-gpu/ready $(VENV)-old-gpu/ready: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) $(NEEDS)
	touch $@
