"""Runs side by side: each gets the numbers that it would alone, and all stop together."""

import signal
import threading

import jax
import pytest

from relpos_jax import RelposError
from relpos_jax.mesh import MeshConfig, make_mesh
from relpos_jax.study.plan import make_plan
from relpos_jax.study.workers import side_by_side
from relpos_jax.training import settings
from relpos_jax.training.checkpoints import saved_steps
from relpos_jax.training.signals import Stopped, stop_if_asked
from tests.runs import finish, flags, losses, python, read_csv, wait_for


@pytest.mark.parametrize(("assignments", "count"), [([], 4), (["mesh.data=2"], 1), (["train.profile_steps=[1, 2]"], 1)])
def test_runs_share_out_the_cores_unless_they_need_them_all(corpus, assignments, count):
    assert len(make_plan(settings.read(None, [f"data.source={corpus}", *assignments])).devices) == count


def test_jobs_at_the_same_time_get_different_devices():
    together, used = threading.Barrier(4, timeout=60), []

    def job(_):
        together.wait()
        used.extend(make_mesh(MeshConfig(data=1), 4, 4).devices.flat)

    side_by_side(job, range(4), jax.devices())
    assert set(used) == set(jax.devices())


def fail():
    raise RelposError("The cause.")


def press_ctrl_c(times):
    for _ in range(times):
        threading.Event().wait(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    threading.Event().wait(0.1)


@pytest.mark.parametrize(
    ("event", "error"),
    [(fail, RelposError), (lambda: press_ctrl_c(1), Stopped), (lambda: press_ctrl_c(2), KeyboardInterrupt)],
)
def test_a_failure_or_ctrl_c_stops_every_job_and_starts_no_more(event, error):
    started = []

    def job(number):
        started.append(number)
        event() if number == 1 else None
        for _ in range(6000):
            threading.Event().wait(0.01)
            stop_if_asked()
        started.append("never stopped")

    with pytest.raises(error):
        side_by_side(job, range(5), jax.devices()[:2])
    assert set(started) <= {0, 1}
    stop_if_asked()  # Nothing is left over for the next job.


def test_sigterm_saves_every_run_and_each_resumes_to_its_numbers_alone(tmp_path, corpus, relpos):
    hit, calm = tmp_path / "hit", tmp_path / "calm"
    changes = {"mesh.data": None, "model.scheme": "none", "train.steps": 30, "train.checkpoint_every": 30}
    study = ["study", *flags(corpus, changes | {"train.validate_every": 0})]
    with python("-m", "relpos_jax", *study, "--workdir", hit, "--set=study.seeds=[0, 1, 2]", devices=2) as job:
        wait_for(lambda: len(list(hit.glob("runs/*/checkpoints"))) == 2, job)
        job.terminate()
        assert "Run again to resume" in finish(job, 128 + signal.SIGTERM)
    first, second = sorted(hit.glob("runs/*"))
    assert all(saved_steps(run / "checkpoints")[0] == len(losses(run)) < 30 for run in (first, second))

    relpos(*study, "--workdir", hit, "--set=study.seeds=[0, 2, 1]", "--shard=0/2")  # A shard draws no report.
    relpos(*study, "--workdir", calm, "--set=study.seeds=[1]", "--shard=0/2")
    assert losses(second) == losses(calm / "runs" / second.name)
    assert read_csv(second / "results.csv") == read_csv(calm / "runs" / second.name / "results.csv")
