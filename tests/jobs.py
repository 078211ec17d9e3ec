"""Tiny training runs, in this process or in real ones."""

import contextlib
import csv
import os
import socket
import subprocess
import sys
import time

import jax
import numpy as np

from relpos_jax.runs.metrics_log import read_metrics
from tests.helpers import ROOT

# Most tests compile a tiny program and run it once, so optimising it costs more than it saves.
QUICK_COMPILER = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "XLA_FLAGS": "--xla_cpu_parallel_codegen_split_count=1"}
if jax.__version_info__ < (0, 11):  # XLA's older code generator is twice as quick, for as long as it is there.
    QUICK_COMPILER["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
QUICK_COMPILER["XLA_FLAGS"] += " --xla_gpu_autotune_level=0"

# Seconds after which a wait is taken for a hang. No test passes or fails by how soon something comes.
PATIENCE = 300

# One shape for most runs, so that they share their compiled programs.
TINY = {
    "model.scheme": "t5",
    "model.num_layers": 1,
    "model.d_model": 8,
    "model.num_heads": 4,
    "model.memory_length": 8,
    "train.batch_size": 4,
    "train.segment_length": 8,
    "train.steps": 6,
    "train.log_every": 1,
    "train.checkpoint_every": 2,
    "eval.lengths": [16],
    "eval.protocols": ["chunked"],
    "mesh.data": 1,
}


def write_corpus(path, seed=0):
    words = np.random.default_rng(seed).choice(["to", "be", "or", "not", "café", "that\n"], 1500)
    path.write_text(" ".join(words), encoding="utf-8")
    return path


def flags(corpus, changes=None):
    """TINY as --set flags. A change to None removes a setting."""
    settings = TINY | {"data.source": corpus} | (changes or {})
    return [f"--set={key}={value}" for key, value in settings.items() if value is not None]


def losses(workdir):
    return [(row["step"], row["loss"]) for row in read_metrics(workdir / "metrics.jsonl")]


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def python(*arguments, devices=1, launcher=()):
    """A real process on the CPU, which does not outlive the block."""
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [*launcher, sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | env, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def cluster_flags():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [[f"--coordinator={address}", "--num-processes=2", f"--process-id={i}"] for i in range(2)]


def finish(process, status=0):
    _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, errors
    return errors


def wait_until(condition, process=None):
    """Waits for something that must come, unless `process` ends first."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process is None or process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)
