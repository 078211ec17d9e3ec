"""What `evaluate` measures, and what it says of it."""

import json
import shutil

import pytest

import relpos_jax as rp
from tests.data.files import write
from tests.jobs import TINY, write_corpus
from tests.programs import keep_programs  # noqa: F401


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


def test_a_length_that_no_query_reached_has_no_value(run, tmp_path):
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


def test_the_whole_split_is_scored_unless_there_is_a_cap(run, tmp_path):
    (large := tmp_path / "large.txt").write_text("".join(f"{i} " for i in range(130_000)))
    size = large.stat().st_size
    assert first(run, data_source=large)["tokens"] == size - size * 95 // 100 > 32_768
    assert first(run, data_source=large, eval_max_tokens=1000)["tokens"] == 1000


def test_another_corpus_is_scored_whole_unless_it_has_splits_of_its_own(run, tmp_path):
    other = write_corpus(tmp_path / "other.txt", seed=1)
    whole = first(run, eval_source=other)
    assert (whole["tokens"], whole["split"]) == (other.stat().st_size, "all") and "other.txt" in whole["changes"]
    named = write(tmp_path / "named", {"train.txt": "a" * 30, "val.txt": "b" * 40, "test.txt": "c" * 50})
    assert first(run, eval_source=named)["tokens"] == 50


def test_a_setting_that_is_given_beats_a_stored_one_even_at_the_trained_value(tmp_path, settings):
    rp.train(tmp_path, settings | {"model.window": 8, "eval.model.window": 2})
    reaches = [first(tmp_path, **given)["longest_distance"] for given in ({}, {"model_window": 7}, {"model_window": 8})]
    assert reaches == [1, 6, 7]


def test_a_run_that_was_stopped_says_how_far_it_got(run, relpos):
    config = json.loads((run / "config.json").read_text())
    config["train"]["steps"] = 100_000
    (run / "config.json").write_text(json.dumps(config))
    remark = "The run has only reached step 6 of 100,000."
    assert remark in relpos("eval", "--workdir", run).out and first(run)["note"] == remark


def test_an_option_of_a_protocol_that_is_not_asked_for_is_refused(run):
    with pytest.raises(rp.RelposError, match=r"eval\.stride has no effect"):
        first(run, eval_stride=2)
