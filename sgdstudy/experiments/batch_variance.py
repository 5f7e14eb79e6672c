"""The variance of a mini-batch gradient falls as 1/b."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgdstudy.experiments.draws import Frozen
from sgdstudy.experiments.lab import Lab, NotApplicable, Outcome, slug
from sgdstudy.problems import Problem
from sgdstudy.report.charts import Chart, Line
from sgdstudy.report.lead import Tile
from sgdstudy.report.numbers import fixed
from sgdstudy.sampling import Sampler
from sgdstudy.theory.statistics import EQUALITY_ERRORS, fit_slope, standard_error
from sgdstudy.training import devices
from sgdstudy.verdicts import VIOLATED

SLOPE_TOLERANCE = 0.03
X, Y = "batch size b", "E‖g − ∇F‖²"


def weights_after(lab: Lab, problem: Problem, steps: int) -> Tensor:
    if (weights := lab.train(problem, steps=steps, seeds=1, measure_every=steps).weights) is None:
        raise NotApplicable("Training diverged at the automatic step, so there is no θ to freeze.")
    return torch.from_numpy(weights[0])


def curve(frozen: Frozen, sampler: Sampler, batches: list[int], streams: Iterator[int]) -> dict[str, Any]:
    """V comes from the per-sample gradients of the full data, and never enters the measurement."""
    draws = [frozen.draw(sampler, batch, next(streams)) for batch in batches]
    samples, predicted = (
        np.array([each.errors for each in draws]),
        frozen.variance * sampler.factor(np.array(batches)),
    )
    measured, error, fit = samples.mean(1), standard_error(samples), fit_slope(np.array(batches), samples)
    return {
        "batch": batches,
        "measured": measured,
        "measured_sem": error,
        "predicted": predicted,
        "variance": frozen.variance,
        **fit.record(),
        "errors_off": float(np.max(abs(measured - predicted) / (error + 1e-6 * predicted))),
        "bias_off": float(np.sqrt(np.max([each.bias_sq * each.batches for each in draws] / predicted))),
    }


def lines(found: dict[str, Any], label: str, colour: int, theory: str = "") -> list[Line]:
    return [
        Line(label, found["batch"], found["measured"], found["measured_sem"], "points", colour),
        Line(theory, found["batch"], found["predicted"], kind="theory", colour=colour),
    ]


def judge(outcome: Outcome, label: str, stages: dict[str, Any], distinct: dict[str, Any]) -> None:
    slopes, off = (
        [found["slope"] for found in stages.values()],
        max(found["errors_off"] for found in stages.values()),
    )
    fitted = ", ".join(f"{slope:.3f}" for slope in slopes).replace("-", "−")
    outcome.observe(
        f"batch-var: {label}",
        "E‖g − ∇F‖² = V(θ)/b, for batches drawn with replacement",
        max(abs(slope + 1) for slope in slopes) <= SLOPE_TOLERANCE and off <= EQUALITY_ERRORS,
        f"Slopes {fitted} at the start, middle and end. The worst point is {off:.1f} standard errors from V/b.",
        VIOLATED,
    )
    outcome.observe(
        f"batch-var without repeats: {label}",
        "E‖g − ∇F‖² = V(θ)(n − b)/(b(n − 1))",
        distinct["errors_off"] <= EQUALITY_ERRORS,
        f"The worst point is {distinct['errors_off']:.1f} standard errors from the curve.",
        VIOLATED,
    )
    bias = max(found["bias_off"] for found in (*stages.values(), distinct))
    reason = f"The mean of the drawn gradients is at most {bias:.1f} standard errors from ∇F."
    outcome.observe(f"unbiased: {label}", "E g = ∇F(θ)", bias <= EQUALITY_ERRORS, reason, VIOLATED)


def run(lab: Lab, steps: int, largest_batch: int) -> Outcome:
    """θ is frozen at the start, middle and end of training. At each b, thousands of batches are drawn."""
    seed, streams = lab.settings.get("seed", 0), count(1)
    headline = Chart("batch_variance", "The variance of a mini-batch gradient falls as 1/b", X, Y)
    headline.caption = "Points are measured from drawn batches, halfway through training. Dashed lines are V/b."
    outcome, batches = Outcome(charts=[headline]), [2**k for k in range(max(2, largest_batch.bit_length()))]
    for colour, (label, problem) in enumerate(lab.problems.items()):
        weights = {"start": problem.initial()} | {
            stage: weights_after(lab, problem, max(1, at)) for stage, at in (("middle", steps // 2), ("end", steps))
        }
        device = devices.resolve_device(lab.settings.get("device", "auto"), problem.sparse)
        with devices.running_on(device):
            placed = problem.to(device, problem.dtype)
            frozen = {stage: Frozen(placed, theta) for stage, theta in weights.items()}
            stages = {
                stage: curve(at, Sampler(problem.n, "iid", seed), batches, streams) for stage, at in frozen.items()
            }
            below_n = [b for b in (2**k for k in range(11)) if b < problem.n]
            distinct = curve(frozen["middle"], Sampler(problem.n, "distinct", seed), below_n, streams)
        judge(outcome, label, stages, distinct)

        middle = stages["middle"]
        slope, low, high = (fixed(value, 3) for value in (middle["slope"], *middle["slope_interval"]))
        outcome.tiles.append(Tile(label, f"Slope {slope}", f"95% interval {low} to {high}. The theory says −1."))
        last = colour == len(lab.problems) - 1
        headline.lines += lines(
            middle, f"{label.split()[0]}: slope {slope} ({low} to {high})", colour, "predicted V/b" * last
        )
        own = [
            line for i, (stage, found) in enumerate(stages.items()) for line in lines(found, f"{stage} of training", i)
        ]
        own += lines(distinct, "middle, without repeats", 3, "V(n−b)/(b(n−1))")
        outcome.charts.append(
            Chart(
                slug("batch_variance", label),
                label,
                X,
                Y,
                own,
                "Dashed lines are predicted, from the variance V of one of the n rows' gradients.",
            )
        )
        outcome.numbers = outcome.numbers or stages["middle"] | {"problem": label, "problems": {}}
        outcome.numbers["problems"][label] = stages | {"distinct": distinct}
    return outcome
