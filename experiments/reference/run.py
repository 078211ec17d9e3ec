"""Runs the reference comparison, or some of its parts. Run it again to resume.

Each variant trains its first seed at every rate, and its other seeds at the one that was best on validation.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from relpos_jax import storage, tables
from relpos_jax.config.layering import Settings, merge, nest

# What a part's study writes, and what it is called among the results.
KEPT = {"results.csv": "{}.csv", "tables/answers.csv": "{}_answers.csv", "figures/length.png": "{}.png"}


def read_parts(plan: Path) -> dict[str, Settings]:
    """The settings of each part's study."""
    written = tomllib.loads(plan.read_text("utf-8"))
    parts = {}
    for name, own in written["parts"].items():
        left_out = own.pop("without", [])
        parts[name] = settings = merge(nest(written["shared"]), nest(own))
        variants = settings["study"]["variants"]
        settings["study"]["variants"] = {each: variants[each] for each in variants if each not in left_out}
    return parts


def run_study(workdir: Path, settings: Settings) -> None:
    workdir.mkdir(parents=True, exist_ok=True)
    config = workdir / "study.json"
    config.write_text(json.dumps(settings), "utf-8")
    command = [sys.executable, "-m", "relpos_jax", "study", "--config", config, "--workdir", workdir]
    if status := subprocess.call(command):
        sys.exit(status)


def run_part(workdir: Path, settings: Settings) -> None:
    run_study(workdir, merge(settings, {"study": {"seeds": settings["study"]["seeds"][:1]}}))
    shutil.copy(workdir / "report.html", workdir / "sweep.html")  # The next study has no sweep to report.
    rows = tables.read(storage.resolve(workdir / "results.csv"))
    best_rates = {row["variant"]: float(row["learning_rate"]) for row in rows}
    variants = {name: {"train": {"learning_rate": rate}} for name, rate in best_rates.items()}
    run_study(workdir, merge(settings, {"study": {"learning_rates": None, "variants": variants}}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("parts", nargs="*", help="the default is all")
    parser.add_argument("--workdir", type=Path, default=Path("runs/reference"))
    arguments = parser.parse_args()

    parts = read_parts(arguments.plan)
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"The plan has no part {min(unknown)!r}. It has {', '.join(parts)}.")
    results = arguments.workdir / "results"
    results.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts or parts:
        run_part(arguments.workdir / name, parts[name])
        for written, kept in KEPT.items():
            shutil.copy(arguments.workdir / name / written, results / kept.format(name))


if __name__ == "__main__":
    main()
