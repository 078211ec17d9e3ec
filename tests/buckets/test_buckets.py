"""Jobs in a bucket, through the real gcsfs, TensorStore and Orbax.

Given a gs:// path, those look for credentials and can query a cloud metadata address. So no test here runs
outside an empty network namespace, and each job gets nothing from the environment but the settings below.
"""

import contextlib
import csv
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading

import pytest

from tests.buckets import mock
from tests.helpers import ROOT
from tests.jobs import QUICK_COMPILER, cluster_flags, finish, flags, losses, python, read_csv, wait_until

pytestmark = [
    pytest.mark.buckets,
    pytest.mark.skipif([name for _, name in socket.if_nameindex()] != ["lo"], reason="Run `make test-buckets`."),
]

RUN = f"gs://{mock.NAME}/run"
LONGER = {"model.dropout": 0.1, "train.steps": 14, "train.keep_checkpoints": 2}


@pytest.fixture
def bucket():
    with mock.Bucket() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def job(bucket, tmp_path):
    kept = {key: os.environ[key] for key in os.environ if key.startswith(("JAX_PERSISTENT", "JAX_COMP", "RELPOS_"))}
    env = kept | QUICK_COMPILER | {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
    env |= {
        "JAX_PLATFORMS": "cpu",
        "LEASE_SECONDS": "1",
        "JAX_NUM_CPU_DEVICES": "1",
        "STORAGE_EMULATOR_HOST": bucket.url,
        "FSSPEC_GS_TOKEN": "anon",
        "GCSFS_NO_TELEMETRY": "1",
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "TENSORSTORE_GCS_HTTP_URL": bucket.url,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "x",
    }
    with contextlib.ExitStack() as stack:

        def start(*arguments, without=()):
            command = [sys.executable, "-m", "tests.buckets.relpos", *map(str, arguments)]
            own = {key: value for key, value in env.items() if key not in without}
            process = subprocess.Popen(command, env=own, cwd=ROOT, stderr=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, corpus):
    workdir = tmp_path_factory.mktemp("undisturbed")
    with python("-m", "relpos_jax", "train", "--workdir", workdir, *flags(corpus, LONGER)) as process:
        finish(process)
    return losses(workdir)


def losses_in(bucket, name="run/metrics.jsonl"):
    return [(row["step"], row["loss"]) for row in map(json.loads, bucket.objects[name].splitlines())]


def kill_at(bucket, pattern, *processes):
    """Nothing is served from the first request that matches until the jobs are dead."""
    has_come = threading.Event()

    def before(action, name):
        if has_come.is_set() or re.search(pattern, f"{action} {name}"):
            has_come.set()
            for process in processes:
                process.kill()
            return 503

    bucket.before = before
    for process in processes:
        finish(process, -signal.SIGKILL)
    with bucket.lock:
        bucket.before = lambda *_: None


def refuse(bucket, pattern, status=403):
    bucket.before = lambda action, name: status if re.search(pattern, f"{action} {name}") else None


def test_kills_at_every_stage_of_a_save_leave_the_losses_as_they_were(bucket, job, corpus, undisturbed):
    for moment in [
        "write run/checkpoints/2/weights/.*/d/",  # The arrays of the first save of all.
        "write run/checkpoints/4/commit_success",  # Everything but the mark.
        "delete run/checkpoints/4/",  # The clearing of that.
        "write run/checkpoints/6/training/manifest.ocdbt",
        "write run/checkpoints/8/manifest/",
        "delete run/checkpoints/6/",  # An old step makes way.
    ]:
        kill_at(bucket, moment, job("train", "--workdir", RUN, *flags(corpus, LONGER)))
    assert "warning" not in finish(job("train", "--workdir", RUN))
    assert losses_in(bucket) == undisturbed
    assert {name.split("/")[2] for name in bucket.objects if "/checkpoints/" in name} == {"12", "14"}


def test_a_refusal_stops_the_command_and_moves_nothing(bucket, job, corpus, undisturbed):
    finish(job("train", "--workdir", RUN, *flags(corpus, LONGER | {"train.steps": 6, "train.schedule_steps": 14})))
    before = dict(bucket.objects)
    for command, pattern, status in [
        ("eval", "run/checkpoints/6", 403),
        ("eval", "read run/checkpoints/6/weights/.*d/", 403),
        ("eval", "read run/checkpoints/6/manifest/", 401),
        ("train", "read run/checkpoints/6/", 403),
        ("train", "list run/checkpoints", 403),
    ]:
        refuse(bucket, pattern, status)
        more = ["--set=train.steps=14"] * (command == "train")
        message = finish(job(command, "--workdir", RUN, *more), 2)
        assert "Traceback" not in message and "damaged" not in message and bucket.objects == before, pattern

    refuse(bucket, "write run/checkpoints/10/")
    assert "Could not save" in finish(job("train", "--workdir", RUN, "--set=train.steps=14"), 2)
    refuse(bucket, "nothing")
    finish(job("train", "--workdir", RUN))
    assert losses_in(bucket) == undisturbed


def test_a_damaged_checkpoint_is_moved_aside_even_if_the_move_is_cut_short(bucket, job, corpus, undisturbed):
    finish(job("train", "--workdir", RUN, *flags(corpus, LONGER)))
    for name in [name for name in bucket.objects if re.match("run/checkpoints/14/weights/.*d/", name)]:
        bucket.objects[name] = bytes(len(bucket.objects[name]))
    kill_at(bucket, "write run/damaged/14-1/manifest", job("train", "--workdir", RUN))
    finish(job("train", "--workdir", RUN))
    assert losses_in(bucket) == undisturbed and "run/checkpoints/14/commit_success.txt" in bucket.objects
    assert "warning" not in finish(job("eval", "--workdir", RUN))


def test_a_study_on_two_hosts_outlives_a_kill_and_a_change_of_settings(bucket, job, corpus, tmp_path):
    study = flags(corpus, {"model.scheme": None, "mesh.data": 2, "study.schemes": "[t5,alibi]"})

    def on_two_hosts(workdir, **options):
        return [job("study", "--workdir", workdir, *study, *own, **options) for own in cluster_flags()]

    for process in on_two_hosts(tmp_path / "calm"):
        finish(process)
    its_own_cache = {"without": ["JAX_COMPILATION_CACHE_DIR"]}
    kill_at(bucket, "write run/runs/alibi.*/checkpoints/4/commit", *on_two_hosts(RUN, **its_own_cache))
    assert any(name.startswith("run/compiled/") for name in bucket.objects)

    (config,) = (name for name in bucket.objects if re.fullmatch("run/runs/t5.*/config.json", name))
    bucket.objects[config] = bucket.objects[config].replace(b'"beta1": 0.9', b'"beta1": 0.8')
    messages = [finish(process) for process in on_two_hosts(RUN, **its_own_cache)]
    assert "trains again" in messages[0] and any(name.startswith("run/outdated/t5") for name in bucket.objects)

    for run in (tmp_path / "calm" / "runs").iterdir():
        assert losses_in(bucket, f"run/runs/{run.name}/metrics.jsonl") == losses(run)
    found = list(csv.DictReader(io.StringIO(bucket.objects["run/results.csv"].decode())))
    assert found == read_csv(tmp_path / "calm" / "results.csv") and "run/report.html" in bucket.objects


def test_a_reader_sees_what_another_job_has_saved_since(job, corpus):
    finish(job("train", "--workdir", RUN, *flags(corpus)))
    script = f"""
import subprocess, relpos_jax as rp
assert rp.load_run("{RUN}").step == 6
subprocess.run([sys.executable, "-m", "tests.buckets.relpos", "train", "--workdir={RUN}", "--set=train.steps=7"])
assert rp.load_run("{RUN}").step == 7
"""
    finish(job("-c", script))


def test_a_second_job_in_a_folder_is_refused(bucket, job, corpus):
    first = job("train", "--workdir", RUN, *flags(corpus, {"train.steps": 10**6, "train.checkpoint_every": 10**6}))
    wait_until(lambda: "run/config.json" in bucket.objects, first)
    assert "Another job is already running" in finish(job("train", "--workdir", RUN, without=["LEASE_SECONDS"]), 2)
    assert first.poll() is None


def test_shards_are_written_to_a_bucket_and_read_where_they_lie(bucket, job, corpus, undisturbed, tmp_path):
    shards = f"gs://{mock.NAME}/shards"
    finish(job("tokenize", f"--set=data.source={corpus}", "--shard-tokens=999", "--output", shards))
    finish(job("train", "--workdir", tmp_path / "run", *flags(f"{shards}/*.bin", LONGER)))
    assert losses(tmp_path / "run") == undisturbed
    bucket.objects["shards/train_000001.bin"] = bucket.objects["shards/train_000001.bin"][:-2]
    assert f"{shards}/train_000001.bin is cut short" in finish(job("eval", "--workdir", tmp_path / "run"), 2)
