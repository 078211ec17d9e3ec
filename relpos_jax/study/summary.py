"""Results as tables of variants by lengths, in plain text, Markdown and LaTeX."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from relpos_jax.evaluation.evaluators import HEADLINES
from relpos_jax.evaluation.metrics import Metric
from relpos_jax.study.statistics import Estimate, estimate, paired_difference
from relpos_jax.tables import Row

GAP = "n/a"

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


@dataclasses.dataclass
class Table:
    """One metric under one protocol on one corpus: for each variant and length, each seed's value."""

    metric: Metric
    protocol: str
    split: str
    corpus: str
    title: str = ""
    values: dict[str, dict[int, dict[int, float]]] = dataclasses.field(default_factory=dict)
    notes: dict[str, None] = dataclasses.field(default_factory=dict)
    seeds: dict[int, None] = dataclasses.field(default_factory=dict)
    caps: dict[str, None] = dataclasses.field(default_factory=dict)

    @property
    def method(self) -> str:
        """What the cells are, for a table that is copied out of the report."""
        seeds = ", ".join(map(str, self.seeds))
        method = f"Means over the seeds {seeds}, with 95% Student-t intervals."
        if len(self.seeds) == 1:
            method = f"One seed ({seeds}), so there is no interval."
        return f"{method} Scored: {' or '.join(self.caps) or 'nothing'}."

    @property
    def lengths(self) -> list[int]:
        return sorted({length for by_length in self.values.values() for length in by_length})

    def estimate(self, variant: str, length: int) -> Estimate | None:
        return estimate(self.values[variant].get(length, {}))

    def difference(self, a: str, b: str, length: int) -> Estimate | None:
        return paired_difference(self.values[a].get(length, {}), self.values[b].get(length, {}))

    def best(self, length: int) -> float | None:
        means = [each.mean for variant in self.values if (each := self.estimate(variant, length))]
        return min(means, key=self.metric.cost, default=None)

    def cells(self) -> list[list[str]]:
        """The header, then a row for each variant."""
        rows = [[variant, *(show(self.estimate(variant, n)) for n in self.lengths)] for variant in self.values]
        return [["variant", *map(str, self.lengths)], *rows]


def make_tables(rows: Sequence[Row], names: dict[str, str] | None = None) -> list[Table]:
    """The tables of the headline metrics. `names` are the corpora's, by fingerprint."""
    tables: dict[tuple[Metric, str, str, str], Table] = {}
    for row in (row for row in rows if row["metric"] in HEADLINES):
        key = (HEADLINES[row["metric"]], row["protocol"], row["split"], row["corpus"])
        table = tables.setdefault(key, Table(*key))
        by_seed = table.values.setdefault(row["variant"], {}).setdefault(row["length"], {})
        table.seeds[row["seed"]] = None
        if row["value"] is None:
            table.notes[f"{row['variant']}, length {row['length']}: {row['note']}"] = None
        else:
            by_seed[row["seed"]] = row["value"]
            table.caps[_cap(row)] = None
    several = len({table.corpus for table in tables.values()}) > 1
    for table in tables.values():
        corpus = f" of {(names or {}).get(table.corpus, table.corpus)}" if several else ""
        part = "the whole source" if table.split == "all" else f"{table.split} split"
        table.title = f"{table.metric.label.capitalize()} by length, {table.protocol}, {part}{corpus}"
    return list(tables.values())


def _cap(row: Row) -> str:
    if found := re.search(r"eval\.max_tokens=(\d+)", row["changes"]):
        return f"the first {int(found[1]):,} tokens (eval.max_tokens)"
    if found := re.search(r"eval\.problems=(\d+)", row["changes"]):
        return f"{int(found[1]):,} problems of each size"
    return "every token"


def show(value: Estimate | None, sign: str = "") -> str:
    if value is None:
        return GAP
    return f"{value.mean:{sign}.3f}" + ("" if value.margin is None else f" ± {value.margin:.3f}")


def verdict(difference: Estimate) -> str:
    if difference.separated:
        return "higher" if difference.mean > 0 else "lower"
    return "not separated" + (" (one seed)" if difference.margin is None else "")


def summary_rows(tables: Sequence[Table]) -> Iterator[Row]:
    for table in tables:
        for variant, length in itertools.product(table.values, table.lengths):
            yield _row(table, length, table.estimate(variant, length), variant=variant)


def difference_rows(tables: Sequence[Table]) -> Iterator[Row]:
    for table in tables:
        for (a, b), length in itertools.product(itertools.combinations(table.values, 2), table.lengths):
            if difference := table.difference(a, b, length):
                yield _row(table, length, difference, variant=a, minus=b) | {"verdict": verdict(difference)}


def _row(table: Table, length: int, value: Estimate | None, **names: str) -> Row:
    mean, margin, count = value or (None, None, 0)
    low, high = (None, None) if mean is None or margin is None else (mean - margin, mean + margin)
    label = {"corpus": table.corpus, "split": table.split, "protocol": table.protocol, "length": length}
    return names | label | {"metric": table.metric.name, "mean": mean, "low": low, "high": high, "seeds": count}


def as_text(tables: Sequence[Table]) -> str:
    def lines(table: Table) -> Iterator[str]:
        cells = [[_one_line(cell).replace("±", "+-") for cell in row] for row in table.cells()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        yield table.title
        for name, *values in cells:
            yield "  ".join([name.ljust(widths[0]), *(v.rjust(w) for v, w in zip(values, widths[1:], strict=True))])
        yield from (f"{GAP}: {_one_line(note)}" for note in table.notes)

    return "\n\n".join("\n".join(lines(table)) for table in tables)


def as_markdown(tables: Sequence[Table]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&#~$!@:])", r"\\\1", _one_line(text))

    def lines(table: Table) -> Iterator[str]:
        header, *rows = (f"| {' | '.join(map(escape, row))} |" for row in table.cells())
        yield from (f"**{escape(table.title)}**", "", header, "|---" + "|--:" * len(table.lengths) + "|", *rows, "")
        yield from (escape(table.method), "")
        yield from (f"- {GAP}, {escape(note)}" for note in table.notes)

    return "\n".join("\n".join(lines(table)) + "\n" for table in tables)


def as_latex(tables: Sequence[Table]) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in _one_line(text))

    def lines(table: Table) -> Iterator[str]:
        header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in table.cells())
        yield from (
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(' '.join([table.title + '.', table.method, *table.notes]))}}}",
        )
        yield rf"\begin{{tabular}}{{l{'r' * len(table.lengths)}}}"
        yield from (r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}")

    return "% Needs \\usepackage{booktabs}.\n" + "\n\n".join("\n".join(lines(table)) for table in tables) + "\n"


def _one_line(text: str) -> str:
    return " ".join(text.split())
