"""Every sentence of the report is true of the data beside it, and a reader could run the study again."""

import base64
import html
import os
import re
from xml.etree import ElementTree

import jax
import pytest
from scipy import stats

import relpos_jax as rp
from tests.jobs import TINY, read_csv, write_corpus

pytestmark = pytest.mark.jobs


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    variants = {
        "sinusoidal": {"model.scheme": "sinusoidal"},
        "longer\x01": {"model.scheme": "gaussian", "train.steps": 8},
        "clamped": {"model.scheme": "gaussian", "eval.model.scheme.clamp_len": 3, "train.steps": 8},
        "narrow": {"model.scheme": "t5", "model.window": 12},
    }
    settings = {key: value for key, value in TINY.items() if key not in ("eval.lengths", "model.scheme")}
    settings |= {"data.source": write_corpus(folder / os.fsdecode(b"caf\xe9.txt")), "imports": ["examples.hooks"]}
    settings |= {"study.variants": variants, "train.steps": 2, "eval.protocols": ["memory"], "eval.max_tokens": 100}
    return folder, rp.run_study(folder, settings)


def page(folder):
    return html.unescape((folder / "report.html").read_text("utf-8"))


def test_the_caveats_are_those_that_the_rows_call_for(study):
    folder, _ = study
    (listed,) = re.findall('<ul class="caveats".*?</ul>', page(folder), re.DOTALL)
    assert re.findall("<li>(.*?)</li>", listed) == [
        r"Untrained distances: evaluation reaches 63, and training never went past 15, for sinusoidal; longer\x01.",
        "Untrained distances: evaluation reaches 63, and training never went past 15, for clamped. "
        "Their offset terms stop changing within the trained distances.",
        "Few scored tokens see past the training length, so these scores say little about extrapolation, "
        "for narrow: 0% at memory 16, 0% at memory 48, 0% at memory 64.",
        "sinusoidal has absolute positions, which under `memory` start again every 8 tokens. "
        "Its scores there depend on that segment.",
        r"The variants are trained on different numbers of tokens: "
        r"64 for sinusoidal, narrow; 256 for longer\x01, clamped.",
    ]


def test_the_page_names_what_was_scored_and_the_tables_their_method(study):
    folder, _ = study
    assert re.search(r"Scored: the first 100 of \d+ tokens of the test split .* caf\\xe9.txt from byte", page(folder))
    assert "split by bytes, 90 / 5 / 5" in page(folder)
    assert (
        "One seed (0), so there is no interval. Scored: the first 100 tokens"
        in (folder / "tables/summary.tex").read_text()
    )


def test_every_figure_is_valid_svg_whatever_the_names(study):
    images = re.findall('base64,([^"]+)', page(study[0]))
    assert len(images) == 4 and all(ElementTree.fromstring(base64.b64decode(x)).tag.endswith("svg") for x in images)


def test_the_page_has_the_code_and_the_versions_and_its_settings_give_the_same_rows(study):
    folder, rows = study
    assert "class Gaussian(rp.Scheme)" in page(folder) and f"jax {jax.__version__}" in page(folder)
    assert "devices 4 x cpu, backend cpu" in page(folder) and '"examples.hooks"' in (folder / "rerun.json").read_text()
    assert rp.run_study(folder / "again", folder / "rerun.json") == rows


def test_a_study_measures_on_another_corpus_and_still_picks_its_rate_on_its_own(tmp_path, settings):
    other = write_corpus(tmp_path / "other.txt", seed=1)
    settings |= {"eval.source": other, "eval.split": "all", "study.learning_rates": [0.01]}
    row, _ = rp.run_study(tmp_path, settings)
    assert (row["split"], row["tokens"]) == ("all", other.stat().st_size)
    assert f"tokens of {other}. The documents: other.txt" in page(tmp_path)
    assert ",validation," in (tmp_path / "runs" / row["run"] / "results.csv").read_text()


def test_the_page_opens_with_its_findings_and_one_figure_and_says_what_one_seed_leaves_out(study):
    folder, _ = study
    opening = page(folder).partition("<h2>")[0]
    assert opening.count("<img") == 1 and "<table" not in opening and "leave out what another seed" in opening
    assert 2 <= len(re.findall(r"\.( |$)", re.search('class="lead">(.*?)</p>', opening)[1])) <= 3
    assert all(row["copies"] and float(row["second_showing"]) > 0 for row in read_csv(folder / "tables/answers.csv"))


def test_one_seed_pairs_two_variants_by_document(study):
    folder, rows = study
    runs = {row["variant"]: row["run"] for row in rows}
    found = next(row for row in read_csv(folder / "tables/differences.csv") if row["minus"] == "narrow")
    by_block = [
        [
            float(x["sum"]) / float(x["weight"])
            for x in read_csv(folder / "runs" / runs[name] / "loss_by_document.csv")
            if x["length"] == found["length"]
        ]
        for name in (found["variant"], "narrow")
    ]
    interval = stats.ttest_rel(*by_block).confidence_interval()
    assert (float(found["low"]), float(found["high"])) == pytest.approx(interval) and "(one seed)" in found["verdict"]
    assert not any(row["best_rank"] for row in read_csv(folder / "tables/summary.csv"))
