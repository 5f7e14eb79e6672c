"""report.html for a run and for a sweep."""

from sgdstudy.errors import InputError
from sgdstudy.report import wording
from sgdstudy.report.comparison import SWEEP_CHARTS, sweep_sections
from sgdstudy.report.figures import RUN_CHARTS, chart_name, charts
from sgdstudy.report.layout import Finding, Section, write_page
from sgdstudy.report.own_fit import own_rows, own_sections
from sgdstudy.runs.ownership import FIGURES, REPORT
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import OWN_LOOP
from sgdstudy.runs.sweep import Sweep
from sgdstudy.theory.checks import check
from sgdstudy.theory.claims import Claim
from sgdstudy.verdicts import CONSISTENT, INCONCLUSIVE, NOT_APPLICABLE, UNCOUNTED, VIOLATED, overall, tally

OTHERS = "single-steps"
RUN_VIEWS = (REPORT, *(f"{FIGURES}/{name}.pdf" for name in RUN_CHARTS))
SWEEP_VIEWS = tuple(f"{FIGURES}/{name}.pdf" for name in SWEEP_CHARTS)


def write_run_report(run: Run, claims: list[Claim] | None = None) -> dict[str, bytes]:
    """Returns the figures as PNG, by name."""
    if run.folder is None or len(run.steps) < 1:
        raise InputError(f"The run in {run.folder} has saved no rows yet. Let it run further, then try again.")
    if run.info.config.loop == OWN_LOOP:
        return write_page(run.folder, wording.headline(run), own_sections(run), rows=own_rows(run))
    claims = claims or check(run)
    claims += [Claim(**vars(each)) for each in run.info.claims if each.id not in {claim.id for claim in claims}]
    sections = {chart.name: Section(chart.title, charts=[chart], name=chart.name) for chart in charts(run, claims)}
    sections[OTHERS] = Section("Single steps, the schedule and hitting times", name=OTHERS)
    findings = []
    for claim in sorted(claims, key=lambda claim: (claim.verdict != VIOLATED, claim.id in UNCOUNTED)):
        findings.append(Finding.of(claim))
        if claim.verdict != NOT_APPLICABLE:
            section = sections.get(chart_name(claim) or OTHERS, sections[OTHERS])
            findings[-1].link = section.name
            section.findings.append(findings[-1])
    facts = wording.facts(run)
    return write_page(
        run.folder,
        wording.headline(run),
        [section for section in sections.values() if section.charts or section.findings],
        findings=findings,
        rows=[*wording.setting(run), *wording.results(run), *facts],
        alerts=[f"{title}: {text}" for title, text in facts[:2] if run.status == "diverged"],
        command=run.info.command,
    )


def write_sweep_report(sweep: Sweep) -> None:
    claims = [(name, claim) for name, run in sweep.runs.items() for claim in run.info.claims]
    verdicts, findings = [claim.verdict for _, claim in claims], []
    if counted := tally(claim for _, claim in claims):
        verdict = overall([each for each in verdicts if each != INCONCLUSIVE or CONSISTENT not in verdicts])
        findings = [Finding("each run's claims", verdict, f"{counted}. runs.csv has them by run.", link="runs")]
    sections = sweep_sections(sweep)
    alerts = [f"{name} failed: {message}" for name, message in sweep.failures.items()]
    alerts += [f"{name} violates {claim.id}." for name, claim in claims if claim.verdict == VIOLATED][:20]
    if unfinished := len(sweep.waiting) + sum(run.status == "interrupted" for run in sweep.runs.values()):
        alerts.append(f"Not finished: {wording.counted(unfinished, 'run')}.")
    over = f" over {', '.join(sweep.swept)}" if sweep.swept else ""
    write_page(
        sweep.folder,
        f"A sweep of {wording.counted(len(sweep.table), 'run')}{over}",
        sections,
        findings=[*(finding for section in sections for finding in section.findings), *findings],
        alerts=alerts,
        command=sweep.command,
    )
