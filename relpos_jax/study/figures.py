"""Draws the report's figures. Call these inside `matplotlib.rc_context(STYLE)`."""

import io
import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from relpos_jax.arrays import ceil_div
from relpos_jax.data.tasks import Task
from relpos_jax.evaluation.harness.measuring import PROTOCOL as HARNESS
from relpos_jax.evaluation.metrics import BITS_PER_BYTE, CONTEXT_GAIN, KEY_TOKEN_GAIN, at_depth
from relpos_jax.study.analysis import NO_VALUE, Outcome, ScoreTable, grouped, mean_value
from relpos_jax.tables import Row

STYLE: Any = {
    "text.parse_math": False,  # A name with dollar signs in it is not a formula.
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,  # `render` lays each figure out, once.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e2e2e2",
    "lines.linewidth": 1.5,
    "lines.markersize": 5,
    "legend.frameon": False,
    "legend.handlelength": 3,
}

# Colour-blind readers can tell these apart. They are Okabe and Ito's.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#555555", "#8C510A")
MARKERS = "osD^vPX*"
_HOLLOW: dict[str, Any] = {"linestyle": "", "markerfacecolor": "white"}
_BINS = 24
_MOST_PANELS_IN_A_ROW = 5
_PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


class _Line(NamedTuple):
    outcome: Outcome
    label: str
    look: dict[str, Any]

    def plot(self, axes: Axes, x: np.ndarray, y: np.ndarray, is_past_training: np.ndarray, **look: Any) -> None:
        axes.plot(x, y, **self.look, **look)
        axes.plot(x[is_past_training], y[is_past_training], **self.look | _HOLLOW, **look)


def render(figure: Figure, kind: str) -> bytes:
    if layout := figure.get_layout_engine():  # While a figure has one, each file of it is drawn twice.
        layout.execute(figure)
        figure.set_layout_engine(None)
    out = io.BytesIO()
    figure.savefig(out, format=kind, dpi=130, metadata={"Creator": None, "Date": None} if kind == "svg" else None)
    return out.getvalue()


def main(outcomes: Sequence[Outcome], table: ScoreTable | None) -> Figure | None:
    """Draws the figure that a paper would print. Schemes that each have several variants get a panel each."""
    outcomes = [each for each in outcomes if table and table.has_values(each.name)]
    if table is None or not outcomes:
        return None
    kinds = [each.variant.config.model.kind for each in outcomes]
    by_scheme = 1 < min(map(kinds.count, kinds)) < len(kinds)
    lines = _lines(outcomes, by_scheme)
    groups = grouped((kind if by_scheme else "", line) for kind, line in zip(kinds, lines, strict=True))
    figure, panels = _figure(len(groups), lines, columns=_MOST_PANELS_IN_A_ROW, height=3.4)
    for (kind, own), axes in zip(groups.items(), panels, strict=True):
        _plot_table(axes, own, table, [table])
        axes.set(title=kind, xlabel=axes.get_xlabel() if axes is panels[len(panels) // 2] else "")
        if axes not in panels[::_MOST_PANELS_IN_A_ROW]:
            axes.set(ylabel="", yticklabels=[])
    figure.suptitle(f"{table.metric.label.capitalize()} by length, {table.scored_how}", fontsize=10)
    return figure


def by_length(outcomes: Sequence[Outcome], tables: Sequence[ScoreTable]) -> Figure | None:
    tables = [table for table in tables if table.metric != KEY_TOKEN_GAIN and any(map(table.has_values, table.values))]
    tables = [table for table in tables if table.protocol != HARNESS or len(table.lengths) > 1]
    if not tables:
        return None
    lines = _lines(outcomes)
    figure, panels = _figure(len(tables), lines)
    for table, axes in zip(tables, panels, strict=True):
        _plot_table(axes, [line for line in lines if table.has_values(line.outcome.name)], table, tables)
    return figure


def _plot_table(axes: Axes, lines: Sequence[_Line], table: ScoreTable, beside: Sequence[ScoreTable]) -> None:
    for line in lines:
        outcome, lengths = line.outcome, np.array(sorted(table.values[line.outcome.name]))
        points = [table.estimate(outcome.name, length) for length in lengths]
        means = np.array([np.nan if each is None else each.mean for each in points])
        margins = np.array([(each and each.margin) or 0 for each in points])
        line.plot(axes, lengths, means, np.array([outcome.seen(n) > outcome.training_length for n in lengths]))
        if len(lines) <= len(COLOURS):  # More bands than that hide the lines.
            axes.fill_between(lengths, means - margins, means + margins, color=line.look["color"], alpha=0.13, lw=0)
    axes.set_xscale("log")
    axes.set_xticks(table.lengths, [f"{length:,}" for length in table.lengths])
    axes.xaxis.set_minor_locator(NullLocator())
    label = lines[0].outcome.variant.evaluator.length_label
    label += ": the most keys that a query may see" * (table.metric == BITS_PER_BYTE and len(beside) == 1)
    axes.set(title=textwrap.fill(table.title.partition(", ")[2], 44), xlabel=label)
    limits = (-0.03, 1.03) if table.metric.is_share else _range_of_seeds(beside, table)
    axes.set(ylabel=table.metric.label, ylim=limits)
    if table.metric == CONTEXT_GAIN:  # Gains are hundredths of a bit, and losses whole bits.
        axes.set_yscale("symlog", linthresh=0.02)
        axes.yaxis.set_major_formatter(_PLAIN)
        axes.axhline(0, color="black", linewidth=0.7)
        axes.set(ylabel="context gain, bits a token")
        axes.autoscale(axis="y")


def _range_of_seeds(tables: Sequence[ScoreTable], table: ScoreTable) -> tuple[float, float]:
    """Returns one range for all of a corpus's panels. It holds every seed, but a very wide interval may run past it."""
    alike = [each for each in tables if (each.corpus, each.metric) == (table.corpus, table.metric)]
    cells = [cell for each in alike for row in each.values.values() for cell in row.values()]
    values = [value for cell in cells for value in cell.values()]
    pad = 0.08 * np.ptp(values) + 0.01
    return min(values) - pad, max(values) + pad


def by_depth(outcomes: Sequence[Outcome]) -> Figure | None:
    """Draws a map of exact match by length and depth for each variant that has one, under its first protocol."""
    shown = [(o, task.depths) for o in outcomes if isinstance(task := o.variant.measured_on, Task) and task.depths]
    shown = [(o, depths) for o, depths in shown if o.variant.config.eval.protocols]
    if not shown:
        return None
    figure, panels = _figure(len(shown), columns=3 if len(shown) < 7 else 4, height=2.4)
    for (outcome, depths), axes in zip(shown, panels, strict=True):
        lengths = sorted(outcome.variant.evaluator.lengths)
        results = outcome.results.where({"protocol": outcome.variant.config.eval.protocols[0]})
        cells = [[results.where({"metric": at_depth(depth).name, "length": n}) for n in lengths] for depth in depths]
        means = np.array([[mean_value(cell.rows) for cell in row] for row in cells])
        axes.imshow(means, cmap="cividis", vmin=0, vmax=1, aspect="auto")
        for (y, x), mean in np.ndenumerate(means):
            text = NO_VALUE if np.isnan(mean) else f"{mean:.2f}"
            axes.text(x, y, text, color="white" if mean < 0.5 else "black", ha="center", va="center", size=7)
        axes.set_xticks(range(len(lengths)), map(str, lengths))
        axes.set_yticks(range(len(depths)), [f"{depth}%" for depth in depths])
        axes.set_title(textwrap.fill(outcome.name, 28))
        axes.grid(False)
    figure.supxlabel("length", fontsize=9)
    figure.supylabel("depth of the key", fontsize=9)
    return figure


def by_position(outcomes: Sequence[Outcome]) -> Figure | None:
    """Draws loss by position on a log axis and, where the chunks pass the training length, again on a linear one."""
    longest = max((row["length"] for outcome in outcomes for row in outcome.results.by_position), default=0)
    if not longest:
        return None
    lines, trained = _lines(outcomes), [outcome.training_length for outcome in outcomes]
    figure, panels = _figure(1 + (longest > min(trained)), lines)
    # An edge lies at each training length, so that no point mixes the two sides of it.
    turns = sorted({min(trained) // 2, longest, *(each for each in trained if each < longest)})
    even = [np.linspace(a, b, max(_BINS * (b - a) // longest, 1), endpoint=False) for a, b in itertools.pairwise(turns)]
    edges = [np.union1d(2 ** np.arange(0, math.log2(longest), 0.5), trained), np.concatenate([[], *even])]
    for axes, own_edges in zip(panels, edges, strict=False):
        for line in lines:
            x, bits = _binned(line.outcome.results.by_position, own_edges)
            line.plot(axes, x, bits, np.minimum(x, line.outcome.seen(longest)) > line.outcome.training_length, ms=3.5)
        axes.set(xlabel="position in the chunk", ylabel="bits per token")
    _log_axis(panels[0])
    return figure


def _binned(rows: Sequence[Row], edges: np.ndarray) -> list[np.ndarray]:
    """Returns each bin's mean position, from 1, and mean loss in the longest chunks. A bin starts after its edge."""
    longest = max((row["length"] for row in rows), default=0)
    rows = [row for row in rows if row["length"] == longest and (edges[0] <= 1 or row["position"] >= edges[0])]
    before, bits, tokens = (np.array([row[key] for row in rows]) for key in ("position", "value", "tokens"))
    bins = np.unique(np.searchsorted(edges, before + 1), return_inverse=True)[1]
    return [np.bincount(bins, each * tokens) / np.bincount(bins, tokens) for each in (before + 1, bits)]


def training_curves(outcomes: Sequence[Outcome]) -> Figure | None:
    if not any(log for outcome in outcomes for log in outcome.metrics.values()):
        return None
    figure, (axes,) = _figure(1, _lines(outcomes), has_lengths=False)
    for outcome, _, look in _lines(outcomes):
        for log in filter(None, outcome.metrics.values()):
            groups = np.array_split([(row["step"], row["loss"]) for row in log], min(len(log), 25))
            line: dict[str, Any] = look | {"marker": None if len(log) > 1 else "o", "linewidth": 1}
            axes.plot(*np.transpose([group.mean(0) for group in groups]), **line)
    axes.set(xlabel="step", ylabel="training loss (nats per token)")
    return figure


def by_distance(outcomes: Sequence[Outcome], what: Literal["bias", "attention"], label: str) -> Figure | None:
    """Draws a panel for each variant whose probe has `what`, with a line for each head of each layer."""
    shown = [(o, look, o.probe[what]) for o, _, look in _lines(outcomes) if o.probe and o.probe[what]]
    if not shown:
        return None
    figure, panels = _figure(len(shown), columns=4, height=2.1)
    for (outcome, look, by_head), axes in zip(shown, panels, strict=True):
        heads = np.array(by_head)
        if what == "attention":
            heads = np.log10(np.maximum(heads, 1e-6))
        axes.plot(np.arange(heads.shape[1]) + 1, heads.T, color=look["color"], alpha=0.6, linewidth=0.9)
        _log_axis(axes)
        if (trained := outcome.variant.config.trained_lengths.keys) < heads.shape[1]:
            axes.axvspan(trained, heads.shape[1], color="#f3f1ec", zorder=0, linewidth=0)
        axes.set_title(textwrap.fill(outcome.name, 28))
    figure.supxlabel("distance + 1", fontsize=9)
    figure.supylabel(label, fontsize=9)
    return figure


def _figure(
    count: int, lines: Sequence[_Line] = (), columns: int = 3, height: float = 3.3, has_lengths: bool = True
) -> tuple[Figure, list[Axes]]:
    """Makes a figure of `count` panels, with a legend of the `lines` under them."""
    legend = {textwrap.fill(line.label, 60): Line2D([], [], **line.look) for line in lines}
    if lines and has_lengths:
        legend["hollow: past its training length"] = Line2D([], [], color="#555555", marker="o", **_HOLLOW)
    columns = min(count, 2 if count == 4 and lines and columns < 4 else columns)
    rows, per_line = ceil_div(count, columns), max(1, 120 // (min(max(map(len, legend), default=0), 60) + 8))
    figure = Figure(figsize=(9, rows * height + 0.3 + 0.2 * ceil_div(len(legend), per_line)), layout="constrained")
    if legend:
        figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=per_line)
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _lines(outcomes: Sequence[Outcome], by_scheme: bool = False) -> list[_Line]:
    """Variants of one scheme share a colour, while there are dashes to go round.

    Args:
        by_scheme: Each scheme has its own panel, so variants whose labels differ only in the scheme look the same.
    """
    dashes = ("-", "--", ":", "-.")
    kinds = [each.variant.config.model.kind for each in outcomes]
    labels = [_label(each).removeprefix(f"{kind} " * by_scheme) for each, kind in zip(outcomes, kinds, strict=True)]
    by_kind = not by_scheme and 1 < len(set(kinds)) <= len(COLOURS) and max(map(kinds.count, kinds)) <= len(dashes)
    lines = []
    for i, (outcome, label) in enumerate(zip(outcomes, labels, strict=True)):
        dash, colour = divmod(list(dict.fromkeys(labels)).index(label), len(COLOURS))
        if by_kind:
            dash, colour = kinds[:i].count(kinds[i]), list(dict.fromkeys(kinds)).index(kinds[i])
        look = {"color": COLOURS[colour], "marker": MARKERS[colour], "linestyle": dashes[dash % len(dashes)]}
        lines.append(_Line(outcome, label, look))
    return lines


def _label(outcome: Outcome) -> str:
    config, trained = outcome.variant.config, f"trained at {outcome.training_length:,}"
    if outcome.memory and config.train.segment_length + outcome.memory == outcome.training_length:
        trained += f" = {config.train.segment_length:,} + memory {outcome.memory:,}"
    window = f", window {keys:,}" if (keys := config.eval_model.widest_window) else ""
    return f"{outcome.name} ({trained}{window})"


def _log_axis(axes: Axes) -> None:
    axes.set_xscale("log", base=4)
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.xaxis.set_minor_locator(NullLocator())
