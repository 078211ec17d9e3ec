"""The report's first table, and the ranking, from made-up scores."""

import pytest

from relpos_jax.evaluation.results import Results
from relpos_jax.runs import reading
from relpos_jax.study import comparisons
from relpos_jax.study.outcome import Outcome
from relpos_jax.study.plan import make_plan
from relpos_jax.study.report import Findings

LENGTHS = [8, 16, 32]


def findings(settings, scores, gains=None, streamed=None):
    """`scores` has, for each variant and seed, the headline at each length, in chunks.

    `streamed` has it with memory, and `gains` has the gains past the first length, for all seeds alike.
    """
    settings = settings | {"eval.lengths": LENGTHS, "study.variants": {name: {} for name in scores}}
    outcomes = []
    for variant in make_plan(reading.read(settings)).variants:
        label = {"variant": variant.name, "split": "test", "corpus": variant.measured_on.fingerprint[:12]}
        label |= {"changes": "", "note": "A gap."}
        rows = []
        for seed, values in enumerate(scores[variant.name]):
            own = label | {"seed": seed, "protocol": "chunked", "metric": variant.evaluator.metrics[0].name}
            rows += [own | {"length": n, "value": x} for n, x in zip(LENGTHS, values, strict=True)]
            own |= {"protocol": "memory"}
            for n, x in zip(LENGTHS, (streamed or {}).get(variant.name, ()), strict=False):
                rows.append(own | {"length": n, "value": x})
            own |= {"protocol": "context", "metric": "context_gain"}
            for n, x in zip(LENGTHS[1:], (gains or {}).get(variant.name, ()), strict=False):
                rows.append(own | {"length": n, "value": x, "low": x - 0.01, "high": x + 0.01})
        seeds = dict.fromkeys(range(len(scores[variant.name])))
        outcomes.append(Outcome(variant, Results(rows, []), seeds, {}, {}, None, seeds))
    return Findings.of(outcomes)


@pytest.fixture(scope="module")
def on_a_task():
    scores = {
        "lucky": [[0.3, 1, 1], [1, 1, 1], [0.2, 1, 1]],
        "dips": [[1, 0.5, 1], [1, 0.52, 0.97], [1, 0.51, 0.94]],
        "never": [[0.1, 0.95, 1]] * 3,
        "far": [[1, 1, 0.95], [1, 0.99, 0.92], [0.95, 0.9, 0.89]],
        "gap": [[1, 0.95, None]] * 3,
    }
    return findings({"data.source": "task:copy", "data.task_length": 8}, scores)


def test_variants_are_ranked_by_how_far_they_hold_and_only_if_every_seed_learned(on_a_task):
    assert on_a_task.answer_sheets[0].cells[1:] == [
        ["far", "1", "yes", "32 (4x)"],
        ["gap", "2", "yes", "16 (2x)"],
        ["dips", "3", "yes", "8 (1x)"],
        ["lucky", "none", "1 of 3 seeds", "32 (4x)"],
        ["never", "none", "never", "-"],
    ]


def test_the_correction_counts_the_pairs_that_are_ranked(on_a_task):
    rows = list(comparisons.difference_rows(on_a_task.tables, on_a_task.answers))
    assert all(row["holm_verdict"] != "not ranked" for row in rows if row["length"] == 8)
    at_16 = {(row["variant"], row["minus"]): row for row in rows if row["length"] == 16}
    ranked = {pair: row for pair, row in at_16.items() if row["holm_verdict"] != "not ranked"}
    assert set(ranked) == {("dips", "far"), ("dips", "gap"), ("far", "gap")}
    assert ranked["dips", "gap"]["holm_p"] == pytest.approx(3 * ranked["dips", "gap"]["p"])
    assert ranked["dips", "gap"]["holm_verdict"] == "lower" and ranked["far", "gap"]["holm_verdict"] == "not separated"


def test_on_text_holding_is_told_from_gaining(settings):
    scores = {"uses": [[2, 1.9, 1.8]], "ignores": [[2, 2, 2.03]], "breaks": [[2, 2.05, 3]], "guesses": [[5, 5, 5]]}
    gains = {"uses": [0.05, 0.1], "ignores": [0, 0.005], "breaks": [-0.2, -1], "guesses": [0.1, 0.1]}
    assert findings(settings | {"model.memory_length": 0}, scores, gains).answer_sheets[0].cells[1:] == [
        ["uses", "1", "yes", "32 (4x)", "yes: +0.100 ± 0.010 at 32"],
        ["ignores", "1", "yes", "32 (4x)", "no: +0.005 ± 0.010 at 32"],
        ["breaks", "3", "yes", "8 (1x)", "loses: -0.200 ± 0.010 at 16"],
        ["guesses", "none", "never", "-", "-"],
    ]


def test_a_model_that_memory_breaks_at_every_length_does_not_hold_there(settings):
    scores = {"broken": [[2, 3, 3]], "warmer": [[2, 2, 2]]}
    streamed = {"broken": [3, 2.9, 2.8], "warmer": [1.9, 1.9, 2]}
    assert findings(settings | {"model.memory_length": 0}, scores, streamed=streamed).answer_sheets[0].cells[1:] == [
        ["warmer", "1", "yes", "32 (4x)", "16 (2x)"],
        ["broken", "2", "yes", "8 (1x)", "-"],
    ]


def test_failing_at_untrained_sizes_alone_does_not_show_that_a_run_never_learned():
    found = findings({"data.source": "task:copy", "data.task_length": 4}, {"a": [[0, 0, 0]], "b": [[1, 0, 0]]})
    assert found.answer_sheets[0].cells[1:] == [["b", "1", "yes", "8 (2x)"], ["a", "none", "not measured", "-"]]


def test_a_model_that_did_not_train_on_a_task_is_judged_from_the_shortest_size(settings):
    settings |= {"eval.source": "task:copy", "train.segment_length": 32, "model.memory_length": 0}
    found = findings(settings, {"windowed": [[1, 1, 0.2]], "unable": [[0, 0, 0]]})
    assert found.answer_sheets[0].cells[1:] == [["windowed", "1", "yes", "16 (0.5x)"], ["unable", "none", "never", "-"]]
