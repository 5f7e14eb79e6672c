"""Pieces of messages and notes."""

import json
import re
import shlex
from typing import Any

FEWER_ROWS = "Save a file with fewer rows or columns."
BARE_WORD = re.compile(r"(?!(?i:null|true|false|inf|nan)$)[A-Za-z][A-Za-z0-9_]*")


def listed(values: Any, most: int = 10) -> str:
    """The first few values."""
    words = [f"{value:.10g}" if isinstance(value, float) else str(value) for value in values[:most]]
    return ", ".join(words + ["…"] * (len(values) > most))


def as_value(value: str | int) -> str:
    """A name or a position as an override spells it, in quotes if it would read as something else."""
    if isinstance(value, str) and BARE_WORD.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def override(option: str, value: str) -> str:
    """Quoted for a shell."""
    return shlex.quote(f"data.{option}={value}")
