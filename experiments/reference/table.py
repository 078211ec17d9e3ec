"""Prints the tables in README.md and docs/schemes.md from results/, and draws the figure that goes with them."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import matplotlib
import run
from matplotlib.figure import Figure

from relpos_jax import storage, tables
from relpos_jax.study import figures
from relpos_jax.study.analysis import BySeed, estimate, paired_difference, show

HERE = Path(__file__).parent

# Those in the short table and the figure.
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
    "text": "Text",
    "text_with_memory": "Text, with memory",
    "text_without_shift": "Text, with memory and no key shift",
    "majority": "Majority",
    "flip_flop": "Flip-flop",
    "lag": "Lag",
    "copy": "Copy",
}


class Results:
    """One part's, under its first protocol."""

    def __init__(self, name: str, part: run.Part) -> None:
        self.name, self.variants = name, list(part.settings["study"]["variants"])
        measured = part.settings["eval"]
        self.lengths, self.trained = sorted(measured["lengths"]), measured["lengths"][0]
        self.is_text = not part.settings["data"]["source"].startswith("task:")
        self.metric = "bits_per_byte" if self.is_text else "exact_match"
        self._protocol = measured["protocols"][0]
        self._scores, self._findings = (
            tables.read(storage.resolve(HERE / "results" / name / f"{each}.csv")) for each in ("scores", "findings")
        )

    def at(self, variant: str, length: int) -> BySeed:
        wanted = {"variant": variant, "protocol": self._protocol, "metric": self.metric, "length": length}
        rows = [row for row in self._scores if wanted.items() <= row.items() and row["value"] is not None]
        return {row["seed"]: row["value"] for row in rows}

    def change(self, variant: str, length: int) -> str:
        return show(paired_difference(self.at(variant, length), self.at(variant, self.trained)), "+z")

    def rate(self, variant: str) -> str:
        return next(row["learning_rate"] for row in self._scores if row["variant"] == variant)

    def copying(self, variant: str) -> str:
        """The probe's loss on the first showing and on the second."""
        rows = [row for row in self._findings if row["variant"] == variant]
        means = (statistics.fmean(float(row[f"{each}_showing"]) for row in rows) for each in ("first", "second"))
        return " to ".join(f"{nats:.1f}" for nats in means)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def whole_table(part: Results) -> str:
    others = [length for length in part.lengths if length != part.trained]

    def cells(variant: str) -> Iterator[str]:
        yield from (variant, part.rate(variant))
        if part.is_text:
            yield from (part.copying(variant), show(estimate(part.at(variant, part.trained))))
            yield from (part.change(variant, length) for length in others)
        else:
            yield from (show(estimate(part.at(variant, length))) for length in part.lengths)

    header = [f"At {length}" for length in part.lengths]
    if part.is_text:
        header = ["Copying", f"At {part.trained}", *(f"Change at {length:,}" for length in others)]
    return markdown(["Variant", "Rate", *header], (list(cells(each)) for each in part.variants))


def short_table(parts: list[Results]) -> str:
    columns = [(part, length) for part in parts for length in (part.trained, part.lengths[-1])]

    def cell(part: Results, variant: str, length: int) -> str:
        values = part.at(variant, length).values()
        return f"{statistics.fmean(values):.2f}" if values else "n/a"

    header = [f"{TITLES[part.name]}, at {n:,}" if n == part.trained else f"at {n:,}" for part, n in columns]
    rows = ([name, *(cell(part, variant, n) for part, n in columns)] for variant, name in MAIN.items())
    return markdown(["Scheme", *header], rows)


def draw_figure(parts: list[Results]) -> bytes:
    with matplotlib.rc_context(figures.STYLE | {"axes.prop_cycle": matplotlib.cycler(color=figures.COLOURS)}):
        figure = Figure(figsize=(2.2 + 4.2 * len(parts), 3.6), layout="constrained")
        for part, axes in zip(parts, figure.subplots(1, len(parts), squeeze=False)[0], strict=True):
            for variant, name in MAIN.items():
                means = {n: statistics.fmean(each.values()) for n in part.lengths if (each := part.at(variant, n))}
                axes.plot(list(means), list(means.values()), marker="o", label=name)
            axes.axvline(part.trained, color="#777", linestyle=":", label="Trained length")
            axes.set(title=TITLES[part.name], xscale="log", xlabel="length", ylabel=part.metric.replace("_", " "))
            axes.set_xticks(part.lengths, [f"{length:,}" for length in part.lengths])
            axes.minorticks_off()
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
        return figures.render(figure, "png")


def read_results() -> list[Results]:
    """Of the parts that have been run."""
    parts = run.read_parts(HERE / "two_cores.toml")
    return [Results(name, part) for name, part in parts.items() if (HERE / "results" / name).exists()]


def with_every_scheme(parts: list[Results]) -> list[Results]:
    return [part for part in parts if MAIN.keys() <= {*part.variants}]


def draw() -> list[str]:
    parts = read_results()
    return [short_table(with_every_scheme(parts)), *map(whole_table, parts)]


if __name__ == "__main__":
    print(*draw(), sep="\n\n")
    (HERE / "results/schemes.png").write_bytes(draw_figure(with_every_scheme(read_results())))
