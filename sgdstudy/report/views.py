"""Write the views of a run that has ended: the theory in TensorBoard, and the report."""

from pathlib import Path

import numpy as np

from sgdstudy.metrics import METRICS
from sgdstudy.runs import ownership
from sgdstudy.runs.disk import write_json
from sgdstudy.runs.folder import SUMMARY
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import EXACT
from sgdstudy.runs.tensorboard import BANDS, GLANCE, TensorBoard
from sgdstudy.runs.views import REPORT, matching, write_views
from sgdstudy.theory.claims import Claim, tightest_bound

PREDICTED = ("suboptimality", "grad_norm_sq", "distance_sq", "variance")


def require_room(folder: Path, report: bool) -> None:
    if report:
        from sgdstudy.report.pages import RUN_VIEWS  # Only a report needs Matplotlib and Jinja.
    ownership.require_free(folder, ownership.RUN, RUN_VIEWS if report else ())


def withdraw_report(folder: Path) -> None:
    """The run has gone on, so any report and its figures no longer describe it."""
    if (folder / REPORT).exists():
        from sgdstudy.report.pages import RUN_VIEWS

        write_views(folder, {}, stale=matching(folder, RUN_VIEWS))


def log_theory(run: Run, claims: list[Claim], logged: np.ndarray, board: TensorBoard) -> None:
    """Each bound as `theory/<id>`, and each predicted curve."""
    for claim in claims:
        if (c := claim.comparison) and c.theory_label == "bound":
            own = {} if c.metric else {f"theory/measured_for_{claim.id}": c.mean}
            board.log_rows(c.steps, {f"theory/{claim.id}": c.theory} | own)
    steps = np.flatnonzero(logged[: len(run.steps)])
    for name in PREDICTED if run.info.prediction else ():
        tag = f"theory/{run.info.prediction}_prediction/{name}"
        if name == "suboptimality" and run.info.prediction == EXACT:
            tag = "theory/exact-moments"
        board.log_rows(steps, {tag: run.steps[f"expected_{name}"].to_numpy()[steps]})


def beside_theory(run: Run, claims: list[Claim]) -> dict[str, dict[str, np.ndarray]]:
    """The curves of each chart, at the snapshots after 0."""
    steps, charts = run.snapshots[1:], {}

    def column(name: str) -> np.ndarray:
        return run.steps[name].to_numpy()[steps] if name in run.steps else np.full(len(steps), np.nan)

    for name in PREDICTED:
        bound = tightest_bound(claims, len(steps), name)
        charts[name] = {"measured": column(name), "predicted": column(f"expected_{name}"), "tightest_bound": bound}
    charts["batch_variance"] = {"measured": column("batch_variance"), "predicted": column("batch_variance_theory")}
    for claim in claims:
        if claim.id == "grad-bound" and (c := claim.comparison):
            charts["mean_gradient"] = {"measured": c.mean, "bound": c.theory}
    return charts


def draw_theory(run: Run, claims: list[Claim], board: TensorBoard) -> None:
    """TensorBoard's axes are linear and leave out outliers, so the curves are logarithms, all at the same steps."""
    layout = {}
    for name, curves in beside_theory(run, claims).items():
        known = {
            f"log10_{name}/{kind}": np.log10(np.where(y > 0, y, np.nan)) for kind, y in curves.items() if (y > 0).any()
        }
        if len(known) > 1:
            board.log_rows(run.snapshots[1:], known)
            layout[f"log₁₀ {METRICS[name].title.lower() if name in METRICS else 'mean squared gradient norm'}"] = list(
                known
            )
    board.log_layout([name for name in BANDS if run.steps[f"{name}_sem"].notna().any()], layout)
    glance = {
        "log10_gap": np.log10(run.steps["suboptimality"].clip(lower=run.smallest_gap or 1e-300)),
        "heldout_accuracy": run.steps["heldout_accuracy"],
    }
    board.log_rows(
        run.snapshots, {f"{GLANCE}/{name}": values.to_numpy()[run.snapshots] for name, values in glance.items()}
    )


def publish(run: Run, claims: list[Claim], logged: np.ndarray, board: TensorBoard | None, report: bool) -> None:
    """The summary comes last, since it marks the run as ended."""
    assert run.folder is not None
    if board:
        log_theory(run, claims, logged, board)
        draw_theory(run, claims, board)
    if report:
        from sgdstudy.report.pages import write_run_report

        images = write_run_report(run, claims)
        if board:
            board.log_figures(images)
    write_json(run.folder / SUMMARY, run.summary)
