"""report.html for a run: the answer, then the curves, and then the claims."""

from collections import defaultdict

from sgdstudy.errors import InputError
from sgdstudy.report import wording
from sgdstudy.report.answer import run_lead
from sgdstudy.report.charts import Chart
from sgdstudy.report.figures import RUN_CHARTS, bounds_chart_name, charts
from sgdstudy.report.layout import Finding, Page, Section, write_page
from sgdstudy.report.names import GROUPS, NAMES, OWN_GROUP, group_of, in_plain_words, name_of
from sgdstudy.report.numbers import counted
from sgdstudy.report.own_fit import own_page
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import OWN_LOOP
from sgdstudy.runs.views import FIGURES, REPORT
from sgdstudy.theory.checks import check
from sgdstudy.theory.claims import Claim
from sgdstudy.verdicts import NOT_APPLICABLE, VIOLATED

RUN_VIEWS = (REPORT, *(f"{FIGURES}/{name}.pdf" for name in RUN_CHARTS))
PROMISES = (
    "For a network, theory promises that the mean of ‖∇F‖² over the steps gets small, if the curvature stays below L. "
    "It does not promise a low loss, a minimum, or good held-out accuracy. "
    "L is only measured, so each bound is empirical."
)
FIRST_SCREEN = {
    True: ("suboptimality", "gap_parts", "grad_norm_sq"),
    False: ("heldout_loss", "suboptimality", "mean_gradient", "grad_norm_sq"),
}


def first_charts(run: Run, found: dict[str, Chart]) -> list[Chart]:
    """Two of them, which are taken out of `found`."""
    names = [name for name in FIRST_SCREEN[run.info.problem.convex] if name in found]
    if names[:2] == ["heldout_loss", "suboptimality"]:  # The first has the training loss too.
        del names[1]
    return [found.pop(name) for name in names[:2]]


def claim_sections(run: Run, claims: list[Claim], bounded: dict[str, Chart]) -> list[Section]:
    """Violated claims come first, and those that do not apply share a line for each reason."""
    text = "A bound holds if the measurement stays under it. Beside each is how far above it ends."
    sections = [
        Section("What the theory says", text if run.info.problem.convex else f"{PROMISES} {text}", name="claims")
    ]
    groups = {title: Section(title, minor=True) for title in ("Violated", *GROUPS, OWN_GROUP)}
    reasons, order = defaultdict(list), [*NAMES, *(claim.id for claim in claims)]
    for claim in sorted(claims, key=lambda claim: order.index(claim.id)):
        if claim.verdict == NOT_APPLICABLE:
            reasons[in_plain_words(claim.reason)].append(name_of(claim.id))
            continue
        finding, group = Finding.of(claim), groups["Violated" if claim.verdict == VIOLATED else group_of(claim.id)]
        finding.name = name_of(claim.id)
        group.findings.append(finding)
        if claim.comparison and (chart := bounded.pop(bounds_chart_name(claim.comparison), None)):
            group.charts.append(chart)
    sections += [group for group in groups.values() if group.findings]
    if reasons:
        rows = [
            [reason, "; ".join(names) if len(names) <= 3 else counted(len(names), "claim")]
            for reason, names in reasons.items()
        ]
        sections.append(Section("Claims that do not apply", table=[["Why", "Which"], *rows], minor=True))
    return sections


def run_page(run: Run, claims: list[Claim] | None = None) -> Page:
    if run.info.config.loop == OWN_LOOP:
        return own_page(run)
    claims = claims or check(run)
    claims += [Claim(**vars(each)) for each in run.info.claims if each.id not in {claim.id for claim in claims}]
    found = {chart.name: chart for chart in charts(run, claims)}
    first = Section(charts=first_charts(run, found), name="answer")
    theory = claim_sections(run, claims, found)
    sections = [
        first,
        Section("The run", rows=[*wording.setting(run), *wording.facts(run)], name="run"),
        Section("At the end", rows=wording.results(run), minor=True),
        Section("More curves", charts=list(found.values()), name="curves"),
    ]
    sections = [section for section in sections if section.rows or section.charts]
    return Page(wording.headline(run), run_lead(run), [*sections, *theory], run.info.command)


def write_run_report(run: Run, claims: list[Claim] | None = None) -> dict[str, bytes]:
    """Returns the figures as PNG, by name, with the main one first."""
    if run.folder is None or len(run.steps) < 1:
        raise InputError(f"The run in {run.folder} has saved no rows yet. Let it run further, then try again.")
    return write_page(run.folder, run_page(run, claims))
