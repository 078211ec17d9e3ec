"""Runs the reference comparison, or some of its parts. Run it again to resume.

A variant's first seed trains at more and more learning rates, until the best on validation is not at an edge. Its
other seeds then train at that rate, and only then is the test split scored.
"""

import argparse
import json
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import repeated_words

from relpos_jax import storage, tables
from relpos_jax.config.layering import Settings, merge, nest
from relpos_jax.evaluation.metrics import BITS_PER_BYTE, EXACT_MATCH, TOKEN_ACCURACY
from relpos_jax.tables import Row

RATE_FACTOR = 2  # Between a rate and the next.


class Part(NamedTuple):
    """A study. With a `warm_up`, each run goes on from one that trained on repeated words with those settings."""

    settings: Settings
    warm_up: Settings | None


def read_parts(plan: Path) -> dict[str, Part]:
    written = tomllib.loads(plan.read_text("utf-8"))
    parts = {}
    for name, own in written["parts"].items():
        groups, warm_up = own.pop("variants"), own.pop("warm_up", None)
        variants = {each: changes for group in groups for each, changes in written["variants"][group].items()}
        settings = merge(nest(written["shared"][own.pop("shared")]), nest(own | {"study.variants": variants}))
        parts[name] = Part(settings, warm_up)
    return parts


def run_study(workdir: Path, settings: Settings) -> list[Row]:
    """In a process of its own, which gives back its memory."""
    workdir.mkdir(parents=True, exist_ok=True)
    config = workdir / "study.json"
    config.write_text(json.dumps(settings), "utf-8")
    command = [sys.executable, "-m", "relpos_jax", "study", "--config", config, "--workdir", workdir]
    if status := subprocess.call(command):
        sys.exit(status)
    return tables.read(storage.resolve(workdir / "results.csv"))


def with_study(settings: Settings, **options: object) -> Settings:
    return settings | {"study": settings["study"] | options}


def changed(settings: Settings, changes: dict[str, Settings]) -> Settings:
    """With changes to each variant, by its name."""
    return merge(settings, {"study": {"variants": changes}})


def at_rate(rate: float) -> Settings:
    return {"train": {"learning_rate": rate}}


def validate(workdir: Path, settings: Settings, trials: list[tuple[str, float]]) -> list[Row]:
    """The first seed of each variant at each rate, under the first protocol at the first length: the trained one."""
    by_name = {f"{name} at {rate:g}": (name, rate) for name, rate in trials}
    variants = settings["study"]["variants"]
    variants = {each: merge(variants[name], at_rate(rate)) for each, (name, rate) in by_name.items()}
    scored = {key: settings["eval"][key][:1] for key in ("protocols", "lengths")} | {"split": "validation"}
    trial = with_study(merge(settings, {"eval": scored}), variants=variants, seeds=settings["study"]["seeds"][:1])
    sweep = []
    for row in run_study(workdir, trial):
        name, rate = by_name[row["variant"]]
        if row["length"] == scored["lengths"][0]:
            sweep.append({"variant": name, "learning_rate": rate, "metric": row["metric"], "value": row["value"]})
    return sweep


def best_rate(sweep: list[Row], variant: str) -> float:
    """Token accuracy breaks a tie, and then the order of trial. A run that diverged has no value."""
    costs: dict[float, list[float]] = {}
    for metric in (BITS_PER_BYTE, EXACT_MATCH, TOKEN_ACCURACY):
        for row in sweep:
            if (row["variant"], row["metric"]) == (variant, metric.name):
                cost = float("inf") if row["value"] is None else metric.cost(row["value"])
                costs.setdefault(float(row["learning_rate"]), []).append(cost)
    return min(costs, key=costs.__getitem__)


def untried_neighbours(sweep: list[Row], variant: str) -> list[float]:
    best = best_rate(sweep, variant)
    tried = {float(row["learning_rate"]) for row in sweep if row["variant"] == variant}
    return [rate for rate in (best / RATE_FACTOR, best * RATE_FACTOR) if rate not in tried]


def sweep_rates(workdir: Path, settings: Settings) -> list[Row]:
    """From `train.learning_rate` outwards."""
    variants, first = settings["study"]["variants"], settings["train"]["learning_rate"]
    trials = [(name, rate) for name in variants for rate in (first, first / RATE_FACTOR, first * RATE_FACTOR)]
    sweep: list[Row] = []
    while trials:
        sweep += validate(workdir, settings, trials)
        trials = [(name, rate) for name in variants for rate in untried_neighbours(sweep, name)]
    return sweep


def at_best_rates(settings: Settings, sweep: list[Row]) -> Settings:
    return changed(settings, {name: at_rate(best_rate(sweep, name)) for name in settings["study"]["variants"]})


def warm_up(workdir: Path, part: Part) -> tuple[list[Settings], list[Row]]:
    """A study for each seed, whose variants start from that seed's warmed-up runs. Also the warm-up's own sweep."""
    data = repeated_words.write(workdir, part.settings["data"])
    settings = merge(part.settings | {"data": data}, nest(part.warm_up or {}))
    sweep = sweep_rates(workdir, settings)
    rows = run_study(workdir, at_best_rates(settings, sweep))
    text = {key: value for key, value in part.settings["data"].items() if key != "tokenizer"}  # The runs bring it.

    def of_seed(seed: int) -> Settings:
        starts = {
            row["variant"]: {"init_from": str(workdir / "runs" / row["run"])} for row in rows if row["seed"] == seed
        }
        return with_study(changed(part.settings | {"data": text}, starts), seeds=[seed])

    return [of_seed(seed) for seed in part.settings["study"]["seeds"]], sweep


def run_part(workdir: Path, part: Part) -> dict[str, list[Row]]:
    """Its tables, by name."""
    studies, kept = [part.settings], {}
    if part.warm_up:
        studies, kept["warm_up_sweep"] = warm_up(workdir / "warm_up", part)
    kept |= {"sweep": sweep_rates(workdir, studies[0]), "scores": [], "findings": []}
    for settings in studies:
        kept["scores"] += run_study(workdir, at_best_rates(settings, kept["sweep"]))
        kept["findings"] += tables.read(storage.resolve(workdir / "tables/answers.csv"))
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("parts", nargs="*", help="the default is all")
    parser.add_argument("--workdir", type=Path, default=Path("runs/reference"))
    arguments = parser.parse_args()

    parts = read_parts(arguments.plan)
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"The plan has no part {min(unknown)!r}. It has {', '.join(parts)}.")
    for name in arguments.parts or parts:
        for table, rows in run_part(arguments.workdir / name, parts[name]).items():
            path = storage.resolve(arguments.workdir / "results" / name / f"{table}.csv")
            storage.write(path, tables.to_csv(rows, list(rows[0])))


if __name__ == "__main__":
    main()
