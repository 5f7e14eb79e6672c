"""What happens once a run has ended: the theory is set beside it, and its views are written."""

from pathlib import Path

import numpy as np

from sgdstudy.callbacks.events import BANDS, TAGS, TensorBoard
from sgdstudy.callbacks.recorder import logged_rows
from sgdstudy.problems import Linear
from sgdstudy.runs.disk import plain
from sgdstudy.runs.ownership import RUN, require_free
from sgdstudy.runs.run import Run
from sgdstudy.steppers.team import blas_controller
from sgdstudy.theory import facts, ridge
from sgdstudy.theory.checks import check
from sgdstudy.theory.claims import Claim
from sgdstudy.training.sizing import SECOND
from sgdstudy.training.study import Study


def add_exact_curve(run: Run, study: Study, wanted: bool | str) -> None:
    """Ridge's expected curves, floor and critical step. "auto" spends 3 s for a folder, and else a trifle."""
    problem, plan = study.problem, study.plan
    if not isinstance(problem, Linear) or problem.classify or run.departure:
        return
    cost = ridge.cost(problem, plan.steps)
    budget = 3 * SECOND if run.folder else max(0.03 * SECOND, study.cost.sum() / 10)
    if problem.quadratic is None or problem.d > ridge.MAX_FEATURES:
        limits = f"at most {ridge.MAX_FEATURES} features and a Hessian that is far from singular"
        run.summary["exact_curve_skipped"] = f"The exact curve needs {limits}."
    elif not wanted or (wanted == "auto" and cost > budget):
        run.summary["exact_curve_skipped"] = (
            f"The exact curve was skipped. It takes about {cost / SECOND:.2g} s: set measure.exact_curve=true."
        )
    elif plan.sampler.scheme != "shuffle":
        moments = ridge.moments(problem)
        for name, curve in moments.curves(plan.lr, plan.factor).items():
            run.steps[f"expected_{name}"] = curve[: len(run.steps)]
        run.constants["critical_step"] = moments.critical_step(plan.factor[0])
        if np.ptp(plan.lr) == np.ptp(plan.batch) == 0 < plan.lr[0] < run.constants["critical_step"]:
            run.constants["exact_floor"] = moments.floor(plan.lr[0], plan.factor[0])


def assess(run: Run, study: Study, exact_curve: bool | str) -> list[Claim]:
    with blas_controller().limit(limits=1, user_api="blas"):  # Waking threads costs more than these products.
        add_exact_curve(run, study, exact_curve)
        claims, slopes = check(run), facts.slopes(run)
    found = {
        "claims": [claim.record() for claim in claims],
        "slopes": slopes,
        "facts": facts.facts(run),
    }
    run.summary |= plain(found)
    return claims


def draw_theory(run: Run, claims: list[Claim], study: Study, board: TensorBoard) -> None:
    """Each bound as `theory/<id>`, charted beside its quantity."""
    charts: dict[str, list[str]] = {}
    for claim in claims:
        c = claim.comparison
        if c is None or c.theory_label != "bound":
            continue
        columns = {f"theory/{claim.id}": c.theory}
        if c.label not in charts:
            charts[c.label] = [TAGS[c.metric] if c.metric else f"theory/measured_for_{claim.id}"]
            columns |= {} if c.metric else {charts[c.label][0]: c.mean}
        charts[c.label].append(f"theory/{claim.id}")
        board.log_rows(c.steps, columns)
    if "expected_suboptimality" in run.steps:
        steps = np.flatnonzero(logged_rows(study.plan)[: len(run.steps)])
        board.log_rows(steps, {"theory/exact-moments": run.steps["expected_suboptimality"].to_numpy()[steps]})
        charts.setdefault("suboptimality", [TAGS["suboptimality"]]).append("theory/exact-moments")
    board.log_layout([name for name in BANDS if run.steps[f"{name}_sem"].notna().any()], charts)


def require_room(folder: Path, report: bool) -> None:
    if report:
        from sgdstudy.report.pages import RUN_VIEWS
    require_free(folder, RUN, RUN_VIEWS if report else ())


def publish(run: Run, claims: list[Claim], study: Study, board: TensorBoard | None, report: bool) -> None:
    if board:
        draw_theory(run, claims, study, board)
    if report:
        from sgdstudy.report.pages import write_run_report  # Only a report needs Matplotlib and Jinja.

        for name, png in write_run_report(run, claims).items():
            if board:
                board.log_image(name, png)
