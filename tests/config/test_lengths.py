"""One value says what lengths the weights have seen. Evaluation and generation both go by it."""

import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.config import parse
from relpos_jax.evaluation import text
from relpos_jax.study.plan import make_plan
from tests.data.files import write
from tests.pretrained.folders import write_llama
from tests.programs import keep_programs  # noqa: F401

SHORT = {"train.steps": 1, "train.batch_size": 2, "train.segment_length": 8, "mesh.data": 1}


@pytest.fixture
def tuning(tmp_path, corpus):
    return SHORT | {"init_from": write_llama(tmp_path / "llama"), "data.source": corpus}


def planned(settings):
    return make_plan(parse.read(settings)).variants[0]


@pytest.mark.jobs
def test_a_model_that_is_tuned_on_short_segments_still_generates_from_all_that_it_knew(tmp_path, tuning):
    rp.train(tmp_path / "once", tuning)
    run = rp.train(tmp_path / "twice", tuning | {"init_from": tmp_path / "once"})
    assert (run.training_length, run.context_length) == (16, 16)
    prompt = "to be or not to be"
    at_16, at_8 = (
        rp.generate(run.model, run.variables, run.encode(prompt)[None], 20, window=n).tokens[0] for n in (16, 8)
    )
    assert run.generate(prompt, 20) == run.decode(at_16) != run.decode(at_8)


@pytest.mark.parametrize(("segment_length", "expected"), [(8, (16, 64)), (64, (64, 64)), (128, (128, 128))])
def test_a_scaling_stretches_what_the_weights_knew_once(tuning, segment_length, expected):
    scaled = {"model.scheme.scaling": {"type": "linear", "factor": 4}, "train.segment_length": segment_length}
    config = planned(tuning | scaled).config
    assert (config.trained_lengths.keys, config.trained_lengths.context_length(config.model)) == expected


@pytest.mark.jobs
def test_the_training_length_is_what_the_documents_reached(tmp_path, settings, corpus):
    short = write(tmp_path / "short", {f"{i}.txt": f"text {i:3}" for i in range(100)})
    settings |= {"data.source": short, "train.segment_length": 32, "model.memory_length": 0}
    longer = {"eval.source": corpus, "eval.lengths": [8, 32]}

    assert rp.train(tmp_path / "learned", settings | {"model.scheme": "learned"}).training_length == 8
    rows = rp.evaluate(tmp_path / "learned", longer)[::2]
    assert [row["value"] is None for row in rows] == [False, True] and "the scheme has trained 8" in rows[1]["note"]

    rp.train(tmp_path / "t5", settings)
    shares = [row["share_past_training"] for row in rp.evaluate(tmp_path / "t5", longer)[::2]]
    assert shares == [0, pytest.approx(0.75, abs=0.01)]


def test_a_table_of_positions_that_is_new_knows_only_its_own_training(tuning):
    assert planned(tuning | {"model.scheme": "learned"}).config.training_length == 8


def test_a_task_counts_the_sizes_that_an_earlier_run_trained_on(tmp_path, settings):
    settings |= {"data.source": "task:copy", "train.segment_length": 16, "eval.lengths": None}
    rp.train(tmp_path, settings | {"data.task_length": 6})
    given = {"init_from": tmp_path, "data.source": "task:copy", "data.task_length": 3}
    assert planned(given).evaluator.lengths == (6, 24, 96)


def test_the_default_lengths_are_those_that_the_text_and_the_device_can_reach(tmp_path, tuning, monkeypatch):
    tuning |= {"init_from": write_llama(tmp_path / "long", max_position_embeddings=131_072), "eval.split": "all"}
    rows = rp.evaluate(tmp_path / "run", tuning | {"eval.protocols": ["chunked"]})
    assert [row["length"] for row in rows[::2]] == [256, 1024, 4096] and np.isfinite(
        [row["value"] for row in rows]
    ).all()
    monkeypatch.setattr(text, "longest_that_fits", lambda *_, **__: 1500)
    assert planned(tuning | {"train.steps": 0}).evaluator.lengths == (64, 256, 1024)
