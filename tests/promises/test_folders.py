"""What users stored with a release opens in this one."""

import json
import shutil

import numpy as np
import pytest

import relpos_jax as rp
from tests.helpers import ROOT, assert_close
from tests.jobs import contents, losses, read_csv
from tests.promises import recorded

FORMATS = ROOT / "tests" / "formats"


def test_no_run_changes_its_name(corpus):
    # Studies on users' disks find their finished runs by these.
    names = {" ".join(study): recorded.run_names(study, corpus) for study in recorded.STUDIES}
    assert names == recorded.released("run_names")


def test_a_run_of_format_1_still_opens_and_continues(tmp_path, relpos):
    fixture = shutil.copytree(FORMATS / "1", tmp_path / "1")
    expected, run = json.loads((fixture / "expected.json").read_text()), rp.load_run(fixture / "run")
    assert_close(run.model.apply(run.variables, run.encode("to be")[None])[0][0, -1, :8], np.array(expected["logits"]))
    changes = ["--set", f"data.source={fixture / 'corpus.txt'}", "--set", "train.steps=4"]
    relpos("train", "--workdir", fixture / "run", *changes)
    np.testing.assert_allclose(losses(fixture / "run"), expected["losses"], rtol=0, atol=1e-4)


@pytest.mark.jobs
def test_a_study_of_format_1_is_reused_with_no_retraining_and_the_same_results(tmp_path, relpos, monkeypatch):
    monkeypatch.chdir(study := shutil.copytree(FORMATS / "1-study", tmp_path / "study"))
    trained = {path: data for path, data in contents(study / "runs").items() if path.suffix != ".csv"}
    folders, old_rows = sorted((study / "runs").iterdir()), read_csv(study / "results.csv")
    printed = relpos("study", "--config", "study.toml", "--workdir", study)
    assert trained.items() <= contents(study / "runs").items() and sorted((study / "runs").iterdir()) == folders
    assert "no record of their code" in printed.err and "Corrected" not in printed.err
    *new_rows, added = read_csv(study / "results.csv")
    assert (added["variant"], added["metric"]) == ("task", "token_accuracy")
    for old, new in zip(old_rows, new_rows, strict=True):
        assert float(new.pop("value")) == pytest.approx(float(old.pop("value")), rel=1e-5)
        assert old.items() <= new.items()


@pytest.fixture
def old(tmp_path, monkeypatch):
    """Runs that the first release began on sources which are now split or tokenized otherwise."""
    monkeypatch.chdir(copy := shutil.copytree(FORMATS / "1-splits", tmp_path / "old"))
    return copy


def stored_fingerprint(run):
    return json.loads((run / "config.json").read_text())["corpus"]


@pytest.mark.parametrize("name", ["leaky", "nested", "pieces"])
def test_a_run_resumes_on_the_tokens_that_it_began_with(old, warned, name):
    (run,) = (old / name / "runs").iterdir()
    fingerprint = stored_fingerprint(run)
    for steps in (3, 4):
        assert rp.train(run, {"train.steps": steps}).step == steps and stored_fingerprint(run) == fingerprint
        assert ("keeps the split that it began with" in warned()) == (name == "leaky")
    assert rp.evaluate(run)[0]["corpus"] == fingerprint[:12]


@pytest.mark.parametrize("name", ["leaky", "nested", "pieces"])
@pytest.mark.jobs
def test_an_old_study_keeps_its_split_unless_that_leaked(old, warned, name):
    (run,) = (old / name / "runs").iterdir()
    row, *_ = rp.run_study(name, old / f"{name}.toml")
    if name == "leaky":
        assert row["run"] != run.name and "were wrong, and are replaced: the files' names were ignored" in warned()
    else:
        assert row["run"] == run.name and "is prepared as when this study began" in warned()


@pytest.mark.jobs
def test_a_result_that_dropped_the_window_is_measured_again_and_said_to_be(old, warned):
    (run,) = (old / "nested" / "runs").iterdir()
    wrong = float(read_csv(run / "results.csv")[0]["value"])
    row, *_ = rp.run_study("nested", old / "nested.toml")
    assert (row["protocol"], row["longest_distance"]) == ("memory", 1) and abs(row["value"] - wrong) > 1e-3
    correction = f"The stored {wrong:.4f} came from an earlier version of the protocol."
    assert correction in warned() and correction in (old / "nested" / "report.html").read_text()
