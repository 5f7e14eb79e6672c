"""The charts that compare a sweep's runs."""

import re

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from sgdstudy.report.charts import AXES, COLOURS, Chart, Line, guide
from sgdstudy.report.layout import Finding, Section
from sgdstudy.report.numbers import number, with_error
from sgdstudy.report.pooling import Pool, grouped
from sgdstudy.theory.statistics import equality_margin, log_slope, standard_error
from sgdstudy.verdicts import CONSISTENT, INCONCLUSIVE

GAP, LR = "suboptimality", "schedule.lr"
MOST_PANELS, OPEN_PANELS = 24, 6
SWEEP_CHARTS = ("curves_*_by_*", "tuned_by_*", "tuning", "batch_variance", "floor_per_lr")


def colour(index: int, count: int) -> int | str:
    return index if count < len(COLOURS) else to_hex(colormaps["viridis"](0.9 * index / (count - 1)))


def overlays(name: str, title: str, found: list[Pool], keys: list[str]) -> list[Chart]:
    """The gap by steps, and by samples."""

    def line(index: int, each: Pool, x: np.ndarray) -> Line:
        name = f"{each.values['schedule']}: {each.formula}" if keys == ["schedule"] else each.label(keys)
        label = (name or "all seeds") + ("" if each.status == "finished" else f" ({each.status})")
        gap = each.gaps.mean(1)
        gap[gap > 1e4 * gap[0]] = np.nan  # A diverging curve would flatten all the others.
        return Line(
            label,
            x,
            gap,
            standard_error(each.gaps) if len(found) < 12 else None,
            colour=colour(index, len(found)),
        )

    return [
        Chart(
            f"{name}_by_{axis}",
            f"{title}, by {axis}",
            label,
            "gap F − F*",
            [line(i, each, getattr(each, axis)) for i, each in enumerate(found)],
        )
        for axis, label in AXES.values()
    ]


def curves(found: list[Pool], keys: list[str]) -> list[Section]:
    """The batch, or else the key with the most values, gets the colours. The others get panels."""
    by_size = sorted(keys, key=lambda key: (key != "batch", -len({each.values[key] for each in found})))
    coloured = by_size[: 1 if len(found) > 6 else None]
    panels = list(grouped(found, [key for key in keys if key not in coloured]).items())
    sections = []
    for i, (label, members) in enumerate(panels[:MOST_PANELS]):
        words = re.sub(r"[^A-Za-z0-9.]+", "_", f" {label}")[:60] if i else ""
        charts = overlays(f"curves_{i + 1}{words}", label or "Suboptimality", members, coloured)
        sections.append(
            Section(
                f"Curves: {label}" if label else "Curves",
                charts=charts,
                folded=i >= OPEN_PANELS,
                name=f"curves-{i}",
            )
        )
    if len(panels) > MOST_PANELS:
        sections.append(
            Section(
                "More curves",
                f"{len(panels) - MOST_PANELS} more panels are left out. TensorBoard shows every run.",
            )
        )
    return sections


def points(label: str, members: list[Pool], samples: list[np.ndarray], shade: int | str) -> Line:
    errors = [float(standard_error(each)) for each in samples]
    return Line(label, [each.batch for each in members], [each.mean() for each in samples], errors, "points", shade)


def by_batch(found: list[Pool], keys: list[str]) -> dict[str, list[Pool]]:
    groups = grouped(sorted(found, key=lambda each: each.batch), [key for key in keys if key != "batch"])
    return {label: members for label, members in groups.items() if len(members) > 1}


def variance_law(found: list[Pool], keys: list[str]) -> list[Section]:
    groups = by_batch([each for each in found if len(each.variance_ratios) > 1 and each.factor > 0], keys)
    if not groups:
        return []
    chart = Chart("batch_variance", "Batch variance over one-sample variance", "batch size b", "measured ‖g − ∇F‖² / V")
    slopes, agree = [], True
    predicted: dict[str, dict[float, float]] = {}
    for i, (label, members) in enumerate(groups.items()):
        line = points(label or "measured", members, [each.variance_ratios for each in members], colour(i, len(groups)))
        chart.lines.append(line)
        slopes.append(float(log_slope(np.array(line.x), np.array(line.y))))
        for each, mean, error in zip(members, line.y, line.error, strict=True):
            predicted.setdefault(each.config["sampling"], {})[each.batch] = each.factor
            agree &= abs(mean - each.factor) <= equality_margin(len(each.variance_ratios)) * error
    for sampling, factors in predicted.items():
        label = "1/b" if sampling == "iid" else "(n−b)/(b(n−1))"
        chart.lines.insert(
            0, Line(label, sorted(factors), [factors[b] for b in sorted(factors)], kind="theory", colour=6)
        )
    spread = f" (from {min(slopes):.3f} to {max(slopes):.3f} over {len(slopes)} settings)" if len(slopes) > 1 else ""
    chart.caption = f"Fitted slope {np.mean(slopes):.3f}{spread}.".replace("-", "−")
    reason = chart.caption + (
        " Every point is within five standard errors of φ."
        if agree
        else " Some point is off φ: see each run's own report."
    )
    finding = Finding("1/b law", CONSISTENT if agree else INCONCLUSIVE, reason, "E‖g − ∇F‖² / V = φ")
    return [Section("The variance of a batch", charts=[chart], findings=[finding], name="batch-variance")]


def floors(found: list[Pool], keys: list[str]) -> list[Section]:
    groups = by_batch([each for each in found if len(each.floor_per_lr) and each.batch > 0], keys)
    text = (
        "An automatic step grows with the batch, which hides the 1/b in the floors, so each floor is divided "
        "by its step. Only runs with a constant step that reached their floor are shown."
    )
    if not groups:
        return [
            Section(
                "Noise floors",
                f"{text} Fewer than two did: use schedule=constant, and more steps.",
                name="floors",
            )
        ]
    chart = Chart("floor_per_lr", "Noise floor over step size", "batch size b", "floor ÷ η")
    for i, (label, members) in enumerate(groups.items()):
        chart.lines.append(
            points(label or "measured", members, [each.floor_per_lr for each in members], colour(i, len(groups)))
        )
    first = chart.lines[0]
    chart.caption = f"Fitted slope {log_slope(np.array(first.x), np.array(first.y)):.2f} ({first.label}).".replace(
        " -", " −"
    )
    chart.lines.append(guide(first.x, first.y, -1, below=1))
    return [Section("Noise floors", text, [chart], name="floors")]


def edge_note(members: list[Pool], at: int) -> str:
    """The best step may lie inside the grid even so: one that ends at its noise floor is already too large."""
    if 0 < at < len(members) - 1:
        return ""
    share, lr = members[at].noise_share, [each.config[LR] for each in members]
    if at and share > 0.5:
        return (
            f"On the grid's edge, but already noisy: try steps between {number(lr[at - 1], 4)} and {number(lr[at], 4)}."
        )
    direction = "larger steps" if at and share < 0.05 else "smaller steps" if not at and share > 0.8 else None
    return f"On the grid's edge: add {direction or 'steps on both sides of it'}."


def tuning(found: list[Pool], keys: list[str]) -> list[Section]:
    others = [key for key in keys if key != LR]
    groups = grouped([each for each in found if each.status != "interrupted"], others)
    chart = Chart("tuning", "Final suboptimality against the step size", "first step size", "final gap")
    best, rows = [], []
    for i, (label, members) in enumerate(groups.items()):
        members.sort(key=lambda each: each.config[LR])
        lr, (final, error) = (
            [each.config[LR] for each in members],
            np.transpose([each.final for each in members]),
        )
        chart.lines.append(Line(label or "measured", lr, final, error, "joined", colour(i, len(groups))))
        if np.isnan(final).all():
            rows.append((np.inf, [label, "", "", "Every step size diverged: try smaller ones."]))
            continue
        at = int(np.nanargmin(final))
        note = edge_note(members, at)
        best.append(members[at])
        rows.append((final[at], [label or "all", number(lr[at], 4), with_error(final[at], error[at]), note]))
    table = [["Setting", "Best step size", "Final gap", "Note"], *(row for _, row in sorted(rows))]
    charts = [chart, *overlays("tuned", "Each at its best step size", best, keys)] if best else []
    return [Section("Each schedule at its best step size", charts=charts, table=table, name="tuning")]


def sweep_sections(found: list[Pool]) -> list[Section]:
    with np.errstate(all="ignore"):
        keys, sections = list(found[0].values) if found else [], []
        if LR in keys and all(isinstance(each.values[LR], float) for each in found):
            sections += tuning(found, keys)
        if "batch" in keys:
            sections += [*variance_law(found, keys), *floors(found, keys)]
        return [*curves(found, keys), *sections]
