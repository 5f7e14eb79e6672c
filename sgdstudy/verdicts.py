"""What a check of a claim can find."""

from collections import Counter
from collections.abc import Iterable

CONSISTENT, VIOLATED, INCONCLUSIVE, NOT_APPLICABLE = "consistent", "violated", "inconclusive", "not_applicable"


def overall(verdicts: list[str]) -> str:
    """The verdict of a whole from those of its parts."""
    return next((each for each in (VIOLATED, INCONCLUSIVE, CONSISTENT) if each in verdicts), NOT_APPLICABLE)


def tally(verdicts: Iterable[str]) -> str:
    """Such as "12 consistent, 1 inconclusive". Claims that do not apply are left out."""
    counts = Counter(verdict for verdict in verdicts if verdict != NOT_APPLICABLE)
    return ", ".join(f"{count:,} {verdict}" for verdict, count in sorted(counts.items()))
