"""What users stored with a release opens in this one."""

import json
import re

import numpy as np
import pytest

import relpos_jax as rp
from tests.helpers import assert_close, unpack
from tests.jobs import contents, losses, read_csv
from tests.programs import keep_programs  # noqa: F401
from tests.promises import recorded


@pytest.mark.exhaustive
def test_no_run_changes_its_name(corpus):
    # Studies on users' disks find their finished runs by these.
    names = {" ".join(study): recorded.run_names(study, corpus) for study in recorded.STUDIES}
    assert names == recorded.released("run_names")


def test_a_run_of_format_1_still_opens_and_continues(tmp_path, relpos):
    fixture = unpack("1", tmp_path)
    expected, run = json.loads((fixture / "expected.json").read_text()), rp.load_run(fixture / "run")
    assert_close(run.model.apply(run.variables, run.encode("to be")[None])[0][0, -1, :8], np.array(expected["logits"]))
    changes = ["--set", f"data.source={fixture / 'corpus.txt'}", "--set", "train.steps=4"]
    relpos("train", "--workdir", fixture / "run", *changes)
    np.testing.assert_allclose(losses(fixture / "run"), expected["losses"], rtol=0, atol=1e-4)


@pytest.mark.jobs
def test_a_study_of_format_1_is_reused_with_no_retraining_and_the_same_results(tmp_path, relpos, monkeypatch):
    monkeypatch.chdir(study := unpack("1-study", tmp_path))
    trained, folders, old_rows = checkpoints(study), sorted((study / "runs").iterdir()), read_csv(study / "results.csv")
    printed = relpos("study", "--config", "study.toml", "--workdir", study)
    assert trained == checkpoints(study) and sorted((study / "runs").iterdir()) == folders
    assert read_csv(study / "earlier/1/results.csv") == old_rows and "trains again" not in printed.err
    new_rows = [row for row in read_csv(study / "results.csv") if row["metric"] != "token_accuracy"]
    for old, new in zip(old_rows, new_rows, strict=True):
        assert float(new.pop("value")) == pytest.approx(float(old.pop("value")), rel=1e-5)
        assert old.items() <= new.items()


def checkpoints(study):
    return {path: data for path, data in contents(study / "runs").items() if "checkpoints" in path.parts}


@pytest.fixture
def old(tmp_path, monkeypatch):
    """Runs that the first release began on sources which are now split or tokenized otherwise."""
    monkeypatch.chdir(unpack("1-splits", tmp_path))
    return tmp_path


def stored_fingerprint(run):
    return json.loads((run / "config.json").read_text())["corpus"]


@pytest.mark.parametrize("name", ["leaky", "nested", "pieces"])
def test_a_run_resumes_on_the_tokens_that_it_began_with(old, warned, name):
    (run,) = (old / name / "runs").iterdir()
    fingerprint = stored_fingerprint(run)
    for steps in (3, 4):
        assert rp.train(run, {"train.steps": steps}).step == steps and stored_fingerprint(run) == fingerprint
        assert ("keeps the batches that it began with" in warned()) == (name == "leaky")
    assert rp.evaluate(run)[0]["corpus"] == fingerprint[:12]


@pytest.mark.parametrize("name", ["leaky", "nested", "pieces"])
@pytest.mark.jobs
def test_an_old_study_keeps_its_split_unless_that_leaked(old, warned, name):
    (run,) = (old / name / "runs").iterdir()
    row, *_ = rp.run_study(name, old / f"{name}.toml")
    if name == "leaky":
        assert row["run"] != run.name and "were wrong, and are replaced: the files' names were ignored" in warned()
    else:
        assert row["run"] == run.name and "is read as when this study began" in warned()


@pytest.mark.jobs
def test_a_result_that_dropped_the_window_is_measured_again_and_said_to_be(old, warned):
    (run,) = (old / "nested" / "runs").iterdir()
    wrong = float(read_csv(run / "results.csv")[0]["value"])
    row, *_ = rp.run_study("nested", old / "nested.toml")
    assert (row["protocol"], row["longest_distance"]) == ("memory", 1) and abs(row["value"] - wrong) > 1e-3
    correction = f"The stored {wrong:.4f} came from an earlier version of the protocol."
    assert correction in warned() and correction in (old / "nested" / "report.html").read_text()


@pytest.fixture
def documents(tmp_path, monkeypatch):
    """Runs and a study of format 1 on many documents, from before those were shuffled or copies were left out."""
    monkeypatch.chdir(unpack("1-documents", tmp_path))
    return tmp_path


@pytest.mark.parametrize("name", ["run", "named_run", "copied_run", "task_run", "tuned"])
def test_a_run_goes_on_with_the_batches_and_the_model_that_it_began_with(documents, name):
    for steps in (3, 4):  # The second time it is of today's format.
        rp.train(name, {"train.steps": steps})
    expected = json.loads((documents / "losses.json").read_text())[name]
    np.testing.assert_allclose([loss for _, loss in losses(documents / name)], expected, rtol=0, atol=1e-5)


def test_a_run_goes_on_from_the_file_that_it_began_with(documents):
    assert rp.train("run", "run.toml").model.config.scheme.gain == 1
    assert losses(documents / "run")[-1][1] == pytest.approx(
        json.loads((documents / "losses.json").read_text())["run"][-1]
    )


def test_a_run_whose_split_leaked_is_scored_only_on_what_it_did_not_train_on(documents):
    copied, _ = rp.evaluate("copied_run")
    assert "trained on" in copied["note"]
    named, _ = rp.evaluate("named_run", {"eval.source": "named/testdata.jsonl"})
    left_out = int(re.match(r"(\d+) of the 40 documents were trained on, and are left out", named["note"])[1])
    assert 30 < left_out < 40 and named["value"]
    assert rp.evaluate("task_run", {"eval.lengths": [1]})[0]["value"] is None


def test_what_an_earlier_run_trained_on_is_left_out_for_one_that_came_from_it(documents):
    row, _ = rp.evaluate("tuned", {"eval.source": "documents.jsonl", "eval.split": "all"})
    assert 100 < int(re.match(r"(\d+) of the 120 documents were trained on", row["note"])[1]) < 120


def test_a_file_that_was_added_to_the_corpus_of_such_a_run_is_named(documents):
    (documents / "copied/notes.txt").write_text("Some notes.")
    with pytest.raises(rp.RelposError, match=r"New or changed: notes\.txt"):
        rp.train("copied_run", {"train.steps": 3})


@pytest.mark.jobs
def test_a_study_from_before_shuffling_retrains_nothing_and_keeps_its_scores(documents):
    trained, old_rows = checkpoints(documents / "study"), read_csv(documents / "study/results.csv")
    rows = rp.run_study("study", "study.toml")
    assert checkpoints(documents / "study") == trained and [row["run"] for row in rows] == [x["run"] for x in old_rows]
    for old, new in zip(old_rows[:4], rows, strict=False):  # The task's problems that were trained on are replaced.
        assert new["value"] == pytest.approx(float(old["value"]), rel=1e-5)


@pytest.mark.jobs
def test_such_a_study_retrains_what_an_edit_has_changed_even_if_its_losses_would_be_the_same(
    documents, monkeypatch, request
):
    (look_again := request.getfixturevalue("keep_programs"))()
    request.addfinalizer(look_again)
    terms = rp.T5.terms  # With its sign flipped, T5 learns the opposite table at the very same losses.
    monkeypatch.setattr(rp.T5, "terms", lambda self, context: terms(self, context).map(lambda x: -x))
    rp.run_study("study", "study.toml")
    assert [path.name[:3] for path in (documents / "study/outdated").iterdir()] == ["t5-"]
