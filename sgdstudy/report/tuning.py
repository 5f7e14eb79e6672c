"""What a search found, in words and as a page."""

from typing import Any

import numpy as np

from sgdstudy.report.charts import Chart, Line
from sgdstudy.report.layout import Cell, Page, Section, write_page
from sgdstudy.report.lead import BAD, GOOD, Lead
from sgdstudy.report.numbers import counted, number, percent, with_error
from sgdstudy.report.wording import data_name
from sgdstudy.runs.tuning import Tuning

Row = dict[str, Any]
TRIALS = (
    "Each point is a trial on the search's own seeds. A hopeless trial has fewer seeds, and a diverged one is left out."
)


def title(tuning: Tuning) -> str:
    config = tuning.summary["config"]
    ((kind, value),) = config["goal"].items()
    aim = (
        f"{number(value)} times the first gap" if tuning.summary["problem"]["convex"] else f"a loss of {number(value)}"
    )
    goal = aim if kind == "target" else f"{number(value, 9)} {kind.removesuffix('s' * (value == 1))}"
    problem = f"{config['problem']['name']} on {data_name(config['data'])}"
    return f"A search for {goal}: {problem}, with {config['optimizer']['name']}"


def final_name(tuning: Tuning) -> str:
    return "loss" if not tuning.summary["problem"]["convex"] and not tuning.summary["problem"]["f_star"] else "gap"


def choice(row: Row) -> str:
    return f"Batch {row['batch']} with a step of {number(row['lr'])}"


def budget_lead(tuning: Tuning) -> Lead:
    best, rows = tuning.summary["best"], tuning.summary["ranking"]
    if best["gap"] is None:
        return Lead(BAD, "No winner", "Every candidate diverged on fresh seeds. Search with more seeds.")
    sentence = f"It ends at a {final_name(tuning)} of {with_error(best['gap'], best['gap_sem'])} on fresh seeds."
    if best["gap"] <= 2 * tuning.summary["problem"]["smallest_gap"]:
        sentence = "It converges to within rounding, so a smaller budget would do."
    tied = [row for row in rows[1:] if row["tied"]]
    if others := dict.fromkeys(row["schedule"] for row in tied if row["schedule"] != best["schedule"]):
        sentence += f" Within noise of it: {', '.join(others)}."
    quickest = min(
        (row for row in tied if row["schedule"] == best["schedule"]), key=lambda row: row["steps"], default=best
    )
    if quickest["steps"] < best["steps"]:
        sentence += f" {choice(quickest)} does as well in {counted(quickest['steps'], 'step')}."
    if tuning.summary["config"]["seeds"] < 2 and best["batch"] != "full":
        sentence += " With one seed the order may be chance."
    verdict = f"Use {best['schedule']} with a step of {number(best['lr'])} at batch {best['batch']}"
    return Lead(GOOD, verdict, sentence, command=best["command"])


def target_lead(tuning: Tuning) -> Lead:
    best, critical, rows = (tuning.summary[key] for key in ("best", "critical_batch", "batches"))
    low, high = (number(each) for each in critical["interval"])
    verdict = f"The critical batch is about {number(critical['value'], 2)}"
    sentence = f"Its 95% interval is {low} to {high}. A much larger batch at most halves the steps."
    if critical["beside_those_tried"] == "below":
        verdict, sentence = (
            f"The critical batch is at most {rows[0]['batch']}",
            "No batch halves the steps that it needs.",
        )
    elif critical["beside_those_tried"] == "above":
        verdict, sentence = (
            "Gains last up to the largest batch",
            "Each smaller batch needs over twice its steps, or never gets there.",
        )
    level = f"a {final_name(tuning)} of {number(tuning.summary['target_gap'])}"
    sentence += f" {choice(best)} reaches the target, {level}, in {counted(best['steps'], 'step')} on average."
    return Lead(GOOD, verdict, sentence, command=best["command"])


def lead(tuning: Tuning) -> Lead:
    return budget_lead(tuning) if "ranking" in tuning.summary else target_lead(tuning)


def table(tuning: Tuning) -> list[list[Any]]:
    """The candidates on fresh seeds."""
    ranked = "ranking" in tuning.summary
    rows: list[Row] = tuning.summary["ranking" if ranked else "batches"]

    def standing(row: Row) -> Cell:
        if row["gap"] is None:
            return Cell("diverged", tone=BAD)
        if row is rows[0] or row["tied"]:
            return Cell("best" if row is rows[0] else "within noise", tone=GOOD)
        return Cell(f"{number(row['gap'] / rows[0]['gap'], 2)} times higher")

    columns: dict[str, Any] = {"Schedule": lambda row: row["schedule"]} if ranked else {}
    columns |= {
        "Batch": lambda row: str(row["batch"]),
        "Step size": lambda row: number(row["lr"]),
        "Steps": lambda row: f"{row['steps']:,}",
    }
    if ranked:
        columns[f"Final {final_name(tuning)}"] = lambda row: with_error(row["gap"], row["gap_sem"])
    else:
        columns["95% interval"] = lambda row: " to ".join(number(each, 9) for each in row["steps_interval"])
        columns["Samples"] = lambda row: f"{row['samples']:,}"
    for name, heading, style in (
        ("heldout_loss", "Held-out loss", with_error),
        ("heldout_accuracy", "Held-out accuracy", percent),
    ):
        if name in tuning.summary["best"]:
            columns[heading] = lambda row, name=name, style=style: style(row.get(name), row.get(f"{name}_sem"))
    columns |= {"Beside the best": standing} if ranked else {}
    return [list(columns), *([cell(row) for cell in columns.values()] for row in rows)]


def gap_by_step(tuning: Tuning) -> Chart:
    """Each schedule at its best batch."""
    name, trials = final_name(tuning), tuning.table
    chart = Chart(
        "gap_by_step_size", f"Final {name} against the step size", "first step size", f"final {name}", caption=TRIALS
    )
    firsts = {row["schedule"]: row for row in reversed(tuning.summary["ranking"])}
    least = trials["gap"].min()
    for colour, (schedule, row) in enumerate(sorted(firsts.items())):
        own = trials[(trials["schedule"] == schedule) & (trials["batch"] == row["batch"])]
        gaps = own["gap"].where(own["gap"] < 1e3 * max(least, own["gap"].min()))
        chart.lines.append(Line(f"{schedule}, batch {row['batch']}", own["lr"], gaps, own["gap_sem"], "joined", colour))
    return chart


def by_batch(name: str, title: str, y_label: str, groups: dict[str, list[Row]], key: str) -> Chart:
    chart = Chart(name, title, "batch size b", y_label)
    for colour, (label, rows) in enumerate(groups.items()):
        rows = sorted((row for row in rows if row["batch"] != "full"), key=lambda row: row["batch"])
        values = np.array([row[key] for row in rows], float)
        chart.lines.append(Line(label, [row["batch"] for row in rows], values, kind="joined", colour=colour))
    return chart


def charts(tuning: Tuning) -> list[Chart]:
    summary = tuning.summary
    if "ranking" in summary:
        rows, name = summary["ranking"], final_name(tuning)
        groups = {
            each: [row for row in rows if row["schedule"] == each] for each in sorted({row["schedule"] for row in rows})
        }
        batches = by_batch("gap_by_batch", f"Final {name} at the best step", f"final {name}", groups, "gap")
        return [gap_by_step(tuning), *([batches] if len(rows) > len(groups) else [])]
    found, critical, fewest = [], summary["critical_batch"]["value"], summary["batches"][-1]["crossing"]
    for key in ("steps", "samples"):
        chart = by_batch(
            f"{key}_by_batch", f"{key.title()} to reach the target", key, {"at the best step": summary["batches"]}, key
        )
        b, y = np.array(chart.lines[0].x, float), chart.lines[0].y
        if len(b) and critical:
            if key == "steps":
                chart.lines.append(Line("twice the fewest steps", b, 0 * b + 2 * fewest, kind="theory", colour=6))
            chart.lines.append(
                Line(
                    f"critical batch B = {number(critical, 2)}",
                    [critical] * 2,
                    [y.min(), y.max()],
                    kind="guide",
                    colour=1,
                )
            )
        found.append(chart)
    return found


def write_tuning_report(tuning: Tuning) -> None:
    assert tuning.folder is not None
    seeds, statuses = tuning.summary["config"]["seeds"], tuning.table["status"].value_counts()
    ends = ", ".join(f"{count} {status}" for status, count in statuses.items())
    method = (
        f"The search made {counted(len(tuning.table), 'trial')}: {ends}. "
        f"The table comes from {counted(seeds, 'other seed')}, those that the command above uses. "
        "Within noise means that a 95% interval of the difference holds 0, or that it is under 5%."
    )
    found = Section(table=table(tuning), name="candidates"), Section(charts=charts(tuning), name="figures")
    sections = list(found if len(found[0].table) < 9 else found[::-1])
    page = Page(
        title(tuning), lead(tuning), [*sections, Section("How it was found", method)], tuning.summary["command"]
    )
    write_page(tuning.folder, page)
