"""The report's figures. Call these inside `matplotlib.rc_context(STYLE)`."""

import io
import math
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from relpos_jax.arrays import ceil_div
from relpos_jax.data.tasks import Task
from relpos_jax.evaluation.harness.measuring import PROTOCOL as HARNESS
from relpos_jax.evaluation.metrics import CONTEXT_GAIN, KEY_TOKEN_GAIN, at_depth
from relpos_jax.study.analysis import NO_VALUE, Outcome, ScoreTable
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
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.handlelength": 3,
}

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#555555", "#8C510A")
MARKERS = "osD^vPX*"
_UNTRAINED: dict[str, Any] = {"color": "#f3f1ec", "zorder": 0, "linewidth": 0}
_BINS = 24
_ON_TEXT = {"chunked": "Scored in chunks", "sliding": "Scored in sliding windows", "memory": "Scored as a stream"}
_PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


def render(figure: Figure, kind: str) -> bytes:
    if layout := figure.get_layout_engine():  # While a figure has one, each file of it is drawn twice.
        layout.execute(figure)
        figure.set_layout_engine(None)
    out = io.BytesIO()
    figure.savefig(out, format=kind, dpi=130, metadata={"Creator": None, "Date": None} if kind == "svg" else None)
    return out.getvalue()


def main(outcomes: Sequence[Outcome], table: ScoreTable | None) -> Figure | None:
    """The one figure that a paper would print."""
    if table is None or not _has_values(table):
        return None
    figure, (axes,) = _figure(1, height=3.9)
    _plot_table(axes, outcomes, table, [table])
    if not table.metric.is_share and table.protocol in _ON_TEXT:
        axes.set(title=_ON_TEXT[table.protocol], xlabel="length: the most keys that a query sees")
    if axes.patches:
        axes.text(0.99, 0.99, "past the training length", color="#777", ha="right", va="top", transform=axes.transAxes)
    figure.legend(*_legend(outcomes, among=table.values), loc="outside right center")
    return figure


def by_length(outcomes: Sequence[Outcome], tables: Sequence[ScoreTable]) -> Figure | None:
    tables = [table for table in tables if table.metric != KEY_TOKEN_GAIN and _has_values(table)]
    tables = [table for table in tables if table.protocol != HARNESS or len(table.lengths) > 1]
    if not tables:
        return None
    figure, panels = _figure(len(tables), outcomes)
    for table, axes in zip(tables, panels, strict=True):
        _plot_table(axes, outcomes, table, tables)
    return figure


def _has_values(table: ScoreTable) -> bool:
    return any(by_seed for by_length in table.values.values() for by_seed in by_length.values())


def _plot_table(axes: Axes, outcomes: Sequence[Outcome], table: ScoreTable, beside: Sequence[ScoreTable]) -> None:
    for outcome, look in _looks(outcomes):
        if outcome.name in table.values:
            lengths = sorted(table.values[outcome.name])
            points = [table.estimate(outcome.name, length) for length in lengths]
            means = np.array([np.nan if each is None else each.mean for each in points])
            margins = np.array([(each and each.margin) or 0 for each in points])
            axes.plot(lengths, means, **look)
            if len(table.values) <= len(COLOURS):  # More bands than that hide the lines.
                axes.fill_between(lengths, means - margins, means + margins, color=look["color"], alpha=0.13, lw=0)
    axes.set_xscale("log")
    axes.set_xticks(table.lengths, [f"{length:,}" for length in table.lengths])
    axes.xaxis.set_minor_locator(NullLocator())
    shown = [o for o in outcomes if o.name in table.values]
    _shade(axes, max(outcome.variant.config.training_length for outcome in shown))
    title = table.title.partition(", ")[2]
    axes.set(title=textwrap.fill(title, 44), xlabel=shown[0].variant.evaluator.length_label)
    limits = (-0.03, 1.03) if table.metric.is_share else _range_of_seeds(beside, table)
    axes.set(ylabel=table.metric.label, ylim=limits)
    if table.metric == CONTEXT_GAIN:  # Gains are hundredths of a bit, and losses whole bits.
        axes.set_yscale("symlog", linthresh=0.02)
        axes.yaxis.set_major_formatter(_PLAIN)
        axes.axhline(0, color="black", linewidth=0.7)
        axes.set(ylabel="context gain, bits a token")
        axes.autoscale(axis="y")


def _range_of_seeds(tables: Sequence[ScoreTable], table: ScoreTable) -> tuple[float, float] | None:
    """One range for a corpus's panels. It holds every seed, and a very wide interval may run past it."""
    alike = [each for each in tables if (each.corpus, each.metric) == (table.corpus, table.metric)]
    cells = [cell for each in alike for row in each.values.values() for cell in row.values()]
    values = [value for cell in cells for value in cell.values()]
    pad = 0.08 * np.ptp(values) + 0.01 if values else 0
    return (min(values) - pad, max(values) + pad) if values else None


def by_depth(outcomes: Sequence[Outcome]) -> Figure | None:
    """A map of exact match by length and depth for each variant that has one, under its first protocol."""
    shown = [(o, task.depths) for o in outcomes if isinstance(task := o.variant.measured_on, Task) and task.depths]
    shown = [(o, depths) for o, depths in shown if o.variant.config.eval.protocols]
    if not shown:
        return None
    figure, panels = _figure(len(shown), columns=3 if len(shown) < 7 else 4, height=2.4)
    for (outcome, depths), axes in zip(shown, panels, strict=True):
        config = outcome.variant.config
        lengths, results = (
            sorted(outcome.variant.evaluator.lengths),
            outcome.results.where({"protocol": config.eval.protocols[0]}),
        )
        cells = [[results.where({"metric": at_depth(depth).name, "length": n}) for n in lengths] for depth in depths]
        means = np.array([[_mean(cell.rows) for cell in row] for row in cells])
        axes.imshow(means, cmap="cividis", vmin=0, vmax=1, aspect="auto")
        for (y, x), mean in np.ndenumerate(means):
            colour = "white" if mean < 0.5 else "black"
            axes.text(
                x, y, NO_VALUE if np.isnan(mean) else f"{mean:.2f}", color=colour, ha="center", va="center", size=7
            )
        axes.set_xticks(range(len(lengths)), map(str, lengths))
        axes.set_yticks(range(len(depths)), [f"{depth}%" for depth in depths])
        axes.set_title(textwrap.fill(outcome.name, 28))
        axes.grid(False)
    figure.supxlabel("length", fontsize=9)
    figure.supylabel("depth of the key", fontsize=9)
    return figure


def _mean(rows: Sequence[Row]) -> float:
    values = [row["value"] for row in rows if row["value"] is not None]
    return float(np.mean(values)) if values else np.nan


def by_position(outcomes: Sequence[Outcome]) -> Figure | None:
    """On a log axis and, where the chunks pass the training length, again on a linear one, which shows that part."""
    longest = max((row["length"] for outcome in outcomes for row in outcome.results.by_position), default=0)
    if not longest:
        return None
    trained = [outcome.trained_distance + 1 for outcome in outcomes]
    figure, panels = _figure(1 + (longest > min(trained)), outcomes)
    edges = [2 ** np.arange(0, math.log2(longest), 0.5)]
    if len(panels) > 1:  # An edge lies at the training length, so that no point mixes the two sides of it.
        start, turn = min(trained) // 2, max(each for each in trained if each < longest)
        before = max(round(_BINS * (turn - start) / (longest - start)), 1)
        past = np.linspace(turn, longest, max(_BINS - before, _BINS // 2), endpoint=False)
        edges.append(np.append(np.linspace(start, turn, before, endpoint=False), past))
    for axes, own_edges in zip(panels, edges, strict=True):
        for outcome, look in _looks(outcomes):
            axes.plot(*_binned(outcome.results.by_position, own_edges), **look, markersize=2.5)
        if axes is panels[0]:
            _log_axis(axes)
        _shade(axes, max(trained))
        axes.set(xlabel="position in the chunk", ylabel="bits per token")
    return figure


def _binned(rows: Sequence[Row], edges: np.ndarray) -> list[np.ndarray]:
    """The mean position, from 1, and the mean loss in each bin, of the longest chunks. A bin starts after its edge."""
    longest = max((row["length"] for row in rows), default=0)
    rows = [row for row in rows if row["length"] == longest and (edges[0] <= 1 or row["position"] >= edges[0])]
    before, bits, tokens = (np.array([row[key] for row in rows]) for key in ("position", "value", "tokens"))
    bins = np.unique(np.searchsorted(edges, before + 1), return_inverse=True)[1]
    return [np.bincount(bins, each * tokens) / np.bincount(bins, tokens) for each in (before + 1, bits)]


def training_curves(outcomes: Sequence[Outcome]) -> Figure | None:
    if not any(log for outcome in outcomes for log in outcome.metrics.values()):
        return None
    figure, (axes,) = _figure(1, outcomes)
    for outcome, look in _looks(outcomes):
        for log in filter(None, outcome.metrics.values()):
            groups = np.array_split([(row["step"], row["loss"]) for row in log], min(len(log), 25))
            line: dict[str, Any] = look | {"marker": None if len(log) > 1 else "o", "linewidth": 1}
            axes.plot(*np.transpose([group.mean(0) for group in groups]), **line)
    axes.set(xlabel="step", ylabel="training loss (nats per token)")
    return figure


def by_distance(outcomes: Sequence[Outcome], what: Literal["bias", "attention"], label: str) -> Figure | None:
    """A panel for each variant whose probe has `what`, with a line for each head of each layer."""
    shown = [(o, look, o.probe[what]) for o, look in _looks(outcomes) if o.probe and o.probe[what]]
    if not shown:
        return None
    figure, panels = _figure(len(shown), columns=4, height=2.1)
    for (outcome, look, by_head), axes in zip(shown, panels, strict=True):
        heads = np.array(by_head)
        if what == "attention":
            heads = np.log10(np.maximum(heads, 1e-6))
        axes.plot(np.arange(heads.shape[1]) + 1, heads.T, color=look["color"], alpha=0.6, linewidth=0.9)
        _log_axis(axes)
        _shade(axes, outcome.trained_distance + 1)
        axes.set_title(textwrap.fill(outcome.name, 28))
    figure.supxlabel("distance + 1", fontsize=9)
    figure.supylabel(label, fontsize=9)
    return figure


def _figure(
    count: int, legend: Sequence[Outcome] = (), columns: int = 3, height: float = 3.3
) -> tuple[Figure, list[Axes]]:
    columns = min(count, 2 if count == 4 and legend else columns)
    rows, widest = ceil_div(count, columns), max((len(outcome.name) for outcome in legend), default=0)
    per_line = max(1, min(len(legend), 110 // (min(widest, 60) + 8)))
    figure = Figure(figsize=(9, rows * height + 0.3 + 0.2 * ceil_div(len(legend), per_line)), layout="constrained")
    if legend:
        figure.legend(
            *_legend(legend, [outcome.name for outcome in legend], width=60), loc="outside lower center", ncols=per_line
        )
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _legend(outcomes: Sequence[Outcome], among: Collection[str], width: int = 36) -> tuple[list[Line2D], list[str]]:
    shown = [(outcome.name, look) for outcome, look in _looks(outcomes) if outcome.name in among]
    return [Line2D([], [], **look) for _, look in shown], [textwrap.fill(name, width) for name, _ in shown]


def _looks(outcomes: Sequence[Outcome]) -> Iterator[tuple[Outcome, dict[str, Any]]]:
    """Variants of one scheme share a colour and differ in their dashes, while there are dashes to go round."""
    dashes = ("-", "--", ":", "-.")
    kinds = [outcome.variant.config.model.kind for outcome in outcomes]
    by_kind = 1 < len(set(kinds)) <= len(COLOURS) and max(map(kinds.count, kinds)) <= len(dashes)
    for i, outcome in enumerate(outcomes):
        dash, colour = divmod(i, len(COLOURS))
        if by_kind:
            dash, colour = kinds[:i].count(kinds[i]), list(dict.fromkeys(kinds)).index(kinds[i])
        yield outcome, {"color": COLOURS[colour], "marker": MARKERS[colour], "linestyle": dashes[dash % 4]}


def _log_axis(axes: Axes) -> None:
    axes.set_xscale("log", base=4)
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.xaxis.set_minor_locator(NullLocator())


def _shade(axes: Axes, trained: int) -> None:
    left, right = axes.get_xlim()
    if trained < axes.dataLim.x1:
        axes.axvspan(max(trained, left), right, **_UNTRAINED)
        axes.set_xlim(left, right)
