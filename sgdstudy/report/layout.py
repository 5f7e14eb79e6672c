"""A page as plain data, and how it becomes one self-contained HTML file."""

import base64
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from sgdstudy.report.charts import Chart, draw, encode
from sgdstudy.report.lead import Lead
from sgdstudy.report.names import in_plain_words, labelled
from sgdstudy.report.numbers import number
from sgdstudy.runs.summary import Verdict
from sgdstudy.runs.views import FIGURES, REPORT, digests, write_views
from sgdstudy.verdicts import CONSISTENT, INCONCLUSIVE, UNCOUNTED

SCRIPTED = re.compile(r"(?<=[^\s_])([_^])(?:\{([^}]*)\}|(max|min|crit|[0-9]+|[A-Za-zτ](?![A-Za-z])))")


@dataclass
class Finding:
    """A claim and its verdict. `name` starts with the claim's id, if it has one."""

    name: str
    verdict: str
    reason: str
    statement: str = ""
    assumes: list[str] = field(default_factory=list)
    ratio: float | None = None
    final_ratio: float | None = None
    is_bound: bool = False

    @classmethod
    def of(cls, claim: Verdict) -> Self:
        uncounted = claim.id in UNCOUNTED and claim.verdict in (CONSISTENT, INCONCLUSIVE)
        reason = claim.reason + (f" Not counted: it is {UNCOUNTED[claim.id]}." if uncounted else "")
        final, is_bound = claim.numbers.get("final_ratio"), "model_error" not in claim.numbers
        return cls(claim.id, claim.verdict, reason, claim.statement, claim.assumes, claim.ratio, final, is_bound)

    @property
    def sentence(self) -> str:
        return in_plain_words(f"{labelled(self.name)}. {self.reason}")

    @property
    def looseness(self) -> str:
        if not self.is_bound or not self.final_ratio or not 0 < self.final_ratio <= 1:
            return ""
        return "tight" if self.final_ratio > 0.8 else f"{number(1 / self.final_ratio, 2)} times too high"


class Cell(NamedTuple):
    """`link` names a place on the same page."""

    text: str
    link: str = ""
    tone: str = ""


@dataclass
class Section:
    title: str = ""
    text: str = ""
    charts: list[Chart] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    table: list[list[Any]] = field(default_factory=list)  # Of texts and `Cell`s. The first row is the header.
    rows: list[tuple[str, str]] = field(default_factory=list)  # Terms, and what is said of each.
    command: str | None = None
    name: str = ""
    folded: bool = False
    minor: bool = False  # It is part of the section before.


@dataclass
class Page:
    """The lead and the first section fill the first screen."""

    title: str
    lead: Lead
    sections: list[Section]
    command: str | None = None
    has_seeds: bool = True


def mathematics(text: str) -> Markup:
    """Our own formulas, with x_i and x^{p} set as subscripts and superscripts."""

    def tag(match: re.Match[str]) -> str:
        kind = "sub" if match[1] == "_" else "sup"
        return f"<{kind}>{match[2] or match[3]}</{kind}>"

    return Markup(SCRIPTED.sub(tag, str(escape(text))))


@cache
def templates() -> Environment:
    found = Environment(loader=PackageLoader("sgdstudy.report", "."), autoescape=True, undefined=StrictUndefined)
    found.filters |= {
        "mathematics": mathematics,
        "sentence": lambda text: mathematics(in_plain_words(text)),
        "labelled": labelled,
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    return found


def write_page(folder: Path, page: Page, attachments: dict[str, str] | None = None) -> dict[str, bytes]:
    """Write the page, a PDF of each figure and any `attachments`. Returns the figures as PNG, by name."""
    images, pdfs = {}, {}
    for chart in (chart for section in page.sections for chart in section.charts):
        figure = draw(chart)
        images[chart.name], pdfs[chart.name] = encode(figure, "png"), encode(figure, "pdf")
    views: dict[str, bytes | str] = {f"{FIGURES}/{name}.pdf": pdf for name, pdf in pdfs.items()}
    views[REPORT] = templates().get_template("page.html").render(page=page, images=images, pdfs=pdfs)
    earlier = [name for name in digests(folder) or {} if name.startswith(f"{FIGURES}/")]
    write_views(folder, {**(attachments or {}), **views}, stale=earlier)
    return images
