"""What `evaluate` measures, and what it says of it."""

import shutil

import pytest

import relpos_jax as rp
from tests.data.files import write
from tests.jobs import TINY, write_corpus


@pytest.fixture(scope="module")
def windowed(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("windowed")
    rp.train(folder, TINY | {"data.source": corpus, "model.window": 4})
    return folder


@pytest.fixture
def run(windowed, tmp_path):
    return shutil.copytree(windowed, tmp_path / "run")


def first(run, **settings):
    return rp.evaluate(run, {key.replace("_", ".", 1): value for key, value in settings.items()})[0]


def test_a_models_window_holds_under_every_protocol_unless_it_is_lifted(run):
    one_chunk = {"eval_max_tokens": 64, "eval_lengths": [64]}
    held = [first(run, eval_protocols=[each], **one_chunk) for each in ("chunked", "sliding", "memory")]
    assert [row["value"] for row in held] == pytest.approx([held[0]["value"]] * 3, abs=1e-5)
    assert {(row["longest_distance"], row["share_past_training"]) for row in held} == {(3, 0)}

    asked, lifted = (first(run, eval_protocols=["memory"], model_window=each, **one_chunk) for each in (4, None))
    assert asked["value"] == held[2]["value"] and abs(lifted["value"] - asked["value"]) > 1e-3
    assert (lifted["longest_distance"], lifted["share_past_training"]) == (63, 60 / 64)


def test_a_length_that_no_query_reached_is_a_gap(run, tmp_path):
    capped = rp.evaluate(run, {"eval.max_tokens": 16, "eval.lengths": [16, 17]})[::2]
    assert [row["value"] is None for row in capped] == [False, True]
    assert capped[1]["note"].endswith("the longest document within eval.max_tokens = 16 has 16 tokens.")
    short = write(tmp_path / "short", {f"{i}.txt": f"document {i:3}" for i in range(60)})
    row = first(run, eval_source=short, eval_split="all", eval_protocols=["memory"])
    assert (row["value"], row["note"]) == (None, "No query reached this length: the longest document has 12 tokens.")


def test_validation_has_a_score_on_documents_shorter_than_the_training_length(tmp_path, settings):
    short = write(tmp_path / "short", {f"{i}.txt": f"document {i:3}" for i in range(60)})
    rp.train(tmp_path / "run", settings | {"data.source": short, "train.validate_every": 6})
    assert "validation_bits_per_byte" in (tmp_path / "run" / "metrics.jsonl").read_text()


@pytest.mark.parametrize("key", ["data_source", "eval_source"])
def test_scoring_part_of_another_corpus_names_the_setting_that_scores_it_all(run, tmp_path, warned, key):
    other = {key: write_corpus(tmp_path / "other.txt", seed=1), "eval_max_tokens": None}
    size = other[key].stat().st_size
    assert first(run, **other)["tokens"] < size / 19 and "5% of it. eval.split=all" in warned()
    whole = first(run, **other, eval_split="all")
    assert (whole["tokens"], whole["split"], warned()) == (size, "all", "") and "other.txt" in whole["changes"]


def test_scoring_text_that_was_trained_on_is_warned_of(run, corpus, tmp_path, warned):
    first(run, eval_split="all")
    assert "shares 1 files with the training source" in warned()
    text = corpus.read_bytes()
    first(run, eval_source=write(tmp_path / "copy", {"a": text[: len(text) * 90 // 100], "b": "new"}), eval_split="all")
    assert "1 of the 2 documents scored" in warned()
