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
from matplotlib.ticker import AutoLocator, FuncFormatter, LogLocator, NullLocator

# Okabe and Ito's palette, without its pale yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#777777")
DASHES = ((5, 2), (2, 1.5), (7, 2, 1.5, 2), (1, 1.5))
STYLE: Any = {
    "font.size": 9,
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
STEP = "step τ"
AXES = {"step": ("steps", STEP), "samples": ("samples", "samples (per-sample gradients)")}
MOST_POINTS = 500
MOST_LEGEND_ROWS = 12


@dataclass
class Line:
    """`kind` is measured (solid, in a band of ± 2 errors), points, path, theory (dashed) or guide (a slope).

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
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # A user's label may be in any script.
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        return encode(self, "png")


def guide(x: Any, y: Any, slope: float, label: str = "", below: float = 3.0) -> Line:
    """A reference slope, ending `below` times under the last point of (x, y)."""
    x = np.asarray(x, dtype=float)
    label = label or f"slope {slope:.2g}".replace("-", "−")
    return Line(label, x, np.asarray(y)[-1] / below * (x / x[-1]) ** slope, kind="guide", colour=7)


def thinned(x: np.ndarray, log: bool) -> np.ndarray:
    """The positions of at most MOST_POINTS of the increasing `x`, evenly spread along the axis."""
    if len(x) <= MOST_POINTS:
        return np.arange(len(x))
    targets = (np.geomspace if log else np.linspace)(x[0], x[-1], MOST_POINTS)
    return np.unique(np.searchsorted(x, targets).clip(max=len(x) - 1))


def tick_label(value: float, _: Any, plain: bool) -> str:
    if plain:
        return f"{value:g}"
    lead, exponent = f"{value:.0e}".split("e")
    return ("" if lead == "1" else f"{lead}×") + "10" + str(int(exponent)).translate(SUPERSCRIPTS)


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
    if line.kind == "points" or len(x) == 1:
        axes.plot(x, y, "o", markersize=4, zorder=3, **style)
        axes.vlines(x, low, y + reach, color=colour, linewidth=1)
    elif line.kind == "path":
        axes.plot(x, y, ".-", linewidth=0.8, markersize=2.5, **style)
    elif line.kind == "measured":
        axes.plot(x, y, linewidth=1.4, **style)
        axes.fill_between(x, low, y + reach, color=colour, alpha=0.2, linewidth=0)
    else:
        axes.plot(x, y, linewidth=1.2, dashes=dash if line.kind == "theory" else (1, 1.5), zorder=2.5, **style)


def draw(chart: Chart) -> Figure:
    """Margins are fixed and minor ticks left out, which makes a figure several times quicker to draw."""
    with matplotlib.rc_context(STYLE):
        figure = InlineFigure(figsize=(7.2, 3.5))
        axes = figure.add_axes((0.115, 0.14, 0.6, 0.76))
        axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
        if grid := chart.contours:
            heights = np.array(grid["F"], dtype=float)
            levels = np.unique(np.nanquantile(heights, np.linspace(0.08, 0.98, 12) ** 2))
            axes.contour(grid["x"], grid["y"], heights, levels, colors="#b5b5b5", linewidths=0.6, linestyles="solid")
        dashes: dict[str, int] = {}
        for line in chart.lines:
            own = line.kind == "theory" and line.label
            add_line(axes, chart, line, DASHES[dashes.setdefault(line.label, len(dashes)) % 3 if own else 0])
        for axis, log, label in (
            (axes.xaxis, chart.log_x, chart.x_label),
            (axes.yaxis, chart.log_y, chart.y_label),
        ):
            axis.set_label_text(label)
            if log and axes.lines:
                low, high = axis.get_view_interval()
                subs = (
                    (1.0,)
                    if high > 100 * low
                    else (1.0, 2.0, 5.0)
                    if high > 4 * low
                    else tuple(map(float, range(1, 10)))
                )
                axis.set_major_locator(LogLocator(subs=subs, numticks=8) if high > 2 * low else AutoLocator())
                axis.set_major_formatter(
                    FuncFormatter(partial(tick_label, plain=high < 2 * low or 1e-3 < low < high < 1e4))
                )
                axis.set_minor_locator(NullLocator())
        axes.grid(color="#e4e4e4", linewidth=0.6)
        axes.set_axisbelow(True)
        axes.set_title(chart.title[:80], x=0, y=1.02, ha="left", fontsize=10)
        named = [line for line in axes.lines if line.get_label() and not str(line.get_label()).startswith("_child")]
        if named:
            named = [named[i] for i in np.unique(np.linspace(0, len(named) - 1, MOST_LEGEND_ROWS).round().astype(int))]
            labels = [
                "\n".join(textwrap.fill(part, 28, max_lines=3) for part in str(line.get_label()).splitlines())
                for line in named
            ]
            axes.legend(named, labels, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=8)
    return figure


def encode(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    options: dict[str, Any] = {"dpi": 160, "pil_kwargs": {"compress_level": 3}} if kind == "png" else {}
    figure.savefig(buffer, format=kind, **options)
    return buffer.getvalue()
