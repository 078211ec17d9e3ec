"""Writes a study's results: CSV, Markdown and LaTeX tables, PDF figures, and one offline HTML page."""

import base64
import contextlib
import inspect
import itertools
import json
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jinja2
import matplotlib
from etils import epath

from relpos_jax import runtime, storage, tables
from relpos_jax.config.layering import Settings, flatten, spell
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.config import task_in
from relpos_jax.data.dataset import parts_of
from relpos_jax.data.tasks import TASKS
from relpos_jax.errors import printable
from relpos_jax.model.architectures import build
from relpos_jax.schemes.registry import module_to_import
from relpos_jax.study import analysis, figures, text_tables
from relpos_jax.study.analysis import Outcome
from relpos_jax.study.caveats import caveats
from relpos_jax.study.findings import Findings
from relpos_jax.study.summary import limits, summary
from relpos_jax.tables import Row

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class OwnCode(NamedTuple):
    """Names a user's scheme, model, optimizer or task. One from a notebook has no file and no source."""

    noun: str
    kind: str
    module: str

    @property
    def file(self) -> str | None:
        """Names the module for `imports`: by its name in a package, or else by its file. A script has neither."""
        if self.module == "__main__":
            return None
        return self.module if "." in self.module else getattr(sys.modules.get(self.module), "__file__", None)

    @property
    def source(self) -> str | None:
        with contextlib.suppress(OSError, TypeError, KeyError):
            return inspect.getsource(sys.modules[self.module])
        return None


class Rerun(NamedTuple):
    """Says how to run a study again. `settings` is a file for `--config`, whose relative paths count from `folder`."""

    settings: str
    folder: str
    own_code: list[OwnCode]


def make_rerun(settings: Settings, outcomes: Sequence[Outcome]) -> Rerun:
    used = [(noun, kind, module_to_import(code)) for x in outcomes for noun, kind, code in _code_of(x.variant.config)]
    own = [OwnCode(noun, kind, module) for noun, kind, module in dict.fromkeys(used) if module]
    imports = list(dict.fromkeys(each.file for each in own if each.file))
    stored = {"format_version": FORMAT_VERSION, **({"imports": imports} if imports else {}), **settings}
    return Rerun(json.dumps(stored, indent=2, default=str) + "\n", printable(os.getcwd()), own)


def _code_of(config: RunConfig) -> Iterator[tuple[str, str, object]]:
    """Yields the noun, the kind and the code of each registered part of a run."""
    yield from (("scheme", each.kind, type(each)) for each in config.model.schemes)
    yield "model", config.model.architecture, type(build(config.model))
    if config.train.steps:
        yield "optimizer", config.train.optimizer.kind, config.train.optimizer.factory
    tasks = map(task_in, (config.data.source, config.eval.source))
    yield from (("task", name, TASKS[name].draw) for name in tasks if name in TASKS)


_LABELS = ("variant", "scheme", "seed", "split", "protocol", "length")
_RESULTS: tuple[str, ...] = (*_LABELS, "metric", "value", "tokens", "changes", "learning_rate", "step", "corpus", "run")
_RESULTS += ("note", "longest_distance", "share_past_training", "low", "high", "share_trained_on")


def result_rows(outcomes: Sequence[Outcome]) -> list[Row]:
    """Returns the rows of results.csv."""
    return [{column: row.get(column) for column in _RESULTS} for each in outcomes for row in each.results.rows]


def write_outputs(root: epath.Path, outcomes: Sequence[Outcome], notices: Sequence[str], rerun: Rerun) -> None:
    """Writes all the outputs. `notices` are the warnings that were given on the way, which the page repeats."""
    new = {"rerun.json": rerun.settings, "results.csv": tables.to_csv(result_rows(outcomes), _RESULTS)}
    _keep_earlier_outputs(root, new)
    for name, text in new.items():
        storage.write(root / name, text)
    found = Findings(outcomes)
    _write_tables(root, outcomes, found)
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page's text is drawn by the browser.
        images = _write_figures(root / "figures", [each for each in outcomes if each.has_values], found)
    settings = [flatten(outcome.variant.config.to_settings()) for outcome in outcomes]
    common = {k: v for k, v in settings[0].items() if all(each.get(k, ...) == v for each in settings)}
    variants = [outcome.variant for outcome in outcomes]
    datasets = [d for each in variants for d in (*(data for *_, data in parts_of(each.dataset)), each.measured_on)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.globals |= {"show": analysis.show, "spell": lambda value: printable(spell(value)), "isnan": math.isnan}
    page = environment.get_template("report.html.jinja").render(
        outcomes=outcomes,
        seeds=list(dict.fromkeys(seed for outcome in outcomes for seed in outcome.metrics)),
        summary=summary(outcomes, found),
        limits=list(limits(outcomes)),
        found=found,
        images=images,
        caveats=[*notices, *caveats(outcomes, found.tables)],
        rerun=rerun,
        trained_by=_trained_by(outcomes),
        datasets=list({each.fingerprint: each for each in datasets}.values()),
        common={key: value for key, value in common.items() if key != "train.seed"},
        particular=[{k: v for k, v in each.items() if k not in common and v is not None} for each in settings],
        scored=list(dict.fromkeys(outcome.variant.evaluator.describe() for outcome in outcomes if outcome.measured)),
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
    log.info("The tables and the report that were here are kept in %s.", place)


def _trained_by(outcomes: Sequence[Outcome]) -> dict[str, list[str]]:
    """Lists the runs under each set of versions, devices and backend that trained any of their steps."""
    return analysis.grouped(
        (", ".join(f"{name} {value}" for name, value in software.items()) or "no record", f"{outcome.name} {seed}")
        for outcome in outcomes
        for seed, record in outcome.records.items()
        for software in ([stretch.software or {} for stretch in record.stretches] if record else [{}])
    )


def _write_tables(root: epath.Path, outcomes: Sequence[Outcome], found: Findings) -> None:
    curves = [row for outcome in outcomes for row in outcome.results.by_position]
    by_position = (*_LABELS, "position", "metric", "value", "tokens")
    storage.write(root / "loss_by_position.csv", tables.to_csv(curves, by_position))
    interval = ("corpus", "split", "protocol", "length", "metric", "mean", "low", "high", "seeds")
    tested = ("variant", "minus", *interval, "verdict", "p", "holm_p", "holm_verdict", "keys", "minus_keys")
    ranked = ("variant", *interval, "rank", "best_rank", "worst_rank", "note")
    answers = ("variant", "corpus", "rank", "learned", "seeds", "protocol", "holds_to", "gains", "gain_length", "gain")
    probed = ("copies", "first_showing", "second_showing")
    shown = [*found.finding_tables, *found.score_tables]
    files = {
        "answers.csv": tables.to_csv(found.answer_rows(), (*answers, *probed, "note")),
        "summary.csv": tables.to_csv(found.summary_rows(), ranked),
        "differences.csv": tables.to_csv(found.difference_rows(), tested),
        "summary.md": text_tables.as_markdown(shown),
        "summary.tex": text_tables.as_latex(shown),
    }
    for name, text in files.items():
        storage.write(root / "tables" / name, text)


def _write_figures(folder: epath.Path, outcomes: Sequence[Outcome], found: Findings) -> dict[str, str]:
    """Writes each figure as a PDF, and returns it as the address of an image that holds itself."""
    drawn = {
        "main": figures.main(outcomes, found.main_table),
        "length": figures.by_length(outcomes, found.tables),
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
                (folder / f"{name}.{kind}").unlink(missing_ok=True)  # An earlier study may have left one.
            continue
        images[name] = "data:image/svg+xml;base64," + base64.b64encode(figures.render(figure, "svg")).decode()
        for kind in ("pdf", "png") if name in ("main", "length", "depth") else ("pdf",):
            storage.write(folder / f"{name}.{kind}", figures.render(figure, kind))
    return images
