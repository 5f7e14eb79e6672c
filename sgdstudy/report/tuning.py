"""What a search found, in words and as a page."""

from typing import Any

import numpy as np

from sgdstudy.report.charts import Chart, Line
from sgdstudy.report.layout import Cell, Page, Section, write_page
from sgdstudy.report.lead import BAD, DOUBT, GOOD, Lead
from sgdstudy.report.numbers import counted, number, percent, with_error
from sgdstudy.report.wording import data_name
from sgdstudy.runs.tuning import Tuning

Row = dict[str, Any]
TRIALS = (
    "Each point is a trial on the search's own seeds. Lines join those with the schedule's usual options, and the "
    "others try another offset, stages, hold or warm-up. A diverged trial is left out."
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


def ranked_by(tuning: Tuning) -> tuple[str, str]:
    """The key of a row's value, and its name."""
    heldout = tuning.summary["config"].get("rank_by") == "heldout_loss"
    return ("heldout_loss", "held-out loss") if heldout else ("gap", final_name(tuning))


def options(row: Row) -> str:
    """As a command spells them, but for a long list of equal stages."""

    def shown(value: Any) -> str:
        if not isinstance(value, list):
            return f"{value:.4g}" if isinstance(value, float) else str(value)
        if len(value) > 3 and len(set(value)) == 1:
            return f"{len(value)} × {value[0]} steps"
        return str(value).replace(" ", "")

    return ", ".join(f"{name}={shown(value)}" for name, value in row.get("options", {}).items())


def choice(row: Row) -> str:
    return f"Batch {row['batch']} with a step of {number(row['lr'])}"


def method(row: Row) -> str:
    more = f" and {options(row)}" if options(row) else ""
    return f"{row['schedule']} with a step of {number(row['lr'])}{more} at batch {row['batch']}"


def budget_lead(tuning: Tuning) -> Lead:
    best, rows = tuning.summary["best"], tuning.summary["ranking"]
    if best["gap"] is None:
        return Lead(BAD, "No winner", "Every candidate diverged on fresh seeds. Search with more seeds.")
    key, name = ranked_by(tuning)
    sentence = f"It ends at a {name} of {with_error(best[key], best[f'{key}_sem'])} on fresh seeds."
    if key == "gap" and best["gap"] <= 2 * tuning.summary["problem"]["smallest_gap"]:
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
    lead = Lead(GOOD, f"Use {method(best)}", sentence, command=best["command"])
    if better := [row for row in rows if row.get("lower_heldout_loss")]:
        other = min(better, key=lambda row: row["heldout_loss"])
        lead.tone, lead.verdict = DOUBT, f"For the lowest training loss, use {method(best)}"
        lead.sentence += (
            f" But its held-out loss is {number(best['heldout_loss'])}, and that of {method(other)} is "
            f"{number(other['heldout_loss'])}. To search for the lowest held-out loss, set rank_by=heldout_loss."
        )
    return lead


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
    key = ranked_by(tuning)[0]

    def standing(row: Row) -> Cell:
        if row["gap"] is None:
            return Cell("diverged", tone=BAD)
        if row is rows[0] or row["tied"]:
            return Cell("best" if row is rows[0] else "within noise", tone=GOOD)
        return Cell(f"{number(row[key] / rows[0][key], 2)} times higher")

    columns: dict[str, Any] = {"Schedule": lambda row: row["schedule"]} if ranked else {}
    columns |= {
        "Batch": lambda row: str(row["batch"]),
        "Step size": lambda row: number(row["lr"]),
    }
    columns |= {"Options": options} if any(map(options, rows)) else {}
    columns["Steps"] = lambda row: f"{row['steps']:,}"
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
    """Each schedule at its best batch. Trials with other options are points beside the line."""
    (key, name), trials = ranked_by(tuning), tuning.table
    chart = Chart("gap_by_step_size", f"Final {name} against the step size", "first step size", f"final {name}")
    chart.caption = TRIALS
    firsts = {row["schedule"]: row for row in reversed(tuning.summary["ranking"])}
    for colour, (schedule, row) in enumerate(sorted(firsts.items())):
        own = trials[(trials["schedule"] == schedule) & (trials["batch"] == row["batch"])]
        own = own[own[key] < 1e3 * own[key].min()]
        varied = own.reindex(columns=["options"])["options"].notna()
        line, points = own[~varied], own[varied]
        label = f"{schedule}, batch {row['batch']}"
        chart.lines.append(Line(label, line["lr"], line[key], line[f"{key}_sem"], "joined", colour))
        chart.lines.append(Line("", points["lr"], points[key], kind="points", colour=colour))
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
        rows, (key, name) = summary["ranking"], ranked_by(tuning)
        groups = {
            each: [row for row in rows if row["schedule"] == each] for each in sorted({row["schedule"] for row in rows})
        }
        batches = by_batch("gap_by_batch", f"Final {name} at the best step", f"final {name}", groups, key)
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
    how = (
        f"The search made {counted(len(tuning.table), 'trial')}: {ends}. "
        f"The table comes from {counted(seeds, 'other seed')}, those that the command above uses. "
        "Within noise means that a 95% interval of the difference holds 0, or that it is under 5%."
    )
    found = Section(table=table(tuning), name="candidates"), Section(charts=charts(tuning), name="figures")
    sections = list(found if len(found[0].table) < 9 else found[::-1])
    rows = tuning.summary.get("ranking") or tuning.summary["batches"]
    typed = [(f"{row['schedule']}, batch {row['batch']}", row["command"]) for row in rows if "command" in row]
    commands = Section("The command for each row", rows=typed, name="commands")
    page = Page(
        title(tuning), lead(tuning), [*sections, commands, Section("How it was found", how)], tuning.summary["command"]
    )
    write_page(tuning.folder, page)
