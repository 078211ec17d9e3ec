"""rp.train, rp.evaluate and rp.run_study, called as a program or a notebook calls them."""

import logging
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax import tables
from relpos_jax.config import parse
from relpos_jax.config.schema import RunConfig
from relpos_jax.training.monitor import Monitor
from tests.helpers import assert_close
from tests.jobs import TINY, finish, flags, losses, python
from tests.programs import keep_programs  # noqa: F401

LOGGERS = (None, "relpos_jax", "absl", "asyncio")


@pytest.fixture(scope="module")
def calm(tmp_path_factory, corpus):
    """A run that nothing disturbed. It trained outside the main thread, where no signal's handler may be set."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rp.train, folder := tmp_path_factory.mktemp("calm"), TINY | {"data.source": corpus}).result()
    return folder


def test_python_gives_the_numbers_of_the_commands(tmp_path, settings, corpus, relpos):
    run, rows = rp.train(tmp_path / "python", settings), rp.evaluate(tmp_path / "python")
    relpos("train", "--workdir", tmp_path / "command", *flags(corpus))
    relpos("eval", "--workdir", tmp_path / "command")
    assert_close(run.variables, rp.load_run(tmp_path / "command").variables, 0)
    assert rows == tables.read(tmp_path / "command" / "results.csv") == tables.read(tmp_path / "python" / "results.csv")
    assert repr(run) == "<Run: t5, 3,288 parameters, step 6>"


@pytest.mark.jobs
def test_a_study_returns_its_results_file_column_for_column_and_trains_as_a_single_run_does(tmp_path, settings, calm):
    variants = {"rate 0.01": {}, "wild": {"train.learning_rate": 1e38}}
    rows = rp.run_study(tmp_path, settings | {"study.variants": variants})
    assert [list(row) for row in rows] == [list(row) for row in tables.read(tmp_path / "results.csv")]
    assert tables.to_csv(rows, list(rows[0])).encode() == (tmp_path / "results.csv").read_bytes()
    assert [(row["variant"], row["value"] is None) for row in rows[::2]] == [("rate 0.01", False), ("wild", True)]
    assert rows[0]["value"] == pytest.approx(rp.evaluate(calm)[0]["value"])


def test_a_second_call_extends_a_run_and_its_own_settings_are_no_change(tmp_path, settings, monkeypatch):
    monkeypatch.chdir(settings["data.source"].parent)
    settings |= {"data.source": settings["data.source"].name}
    rp.train(tmp_path, settings)
    assert {row["changes"] for row in rp.evaluate(tmp_path, settings)} == {""}
    assert rp.train(tmp_path, {"train.steps": 8}).step == 8


def test_settings_may_be_dotted_nested_python_objects_or_a_file(tmp_path):
    (tmp_path / "a.toml").write_text(
        "[model.scheme]\nkind = 'shaw'\nleft = 2\n[data]\nsource = 'x.txt'\n"
        "[eval]\nlengths = [1, 2]\nmax_tokens = 'none'"
    )
    rest = {"data.source": Path("x.txt"), "eval.max_tokens": None}
    forms = [
        tmp_path / "a.toml",
        str(tmp_path / "a.toml"),
        rest | {"model.scheme.left": 2, "model.scheme": "shaw", "eval.lengths": (1, 2)},
        rest | {"model": {"scheme": "shaw", "scheme.left": np.int64(2)}, "eval": {"lengths": np.arange(1, 3)}},
        rest | {"model.scheme": rp.Shaw(left=2), "eval.lengths": range(1, 3)},
        rest | {"model": rp.ModelConfig(scheme=rp.Shaw(left=2)), "eval.lengths": [1, 2]},
    ]
    first, *others = (RunConfig.from_settings(parse.read(form)) for form in forms)
    assert others == [first] * 5 and first.model.scheme.left == 2


class Nameless(rp.Scheme):
    pass


@pytest.mark.parametrize("call", [rp.train, rp.run_study])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"train.step": 5}, "Did you mean 'train.steps'"),
        ({"train": 5}, "train must be a table"),
        ({"train": {1: 2}}, "A key in train must be text"),
        ({"model.scheme": Nameless()}, "Name Nameless with @register_scheme"),
        ({"model.scheme": rp.T5}, "must be a scheme"),
        (["train.steps=5"], "must be a mapping or the path"),
        ("nowhere.toml", "there is no file nowhere.toml"),
    ],
)
def test_a_mistake_raises_and_writes_nothing(tmp_path, call, given, message):
    with pytest.raises(rp.RelposError, match=message):
        call(tmp_path / "run", given)
    assert not (tmp_path / "run").exists()


def test_a_folder_that_cannot_be_made_raises_the_same_error(tmp_path, settings):
    (tmp_path / "file").touch()
    with pytest.raises(rp.RelposError, match="file"):
        rp.train(tmp_path / "file" / "run", settings)


def test_the_callers_logging_signals_and_jax_are_left_as_they_were(tmp_path, settings, monkeypatch):
    def setup():
        loggers = [(each.handlers[:], each.level, each.propagate) for each in map(logging.getLogger, LOGGERS)]
        return loggers, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), dict(jax.config.values)

    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])  # As before a program's own call of basicConfig.
        before = setup()
        rp.train(tmp_path, settings)
        rp.evaluate(tmp_path)
        assert setup() == before


@pytest.mark.jobs
def test_importing_the_lab_sets_up_no_logging():
    with python("-c", "import logging; from relpos_jax import train; assert not logging.root.handlers") as process:
        finish(process)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, rp.RelposError)])
def test_an_interrupt_saves_and_the_next_call_goes_on(tmp_path, settings, calm, monkeypatch, number, error):
    def watch_and_interrupt(monitor, step, *measured, watch=Monitor.watch):
        watch(monitor, step, *measured)
        if step == 3:
            signal.raise_signal(number)

    with monkeypatch.context() as patch, pytest.raises(error, match="saved at step 3"):
        patch.setattr(Monitor, "watch", watch_and_interrupt)
        rp.train(tmp_path / "hit", settings)
    assert rp.load_run(tmp_path / "hit").step == 3
    rp.train(tmp_path / "hit")
    assert losses(tmp_path / "hit") == losses(calm)
