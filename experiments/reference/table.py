"""From results/, prints the tables in docs/schemes.md, and writes their figure and the page of all results."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib
import run
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from relpos_jax import storage, tables
from relpos_jax.study import figures
from relpos_jax.study.analysis import BySeed, estimate, paired_difference, show

HERE = Path(__file__).parent

# Those in the short tables and the figure.
MAIN = {
    "shaw": "Shaw",
    "xl": "Transformer-XL",
    "t5": "T5",
    "alibi": "ALiBi",
    "rope": "RoPE",
    "fox": "Forgetting Transformer",
    "none": "No positions",
    "sinusoidal": "Sinusoidal",
}
TITLES = {
    "text": "Text, no memory",
    "text_with_memory": "Text, with memory",
    "text_without_shift": "Text, with memory, no key shift",
    "majority": "Majority",
    "flip_flop": "Flip-flop",
    "lag": "Lag",
    "copy": "Copy",
}
# A short table has the longest length, except where nearly every scheme scores 0 at that.
SHOWN_LENGTHS = {"copy": 12}
INTRODUCTION = """# All results

`table.py` writes this page from the files beside it. [The method](../README.md) says how they were made.

- **On text,** scores are bits per byte, so lower is better. A change is from the score at the trained length, seed by
  seed. Intervals are 95%, over three seeds. "Copying" is [the probe's](../../../docs/studies.md#findings) loss in nats
  on random tokens, at their first showing and at their second. An even guess scores under 7.
- **With no memory,** text is scored in chunks, and longer chunks gain just by having fewer cold starts.
  [The context gain](../../../docs/studies.md#the-use-of-context) leaves that out. It is in bits a token, and higher is
  better.
- **On a task,** scores are exact match, so higher is better. A run tends to solve a size or to fail at it, so the
  brackets give the worst seed and the best. The first size is the trained one.
- "n/a" is a length that the scheme cannot reach."""


class Results:
    """One part's, under its first protocol."""

    def __init__(self, name: str, part: run.Part) -> None:
        self.title, self.variants = TITLES[name], list(part.settings["study"]["variants"])
        measured = part.settings["eval"]
        self.lengths, self.trained = sorted(measured["lengths"]), measured["lengths"][0]
        self.longer = SHOWN_LENGTHS.get(name, self.lengths[-1])
        self.is_text = not part.settings["data"]["source"].startswith("task:")
        self.metric = "bits_per_byte" if self.is_text else "exact_match"
        self._protocol, self.has_context_gain = measured["protocols"][0], "context" in measured["protocols"]
        self._scores, self._findings = (
            tables.read(storage.resolve(HERE / "results" / name / f"{each}.csv")) for each in ("scores", "findings")
        )

    def at(self, variant: str, length: int) -> BySeed:
        return self._by_seed(variant=variant, protocol=self._protocol, metric=self.metric, length=length)

    def context_gain(self, variant: str) -> str:
        return show(estimate(self._by_seed(variant=variant, metric="context_gain", length=self.lengths[-1])), "+z")

    def _by_seed(self, **wanted: object) -> BySeed:
        rows = [row for row in self._scores if wanted.items() <= row.items() and row["value"] is not None]
        return {row["seed"]: row["value"] for row in rows}

    def mean(self, variant: str, length: int) -> str:
        values = self.at(variant, length).values()
        return f"{statistics.fmean(values):.2f}" if values else "n/a"

    def mean_and_range(self, variant: str, length: int) -> str:
        ends = [f"{value:.2f}" for value in sorted(self.at(variant, length).values())]
        return self.mean(variant, length) + (f" ({ends[0]} to {ends[-1]})" if len(set(ends)) > 1 else "")

    def change(self, variant: str, length: int) -> str:
        return show(paired_difference(self.at(variant, length), self.at(variant, self.trained)), "+z")

    def rate(self, variant: str) -> str:
        return next(row["learning_rate"] for row in self._scores if row["variant"] == variant)

    def copying(self, variant: str) -> str:
        """The probe's loss on the first showing and on the second."""
        rows = [row for row in self._findings if row["variant"] == variant and row["protocol"] == self._protocol]
        means = (statistics.fmean(float(row[f"{each}_showing"]) for row in rows) for each in ("first", "second"))
        return " to ".join(f"{nats:.1f}" for nats in means)


def read_results() -> list[Results]:
    parts = run.read_parts(HERE / "two_cores.toml")
    return [Results(name, part) for name, part in parts.items()]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def text_table(part: Results) -> str:
    def row(variant: str) -> dict[str, str]:
        cells = {"Variant": variant, "Rate": part.rate(variant), "Copying": part.copying(variant)}
        cells[f"At {part.trained}"] = show(estimate(part.at(variant, part.trained)))
        cells |= {f"Change at {n:,}": part.change(variant, n) for n in part.lengths if n != part.trained}
        if part.has_context_gain:
            cells[f"Context gain at {part.lengths[-1]:,}"] = part.context_gain(variant)
        return cells

    rows = [row(variant) for variant in part.variants]
    return markdown(list(rows[0]), (list(cells.values()) for cells in rows))


def task_table(part: Results) -> str:
    rows = ([each, part.rate(each), *(part.mean_and_range(each, n) for n in part.lengths)] for each in part.variants)
    return markdown(["Variant", "Rate", *(f"At {length}" for length in part.lengths)], rows)


def page_of_all(parts: list[Results]) -> str:
    sections = (f"## {part.title}\n\n{(text_table if part.is_text else task_table)(part)}" for part in parts)
    return "\n\n".join([INTRODUCTION, *sections]) + "\n"


def short_table(parts: list[Results]) -> str:
    """At the trained length, and at a longer one."""
    header = [f"{part.title}: {part.trained:,} → {part.longer:,}" for part in parts]

    def cell(part: Results, variant: str) -> str:
        ends = (part.mean(variant, length) for length in (part.trained, part.longer))
        return " → ".join(ends) if variant in part.variants else "not run"

    return markdown(["Scheme", *header], ([name, *(cell(part, each) for part in parts)] for each, name in MAIN.items()))


def on_text_and_on_tasks(parts: list[Results]) -> list[list[Results]]:
    return [[part for part in parts if part.is_text == is_text] for is_text in (True, False)]


def plot(axes: Axes, part: Results) -> None:
    for (variant, name), colour, marker in zip(MAIN.items(), figures.COLOURS, figures.MARKERS, strict=True):
        means = {n: statistics.fmean(each.values()) for n in part.lengths if (each := part.at(variant, n))}
        axes.plot(list(means), list(means.values()), color=colour, marker=marker, label=name)
    axes.axvline(part.trained, color="#777", linestyle=":", label="Trained length")
    axes.set(title=part.title, xscale="log", ylabel=part.metric.replace("_", " "))
    axes.set(xlabel="length" if part.is_text else "size")
    axes.set_xticks(part.lengths, [f"{length:,}" for length in part.lengths])
    axes.minorticks_off()


def draw_figure(groups: list[list[Results]]) -> bytes:
    """A row for each group."""
    with matplotlib.rc_context(figures.STYLE):
        figure = Figure(figsize=(10, 0.6 + 3.2 * len(groups)), layout="constrained")
        for group, row in zip(groups, figure.subfigures(len(groups), squeeze=False)[:, 0], strict=True):
            for part, axes in zip(group, row.subplots(1, len(group), sharey=True, squeeze=False)[0], strict=True):
                plot(axes, part)
                axes.label_outer()
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
        return figures.render(figure, "png")


def draw() -> list[str]:
    return [short_table(group) for group in on_text_and_on_tasks(read_results())]


if __name__ == "__main__":
    print(*draw(), sep="\n\n")
    (HERE / "results/README.md").write_text(page_of_all(read_results()), "utf-8")
    (HERE / "results/schemes.png").write_bytes(draw_figure(on_text_and_on_tasks(read_results())))
