"""What a cluster does to a job, faked. Nothing here joins another host or opens a bucket."""

import errno
import fcntl
import json
import os
import subprocess
import sys
import threading

import huggingface_hub.constants
import jax
import pytest

import relpos_jax as rp
from relpos_jax import distributed, locks
from relpos_jax.data import downloads
from tests.helpers import ROOT
from tests.jobs import finish, python
from tests.pretrained.folders import write_llama


@pytest.fixture
def join(monkeypatch):
    """Gives what `jax.distributed.initialize` would have been called with."""
    asked = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **named: asked.update(named))

    def call(*arguments, **environment):
        monkeypatch.setattr(os, "environ", environment)
        distributed.join(*arguments)
        return asked

    return call


@pytest.mark.parametrize(
    ("tasks", "visible", "on_the_node", "expected"),
    [
        ("1(x2)", "0,1,2,3", "4", []),
        ("1(x2)", "", "", []),
        ("4(x2)", "0,1,2,3", "4", [1]),
        ("4,2", "0,1,2,3", "4", [2, 3]),
        ("4(x2)", "1", "4", []),
        ("2(x2)", "2,3", "4", []),
    ],
)
def test_a_nodes_slurm_tasks_share_out_all_of_its_gpus(join, tasks, visible, on_the_node, expected):
    slurm = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": "1", "SLURM_LOCALID": "0" if tasks[0] == "1" else "1"}
    given = join(None, None, None, True, CUDA_VISIBLE_DEVICES=visible, SLURM_GPUS_ON_NODE=on_the_node, **slurm)
    assert given["local_device_ids"] == expected


@pytest.mark.jobs
def test_jax_takes_no_ids_to_mean_every_gpu_of_a_slurm_task():
    """Slurm is the first cluster that JAX finds, so it looks for no other. The job is one process on loopback."""
    script = """
import os, socket, jax
from relpos_jax import distributed
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{probe.getsockname()[1]}"
os.environ |= dict.fromkeys(("SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_STEP_TASKS_PER_NODE"), "1")
os.environ |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")
os.environ |= {"SLURM_STEP_NODELIST": "127.0.0.1", "TPU_SKIP_MDS_QUERY": "1"}
distributed.join(address, None, None, detect=True)
assert jax.process_count() == 1 and jax.config.values["jax_cuda_visible_devices"] == "all"
"""
    with python("-c", script) as process:
        finish(process)


@pytest.mark.parametrize(
    ("address", "bound"), [("127.0.0.1:99", "127.0.0.1:99"), ("node-0:99", None), ("10.0.0.2:9", None)]
)
def test_the_coordinator_binds_loopback_only_when_it_is_told_to(join, address, bound):
    given = join(address, 2, 0, False)
    assert (given["coordinator_bind_address"], given["cluster_detection_method"]) == (bound, "deactivate")


def test_xlas_own_caches_stay_out_of_a_bucket():
    script = """
import jax
from relpos_jax import runtime
jax.config.update("jax_compilation_cache_dir", "memory://compiled")
runtime.configure(use_every_core=False)
assert jax.config.values["jax_persistent_cache_enable_xla_caches"] == "none"
"""
    with python("-c", script) as process:
        finish(process)


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_flock(monkeypatch, request):
    def flock(*_):
        raise OSError(request.param, "No locks here.")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "SECONDS_BETWEEN_RENEWALS", 0.01)


def test_without_flock_a_killed_job_does_not_block_its_restart(tmp_path, settings, no_flock, monkeypatch):
    monkeypatch.setattr(locks, "SECONDS_TO_LAPSE", 0)
    (tmp_path / ".lock").touch()
    (tmp_path / ".lease-killed").write_text("held 7")
    assert rp.train(tmp_path, settings).step == 6 and not list(tmp_path.glob(".lease-*"))


def test_without_flock_a_live_job_still_keeps_others_out(tmp_path, no_flock):
    def wait_for_it():
        with locks.lock(tmp_path / ".lock"):
            order.append("second")

    order, waiting = [], threading.Thread(target=wait_for_it)
    with locks.lock(tmp_path / ".lock"):
        waiting.start()
        with pytest.raises(rp.RelposError, match="Taken"), locks.lock(tmp_path / ".lock", "Taken."):
            pass
        order.append("first")
    waiting.join()
    assert order == ["first", "second"]


def test_a_sharded_model_that_is_wholly_cached_loads_offline(tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--some--model"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    snapshot = write_llama(repository / "snapshots" / commit)
    (snapshot / "model.safetensors").rename(snapshot / "model-1.safetensors")
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"all": "model-1.safetensors"}}))
    (snapshot / "tokenizer.json").write_text("{}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert rp.load_pretrained("some/model").revision == commit


def test_a_named_corpus_that_is_cached_needs_no_pooch(tmp_path, monkeypatch):
    monkeypatch.setenv("RELPOS_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pooch", None)
    monkeypatch.setitem(downloads.DOWNLOADS, "text8", downloads.Download("", "md5", "900150983cd24fb0d6963f7d28e17f72"))
    (tmp_path / "downloads").mkdir()
    (tmp_path / "downloads/text8").write_text("abc")
    assert downloads.fetch("text8").read_text() == "abc"


@pytest.mark.parametrize(("status", "is_requeued"), [(0, False), (2, False), (143, True)])
def test_the_slurm_script_outlives_sigterm_and_requeues_only_a_job_that_saved(tmp_path, status, is_requeued):
    for name, body in {
        "srun": f'echo $SRUN_CPUS_PER_TASK "$@"; kill -TERM $PPID; exit {status}',
        "scontrol": 'echo "$@"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "32"}
    done = subprocess.run(
        ["bash", ROOT / "examples/slurm.sh", "--workdir", "a"], env=env, capture_output=True, text=True
    )
    expected = ["32 relpos train --detect-cluster --workdir a", *["requeue Incomplete 7"] * is_requeued]
    assert (done.returncode, done.stdout.splitlines()) == (status, expected)
