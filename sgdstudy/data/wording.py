"""Pieces of messages and notes."""

from typing import Any


def listed(values: Any, most: int = 10) -> str:
    """The first few values."""
    words = [f"{value:.10g}" if isinstance(value, float) else str(value) for value in values[:most]]
    return ", ".join(words + ["…"] * (len(values) > most))


def reason(error: Exception) -> str:
    """A library's complaint, cut to one short line."""
    return str(error).strip().partition("\n")[0][:200].rstrip(".:") or type(error).__name__
