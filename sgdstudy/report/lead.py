"""What a page, a terminal summary and a notebook all start with: the answer."""

from dataclasses import dataclass, field
from typing import NamedTuple

GOOD, PLAIN, DOUBT, BAD = "good", "plain", "doubt", "bad"


class Tile(NamedTuple):
    label: str
    value: str
    note: str = ""
    tone: str = ""


@dataclass
class Lead:
    tone: str
    verdict: str  # A few words.
    sentence: str
    tiles: list[Tile] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)
    command: str = ""  # What to run next.
