"""Runs side by side: each gets the numbers that it would alone, and all stop together."""

import functools
import signal
import threading

import jax
import pytest

from relpos_jax import RelposError
from relpos_jax.config import parse
from relpos_jax.distributed import Interrupted, MeshConfig, Stop, Terminated, make_mesh, one_device, stop_on_signals
from relpos_jax.runs.checkpoints import saved_steps
from relpos_jax.study import runner
from relpos_jax.study.plan import make_plan
from relpos_jax.study.workers import side_by_side
from relpos_jax.training.monitor import Monitor
from tests.jobs import PATIENCE, flags, losses, read_csv, wait_until
from tests.programs import keep_programs  # noqa: F401


@pytest.mark.parametrize(("assignments", "count"), [([], 4), (["mesh.data=2"], 1), (["train.profile_steps=[1, 2]"], 1)])
def test_runs_share_out_the_cores_unless_they_need_them_all(corpus, assignments, count):
    assert len(make_plan(parse.read(None, [f"data.source={corpus}", *assignments])).devices) == count


def test_jobs_at_the_same_time_get_different_devices():
    together = threading.Barrier(4, timeout=PATIENCE)

    def job(_):
        together.wait()
        return make_mesh(MeshConfig(data=1), 4, 4).devices.item()

    assert set(side_by_side(job, job, [range(4)], jax.devices(), Stop())) == set(jax.devices())


def test_a_group_stays_on_one_device_until_another_has_no_work():
    together = threading.Barrier(2, timeout=PATIENCE)

    def job(item):
        together.wait()
        return item, one_device()

    groups = [["a0", "a1"], ["b0", "b1"], ["c0", "c1"]]
    found = dict(side_by_side(job, job, groups, jax.devices()[:2], Stop()))
    assert list(found) == ["a0", "a1", "b0", "b1", "c0", "c1"]
    assert found["a0"] == found["a1"] != found["b0"] == found["b1"] and found["c0"] != found["c1"]


def test_a_group_is_followed_up_on_the_device_that_it_began_on():
    """The first group's device is the last to ask for more."""
    together, taken = threading.Barrier(2, timeout=PATIENCE), threading.Event()
    began_on = {}

    def first(item):
        began_on[item] = one_device()
        together.wait()
        assert item == "b" or taken.wait(PATIENCE)

    def then(item):
        taken.set()
        together.wait()
        return one_device()

    assert side_by_side(first, then, [["a"], ["b"]], jax.devices()[:2], Stop()) == [began_on["a"], began_on["b"]]


def fail(stop):
    raise RelposError("The cause.")


def send(number, stop):
    """The system may give a process's signal to any thread. A worker is the one that wakes nobody."""
    signal.pthread_kill(threading.get_ident(), number)
    wait_until(lambda: stop.is_requested())


def press_ctrl_c_twice(stop):
    send(signal.SIGINT, stop)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize(
    ("event", "error"),
    [
        (fail, RelposError),
        (functools.partial(send, signal.SIGTERM), Terminated),
        (functools.partial(send, signal.SIGINT), Interrupted),
        (press_ctrl_c_twice, KeyboardInterrupt),
    ],
)
def test_a_failure_or_a_signal_stops_every_job_and_starts_no_more(event, error):
    started, handlers = [], signal.getsignal(signal.SIGINT)

    def job(number):
        started.append(number)
        if number == 1:
            event(stop)
        wait_until(lambda: stop.is_requested())
        stop.check()

    with pytest.raises(error) as raised, stop_on_signals() as stop:
        side_by_side(job, job, [range(5)], jax.devices()[:2], stop)
    assert raised.type is error and set(started) <= {0, 1}
    assert signal.getsignal(signal.SIGINT) is handlers


@pytest.mark.jobs
def test_sigterm_saves_every_run_and_each_resumes_to_its_numbers_alone(tmp_path, corpus, relpos, monkeypatch):
    hit, calm = tmp_path / "hit", tmp_path / "calm"
    study = ["study", *flags(corpus, {"mesh.data": None})]
    stops, train_run, watch = [], runner.train_run, Monitor.watch
    both_at_step_3 = threading.Barrier(2, lambda: send(signal.SIGTERM, stops[0]), PATIENCE)

    def watch_and_wait(monitor, step, *measured):
        watch(monitor, step, *measured)
        if step == 3:
            both_at_step_3.wait()

    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda **_: jax.devices()[:2])
        patch.setattr(runner, "train_run", lambda *arguments: stops.append(arguments[4]) or train_run(*arguments))
        patch.setattr(Monitor, "watch", watch_and_wait)
        printed = relpos(*study, "--workdir", hit, "--set=study.seeds=[0, 1, 2]", status=128 + signal.SIGTERM)
    assert "Run again to resume" in printed.err
    first, second = sorted(hit.glob("runs/*"))
    assert all(saved_steps(run / "checkpoints")[0] == len(losses(run)) == 3 for run in (first, second))

    relpos(*study, "--workdir", hit, "--set=study.seeds=[0, 2, 1]", "--shard=0/2")  # A shard draws no report.
    relpos(*study, "--workdir", calm, "--set=study.seeds=[1]", "--shard=0/2")
    assert losses(second) == losses(calm / "runs" / second.name)
    assert read_csv(second / "results.csv") == read_csv(calm / "runs" / second.name / "results.csv")
