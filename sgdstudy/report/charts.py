"""A chart as plain data, and how it is drawn: for a paper, and safe for colour-blind readers."""

import io
import textwrap
import warnings
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from sgdstudy.report.font import families
from sgdstudy.report.numbers import in_one_style, number, power_of_ten

# Okabe and Ito's palette, without its pale yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#777777")
DASHES = ((5, 2), (2, 1.5), (7, 2, 1.5, 2), (1, 1.5))
STYLE: Any = {
    "font.size": 10.5,
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
MARKERS = "os^Dv<>p"
# In inches. The legend lies under the axes and makes the figure as tall as it needs, so no label is cut off.
WIDTH, LEFT, RIGHT, TOP, PLOT, UNDER = 5.4, 0.9, 0.15, 0.12, 2.55, 0.55
TITLE_LINE, LEGEND_LINE, LEGEND_ROW = 0.2, 0.175, 0.04
STEP = "step τ"
AXES = {"step": ("steps", STEP), "samples": ("samples", "samples (per-sample gradients)")}
MOST_POINTS = 500


@dataclass
class Line:
    """`kind` is measured (solid, in a band of ± 2 errors), points, joined (points on a line), path, theory (dashed),
    or guide (dotted).

    `colour` is a place in the palette, or a colour. Lines with no label stay out of the legend.
    """

    label: str
    x: Any
    y: Any
    error: Any = None
    kind: str = "measured"
    colour: int | str = 0


@dataclass
class Chart:
    name: str  # For its file and its TensorBoard tag.
    title: str
    x_label: str
    y_label: str
    lines: list[Line] = field(default_factory=list)
    caption: str = ""
    log_x: bool = True
    log_y: bool = True
    contours: dict[str, Any] | None = None  # `F` on the grid of `x` and `y`.


class InlineFigure(Figure):
    """Shows itself in a notebook without pyplot, and embeds TrueType fonts, as journals ask."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context(STYLE | {"font.family": families()}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # A user's label may be in any script.
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        return encode(self, "png")


def guide(x: Any, y: Any, slope: float, label: str = "", below: float = 3.0) -> Line:
    """A reference slope, ending `below` times under the last point of (x, y)."""
    x = np.asarray(x, dtype=float)
    label = label or f"theory's slope, {number(slope, 2)}"
    return Line(label, x, np.asarray(y)[-1] / below * (x / x[-1]) ** slope, kind="guide", colour=7)


def thinned(x: np.ndarray, log: bool) -> np.ndarray:
    """The positions of at most MOST_POINTS of the increasing `x`, evenly spread along the axis."""
    if len(x) <= MOST_POINTS:
        return np.arange(len(x))
    targets = (np.geomspace if log else np.linspace)(x[0], x[-1], MOST_POINTS)
    return np.unique(np.searchsorted(x, targets).clip(max=len(x) - 1))


def tick_label(value: float, _: Any, plain: bool) -> str:
    if plain or value <= 0:
        return number(value, 6)
    lead, exponent = f"{value:.0e}".split("e")
    return f"{lead}×{power_of_ten(int(exponent))}".removeprefix("1×")


def add_line(axes: Axes, chart: Chart, line: Line, dash: tuple[float, ...]) -> None:
    x, y = np.asarray(line.x, dtype=float), np.asarray(line.y, dtype=float)
    at = np.flatnonzero((abs(y) < 1e150) & ((x > 0) | (not chart.log_x)) & ((y > 1e-150) | (not chart.log_y)))
    if not len(at):
        return
    at = at[thinned(x[at], chart.log_x)]
    x, y = x[at], y[at]
    colour = COLOURS[line.colour % len(COLOURS)] if isinstance(line.colour, int) else line.colour
    reach = (
        np.zeros(len(y)) if line.error is None else 2 * np.nan_to_num(np.asarray(line.error, dtype=float)[at], posinf=0)
    )
    low = np.maximum(y - reach, y / 10) if chart.log_y else y - reach
    style: dict[str, Any] = {"color": colour, "label": line.label}
    if line.kind in ("points", "joined") or len(x) == 1:  # Hollow and of different shapes, so that none hides another.
        marker = MARKERS[line.colour % len(MARKERS)] if isinstance(line.colour, int) else "o"
        joined = "-" if line.kind == "joined" else ""
        axes.plot(x, y, marker + joined, markersize=5.5, markerfacecolor="none", linewidth=1, zorder=3, **style)
        axes.vlines(x, low, y + reach, color=colour, linewidth=1)
    elif line.kind == "path":
        axes.plot(x, y, ".-", linewidth=0.8, markersize=2.5, **style)
    elif line.kind == "measured":
        axes.plot(x, y, linewidth=1.8, **style)
        axes.fill_between(x, low, y + reach, color=colour, alpha=0.2, linewidth=0)
    else:
        axes.plot(x, y, linewidth=1.2, dashes=dash if line.kind == "theory" else (1, 1.5), zorder=2.5, **style)


def legend_labels(chart: Chart) -> tuple[list[str], int]:
    """Wrapped to the figure's width, and the number of columns."""
    labels = [in_one_style(line.label.replace("\n", " ")) for line in chart.lines if line.label]
    longest = max(map(len, labels), default=0)
    columns = 3 if longest <= 13 else 2 if longest <= 25 else 1
    return [textwrap.fill(label, 52, max_lines=4) for label in labels], columns


def set_ticks(axis: Any, log: bool) -> None:
    low, high = axis.get_view_interval()
    if log and high < 1.05 * low:  # A flat curve should look flat.
        low, high = axis.axes.set(**{f"{axis.axis_name}lim": (low / 1.1, high * 1.1)})[0]
    if log and high > 2 * low:
        subs = (1.0,) if high > 100 * low else (1.0, 2.0, 5.0) if high > 4 * low else tuple(map(float, range(1, 10)))
        axis.set_major_locator(LogLocator(subs=subs, numticks=7))
    else:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(
        FuncFormatter(partial(tick_label, plain=not log or high < 2 * low or 1e-3 < low < high < 1e5))
    )
    axis.set_minor_locator(NullLocator())


def draw(chart: Chart) -> Figure:
    """Margins are worked out and minor ticks left out, which makes a figure several times quicker to draw."""
    (labels, columns), title = legend_labels(chart), textwrap.fill(in_one_style(chart.title), 54, max_lines=3)
    rows = -(-len(labels) // columns)
    bottom = UNDER + 0.08 + rows * (LEGEND_LINE + LEGEND_ROW) + LEGEND_LINE * sum(label.count("\n") for label in labels)
    height = bottom + PLOT + TOP + TITLE_LINE * (1 + title.count("\n"))
    with matplotlib.rc_context(STYLE | {"font.family": families()}):
        figure = InlineFigure(figsize=(WIDTH, height))
        axes = figure.add_axes((LEFT / WIDTH, bottom / height, 1 - (LEFT + RIGHT) / WIDTH, PLOT / height))
        axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
        if grid := chart.contours:
            heights = np.array(grid["F"], dtype=float)
            levels = np.unique(np.nanquantile(heights, np.linspace(0.08, 0.98, 12) ** 2))
            axes.contour(grid["x"], grid["y"], heights, levels, colors="#b5b5b5", linewidths=0.6, linestyles="solid")
        dashes: dict[str, int] = {}
        shown, waiting = [], iter(labels)
        for line in chart.lines:
            own, before = line.kind == "theory" and line.label, len(axes.lines)
            add_line(axes, chart, line, DASHES[dashes.setdefault(line.label, len(dashes)) % 3 if own else 0])
            if line.label and (label := next(waiting)) and len(axes.lines) > before:
                shown.append((axes.lines[-1], label))
        for axis, log in ((axes.xaxis, chart.log_x), (axes.yaxis, chart.log_y)) if axes.lines else ():
            set_ticks(axis, log)
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label, axisbelow=True)
        axes.grid(color="#e4e4e4", linewidth=0.6)
        axes.set_title(title, x=(0.1 - LEFT) / (WIDTH - LEFT - RIGHT), y=1.02, ha="left", fontsize=11)
        if max((len(tick.get_text()) for tick in axes.get_yticklabels()), default=0) > 6:
            axes.set_position(((LEFT + 0.3) / WIDTH, bottom / height, 1 - (LEFT + 0.3 + RIGHT) / WIDTH, PLOT / height))
            axes.title.set_x((-0.2 - LEFT) / (WIDTH - LEFT - 0.3 - RIGHT))
        if shown:
            place = {
                "loc": "upper left",
                "bbox_to_anchor": (0, (bottom - UNDER + 0.05) / height),
                "bbox_transform": figure.transFigure,
            }
            spacing = {"labelspacing": 0.3, "columnspacing": 1.0, "handletextpad": 0.5}
            axes.legend(*zip(*shown, strict=True), ncols=columns, frameon=False, fontsize=10, **place, **spacing)  # type: ignore[call-overload]
    return figure


def encode(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    options: dict[str, Any] = {"dpi": 180, "pil_kwargs": {"compress_level": 3}} if kind == "png" else {}
    figure.savefig(buffer, format=kind, **options)
    return buffer.getvalue()
