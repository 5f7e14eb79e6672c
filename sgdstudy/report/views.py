"""Write the views of a run that has ended: the theory in TensorBoard, and the report."""

from pathlib import Path

import numpy as np

from sgdstudy.metrics import METRICS
from sgdstudy.runs import ownership
from sgdstudy.runs.disk import write_json
from sgdstudy.runs.folder import SUMMARY
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import EXACT
from sgdstudy.runs.tensorboard import BANDS, TensorBoard
from sgdstudy.theory.claims import Claim

PREDICTED = ("suboptimality", "grad_norm_sq", "distance_sq", "variance")


def require_room(folder: Path, report: bool) -> None:
    if report:
        from sgdstudy.report.pages import RUN_VIEWS  # Only a report needs Matplotlib and Jinja.
    ownership.require_free(folder, ownership.RUN, RUN_VIEWS if report else ())


def draw_theory(run: Run, claims: list[Claim], logged: np.ndarray, board: TensorBoard) -> None:
    """Each bound as `theory/<id>`, and each predicted curve, charted beside its quantity."""
    charts: dict[str, list[str]] = {}
    for claim in claims:
        c = claim.comparison
        if c is None or c.theory_label != "bound":
            continue
        columns = {f"theory/{claim.id}": c.theory}
        if c.label not in charts:
            charts[c.label] = [METRICS[c.metric].tag if c.metric else f"theory/measured_for_{claim.id}"]
            columns |= {} if c.metric else {charts[c.label][0]: c.mean}
        charts[c.label].append(f"theory/{claim.id}")
        board.log_rows(c.steps, columns)
    steps = np.flatnonzero(logged[: len(run.steps)])
    for name in PREDICTED if run.info.prediction else ():
        metric, tag = METRICS[name], f"theory/{run.info.prediction}_prediction/{name}"
        if name == "suboptimality" and run.info.prediction == EXACT:
            tag = "theory/exact-moments"
        board.log_rows(steps, {tag: run.steps[f"expected_{name}"].to_numpy()[steps]})
        label = next((label for label, tags in charts.items() if tags[0] == metric.tag), name)
        charts.setdefault(label, [metric.tag]).append(tag)
    board.log_layout([name for name in BANDS if run.steps[f"{name}_sem"].notna().any()], charts)


def publish(run: Run, claims: list[Claim], logged: np.ndarray, board: TensorBoard | None, report: bool) -> None:
    """The summary comes last, since it marks the run as ended."""
    assert run.folder is not None
    if board:
        draw_theory(run, claims, logged, board)
    if report:
        from sgdstudy.report.pages import write_run_report

        for name, png in write_run_report(run, claims).items():
            if board:
                board.log_image(name, png)
    write_json(run.folder / SUMMARY, run.summary)
