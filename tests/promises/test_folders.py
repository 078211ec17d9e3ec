"""What users stored with a release opens in this one."""

import json
import shutil

import numpy as np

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


def test_a_study_of_format_1_is_reused_with_nothing_trained_or_measured_again(tmp_path, relpos, monkeypatch):
    monkeypatch.chdir(study := shutil.copytree(FORMATS / "1-study", tmp_path / "study"))
    runs, rows = contents(study / "runs"), read_csv(study / "results.csv")
    written = {path: path.stat().st_mtime_ns for path in runs}
    relpos("study", "--config", "study.toml", "--workdir", study)
    assert {path: data for path, data in contents(study / "runs").items() if path.name != ".lock"} == runs
    assert {path: path.stat().st_mtime_ns for path in runs} == written
    assert read_csv(study / "results.csv") == rows
