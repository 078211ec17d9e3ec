"""Keeping and measuring the checkpoint that was best on validation."""

import pytest

import relpos_jax as rp
from relpos_jax.runs.checkpoints import saved_steps
from relpos_jax.runs.metrics_log import best_validation, read_metrics
from tests.programs import keep_programs  # noqa: F401

KEPT = {"eval.checkpoint": "best", "train.validate_every": 3, "train.keep_checkpoints": 2, "train.schedule": "constant"}


def spoil(workdir):
    rp.train(workdir, {"train.steps": 14, "train.learning_rate": 30.0})


@pytest.mark.jobs
def test_the_best_outlives_later_steps_and_a_resume_and_is_what_is_measured(tmp_path, settings):
    rp.train(tmp_path, settings | KEPT | {"train.steps": 7})
    (at_its_best, _) = rp.evaluate(tmp_path, {"eval.checkpoint": "newest"})
    spoil(tmp_path)
    validated = [row["step"] for row in read_metrics(tmp_path / "metrics.jsonl") if "validation_loss" in row]
    assert validated == [3, 6, 7, 9, 12, 14] and saved_steps(tmp_path / "checkpoints") == [14, 12, 7]

    (best, _), (newest, _) = rp.evaluate(tmp_path), rp.evaluate(tmp_path, {"eval.checkpoint": "newest"})
    assert (best["step"], best["changes"], best["value"]) == (7, "eval.checkpoint=best", at_its_best["value"])
    assert (newest["step"], newest["changes"]) == (14, "") and newest["value"] > best["value"]
    assert (rp.load_run(tmp_path).step, rp.load_run(tmp_path, checkpoint="best").step) == (14, 7)


def test_a_best_that_was_not_kept_is_never_replaced_by_another(tmp_path, settings):
    rp.train(tmp_path, settings | KEPT | {"eval.checkpoint": "newest"})
    spoil(tmp_path)
    with pytest.raises(rp.RelposError, match="best at step 6, which has no checkpoint"):
        rp.evaluate(tmp_path, {"eval.checkpoint": "best"})


def test_the_best_needs_validation(tmp_path, settings):
    with pytest.raises(rp.RelposError, match="validate_every is 0"):
        rp.train(tmp_path, settings | KEPT | {"train.validate_every": 0})


def test_losses_on_other_amounts_of_text_are_not_compared():
    rows = [
        {"step": i, "validation_loss": loss, "validation_tokens": n}
        for i, loss, n in [(1, 1, 9), (2, 3, 99), (3, 3, 99)]
    ]
    assert best_validation(rows)["step"] == 2
