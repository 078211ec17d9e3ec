"""A run stores what its user set, so that all else can follow a later change."""

import json
import shutil

import pytest

import relpos_jax as rp
from relpos_jax.config import parse
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.subjects import subject_of
from relpos_jax.study.plan import make_plan
from tests.data.files import write
from tests.helpers import unpack
from tests.programs import keep_programs  # noqa: F401


class Resolved(Exception):
    pass


@pytest.fixture
def next_config(monkeypatch):
    """Returns the config with which `rp.train` would go on in a folder."""

    def stop(config, *_):
        raise Resolved(config)

    def resolved(folder, settings=None):
        with monkeypatch.context() as patch, pytest.raises(Resolved) as stopped:
            patch.setattr("relpos_jax.evaluation.run.check_before_training", stop)
            rp.train(folder, settings)
        return stopped.value.args[0]

    return resolved


def not_begun(folder, settings):
    """Writes the folder of a run that was killed before its first checkpoint."""
    (run,) = make_plan(parse.read(settings)).all_runs
    RunFolder(folder).write(*subject_of(run.config).fitted_to(run.dataset), 0, "cpu")
    return folder


def test_config_json_holds_all_that_was_set_and_no_default(tmp_path, settings):
    rp.train(tmp_path, settings | {"train.steps": 1})
    rp.train(tmp_path, {"train.steps": 2, "train.beta1": 0.9})
    stored = json.loads((tmp_path / "config.json").read_text())
    assert stored["format_version"] == 3
    assert stored["given"] == parse.read(settings | {"train.steps": 2, "train.beta1": 0.9})

    del stored["given"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    with pytest.raises(rp.RelposError, match="is damaged: it has no given"):
        rp.load_run(tmp_path)


@pytest.mark.parametrize("is_set", [False, True])
def test_a_default_follows_a_change_and_the_same_value_stays_if_it_was_set(tmp_path, settings, next_config, is_set):
    same = {"train.schedule_steps": 6, "model.scheme.amplitude": 1.0, "data.task_length": 16} if is_set else {}
    settings |= {"model.scheme": "sinusoidal", "model.memory_length": 0} | same
    before = next_config(not_begun(tmp_path, settings))
    assert (before.train.schedule_steps, before.model.scheme.amplitude, before.data.task_length) == (6, 1, 16)

    changes = {
        "train.steps": 9,
        "model.scale_embeddings": False,
        "data.source": "task:lag",
        "train.segment_length": 256,
    }
    after = next_config(tmp_path, changes)
    found = after.train.schedule_steps, after.model.scheme.amplitude, after.data.task_length
    assert found == ((6, 1, 16) if is_set else (9, pytest.approx(8**-0.5), 32))


def test_a_run_that_starts_again_elsewhere_reads_the_same_files_with_its_studys_seed(
    tmp_path, settings, next_config, monkeypatch
):
    monkeypatch.chdir(settings["data.source"].parent)
    not_begun(tmp_path, settings | {"data.source": settings["data.source"].name, "study.seeds": [7]})
    monkeypatch.chdir(tmp_path)
    config = next_config(tmp_path)
    assert (config.data.source, config.train.seed) == (str(settings["data.source"]), 7)


@pytest.mark.parametrize(("given", "expected"), [({}, "test"), ({"eval.split": "validation"}, "validation")])
def test_a_split_follows_the_source_unless_it_was_set(tmp_path, settings, next_config, given, expected):
    no_test = write(tmp_path / "shards", {"train.bin": b"a\0b\0" * 99, "val.bin": b"c\0d\0" * 99})
    folder = not_begun(tmp_path / "run", settings | {"data.source": no_test} | given)
    assert RunFolder(folder).read_config().eval.split == "validation"
    (folder / "checkpoints/1").mkdir(parents=True)
    assert next_config(folder, {"eval.source": "task:copy"}).eval.split == expected


def test_a_run_of_format_2_with_no_checkpoint_keeps_its_settings(tmp_path, next_config, monkeypatch):
    monkeypatch.chdir(unpack("3-data", tmp_path))
    before = RunFolder("runs/text").read_config().with_absolute_source()
    shutil.rmtree("runs/text/checkpoints")
    after = next_config("runs/text", {"train.steps": 9})
    assert before.train.schedule_steps != before.train.steps
    expected = before.replaced(train={"steps": 9})
    assert after.to_settings() == expected.to_settings()

    stored = json.loads((path := tmp_path / "runs/text/config.json").read_text())
    stored["train"]["schedule_steps"] = stored["train"]["steps"]
    path.write_text(json.dumps(stored))
    assert next_config("runs/text", {"train.steps": 9}).train.schedule_steps == 9
