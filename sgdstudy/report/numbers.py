"""One way to write numbers: 1,250 and 0.0031 plainly, and 2.1×10⁻⁵ beyond those."""

import math
import re

SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
EXPONENT_FORM = re.compile(r"(?<![\w=./-])-?\d(?:\.(\d+))?e[+-]\d+(?![\w/])")


def magnitude(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def power_of_ten(exponent: int) -> str:
    return "10" + str(exponent).translate(SUPERSCRIPTS)


def fixed(value: float, decimals: int) -> str:
    """Negative `decimals` round to tens or more."""
    return f"{round(value, decimals) + 0.0:,.{max(decimals, 0)}f}".replace("-", "−")


def number(value: float | None, digits: int = 3) -> str:
    """To so many significant digits, less any zeros at the end. Empty if it is not known."""
    if value is None or not math.isfinite(value):
        return ""
    lead, _, exponent = f"{value:.{digits - 1}e}".partition("e")
    if value and not -5 < int(exponent) < 6:
        return f"{number(float(lead), digits)}×{power_of_ten(int(exponent))}"
    text = fixed(value, digits - 1 - int(exponent))
    return text.rstrip("0").rstrip(".") if "." in text else text


def with_error(value: float | None, error: float | None) -> str:
    """A value to the precision of its standard error, which is left out if it is under the fourth digit."""
    if not value or not error or not 1e-4 * abs(value) < error < math.inf:
        return number(value, 4)
    size, decimals = magnitude(max(abs(value), error)), 1 - magnitude(float(f"{error:.1e}"))
    if -5 < size < 6:
        return f"{fixed(value, decimals)} ± {fixed(error, decimals)}"
    scaled = (fixed(each / 10.0**size, decimals + size) for each in (value, error))
    return f"({' ± '.join(scaled)})×{power_of_ten(size)}"


def percent(value: float | None, error: float | None = None) -> str:
    if value is None or math.isnan(value):
        return ""
    return f"{value:.1%}" + (f" ± {error:.1%}" if error and error >= 5e-4 else "")


def in_one_style(text: str) -> str:
    """One of our sentences, with its 8e+02 and 2.1e-05 rewritten. A setting such as lr=1e-05 stays."""
    return EXPONENT_FORM.sub(lambda found: number(float(found[0]), 1 + len(found[1] or "")), text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def named_or_counted(others: list[str]) -> str:
    return "; ".join(others) if len(others) <= 3 else counted(len(others), "other")
