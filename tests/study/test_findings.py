"""The findings, the ranks and the summary follow from made-up scores."""

import dataclasses

import matplotlib
import pytest
from etils import epath

from relpos_jax.config import parse
from relpos_jax.evaluation.copying import Copying
from relpos_jax.evaluation.results import Results
from relpos_jax.study import figures, report, text_tables
from relpos_jax.study.analysis import Outcome
from relpos_jax.study.findings import Findings
from relpos_jax.study.plan import make_plan
from relpos_jax.study.summary import limits, summary
from tests.jobs import read_csv

LENGTHS = [8, 16, 32]


def findings_of(*arguments, **options):
    return Findings(outcomes_of(*arguments, **options))


def outcomes_of(settings, scores, gains=None, streamed=None, share_past_training=1, variants=None):
    """`scores` has, for each variant and seed, the headline at each length, in chunks.

    `streamed` has it with memory, and `gains` has the gains past the first length, for all seeds alike.
    """
    settings = settings | {"eval.lengths": LENGTHS, "study.variants": variants or {name: {} for name in scores}}
    outcomes = []
    for variant in make_plan(parse.read(settings)).variants:
        label = {"variant": variant.name, "split": "test", "corpus": variant.measured_on.fingerprint[:12]}
        label |= {"changes": "", "note": "", "tokens": 99, "share_past_training": share_past_training}
        rows = []
        for seed, values in enumerate(scores[variant.name]):
            own = label | {"seed": seed, "protocol": "chunked", "metric": variant.evaluator.metrics[0].name}
            rows += [own | {"length": n, "value": x} for n, x in zip(LENGTHS, values, strict=True)]
            for row in rows:
                keys = variant.config.eval_model.most_keys(row["length"])
                row["share_past_training"] *= keys > variant.config.training_length
                row["longest_distance"] = keys - 1
            own |= {"protocol": "memory"}
            for n, x in zip(LENGTHS, (streamed or {}).get(variant.name, ()), strict=False):
                rows.append(own | {"length": n, "value": x})
            own |= {"protocol": "context", "metric": "context_gain"}
            for n, x in zip(LENGTHS[1:], (gains or {}).get(variant.name, ()), strict=False):
                rows.append(own | {"length": n, "value": x, "low": x - 0.01, "high": x + 0.01})
        seeds = range(len(scores[variant.name]))
        outcomes.append(Outcome(variant, Results(rows), {seed: [] for seed in seeds}, {}, {}, None, {}))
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
    assert [row["rank"] for row in found.answer_rows()] == [3, None, None]


def test_one_seed_gives_no_rank(settings):
    found = findings_of(settings, {"a": [[1.75] * 3], "b": [[2.099] * 3]})
    assert not any("rank" in cell for cell in found.finding_tables[0].cells[0])
    assert not any(row.get("best_rank") for row in found.summary_rows())


def test_the_correction_counts_the_pairs_that_are_ranked(on_a_task):
    rows = list(on_a_task.difference_rows())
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


CUTS = {
    "memory": {"model.memory_length": 8},
    "long": {"model.memory_length": 0, "train.segment_length": 16, "train.batch_size": 2},
    "short": {"model.memory_length": 0},
}
SCORES = {"memory": (2, 1.7, 1.7), "long": (2, 1.74, 1.74), "short": (2.1, 2.6, 3)}


def memory_study(settings, cuts, seeds=3, **changes_to_long):
    names = {f"{kind} {cut}": (kind, cut) for kind in ("xl", "t5") for cut in cuts}
    own = CUTS | {"long": CUTS["long"] | changes_to_long}
    variants = {name: own[cut] | {"model.scheme": kind} for name, (kind, cut) in names.items()}
    scores = {name: three_seeds(*SCORES[cut])[:seeds] for name, (_, cut) in names.items()}
    outcomes = outcomes_of(settings | {"mesh.data": 1}, scores, variants=variants)
    return outcomes, " ".join([*summary(outcomes, Findings(outcomes)), *limits(outcomes)])


def test_the_summary_leads_with_a_fair_control_and_credits_the_rest_to_the_keys(settings):
    assert memory_study(settings, CUTS)[1] == (
        "Scored in chunks at 16, against a control with the same 16 keys and as many tokens, training with memory "
        "improves bits per byte by 0.04 for xl and t5. Scored in chunks at 16 and 8, training on 16 keys in place of 8 "
        "improves bits per byte by 0.36 to 0.40 for xl memory, xl long, t5 memory and t5 long. "
        "Trained at length 16, xl memory, xl long, t5 memory and t5 long extrapolate to 32."
    )


@pytest.mark.parametrize(
    ("cuts", "changes", "what_differs"),
    [
        (["memory", "short"], {}, "training on 16 keys in place of 8"),
        (["memory", "long"], {"train.batch_size": 4}, "different numbers of tokens"),
        (["memory", "long"], {"model.window": 8}, "different numbers of keys"),
    ],
)
def test_memory_gets_no_credit_without_a_fair_control(settings, cuts, changes, what_differs):
    outcomes, text = memory_study(settings, cuts, **changes)
    assert "training with memory" not in text and "does not show what memory is worth" in text and what_differs in text
    printed = text_tables.as_text(Findings(outcomes).score_tables)
    assert ("different numbers of keys" in printed) == ("keys" in what_differs)


def test_a_variant_that_reads_on_through_the_text_is_no_control(settings):
    _, text = memory_study(settings | {"data.shuffle": False}, ["memory", "long"])
    assert "training with memory" not in text and "does not show what memory is worth" in text


def test_one_seed_does_not_settle_what_memory_is_worth(settings):
    _, text = memory_study(settings, ["memory", "long"], seeds=1)
    assert "memory changes bits per byte by -0.04 for xl and t5, which one seed does not settle." in text


def test_each_line_shows_its_own_training_length(settings):
    outcomes, _ = memory_study(settings, CUTS)
    with matplotlib.rc_context(figures.STYLE):
        figure = figures.main(outcomes, Findings(outcomes).main_table)
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels[:3] == ["memory (trained at 16 = 8 + memory 8)", "long (trained at 16)", "short (trained at 8)"]
    hollow = [list(line.get_xdata()) for line in figure.axes[0].lines if line.get_markerfacecolor() == "white"]
    assert [axes.get_title() for axes in figure.axes] == ["xl", "t5"] and hollow == [[32], [32], [16, 32]]


def test_a_length_counts_only_as_far_as_a_query_saw(settings):
    variants = {"window": {"model.window": 8}, "wider": {"eval.model.window": 12}, "full": {}}
    scores = {name: [[2, 2, 2]] for name in variants}
    outcomes = outcomes_of(settings | {"model.memory_length": 0}, scores, variants=variants)
    found = Findings(outcomes)
    assert [found.by_variant[name].extrapolates_to["chunked"] for name in variants] == [8, 12, 32]
    assert summary(outcomes, found)[-1] == "Trained at length 8, full extrapolates to 32."


def test_a_variant_with_no_values_has_no_finding_and_every_table_says_why(settings, tmp_path, monkeypatch):
    scores = {"a": three_seeds(2, 2, 2), "b": three_seeds(3, 3, 3), "peeks": [[None] * 3] * 3}
    *others, peeks = outcomes_of(settings, scores)
    for row in peeks.results.rows:
        row["note"] = "It sees its targets."
    outcomes = [*others, dataclasses.replace(peeks, copying={0: Copying(14, 9.0, 0.1, chance=6.9)})]
    monkeypatch.setattr(figures, "render", lambda figure, kind: b"")
    report.write_outputs(epath.Path(tmp_path), outcomes, [], report.make_rerun({}, outcomes))

    for name in ("report.html", "tables/summary.md", "tables/summary.tex", "tables/summary.csv", "tables/answers.csv"):
        assert "It sees its targets." in (tmp_path / name).read_text("utf-8")
    a, b, own = read_csv(tmp_path / "tables/answers.csv")
    assert (a["rank"], b["rank"]) == ("1", "2")
    assert {column for column, cell in own.items() if cell} == {"variant", "corpus", "seeds", "note"}
    assert "peeks" not in (tmp_path / "tables/differences.csv").read_text()


def test_the_summary_does_not_say_none_of_no_variant_since_that_names_a_scheme(settings):
    outcomes = outcomes_of(settings | {"model.memory_length": 0}, {"a": three_seeds(2, 3, 4)})
    assert summary(outcomes, Findings(outcomes))[-1] == "Trained at length 8, no variant extrapolates to 32."


@pytest.mark.parametrize(("seeds", "claim"), [(3, "is clearly the best"), (1, "its first place is not settled")])
def test_the_summary_calls_a_variant_the_best_only_as_far_as_the_seeds_allow(settings, seeds, claim):
    outcomes = outcomes_of(settings, {"a": three_seeds(2, 2, 2)[:seeds], "b": three_seeds(2, 2, 3)[:seeds]})
    assert (
        f"a scores 2.00 in bits per byte, against 3.00 for the rest, and {claim}"
        in summary(outcomes, Findings(outcomes))[0]
    )


@pytest.mark.parametrize(("second", "conclusion"), [(10.2, "no"), (8.0, "weakly"), (6.0, "yes")])
def test_a_model_copies_if_it_beats_an_even_guess_on_the_second_showing(second, conclusion):
    assert Copying(14, 10.6, second, chance=6.9).conclusion == conclusion


@pytest.mark.parametrize(("far_end", "reach"), [(5.55, 32), (5.78, 16)])
def test_fewer_cold_starts_do_not_hide_a_rise_at_the_far_end_of_a_chunk(settings, far_end, reach):
    by_position = [8, *[5.52] * 23, *[far_end] * 8]
    scores = {"a": [[sum(by_position[:n]) / n / 3 for n in LENGTHS]]}
    (outcome,) = outcomes_of(settings | {"model.memory_length": 0}, scores)
    for row in outcome.results.rows:
        curve = enumerate(by_position[: row["length"]])
        outcome.results.by_position.extend(row | {"position": i, "value": x, "tokens": 9} for i, x in curve)
    assert Findings([outcome]).by_variant["a"].extrapolates_to == {"chunked": reach}
