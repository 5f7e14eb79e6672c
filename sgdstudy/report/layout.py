"""A page as plain data, and how it becomes one self-contained HTML file."""

import base64
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from sgdstudy.report.charts import Chart, draw, encode
from sgdstudy.runs.ownership import FIGURES, REPORT, write_views
from sgdstudy.runs.summary import Verdict
from sgdstudy.verdicts import CONSISTENT, INCONCLUSIVE, UNCOUNTED

SCRIPTED = re.compile(r"(?<=[^\s_])([_^])(?:\{([^}]*)\}|(max|crit|[0-9]+|[A-Za-zτ](?![A-Za-z])))")


@dataclass
class Finding:
    """A row of the verdict table. `link` names the chart or section that shows it."""

    name: str
    verdict: str
    reason: str
    statement: str = ""
    assumes: list[str] = field(default_factory=list)
    ratio: float | None = None
    link: str | None = None
    final_ratio: float | None = None

    @classmethod
    def of(cls, claim: Verdict) -> Self:
        uncounted = claim.id in UNCOUNTED and claim.verdict in (CONSISTENT, INCONCLUSIVE)
        reason = claim.reason + (f" Not counted: it is {UNCOUNTED[claim.id]}." if uncounted else "")
        final = claim.numbers.get("final_ratio")
        return cls(claim.id, claim.verdict, reason, claim.statement, claim.assumes, claim.ratio, final_ratio=final)


@dataclass
class Section:
    title: str
    text: str = ""
    charts: list[Chart] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    table: list[list[str]] = field(default_factory=list)  # The first row is the header.
    command: str | None = None
    name: str = ""
    folded: bool = False


def mathematics(text: str) -> Markup:
    """Our own formulas, with x_i and x^{p} set as subscripts and superscripts."""

    def tag(match: re.Match[str]) -> str:
        kind = "sub" if match[1] == "_" else "sup"
        return f"<{kind}>{match[2] or match[3]}</{kind}>"

    return Markup(SCRIPTED.sub(tag, str(escape(text))))


def write_page(
    folder: Path, title: str, sections: list[Section], attachments: dict[str, str] | None = None, **parts: Any
) -> dict[str, bytes]:
    """Write the page, a PDF of each figure and any `attachments`. Returns the figures as PNG, by name."""
    images = {}
    views: dict[str, bytes | str] = {**(attachments or {})}
    for chart in (chart for section in sections for chart in section.charts):
        figure = draw(chart)
        images[chart.name] = encode(figure, "png")
        views[f"{FIGURES}/{chart.name}.pdf"] = encode(figure, "pdf")
    templates = Environment(loader=PackageLoader("sgdstudy.report", "."), autoescape=True, undefined=StrictUndefined)
    templates.filters |= {
        "mathematics": mathematics,
        "embedded": lambda name: base64.b64encode(images[name]).decode(),
    }
    parts = {"findings": [], "rows": [], "alerts": [], "command": None} | parts
    views[REPORT] = templates.get_template("page.html").render(title=title, sections=sections, **parts)
    write_views(folder, views)
    return images
