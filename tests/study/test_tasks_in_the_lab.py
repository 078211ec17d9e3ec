import json

import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.config import parse
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.study.plan import make_plan
from tests.jobs import TINY, read_csv
from tests.programs import keep_programs  # noqa: F401

SMALL = TINY | {"model.memory_length": 0, "train.checkpoint_every": 6, "eval.problems": 10}

MODULE = """
import relpos_jax as rp

@rp.register_task("first_letter", size=4)
def first_letter(rng, size):
    text = "".join(rng.choice(list("{letters}"), size))
    return text + "=", text[0] * (1 if size <= 4 else {repeats})
"""


def test_a_task_may_have_its_own_default_size():
    assert make_plan(parse.read({"data.source": "task:lag"})).variants[0].config.eval.lengths == (32, 128, 512)
    given = {"data.source": "task:lag", "data.task_length": 16}
    assert make_plan(parse.read(given)).variants[0].config.eval.lengths == (16, 64, 256)


def test_a_model_with_a_tasks_own_vocabulary_scores_nothing_outside_it(tmp_path):
    settings = SMALL | {"data.source": "task:sort", "data.task_length": 3, "model.vocab_size": 153}
    run = rp.train(tmp_path, settings | {"eval.lengths": [3]})
    assert run.model.config.vocab_size == 153
    for source in ("task:copy", "stdlib"):
        with pytest.raises(rp.RelposError, match="vocab_size is 153, but the tokenizer has 256 ids"):
            rp.evaluate(tmp_path, {"eval.source": source})
    with pytest.raises(rp.RelposError, match="id 195, but vocab_size is 153"):
        rp.token_losses(run, "abé")
    with pytest.raises(rp.RelposError, match="vocab_size is 152, but the tokenizer has 153 ids"):
        make_plan(parse.read(settings | {"model.vocab_size": 152}))


def test_a_run_is_scored_and_prompted_with_the_start_token_that_it_trained_with(tmp_path, monkeypatch):
    firsts, score = set(), Scorer.score

    def recorded(self, rows, *others):
        every_row = np.arange(len(rows.lengths))
        firsts.update(rows.read(every_row, 0 * every_row).inputs.tolist())
        return score(self, rows, *others)

    settings = {"data.source": "task:copy", "data.task_length": 3, "data.prime": 7, "eval.lengths": [3]}
    run = rp.train(tmp_path, SMALL | settings)
    monkeypatch.setattr(Scorer, "score", recorded)
    for source in ("task:copy", "task:reverse"):
        rp.evaluate(tmp_path, {"eval.source": source})
    assert firsts == {7} and run.encode("1=").tolist() == [7, *b"1="]


@pytest.mark.jobs
def test_an_edit_to_a_users_task_trains_or_measures_again_whatever_it_bears_on(tmp_path, warned):
    def study(**parts):
        (module := tmp_path / "my_task.py").write_text(MODULE.format(**parts))
        settings = SMALL | {"imports": [module], "data.source": "task:first_letter", "eval.lengths": [4, 5]}
        rows = rp.run_study(tmp_path / "study", settings)
        assert [row["metric"] for row in rows] == ["exact_match", "token_accuracy"] * 2
        return rows[0]["run"], [row["tokens"] for row in rows[::2]]

    run, tokens = study(letters="abcd", repeats=1)
    assert tokens == [20, 20] and study(letters="abcd", repeats=2) == (run, [20, 30])
    assert study(letters="abc", repeats=2)[0] != run
    assert json.loads((tmp_path / "study/rerun.json").read_text())["imports"] == [str(tmp_path / "my_task.py")]
    assert "never learned" in (tmp_path / "study/report.html").read_text("utf-8")


@pytest.mark.jobs
def test_a_model_of_text_is_mapped_by_a_passkeys_length_and_depth(tmp_path, corpus):
    passkeys = {"eval.source": "task:passkey", "data.haystack": corpus, "eval.lengths": [48, 64], "eval.problems": 7}
    rp.run_study(tmp_path, SMALL | {"data.source": corpus} | passkeys)
    rows = [row for row in read_csv(tmp_path / "results.csv") if row["length"] == "64"]
    assert {row["metric"]: int(row["tokens"]) for row in rows} == {"exact_match": 35, "token_accuracy": 35} | {
        f"exact_match_at_depth_{depth}": tokens for depth, tokens in {0: 10, 25: 10, 50: 5, 75: 5, 100: 5}.items()
    }
    assert rows[0]["longest_distance"] == "63" and (tmp_path / "figures/depth.png").exists()


@pytest.mark.jobs
def test_a_study_on_text_also_measures_the_gain_from_length_by_default(tmp_path, corpus):
    settings = {key: value for key, value in SMALL.items() if key != "eval.protocols"}
    rows = rp.run_study(tmp_path, settings | {"data.source": corpus, "eval.lengths": [8, 16]})
    assert {row["protocol"] for row in rows} == {"chunked", "memory", "context"}
    assert "context_gain" in {row["metric"] for row in read_csv(tmp_path / "tables/summary.csv")}


@pytest.mark.jobs
def test_among_rates_that_solve_no_problem_a_sweep_takes_the_one_with_the_most_right_tokens(tmp_path):
    settings = {"data.source": "task:lag", "data.task_length": 16, "eval.lengths": [16], "eval.protocols": ["chunked"]}
    settings |= {"study.schemes": ["none"], "study.learning_rates": [1e-7, 0.03], "train.steps": 30}
    settings |= {"train.segment_length": 32}
    rows = rp.run_study(tmp_path, SMALL | settings)
    on_validation = [row for path in tmp_path.glob("runs/*/results.csv") for row in read_csv(path)]
    assert {float(row["value"]) for row in on_validation if row["metric"] == "exact_match"} == {0}
    assert {row["learning_rate"] for row in rows} == {0.03}


@pytest.mark.jobs
def test_key_tokens_are_reported_only_if_one_model_picks_them_for_all(tmp_path, corpus):
    settings = SMALL | {"data.source": corpus, "eval.lengths": [8, 16], "eval.protocols": ["context"]}
    assert {row["metric"] for row in rp.run_study(tmp_path / "study", settings)} == {"context_gain"}
    (run,) = (tmp_path / "study/runs").iterdir()
    rows = rp.run_study(tmp_path / "study", settings | {"eval.key_tokens_from": run})
    assert "key_token_gain" in {row["metric"] for row in rows}
