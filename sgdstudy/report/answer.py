"""A run's answer: how it ended, how far and how fast it fell, and whether the theory agrees."""

import math

import numpy as np

from sgdstudy.report.lead import BAD, DOUBT, GOOD, PLAIN, Lead, Tile
from sgdstudy.report.names import name_of
from sgdstudy.report.numbers import in_one_style, number, percent
from sgdstudy.report.rates import rate_tile
from sgdstudy.report.wording import final_value
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import DIVERGED, INTERRUPTED
from sgdstudy.theory.bounds import BOUNDS
from sgdstudy.verdicts import CONSISTENT, INCONCLUSIVE, VIOLATED, tally

ENDINGS = {
    "converged": (GOOD, "Converged"),
    "floor": (GOOD, "Converged as far as noise allows"),
    "descending": (PLAIN, "Converging, but not there yet"),
    "unclear": (DOUBT, "Cannot tell whether it converged"),
    "stalled": (BAD, "Did not converge"),
    "rising": (BAD, "Did not converge"),
    "above_start": (BAD, "Failed"),
    "diverged": (BAD, "Failed"),
    "below_f_star": (BAD, "The gaps are wrong"),
}
ON_THE_GAP = {bound.id for bound in BOUNDS if bound.quantity.metric == "suboptimality"}


def first(run: Run, name: str) -> float:
    values = run.steps[name].dropna()
    return float(values.iat[0]) if len(values) else math.nan


def ending(run: Run) -> Lead:
    if run.status == INTERRUPTED:
        done = f"It stopped at step {max(len(run.steps) - 1, 0):,} of {run.info.config.steps:,}."
        return Lead(DOUBT, "Not finished", f"{done} The same command on this folder resumes it.")
    if not (phase := run.info.facts.get("phase")):
        tone, verdict = (BAD, "Diverged") if run.status == DIVERGED else (PLAIN, "Finished")
        return Lead(tone, verdict, "A meter was left out, so there is no more to say of how it ended.")
    tone, verdict = ENDINGS.get(phase.value, (PLAIN, "Finished"))
    start, text = first(run, "suboptimality"), phase.text.removeprefix("converged: ").removeprefix("unclear: ")
    if tone != BAD and phase.value != "converged" and run.final("suboptimality")[0] > start / 2 > run.smallest_gap:
        tone, verdict = (DOUBT, "Far from converged") if phase.value == "descending" else (BAD, "Did not converge")
    return Lead(tone, verdict, in_one_style(text[0].upper() + text[1:]))


def change_between(start: float, end: float) -> str:
    if not start > 0 < end:
        return ""
    direction, factor = "lower" if end < start else "higher", max(start / end, end / start)
    if factor < 1.005:
        return "hardly changed"
    return f"{number(factor, 2)} times {direction}" if factor > 2 else f"{abs(end / start - 1):.0%} {direction}"


def progress_tiles(run: Run) -> list[Tile]:
    convex, tiles = run.info.problem.convex, []
    name, label = ("suboptimality", "Gap to the least loss") if convex else ("loss", "Training loss")
    label += "" if convex or run.info.constants.f_star else ", which is the gap here"
    start, end = first(run, name), run.final(name)[0]
    if run.status == DIVERGED:
        return [Tile(label, f"{number(start)} → diverged", tone=BAD)]
    if not math.isnan(start):
        change = change_between(start, end)
        loss = f"; the loss went from {number(first(run, 'loss'))} to {number(run.final('loss')[0])}" if convex else ""
        shown = number(start, 3 if end < 0.9 * start else 4)
        rounding = convex and end <= run.smallest_gap
        value = f"{shown} → {'0, to rounding' if rounding else final_value(run, name)}"
        tiles.append(Tile(label, value, (("" if rounding else change) + loss).removeprefix("; ")))
    if not math.isnan(before := first(run, "heldout_accuracy")):
        value = f"{percent(before)} → {final_value(run, 'heldout_accuracy')}"
        tiles.append(Tile("Held-out accuracy", value, f"held-out loss {final_value(run, 'heldout_loss')}"))
    return tiles


def wrong_f_star(run: Run) -> bool:
    """A network's is the user's own setting, so it is no fault of the theory."""
    return not run.info.problem.convex and getattr(run.info.facts.get("phase"), "value", "") == "below_f_star"


def theory_tile(run: Run) -> list[Tile]:
    claims = {claim.id: claim for claim in run.info.claims}
    if not claims:
        return []
    if wrong_f_star(run):
        return [Tile("Theory", "Cannot be checked", "It needs a problem.f_star that is below the loss.", DOUBT)]
    if any(claim.verdict == VIOLATED for claim in claims.values()):
        return [Tile("Theory", "Contradicted", f"Checks: {tally(claims.values())}.", BAD)]
    counts, predicted = f"Checks: {tally(claims.values()) or 'none'}.", claims.get("prediction")
    ratios = [claims[name].numbers.get("final_ratio") for name in ON_THE_GAP & claims.keys()]
    tightest = max((ratio for ratio in ratios if ratio and ratio < 1), default=0)
    if tightest and run.final("suboptimality")[0] > run.smallest_gap:
        ends = "close to it" if tightest > 0.8 else f"{number(1 / tightest, 2)} times above it"
        counts = f"The tightest bound holds, and ends {ends}. {counts}"
    if run.status == DIVERGED and "divergence" in claims and claims["divergence"].verdict == CONSISTENT:
        return [
            Tile(
                "Theory",
                "Agrees: such a step must diverge",
                f"The critical step is {number(run.info.constants.critical_step)}.",
            )
        ]
    if predicted and predicted.verdict == CONSISTENT:
        return [Tile("Theory", "Agrees: it lies on the predicted curve", counts, GOOD)]
    if run.info.config.seeds == 1 and run.info.config.batch != "full":
        return [Tile("Theory", "Cannot be tested with one seed", "It speaks of means over many seeds.", DOUBT)]
    if predicted and predicted.verdict == INCONCLUSIVE and run.status != DIVERGED:
        return [Tile("Theory", "Cannot confirm the predicted curve", in_one_style(predicted.reason), DOUBT)]
    if all(
        claim.verdict not in (CONSISTENT, INCONCLUSIVE)
        for name, claim in claims.items()
        if name not in ("update", "f-star")
    ):
        return [Tile("Theory", "No theorem covers this run", counts)]
    if not run.info.problem.convex:
        return [Tile("Theory", "Not contradicted", f"It promises a small mean gradient, and not a low loss. {counts}")]
    return [Tile("Theory", "Not contradicted", counts)]


def run_lead(run: Run) -> Lead:
    with np.errstate(all="ignore"):
        lead = ending(run)
        lead.tiles = [*progress_tiles(run), *rate_tile(run), *theory_tile(run)]
    violated = [claim for claim in run.info.claims if claim.verdict == VIOLATED and not wrong_f_star(run)]
    lead.alerts = [f"“{name_of(claim.id)}” is violated. {in_one_style(claim.reason)}" for claim in violated[:2]]
    if violated and lead.tone != BAD:
        lead.tone, lead.verdict = BAD, f"{lead.verdict}, but the theory is contradicted"
    return lead
