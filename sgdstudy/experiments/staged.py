"""Halving the step, or doubling the batch, keeps the fast start of a constant step and loses its floor."""

from sgdstudy.experiments.lab import Lab, Outcome, slug
from sgdstudy.report.charts import AXES, Chart
from sgdstudy.report.figures import measured
from sgdstudy.schedules import Constant, Inverse, Staged, StagedBatch


def run(lab: Lab, steps: int) -> Outcome:
    """Every schedule starts from the same step. Batches have no repeats, so a doubled one ends as the full batch."""
    outcome = Outcome()
    for label, problem in lab.strongly_convex().items():
        batch = min(64, max(1, problem.n // 8))
        schedules = {
            "constant": Constant(),
            "1/τ": Inverse(),
            "halve the step": Staged(),
            "double the batch": StagedBatch(),
        }
        runs = {
            name: lab.train(
                problem,
                schedule,
                batch=batch,
                sampling="distinct",
                steps=steps // (4 if "batch" in name else 1),
            )
            for name, schedule in schedules.items()
        }
        runs["gradient descent"] = lab.train(problem, batch="full", steps=steps // 4)
        outcome.claims(label, runs.values(), "staged", "contraction", "zero-noise")
        floor, floor_error = runs["constant"].final("suboptimality")
        for name in ("halve the step", "double the batch"):
            gap, error = runs[name].final("suboptimality")
            reason = f"It ends at a gap of {gap:.2g}, and the constant step at {floor:.2g}."
            holds = gap + 2 * error < floor - 2 * floor_error
            outcome.observe(f"{name}: {label}", "Stages go below the floor of the constant step", holds, reason)
        for x, (word, axis) in AXES.items():
            lines = [measured(run, "suboptimality", name, colour, x) for colour, (name, run) in enumerate(runs.items())]
            for line in lines:  # The noise-free curves would squeeze the stairs flat.
                line.y = line.y.where(line.y > floor / 1e3)
            outcome.charts.append(Chart(slug("staged", word, label), f"By {word}: {label}", axis, "F − F*", lines))
        outcome.numbers[label] = {
            name: {"final": run.final("suboptimality")[0], "samples": run.steps["samples"].iat[-1]}
            for name, run in runs.items()
        }
    return outcome
