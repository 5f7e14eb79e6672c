"""What a check of a claim can find."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

CONSISTENT, VIOLATED, INCONCLUSIVE, NOT_APPLICABLE = "consistent", "violated", "inconclusive", "not_applicable"

# Claims that are no evidence of their own, and why.
UNCOUNTED = {
    **dict.fromkeys(["step-sum", "sc-product"], "arithmetic on the schedule"),
    **dict.fromkeys(["hit-grad", "hit-gap"], "implied by its bound"),
    **dict.fromkeys(["grad-const", "robbins-monro", "grad-inv", "grad-sqrt"], "a case of grad-bound"),
    **dict.fromkeys(["sc-const", "sc-inv", "sc-slow"], "a case of sc-decay"),
    **dict.fromkeys(["cvx-poly", "cvx-sqrt"], "a case of cvx-avg"),
    **dict.fromkeys(["gower-const", "gower-switch", "offset", "staged"], "a case of contraction"),
    "exact-moments": "a case of prediction",
}


def overall(verdicts: list[str]) -> str:
    """The verdict of a whole from those of its parts."""
    return next((each for each in (VIOLATED, INCONCLUSIVE, CONSISTENT) if each in verdicts), NOT_APPLICABLE)


def tally(claims: Iterable[Any]) -> str:
    """Such as "12 consistent, 1 inconclusive". Claims that do not apply, or are no evidence, are left out."""
    verdicts = [claim.verdict for claim in claims if claim.id not in UNCOUNTED or claim.verdict == VIOLATED]
    counts = Counter(verdict for verdict in verdicts if verdict != NOT_APPLICABLE)
    return ", ".join(f"{count:,} {verdict}" for verdict, count in sorted(counts.items()))
