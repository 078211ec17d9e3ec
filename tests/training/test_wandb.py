"""Weights & Biases, offline or as a stand-in. No test here reaches a server."""

import threading
from unittest import mock

import pytest

import relpos_jax as rp
from relpos_jax.config.schema import RunConfig
from relpos_jax.errors import DivergedError
from relpos_jax.runs import trackers
from relpos_jax.runs.folder import RunFolder
from tests.jobs import finish, flags, losses, python
from tests.programs import keep_programs  # noqa: F401

pytestmark = pytest.mark.jobs


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    folders = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path / "home"))
    for name, value in (folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}).items():
        monkeypatch.setenv(name, value)


def test_a_resumed_job_logs_under_the_same_id(tmp_path, corpus):
    for steps in (2, 4):
        given = flags(corpus, {"train.wandb": "positions", "train.steps": steps})
        with python("-m", "relpos_jax", "train", "--workdir", tmp_path / "run", *given) as job:
            assert "Weights & Biases" not in finish(job)
    run_id = (tmp_path / "run/wandb_id.txt").read_text().strip()
    first, second = (path.read_bytes() for path in sorted(tmp_path.glob(f"run/wandb/offline-*/run-{run_id}.wandb")))
    logged = [[repr(loss).encode() in each for _, loss in losses(tmp_path / "run")] for each in (first, second)]
    assert logged == [[True, True, False, False], [False, False, True, True]]


def test_steps_that_a_rollback_repeats_are_logged_and_an_error_marks_the_run_as_failed(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setattr(wandb, "init", lambda **_: run)
    run, folder = mock.Mock(), RunFolder(tmp_path)
    config = RunConfig.from_settings({"train": {"wandb": "positions"}})
    with pytest.raises(DivergedError), trackers.open_metrics(folder, config, 0, "t5") as metrics:
        metrics.add({"step": 2, "loss": 0})
        raise DivergedError
    with trackers.open_metrics(folder, config, 1, "t5") as metrics:
        metrics.add({"step": 2, "loss": 1})
    run.define_metric.assert_called_with("*", step_metric="step")
    assert run.log.mock_calls == [mock.call({"step": 2, "loss": start}) for start in (0, 1)]
    assert run.finish.mock_calls == [mock.call(exit_code=1), mock.call(exit_code=0)]


@pytest.mark.parametrize("fault", ["refuses", "fails later", "hangs"])
def test_a_tracker_that_is_down_never_stops_training(tmp_path, settings, monkeypatch, warned, fault):
    import wandb

    def fail(*_, **__):
        if fault == "hangs":
            back_up.wait()
        raise ConnectionError("The server is down.")

    back_up, later = threading.Event(), mock.Mock(log=fail)
    monkeypatch.setattr(wandb, "init", (lambda **_: later) if fault == "fails later" else fail)
    monkeypatch.setattr(trackers, "SECONDS_TO_FINISH", 0 if fault == "hangs" else None)
    assert rp.train(tmp_path, settings | {"train.wandb": "team/positions"}).step == len(losses(tmp_path)) == 6
    assert warned().count("Weights & Biases") == 1
    back_up.set()
