"""What a user can cause, and the checks that raise it."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """Bad input. The message gives the value, the rule and the way out; commands print it bare."""


class NotExact(InputError):
    """A value cannot be measured exactly. The message is a clause that can follow "because"."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run. `run` has the rows so far, and its folder, if it has one, can be resumed."""

    def __init__(self, signal: int, run: Any) -> None:
        super().__init__(signal, run)
        self.signal, self.run = signal, run


def require_integer(name: str, value: Any, least: int = 1, alternative: str = "") -> int:
    """Return `value` as an int. Whole floats pass, so that `steps=1e5` works."""
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or value < least:
        other = f", or {alternative}" if alternative else ""
        raise InputError(f"{name}={value!r} is not allowed. Give a whole number of at least {least}{other}.")
    return int(value)


def require_number(name: str, value: Any, *, zero: bool = False, signed: bool = False, alternative: str = "") -> float:
    """Return `value` as a float that is finite and positive, or zero or negative where allowed."""
    number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not number or not (signed or value > 0 or (zero and value == 0)):
        rule = "" if signed else " of at least 0" if zero else " above 0"
        other = f", or {alternative}" if alternative else ""
        raise InputError(f"{name}={value!r} is not allowed. Give a finite number{rule}{other}.")
    return float(value)


def require_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name}={value!r} is not known. Choose one of: {', '.join(choices)}.")
    return value


def first_line(error: BaseException) -> str:
    """A library's complaint, cut to one short line."""
    return str(error).strip().partition("\n")[0][:200].rstrip(".:") or type(error).__name__
