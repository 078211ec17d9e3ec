"""Nothing that is scored was trained on, by the run or by any that it came from."""

import json
import shutil

import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.data import trained_on
from relpos_jax.runs import history
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.metrics_log import read_metrics
from tests.data.files import documents, load, write, write_documents
from tests.data.test_overlap import words
from tests.helpers import unpack
from tests.jobs import TINY, write_corpus
from tests.programs import keep_programs  # noqa: F401

MEASURED = {key: TINY[key] for key in ("eval.lengths", "eval.protocols", "mesh.data", "train.batch_size")}


def texts(path):
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


@pytest.fixture
def swapped(tmp_path):
    """Three files, a run on the first, and settings that hold out a file with half of that and half of another."""
    a, b, c = (write_documents(tmp_path / f"{name}.jsonl", 40, seed) for seed, name in enumerate("abc"))
    mixed = a.read_text().splitlines()[:20] + c.read_text().splitlines()[:20]
    (tmp_path / "mixed.jsonl").write_text("\n".join(mixed))
    splits = {"train": a.name, "validation": b.name, "test": c.name}
    rp.train(tmp_path / "first", TINY | {"data.source": tmp_path, "data.splits": splits})
    splits = {"train": b.name, "validation": "mixed.jsonl", "test": "mixed.jsonl"}
    return MEASURED | {"data.source": tmp_path, "data.splits": splits, "train.steps": 2}, sum(map(len, texts(c)[:20]))


def test_what_an_ancestor_trained_on_is_left_out_and_counted_even_when_it_is_gone(tmp_path, swapped, warned):
    settings, unseen = swapped
    rp.train(tmp_path / "second", settings | {"init_from": tmp_path / "first"})
    shutil.rmtree(tmp_path / "first")
    (tmp_path / "a.jsonl").unlink()
    rp.train(tmp_path / "third", settings | {"init_from": tmp_path / "second", "train.validate_every": 2})
    row, _ = rp.evaluate(tmp_path / "third")
    assert row["tokens"] == unseen == read_metrics(tmp_path / "third/metrics.jsonl")[-1]["validation_tokens"]
    assert row["note"] == "20 of the 40 documents were trained on, and are left out." and row["note"] in warned()


@pytest.mark.jobs
def test_a_study_leaves_out_for_all_variants_what_any_trained_on(tmp_path, swapped):
    settings, unseen = swapped
    variants = {"tuned": {"init_from": tmp_path / "first"}, "fresh": {"model.d_model": 8, "train.segment_length": 16}}
    rows = rp.run_study(tmp_path / "study", settings | {"study.variants": variants})
    assert {row["tokens"] for row in rows} == {unseen} and "20 of the 40" in (
        tmp_path / "study/report.html"
    ).read_text()


def test_text_that_was_trained_on_is_found_however_it_is_cut_up(tmp_path, settings, corpus):
    rp.train(tmp_path / "run", settings)
    row, _ = rp.evaluate(tmp_path / "run", {"eval.split": "all"})
    assert (row["value"], row["note"]) == (None, "Every document was trained on.")

    new, trained = write_corpus(tmp_path / "new.txt", seed=1).read_bytes(), corpus.read_text()
    other = write(tmp_path / "other", {"new": new, "part": trained[1000:2000], "edited": f"A title\n{trained[:3000]}"})
    assert rp.evaluate(tmp_path / "run", {"eval.source": other})[0]["tokens"] == len(new)


def test_a_task_at_a_size_with_too_few_problems_has_no_value(tmp_path, settings):
    rp.train(tmp_path, settings | {"data.source": "task:copy", "data.task_length": 2, "eval.lengths": [2, 4]})
    small, larger = rp.evaluate(tmp_path)[::2]
    assert small["value"] is None and "too few problems" in small["note"] and np.isfinite(larger["value"])


def test_a_damaged_record_is_made_again_from_the_data(tmp_path, settings):
    rp.train(tmp_path, settings)
    (tmp_path / "trained_on.npz").write_bytes(b"PK\3\4 cut short")
    assert rp.evaluate(tmp_path, {"eval.split": "all"})[0]["value"] is None


def test_a_record_of_a_newer_format_is_refused_and_kept(tmp_path, settings, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trained_on, "FORMAT_VERSION", 99)
        rp.train(tmp_path, settings)
    before = (tmp_path / "trained_on.npz").read_bytes()
    with pytest.raises(rp.RelposError, match="has format 99"):
        rp.train(tmp_path, {"train.steps": 8})
    assert (tmp_path / "trained_on.npz").read_bytes() == before


def test_a_record_of_format_1_serves_once_its_corpus_is_gone(tmp_path, monkeypatch, warned):
    monkeypatch.chdir(unpack("3-data", tmp_path))
    trained = documents(load("text.jsonl"))["train"]
    write(tmp_path / "other", {"copy": trained[0], "new": "abc def"})
    other = load("other", whole=True, tokenizer="tokenizer.json")
    (tmp_path / "text.jsonl").unlink()
    folder = RunFolder("runs/text")
    checked = history.of_run(folder, folder.read_config()).left_out_of(other).checked("all")
    assert checked.split.names == ("new",) and "changed or gone" in warned()


def test_a_passage_is_cut_from_token_files_before_training_and_the_rest_scores_as_it_does_alone(
    tmp_path, settings, warned
):
    trained, before, after = words(100, 0), words(40, 1) + " 1 ", "2 " + words(30, 2)
    parts = {"train.bin": trained, "val.bin": before + trained[120:360] + after}
    as_ids = {name: np.frombuffer(text.encode(), np.uint8).astype("<u2").tobytes() for name, text in parts.items()}
    settings |= {"data.source": write(tmp_path / "shards", as_ids), "eval.protocols": ["chunked", "sliding", "memory"]}
    rp.train(tmp_path / "run", settings)
    assert "Passages of 1 of the 1 documents were trained on" in warned()

    rows = rp.evaluate(tmp_path / "run")
    alone = rp.evaluate(tmp_path / "run", {"eval.source": write(tmp_path / "rest", {"a": before, "b": after})})
    assert [row["value"] for row in rows] == pytest.approx([row["value"] for row in alone])
    assert rows[0]["share_trained_on"] == 240 / len(parts["val.bin"]) and alone[0]["share_trained_on"] == 0
    whole = rp.evaluate(tmp_path / "run", {"eval.score_trained_text": True, "eval.protocols": ["chunked"]})[0]
    assert (whole["tokens"], whole["share_trained_on"]) == (len(parts["val.bin"]), rows[0]["share_trained_on"])


def test_a_short_excerpt_is_found_in_the_corpus_of_an_earlier_run_with_another_tokenizer(tmp_path, settings, corpus):
    rp.train(tmp_path / "first", settings | {"data.tokenizer": "bpe:270"})
    folder = RunFolder(tmp_path / "first")
    excerpt = corpus.read_text()[500:600]
    assert history.of_run(folder, folder.read_config()).has_texts([excerpt, words(20, 0)]) == [True, False]


def test_a_source_with_nothing_to_validate_on_is_passed_over_and_a_choice_on_nothing_is_refused(
    tmp_path, settings, warned
):
    texts = {"a/train": 0, "a/valid": 1, "a/test": 2, "b/train": 3, "b/valid": 0, "b/test": 4}
    write(tmp_path, {name: words(40, seed) for name, seed in texts.items()})
    del settings["data.source"]
    settings |= {"data.mixture": {tmp_path / "a": 1, tmp_path / "b": 1}, "train.validate_every": 3}
    rp.train(tmp_path / "run", settings | {"eval.checkpoint": "best"})
    last = read_metrics(tmp_path / "run/metrics.jsonl")[-1]
    assert "b has nothing to validate on" in warned() and last["validation_loss"] == last["validation_loss/a"]

    write(tmp_path, {"a/valid": words(40, 3)})
    with pytest.raises(rp.RelposError, match="best picks by validation, but"):
        rp.train(tmp_path / "refused", settings | {"eval.checkpoint": "best"})
    with pytest.raises(rp.RelposError, match="learning_rates picks by validation, but"):
        rp.run_study(tmp_path / "refused", settings | {"study.learning_rates": [0.1, 0.01]})
    assert not list(tmp_path.glob("refused/**/checkpoints"))
