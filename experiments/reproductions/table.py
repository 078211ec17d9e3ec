"""Prints the two tables in README.md, from the studies' results.csv files in results/."""

import math
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

from relpos_jax import storage, tables
from relpos_jax.study.analysis import estimate, show
from relpos_jax.tables import Row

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


def read(study: str, **cells: object) -> list[Row]:
    """The rows that have these cells. None if the study has not been run."""
    rows = tables.read(storage.resolve(RESULTS / f"{study}.csv"))
    return [row for row in rows if row["value"] is not None and cells.items() <= row.items()]


def by_seed(rows: list[Row]) -> dict[int, float]:
    """Each seed's mean."""
    seeds = sorted({row["seed"] for row in rows})
    return {seed: statistics.fmean(row["value"] for row in rows if row["seed"] == seed) for seed in seeds}


def nanogpt() -> Iterator[Line]:
    rows = [row for row in read("nanogpt", metric="bits_per_byte") if "random_windows=true" in row["variant"]]
    nats = {seed: bits * math.log(2) for seed, bits in by_seed(rows).items()}
    yield "[nanoGPT](nanogpt.toml)", "Loss on Tiny Shakespeare, in nats", "1.88", show(estimate(nats))


def huang() -> Iterator[Line]:
    """As theirs are, the means are over the seeds that solved the trained sizes."""
    for (task, positions), published in HUANG.items():
        if not (rows := read(task, metric="exact_match", scheme=positions)):
            continue
        trained, *longer = (
            by_seed([row for row in rows if row["length"] in sizes]) for sizes in (TRAINED, LONGER, LONGEST)
        )
        solved = [seed for seed, share in trained.items() if share >= 0.999]
        for sizes, scores, theirs in zip((LONGER, LONGEST), longer, published, strict=True):
            ours = show(estimate({seed: scores[seed] for seed in solved})) if solved else "not solved"
            if len(solved) < len(trained):
                ours += f" ({len(solved)} of {len(trained)} seeds)"
            what = f"`{task}` with `{positions}`: exact match at {sizes[0]} to {sizes[-1]}"
            yield f"[Huang et al.]({task}.toml)", what, f"{theirs:.3f}", ours


def gpt2() -> Iterator[Line]:
    for step, theirs in ((1, "5.2700"), (10, "0.3765")):
        (row,) = read("llm_c", step=step)
        yield "[llm.c](llm_c.py)", f"GPT-2's loss in step {step} of AdamW", theirs, f"{row['value']:.4f}"
    for metric, name, theirs in (("acc", "accuracy", "0.3256"), ("perplexity", "perplexity", "40.0554")):
        (ours,) = (row["value"] for row in read("lambada") if row["metric"].endswith(f"/{metric}"))
        yield "[lm-evaluation-harness](lambada.toml)", f"GPT-2's {name} on LAMBADA", theirs, f"{ours:.4f}"


def ratio(study: str, after: tuple[str, str, int], before: tuple[str, str, int]) -> str:
    """Of two perplexities, seed by seed. Each is given by its variant, protocol and length."""
    above, below = (
        by_seed(read(study, metric="perplexity", variant=variant, protocol=protocol, length=length))
        for variant, protocol, length in (after, before)
    )
    return show(estimate({seed: above[seed] / below[seed] for seed in above}))


def dai() -> Iterator[Line]:
    """As in the paper, a model with no memory is scored in a sliding window."""
    source = "[Dai et al.](dai.toml)"
    for scheme, theirs in (("xl", 26.8 / 29.0), ("shaw", 27.9 / 29.8)):
        ours = ratio("dai", (f"{scheme} memory_length=64", "memory", 128), (f"{scheme} memory_length=0", "sliding", 64))
        yield source, f"`{scheme}`: on 128 keys with memory, over on 64 without", f"{theirs:.2f}", ours
    for scheme, theirs in (("xl", "holds"), ("sinusoidal", "does not hold")):
        ours = ratio("dai", *((f"{scheme} memory_length=64", "memory", length) for length in (512, 128)))
        yield source, f"`{scheme}` with memory: at 4 times the trained length, over at that", theirs, ours


def press() -> Iterator[Line]:
    published = {"alibi": "0.93", "t5": "about 1.2", "rope": "about 1.8", "sinusoidal": "about 9"}
    for study, setting in (("press", ""), ("press_one_head", " with one head")):
        for scheme in (each for each in published if read(study, variant=each)):
            ours = ratio(study, *((scheme, "chunked", length) for length in (3512, 512)))
            what = f"`{scheme}`{setting}: at length 3,512, over at 512"
            yield f"[Press et al.]({study}.toml)", what, published[scheme], ours


def markdown(what: str, lines: Iterable[Line]) -> str:
    header = [("Source", what, "Theirs", "Ours"), ("---", "---", "--:", "--:")]
    return "\n".join(f"| {' | '.join(line)} |" for line in (*header, *lines))


def draw() -> list[str]:
    return [markdown("Result", [*nanogpt(), *gpt2(), *huang()]), markdown("Ratio of perplexities", [*dai(), *press()])]


if __name__ == "__main__":
    print(*draw(), sep="\n\n")
