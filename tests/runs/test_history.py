"""Nothing that is scored was trained on, by the run or by any that it came from."""

import json
import shutil

import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.runs.metrics_log import read_metrics
from tests.data.files import write, write_documents
from tests.jobs import TINY, write_corpus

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
