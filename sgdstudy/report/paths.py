"""For a problem with two parameters: some seeds' paths over the contours of F."""

import numpy as np

from sgdstudy.report.charts import Chart, Line
from sgdstudy.runs.run import Run

SHOWN_SEEDS = 5


def path_lines(run: Run, label: str = "", colour: int | None = None) -> list[Line]:
    """With a `colour`, all the paths share it and one label."""
    x, y = run.per_seed("theta_1").T[:SHOWN_SEEDS], run.per_seed("theta_2").T[:SHOWN_SEEDS]
    if colour is None:
        return [Line(f"seed {i}", x[i], y[i], kind="path", colour=i) for i in range(len(x))]
    return [Line("" if i else label, x[i], y[i], kind="path", colour=colour) for i in range(len(x))]


def paths_chart(run: Run) -> list[Chart]:
    if not (landscape := run.info.landscape):
        return []
    lines = path_lines(run)
    lines.append(Line("start", lines[0].x[:1], lines[0].y[:1], kind="points", colour=7))
    if (optimum := run.info.constants.optimum) is not None:
        x, y = np.reshape(optimum, (2, 1))
        lines.append(Line("θ*", x, y, kind="points", colour=6))
    caption = "Grey lines are contours of F. Each path joins one seed's snapshots, so it skips steps."
    chart = Chart("paths", "Paths over the contours of F", "θ₁", "θ₂", lines, caption, log_x=False, log_y=False)
    chart.contours = landscape
    return [chart]
