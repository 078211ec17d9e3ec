"""The short cuts for small runs save work, and change no number."""

import collections
import signal

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.config import parse
from relpos_jax.data.corpus import Corpus
from relpos_jax.runs.metrics_log import read_metrics
from relpos_jax.study import plan, runner
from relpos_jax.training import feeding, step
from relpos_jax.training.loop import Loop
from relpos_jax.training.monitor import Monitor
from tests.helpers import assert_close
from tests.jobs import read_csv

LONGER = {"train.steps": 45, "train.checkpoint_every": 40, "train.log_every": 20, "model.dropout": 0.1}


def spy_on_dispatches(monkeypatch, then=lambda step: None):
    ends, watch = [], Monitor.watch

    def note(monitor, step, *rest):
        watch(monitor, step, *rest)
        ends.append(step)
        then(step)

    monkeypatch.setattr(Monitor, "watch", note)
    return ends


def logged(folder):
    return {row["step"]: (row["loss"], row["learning_rate"]) for row in read_metrics(folder / "metrics.jsonl")}


def test_no_weight_depends_on_where_dispatches_end_or_on_a_signal_between_them(tmp_path, settings, monkeypatch):
    one_by_one = rp.train(tmp_path / "single", settings | LONGER | {"train.log_every": 1})
    ends = spy_on_dispatches(monkeypatch, lambda _: ends == [16, 20, 36] and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match="saved at step 36"):
        rp.train(tmp_path / "many", settings | LONGER)
    assert_close(rp.train(tmp_path / "many").variables, one_by_one.variables, 0)
    assert ends == [16, 20, 36, 40, 45]
    assert logged(tmp_path / "many") == {n: logged(tmp_path / "single")[n] for n in (20, 40, 45)}

    monkeypatch.setattr(step, "is_small", lambda *_: False)
    assert_close(rp.train(tmp_path / "large", settings | LONGER).variables, one_by_one.variables, 1e-5)
    assert ends[5:] == list(range(1, 46))


def test_a_step_that_diverges_within_a_dispatch_is_named(tmp_path, settings):
    def message(log_every):
        with pytest.raises(rp.RelposError, match="diverged") as error:
            changes = {"train.learning_rate": 1e30, "train.log_every": log_every}
            rp.train(tmp_path / str(log_every), settings | LONGER | changes)
        return str(error.value)

    assert message(20) == message(1) and "step 16" not in message(20)


@pytest.mark.parametrize("most_bytes", [2**30, 300])
def test_runs_share_only_batches_that_are_the_same_and_get_them_as_drawn(corpus, monkeypatch, most_bytes):
    assignments = [f"data.source={corpus}", "study.schemes=[alibi, t5]", "study.seeds=[0, 1]", "train.batch_size=2"]
    runs = plan.make_plan(parse.read(None, [*assignments, "train.segment_length=8", "eval.lengths=[8]"])).all_runs
    monkeypatch.setattr(feeding, "_MOST_BYTES_KEPT", most_bytes)
    drawn, draw = collections.Counter(), Corpus.training_batch
    monkeypatch.setattr(Corpus, "training_batch", lambda data, *x: drawn.update([x[:2]]) or draw(data, *x))
    shared = feeding.SharedBatches((run.config, run.dataset) for run in runs)
    for run in runs:
        for arguments in ((run.seed, n, np.arange(2), 2, 8) for n in range(10)):
            found, expected = shared.for_a_run(run.config, run.dataset)(*arguments), draw(run.dataset, *arguments)
            jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)
    assert len(drawn) == 20 and set(drawn.values()) == ({1} if most_bytes > 300 else {1, 2})


@pytest.mark.jobs
def test_on_an_accelerator_runs_compile_in_a_crowd_train_alone_and_keep_their_numbers(
    tmp_path, settings, monkeypatch, caplog
):
    study = {key: x for key, x in settings.items() if key != "model.scheme"} | {"train.validate_every": 3}
    study |= {"study.schemes": ["alibi", "rope"], "study.seeds": [0, 1]}
    rp.run_study(tmp_path / "plain", study)

    def alone_and_with_nothing_to_compile(loop, *arguments, run=Loop.run):
        assert not training
        training.append(None)
        with jax.log_compiles():
            state = run(loop, *arguments)
        training.pop()
        return state

    training, ahead, compile_ahead = [], [], runner.compile_ahead
    monkeypatch.setattr(jax, "local_devices", lambda **_: jax.devices()[:1])
    monkeypatch.setattr(plan, "_is_small_for_an_accelerator", lambda _: True)
    monkeypatch.setattr(plan, "usable_cores", lambda: 3)
    monkeypatch.setattr(runner, "compile_ahead", lambda *x: ahead.append(x[0].model.kind) or compile_ahead(*x))
    monkeypatch.setattr(Loop, "run", alone_and_with_nothing_to_compile)
    for _ in range(2):
        rp.run_study(tmp_path / "crowd", study)
    assert sorted(ahead) == ["alibi", "rope"] and "Compiling" not in caplog.text
    assert read_csv(tmp_path / "crowd/results.csv") == read_csv(tmp_path / "plain/results.csv")
