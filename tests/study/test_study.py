import dataclasses
import html
import re

import pytest

from relpos_jax import RelposError, tables
from relpos_jax.config import parse
from relpos_jax.study import analysis, text_tables
from relpos_jax.study.plan import make_plan
from tests.data.files import write
from tests.jobs import contents, flags, read_csv
from tests.pretrained.folders import write_llama
from tests.programs import keep_programs  # noqa: F401

HOSTILE = "=1+1 <script>&$x_{1}$|%"


def plan(*assignments):
    return make_plan(parse.read(None, assignments))


def test_the_default_study_has_seven_schemes_on_the_standard_library():
    variants = plan().variants
    assert [each.name for each in variants] == ["shaw", "xl", "t5", "alibi", "rope", "sinusoidal", "none"]
    assert len({each.config.train for each in variants}) == 1 and len(variants[0].dataset.splits["train"]) > 3e6
    assert (variants[0].config.eval.lengths[0], variants[0].config.eval.lengths[-1]) == (64, 1024)


def test_a_grid_is_every_combination_measured_at_the_same_lengths():
    grid = ["study.grid.model.memory_length=[0, 64]", "study.grid.model.scheme.clamp_len=[2, 8]"]
    variants = plan("study.schemes=[shaw, xl]", *grid).variants
    assert len({each.run_name for each in variants}) == 8 and len({each.config.eval.lengths for each in variants}) == 1
    model = next(each for each in variants if each.name == "xl memory_length=64 clamp_len=2").config.model
    assert (model.scheme.kind, model.memory_length, model.scheme.clamp_len) == ("xl", 64, 2)


def test_the_quick_study_has_a_fair_control_for_each_scheme(corpus):
    given = parse.read("quick", [f"data.source={corpus}", "data.tokenizer=bytes", "study.schemes=[alibi, t5]"])
    configs = {each.name: each.config for each in make_plan(given).variants}
    assert [(name, each.training_length, each.model.memory_length) for name, each in configs.items()] == [
        ("alibi with memory", 128, 96),
        ("alibi long segments", 128, 0),
        ("alibi short segments", 32, 0),
        ("t5 with memory", 128, 96),
        ("t5 long segments", 128, 0),
    ]
    assert len({(each.train.steps, each.train.batch_size * each.train.step_length) for each in configs.values()}) == 1


def test_a_runs_name_never_changes(corpus):
    # Studies on users' disks find their finished runs by this name.
    (variant,) = plan("study.schemes=[t5]", f"data.source={corpus}", "train.log_every=3").variants
    that_read_on = dataclasses.replace(variant.dataset, shuffles_windows=False)  # As under the rules before 4.
    assert dataclasses.replace(variant, dataset=that_read_on).run_name == "t5-seed0-1f8f600899"
    assert variant.run_name == "t5-seed0-b5ee0fe27e"


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["study.seed=[1]"], "Did you mean 'study.seeds'"),
        (["study.seeds=[1, 1]"], "free of repeats"),
        (["study.schemes=[shaw, t5]", "study.grid.model.scheme.left=[1]"], "t5 option.*In the variant 't5 left=1'"),
        (["study.grid.train.seed=[1, 2]"], "give the seeds in study.seeds"),
        ([f"study.grid.train.{key}={list(range(1, 101))}" for key in ("steps", "beta1", "beta2")], "7,000,000 runs"),
        (
            ["study.grid.model.backend=[reference, cpu, tpu]"],
            "model.backend is 'tpu'.*In the variant 'shaw backend=tpu'",
        ),
        (["study.grid.model.window=[2]", "study.variants.a.model.window=3"], "would replace the model.window"),
        (["study.schemes=[t5, rope]", 'model.layers=[{scheme="rope"}]'], "model.scheme has no effect.*'t5'"),
        (["study.schemes=[t5]", "study.variants.a.model.scheme=xl"], "study.schemes has no effect"),
        (["eval.stride=3"], "eval.stride has no effect"),
        (["study.learning_rates=[0.1]", "eval.split=all"], "picks on validation"),
        (["study.learning_rates=[0.1]", "eval.split=validation"], "picks on validation"),
    ],
)
def test_a_wrong_study_is_refused_before_any_training(assignments, message):
    with pytest.raises(RelposError, match=message):
        plan(*assignments)


@pytest.mark.jobs
def test_a_study_shards_resumes_grows_and_outlives_a_diverged_run(tmp_path, corpus, relpos):
    (config := tmp_path / "study.toml").write_text(
        f"imports = ['examples.hooks']\n[study.variants]\n'{HOSTILE}' = {{}}\n"
        "clamped = { eval.model.scheme.clamp_len = 2 }\nwild = { train.learning_rate = 1e38 }\n"
    )
    changes = {"model.scheme": "gaussian", "train.checkpoint_every": 6, "eval.lengths": [32]}
    study = ["study", "--config", config, "--workdir", tmp_path, *flags(corpus, changes)]
    relpos(*study, "--shard=0/2")
    (first,) = (tmp_path / "runs").iterdir()
    trained = contents(first)
    printed = relpos(*study, "--set=study.seeds=[0, 1]")
    assert trained.items() <= contents(first).items() and len(list((tmp_path / "runs").iterdir())) == 4
    assert re.search(r"clamped +\d\.\d+ \+- \d", printed.out) and "diverged" in printed.err

    rows = [
        row for row in read_csv(tmp_path / "results.csv") if (row["metric"], row["length"]) == ("bits_per_byte", "32")
    ]
    found = [(row["variant"], row["seed"], bool(row["value"]), row["changes"]) for row in rows[::2]]
    clamp = "model.scheme.clamp_len=2"
    assert found == [(f"'{HOSTILE}", "0", True, ""), ("clamped", "0", True, clamp), ("wild", "0", False, "")]
    assert tables.read(tmp_path / "results.csv")[0]["variant"] == HOSTILE

    page = (tmp_path / "report.html").read_text("utf-8")
    assert html.escape(HOSTILE) in page and "<script" not in page and not re.search('(src|href)="(?!data:)', page)
    assert all(words in page for words in ("Untrained distances", "diverged", "Paired differences", rows[0]["corpus"]))
    figures = [path.stem for path in sorted(tmp_path.glob("figures/*.pdf")) if path.read_bytes().startswith(b"%PDF")]
    assert figures == ["attention", "bias", "length", "main", "position", "training"]
    assert r"=1+1 \<script\>\&\$x\_{1}\$\|%" in (tmp_path / "tables" / "summary.md").read_text("utf-8")
    assert (
        r"=1+1 \textless{}script\textgreater{}\&\$x\_\{1\}\$\textbar{}\%"
        in (tmp_path / "tables/summary.tex").read_text()
    )


@pytest.mark.jobs
def test_a_sweep_picks_on_validation_and_reports_on_test(tmp_path, corpus, relpos):
    changes = {"study.learning_rates": [1e-5, 0.05, 1e38], "train.checkpoint_every": 6}
    relpos("study", "--workdir", tmp_path, *flags(corpus, changes))
    assert {(row["split"], row["learning_rate"]) for row in read_csv(tmp_path / "results.csv")} == {("test", "0.05")}
    splits = [{row["split"] for row in read_csv(path)} for path in tmp_path.glob("runs/*/results.csv")]
    assert sorted(splits, key=len) == [{"validation"}, {"validation", "test"}]


def test_a_gap_is_shown_with_its_reason_and_never_as_a_number():
    row = {"metric": "bits_per_byte", "protocol": "chunked", "split": "test", "corpus": "", "variant": "a", "seed": 0}
    row |= {"changes": ""}
    rows = [row | {"length": 8, "value": 2.5}, row | {"length": 16, "value": None, "note": "Too long."}]
    lines = text_tables.as_text([table.as_text_table() for table in analysis.make_tables(rows)]).splitlines()
    assert lines[2].split() == ["a", "2.500", "n/a"] and lines[3] == "n/a: a, length 16: Too long."


def test_a_model_that_is_only_measured_needs_no_training_split(tmp_path):
    source = write(tmp_path / "texts", {"test.txt": "Only a test. " * 9, "other.txt": "Some more."})
    given = [f"init_from={write_llama(tmp_path / 'llama')}", f"data.source={source}", "train.steps=0", "eval.split=all"]
    assert len(plan(*given).variants[0].measured_on.checked("all").split) == 127
