"""Real processes, stopped in the ways that real jobs are."""

import contextlib
import shutil
import signal
import subprocess

import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.runs.checkpoints import saved_steps
from relpos_jax.runs.metrics_log import read_metrics
from tests.jobs import cluster_flags, finish, flags, losses, python, read_csv, wait_until

pytestmark = pytest.mark.jobs

NOISY = {"model.dropout": 0.1, "model.attention_dropout": 0.1, "train.segments_per_step": 2, "train.schedule_steps": 99}
ENDLESS = {"train.steps": 10**6, "train.checkpoint_every": 5, "train.validate_every": 0}


def train(workdir, corpus, changes, *more, **options):
    return python("-m", "relpos_jax", "train", "--workdir", workdir, *flags(corpus, NOISY | changes), *more, **options)


def flip_a_bit(checkpoint):
    path = max(
        (path for path in (checkpoint / "weights").rglob("d/*") if path.is_file()), key=lambda p: p.stat().st_size
    )
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_kill_sigterm_and_a_flipped_bit_leave_the_losses_bit_for_bit(tmp_path, corpus, relpos):
    hit, calm = tmp_path / "hit", tmp_path / "calm"
    with train(hit, corpus, ENDLESS) as job:
        wait_until(lambda: len(saved_steps(hit / "checkpoints")) >= 2, job)
        assert "Another job is already running" in relpos("train", "--workdir", hit, status=2).err
        job.kill()
    killed_at = len(losses(hit))
    with train(hit, corpus, ENDLESS) as job:
        wait_until(lambda: len(losses(hit)) > killed_at + 2, job)
        job.terminate()
        message = finish(job, 128 + signal.SIGTERM)
    newest = saved_steps(hit / "checkpoints")[0]
    assert f"saved at step {newest}" in message and newest == len(losses(hit))
    flip_a_bit(hit / "checkpoints" / str(newest))
    to_the_end = ENDLESS | {"train.steps": newest + 7}
    with train(hit, corpus, to_the_end) as job:
        assert f"Checkpoint {newest} is damaged" in finish(job)
    assert (hit / "damaged" / f"{newest}-1").is_dir()
    with train(calm, corpus, to_the_end | {"train.checkpoint_every": 1000}) as job:
        finish(job)
    assert losses(hit) == losses(calm) and len(losses(hit)) == newest + 7


def test_a_full_disk_stops_the_run_and_leaves_its_checkpoints_whole(tmp_path, corpus):
    (disk := tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=600k tmpfs "{disk}"'
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "sh", "-c", mount], check=False).returncode:
        pytest.skip("A small disk needs a mount namespace.")
    script = f'{mount} && timeout 250 "$@"; status=$?; cp -r "{disk}/run" "{tmp_path}"; exit $status'
    launcher = ["unshare", "-rm", "sh", "-c", script, "sh"]
    with train(disk / "run", corpus, ENDLESS | {"train.keep_checkpoints": 1000}, launcher=launcher) as job:
        message = finish(job, 2)
    assert "no space left" in message.lower() and "Traceback" not in message
    assert rp.load_run(tmp_path / "run").step == saved_steps(tmp_path / "run" / "checkpoints")[0]


def on_two_hosts(arguments, moment=None, devices=1):
    """The second host gets SIGTERM at one of the moments of `preempted`. Returns what each printed."""
    program = ["-m", "tests.training.preempted", moment] if moment else ["-m", "relpos_jax"]
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(python(*program, *arguments, *own, devices=devices)) for own in cluster_flags()]
        return [finish(job, 128 + signal.SIGTERM if moment else 0) for job in jobs]


@pytest.mark.parametrize("axis", ["data", "fsdp", "context", "tensor"])
def test_two_hosts_match_one_device_save_together_and_restore_on_one(tmp_path, corpus, relpos, axis):
    hosts, alone = tmp_path / "hosts", tmp_path / "alone"
    changes = ENDLESS | {f"mesh.{axis}": 4, "train.checkpoint_every": 10**6, "train.learning_rate": 1e-3}
    messages = on_two_hosts(["train", "--workdir", hosts, *flags(corpus, NOISY | changes)], "at_step_8", devices=2)
    (step,) = saved_steps(hosts / "checkpoints")
    assert step >= 8 and all(f"saved at step {step}" in message for message in messages)
    on_one = NOISY | changes | {f"mesh.{axis}": 1, "train.steps": step + 3}
    for workdir in (hosts, alone):
        relpos("train", "--workdir", workdir, *flags(corpus, on_one))
    np.testing.assert_allclose(losses(hosts), losses(alone), rtol=0, atol=1e-5)


def test_two_hosts_stop_in_start_up_in_validation_and_in_evaluation_and_lose_nothing(tmp_path, corpus):
    hit, calm = tmp_path / "hit", tmp_path / "calm"
    settings = flags(corpus, {"mesh.data": 2, "train.steps": 8, "train.validate_every": 4})
    for moment, step in [("before_joining", 1), ("in_start_up", 2), ("in_scoring", 4), ("in_scoring", 4)]:
        messages = on_two_hosts(["train", "--workdir", hit, *settings], moment)
        assert saved_steps(hit / "checkpoints")[0] == step
        assert all(f"saved at step {step}." in message for message in messages)
    for workdir in (hit, calm):
        on_two_hosts(["train", "--workdir", workdir, *settings])
    found, expected = (
        [(row["loss"], row.get("validation_loss")) for row in read_metrics(each / "metrics.jsonl")]
        for each in (hit, calm)
    )
    assert found == expected and found[3][1] is not None

    on_two_hosts(["eval", "--workdir", hit, "--set=eval.lengths=[8,16]"], "in_scoring")
    assert not (hit / "results.csv").exists()


def test_two_hosts_save_and_stop_at_once_after_a_signal_at_any_point_of_a_save(tmp_path, corpus):
    settings, step = flags(corpus, ENDLESS | {"mesh.data": 2, "train.steps": 60}), 0
    for moment in ("in_reading_back", "before_a_save", "within_a_save", "after_a_save", "while_one_is_written"):
        next_save = step // 5 * 5 + 5
        messages = on_two_hosts(["train", "--workdir", tmp_path, *settings], moment)
        step = saved_steps(tmp_path / "checkpoints")[0]
        assert next_save <= step <= next_save + 2 and all(f"saved at step {step}." in each for each in messages)
        assert len(losses(tmp_path)) == step


def test_two_hosts_stop_between_a_studys_runs(tmp_path, corpus):
    settings = flags(corpus, {"mesh.data": 2, "model.scheme": None, "study.schemes": "[t5,alibi]"})
    on_two_hosts(["study", "--workdir", tmp_path, *settings], "after_a_run")
    (run,) = (tmp_path / "runs").iterdir()
    assert saved_steps(run / "checkpoints")[0] == 6
    on_two_hosts(["study", "--workdir", tmp_path, *settings])
    assert {row["variant"] for row in read_csv(tmp_path / "results.csv")} == {"t5", "alibi"}


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_kill_leaves_shards_a_mixture_and_muon_bit_for_bit(tmp_path, hosts):
    rng = np.random.default_rng(0)
    for name in ("a/train_0", "a/train_1", "a/val", "b/train", "b/val"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        rng.integers(0, 30, 400, "<u2").tofile(tmp_path / f"{name}.bin")
    mixture = f'{{"{tmp_path}/a" = 5, "{tmp_path}/b/*.bin" = 3}}'
    given = NOISY | ENDLESS | {"data.source": None, "data.mixture": mixture, "data.eos": [0]}
    given |= {"train.optimizer": "muon", "train.validate_every": 4, "mesh.fsdp": hosts}

    def start(stack, name, steps):
        arguments = ["train", "--workdir", tmp_path / name, *flags(None, given | {"train.steps": steps})]
        each_hosts = cluster_flags() if hosts > 1 else [[]]
        return [stack.enter_context(python("-m", "relpos_jax", *arguments, *own)) for own in each_hosts]

    with contextlib.ExitStack() as stack:  # Leaving it kills them.
        first, *_ = start(stack, "hit", 10**6)
        wait_until(lambda: len(saved_steps(tmp_path / "hit/checkpoints")) >= 2, first)
    steps = len(losses(tmp_path / "hit")) + 9
    for name in ("hit", "calm"):
        with contextlib.ExitStack() as stack:
            for job in start(stack, name, steps):
                finish(job)
    assert losses(tmp_path / "hit") == losses(tmp_path / "calm") and len(losses(tmp_path / "hit")) == steps
