"""Writes a study's results: CSV, Markdown and LaTeX tables, PDF figures, and one offline HTML page."""

import base64
import functools
import itertools
import logging
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple, Self

import jinja2
import matplotlib
from etils import epath

from relpos_jax import runtime, storage, tables
from relpos_jax.errors import printable
from relpos_jax.evaluation.metrics import BITS_PER_BYTE, EXACT_MATCH
from relpos_jax.evaluation.results import Results
from relpos_jax.runs.settings import flatten, spell
from relpos_jax.study import answers, comparisons, figures, sheets, summary
from relpos_jax.study.answers import Answer
from relpos_jax.study.cautions import cautions
from relpos_jax.study.outcome import Outcome
from relpos_jax.study.rerun import Rerun
from relpos_jax.study.sheets import Sheet
from relpos_jax.study.summary import Table
from relpos_jax.tables import Row

log = logging.getLogger(__name__)

_LABELS = ("variant", "scheme", "seed", "split", "protocol", "length")
_RESULTS: tuple[str, ...] = (
    *_LABELS,
    "metric",
    "value",
    "tokens",
    "changes",
    "learning_rate",
    "step",
    "corpus",
    "run",
    "note",
)
_RESULTS += ("longest_distance", "share_past_training", "low", "high")


def result_rows(outcomes: Sequence[Outcome]) -> list[Row]:
    """The rows of results.csv."""
    rows = [row for each in outcomes for row in each.results.rows if row["protocol"] not in each.variant.unasked]
    return [{column: row.get(column) for column in _RESULTS} for row in rows]


class Findings(NamedTuple):
    """`answers` are by variant. `names` are the corpora's, by fingerprint."""

    tables: list[Table]
    answers: dict[str, Answer]
    names: dict[str, str]

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Self:
        names = {o.variant.measured_on.fingerprint[:12]: o.variant.measured_on.name for o in outcomes}
        results = Results.join([outcome.results for outcome in outcomes])
        made = summary.make_tables(results.rows, names, results.by_document)
        found = {outcome.name: answers.find_answer(outcome, made) for outcome in outcomes}
        for table in (each for each in made if each.metric in (BITS_PER_BYTE, EXACT_MATCH)):
            by_length = comparisons.ranks(table, found)
            for name in table.values:
                found[name].ranks[table.protocol] = {length: ranks.get(name) for length, ranks in by_length.items()}
        return cls(made, found, names)

    @property
    def answer_sheets(self) -> list[Sheet]:
        return answers.answer_sheets(list(self.answers.values()), self.names)

    @property
    def score_sheets(self) -> list[Sheet]:
        return [table.sheet() for table in self.tables]


def write_outputs(root: epath.Path, outcomes: Sequence[Outcome], notices: Sequence[str], rerun: Rerun) -> None:
    """`notices` are the warnings that were given on the way, which the page repeats."""
    _keep_earlier_outputs(root, {"rerun.json": rerun.settings, "results.csv": _results_csv(outcomes)})
    storage.write(root / "rerun.json", rerun.settings)
    findings = Findings.of(outcomes)
    results = findings.tables
    _write_tables(root, outcomes, findings)
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page's text is drawn by the browser.
        images = _write_figures(root / "figures", outcomes, results)
    settings = [flatten(outcome.variant.config.to_settings()) for outcome in outcomes]
    common = {k: v for k, v in settings[0].items() if all(each.get(k, ...) == v for each in settings)}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.globals |= {
        "show": summary.show,
        "compare": functools.partial(comparisons.compare, answers=findings.answers),
        "ranked": functools.partial(comparisons.ranked, answers=findings.answers),
        "ranks": functools.partial(comparisons.ranks, answers=findings.answers),
        "spell": lambda value: printable(spell(value)),
        "isnan": math.isnan,
    }
    page = environment.get_template("report.html.jinja").render(
        outcomes=outcomes,
        seeds=list(dict.fromkeys(seed for outcome in outcomes for seed in outcome.metrics)),
        tables=results,
        answers=findings.answers,
        answer_sheets=findings.answer_sheets,
        images=images,
        cautions=[*notices, *cautions(outcomes, results)],
        rerun=rerun,
        trained_by=_trained_by(outcomes),
        datasets=list(
            {d.fingerprint: d for o in outcomes for d in (o.variant.dataset, o.variant.measured_on)}.values()
        ),
        common={key: value for key, value in common.items() if key != "train.seed"},
        particular=[{k: v for k, v in each.items() if k not in common and v is not None} for each in settings],
        scored=list(dict.fromkeys(outcome.variant.evaluator.describe() for outcome in outcomes)),
        software=runtime.describe(),
    )
    storage.write(root / "report.html", page)


def _keep_earlier_outputs(root: epath.Path, new: dict[str, str]) -> None:
    """Copies what another study wrote here to earlier/N/, unless these files are the same."""
    old = {name: (root / name).read_bytes() for name in new if (root / name).exists()}
    if all(content == new[name].encode(errors="backslashreplace") for name, content in old.items()):
        return
    place = next(each for n in itertools.count(1) if not (each := root / "earlier" / str(n)).exists())
    names = [*new, "loss_by_position.csv", "report.html"]
    for folder in (each for each in ("tables", "figures") if (root / each).exists()):
        names += [f"{folder}/{path.name}" for path in (root / folder).iterdir() if not path.is_dir()]
    for name in (name for name in names if (root / name).exists()):
        storage.write(place / name, (root / name).read_bytes())
    log.info("The tables and the report that were here are kept in %s", place)


def _results_csv(outcomes: Sequence[Outcome]) -> str:
    return tables.to_csv(result_rows(outcomes), _RESULTS)


def _trained_by(outcomes: Sequence[Outcome]) -> dict[str, list[str]]:
    """The runs, under each set of versions, devices and backend that trained any of their steps."""
    runs: dict[str, list[str]] = {}
    for outcome in outcomes:
        for seed, record in outcome.records.items():
            for software in [stretch.software for stretch in record.stretches] if record else [None]:
                described = ", ".join(f"{name} {value}" for name, value in (software or {}).items())
                runs.setdefault(described or "no record", []).append(f"{outcome.name} {seed}")
    return runs


def _write_tables(root: epath.Path, outcomes: Sequence[Outcome], findings: Findings) -> None:
    curves = [row for outcome in outcomes for row in outcome.results.by_position]
    storage.write(root / "results.csv", _results_csv(outcomes))
    by_position = (*_LABELS, "position", "metric", "value", "tokens")
    storage.write(root / "loss_by_position.csv", tables.to_csv(curves, by_position))
    interval = ("corpus", "split", "protocol", "length", "metric", "mean", "low", "high", "seeds")
    tested = ("variant", "minus", *interval, "verdict", "p", "holm_p", "holm_verdict")
    ranked = ("variant", *interval, "rank", "best_rank", "worst_rank")
    every_sheet = [*findings.answer_sheets, *findings.score_sheets]
    files = {
        "answers.csv": tables.to_csv(answers.answer_rows(list(findings.answers.values())), answers.COLUMNS),
        "summary.csv": tables.to_csv(comparisons.summary_rows(findings.tables, findings.answers), ranked),
        "differences.csv": tables.to_csv(comparisons.difference_rows(findings.tables, findings.answers), tested),
        "summary.md": sheets.as_markdown(every_sheet),
        "summary.tex": sheets.as_latex(every_sheet),
    }
    for name, text in files.items():
        storage.write(root / "tables" / name, text)


def _write_figures(folder: epath.Path, outcomes: Sequence[Outcome], results: list[Table]) -> dict[str, str]:
    """Writes each figure as a PDF, and returns it as the address of an image that holds itself."""
    drawn = {
        "length": figures.by_length(outcomes, results),
        "depth": figures.by_depth(outcomes),
        "position": figures.by_position(outcomes),
        "training": figures.training_curves(outcomes),
        "bias": figures.by_distance(outcomes, "bias", "position score"),
        "attention": figures.by_distance(outcomes, "attention", "log10 of the mean weight"),
    }
    images = {}
    for name, figure in drawn.items():
        if figure is None:
            for kind in ("pdf", "png"):
                (folder / f"{name}.{kind}").unlink(missing_ok=True)  # An earlier study's.
            continue
        images[name] = "data:image/svg+xml;base64," + base64.b64encode(figures.render(figure, "svg")).decode()
        for kind in ("pdf", "png") if name in ("length", "depth") else ("pdf",):
            storage.write(folder / f"{name}.{kind}", figures.render(figure, kind))
    return images
