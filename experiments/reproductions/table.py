"""Prints the table in README.md, from the studies' results.csv files in results/."""

import csv
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

from relpos_jax.study.analysis import estimate, show

RESULTS = Path(__file__).parent / "results"

TRAINED, LONGER, LONGEST = range(1, 51), range(51, 101), range(101, 151)

# Huang et al.'s exact match at the sizes LONGER and LONGEST, by task and positions.
HUANG = {
    ("binary_majority", "none"): (1.000, 1.000),
    ("binary_majority", "learned"): (1.000, 1.000),
    ("majority", "none"): (0.999, 0.985),
    ("unique_copy", "learned"): (0.999, 0.987),
    ("sort", "none"): (0.998, 0.806),
    ("binary_copy", "learned"): (0.256, 0.000),
}

Line = tuple[str, str, str, str]


def read(study: str, metric: str) -> list[dict[str, str]]:
    """No rows if the study has not been run."""
    path = RESULTS / f"{study}.csv"
    rows = csv.DictReader(path.read_text("utf-8").splitlines()) if path.exists() else []
    return [row for row in rows if row["metric"] == metric and row["value"]]


def by_seed(rows: list[dict[str, str]], lengths: range) -> dict[int, float]:
    """Each seed's mean over these lengths."""
    rows = [row for row in rows if int(row["length"]) in lengths]
    seeds = sorted({row["seed"] for row in rows})
    return {int(seed): statistics.fmean(float(row["value"]) for row in rows if row["seed"] == seed) for seed in seeds}


def nanogpt() -> Iterator[Line]:
    bits = by_seed(read("nanogpt", "bits_per_byte"), range(64, 65))
    nats = {seed: each * math.log(2) for seed, each in bits.items()}
    yield "[nanoGPT](nanogpt.toml)", "Loss on Tiny Shakespeare, in nats", "1.88", show(estimate(nats))


def huang() -> Iterator[Line]:
    """As theirs are, the means are over the seeds that solved the trained sizes."""
    for (task, positions), published in HUANG.items():
        if not (rows := [row for row in read(task, "exact_match") if row["scheme"] == positions]):
            continue
        trained = by_seed(rows, TRAINED)
        solved = [seed for seed, share in trained.items() if share >= 0.999]
        for sizes, theirs in zip((LONGER, LONGEST), published, strict=True):
            scores = by_seed(rows, sizes)
            ours = show(estimate({seed: scores[seed] for seed in solved}))
            if len(solved) < len(trained):
                ours += f" ({len(solved)} of {len(trained)} seeds)"
            what = f"`{task}` with `{positions}`: exact match at {sizes[0]} to {sizes[-1]}"
            yield f"[Huang et al.]({task}.toml)", what, f"{theirs:.3f}", ours


def draw() -> str:
    lines = [("Source", "Result", "Theirs", "Ours"), ("---", "---", "--:", "--:"), *nanogpt(), *huang()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    print(draw())
