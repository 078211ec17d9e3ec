"""The report's first table, and the ranking, from made-up scores."""

import pytest

from relpos_jax.config import parse
from relpos_jax.evaluation.copying import Copying
from relpos_jax.evaluation.results import Results
from relpos_jax.study import findings
from relpos_jax.study.analysis import Outcome
from relpos_jax.study.findings import Findings, finding_rows
from relpos_jax.study.plan import make_plan
from relpos_jax.study.summary import summary

LENGTHS = [8, 16, 32]


def findings_of(*arguments, **options):
    return Findings.of(outcomes_of(*arguments, **options))


def outcomes_of(settings, scores, gains=None, streamed=None, share_past_training=1, variants=None):
    """`scores` has, for each variant and seed, the headline at each length, in chunks.

    `streamed` has it with memory, and `gains` has the gains past the first length, for all seeds alike.
    """
    settings = settings | {"eval.lengths": LENGTHS, "study.variants": variants or {name: {} for name in scores}}
    outcomes = []
    for variant in make_plan(parse.read(settings)).variants:
        label = {"variant": variant.name, "split": "test", "corpus": variant.measured_on.fingerprint[:12]}
        label |= {"changes": "", "note": "", "share_past_training": share_past_training}
        rows = []
        for seed, values in enumerate(scores[variant.name]):
            own = label | {"seed": seed, "protocol": "chunked", "metric": variant.evaluator.metrics[0].name}
            rows += [own | {"length": n, "value": x} for n, x in zip(LENGTHS, values, strict=True)]
            for row in rows:
                row["share_past_training"] *= row["length"] > variant.config.training_length
            own |= {"protocol": "memory"}
            for n, x in zip(LENGTHS, (streamed or {}).get(variant.name, ()), strict=False):
                rows.append(own | {"length": n, "value": x})
            own |= {"protocol": "context", "metric": "context_gain"}
            for n, x in zip(LENGTHS[1:], (gains or {}).get(variant.name, ()), strict=False):
                rows.append(own | {"length": n, "value": x, "low": x - 0.01, "high": x + 0.01})
        seeds = dict.fromkeys(range(len(scores[variant.name])))
        outcomes.append(Outcome(variant, Results(rows, []), seeds, {}, {}, None, seeds))
    return outcomes


@pytest.fixture(scope="module")
def on_a_task():
    scores = {
        "lucky": [[0.3, 1, 1], [1, 1, 1], [0.2, 1, 1]],
        "dips": [[1, 0.5, 1], [1, 0.52, 0.97], [1, 0.51, 0.94]],
        "never": [[0.1, 0.95, 1]] * 3,
        "far": [[1, 1, 0.95], [1, 0.99, 0.92], [0.95, 0.9, 0.89]],
        "gap": [[1, 0.95, None]] * 3,
    }
    return findings_of({"data.source": "task:copy", "data.task_length": 8}, scores)


def test_a_variant_holds_as_far_as_its_seeds_that_learned_do(on_a_task):
    assert [[row[0], row[1], row[-1]] for row in on_a_task.finding_tables[0].cells[1:]] == [
        ["lucky", "1 of 3 seeds", "32"],
        ["dips", "yes", "8"],
        ["never", "never", "-"],
        ["far", "yes", "32"],
        ["gap", "yes", "16"],
    ]


def test_ranks_are_by_the_score_at_each_length_and_span_what_the_data_do_not_separate(settings):
    scores = {
        "breaks": [[1.75, 1.76, 3.0], [1.751, 1.762, 3.01], [1.752, 1.761, 3.02]],
        "holds": [[2.099, 2.09, 2.08], [2.1, 2.091, 2.082], [2.102, 2.094, 2.081]],
        "like it": [[2.1, 2.089, 2.083], [2.098, 2.093, 2.08], [2.103, 2.092, 2.081]],
    }
    found = findings_of(settings | {"model.memory_length": 0}, scores)
    assert [row[2:5] for row in found.finding_tables[0].cells] == [
        ["rank at 8", "rank at 16", "rank at 32"],
        ["1", "1", "3"],
        ["2 to 3", "2 to 3", "1 to 2"],
        ["2 to 3", "2 to 3", "1 to 2"],
    ]
    assert [row["rank"] for row in finding_rows(list(found.by_variant.values()))] == [3, None, None]


def test_one_seed_gives_no_rank(settings):
    found = findings_of(settings, {"a": [[1.75] * 3], "b": [[2.099] * 3]})
    assert not any("rank" in cell for cell in found.finding_tables[0].cells[0])
    assert not any(row.get("best_rank") for row in findings.summary_rows(found.tables, found.by_variant))


def test_the_correction_counts_the_pairs_that_are_ranked(on_a_task):
    rows = list(findings.difference_rows(on_a_task.tables, on_a_task.by_variant))
    assert all(row["holm_verdict"] != "not ranked" for row in rows if row["length"] == 8)
    at_16 = {(row["variant"], row["minus"]): row for row in rows if row["length"] == 16}
    ranked = {pair: row for pair, row in at_16.items() if row["holm_verdict"] != "not ranked"}
    assert set(ranked) == {("dips", "far"), ("dips", "gap"), ("far", "gap")}
    assert ranked["dips", "gap"]["holm_p"] == pytest.approx(3 * ranked["dips", "gap"]["p"])
    assert ranked["dips", "gap"]["holm_verdict"] == "lower" and ranked["far", "gap"]["holm_verdict"] == "not separated"


def test_on_text_holding_is_told_from_gaining(settings):
    scores = {"uses": [[2, 1.9, 1.8]], "ignores": [[2, 2, 2.03]], "breaks": [[2, 2.05, 3]], "guesses": [[5, 5, 5]]}
    gains = {"uses": [0.05, 0.1], "ignores": [0, 0.005], "breaks": [-0.2, -1], "guesses": [0.1, 0.1]}
    assert findings_of(settings | {"model.memory_length": 0}, scores, gains).finding_tables[0].cells[1:] == [
        ["uses", "yes", "8", "32", "yes: +0.100 ± 0.010 at 32"],
        ["ignores", "yes", "8", "32", "no: +0.005 ± 0.010 at 32"],
        ["breaks", "yes", "8", "8", "loses: -0.200 ± 0.010 at 16"],
        ["guesses", "never", "8", "-", "-"],
    ]


def test_a_model_that_memory_breaks_at_every_length_does_not_hold_there(settings):
    scores = {"broken": [[2, 3, 3]], "warmer": [[2, 2, 2]]}
    streamed = {"broken": [3, 2.9, 2.8], "warmer": [1.9, 1.9, 2]}
    assert findings_of(settings | {"model.memory_length": 0}, scores, streamed=streamed).finding_tables[0].cells[
        1:
    ] == [
        ["broken", "yes", "8", "8", "-"],
        ["warmer", "yes", "8", "32", "16"],
    ]


def test_failing_at_untrained_sizes_alone_does_not_show_that_a_run_never_learned():
    found = findings_of({"data.source": "task:copy", "data.task_length": 4}, {"a": [[0, 0, 0]], "b": [[1, 0, 0]]})
    assert found.finding_tables[0].cells[1:] == [["a", "not measured", "4", "-"], ["b", "yes", "4", "8"]]


def test_a_model_that_did_not_train_on_a_task_is_judged_from_the_shortest_size(settings):
    settings |= {"eval.source": "task:copy", "train.segment_length": 32, "model.memory_length": 0}
    found = findings_of(settings, {"windowed": [[1, 1, 0.2]], "unable": [[0, 0, 0]]})
    assert found.finding_tables[0].cells[1:] == [["windowed", "yes", "32", "16"], ["unable", "never", "32", "-"]]


def test_a_model_that_breaks_past_its_length_does_not_hold_even_if_few_tokens_lie_there(settings):
    found = findings_of(settings | {"model.memory_length": 0}, {"a": [[2, 2.03, 2.03]]}, share_past_training=0.05)
    assert found.by_variant["a"].extrapolates_to == {"chunked": 8}


def three_seeds(*values):
    return [[x + 0.001 * seed * (1 + i) for i, x in enumerate(values)] for seed in range(3)]


def test_the_summary_compares_variants_that_differ_only_in_memory(settings):
    variants = {
        f"{kind}{n}": {"model.scheme": kind, "model.memory_length": n} for kind in ("xl", "rope") for n in (0, 8)
    }
    scores = {"xl0": (2, 2, 2), "xl8": (2, 1.7, 1.7), "rope0": (2, 2.5, 3), "rope8": (2, 1.8, 2.4)}
    scores = {name: three_seeds(*values) for name, values in scores.items()}
    outcomes = outcomes_of(settings, scores, gains={"xl8": [0.2, 0.25], "rope8": [0, -1]}, variants=variants)
    assert summary(outcomes, Findings.of(outcomes)) == [
        "At length 16, training with memory improves bits per byte by 0.30 to 0.70 for xl and rope.",
        "With memory, a longer context gains 0.25 bits a token for xl.",
        "Trained with memory at length 16, xl extrapolates to 32, but not rope.",
    ]


def test_the_summary_does_not_say_none_of_no_variant_since_that_names_a_scheme(settings):
    outcomes = outcomes_of(settings | {"model.memory_length": 0}, {"a": three_seeds(2, 3, 4)})
    assert summary(outcomes, Findings.of(outcomes))[-1] == "Trained at length 8, no variant extrapolates to 32."


@pytest.mark.parametrize(("seeds", "claim"), [(3, "is clearly the best"), (1, "its first place is not settled")])
def test_the_summary_calls_a_variant_the_best_only_as_far_as_the_seeds_allow(settings, seeds, claim):
    outcomes = outcomes_of(settings, {"a": three_seeds(2, 2, 2)[:seeds], "b": three_seeds(2, 2, 3)[:seeds]})
    assert (
        f"a scores 2.00 in bits per byte, against 3.00 for the rest, and {claim}"
        in summary(outcomes, Findings.of(outcomes))[0]
    )


@pytest.mark.parametrize(("second", "conclusion"), [(10.2, "no"), (8.0, "weakly"), (6.0, "yes")])
def test_a_model_copies_if_it_beats_an_even_guess_on_the_second_showing(second, conclusion):
    assert Copying(14, 10.6, second, chance=6.9).conclusion == conclusion


def test_fewer_cold_starts_do_not_hide_that_a_model_with_memory_breaks(settings):
    scores, streamed = {"breaks": [[2.5, 2.09, 2.08]], "holds": [[2.5, 2.06, 1.92]]}, [2.1, 1.9, 1.9]
    found = findings_of(settings, scores, streamed=dict.fromkeys(scores, streamed), share_past_training=0.75)
    assert [found.by_variant[name].extrapolates_to["chunked"] for name in scores] == [16, 32]
